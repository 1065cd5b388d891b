"""A proxy on loopback in front of the S3 server, which refuses some requests as AWS would."""

import http.client
import http.server
import os
import threading
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import fsspec.config
import pytest


class S3Request(NamedTuple):
    method: str
    key: str  # Empty for a request about the bucket.
    listed_prefix: str | None
    headers: http.client.HTTPMessage


class Refusal(NamedTuple):
    status: int
    code: str


ACCESS_DENIED = Refusal(403, "AccessDenied")


class _ProxyHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        _bucket, _, key = unquote(url.path).lstrip("/").partition("/")
        (listed_prefix,) = parse_qs(url.query).get("prefix", [None])
        if refusal := self.server.find_refusal(S3Request(self.command, key, listed_prefix, self.headers)):
            content = f"<Error><Code>{refusal.code}</Code><Message>Refused</Message></Error>".encode()
            self._send_response(refusal.status, [("Content-Length", len(content))], content)
            return
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection(self.server.upstream_address)) as connection:
            connection.request(self.command, self.path, body, headers)
            response = connection.getresponse()
            self._send_response(response.status, response.getheaders(), response.read())

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _send_response(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextmanager
def filter_s3_requests(find_refusal):
    """Send this process's S3 requests through `find_refusal`, which returns a `Refusal` or None for an `S3Request`.

    It needs the `s3` fixture.
    """
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), _ProxyHandler) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.find_refusal = find_refusal
        server.upstream_address = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": f"http://127.0.0.1:{server.server_port}"})
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
