"""Read any toolkit's weight file without running code from it, and load its tensors into a model."""

import pickle
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidprep.errors import CorruptDataError, UsageError
from vidprep.trainer.legacy_torch import read_legacy_file

# MMAction2's checkpoints contain its logs, as objects whose qualified names have these prefixes.
_LOG_OBJECT_PREFIXES = ("mmengine.", "mmcv.", "numpy.", "builtins.getattr")
_MAX_LISTED_NAMES = 6


def read_weight_file(path: Path) -> dict[str, Any]:
    """The file's tensors and plain values."""
    if not path.is_file():
        raise UsageError(f"There is no checkpoint {path}. Name a .pt file, or a run directory.")
    try:
        content = _read_zip_file(path) if zipfile.is_zipfile(path) else read_legacy_file(path)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{path} is not a checkpoint, or is one that would run code when it is opened. If you trust it, "
            "open it yourself and save only its state_dict."
        ) from error
    except PermissionError:
        raise
    except Exception as error:
        raise CorruptDataError(
            f"{path} is damaged, or is not a checkpoint ({str(error)[:80]}). Download or copy it again."
        ) from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} contains a {type(content).__name__}, not a dict of weights. Name a checkpoint.")
    return content


def _read_zip_file(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        if corrupt_member := archive.testzip():  # torch.load verifies no checksums.
            raise ValueError(f"wrong checksum for {corrupt_member}")
    placeholders: list[Any] = [
        (type("Placeholder", (_Placeholder,), {}), name)
        for name in torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if name.startswith(_LOG_OBJECT_PREFIXES)
    ]
    with torch.serialization.safe_globals(placeholders):
        return torch.load(path, "cpu", weights_only=True)


class _Placeholder:
    """Replaces a class or function that a pickle refers to, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def load_weights(
    model: nn.Module, weights: dict[str, torch.Tensor], source_name: str, optional_keys: Collection[str] = ()
) -> None:
    """Load strictly, except that `weights` may lack `optional_keys` and batch norm's step counters."""
    model_weights = model.state_dict()
    missing_keys = [
        key
        for key in model_weights
        if key not in weights and key not in optional_keys
        if "num_batches_tracked" not in key
    ]
    unexpected_keys = [key for key in weights if key not in model_weights]
    mismatched_keys = [
        key for key in weights if key in model_weights and weights[key].shape != model_weights[key].shape
    ]
    problems = [
        f"  {description} {format_names(keys)}"
        for description, keys in (
            ("it lacks", missing_keys),
            ("it has the unexpected keys", unexpected_keys),
            ("it has another shape for", mismatched_keys),
        )
        if keys
    ]
    if problems:
        raise UsageError(
            "\n".join([f"{source_name} does not match the model:", *problems, "Check the model and the backbone."])
        )
    model.load_state_dict(model_weights | weights)


def format_names(names: Sequence[str]) -> str:
    """A comma-separated list for a message, truncated as in "a, b, c, d, e, f and 2 more"."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES} more"
    return text
