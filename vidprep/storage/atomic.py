"""Replace a file in one step, so that a kill or a full disk leaves the old file intact."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

# The delay before each retry of a rename. They sum to about 2.5 s.
_RENAME_BACKOFF_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28)


@contextmanager
def open_atomic(path: Path, temporary_path: Path | None = None) -> Iterator[BinaryIO]:
    """Write to `temporary_path`, which is beside `path` by default, and rename it to `path` on success."""
    temporary_path = temporary_path or path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_with_retries(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes, temporary_path: Path | None = None) -> None:
    with open_atomic(path, temporary_path) as file:
        file.write(data)


def _replace_with_retries(source: Path, target: Path) -> None:
    """Windows refuses the rename while a reader or a virus scanner has either file open."""
    for delay_seconds in _RENAME_BACKOFF_SECONDS:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(delay_seconds)
    source.replace(target)
