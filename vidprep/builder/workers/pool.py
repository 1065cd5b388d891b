"""Local worker processes. A decoder that crashes or hangs fails one task and nothing else."""

import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

from vidprep.builder.tasks import Failure, ReadRequest, Task
from vidprep.builder.workers.interface import TaskCallback
from vidprep.builder.workers.processes import (
    describe_exit_status,
    kill_process_tree,
    limit_process_count,
    start_process,
)

# A worker that sends no heartbeat for this long is killed.
STALL_SECONDS = 60.0
_POLL_SECONDS = 0.25
# A busy worker gets its next task in advance, but only one that fits in the pipe's buffer.
# Sending a larger one would block on a worker that is hung, or is itself sending. The buffer has 8 kB on macOS.
_MAX_QUEUED_MESSAGE_BYTES = 4 * 2**10


class _WorkerProcess:
    def __init__(self) -> None:
        # The first is running.
        self.tasks: deque[Task] = deque()
        self.seconds_since_message = 0.0
        self.connection, child_connection = Pipe()
        with child_connection:
            pipe_handle = child_connection.fileno()
            command = [sys.executable, "-P", "-m", "vidprep.builder.workers.worker", str(pipe_handle)]
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
            self._process = start_process(command, environment, pipe_handle)

    def kill(self, grace_seconds: float = 0) -> int:
        """Returns the exit status."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(grace_seconds)
        kill_process_tree(self._process)
        self.connection.close()
        return self._process.wait()


class LocalWorkers:
    """Processes are started as they are needed, up to `max_worker_count`."""

    def __init__(
        self,
        max_worker_count: int,
        on_task_done: TaskCallback,
        read_block: Callable[[ReadRequest], bytes] | None = None,
    ) -> None:
        """`read_block` answers the requests for the tasks' served files."""
        self._read_block = read_block
        self._max_worker_count = limit_process_count(max_worker_count)
        self._on_task_done = on_task_done
        self._workers: list[_WorkerProcess] = []
        self._unassigned_tasks: deque[Task] = deque()
        self._last_poll_time = time.monotonic()

    def count_workers(self) -> int:
        return self._max_worker_count

    def submit(self, task: Task) -> None:
        self._unassigned_tasks.append(task)
        self._assign_tasks()

    def drain(self) -> None:
        while any(worker.tasks for worker in self._workers):
            self._poll_workers()
            self._assign_tasks()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()

    def _assign_tasks(self) -> None:
        while self._unassigned_tasks:
            task = self._unassigned_tasks.popleft()
            message = pickle.dumps(task)
            worker = self._wait_for_worker(max_task_count=2 if len(message) < _MAX_QUEUED_MESSAGE_BYTES else 1)
            worker.tasks.append(task)
            with suppress(ConnectionError):  # The worker has died, which the next poll detects.
                worker.connection.send_bytes(message)

    def _wait_for_worker(self, max_task_count: int) -> _WorkerProcess:
        """A worker that has fewer than `max_task_count` tasks."""
        while True:
            if len(self._workers) < self._max_worker_count and all(worker.tasks for worker in self._workers):
                self._workers.append(_WorkerProcess())
            worker = min(self._workers, key=lambda worker: len(worker.tasks))
            if len(worker.tasks) < max_task_count:
                return worker
            self._poll_workers()

    def _poll_workers(self) -> None:
        readable_connections = wait([worker.connection for worker in self._workers], _POLL_SECONDS)
        # At most one poll interval, so that a suspended machine does not look like a hung worker.
        elapsed_seconds = min(time.monotonic() - self._last_poll_time, _POLL_SECONDS)
        self._last_poll_time = time.monotonic()
        for worker in list(self._workers):
            if worker.connection in readable_connections:
                self._receive_message(worker)
            elif worker.tasks:
                worker.seconds_since_message += elapsed_seconds
                if worker.seconds_since_message >= STALL_SECONDS:
                    worker.kill()
                    self._remove_worker(worker, f"the decoder hung: no frame for {STALL_SECONDS:g} s")

    def _receive_message(self, worker: _WorkerProcess) -> None:
        """A message is a task's outcomes, a request, an exception that stops the build, or None for a heartbeat."""
        try:
            message = worker.connection.recv()
        except (EOFError, ConnectionError):
            reason = describe_exit_status(worker.kill(grace_seconds=1))
            self._remove_worker(worker, f"the worker decoding it crashed or was killed ({reason})")
            return
        worker.seconds_since_message = 0
        if isinstance(message, Exception):
            raise message
        if isinstance(message, ReadRequest):
            assert self._read_block
            block = self._read_block(message)
            with suppress(ConnectionError):  # The worker has died, which the next poll detects.
                worker.connection.send(block)
        elif message is not None:
            self._on_task_done(worker.tasks.popleft(), message)

    def _remove_worker(self, worker: _WorkerProcess, cause: str) -> None:
        """Its running task fails, and its queued task goes to another worker."""
        self._workers.remove(worker)
        if worker.tasks:
            task = worker.tasks.popleft()
            self._on_task_done(task, [Failure(cause)] * len(task.clips))
            self._unassigned_tasks.extend(worker.tasks)
