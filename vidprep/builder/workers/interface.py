"""What the local pool and Ray have in common."""

from collections.abc import Callable
from typing import Protocol

from vidprep.builder.tasks import Outcome, Task

# Receives a task with one outcome for each of its clips.
TaskCallback = Callable[[Task, list[Outcome]], None]


class Workers(Protocol):
    """Runs tasks, and calls a `TaskCallback` for each, in no fixed order, from within `submit` or `drain`."""

    def count_workers(self) -> int:
        """How many tasks can run at once."""

    def submit(self, task: Task) -> None:
        """Blocks while all workers are busy, which bounds the work in flight."""

    def drain(self) -> None:
        """Wait for all submitted tasks."""

    def close(self) -> None:
        """Stop the workers at once."""
