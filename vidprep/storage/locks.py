"""Keep a second writer out of a directory."""

import errno
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from vidprep.errors import ResourceError


class HeldLock:
    """The lock's file remains after its release, unless `delete_on_release` is called."""

    def __init__(self, path: Path, lock: filelock.BaseFileLock) -> None:
        self._path = path
        self._lock = lock
        self._directories_to_delete: Sequence[Path] | None = None

    def delete_on_release(self, directories: Sequence[Path]) -> None:
        """Delete the lock's file, and then each of `directories` in order, until one is not empty."""
        self._directories_to_delete = directories

    def release(self) -> None:
        if self._directories_to_delete is None:
            self._lock.release()
            if sys.platform == "win32":  # filelock deletes the file there, but it may mark its directory as vidprep's.
                with suppress(OSError):
                    self._path.touch()
            return
        # On POSIX, deleting the file after the release could delete the next writer's lock. Windows refuses to delete
        # an open file, so there it has to be done after the release, and cannot affect the next writer.
        try:
            is_deleted = _try_delete_file(self._path)
        finally:
            self._lock.release()
        if not is_deleted:
            _try_delete_file(self._path)
        with suppress(OSError):
            for directory in self._directories_to_delete:
                directory.rmdir()


@contextmanager
def acquire_lock(lock_path: Path, writer_name: str, output_directory: object) -> Iterator[HeldLock]:
    """Fail at once if the lock is held. Where `flock` is supported, it is released even if this process is killed."""
    advice = "Wait for it, or choose another --out."
    lock: filelock.BaseFileLock = filelock.FileLock(lock_path, blocking=False)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        if not _acquire_if_supported(lock):
            # This lock is the existence of a file, which a killed writer leaves behind.
            lock = filelock.SoftFileLock(f"{lock_path}.soft", blocking=False)
            advice += f" If none is running, delete {lock.lock_file}."
            lock.acquire()
    # The other two mean that the holder is just removing the lock's directory.
    except (filelock.Timeout, FileNotFoundError, FileExistsError):
        raise ResourceError(f"Another {writer_name} is writing to {output_directory}. {advice}") from None
    held_lock = HeldLock(lock_path, lock)
    try:
        yield held_lock
    finally:
        held_lock.release()


def _acquire_if_supported(lock: filelock.BaseFileLock) -> bool:
    """Some NFS and Lustre mounts have no `flock`."""
    try:
        lock.acquire()
    except NotImplementedError:
        return False
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS):
            raise
        return False
    return True


def _try_delete_file(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
