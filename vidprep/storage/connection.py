"""Open the fsspec file system behind a URL, without ever showing its credentials."""

import base64
import hashlib
import os
import re
import threading
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from vidprep.errors import UsageError
from vidprep.extras import import_optional
from vidprep.storage.urls import strip_credentials

MAX_CONNECTIONS = 64
_TIMEOUT_SECONDS = 30


class Connection:
    """What the locations under one URL share. After a fork or a pickle, it connects again."""

    def __init__(self, url: str, storage_options: Mapping[str, Any]) -> None:
        self._url = url
        self._storage_options = dict(storage_options)
        self.is_http = urlsplit(url).scheme in ("http", "https")
        # It tells `/get?id=1` from `/get?id=2`. It is a hash, because a query may hold credentials.
        query = urlsplit(url).query if self.is_http else ""
        self.query_suffix = f"?{hashlib.sha256(query.encode()).hexdigest()}" if query else ""
        # Whether the server honours range requests, once that is known. Only an HTTP server may not.
        self.supports_ranges: bool | None = None if self.is_http else True
        self._connect()

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._url, self._storage_options)

    @property
    def file_system(self) -> Any:
        if self._process_id != os.getpid():
            self._connect()
        return self._file_system

    def _connect(self) -> None:
        url = self._url
        default_options: dict[str, Any] = {}
        if self.is_http:
            # Credentials move out of the URL, which fsspec and aiohttp write to logs and errors.
            default_options = _get_http_options(url)
            url = strip_credentials(url)
        elif urlsplit(url).scheme in ("s3", "s3a"):
            default_options = _get_s3_options(url)
        try:
            self._file_system, path = import_optional("fsspec").url_to_fs(
                url, **default_options | self._storage_options
            )
        except (ImportError, ValueError) as error:
            cause = str(error).replace(url, strip_credentials(url))
            raise UsageError(f"Cannot open {strip_credentials(url)}: {cause}") from None
        self.root_path: str = path.rstrip("/")
        # A synchronous file system reads a range through a buffered file, which by default fetches 5 MiB more. In a
        # chain such as `blockcache::hf://`, the outer file system chooses the buffering itself.
        is_buffered = not self._file_system.async_impl and "::" not in url
        self.range_options: dict[str, Any] = {"cache_type": "none"} if is_buffered else {}
        self.probe_lock = threading.Lock()
        self._process_id = os.getpid()


def _get_http_options(url: str) -> dict[str, Any]:
    from urllib.request import getproxies, proxy_bypass  # Imported here, as local loaders would wait for it.

    parts = urlsplit(url)
    uses_proxy = parts.scheme in getproxies() and not proxy_bypass(parts.hostname or "")
    has_netrc = os.path.exists(os.environ.get("NETRC", os.path.expanduser("~/.netrc")))
    client_options = {
        "timeout": import_optional("aiohttp").ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS),
        # With this, aiohttp looks up the proxy and .netrc for every request, which is slow even if there are none.
        "trust_env": uses_proxy or has_netrc,
        "read_bufsize": 2 * 2**20,
    }
    query_items = parse_qsl(parts.query, keep_blank_values=True)

    async def restore_query(request: Any, send_request: Any) -> Any:
        """aiohttp quotes `params` in its own way, which can break a signature. A redirect keeps its own query."""
        if list(request.url.query.items()) == query_items:
            request.url = type(request.url)(f"{request.url.with_query(None)}?{parts.query}", encoded=True)
        return await send_request(request)

    # A query with a space or a non-ASCII character is not yet quoted, so it cannot be sent unchanged.
    if re.fullmatch(r"[!-~]+", parts.query):
        client_options["middlewares"] = [restore_query]
    options = {"client_kwargs": client_options, "params": query_items}
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        options["headers"] = {"Authorization": f"Basic {base64.b64encode(login).decode()}"}
    return options


def _get_s3_options(url: str) -> dict[str, Any]:
    import_optional("s3fs")
    if "@" in urlsplit(url).netloc:
        raise UsageError("An s3:// address cannot hold credentials. Give them in the usual AWS ways.")
    return {"config_kwargs": {"max_pool_connections": MAX_CONNECTIONS}, "use_listings_cache": False}
