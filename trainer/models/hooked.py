"""The backbones other than ResNets. They run timm's own code, and forward pre-hooks add the temporal shift."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from vidprep.trainer.backbones import get_backbone
from vidprep.trainer.models.network import SegmentNetwork
from vidprep.trainer.models.shift import shift_channels

# A shift pattern's digits are for feature maps that are smaller than the frame by these factors, as in a ResNet.
_STAGE_INDICES_BY_STRIDE = {4: 0, 8: 1, 16: 2, 32: 3}


@dataclass
class _ShiftHook:
    distance: int
    # Set before each forward pass, because timm's code passes only the frames.
    segments: int = 1

    def __call__(self, _layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return shift_channels(inputs[0], self.segments, self.distance)


class HookedSegmentNetwork(SegmentNetwork):
    """Shifts the residual branch of each block that has a skip connection, by its stage's digit of `shift_pattern`."""

    def __init__(
        self, backbone: str, num_classes: int, pretrained: bool, dropout: float, shift_pattern: Sequence[int]
    ) -> None:
        super().__init__(backbone, num_classes, pretrained, dropout)
        self._shift_hooks = []
        for layer, stride in _find_shifted_layers(self.backbone, str(get_backbone(backbone).shifted_layer_name)):
            distance = shift_pattern[_STAGE_INDICES_BY_STRIDE[stride]]
            if distance:
                hook = _ShiftHook(distance)
                layer.register_forward_pre_hook(hook)
                self._shift_hooks.append(hook)

    def extract_features(self, frames: Tensor, segments: int) -> Tensor:
        for hook in self._shift_hooks:
            hook.segments = segments
        features: Tensor = self.backbone(frames)
        return features


def _find_shifted_layers(backbone: nn.Module, layer_name: str) -> Iterator[tuple[nn.Module, int]]:
    """Each layer that starts a residual branch, and the total stride before it. The stem's blocks are not shifted."""
    stride = 1
    for module in backbone.modules():
        if isinstance(module, nn.Conv2d):
            stride *= module.stride[0]
        elif hasattr(module, layer_name) and getattr(module, "has_skip", True) and stride in _STAGE_INDICES_BY_STRIDE:
            yield getattr(module, layer_name), stride
