"""Seekable files whose bytes come from somewhere else."""

import io
from collections.abc import Callable
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_BLOCK_BYTES = 16 * 2**20
_FIRST_BLOCK_BYTES = 256 * 2**10


class VirtualFile(io.RawIOBase):
    """A read-only file of `size` bytes. A subclass implements `read_at`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._position = 0

    def read_at(self, offset: int, buffer: memoryview) -> int:
        """Read at least one byte into `buffer`, from an `offset` below `size`. Returns the byte count."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self.size:
            return 0
        byte_count = self.read_at(self._position, memoryview(buffer).cast("B"))
        self._position += byte_count
        return byte_count


class BlockFile(VirtualFile):
    """Serves small reads from larger requests, which grow while the reads are sequential."""

    def __init__(self, read_block: Callable[[int, int], bytes], size: int) -> None:
        """`read_block` takes an offset and a maximum size."""
        super().__init__(size)
        self._read_block = read_block
        self._block = b""
        self._block_start = 0

    def read_at(self, offset: int, buffer: memoryview) -> int:
        block_end = self._block_start + len(self._block)
        if self._block and offset == block_end:
            self._block = self._read_next_block(offset, min(2 * len(self._block), MAX_BLOCK_BYTES))
            self._block_start = offset
        elif not self._block_start <= offset < block_end:
            self._block = self._read_block(offset, _FIRST_BLOCK_BYTES)
            self._block_start = offset
        piece = memoryview(self._block)[offset - self._block_start :][: len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)

    def _read_next_block(self, offset: int, max_size: int) -> bytes:
        return self._read_block(offset, max_size)


class ReadAheadFile(BlockFile):
    """While reads are sequential, a thread requests the following block in advance."""

    _thread: ThreadPool | None = None
    # The offset of that block, and its request.
    _prefetch: tuple[int, AsyncResult[bytes]] | None = None

    def close(self) -> None:
        if self._thread:
            self._thread.terminate()
        super().close()

    def _read_next_block(self, offset: int, max_size: int) -> bytes:
        prefetch_offset, prefetch = self._prefetch or (None, None)
        block = prefetch.get() if prefetch and prefetch_offset == offset else self._read_block(offset, max_size)
        self._thread = self._thread or ThreadPool(1)
        next_offset = offset + len(block)
        self._prefetch = next_offset, self._thread.apply_async(self._read_block, (next_offset, max_size))
        return block
