"""Keep a second writer out of a directory at a URL."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vidprep.errors import NetworkError, ResourceError
from vidprep.storage.atomic import write_atomic
from vidprep.storage.remote import RemoteLocation

_LOCK_NAME = ".vidprep-lock"


class RemoteLock:
    """The lock is a file that holds a random token, and is created only if it does not exist.

    It never expires, because a holder that is merely slow could then overwrite the files of the next holder. Instead,
    a copy of the token at `token_path` lets the next run take over from one that was killed. The caller must therefore
    hold a local lock that covers `token_path`.
    """

    def __init__(self, directory: RemoteLocation, token_path: Path) -> None:
        self._directory = directory
        self._file = directory / _LOCK_NAME
        self._token_path = token_path

    @property
    def needs_release(self) -> bool:
        """Whether the server may have a lock file with this token."""
        return self._token_path.exists()

    def check_available(self) -> None:
        holder_token = self._read_holder_token()
        if holder_token is not None and holder_token != self._read_own_token():
            raise self._create_conflict_error()

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Fail at once if another writer holds the lock."""
        if not self.needs_release:
            write_atomic(self._token_path, uuid.uuid4().hex.encode())
        token = self._token_path.read_bytes()
        try:
            if self._read_holder_token() is None:
                self._file.create_if_absent(token)
            # The content decides: a retried request finds the file that its own first attempt created.
            if self._read_holder_token() != token:
                raise self._create_conflict_error()
            yield
        except BaseException:
            with suppress(NetworkError):  # The first error is the one to report. The next run releases the lock.
                self._release()
            raise
        self._release()

    def _release(self) -> None:
        if self._read_holder_token() == self._read_own_token():
            self._file.remove()
        self._token_path.unlink()

    def _read_own_token(self) -> bytes | None:
        return self._token_path.read_bytes() if self.needs_release else None

    def _read_holder_token(self) -> bytes | None:
        return self._directory.read_if_listed(_LOCK_NAME)

    def _create_conflict_error(self) -> ResourceError:
        return ResourceError(
            f"Another build is uploading to {self._directory}. Wait for it, then run the command again. "
            f"If none is running, delete {self._file}."
        )
