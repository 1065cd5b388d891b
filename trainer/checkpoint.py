"""vidprep's checkpoints: weights, with the settings and metadata that are needed to use them. See docs/format.md."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import nn

from vidprep.errors import CorruptDataError, UsageError, check_format_version, translate_os_errors
from vidprep.imports import is_import_path
from vidprep.inference import InputSpec
from vidprep.scores import RESULTS_NAME
from vidprep.storage import open_atomic
from vidprep.trainer.config import Config, parse_stored_config
from vidprep.trainer.data_summary import DataSummary
from vidprep.trainer.footage import FootageRecord
from vidprep.trainer.lineage import ClipRecord
from vidprep.trainer.models import create_model_from_config
from vidprep.trainer.weight_files import format_names, load_weights, read_weight_file

FORMAT_NAME = "vidprep-checkpoint"
FORMAT_VERSION = 1
# The names of a run directory's files.
LAST_CHECKPOINT_NAME = "last.pt"
BEST_CHECKPOINT_NAME = "best.pt"
_REQUIRED_KEYS = ("config", "classes", "data", "trained_on", "epoch", "state_dict", "resume")


class ResumeState(TypedDict):
    """What an interrupted run needs besides its weights."""

    progress: dict[str, Any]
    optimiser: dict[str, Any]
    scaler: dict[str, Any]
    loader: dict[str, Any]
    fresh_head: bool
    # With weight averaging, `state_dict` holds the average, and these are the weights that the optimiser updates.
    training_weights: NotRequired[dict[str, torch.Tensor]]


@dataclass
class Checkpoint:
    """A trained model's weights and metadata.

    Attributes:
        config: The settings of the run.
        classes: The class names, in the order of the logits.
        data: The dataset that the model was trained on.
        trained_on: `[dataset, clip id, content hash]` for each clip that this model or an ancestor trained on.
        epoch: The number of completed epochs.
        state_dict: The weights.
        resume: The training state. Only last.pt has it.
        selected_on: Like `trained_on`, for the clips on which this epoch was chosen. Only best.pt has it.
        footage: An excerpt of the audit signature of each clip in `trained_on`, by which copies are recognised.
    """

    config: Config
    classes: list[str]
    data: DataSummary
    trained_on: list[ClipRecord]
    epoch: int
    state_dict: dict[str, torch.Tensor]
    resume: ResumeState | None = None
    selected_on: list[ClipRecord] | None = None
    footage: list[FootageRecord] = field(default_factory=list)

    @property
    def input_spec(self) -> InputSpec:
        """The input that the model expects."""
        return self.config.create_input_spec(self.classes)

    def model(self, factory: str | None = None) -> nn.Module:
        """Create the network with these weights, in evaluation mode.

        Args:
            factory: `package.module:factory`. It is required for a custom network, because vidprep never imports
                code that only a file names.

        Raises:
            UsageError: If `factory` is required and missing, or the weights do not match the network.
        """
        if is_import_path(self.config.model) and not factory:
            raise UsageError(
                f"This checkpoint is of the model {self.config.model!r}, and vidprep runs no code that a file names. "
                "If you trust that code, name it yourself with --model."
            )
        if factory and not is_import_path(factory) and factory != self.config.model:
            raise UsageError(
                f"model is {factory!r}, but this checkpoint is of {self.config.model!r}. "
                "--model is only for the package.module:factory of a custom network."
            )
        model = create_model_from_config(self.config, len(self.classes), pretrained=False, name=factory)
        load_weights(model, self.state_dict, "The checkpoint")
        return model.eval()

    def save(self, path: Path) -> None:
        """Write the checkpoint atomically."""
        content = {
            "format": FORMAT_NAME,
            "format_version": FORMAT_VERSION,
            "config": self.config.to_dict(),
            "classes": self.classes,
            "data": self.data,
            "trained_on": self.trained_on,
            "epoch": self.epoch,
            "state_dict": self.state_dict,
            "resume": self.resume,
            "selected_on": self.selected_on,
            "footage": self.footage,
        }
        with open_atomic(path) as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch wraps the OSError of a full disk.
                raise error.__context__ or error from None


@translate_os_errors()
def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Open a vidprep checkpoint. No code in the file is run.

    Args:
        path: A .pt file, or a run directory. For a directory, it is the checkpoint that results.json reports on.

    Returns:
        The weights and their metadata.

    Raises:
        UsageError: If there is no such file, or it is not a vidprep checkpoint.
        CorruptDataError: If the file is damaged.
    """
    checkpoint_path = resolve_checkpoint_path(path)
    content = read_weight_file(checkpoint_path)
    if content.get("format") != FORMAT_NAME:
        raise UsageError(
            f"{checkpoint_path} is not a vidprep checkpoint. "
            f"Import it with: vidprep train CONFIG init={checkpoint_path}"
        )
    return parse_checkpoint(content, str(checkpoint_path))


def resolve_checkpoint_path(file_or_run_directory: str | os.PathLike[str]) -> Path:
    path = Path(file_or_run_directory).expanduser()
    if not path.is_dir():
        return path
    if not (path / LAST_CHECKPOINT_NAME).exists() and (fold_directories := list_fold_directories(path)):
        raise UsageError(
            f"{path} contains one model in each of {format_names([fold.name for fold in fold_directories])}, "
            f"but a single model is needed. Name one, as in {fold_directories[0]}."
        )
    results_path = path / RESULTS_NAME
    if results_path.is_file() and json.loads(results_path.read_bytes())["headline"] == "best":
        return path / BEST_CHECKPOINT_NAME
    return path / LAST_CHECKPOINT_NAME


def list_fold_directories(path: Path) -> list[Path]:
    """The run directories inside `path`, with fold2 before fold10."""
    directories = [checkpoint_path.parent for checkpoint_path in path.glob(f"*/{LAST_CHECKPOINT_NAME}")]
    return sorted(directories, key=lambda directory: (len(directory.name), directory.name))


def is_run_finished(checkpoint: Checkpoint, path: Path) -> bool:
    """A best.pt can be of any epoch, so for it this depends on the run's other files, if they are beside it."""
    if checkpoint.epoch >= checkpoint.config.epochs:
        return True
    if checkpoint.resume is not None:
        return False
    return path.with_name(RESULTS_NAME).exists() or not path.with_name(LAST_CHECKPOINT_NAME).exists()


def parse_checkpoint(content: dict[str, Any], source_name: str) -> Checkpoint:
    check_format_version(source_name, content.get("format_version", 0), FORMAT_VERSION)
    if missing_keys := [key for key in _REQUIRED_KEYS if key not in content]:
        raise CorruptDataError(f"{source_name} lacks {', '.join(missing_keys)}. Use the file as vidprep wrote it.")
    return Checkpoint(
        config=parse_stored_config(content["config"]),
        classes=content["classes"],
        data=content["data"],
        trained_on=content["trained_on"],
        epoch=content["epoch"],
        state_dict=content["state_dict"],
        resume=content["resume"],
        selected_on=content.get("selected_on"),
        footage=content.get("footage", []),
    )
