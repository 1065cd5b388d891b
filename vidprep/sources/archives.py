"""List and read the files in a zip, tar, 7z or rar, from front to back."""

import bz2
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from isal import igzip_threaded, isal_zlib

from vidprep.errors import DecodeError
from vidprep.sources.archive_errors import ArchiveError, UnsupportedArchiveError, refuse_link
from vidprep.sources.libarchive_reader import read_with_libarchive
from vidprep.sources.source_file import CHUNK_BYTES
from vidprep.sources.tar import read_tar_entries

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Each file's raw name and its chunks.
ArchiveEntries = Iterator[tuple[bytes, Iterator[bytes]]]

_MAGIC = re.compile(
    rb"(?P<zip>PK\x03\x04|PK\x05\x06)|(?P<spanned_zip>PK\x07\x08)|(?P<sevenzip>7z\xbc\xaf\x27\x1c)"
    rb"|(?P<rar>Rar!\x1a\x07\x00)|(?P<rar5>Rar!\x1a\x07)|(?P<gz>\x1f\x8b)|(?P<bz2>BZh\d1AY)|(?P<xz>\xfd7zXZ)"
    rb"|(?P<zst>\x28\xb5\x2f\xfd)|(?P<tar>.{257}ustar)",
    re.DOTALL,
)
# libarchive's name for each format that it reads for us.
_LIBARCHIVE_FORMATS = {"sevenzip": "7zip", "rar": "rar", "rar5": "rar5", "spanned_zip": "zip"}
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    "gz": igzip_threaded.open,  # It inflates on its own thread, about twice as fast as zlib.
    "bz2": bz2.open,
    "xz": lzma.open,
    "zst": zstd.open,
}
_CORRUPTION_ERRORS: tuple[Any, ...] = (
    OSError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    isal_zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
)
_ZIP_ENCRYPTED_FLAG, _ZIP_UTF8_FLAG = 0x1, 0x800
# zipfile names more methods, such as PPMd and Deflate64, than it can decompress.
_ZIP_METHODS = {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA}
if sys.version_info >= (3, 14):
    _ZIP_METHODS.add(zipfile.ZIP_ZSTANDARD)


def detect_archive_format(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def read_archive(stream: "io.BufferedReader[Any]", count_unpacked_bytes: Callable[[int], None]) -> ArchiveEntries:
    """Read each entry's chunks before asking for the next entry.

    `count_unpacked_bytes` is called before the bytes are unpacked, wherever the archive states their size.
    """
    head = stream.peek(tarfile.BLOCKSIZE)
    archive_format = detect_archive_format(head)
    if archive_format is None:
        raise ArchiveError(f"it is {_describe_non_archive(head)}")
    if archive_format == "zip":
        return _read_zip(stream, count_unpacked_bytes)
    if archive_format in _LIBARCHIVE_FORMATS:
        return read_with_libarchive(stream, _LIBARCHIVE_FORMATS[archive_format], count_unpacked_bytes)
    tar_stream = stream if archive_format == "tar" else _DECOMPRESSORS[archive_format](stream)
    return _read_tar(tar_stream, count_unpacked_bytes)


def _describe_non_archive(head: bytes) -> str:
    if not head:
        return "empty"
    return "a web page" if re.match(rb"(?i)\s*<(!doctype|html)", head) else "not a zip, tar, 7z or rar"


@contextmanager
def _translate_errors(
    error_class: type[Exception], caught_errors: tuple[type[Exception], ...] = _CORRUPTION_ERRORS
) -> Iterator[None]:
    try:
        yield
    except caught_errors as error:
        raise error_class(str(error)) from error


def _read_zip(stream: IO[bytes], count_unpacked_bytes: Callable[[int], None]) -> ArchiveEntries:
    def read_chunks(entry: zipfile.ZipInfo) -> Iterator[bytes]:
        # A zip has a checksum for each file, so corruption costs only that file.
        with _translate_errors(DecodeError), archive.open(entry) as file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    with _translate_errors(ArchiveError, (*_CORRUPTION_ERRORS, UnicodeDecodeError, NotImplementedError)):
        archive = zipfile.ZipFile(stream)
    count_unpacked_bytes(sum(entry.file_size for entry in archive.infolist()))
    for entry in sorted(archive.infolist(), key=lambda entry: entry.header_offset):
        # Undo zipfile's decoding of the name: macOS and many Linux tools write UTF-8 without setting the flag.
        # `filename` differs from `orig_filename` if it comes from a Unicode Path field, which WinRAR writes.
        is_unicode = entry.flag_bits & _ZIP_UTF8_FLAG or entry.filename != entry.orig_filename
        name = entry.filename.encode("utf-8" if is_unicode else "cp437")
        if b"/" not in name:
            name = name.replace(b"\\", b"/")  # Windows PowerShell's separator.
        if entry.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise UnsupportedArchiveError("it needs a password")
        if entry.compress_type not in _ZIP_METHODS:
            raise UnsupportedArchiveError("Python cannot undo its compression method")
        if not name.endswith(b"/"):
            yield name, read_chunks(entry)


def _read_tar(stream: IO[bytes], count_unpacked_bytes: Callable[[int], None]) -> ArchiveEntries:
    def translate_chunk_errors(chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:  # This runs for each of millions of files, and `_translate_errors` is slower.
            yield from chunks
        except _CORRUPTION_ERRORS as error:
            raise ArchiveError(str(error)) from error

    with _translate_errors(ArchiveError), stream:
        for name, chunks in read_tar_entries(stream, count_unpacked_bytes):
            yield name, refuse_link() if chunks is None else translate_chunk_errors(chunks)
