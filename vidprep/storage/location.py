"""One interface for a file or a directory at a path or a URL, and its local implementation."""

import errno
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, Self


class Location(ABC):
    """A local location raises `OSError`, and a remote one `NetworkError`. `str()` of it has no credentials."""

    __slots__ = ()
    # None if the location is remote.
    local_path: Path | None

    @property
    def is_remote(self) -> bool:
        return self.local_path is None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, relative_path: str) -> Self: ...

    @abstractmethod
    def get_canonical_name(self) -> str:
        """Equal for all locations of one file, such as the links to it."""

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_directory(self) -> bool: ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def list_names(self) -> list[str]: ...

    @abstractmethod
    def get_size(self) -> int: ...

    @abstractmethod
    def get_version(self) -> Hashable:
        """A value that changes when the file does."""

    @abstractmethod
    def read_bytes(self) -> bytes: ...

    @abstractmethod
    def read_chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        """The whole file. The first chunk has at most `chunk_bytes`."""

    @abstractmethod
    def open(self) -> BinaryIO:
        """A seekable file that reads only the parts that are asked for."""


def get_file_version(path: Path) -> tuple[int, ...]:
    """It changes when the file is written or replaced. It is empty if the file does not exist."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns


class LocalLocation(Location):
    __slots__ = ("local_path",)
    local_path: Path

    def __init__(self, path: Path) -> None:
        self.local_path = path

    def __str__(self) -> str:
        return str(self.local_path)

    def __truediv__(self, relative_path: str) -> Self:
        return type(self)(self.local_path / relative_path)

    @property
    def name(self) -> str:
        """Also for `.` and `..`, which give the name of the directory that they refer to."""
        name = self.local_path.name
        return os.path.basename(os.path.abspath(self.local_path)) if name in ("", "..") else name

    @property
    def parent(self) -> Self:
        return type(self)(self.local_path.parent)

    def get_canonical_name(self) -> str:
        return os.path.realpath(self.local_path)

    def exists(self) -> bool:
        return self.local_path.exists()

    def is_directory(self) -> bool:
        return os.path.isdir(self.local_path)

    def is_file(self) -> bool:
        return os.path.isfile(self.local_path)

    def list_names(self) -> list[str]:
        return os.listdir(self.local_path)

    def get_size(self) -> int:
        return self.local_path.stat().st_size

    def get_version(self) -> Hashable:
        return get_file_version(self.local_path)

    def read_bytes(self) -> bytes:
        return self.local_path.read_bytes()

    def read_chunks(self, chunk_bytes: int) -> Iterator[bytes]:
        if not stat.S_ISREG(os.stat(self.local_path).st_mode):  # Opening a pipe or a device could block forever.
            raise OSError(errno.EINVAL, "not a regular file")
        with self.open() as file:
            yield from iter(partial(file.read, chunk_bytes), b"")

    def open(self) -> BinaryIO:
        return self.local_path.open("rb", buffering=0)
