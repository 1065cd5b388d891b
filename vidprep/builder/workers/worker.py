"""A worker process: `python -m vidprep.builder.workers.worker HANDLE` runs the tasks that arrive on that pipe."""

import errno
import functools
import io
import os
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import cv2

from vidprep.builder.encode import encode
from vidprep.builder.index_files import read_index
from vidprep.builder.tasks import Outcome, ReadRequest, ServedFile, Task
from vidprep.builder.workers.processes import PipeEnd
from vidprep.errors import VidprepError
from vidprep.media import FrameIndex
from vidprep.storage import BlockFile

_HEARTBEAT_SECONDS = 0.5


class _Worker:
    def __init__(self, connection: PipeEnd) -> None:
        self._connection = connection
        self._last_heartbeat_time = time.monotonic()
        # Tasks that arrived while this worker was waiting for bytes.
        self._queued_tasks: deque[Task] = deque()
        # Consecutive tasks are usually ranges of one video.
        self._load_index = functools.lru_cache(1)(self._read_index)

    def serve_tasks(self) -> None:
        # If the build is killed, the next receive or heartbeat fails, and the worker ends too.
        with suppress(EOFError, ConnectionError):
            while True:
                task = self._queued_tasks.popleft() if self._queued_tasks else self._connection.recv()
                try:
                    self._connection.send(self._run_task(task))
                except (OSError, VidprepError) as error:  # Such as a full disk, which is no fault of the clip.
                    self._connection.send(error)
                except MemoryError:
                    self._connection.send(OSError(errno.ENOMEM, os.strerror(errno.ENOMEM)))

    def _run_task(self, task: Task) -> list[Outcome]:
        index = self._load_index(task.index_file) if task.index_file and not task.is_probe else None
        if not isinstance(task.source, ServedFile):
            return encode(task, self._send_heartbeat, index=index)
        with self._open_file(task.source) as file:
            return encode(task, self._send_heartbeat, index=index, served_file=file)

    def _read_index(self, index_file: Path | ServedFile) -> FrameIndex:
        with self._open_file(index_file) as file:
            return read_index(file)

    def _open_file(self, file: Path | ServedFile) -> BinaryIO:
        if isinstance(file, ServedFile):
            return io.BufferedReader(BlockFile(functools.partial(self._request_block, file.key), file.size))
        return file.open("rb")

    def _request_block(self, key: str, offset: int, max_size: int) -> bytes:
        self._connection.send(ReadRequest(key, offset, max_size))
        while isinstance(message := self._connection.recv(), Task):
            self._queued_tasks.append(message)
        block: bytes = message
        return block

    def _send_heartbeat(self) -> None:
        if time.monotonic() - self._last_heartbeat_time > _HEARTBEAT_SECONDS:
            self._connection.send(None)
            self._last_heartbeat_time = time.monotonic()


if __name__ == "__main__":
    cv2.setNumThreads(1)
    _Worker(PipeEnd(int(sys.argv[1]))).serve_tasks()
