"""Read a 7z, a rar or a spanned zip through libarchive."""

import ctypes
import functools
import io
import re
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from vidprep.errors import UsageError
from vidprep.sources.archive_errors import ArchiveError, UnsupportedArchiveError, refuse_link
from vidprep.sources.source_file import CHUNK_BYTES

# From <locale.h>. Python's `locale` module has no per-thread functions.
_LC_CTYPE_MASK = 2 if sys.platform == "darwin" else 1


class _CallbackStream:
    """A stream for libarchive's C callbacks, which would discard an exception and continue. It records the error."""

    def __init__(self, stream: "io.BufferedReader[Any]", is_seekable: bool) -> None:
        self.error: BaseException | None = None
        self.seekable = lambda: is_seekable
        self.readinto = functools.partial(self._call_method, stream.readinto)
        self.seek = functools.partial(self._call_method, stream.seek)
        self.tell = functools.partial(self._call_method, stream.tell)

    def _call_method(self, method: Callable[..., int], *arguments: Any) -> int:
        try:
            return method(*arguments)
        except BaseException as error:
            self.error = error
            return -1


def read_with_libarchive(
    stream: "io.BufferedReader[Any]", format_name: str, count_unpacked_bytes: Callable[[int], None]
) -> Iterator[tuple[bytes, Iterator[bytes]]]:
    libarchive = _import_libarchive()
    # A spanned zip's directory has offsets within its parts, so it can only be read sequentially.
    source = _CallbackStream(stream, is_seekable=format_name != "zip")

    def read_chunks(entry: Any) -> Iterator[bytes]:
        with _translate_errors(libarchive, source):
            for block in entry.get_blocks(min(entry.size or CHUNK_BYTES, CHUNK_BYTES)):
                if not entry.size:  # The archive did not state it.
                    count_unpacked_bytes(len(block))
                yield block

    with (
        _translate_errors(libarchive, source),
        libarchive.stream_reader(source, format_name, "none", CHUNK_BYTES) as archive,
    ):
        for name, entry in _read_headers(archive):
            count_unpacked_bytes(tarfile.BLOCKSIZE + max(0, entry.size or 0))
            if entry.issym or entry.islnk:
                yield name, refuse_link()
            elif not entry.isdir:
                yield name, read_chunks(entry)


def _import_libarchive() -> ModuleType:
    try:
        import libarchive
    except (ImportError, OSError, AttributeError, TypeError) as error:
        raise UsageError(
            "7z, rar and spanned zip archives need the libarchive library. Install it with: "
            "apt-get install libarchive13 (or brew install libarchive, or conda install libarchive)"
        ) from error
    module: ModuleType = libarchive
    return module


def _read_headers(archive: Any) -> Iterator[tuple[bytes, Any]]:
    entries = iter(archive)
    while True:
        with _use_utf8_in_this_thread():
            entry = next(entries, None)
            if entry is None:
                return
            name = entry.pathname or ""
        yield name if isinstance(name, bytes) else name.encode("utf-8", "surrogatepass"), entry


@contextmanager
def _use_utf8_in_this_thread() -> Iterator[None]:
    """libarchive converts names to the locale's character set, and drops those that do not fit.

    `setlocale` would change the locale of the user's whole process. `uselocale` affects only the calling thread.
    """
    if sys.platform == "win32":  # It has no `uselocale`, and libarchive keeps names as UTF-16 there.
        yield
        return
    libc, utf8_locale = _create_utf8_locale()
    previous_locale = libc.uselocale(utf8_locale)  # If `utf8_locale` is None, this changes nothing.
    try:
        yield
    finally:
        libc.uselocale(previous_locale)


@functools.cache
def _create_utf8_locale() -> tuple[ctypes.CDLL, int | None]:
    libc = ctypes.CDLL(None)
    libc.newlocale.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p
    libc.uselocale.argtypes = (ctypes.c_void_p,)
    libc.newlocale.restype = libc.uselocale.restype = ctypes.c_void_p
    locales = (libc.newlocale(_LC_CTYPE_MASK, name, None) for name in (b"C.UTF-8", b"en_US.UTF-8"))
    return libc, next(filter(None, locales), None)


@contextmanager
def _translate_errors(libarchive: ModuleType, source: _CallbackStream) -> Iterator[None]:
    try:
        yield
    except libarchive.ArchiveError as error:
        if source.error and not isinstance(source.error, OSError):
            raise source.error from None
        message = str(source.error or error.msg or "unexpected end of data")
        if re.search(r"(?i)encrypt|passphrase", message):
            raise UnsupportedArchiveError("it needs a password") from error
        if re.search(r"(?i)support|unknown codec", message):
            raise UnsupportedArchiveError(message) from error
        raise ArchiveError(message) from error
