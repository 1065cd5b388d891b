"""A run's output directory: its config, metrics, curves and checkpoints."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from vidprep.errors import UsageError
from vidprep.manifests import write_table
from vidprep.scores import RESULTS_NAME
from vidprep.storage import acquire_lock, strip_credentials, write_atomic
from vidprep.trainer.checkpoint import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME, Checkpoint, load_checkpoint
from vidprep.trainer.config import RESUME_OVERRIDABLE_KEYS, Config
from vidprep.trainer.data_summary import DataSummary
from vidprep.trainer.lineage import ClipRecord
from vidprep.trainer.output import write_json
from vidprep.trainer.plots import plot_training_curves
from vidprep.trainer.progress import EpochRow

# The lock file, which also marks a directory as a run's.
_LOCK_FILE_NAME = ".vidprep-run"
# The other keys of `DataSummary` also depend on clips that the run does not use.
_RESUME_DATA_KEYS = ("dataset", "protocol", "fingerprint", "protocol_content", "settings")


def redact_config(config: Config) -> Config:
    """The config as it is stored. The URL in `init` may contain a password or a signature."""
    if not config.init:
        return config
    return replace(config, init=strip_credentials(config.init))


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.last_checkpoint_path = path / LAST_CHECKPOINT_NAME
        self.best_checkpoint_path = path / BEST_CHECKPOINT_NAME
        self.results_path = path / RESULTS_NAME
        self._event_log: Any = None

    def load_resumable_checkpoint(
        self, config: Config, data_summary: DataSummary, training_records: Sequence[ClipRecord]
    ) -> Checkpoint | None:
        """last.pt, if it exists. Raises an error if it was trained with other settings or data."""
        if not self.last_checkpoint_path.exists():
            if self.best_checkpoint_path.exists() or self.results_path.exists():
                raise UsageError(
                    f"{self.path} contains a run that cannot be resumed, because {LAST_CHECKPOINT_NAME} is missing. "
                    "Choose another output directory with --out. To fine-tune its weights, also add "
                    f"init={self.best_checkpoint_path}."
                )
            return None
        checkpoint = load_checkpoint(self.last_checkpoint_path)
        differences = _list_differences(checkpoint, config, data_summary)
        # A checkpoint of 0.2.0 has no `protocol_content`, so its training clips are compared.
        if not differences and not set(map(tuple, training_records)) <= set(map(tuple, checkpoint.trained_on)):
            differences.append("the training clips have other content")
        if differences:
            raise UsageError(
                f"{self.path} contains a run with other settings or data ({'; '.join(differences)}). "
                "Use the same values to resume it, or choose another output directory with --out. "
                f"To fine-tune its weights there, add init={self.path}."
            )
        return checkpoint

    def load_best_weights(self, config: Config, data_summary: DataSummary, epoch: int) -> dict[str, Any] | None:
        """The weights in best.pt, or None unless they are those of this run's `epoch`."""
        if not self.best_checkpoint_path.exists():
            return None
        checkpoint = load_checkpoint(self.best_checkpoint_path)
        if checkpoint.epoch != epoch or _list_differences(checkpoint, config, data_summary):
            return None
        return checkpoint.state_dict

    def start_logging(self, config: Config, data_summary: DataSummary, completed_steps: int) -> None:
        """Write config.yaml and data.json, and open the TensorBoard log."""
        from vidprep.trainer.event_log import EventLog

        write_atomic(self.path / "config.yaml", redact_config(config).to_yaml())
        write_json(self.path / "data.json", data_summary)
        # Steps that were logged after the checkpoint are purged, because they are run again.
        self._event_log = EventLog(self.path / "tensorboard", first_step=completed_steps + 1)

    def log_scalars(self, prefix: str, values: Mapping[str, float], step: int) -> None:
        self._event_log.write_scalars({f"{prefix}/{name}": value for name, value in values.items()}, step)

    def write_history(self, history: Sequence[EpochRow]) -> None:
        """Write metrics.csv and curves.png."""
        # An epoch that ran with test=false may lack the held-out columns.
        longest_row = max(history, key=len)
        columns = list(longest_row)
        rounded_rows: list[list[str | float]] = [
            [_round_metric(row[key]) if key in row else "" for key in columns] for row in history
        ]
        write_atomic(self.path / "metrics.csv", write_table(columns, rounded_rows))
        plot_training_curves(self.path / "curves.png", [dict.fromkeys(columns, math.nan) | row for row in history])

    def close(self) -> None:
        if self._event_log:
            self._event_log.close()


def _list_differences(checkpoint: Checkpoint, config: Config, data_summary: DataSummary) -> list[str]:
    stored_values = {**checkpoint.config.to_dict(), **checkpoint.data}
    data_values = {key: value for key, value in data_summary.items() if key in _RESUME_DATA_KEYS}
    return [
        f"{key} {stored_values[key]}, not {value}"
        for key, value in (redact_config(config).to_dict() | data_values).items()
        if key not in RESUME_OVERRIDABLE_KEYS and stored_values.get(key, value) != value
    ]


def _round_metric(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.6g}")


@contextmanager
def open_run_directory(path: Path) -> Iterator[RunDirectory]:
    """Create and lock the directory. An existing one must be empty, or contain a run."""
    contains_run = (path / _LOCK_FILE_NAME).exists() or (path / LAST_CHECKPOINT_NAME).exists()
    if path.exists() and not contains_run and any(path.iterdir()):
        raise UsageError(f"{path} is not empty, and is not a run directory. Choose another with --out.")
    with lock_output_directory(path, _LOCK_FILE_NAME), closing(RunDirectory(path)) as run_directory:
        yield run_directory


@contextmanager
def lock_output_directory(path: Path, lock_file_name: str) -> Iterator[None]:
    """Create and lock the directory, and remove it afterwards if nothing was written."""
    lock_path = path / lock_file_name
    path.mkdir(parents=True, exist_ok=True)
    with acquire_lock(lock_path, "run", path) as lock:
        try:
            yield
        finally:
            if list(path.iterdir()) == [lock_path]:  # The run failed before it wrote anything.
                lock.delete_on_release([path])
