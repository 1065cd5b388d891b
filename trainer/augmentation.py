"""The training crop and the augmentations that a config names. Each applies one draw to all of a clip's frames."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vidprep.loaders import Box, FrameSize, RandomResizedCrop
from vidprep.trainer.config import Config


@dataclass(frozen=True)
class ZoomCrop:
    """A box with the frame's own aspect ratio, so that `views="stretch"` distorts a frame as training does."""

    min_area: float = 0.6

    def __call__(self, frame: FrameSize, generator: np.random.Generator) -> Box:
        area_draw, x_draw, y_draw = generator.random(3)
        scale = math.sqrt(self.min_area + (1 - self.min_area) * area_draw)
        width = math.ceil(frame.width * scale)
        height = math.ceil(frame.height * scale)
        return Box(int(x_draw * (frame.width - width + 1)), int(y_draw * (frame.height - height + 1)), width, height)


def create_crop(config: Config) -> str | RandomResizedCrop | ZoomCrop:
    """A loader's `crop`."""
    if config.crop == "zoom":
        return ZoomCrop(config.min_crop_area) if config.min_crop_area else ZoomCrop()
    if config.min_crop_area:
        return RandomResizedCrop(scale=(config.min_crop_area, 1))
    return config.crop


def create_augmentation(names: Sequence[str]) -> Callable[[Tensor], Tensor] | None:
    """A loader's `transform`, from and to uint8 [T, 3, H, W]. The order of `names` has no effect."""
    if not names:
        return None
    from torchvision.transforms import v2  # It is slow to import.

    transforms = {
        "rotate": v2.RandomRotation(10, interpolation=v2.InterpolationMode.BILINEAR),
        "colour": v2.ColorJitter(brightness=0.3, contrast=0.3, saturation=0.3),
        "grey": v2.RandomGrayscale(p=0.2),
        "erase": v2.RandomErasing(p=0.25, scale=(0.02, 0.2)),
    }
    augmentation: Callable[[Tensor], Tensor] = v2.Compose([transforms[name] for name in transforms if name in names])
    return augmentation
