"""Send clips to the workers, so that the same bytes are never encoded twice."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vidprep.builder.index_files import read_index
from vidprep.builder.ranges import divide_into_ranges
from vidprep.builder.request import BuildRequest
from vidprep.builder.tasks import ClipSpec, EncodedClip, Failure, Outcome, ReadRequest, ServedFile, Task, TaskSource
from vidprep.builder.workers.cluster import RayWorkers
from vidprep.builder.workers.interface import Workers
from vidprep.builder.workers.pool import LocalWorkers
from vidprep.builder.workspace import Workspace
from vidprep.storage import RemoteLocation, get_file_version


class _SourceInUse(NamedTuple):
    source: TaskSource
    spool_file: Path | None
    version: Hashable


class EncodeQueue:
    """After `drain` returns, `outcomes` has the outcome of every clip of the current pass, by its digest."""

    def __init__(self, request: BuildRequest, workspace: Workspace, reusable_clips: Mapping[str, EncodedClip]) -> None:
        self.outcomes: dict[str, Outcome] = {}
        self.encoded_count = 0
        self._request = request
        self._workspace = workspace
        self._reusable_clips = reusable_clips
        self._is_probe = False
        self._on_clip_done: Callable[[], object] = lambda: None
        self._pending_digests: set[str] = set()
        # By the digest of the task's first clip.
        self._task_sources: dict[str, _SourceInUse] = {}
        # The ranges of one video share its spool file.
        self._spool_file_users: Counter[Path] = Counter()
        self._remote_files: dict[str, RemoteLocation] = {}
        self._workers: Workers = LocalWorkers(request.worker_count, self._record_outcomes, self._read_remote_block)

    def begin_pass(self, is_probe: bool, on_clip_done: Callable[[], object]) -> None:
        """A build has one pass that encodes, which may follow one that probes."""
        self.outcomes = {} if is_probe else dict(self._reusable_clips)
        self._is_probe = is_probe
        self._on_clip_done = on_clip_done
        if self._request.ray_address and not is_probe:  # Probing a video costs less than sending it to another machine.
            self._workers.close()
            self._workers = RayWorkers(self._request.ray_address, self._record_outcomes)

    def serve_by_ranges(self, file: RemoteLocation, source_digest: str) -> ServedFile | None:
        """A source through which workers read only the bytes that they need. None if `file` has to be copied."""
        if self._request.ray_address or not self._find_index(source_digest):
            return None
        self._remote_files[source_digest] = file
        return ServedFile(source_digest, file.get_size())

    def submit(
        self,
        source: TaskSource,
        source_digest: str,
        clips: Sequence[ClipSpec],
        spool_file: Path | None,
        version: Hashable = None,
    ) -> None:
        """`spool_file` is a temporary copy of the source. It is released when no worker needs it any more.

        `version` is what `get_file_version` gave before the source was hashed, if it is the user's own file.
        """
        new_clips = []
        for clip in clips:
            if self._is_done_or_pending(clip.digest):
                self._on_clip_done()
            else:
                new_clips.append(clip)
        self._pending_digests.update(clip.digest for clip in new_clips)
        tasks = self._create_tasks(source, source_digest, new_clips) if new_clips else []
        if spool_file and not tasks:
            self._workspace.release_spool_file(spool_file)
        elif spool_file:
            self._spool_file_users[spool_file] = len(tasks)
        for task in tasks:
            self._task_sources[task.clips[0].digest] = _SourceInUse(source, spool_file, version)
            self._workers.submit(task)

    def drain(self) -> None:
        self._workers.drain()

    def close(self) -> None:
        self._workers.close()

    def _create_tasks(self, source: TaskSource, source_digest: str, clips: Sequence[ClipSpec]) -> list[Task]:
        task = Task(
            source=source,
            clips=tuple(clips),
            settings=self._request.settings,
            staging_directory=self._workspace.staging_directory,
            computes_signatures=self._request.recipe.audit,
        )
        if self._is_probe:
            return [task._replace(is_probe=True, index_file=self._workspace.get_index_path(source_digest))]
        index_path = self._find_index(source_digest)
        if index_path is None:
            return [task]
        with index_path.open("rb") as file:
            ranges = divide_into_ranges(clips, read_index(file), self._workers.count_workers())
        return [task._replace(clips=tuple(range_clips), index_file=index_path) for range_clips in ranges]

    def _find_index(self, source_digest: str) -> Path | None:
        """The index that a probe saved for a long video. The other decoders cannot seek, so it is no use to them."""
        if self._is_probe or self._request.settings.decoder != "av":
            return None
        path = self._workspace.get_index_path(source_digest)
        return path if path.exists() else None

    def _is_done_or_pending(self, digest: str) -> bool:
        """A clip that an earlier run left in the workspace is added to `outcomes`."""
        if digest in self.outcomes or digest in self._pending_digests:
            return True
        if not self._is_probe and (staged_clip := self._workspace.find_encoded_clip(digest)):
            self.outcomes[digest] = staged_clip
            return True
        return False

    def _read_remote_block(self, request: ReadRequest) -> bytes:
        return self._remote_files[request.key].read_block(request.offset, request.max_size)

    def _record_outcomes(self, task: Task, outcomes: list[Outcome]) -> None:
        source, spool_file, version = self._task_sources.pop(task.clips[0].digest)
        if isinstance(source, Path) and version and get_file_version(source) != version:
            # Its frames would be stored under the hash of other bytes, and no later build would notice.
            for clip in task.clips:
                (task.staging_directory / clip.digest).unlink(missing_ok=True)
            outcomes = [Failure("it changed while it was being read")] * len(task.clips)
        if spool_file:
            self._spool_file_users[spool_file] -= 1
            if self._spool_file_users[spool_file] == 0:
                del self._spool_file_users[spool_file]
                self._workspace.release_spool_file(spool_file)
        for clip, outcome in zip(task.clips, outcomes, strict=True):
            self._pending_digests.remove(clip.digest)
            self.outcomes[clip.digest] = outcome
            if isinstance(outcome, EncodedClip):
                self.encoded_count += 1
            self._on_clip_done()
