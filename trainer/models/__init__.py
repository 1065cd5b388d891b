"""The models, by name."""

import inspect
import re
from collections.abc import Collection, Sequence

import torch
from torch import nn

from vidprep.errors import UsageError
from vidprep.imports import import_object, is_import_path
from vidprep.trainer.backbones import get_backbone
from vidprep.trainer.config import Config
from vidprep.trainer.models import tpenet
from vidprep.trainer.models.differences import FrameDifferences
from vidprep.trainer.models.hooked import HookedSegmentNetwork
from vidprep.trainer.models.resnet import SegmentResNet

# Each model's shift pattern: by how many frames each of the four stages shifts.
MODELS = {"tsn": "0000", "tsm": "1111", "tsm2": "2222", "ptsm": "1110", "tpenet": "0000"}
# The settings that a factory does not receive.
_BUILTIN_MODEL_KEYS = ("backbone", "shift", "position", "groups", "excitations", "shared_ste", "dropout", "pretrained")


def create_model(
    name: str,
    num_classes: int,
    *,
    segments: int = 8,
    pretrained: bool = True,
    backbone: str = "resnet50",
    dropout: float = 0.5,
    shift: str | None = None,
    position: str = "b",
    groups: int = 4,
    excitations: Sequence[str] = tpenet.EXCITATIONS,
    shared_ste: bool = False,
) -> nn.Module:
    """Create a network from video [B, T, 3, H, W] to logits [B, num_classes].

    Args:
        name: A key of `MODELS`, or `package.module:factory` for a custom network.
        num_classes: The number of logits.
        segments: T. It is passed only to a factory that accepts it. The built-in models accept any T.
        pretrained: Whether the backbone starts from ImageNet weights, which are downloaded from Hugging Face.
        backbone: The image network, such as `resnet18` or `mobilenetv3_large_100`. A suffix, as in
            `resnet50.a1_in1k`, selects other timm weights.
        dropout: The dropout probability before the head.
        shift: Four digits that replace the model's shift pattern: the distance, in frames, for each stage.
        position: For TPENet, where its module is in each block: before the first (`a`), second (`b`) or third (`c`)
            convolution, or after the last (`d`).
        groups: For TPENet, the number of groups in the temporal pyramid.
        excitations: For TPENet, any of `ce` (or `se`), `cte` and `ste`.
        shared_ste: For TPENet, whether all pixels share one STE filter.

    Returns:
        The network, in training mode.

    Raises:
        UsageError: If an argument is invalid, or the factory cannot be imported.
        NetworkError: If the ImageNet weights cannot be downloaded.
    """
    if is_import_path(name):
        return _call_factory(name, num_classes, segments)
    if name not in MODELS:
        raise UsageError(f"model is {name!r}, but must be one of {', '.join(MODELS)}, or package.module:factory.")
    shift_pattern = MODELS[name] if shift is None else shift
    if not isinstance(shift_pattern, str) or not re.fullmatch(r"[0-9]{4}", shift_pattern):
        raise UsageError(f"shift is {shift!r}, but must be a string of four digits, one for each stage, as in '1110'.")
    has_tpenet_options = position != "b" or groups != 4 or set(excitations) != set(tpenet.EXCITATIONS) or shared_ste
    if name != "tpenet" and has_tpenet_options:
        raise UsageError(f"position, groups, excitations and shared_ste are for tpenet, not {name}. Omit them.")
    is_resnet = get_backbone(backbone).shifted_layer_name is None
    if name == "tpenet" and not is_resnet:
        raise UsageError(f"backbone is {backbone!r}, but tpenet is defined only for ResNets. Use one, or model=tsm.")
    network_class = SegmentResNet if is_resnet else HookedSegmentNetwork
    network = network_class(backbone, num_classes, pretrained, dropout, [int(digit) for digit in shift_pattern])
    if name == "tpenet" and isinstance(network, SegmentResNet):
        tpenet.add_temporal_modules(network, position, groups, excitations, shared_ste)
    network.to(memory_format=torch.channels_last)
    return network


def create_model_from_config(
    config: Config, num_classes: int, *, pretrained: bool, name: str | None = None
) -> nn.Module:
    """`name` overrides `config.model`."""
    model = create_model(
        name or config.model,
        num_classes,
        segments=config.segments,
        pretrained=pretrained,
        backbone=config.backbone,
        dropout=config.dropout,
        shift=config.shift,
        position=config.position,
        groups=config.groups,
        excitations=config.excitations,
        shared_ste=config.shared_ste,
    )
    if config.frames_per_segment > 1:
        model.register_forward_pre_hook(FrameDifferences(config.frames_per_segment, config.layout))
    return model


def list_ignored_settings(config: Config) -> list[str]:
    """For a custom network, the built-in models' settings that do not have their default values."""
    if not is_import_path(config.model):
        return []
    defaults = Config()
    return [key for key in _BUILTIN_MODEL_KEYS if getattr(config, key) != getattr(defaults, key)]


def validate_factory_overrides(config: Config, overridden_keys: Collection[str]) -> None:
    """Values from a base config are allowed, so that `quick model=package.module:factory` works."""
    if ignored_keys := [key for key in list_ignored_settings(config) if key in overridden_keys]:
        raise UsageError(
            f"{config.model} cannot take {', '.join(ignored_keys)}: a factory receives only num_classes and segments. "
            "Omit those settings, and set them in the factory."
        )


def _call_factory(name: str, num_classes: int, segments: int) -> nn.Module:
    factory = import_object(name, "model")
    arguments = {"num_classes": num_classes}
    if "segments" in inspect.signature(factory).parameters:
        arguments["segments"] = segments
    model = factory(**arguments)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} returned {type(model).__name__}, but must return a torch.nn.Module.")
    return model
