"""The hidden directory in which a build keeps its unfinished work. Only vidprep writes there."""

import itertools
import os
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vidprep.builder.staging import read_staged_clip
from vidprep.builder.tasks import EncodedClip
from vidprep.dataset import COMMIT_MARKER, DESCRIPTION_NAME, WORK_DIRECTORY, has_build_output, scan_shard
from vidprep.errors import UsageError
from vidprep.manifests import COLUMNS, Recipe
from vidprep.storage import LocalLocation, Location, acquire_lock, write_atomic

_OUTPUT_NAMES = (DESCRIPTION_NAME, "shards", "manifests", "duplicates.csv")
_MAX_REUSED_SPOOL_FILE_BYTES = 2**20
_SPOOL_BUFFER_BYTES = 256 * 2**10


class Workspace:
    def __init__(self, output_directory: Path, settings_key: str) -> None:
        self.output_directory = output_directory
        self.root = output_directory / WORK_DIRECTORY
        # Temporary files, which no later run uses.
        self.spool_directory = self.root / "spool"
        # A later run reuses these, but never across settings or versions.
        self.staging_directory = self.root / settings_key / "clips"
        self.shard_directory = self.root / settings_key / "shards"
        self.has_changed_output = False
        # What the user should know about those changes.
        self.messages: list[str] = []
        self._spool_counter = itertools.count()
        self._reusable_spool_files: list[Path] = []
        self._packed_clips: dict[str, EncodedClip] = {}

    def prepare(self) -> None:
        shutil.rmtree(self.spool_directory, ignore_errors=True)
        for directory in (self.spool_directory, self.staging_directory, self.shard_directory):
            directory.mkdir(parents=True, exist_ok=True)
        # Packing deletes a clip's staged file, so a build that stopped while packing has some clips only in shards.
        for shard in self.shard_directory.glob("*.tar"):
            try:
                self._packed_clips |= {
                    metadata["source_sha256"]: EncodedClip.from_metadata(shard, extent, metadata)
                    for metadata, extent in scan_shard(shard)
                }
            except (tarfile.TarError, ValueError):
                shard.unlink()

    def find_encoded_clip(self, digest: str) -> EncodedClip | None:
        return self._packed_clips.get(digest) or read_staged_clip(self.staging_directory / digest)

    def get_index_path(self, source_digest: str) -> Path:
        return self.spool_directory / f"index-{source_digest}"

    def open_spool_file(self) -> BinaryIO:
        """A temporary file to write from its start. It may hold old data: reuse costs far less than creation."""
        if self._reusable_spool_files:
            return self._reusable_spool_files.pop().open("r+b", _SPOOL_BUFFER_BYTES)
        return self._create_spool_path().open("wb", _SPOOL_BUFFER_BYTES)

    def release_spool_file(self, path: Path) -> None:
        if path.stat().st_size > _MAX_REUSED_SPOOL_FILE_BYTES:
            path.unlink()
        else:
            self._reusable_spool_files.append(path)

    def clear(self) -> None:
        """Delete all staged work, under any settings."""
        for directory in filter(Path.is_dir, self.root.iterdir()):
            shutil.rmtree(directory)

    def has_staged_work(self) -> bool:
        return any(self.root.glob("*/clips/*")) or any(self.root.glob("*/shards/*"))

    def write_output_file(self, relative_path: str, data: bytes) -> None:
        """Replace one file of the dataset atomically, unless it already has these bytes."""
        path = self.output_directory / relative_path
        if path.is_file() and path.read_bytes() == data:
            return
        path.parent.mkdir(exist_ok=True)
        write_atomic(path, data, self._create_spool_path())
        self.has_changed_output = True

    def _create_spool_path(self) -> Path:
        return self.spool_directory / str(next(self._spool_counter))


@contextmanager
def open_workspace(output_directory: Path, settings_key: str = "split") -> Iterator[Workspace]:
    """Lock the output directory. Staged work survives a failure, for the next run to use."""
    workspace = Workspace(output_directory, settings_key)
    created_directories = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    with acquire_lock(workspace.root / "lock", "build", output_directory) as lock:
        try:
            workspace.prepare()
            yield workspace
        finally:
            # Until dataset.json exists, the work directory is the only sign that vidprep wrote the other files.
            has_shards = (output_directory / "shards").exists()
            is_partly_committed = has_shards and not (output_directory / DESCRIPTION_NAME).exists()
            keeps_root = (
                workspace.has_staged_work() or is_partly_committed or (output_directory / COMMIT_MARKER).exists()
            )
            shutil.rmtree(workspace.spool_directory, ignore_errors=True)
            if not keeps_root:
                with suppress(OSError):
                    workspace.clear()
                    lock.delete_on_release([workspace.root, *created_directories])


def check_output_directory(output_directory: Path, sources: Sequence[Location], recipe: Recipe) -> None:
    """Refuse an output directory in which the build could change a file that vidprep did not write."""
    resolved_output = output_directory.resolve()
    reserved_paths = [resolved_output / name for name in (*_OUTPUT_NAMES, WORK_DIRECTORY)]
    for source in filter(None, (source.local_path for source in sources)):
        if source.resolve() == resolved_output or any(map(source.resolve().is_relative_to, reserved_paths)):
            raise UsageError(f"The output would go into the source {source}. Choose another directory with --out.")
    if output_directory.exists() and not output_directory.is_dir():
        raise UsageError(f"{output_directory} is a file. Choose a directory with --out.")

    output_names = [*_OUTPUT_NAMES, "cuts.csv"] if recipe.is_pooled else _OUTPUT_NAMES
    existing_names = [name for name in output_names if os.path.lexists(output_directory / name)]
    if _has_only_vidprep_manifests(output_directory / "manifests"):
        existing_names.remove("manifests")  # Users may copy manifests here before a build, to keep their splits.
    if existing_names and not has_build_output(LocalLocation(output_directory)):
        raise UsageError(
            f"{output_directory} already has {' and '.join(existing_names)}, which vidprep did not write. "
            "Choose another directory with --out."
        )


def _has_only_vidprep_manifests(directory: Path) -> bool:
    header = ",".join(COLUMNS).encode()
    return directory.is_dir() and all(file.read_bytes().startswith(header) for file in directory.glob("*.csv"))
