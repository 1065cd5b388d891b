"""A built dataset at a URL. Nearby ranges are merged into one request, and every reply is checked."""

import errno
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from vidprep.errors import CorruptDataError
from vidprep.storage.cache import SampleCache
from vidprep.storage.ranges import ByteRange, FileReader, MemoryReader, RangeReader, SampleExtent, read_at
from vidprep.storage.remote import RemoteLocation
from vidprep.storage.retries import RemoteFileNotFoundError, retry_on_corruption

# A request costs about as much as this many bytes, so a smaller gap is read through, and a smaller sample whole.
_MAX_GAP_BYTES = 128 * 2**10
_MAX_WHOLE_SAMPLE_BYTES = 2**20


class RemoteStore:
    def __init__(self, root: RemoteLocation, cache: SampleCache | None) -> None:
        self.root = root
        self.cache = cache
        self._shard_copies_by_process: dict[int, _ShardCopies] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_shard_copies_by_process": {}}

    def read_file(self, path: str, is_intact: Callable[[bytes], bool]) -> bytes:
        data = b""

        def read_and_check() -> None:
            nonlocal data
            data = (self.root / path).read_bytes()
            if not is_intact(data):
                raise CorruptDataError("wrong checksum")

        with _translate_missing_file(), suppress(CorruptDataError):
            retry_on_corruption(read_and_check)
        return data

    def open_file(self, path: str, expected_size: int) -> BinaryIO:
        """A temporary copy, which is deleted when it is closed."""
        descriptor, name = tempfile.mkstemp(prefix="vidprep-")
        os.close(descriptor)  # Windows would not let the download replace a file that is open.
        copy_path = Path(name)
        try:
            with _translate_missing_file(), suppress(CorruptDataError):
                retry_on_corruption(lambda: _download_and_check_size(self.root / path, copy_path, expected_size))
            return _open_and_delete(copy_path)
        except BaseException:
            with suppress(OSError):
                copy_path.unlink()
            raise

    def get_sample_reader(self, extent: SampleExtent) -> RangeReader:
        return _SampleReader(self, extent)

    def is_available_locally(self, extent: SampleExtent) -> bool:
        return self.cache is not None and self.cache.get_path(extent).exists()

    def fetch_spans(self, extent: SampleExtent, spans: Sequence[range]) -> list[MemoryReader]:
        shard = self.root / extent.shard_path
        with _translate_missing_file():
            if shard.supports_ranges(extent.shard_size):
                blocks = shard.read_spans(spans, extent.shard_size)
            else:
                shard_copies = self._shard_copies_by_process.setdefault(os.getpid(), _ShardCopies())
                with shard_copies.get_copy(shard, extent).open("rb") as copy:
                    blocks = [read_at(copy, span.start, len(span)) for span in spans]
        return [MemoryReader(block, span.start) for block, span in zip(blocks, spans, strict=True)]


class _SampleReader(RangeReader):
    def __init__(self, store: RemoteStore, extent: SampleExtent) -> None:
        self._store = store
        self._extent = extent
        self._local_copy: RangeReader | None = None
        if store.cache:
            self._local_copy = FileReader(store.cache.get_path(extent), extent.start)

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        if self._local_copy:
            with suppress(CorruptDataError, OSError):  # If the copy is missing or corrupt, the server has the original.
                return self._local_copy.read_ranges(ranges)
        return retry_on_corruption(lambda: self._fetch_ranges(ranges))

    def _fetch_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        extent, cache = self._extent, self._store.cache
        sample_span = range(extent.start, extent.end)
        if cache and len(sample_span) > cache.limit_bytes:
            cache = None
        # The next epoch reads other frames, so the cache stores the whole sample.
        if cache or len(sample_span) <= _MAX_WHOLE_SAMPLE_BYTES:
            (sample,) = self._store.fetch_spans(extent, [sample_span])
            pieces = sample.read_ranges(ranges)
            self._local_copy = sample
            if cache:
                cache.store_sample(extent, sample.data)
            return pieces
        blocks = self._store.fetch_spans(extent, _merge_ranges(ranges))
        pieces = []
        for byte_range in ranges:
            block = blocks[bisect_right(blocks, byte_range.offset, key=lambda block: block.start) - 1]
            pieces += block.read_ranges([byte_range])
        return pieces


class _ShardCopies:
    """A server that ignores ranges sends each shard once, into a directory that is deleted when the process ends."""

    def __init__(self) -> None:
        self._directory: Path | None = None
        self._lock = threading.Lock()
        self._shard_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def get_copy(self, shard: RemoteLocation, extent: SampleExtent) -> Path:
        with self._lock:
            if self._directory is None:
                self._directory = Path(tempfile.mkdtemp(prefix="vidprep-shards-"))
                weakref.finalize(self, _remove_directory, self._directory, os.getpid())
            copy = self._directory / extent.shard_sha256
            shard_lock = self._shard_locks[extent.shard_sha256]
        with shard_lock:
            if not copy.exists():
                temporary_path = copy.with_suffix(".partial")
                _download_and_check_size(shard, temporary_path, extent.shard_size)
                with temporary_path.open("rb") as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != extent.shard_sha256:
                        raise CorruptDataError("wrong checksum")
                temporary_path.replace(copy)
        return copy


def _merge_ranges(ranges: Sequence[ByteRange]) -> list[range]:
    """Sorted spans that cover `ranges`, with gaps of over `_MAX_GAP_BYTES` between them."""
    spans: list[range] = []
    for offset, size, _ in sorted(ranges):
        is_near_previous = spans and offset <= spans[-1].stop + _MAX_GAP_BYTES
        start = spans.pop().start if is_near_previous else offset
        spans.append(range(start, offset + size))
    return spans


def _download_and_check_size(file: RemoteLocation, target: Path, expected_size: int) -> None:
    file.download(target)
    if (size := target.stat().st_size) != expected_size:
        raise CorruptDataError(f"a reply had {size:,} of {expected_size:,} bytes")


def _open_and_delete(path: Path) -> BinaryIO:
    """The file's space is freed when it is closed, even if the process is killed."""
    if sys.platform == "win32":
        return open(os.open(path, os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY), "rb")
    file = path.open("rb")
    path.unlink()
    return file


@contextmanager
def _translate_missing_file() -> Iterator[None]:
    """A missing file is a fault of the dataset, wherever the dataset is."""
    try:
        yield
    except RemoteFileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "the server has no such file") from None


def _remove_directory(directory: Path, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:  # A forked child inherits this finalizer.
        shutil.rmtree(directory, ignore_errors=True)
