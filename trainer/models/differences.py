"""Frame differences as a model's input. They remove the static scene, which a model would otherwise memorise."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

# Differences of normalised frames are small. This brings those of moving objects to the range of an image.
_GAIN = 2.0
_LIMIT = 2.5


@dataclass(frozen=True)
class FrameDifferences:
    """A forward pre-hook that replaces each segment's run of frames with one image of their differences.

    A run of 2 frames gives their difference in red, green and blue. A run of 4 gives its three consecutive differences
    in grey, as the three channels. A hook fits any network, is exported with it, and adds no weights.
    """

    frames_per_segment: int
    layout: str = "TCHW"

    def __call__(self, _model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (video,) = inputs
        if self.layout == "CTHW":
            return self.compute_differences(video.transpose(1, 2)).transpose(1, 2).contiguous()
        return self.compute_differences(video)

    def compute_differences(self, video: Tensor) -> Tensor:
        """From [B, T * frames_per_segment, 3, H, W] to [B, T, 3, H, W]."""
        runs = torch.unflatten(video, 1, (-1, self.frames_per_segment))
        if self.frames_per_segment == 2:
            differences = runs[:, :, 1] - runs[:, :, 0]
        else:
            red, green, blue = runs.unbind(3)
            grey_runs = (red + green + blue) / 3
            differences = grey_runs[:, :, 1:] - grey_runs[:, :, :-1]
        return (differences * _GAIN).clamp(-_LIMIT, _LIMIT)
