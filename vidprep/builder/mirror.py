"""Write a dataset to a URL: work on a local copy, then upload what changed, with dataset.json last."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from vidprep.dataset import DATASET_FILE_PATTERN, DESCRIPTION_NAME, WORK_DIRECTORY
from vidprep.errors import ResourceError, UsageError, VidprepError
from vidprep.progress import track_progress
from vidprep.storage import (
    Location,
    RemoteFileNotFoundError,
    RemoteLocation,
    RemoteLock,
    acquire_lock,
    get_file_version,
    write_atomic,
)
from vidprep.threads import map_in_threads

_THREAD_COUNT = 4
_WRITE_PROBE_NAME = ".vidprep-probe"
_MANIFEST_BACKUP_PATTERN = re.compile(r"manifests/\w[\w-]*\.edited\d*\.csv")

# `get_file_version`, as JSON stores it.
_FileVersion = list[int]


@dataclass
class Output:
    # The local directory to write to.
    directory: Path
    # It is set when the `with` block ends.
    has_uploaded: bool = False


@contextmanager
def open_output(
    location: Location, sources: Sequence[Location] = (), *, includes_shards: bool = True, progress: bool = False
) -> Iterator[Output]:
    """For a URL, the directory is a local copy. That copy survives a failure, for the next run to continue with."""
    if location.local_path:
        yield Output(location.local_path)
        return
    remote = cast(RemoteLocation, location)
    _check_remote_output(remote, sources)
    key = hashlib.sha256(f"{remote.get_canonical_name()} {includes_shards}".encode()).hexdigest()[:12]
    root = Path(f".vidprep-upload-{key}").absolute()
    root.mkdir(exist_ok=True)
    with acquire_lock(root / "lock", "build", remote) as local_lock:
        mirror = _Mirror(remote, root, includes_shards, progress)
        try:
            mirror.download()
            output = Output(mirror.directory)
            yield output
            output.has_uploaded = mirror.upload()
        except BaseException as error:
            if not mirror.has_unsaved_work():
                mirror.delete_local_files()
                local_lock.delete_on_release([root])
            if isinstance(error, VidprepError):
                raise type(error)(str(error).replace(str(mirror.directory), str(remote))) from error
            raise
        mirror.delete_local_files()
        local_lock.delete_on_release([root])


def _check_remote_output(output: RemoteLocation, sources: Sequence[Location]) -> None:
    if output.is_http:
        raise UsageError(f"Nothing can be written to {output} over HTTP. Name a directory, or an s3:// address.")
    for source in sources:
        if f"{source.get_canonical_name()}/".startswith(f"{output.get_canonical_name()}/"):
            raise UsageError(f"The output would hold the source {source}. Choose another address with --out.")


def _check_writable(output: RemoteLocation) -> None:
    """Write and delete a file, which needs no rights beyond `output`, so that a build fails before it encodes."""
    probe_file = output / _WRITE_PROBE_NAME
    try:
        probe_file.create_if_absent(b"vidprep")
    except RemoteFileNotFoundError:
        raise UsageError(f"The bucket or repository of {output} does not exist. Create it first.") from None
    probe_file.remove()


class _Mirror:
    def __init__(self, remote: RemoteLocation, root: Path, includes_shards: bool, progress: bool) -> None:
        self.directory = root / "dataset"
        self._remote = remote
        self._subdirectories = ("manifests", "shards") if includes_shards else ("manifests",)
        self._includes_shards = includes_shards
        self._progress = progress
        self._remote_lock = RemoteLock(remote, root / "remote-lock-token")
        self._state_path = root / "ledger.json"
        # The hash of the server's dataset.json when this copy was made.
        self._base_hash: str | None = None
        # The local files that equal the server's.
        self._synced_files: dict[str, _FileVersion] = {}
        if self._state_path.exists():
            self._base_hash, self._synced_files = json.loads(self._state_path.read_bytes())

    def has_unsaved_work(self) -> bool:
        has_changes = self._base_hash is not None and bool(self._list_changed_paths())
        return has_changes or (self.directory / WORK_DIRECTORY).exists() or self._remote_lock.needs_release

    def delete_local_files(self) -> None:
        if self.directory.exists():
            shutil.rmtree(self.directory)
        self._state_path.unlink(missing_ok=True)

    def download(self) -> None:
        self._remote_lock.check_available()
        # The hash comes first, so that `upload` detects a commit at any later time.
        remote_hash = self._hash_remote_description()
        remote_paths = self._list_remote_paths()
        if self._includes_shards and DESCRIPTION_NAME not in remote_paths:
            _check_writable(self._remote)
        if remote_hash == self._base_hash:
            self._forget_absent_files(remote_paths)
            return
        self._state_path.unlink(missing_ok=True)
        self._base_hash = None
        for path in self._list_local_files():
            (self.directory / path).unlink()
        for _ in self._transfer("Downloading", self._download_file, sorted(filter(_is_dataset_file, remote_paths))):
            pass
        self._base_hash = remote_hash
        self._synced_files = self._list_local_files()
        self._save_state()

    def upload(self) -> bool:
        """Returns whether anything was uploaded.

        Manifests have fixed names, so a conditional write of dataset.json alone would let the losing build overwrite
        those of the winner. Every write and deletion is therefore made under the remote lock.
        """
        if not (self._list_changed_paths() or self._list_deleted_paths() or self._remote_lock.needs_release):
            return False
        with self._remote_lock.acquire():
            self._check_base_is_current()
            # Another build may have deleted what an interrupted upload of this copy left.
            self._forget_absent_files(self._list_remote_paths())
            changed_paths = self._list_changed_paths()
            self._upload_changes(changed_paths)
            for path in self._list_deleted_paths():
                (self._remote / path).remove()
        return bool(changed_paths)

    def _upload_changes(self, changed_paths: Sequence[str]) -> None:
        """A reader of the old dataset is unaffected until the last file."""
        hashed_paths = [path for path in changed_paths if path.startswith(("shards/", "index-"))]
        description_paths = [path for path in changed_paths if path == DESCRIPTION_NAME]
        other_paths = sorted(set(changed_paths) - {*hashed_paths, DESCRIPTION_NAME})
        for path in self._transfer("Uploading", self._upload_file, hashed_paths):
            self._record_as_synced([path])
        for paths in (other_paths, description_paths):
            if paths:
                self._check_base_is_current()  # The lock may have been deleted, or ignored by an older vidprep.
            for _ in self._transfer("Uploading", self._upload_file, paths):
                pass
        # Only now: after an interrupted upload, another build may restore the old manifests.
        self._record_as_synced([*other_paths, *description_paths])

    def _check_base_is_current(self) -> None:
        if self._hash_remote_description() != self._base_hash:
            raise ResourceError(f"Another build has changed {self._remote} meanwhile. Run the command again.")

    def _record_as_synced(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._synced_files[path] = list(get_file_version(self.directory / path))
        self._save_state()

    def _forget_absent_files(self, remote_paths: set[str]) -> None:
        self._synced_files = {path: version for path, version in self._synced_files.items() if path in remote_paths}

    def _transfer(self, title: str, transfer_file: Callable[[str], None], paths: Sequence[str]) -> Iterable[str]:
        thread_count = _THREAD_COUNT if self._remote.supports_concurrent_transfers else 1
        finished_paths = (path for path, _ in map_in_threads(transfer_file, paths, thread_count))
        return track_progress(finished_paths, title, unit="file", total=len(paths), enabled=self._progress)

    def _download_file(self, path: str) -> None:
        (self.directory / path).parent.mkdir(parents=True, exist_ok=True)
        (self._remote / path).download(self.directory / path)

    def _upload_file(self, path: str) -> None:
        (self._remote / path).upload(self.directory / path)

    def _hash_remote_description(self) -> str:
        return hashlib.sha256(self._remote.read_if_listed(DESCRIPTION_NAME) or b"").hexdigest()

    def _list_remote_paths(self) -> set[str]:
        paths = set(self._remote.list_current_names())
        for subdirectory in self._subdirectories:
            paths.update(f"{subdirectory}/{name}" for name in (self._remote / subdirectory).list_names())
        return paths

    def _list_deleted_paths(self) -> set[str]:
        return self._synced_files.keys() - self._list_local_files().keys()

    def _list_changed_paths(self) -> list[str]:
        return [path for path, version in self._list_local_files().items() if self._synced_files.get(path) != version]

    def _list_local_files(self) -> dict[str, _FileVersion]:
        paths = (path for name in ("", *self._subdirectories) for path in (self.directory / name).glob("*"))
        return {
            path.relative_to(self.directory).as_posix(): list(get_file_version(path))
            for path in paths
            if path.is_file()
        }

    def _save_state(self) -> None:
        write_atomic(self._state_path, json.dumps([self._base_hash, self._synced_files]).encode())


def _is_dataset_file(path: str) -> bool:
    patterns = DATASET_FILE_PATTERN, _MANIFEST_BACKUP_PATTERN
    return path == DESCRIPTION_NAME or any(pattern.fullmatch(path) for pattern in patterns)
