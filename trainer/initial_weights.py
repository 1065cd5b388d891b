"""The weights that a run starts from: ImageNet's, or a checkpoint of vidprep, TSM or MMAction2."""

import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vidprep.errors import NetworkError, UsageError, VidprepError
from vidprep.imports import is_import_path
from vidprep.manifests import read_list_lines
from vidprep.storage import strip_credentials
from vidprep.trainer.checkpoint import FORMAT_NAME, parse_checkpoint, resolve_checkpoint_path
from vidprep.trainer.config import INIT_REQUIRED, Config
from vidprep.trainer.footage import FootageRecord
from vidprep.trainer.lineage import ClipRecord
from vidprep.trainer.models import create_model_from_config, list_ignored_settings
from vidprep.trainer.models.network import SegmentNetwork
from vidprep.trainer.weight_files import format_names, load_weights, read_weight_file

_HEAD_KEYS = ("head.weight", "head.bias")
# From TSM's and MMAction2's state_dict keys to vidprep's, which are torchvision's. They are applied in order.
_KEY_SUBSTITUTIONS = (
    (r"^module\.", ""),
    (r"^(new_fc|base_model\.fc|cls_head\.fc_cls)\.", "head."),
    (r"^base_model\.", "backbone."),
    (r"\.net\.", "."),
    (r"\.downsample\.conv\.", ".downsample.0."),
    (r"\.downsample\.bn\.", ".downsample.1."),
    (r"\.conv(\d)\.conv\.", r".conv\1."),
    (r"\.conv(\d)\.bn\.", r".bn\1."),
)


class InitialModel(NamedTuple):
    model: nn.Module
    trained_on: list[ClipRecord]
    # A newly initialised head is trained with a higher learning rate.
    has_new_head: bool
    log_message: str
    footage: Sequence[FootageRecord] = ()


class _SourceWeights(NamedTuple):
    """The content of the file that `init` names."""

    name: str
    tensors: dict[str, Tensor]
    # The classes of its head. Empty if they are unknown.
    classes: list[str]
    trained_on: list[ClipRecord]
    footage: Sequence[FootageRecord] = ()


def create_initial_model(config: Config, classes: Sequence[str], show_progress: bool = False) -> InitialModel:
    if config.init == INIT_REQUIRED:
        raise UsageError(
            "This config fine-tunes weights that were never published. Supply your own with init=PATH, "
            "or use the config of this name that ends in -imagenet."
        )
    if config.layout != "TCHW" and not is_import_path(config.model):
        raise UsageError(f"layout is {config.layout!r}, but {config.model} takes TCHW. Omit layout.")
    if not config.init:
        return _create_without_checkpoint(config, len(classes), show_progress)

    content = read_weight_file(_get_local_path(config.init, show_progress))
    model = create_model_from_config(config, len(classes), pretrained=False)
    source = _parse_source_weights(content, config, classes, is_segment_network=isinstance(model, SegmentNetwork))
    if isinstance(model, SegmentNetwork):
        has_new_head = not set(classes) <= set(source.classes)
        if config.init_classes and has_new_head:
            missing_classes = sorted(set(classes) - set(source.classes))
            raise UsageError(f"init_classes lacks {format_names(missing_classes)}. Omit it to train a new head.")
        new_parts = _load_segment_network(model, source, classes, has_new_head)
    else:
        has_new_head = True
        new_parts = _load_custom_network(model, source, classes)
    log_message = f"Starting from {source.name}. Newly initialised: {format_names(new_parts) or 'nothing'}."
    return InitialModel(model, source.trained_on, has_new_head, log_message, source.footage)


def _create_without_checkpoint(config: Config, class_count: int, show_progress: bool) -> InitialModel:
    may_download = config.pretrained and not is_import_path(config.model)
    with _hide_hub_progress_bars(is_hidden=may_download and not show_progress):
        model = create_model_from_config(config, class_count, pretrained=config.pretrained)
    if not isinstance(model, SegmentNetwork):
        origin = "the weights that the model's factory gave it"
        if ignored_keys := list_ignored_settings(config):
            origin += f". The factory does not receive the config's {', '.join(ignored_keys)}"
    elif config.pretrained:
        origin = "ImageNet weights, with a new head"
    else:
        origin = "random weights"
    return InitialModel(model, trained_on=[], has_new_head=True, log_message=f"Starting from {origin}.")


@contextmanager
def _hide_hub_progress_bars(is_hidden: bool) -> Iterator[None]:
    """timm downloads through huggingface_hub, whose progress bars have only a process-wide switch."""
    if not is_hidden:
        yield
        return
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    were_enabled = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_enabled:
            enable_progress_bars()


