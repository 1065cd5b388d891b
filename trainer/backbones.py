"""The image networks from timm that the built-in models can use, with their weights and normalisation."""

from typing import Any, NamedTuple

from vidprep.errors import NetworkError, UsageError
from vidprep.preprocessing import IMAGENET_MEAN, IMAGENET_STD


class Backbone(NamedTuple):
    # timm's name for the weights that are used unless the backbone's name has a suffix.
    default_weights_tag: str
    # The name of the first layer in a block's residual branch, whose input is shifted. ResNets need none.
    shifted_layer_name: str | None = None


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


IMAGENET_NORMALIZATION = Normalization(IMAGENET_MEAN, IMAGENET_STD)
# torchvision's weights, which TSM's authors started from. They are not timm's default.
_RESNET = Backbone("tv_in1k")
BACKBONES = {
    "resnet18": _RESNET,
    "resnet34": _RESNET,
    "resnet50": _RESNET,
    "resnet101": _RESNET,
    "resnet152": _RESNET,
    "mobilenetv2_100": Backbone("ra_in1k", "conv_pw"),
    "mobilenetv3_large_100": Backbone("ra_in1k", "conv_pw"),
    "efficientnet_b0": Backbone("ra_in1k", "conv_pw"),
    "tf_efficientnetv2_s": Backbone("in1k", "conv_pw"),
    "convnext_tiny": Backbone("fb_in1k", "conv_dw"),
}


def get_backbone(name: str) -> Backbone:
    """`name` may have a suffix that selects weights, as in `resnet50.a1_in1k`."""
    architecture = name.partition(".")[0]
    if architecture not in BACKBONES:
        raise UsageError(f"backbone is {name!r}, but must be one of: {', '.join(BACKBONES)}.")
    return BACKBONES[architecture]


def get_normalization(name: str) -> Normalization:
    """The normalisation with which the backbone's weights were trained."""
    import timm  # It is slower to import than torch, and `compare` and custom networks do not need it.

    weights = timm.get_pretrained_cfg(_resolve_timm_name(name))
    assert weights is not None
    return Normalization(tuple(weights.mean), tuple(weights.std))


def create_backbone(name: str, pretrained: bool) -> Any:
    """timm's network, without its classifier."""
    import timm

    timm_name = _resolve_timm_name(name)
    # With its last batch norm initialised to zero, a ResNet's block would pass no gradient to its temporal module.
    options: dict[str, Any] = {"zero_init_last": False} if get_backbone(name) is _RESNET else {}
    try:
        return timm.create_model(timm_name, pretrained, num_classes=0, **options)
    except Exception as error:
        raise NetworkError(
            f"Cannot download the ImageNet weights timm/{timm_name} from Hugging Face ({type(error).__name__}). "
            "Check the connection, or start from random weights with pretrained=false."
        ) from error


def _resolve_timm_name(name: str) -> str:
    import timm

    architecture, _, weights_tag = name.partition(".")
    default_weights_tag = get_backbone(name).default_weights_tag
    timm_name = f"{architecture}.{weights_tag or default_weights_tag}"
    available_names = timm.list_pretrained(f"{architecture}.*")
    if timm_name not in available_names:
        raise UsageError(f"timm has no weights {timm_name!r}. It has: {', '.join(available_names)}.")
    return timm_name
