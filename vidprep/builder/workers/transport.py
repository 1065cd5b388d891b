"""How files travel between a build and its Ray nodes: concatenated, in chunks of a bounded size."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.builder.tasks import ReadRequest, Task
from vidprep.errors import UsageError

_MAX_CHUNK_BYTES = 32 * 2**20

# Ray passes an array without a copy, but not bytes.
Chunk = NDArray[np.uint8]


class FileSlice(NamedTuple):
    path: Path
    offset: int
    size: int


class TaskBatch(NamedTuple):
    """The tasks of one remote call."""

    tasks: list[Task]
    # For each task, the files that travel with it.
    source_slices: list[list[FileSlice]]

    @property
    def total_bytes(self) -> int:
        return sum(file_slice.size for slices in self.source_slices for file_slice in slices)


class FileServer:
    """A Ray actor on the build's own machine. Each node requests from it only its own part of a long video."""

    def read_block(self, request: ReadRequest) -> bytes:
        with open(request.key, "rb") as file:
            file.seek(request.offset)
            return file.read(request.max_size)


def read_chunks(slices: Sequence[FileSlice]) -> Iterator[Chunk]:
    unread_bytes = sum(file_slice.size for file_slice in slices)
    free_space = memoryview(b"")
    for path, offset, remaining_size in slices:
        with path.open("rb", buffering=0) as file:
            file.seek(offset)
            while remaining_size:
                if not free_space:
                    chunk = np.empty(min(unread_bytes, _MAX_CHUNK_BYTES), np.uint8)
                    free_space = chunk.data
                byte_count = file.readinto(free_space[:remaining_size])
                if not byte_count:
                    raise UsageError(f"{path} changed while it was being read. Run the command again.")
                free_space = free_space[byte_count:]
                remaining_size -= byte_count
                unread_bytes -= byte_count
                if not free_space:
                    yield chunk


class ChunkReceiver:
    """Splits a stream of chunks into files again. It fetches one chunk at a time."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._unwritten = memoryview(b"")

    def write_next_file(self, path: Path, size: int) -> None:
        with path.open("wb") as file:
            while size:
                self._unwritten = self._unwritten or next(self._chunks).data
                byte_count = file.write(self._unwritten[:size])
                self._unwritten = self._unwritten[byte_count:]
                size -= byte_count
