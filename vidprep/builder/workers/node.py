"""What runs on a Ray node."""

import functools
import itertools
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vidprep.builder.staging import get_staged_file_size
from vidprep.builder.tasks import ClipSpec, EncodedClip, Outcome, ReadRequest, ServedFile, Task
from vidprep.builder.workers.pool import LocalWorkers
from vidprep.builder.workers.transport import Chunk, ChunkReceiver, FileSlice, TaskBatch, read_chunks
from vidprep.errors import ResourceError, UsageError
from vidprep.extras import import_optional
from vidprep.storage import acquire_lock

_DIRECTORY_PREFIX = "vidprep-ray-"


class _TaskRunner:
    """Each Ray worker has one child process, so a crash or a hang fails one task, as it does without Ray."""

    def __init__(self) -> None:
        self.worker = LocalWorkers(1, self._record_outcomes, self._read_block)
        self.outcomes_by_clips: dict[tuple[ClipSpec, ...], list[Outcome]] = {}
        # The handle of the current build's `FileServer`.
        self.file_server: Any = None

    def _record_outcomes(self, task: Task, outcomes: list[Outcome]) -> None:
        self.outcomes_by_clips[task.clips] = outcomes

    def _read_block(self, request: ReadRequest) -> bytes:
        block: bytes = import_optional("ray").get(self.file_server.read_block.remote(request))
        return block


def encode_batch(
    batch: TaskBatch,
    first_chunk: Chunk,
    other_chunk_references: Sequence[Any],
    file_server: Any,
    expected_versions: dict[str, str],
) -> Iterator[Any]:
    """Yields a list with each task's outcomes, and then the chunks of the staged files."""
    _check_library_versions(batch.tasks[0].settings.get_library_versions(), expected_versions)
    _remove_abandoned_directories()
    runner = _get_task_runner()
    runner.file_server = file_server
    receiver = ChunkReceiver(itertools.chain([first_chunk], map(import_optional("ray").get, other_chunk_references)))
    with _open_temporary_directory() as directory:
        try:
            for task_index, (task, slices) in enumerate(zip(batch.tasks, batch.source_slices, strict=True)):
                file_sizes = [file_slice.size for file_slice in slices]
                source_path = directory / f"source-{task_index}"
                receiver.write_next_file(source_path, sum(file_sizes))
                runner.worker.submit(_relocate_task(task, file_sizes, source_path))
            runner.worker.drain()
        except BaseException:
            runner.worker.close()
            _get_task_runner.cache_clear()
            raise
        outcomes_by_task = [runner.outcomes_by_clips.pop(task.clips) for task in batch.tasks]
        yield outcomes_by_task
        clips = (outcome for outcomes in outcomes_by_task for outcome in outcomes if isinstance(outcome, EncodedClip))
        yield from read_chunks([FileSlice(clip.path, 0, get_staged_file_size(clip)) for clip in clips])


def _check_library_versions(versions: dict[str, str], expected_versions: dict[str, str]) -> None:
    if mismatches := [f"{name} {version}" for name, version in expected_versions.items() if versions[name] != version]:
        raise UsageError(
            f"The Ray node {socket.gethostname()} would give other bytes. Install {', '.join(mismatches)} there."
        )


def _relocate_task(task: Task, file_sizes: Sequence[int], source_path: Path) -> Task:
    """The task with this node's paths. All of its source files are concatenated in `source_path`."""
    task = task._replace(staging_directory=source_path.parent)
    if isinstance(task.source, ServedFile):
        return task
    if isinstance(task.source, Path):
        return task._replace(source=source_path)
    images = zip(task.source, itertools.accumulate(file_sizes, initial=0), strict=False)
    return task._replace(source=[image._replace(path=str(source_path), offset=offset) for image, offset in images])


@functools.cache
def _get_task_runner() -> _TaskRunner:
    return _TaskRunner()


@contextmanager
def _open_temporary_directory() -> Iterator[Path]:
    with (
        tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX, ignore_cleanup_errors=True) as directory,
        acquire_lock(Path(directory, "lock"), "build", directory),
    ):
        yield Path(directory)


def _remove_abandoned_directories() -> None:
    """Ray kills its workers when a build stops, so the next build removes their directories."""
    sources = Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*/source-*")  # They are written under the lock.
    for directory in {source.parent for source in sources}:
        with suppress(OSError, ResourceError), acquire_lock(directory / "lock", "build", directory):
            shutil.rmtree(directory)
