"""A local copy of remote samples, with a size limit. Processes on one machine can share it."""

import os
import re
from contextlib import suppress
from pathlib import Path

import filelock

from vidprep.storage.ranges import SampleExtent

_ENTRY_NAME_PATTERN = re.compile(r"[0-9a-f]{64}-\d+")
# Eviction goes down to this fraction of the limit, so that the directory is not listed for every new sample.
_FRACTION_AFTER_EVICTION = 0.9


class SampleCache:
    """An entry is named after its shard's hash, so a rebuilt dataset never gets a stale one."""

    def __init__(self, directory: Path, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._directory = directory.expanduser().absolute() / "vidprep-samples"
        self._directory.mkdir(parents=True, exist_ok=True)

    def get_path(self, extent: SampleExtent) -> Path:
        """The path of a sample, if it is cached. It may be evicted at any time."""
        return self._directory / f"{extent.shard_sha256}-{extent.start}"

    def store_sample(self, extent: SampleExtent, data: bytes) -> None:
        """A failure to write, as on a full disk, is ignored: it only costs requests."""
        with suppress(OSError), filelock.FileLock(self._directory / "lock", poll_interval=0.002):
            self._reserve(len(data))
            temporary_path = self._directory / "partial"
            temporary_path.write_bytes(data)
            temporary_path.replace(self.get_path(extent))

    def _reserve(self, byte_count: int) -> None:
        """An entry is counted before it is written, so that a kill in between cannot hide it from the limit."""
        with open(os.open(self._directory / "size", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as size_file:
            recorded_size = size_file.read()
            total_bytes = int(recorded_size) if recorded_size.isdigit() else self.limit_bytes
            if total_bytes + byte_count > self.limit_bytes:
                total_bytes = self._evict_oldest(int(_FRACTION_AFTER_EVICTION * self.limit_bytes) - byte_count)
            size_file.seek(0)
            size_file.write(b"%020d" % (total_bytes + byte_count))

    def _evict_oldest(self, max_bytes: int) -> int:
        """Returns the size of the remaining entries, which is at most `max_bytes`."""
        entries = [entry for entry in os.scandir(self._directory) if _ENTRY_NAME_PATTERN.fullmatch(entry.name)]
        total_bytes = sum(entry.stat().st_size for entry in entries)
        for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns):
            if total_bytes <= max_bytes:
                break
            total_bytes -= entry.stat().st_size
            os.unlink(entry.path)
        return total_bytes
