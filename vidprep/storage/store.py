"""The interface through which a built dataset reads its files, and its local implementation."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, Protocol

from vidprep.storage.location import LocalLocation, Location
from vidprep.storage.ranges import FileReader, RangeReader, SampleExtent


class Store(Protocol):
    """Paths are relative to the dataset's directory. A missing file raises `FileNotFoundError`."""

    @property
    def root(self) -> Location: ...

    def read_file(self, path: str, is_intact: Callable[[bytes], bool]) -> bytes:
        """A server is asked again if its reply is not intact. The last reply is returned in any case."""

    def open_file(self, path: str, expected_size: int) -> BinaryIO:
        """A server is asked again if its reply has another size. The last reply is returned in any case."""

    def get_sample_reader(self, extent: SampleExtent) -> RangeReader:
        """It takes offsets in the shard, within `extent`."""

    def is_available_locally(self, extent: SampleExtent) -> bool: ...


class LocalStore:
    def __init__(self, directory: Path) -> None:
        self.root = LocalLocation(directory)
        self._directory = directory.absolute()  # The process may change its working directory later.
        self._shard_readers: dict[str, FileReader] = {}

    def read_file(self, path: str, is_intact: Callable[[bytes], bool]) -> bytes:
        return (self._directory / path).read_bytes()

    def open_file(self, path: str, expected_size: int) -> BinaryIO:
        return (self._directory / path).open("rb")

    def get_sample_reader(self, extent: SampleExtent) -> FileReader:
        if extent.shard_path not in self._shard_readers:
            self._shard_readers[extent.shard_path] = FileReader(self._directory / extent.shard_path)
        return self._shard_readers[extent.shard_path]

    def is_available_locally(self, extent: SampleExtent) -> bool:
        return True
