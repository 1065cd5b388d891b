"""Encode on a Ray cluster. Sources and results travel as Ray objects, so the nodes need no shared disk."""

import logging
import math
import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vidprep.builder.staging import get_staged_file_size
from vidprep.builder.tasks import EncodedClip, Outcome, ServedFile, Task
from vidprep.builder.workers.interface import TaskCallback
from vidprep.builder.workers.node import encode_batch
from vidprep.builder.workers.transport import ChunkReceiver, FileServer, FileSlice, TaskBatch, read_chunks
from vidprep.errors import NetworkError, UsageError, VidprepError
from vidprep.extras import import_optional

# A remote call costs a few milliseconds, so small clips travel together.
_MIN_BATCH_BYTES = 4 * 2**20
_MAX_BATCH_TASKS = 32
_MAX_BYTES_IN_FLIGHT = 2 * 2**30
_MAX_RETRIES = 5
_FILE_SERVER_THREADS = 8
_CONNECT_TIMEOUT_SECONDS = 10
_CLUSTER_SIZE_REFRESH_SECONDS = 5


class RayWorkers:
    def __init__(self, address: str, on_task_done: TaskCallback) -> None:
        self._ray = _connect(address)
        # By default, Ray fills the nearest node first, and sometimes leaves others idle.
        self._remote_encode = self._ray.remote(max_retries=_MAX_RETRIES, scheduling_strategy="SPREAD")(encode_batch)
        self._on_task_done = on_task_done
        self._unsent_batch = TaskBatch([], [])
        self._batch_by_call: dict[Any, TaskBatch] = {}
        self._file_server: Any = None
        self._worker_count = 1
        self._last_refresh_time = -math.inf

    def count_workers(self) -> int:
        if time.monotonic() > self._last_refresh_time + _CLUSTER_SIZE_REFRESH_SECONDS:  # Nodes join and leave.
            self._worker_count = max(1, int(self._ray.cluster_resources().get("CPU", 0)))
            self._last_refresh_time = time.monotonic()
        return self._worker_count

    def submit(self, task: Task) -> None:
        if task.index_file:  # A range of a long video.
            self._file_server = self._file_server or _start_file_server(self._ray)
            served_task = task._replace(source=_serve_file(task.source), index_file=_serve_file(task.index_file))
            self._send_batch(TaskBatch([served_task], [[]]))
            return
        batch = self._unsent_batch
        batch.tasks.append(task)
        batch.source_slices.append(_list_source_slices(task))
        if batch.total_bytes >= _MIN_BATCH_BYTES or len(batch.tasks) == _MAX_BATCH_TASKS:
            self._send_unsent_batch()

    def drain(self) -> None:
        self._send_unsent_batch()
        while self._batch_by_call:
            self._receive_batch()

    def close(self) -> None:
        self._ray.shutdown()  # This also cancels the calls in flight.

    def _send_unsent_batch(self) -> None:
        batch, self._unsent_batch = self._unsent_batch, TaskBatch([], [])
        if batch.tasks:
            self._send_batch(batch)

    def _send_batch(self, batch: TaskBatch) -> None:
        while self._batch_by_call and not self._has_capacity_for(batch):
            self._receive_batch()
        slices = [file_slice for slices in batch.source_slices for file_slice in slices]
        # Ray fetches a direct argument before the call starts. A call that waits gives its core to a new process.
        first_chunk, *other_chunks = [self._ray.put(chunk) for chunk in read_chunks(slices)] or [None]
        library_versions = batch.tasks[0].settings.get_library_versions()
        call = self._remote_encode.remote(batch, first_chunk, other_chunks, self._file_server, library_versions)
        self._batch_by_call[call] = batch

    def _has_capacity_for(self, batch: TaskBatch) -> bool:
        max_call_count = 2 * self.count_workers() + 2  # More calls than cores make an autoscaling cluster grow.
        bytes_in_flight = sum(other.total_bytes for other in (batch, *self._batch_by_call.values()))
        return len(self._batch_by_call) < max_call_count and bytes_in_flight <= _MAX_BYTES_IN_FLIGHT

    def _receive_batch(self) -> None:
        (call,), _ = self._ray.wait(list(self._batch_by_call))
        try:
            replies = map(self._ray.get, call)
            outcomes_by_task = next(replies)
            receiver = ChunkReceiver(replies)
            for task, outcomes in zip(self._batch_by_call.pop(call).tasks, outcomes_by_task, strict=True):
                self._on_task_done(task, _stage_clips(task, outcomes, receiver))
            # The call removes its directory after its last reply, and `close` would kill it before that.
            next(replies, None)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, VidprepError):
                raise cause from None
            raise NetworkError(
                f"The Ray cluster failed: {str(cause or error).strip().splitlines()[-1]}\nEach node needs this "
                "vidprep, and free space in its temporary directory. A rerun continues from here."
            ) from error


def _connect(address: str) -> Any:
    ray = import_optional("ray")
    host, _, port = address.rpartition(":")
    if address != "auto" and not (port.isdecimal() and int(port) < 2**16 and "/" not in host):
        raise UsageError(f"--ray is {address!r}. On a machine of the cluster, give auto or the head's HOST:PORT.")
    try:
        if address != "auto":  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
        with _disable_uv_runtime_environment(ray):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:
        raise NetworkError(f"Cannot join a Ray cluster at {address}: {error}. Check it with `ray status`.") from error
    return ray


@contextmanager
def _disable_uv_runtime_environment(ray: Any) -> Iterator[None]:
    """Under `uv run`, `ray.init` uploads the working directory, with any datasets in it, and installs it on each node.

    Ray reads the variable that disables this at import, which may be past. Setting it would also affect the caller's
    own use of Ray. The constant that holds its value is therefore changed, unless the user has set the variable.
    """
    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    constants = ray._private.ray_constants
    original_value = getattr(constants, name, False)
    if name not in os.environ:
        setattr(constants, name, False)
    try:
        yield
    finally:
        setattr(constants, name, original_value)


def _start_file_server(ray: Any) -> Any:
    node_id = ray.get_runtime_context().get_node_id()
    on_this_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)
    options = {
        "num_cpus": 0,
        "max_concurrency": _FILE_SERVER_THREADS,
        "max_restarts": -1,
        "max_task_retries": _MAX_RETRIES,
    }
    return ray.remote(scheduling_strategy=on_this_node, **options)(FileServer).remote()


def _serve_file(path: object) -> ServedFile:
    assert isinstance(path, Path)
    return ServedFile(str(path.resolve()), path.stat().st_size)


def _list_source_slices(task: Task) -> list[FileSlice]:
    if isinstance(task.source, list):
        return [FileSlice(Path(image.path), image.offset, image.size) for image in task.source]
    assert isinstance(task.source, Path)
    return [FileSlice(task.source, 0, task.source.stat().st_size)]


def _stage_clips(task: Task, outcomes: Sequence[Outcome], receiver: ChunkReceiver) -> list[Outcome]:
    """Write each encoded clip into the local staging directory."""
    local_outcomes = []
    for clip, outcome in zip(task.clips, outcomes, strict=True):
        if isinstance(outcome, EncodedClip):
            path = task.staging_directory / clip.digest
            temporary_path = path.with_suffix(".partial")
            receiver.write_next_file(temporary_path, get_staged_file_size(outcome))
            outcome = outcome._replace(path=temporary_path.replace(path))
        local_outcomes.append(outcome)
    return local_outcomes
