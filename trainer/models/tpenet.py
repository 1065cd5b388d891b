"""TPENet's module, reconstructed from Zhou and Yi (2023). docs/choices.md says how each ambiguity was resolved."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vidprep.errors import UsageError
from vidprep.trainer.models.resnet import SegmentResNet, list_block_layers

EXCITATIONS = ("ce", "cte", "ste")
_REDUCTION_RATIO = 16
# The height and width of the first stage's feature maps for frames of 224 pixels. STE's filters are sized for these.
_FIRST_STAGE_SIZE = 56


class PyramidExcitation(nn.Module):
    """Y = X + F * (the sum of the excitations of F), where F is the shuffled pyramid of X [B, T, C, H, W].

    The pyramid is initialised to zero, so a new module is the identity, which preserves pretrained features.
    """

    def __init__(self, channels: int, feature_size: int, groups: int, excitations: Sequence[str]) -> None:
        super().__init__()
        self.excitations = tuple(excitations)
        reduced_channels = channels // _REDUCTION_RATIO
        self.pyramid = nn.ParameterList(torch.zeros(channels // groups, 2 * group + 1) for group in range(groups))
        if "ce" in excitations or "se" in excitations:
            self.squeeze = nn.Linear(channels, reduced_channels, bias=False)
            self.expand = nn.Linear(reduced_channels, channels, bias=False)
            nn.init.zeros_(self.expand.weight)
        if "ce" in excitations:
            self.ce = nn.Parameter(torch.tensor([0.0, 1.0, 0.0]).repeat(reduced_channels, 1).T.contiguous())
        if "cte" in excitations:
            self.cte = nn.Parameter(torch.zeros(3, channels))
        if "ste" in excitations:
            self.ste = nn.Parameter(torch.zeros(3, feature_size, feature_size))

    def forward(self, features: Tensor) -> Tensor:
        height, width = features.shape[3:]
        features = features.flatten(3).transpose(2, 3)  # [B, T, H * W, C], which matches channels-last memory.
        pyramid_features = self._apply_shuffled_pyramid(features)
        gates = []
        if set(self.excitations) - {"ste"}:
            channel_means = pyramid_features.mean(2, keepdim=True)
        if "se" in self.excitations:
            gates.append(self.expand(self.squeeze(channel_means).relu()))
        if "ce" in self.excitations:
            gates.append(self.expand(_convolve_over_time(self.squeeze(channel_means), self.ce)))
        if "cte" in self.excitations:
            gates.append(_convolve_over_time(channel_means, self.cte))
        if "ste" in self.excitations:
            filters = functional.interpolate(self.ste[None], (height, width), mode="bilinear")
            gates.append(_convolve_over_time(pyramid_features.mean(3, keepdim=True), filters.view(3, -1, 1)))
        masks = [gate.sigmoid().to(features.dtype) for gate in gates]
        if masks:
            result = torch.addcmul(features, pyramid_features, sum(masks[1:], start=masks[0]))
        else:
            result = features + pyramid_features
        return torch.unflatten(result.transpose(2, 3), 3, (height, width))

    def _apply_shuffled_pyramid(self, features: Tensor) -> Tensor:
        """The groups' filters are zero-padded to one length, so that they form one depthwise convolution."""
        groups = len(self.pyramid)
        padded_filters = []
        for group, group_filters in enumerate(self.pyramid):
            padding = groups - 1 - group
            padded_filters.append(functional.pad(group_filters, [padding, padding]))
        filters = torch.cat(padded_filters)
        convolved = functional.conv2d(
            features.permute(0, 3, 1, 2), filters[:, None, :, None], padding=(groups - 1, 0), groups=len(filters)
        )
        # On CUDA, `channel_shuffle` would return planar memory. This shuffles the last axis, with one copy.
        return torch.unflatten(convolved.permute(0, 2, 3, 1), 3, (groups, -1)).transpose(3, 4).flatten(3)


def _convolve_over_time(features: Tensor, filters: Tensor) -> Tensor:
    """A convolution of length 3 along axis 1 of a 4-dimensional tensor, with zero padding."""
    padded = functional.pad(features, (0, 0, 0, 0, 1, 1))
    return padded[:, :-2] * filters[0] + features * filters[1] + padded[:, 2:] * filters[2]


def add_temporal_modules(
    network: SegmentResNet, position: str, groups: int, excitations: Sequence[str], shared_ste: bool
) -> None:
    convolution_count = len(list_block_layers(network.blocks[0]))
    # The number of convolutions that precede each position.
    position_indices = {"a": 0, "b": 1, "d": convolution_count}
    if convolution_count == 3:
        position_indices["c"] = 2
    if position not in position_indices:
        valid_positions = ", ".join(sorted(position_indices))
        raise UsageError(f"position is {position!r}, but for this backbone must be one of: {valid_positions}.")
    if groups not in (1, 2, 4, 8, 16):
        raise UsageError(f"groups is {groups!r}, but must be 1, 2, 4, 8 or 16, to divide the channels.")
    if not set(excitations) <= {*EXCITATIONS, "se"} or {"ce", "se"} <= set(excitations):
        raise UsageError(f"excitations is {list(excitations)}, but must be a subset of ce (or se), cte and ste.")

    network.temporal_after = position_indices[position]
    feature_size = _FIRST_STAGE_SIZE
    for block in network.blocks:
        convolutions = [convolution for convolution, _ in list_block_layers(block)]
        # The channels and the feature size at the block's input, and after each convolution.
        shapes = [(convolutions[0].in_channels, feature_size)]
        for convolution in convolutions:
            feature_size //= convolution.stride[0]
            shapes.append((convolution.out_channels, feature_size))
        channels, module_feature_size = shapes[network.temporal_after]
        block.temporal = PyramidExcitation(channels, 1 if shared_ste else module_feature_size, groups, excitations)