def _parse_source_weights(
    content: dict[str, Any], config: Config, classes: Sequence[str], is_segment_network: bool
) -> _SourceWeights:
    name = strip_credentials(str(config.init))
    if content.get("format") == FORMAT_NAME:
        checkpoint = parse_checkpoint(content, name)
        return _SourceWeights(
            name, checkpoint.state_dict, checkpoint.classes, checkpoint.trained_on, checkpoint.footage
        )
    tensors = content.get("state_dict", content)
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise UsageError(f"{name} has no state_dict of tensors. Name a checkpoint of vidprep, TSM or MMAction2.")
    if is_segment_network:
        # Older versions of mmengine also saved the input's mean and standard deviation.
        tensors = {key: tensor for key, tensor in tensors.items() if "data_preprocessor" not in key.split(".")}
        for pattern, replacement in _KEY_SUBSTITUTIONS:
            tensors = {re.sub(pattern, replacement, key): tensor for key, tensor in tensors.items()}
    return _SourceWeights(name, tensors, _resolve_init_classes(config.init_classes, classes), trained_on=[])


def _resolve_init_classes(init_classes: str | None, dataset_classes: Sequence[str]) -> list[str]:
    """Other toolkits store no class names and order classes differently, so their head is kept only on request."""
    if init_classes is None:
        return []
    if init_classes == "sorted":
        return sorted(dataset_classes)
    if init_classes == "listed":
        return list(dataset_classes)
    path = Path(init_classes).expanduser()
    return [line for _, line in read_list_lines(path.read_bytes(), str(path))]


def _load_segment_network(
    model: SegmentNetwork, source: _SourceWeights, classes: Sequence[str], has_new_head: bool
) -> list[str]:
    """Load `source`, with its head's rows in the order of `classes`. Returns the parts that were not loaded."""
    tensors = {key: tensor for key, tensor in source.tensors.items() if key not in _HEAD_KEYS}
    if not has_new_head:
        head_rows = [source.classes.index(name) for name in classes]
        for key in source.tensors.keys() & _HEAD_KEYS:
            row_count = len(source.tensors[key])
            if row_count != len(source.classes):
                raise UsageError(
                    f"The head of {source.name} has {row_count} classes, not {len(source.classes)}. Check init_classes."
                )
            tensors[key] = source.tensors[key][head_rows]

    new_head_keys = list(_HEAD_KEYS) if has_new_head else []
    # Weights with none of TPENet's modules can initialise a TPENet. Weights that lack only some are rejected.
    new_temporal_keys = []
    if not any(".temporal." in key for key in tensors):
        new_temporal_keys = [key for key in model.state_dict() if ".temporal." in key]
    load_weights(model, tensors, source.name, optional_keys=new_head_keys + new_temporal_keys)
    return [*new_head_keys, "TPENet's modules"] if new_temporal_keys else new_head_keys


def _load_custom_network(model: nn.Module, source: _SourceWeights, classes: Sequence[str]) -> list[str]:
    """Load `source`, without its head unless its classes are `classes`. Returns the keys that were not loaded."""
    new_keys = [] if source.classes == list(classes) else _list_last_layer_keys(model)
    tensors = {key: tensor for key, tensor in source.tensors.items() if key not in new_keys}
    load_weights(model, tensors, source.name, optional_keys=new_keys)
    return new_keys


def _list_last_layer_keys(model: nn.Module) -> list[str]:
    """The head of a custom network is assumed to be the last layer that has parameters."""
    parameter_names = [name for name, _ in model.named_parameters()]
    layer_name = parameter_names[-1].rpartition(".")[0]
    return [key for key in model.state_dict() if key.rpartition(".")[0] == layer_name]


def _get_local_path(path_or_url: str, show_progress: bool) -> Path:
    """A URL is downloaded once, into torch's cache."""
    if not re.match(r"https?://", path_or_url):
        return resolve_checkpoint_path(path_or_url)
    url_hash = hashlib.sha256(path_or_url.encode()).hexdigest()[:16]
    cached_path = Path(torch.hub.get_dir(), "checkpoints", f"vidprep-{url_hash}.pth")
    if not cached_path.exists():
        _download_weights(path_or_url, cached_path, show_progress)
    return cached_path


def _download_weights(url: str, path: Path, show_progress: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(url, str(path), progress=show_progress and sys.stderr.isatty())
        read_weight_file(path)
    except (OSError, HTTPException, VidprepError) as error:
        path.unlink(missing_ok=True)
        if isinstance(error, VidprepError):
            cause = "the response is not a complete checkpoint"
        else:
            cause = getattr(error, "reason", type(error).__name__)
        raise NetworkError(
            f"Cannot download the weights at {strip_credentials(url)} ({cause}). Download them by other means and "
            "add init=PATH, or use a config that starts from ImageNet."
        ) from None
