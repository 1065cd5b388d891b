"""Read byte ranges, and check each one's length and checksum."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from isal import isal_zlib  # Its CRC-32 equals zlib's, and is about eight times as fast.

from vidprep.errors import CorruptDataError

# Small enough to stay in the CPU cache between the read and the write.
_BLOCK_BYTES = 256 * 2**10


class ByteRange(NamedTuple):
    offset: int
    size: int
    crc32: int


class SampleExtent(NamedTuple):
    """The bytes of one sample: from `start` up to `end` in a shard."""

    shard_path: str
    shard_size: int
    shard_sha256: str
    start: int
    end: int


class RangeReader(Protocol):
    """Its methods raise `CorruptDataError` if a range is incomplete or has the wrong checksum."""

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]: ...

    def read_blocks(self, byte_range: ByteRange) -> Iterator[bytes]:
        """One range of any size, in consecutive blocks. A wrong checksum may be raised only after the last block."""
        yield from self.read_ranges([byte_range])


class MemoryReader(RangeReader):
    """`data` is the part of a file that begins at the offset `start`."""

    def __init__(self, data: bytes, start: int = 0) -> None:
        self.data = data
        self.start = start

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        pieces = [self.data[offset - self.start : offset - self.start + size] for offset, size, _ in ranges]
        return _check_pieces(pieces, ranges)


class FileReader(RangeReader):
    """`path` holds the part of a file that begins at the offset `start`. No file stays open between reads."""

    def __init__(self, path: Path, start: int = 0) -> None:
        self.path = path
        self._start = start

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        with self.path.open("rb", buffering=0) as file:
            pieces = [read_at(file, offset - self._start, size) for offset, size, _ in ranges]
        return _check_pieces(pieces, ranges)

    def read_blocks(self, byte_range: ByteRange) -> Iterator[bytes]:
        crc32 = byte_count = 0
        with self.path.open("rb", buffering=0) as file:
            file.seek(byte_range.offset - self._start)
            while block := file.read(min(_BLOCK_BYTES, byte_range.size - byte_count)):
                crc32 = isal_zlib.crc32(block, crc32)
                byte_count += len(block)
                yield block
        _check_range(byte_range, byte_count, crc32)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Like `os.pread`, which Windows lacks."""
    file.seek(offset)
    return file.read(size)


def _check_pieces(pieces: list[bytes], ranges: Sequence[ByteRange]) -> list[bytes]:
    for piece, byte_range in zip(pieces, ranges, strict=True):
        _check_range(byte_range, len(piece), isal_zlib.crc32(piece))
    return pieces


def _check_range(expected: ByteRange, size: int, crc32: int) -> None:
    if size != expected.size:
        raise CorruptDataError("the file is truncated")
    if crc32 != expected.crc32:
        raise CorruptDataError(f"wrong checksum for the {expected.size:,} bytes at offset {expected.offset:,}")
