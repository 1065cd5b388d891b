"""Steps whose results are still on the device. Reading them blocks the host, so it happens about once a second."""

import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vidprep.trainer.distributed import DistributedContext

_READ_INTERVAL_SECONDS = 1.0
# Each queued step keeps its batch allocated until the GPU has run it.
_MAX_QUEUED_STEPS = 20


class StepResult(NamedTuple):
    learning_rate: float
    # Sums over all ranks.
    loss: float
    correct_count: int
    gradient_norm: float
    # How long this rank's device was idle before the step.
    data_wait_seconds: float


class QueueResults(NamedTuple):
    steps: list[StepResult]
    elapsed_seconds: float
    # Whether any rank received a stop signal.
    stop_requested: bool


class StepQueue:
    """Call `start_step` when a batch arrives, and `end_step` when its work is queued."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._capacity = 1
        self.restart()

    @property
    def is_full(self) -> bool:
        """This becomes true at the same step on every rank."""
        return len(self._totals) >= self._capacity

    def restart(self) -> None:
        """Empty the queue, and measure time from now."""
        self._totals: list[Tensor] = []
        self._learning_rates: list[float] = []
        self._start_time = time.monotonic()
        self._wait_starts = [self._record_time()]
        self._wait_ends: list[Any] = []

    def start_step(self) -> None:
        self._wait_ends.append(self._record_time())

    def end_step(self, totals: Tensor, learning_rate: float) -> None:
        self._totals.append(totals)
        self._learning_rates.append(learning_rate)
        self._wait_starts.append(self._record_time())

    def read_results(self, stop_requested: bool) -> QueueResults:
        """Wait for the queued steps. Every rank must call this at the same step, and then `restart`."""
        rows = torch.stack(self._totals).tolist()
        elapsed_seconds = time.monotonic() - self._start_time
        *rows, (stop_count, total_seconds, _) = self._distributed.sum_rows(
            [*rows, [stop_requested, elapsed_seconds, 0]]
        )
        # From the mean over ranks, so that they all get the same capacity.
        step_seconds = total_seconds / self._distributed.world_size / len(rows)
        self._capacity = min(int(_READ_INTERVAL_SECONDS / step_seconds) + 1, _MAX_QUEUED_STEPS)
        wait_durations = map(self._get_elapsed_seconds, self._wait_starts, self._wait_ends)
        steps = [
            StepResult(learning_rate, loss, int(correct_count), gradient_norm, wait_seconds)
            for learning_rate, (loss, correct_count, gradient_norm), wait_seconds in zip(
                self._learning_rates, rows, wait_durations, strict=True
            )
        ]
        return QueueResults(steps, elapsed_seconds, stop_count > 0)

    def _record_time(self) -> Any:
        """On a GPU, an event: the host also waits for batches while the GPU is busy with earlier steps."""
        if self._distributed.device.type != "cuda":
            return time.monotonic()
        return torch.cuda.current_stream(self._distributed.device).record_event(torch.cuda.Event(enable_timing=True))

    def _get_elapsed_seconds(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end) / 1000 if self._distributed.device.type == "cuda" else end - start)
