"""Read a tar from front to back.

Something-Something is four million small files, and `tarfile` spends longer on each header than the rest of a build
spends on the file. It also takes a truncated file or a corrupt header for the archive's end.
"""

import re
import tarfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO

from vidprep.sources.source_file import CHUNK_BYTES

_BLOCK_BYTES = tarfile.BLOCKSIZE
# The fields of a header.
_NAME, _SIZE, _CHECKSUM, _TYPE = slice(0, 100), slice(124, 136), slice(148, 156), slice(156, 157)
_MAGIC, _NAME_PREFIX = slice(257, 263), slice(345, 500)
_REGULAR_TYPES = {tarfile.REGTYPE, tarfile.AREGTYPE, tarfile.CONTTYPE}
_LINK_AND_SPARSE_TYPES = {tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.GNUTYPE_SPARSE}
# These describe the next entry, or the whole archive.
_EXTENSION_TYPES = {tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK}
_PAX_RECORD_START = re.compile(rb"(\d+) ([^=]+)=")
_ADLER_MODULUS = 65521
_CORRUPT_HEADER_MESSAGE = "tar: a header is damaged"


def read_tar_entries(
    stream: IO[bytes], count_unpacked_bytes: Callable[[int], None]
) -> Iterator[tuple[bytes, Iterator[bytes] | None]]:
    """Each file's name and chunks. A link or a sparse file has None for chunks. Raises `tarfile.ReadError`."""
    extended_fields: dict[bytes, bytes] = {}
    while any(header := _read_exactly(stream, _BLOCK_BYTES)):
        size = int(extended_fields.get(b"size") or _parse_number(header[_SIZE]))
        entry_type = header[_TYPE]
        _check_header(header)
        count_unpacked_bytes(_BLOCK_BYTES + size)
        chunks: Iterator[bytes]
        if size > CHUNK_BYTES:
            chunks = _read_chunks(stream, size)
        else:  # Most files are small, and are read together with their padding.
            data = _read_exactly(stream, size + -size % _BLOCK_BYTES)[:size]
            if entry_type in _EXTENSION_TYPES:
                extended_fields |= _parse_extension(entry_type, data)
                continue
            chunks = iter((data,))
        name = extended_fields.get(b"path", _parse_name(header))
        is_sparse = any(key.startswith(b"GNU.sparse") for key in extended_fields)
        extended_fields = {}
        if entry_type in _LINK_AND_SPARSE_TYPES or is_sparse:
            yield name, None
        elif entry_type in _REGULAR_TYPES and not name.endswith(b"/"):
            yield name, chunks
        for _ in chunks:  # Skip what the caller did not read.
            pass
    while trailing_data := stream.read(CHUNK_BYTES):  # gzip verifies its checksum only at the very end.
        count_unpacked_bytes(len(trailing_data))


def _read_exactly(stream: IO[bytes], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise tarfile.ReadError("tar: it ends before its end marker")
    return data


def _read_chunks(stream: IO[bytes], size: int) -> Iterator[bytes]:
    for offset in range(0, size, CHUNK_BYTES):
        yield _read_exactly(stream, min(CHUNK_BYTES, size - offset))
    _read_exactly(stream, -size % _BLOCK_BYTES)


def _check_header(header: bytes) -> None:
    """The stored checksum is the sum of the header's bytes, with its own field counted as eight spaces."""
    # The low half of an Adler-32 is one more than that sum, and is much faster to compute than `sum`.
    byte_sum = (zlib.adler32(header) & 0xFFFF) - 1
    expected_sum = _parse_number(header[_CHECKSUM]) + sum(header[_CHECKSUM]) - 8 * ord(" ")
    if byte_sum != expected_sum % _ADLER_MODULUS:
        raise tarfile.ReadError(_CORRUPT_HEADER_MESSAGE)


def _parse_name(header: bytes) -> bytes:
    name = header[_NAME].partition(b"\0")[0]
    if header[_NAME_PREFIX.start] and header[_MAGIC] == b"ustar\0":
        return header[_NAME_PREFIX].partition(b"\0")[0] + b"/" + name
    return name


def _parse_number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's binary form, for files of 8 GiB and more.
        return int.from_bytes(field[1:])
    try:
        return abs(int(field.strip(b"\0 ") or b"0", 8))
    except ValueError:
        raise tarfile.ReadError(_CORRUPT_HEADER_MESSAGE) from None


def _parse_extension(entry_type: bytes, data: bytes) -> dict[bytes, bytes]:
    if entry_type == tarfile.GNUTYPE_LONGNAME:
        return {b"path": data.rstrip(b"\0")}
    return _parse_pax_records(data) if entry_type == tarfile.XHDTYPE else {}


def _parse_pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each record is `LENGTH key=value` and a newline. LENGTH counts the whole record."""
    records = {}
    offset = 0
    while match := _PAX_RECORD_START.match(data, offset):
        offset += int(match[1][:9])
        if offset <= match.end():
            break
        records[match[2]] = data[match.end() : offset - 1]
    if not re.fullmatch(rb"\d{1,19}", records.get(b"size", b"0")):
        raise tarfile.ReadError(_CORRUPT_HEADER_MESSAGE)
    return records
