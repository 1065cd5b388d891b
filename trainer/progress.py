"""The counters and the per-epoch history of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

# A row of metrics.csv. It is stored with the prefix `held_out` in place of the validation split's name.
EpochRow = dict[str, float]


@dataclass
class TrainingProgress:
    # The number of completed steps, over all epochs.
    step: int = 0
    # Sums over the current epoch.
    clip_count: int = 0
    loss_sum: float = 0.0
    correct_count: int = 0
    elapsed_seconds: float = 0.0
    data_wait_seconds: float = 0.0
    # One row for each completed epoch.
    history: list[EpochRow] = field(default_factory=list)

    @property
    def mean_loss(self) -> float:
        return self.loss_sum / self.clip_count

    @property
    def data_wait_fraction(self) -> float:
        return self.data_wait_seconds / self.elapsed_seconds

    def find_best_epoch(self) -> int | None:
        """The epoch, counted from 1, with the highest held-out accuracy. The lowest held-out loss breaks a tie."""
        validated_rows = [row for row in self.history if "held_out_top1" in row]
        if not validated_rows:
            return None
        best_row = max(validated_rows, key=lambda row: (row["held_out_top1"], -row["held_out_loss"]))
        return int(best_row["epoch"])

    def to_dict(self) -> dict[str, Any]:
        """With the keys of the checkpoint format."""
        return {
            "step": self.step,
            "clips": self.clip_count,
            "loss": self.loss_sum,
            "right": self.correct_count,
            "seconds": self.elapsed_seconds,
            "waited": self.data_wait_seconds,
            "history": self.history,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(
            step=values["step"],
            clip_count=values["clips"],
            loss_sum=values["loss"],
            correct_count=values["right"],
            elapsed_seconds=values["seconds"],
            data_wait_seconds=values["waited"],
            history=values["history"],
        )
