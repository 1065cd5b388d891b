"""A file or a directory at an fsspec URL. Every request that vidprep sends to a file server is made here."""

import functools
import io
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, cast
from urllib.parse import quote, unquote

from vidprep.errors import UsageError
from vidprep.storage.connection import Connection
from vidprep.storage.location import Location
from vidprep.storage.retries import (
    AccessDeniedError,
    IncompleteReplyError,
    RemoteFileNotFoundError,
    call_with_retries,
    get_s3_error_code,
)
from vidprep.storage.urls import strip_credentials
from vidprep.storage.virtual_file import MAX_BLOCK_BYTES, ReadAheadFile

# What fsspec's `info` and `ls` say of a file. It is empty if there is no such file.
_FileInfo = dict[str, Any]


class RemoteLocation(Location):
    """It remembers its size and its listing. Each request is retried."""

    local_path = None

    def __init__(self, connection: Connection, path: str, public_url: str, info: _FileInfo | None = None) -> None:
        self._connection = connection
        self._path = path
        self._public_url = public_url
        self._info = info
        self._listing: dict[str, _FileInfo] | None = None

    @classmethod
    def from_url(cls, url: str, storage_options: Mapping[str, Any]) -> Self:
        connection = Connection(url, storage_options)
        return cls(connection, connection.root_path, strip_credentials(url))

    def __str__(self) -> str:
        return self._public_url

    def __truediv__(self, relative_path: str) -> Self:
        suffix = quote(relative_path) if self.is_http else relative_path
        info = self._listing.get(relative_path) if self._listing else None
        return type(self)(self._connection, f"{self._path}/{suffix}", f"{self._public_url}/{suffix}", info)

    @property
    def is_http(self) -> bool:
        return self._connection.is_http

    @property
    def supports_concurrent_transfers(self) -> bool:
        """A synchronous file system may have one connection, as FTP does, or one history, as a Git repository does."""
        return bool(self._file_system.async_impl)

    @property
    def name(self) -> str:
        name = self._path.rpartition("/")[2]
        return unquote(name) if self.is_http else name

    @property
    def parent(self) -> Self:
        return type(self)(self._connection, self._path.rpartition("/")[0], self._public_url.rpartition("/")[0])

    @property
    def _file_system(self) -> Any:
        return self._connection.file_system

    def get_canonical_name(self) -> str:
        return f"{self._file_system.unstrip_protocol(self._path)}{self._connection.query_suffix}"

    def exists(self) -> bool:
        return bool(self._get_info())

    def is_directory(self) -> bool:
        return self._get_info().get("type") == "directory"

    def is_file(self) -> bool:
        """For a name that does not exist, servers also refuse access or send a web page."""
        try:
            info = self._get_info()
        except AccessDeniedError:
            return False
        return info.get("type") == "file" and info.get("mimetype") != "text/html"

    def list_names(self) -> list[str]:
        if self._listing is None:
            entries: list[_FileInfo] = self._request_or_default(
                lambda: self._file_system.ls(self._path, detail=True), []
            )
            prefix = f"{self._path}/"
            paths = ((entry["name"].rstrip("/"), entry) for entry in entries)
            self._listing = {path.removeprefix(prefix): entry for path, entry in paths if path.startswith(prefix)}
        return list(self._listing)

    def list_current_names(self) -> list[str]:
        """`list_names`, but never from this object's or the file system's cache."""
        self._listing = None
        self._file_system.invalidate_cache()
        return self.list_names()

    def read_if_listed(self, name: str) -> bytes | None:
        """The current content of a file in this directory, or None if there is no such file.

        The listing comes first, because S3 can answer 403 for an absent key unless the whole bucket may be listed.
        """
        if name in self.list_current_names():
            with suppress(RemoteFileNotFoundError):
                return (self / name).read_bytes()
        return None

    def get_size(self) -> int:
        size = self._get_info().get("size")
        if size is None:
            raise UsageError(f"The server does not say how large {self} is. Download it, and name the file.")
        return int(size)

    def get_version(self) -> Hashable:
        return self.get_size(), self._get_info().get("ETag")

    def read_bytes(self) -> bytes:
        return bytes(call_with_retries(lambda: self._file_system.cat_file(self._path), self))

    def read_chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        yield self.read_block(0, chunk_bytes)
        for offset in range(chunk_bytes, self.get_size(), MAX_BLOCK_BYTES):
            yield self.read_block(offset, MAX_BLOCK_BYTES)

    def open(self) -> BinaryIO:
        return cast(BinaryIO, ReadAheadFile(self.read_block, self.get_size()))

    def read_block(self, offset: int, max_size: int) -> bytes:
        file_size = self.get_size()
        span = range(offset, min(offset + max_size, file_size))
        if not span:
            return b""
        if len(span) < file_size and not self.supports_ranges(file_size):
            raise UsageError(f"The server of {self} cannot send a part of it. Download it, and name the file.")
        return self.read_spans([span], file_size)[0]

    def read_spans(self, spans: Sequence[range], file_size: int) -> list[bytes]:
        """The bytes at each span of offsets, requested concurrently. Check `supports_ranges` first."""
        return call_with_retries(functools.partial(self._request_spans, spans, file_size), self)

    def supports_ranges(self, file_size: int) -> bool:
        with self._connection.probe_lock:
            if self._connection.supports_ranges is None:
                self._connection.supports_ranges = call_with_retries(lambda: self._probe_ranges(file_size), self)
            return self._connection.supports_ranges

    def download(self, target: Path) -> None:
        call_with_retries(lambda: self._file_system.get_file(self._path, str(target)), self)

    def upload(self, source: Path) -> None:
        """Replace this file in one step."""

        def put_file() -> None:
            if self._is_object_store:
                self._file_system.put_file(str(source), self._path)
            else:
                self._create_parent_directory()
                self._file_system.put_file(str(source), f"{self._path}.partial")
                self._file_system.mv(f"{self._path}.partial", self._path)

        call_with_retries(put_file, self)

    def create_if_absent(self, data: bytes) -> None:
        """Write this file unless it exists. That is atomic where the server has conditional writes, as S3 does."""

        def create_file() -> None:
            self._create_parent_directory()
            try:
                self._file_system.pipe_file(self._path, data, mode="create")
            except OSError as error:
                error_code = get_s3_error_code(error)
                if error_code == "NotImplemented":  # An S3-compatible server without conditional writes.
                    if not self._file_system.exists(self._path):
                        self._file_system.pipe_file(self._path, data)
                elif error_code != "PreconditionFailed" and not isinstance(error, FileExistsError):
                    raise

        call_with_retries(create_file, self)

    def remove(self) -> None:
        self._request_or_default(lambda: self._file_system.rm_file(self._path), None)

    @property
    def _is_object_store(self) -> bool:
        """An object store has no directories, and shows a file only once it is complete."""
        return bool(self._file_system.async_impl) or self._file_system.protocol == "hf"

    def _create_parent_directory(self) -> None:
        if not self._is_object_store:
            self._file_system.makedirs(self.parent._path, exist_ok=True)

    def _request_spans(self, spans: Sequence[range], file_size: int) -> list[bytes]:
        options = self._connection.range_options
        if len(spans) == 1:
            replies = [self._file_system.cat_file(self._path, start=spans[0].start, end=spans[0].stop, **options)]
        else:
            starts, stops = [span.start for span in spans], [span.stop for span in spans]
            replies = self._file_system.cat_ranges([self._path] * len(spans), starts, stops, **options)
        blocks = []
        for reply, span in zip(replies, spans, strict=True):
            if isinstance(reply, BaseException):  # cat_ranges returns its errors.
                raise reply
            # A CDN may ignore a range now and then, as for a file that it has not cached yet.
            block = reply[span.start : span.stop] if len(reply) == file_size else reply
            if len(block) != len(span):
                raise IncompleteReplyError(f"a reply had {len(reply):,} of {len(span):,} bytes")
            blocks.append(bytes(block))
        return blocks

    def _probe_ranges(self, file_size: int) -> bool:
        """Request the last byte. `cat_file` would receive the whole file from a server that ignores ranges."""
        with self._file_system.open(self._path, cache_type="none", size=file_size) as file:
            file.seek(-1, io.SEEK_END)
            try:
                file.read(1)
            except ValueError:
                return False
        return True

    def _get_info(self) -> _FileInfo:
        if self._info is None:
            self._info = self._request_or_default(self._request_info, _FileInfo())
        return self._info

    def _request_info(self) -> _FileInfo:
        try:
            return dict(self._file_system.info(self._path))
        except FileNotFoundError as error:
            # Over HTTP, fsspec reports every failure as a missing file.
            if self.is_http and error.__cause__ and getattr(error.__cause__, "status", None) not in (404, 410):
                raise error.__cause__ from None
            raise
        except PermissionError:
            # Rights to `prefix/*` do not cover the key `prefix`.
            if not self.is_http and self.list_names():
                return {"type": "directory"}
            raise

    def _request_or_default[T](self, request: Callable[[], T], default_if_missing: T) -> T:
        try:
            return call_with_retries(request, self)
        except RemoteFileNotFoundError:
            return default_if_missing
