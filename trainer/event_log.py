"""A TensorBoard log of scalars.

torch's `SummaryWriter` writes in a thread, where a full disk prints a traceback and can block the run.
"""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # type: ignore[import-untyped]
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]


class EventLog:
    """Events that earlier files have for `first_step` or later are purged."""

    def __init__(self, directory: Path, first_step: int) -> None:
        directory.mkdir(exist_ok=True)
        path = directory / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._writer = RecordWriter(path.open("wb"))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def write_scalars(self, values: dict[str, float], step: int) -> None:
        summary_values = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write_event(step=step, summary=Summary(value=summary_values))

    def close(self) -> None:
        self._writer.close()

    def _write_event(self, **fields: object) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
