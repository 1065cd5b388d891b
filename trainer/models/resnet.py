"""The ResNets, whose blocks take the temporal shift or TPENet's module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vidprep.trainer.models.network import SegmentNetwork
from vidprep.trainer.models.shift import shift_channels


class SegmentResNet(SegmentNetwork):
    """`shift_pattern` is the shift distance, in frames, of each stage's blocks.

    A block may also have a module `temporal`, from and to [B, T, C, H, W], which runs after `temporal_after` of the
    block's convolutions.
    """

    def __init__(
        self, backbone: str, num_classes: int, pretrained: bool, dropout: float, shift_pattern: Sequence[int]
    ) -> None:
        super().__init__(backbone, num_classes, pretrained, dropout)
        # As in TSM, ResNet-101 and deeper shift in every other block.
        shift_interval = 2 if len(self.backbone.layer3) >= 23 else 1
        self.shift_distances = [
            distance if block_index % shift_interval == 0 else 0
            for stage, distance in zip(self.stages, shift_pattern, strict=True)
            for block_index in range(len(stage))
        ]
        self.temporal_after: int | None = None

    @property
    def stages(self) -> list[Any]:
        return [self.backbone.layer1, self.backbone.layer2, self.backbone.layer3, self.backbone.layer4]

    @property
    def blocks(self) -> list[Any]:
        return [block for stage in self.stages for block in stage]

    def extract_features(self, frames: Tensor, segments: int) -> Tensor:
        backbone = self.backbone
        features: Tensor = backbone.maxpool(backbone.act1(backbone.bn1(backbone.conv1(frames))))
        for block, shift_distance in zip(self.blocks, self.shift_distances, strict=True):
            features = self._run_block(block, features, segments, shift_distance)
        with torch.autocast(features.device.type, enabled=False):
            return features.mean((2, 3))

    def _run_block(self, block: Any, features: Tensor, segments: int, shift_distance: int) -> Tensor:
        """timm's residual block, with the shift and the temporal module in its residual branch only."""
        shortcut = features if block.downsample is None else block.downsample(features)
        layers = list_block_layers(block)
        for index, (convolution, batch_norm) in enumerate(layers):
            if index == self.temporal_after:
                features = _run_temporal_module(block, features, segments)
            if index == 0 and shift_distance:
                features = shift_channels(features, segments, shift_distance)
            features = batch_norm(convolution(features))
            if index < len(layers) - 1:
                features = features.relu_()
        if self.temporal_after == len(layers):
            features = _run_temporal_module(block, features, segments)
        return features.add_(shortcut).relu_()


def _run_temporal_module(block: Any, features: Tensor, segments: int) -> Tensor:
    result: Tensor = block.temporal(features.unflatten(0, (-1, segments)))
    return result.flatten(0, 1)


def list_block_layers(block: nn.Module) -> list[tuple[nn.Conv2d, nn.BatchNorm2d]]:
    """Two pairs for a basic block, and three for a bottleneck."""
    return [
        (getattr(block, f"conv{number}"), getattr(block, f"bn{number}"))
        for number in (1, 2, 3)
        if hasattr(block, f"conv{number}")
    ]
