"""An HTTP file server on loopback, with configurable latency and faults. The benchmarks use it too.

Usage: http_server.py DIRECTORY DELAY_SECONDS
"""

import http.server
import itertools
import re
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    path: str  # Includes the query string.
    headers: dict[str, str]


class _FileHandler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(Request(self.path, dict(self.headers)))
        time.sleep(self.server.delay_seconds)
        path = unquote(urlsplit(self.path).path)
        file = self.server.directory / path.lstrip("/")
        fault = self.server.fault(path)
        if fault == "disconnect":
            self.close_connection = True
        elif isinstance(fault, Path):
            self._send_file(fault, None)
        elif isinstance(fault, int):
            self._send_empty_response(fault)
        elif not file.is_file():
            self._send_empty_response(404)
        else:
            self._send_file(file, fault)

    do_HEAD = do_GET

    def _send_empty_response(self, status):
        self.send_response(status)
        self.send_header("Content-Length", "0")
        if self.server.retry_after_seconds:
            self.send_header("Retry-After", str(self.server.retry_after_seconds))
        self.end_headers()

    def _parse_range(self, file_size):
        """Return the requested start and exclusive end, or None if the response is the whole file."""
        match = re.fullmatch(r"bytes=(?P<first>\d+)-(?P<last>\d*)", self.headers.get("Range", ""))
        if match is None or not self.server.supports_ranges:
            return None
        end = int(match["last"]) + 1 if match["last"] else file_size
        return int(match["first"]), min(end, file_size)

    def _send_file(self, file, fault):
        file_size = file.stat().st_size
        byte_range = self._parse_range(file_size)
        if byte_range is None:
            start, end = 0, file_size
            self.send_response(200)
        else:
            start, end = byte_range
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{file_size}")
        body_size = end - start
        if fault in ("short_response", "truncated_body"):
            body_size //= 2
        content_length = end - start if fault == "truncated_body" else body_size
        self.send_header("Content-Length", str(content_length))
        self.end_headers()
        self.close_connection = fault == "truncated_body"
        if self.command == "GET" and body_size:
            self.server.bytes_sent += body_size
            with file.open("rb") as stream, suppress(ConnectionError):
                if fault == "corrupt_body":
                    self.wfile.write(bytes(body_size))
                else:
                    self.connection.sendfile(stream, start, body_size)

    def log_message(self, *arguments):
        pass


class _FileServer(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, directory, delay_seconds, supports_ranges, fault):
        super().__init__(("127.0.0.1", 0), _FileHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.directory = Path(directory)
        self.delay_seconds = delay_seconds
        self.supports_ranges = supports_ranges
        self.fault = fault
        self.retry_after_seconds = None  # The Retry-After header of each error response.
        self.requests = []
        self.bytes_sent = 0

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(*arguments)


@contextmanager
def serve_directory(directory, delay_seconds=0, supports_ranges=True, fault=lambda path: None):
    """Yield a running server, which has `url`, `requests` and `bytes_sent`.

    `fault` is called with the path of each request, and returns one of:
        None: respond normally.
        An integer: respond with that status and no body.
        A `Path`: respond with that file instead.
        "disconnect": close the connection without a response.
        "truncated_body": declare the full Content-Length, send half of the body, and close the connection.
        "short_response": send half of the body, with a Content-Length that matches it.
        "corrupt_body": send zeros in place of the body.
    """
    with _FileServer(directory, delay_seconds, supports_ranges, fault) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def create_transient_fault(*faults):
    """Return a `fault` function that cycles through `faults` on requests 0, 1, 3, 4, 6 and 7 for each path."""
    counter_by_path = {}
    fault_cycle = itertools.cycle(faults)

    def select_fault(path):
        request_index = next(counter_by_path.setdefault(path, itertools.count()))
        if request_index in (0, 1, 3, 4, 6, 7):
            return next(fault_cycle)
        return None

    return select_fault


def main():
    directory, delay_seconds = sys.argv[1:]
    with serve_directory(directory, float(delay_seconds)) as server:
        print(server.url, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    main()
