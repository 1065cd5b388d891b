"""The ways to choose a training crop: a box in the stored frame, which is then resized to the output size."""

import functools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from vidprep.errors import UsageError
from vidprep.preprocessing.crops import CORNERS_AND_CENTRE, Box, FrameSize, position_box
from vidprep.preprocessing.validation import parse_range

_SCALES = (1, 0.875, 0.75, 0.66)
# The 10 multi-scale shapes, as the indices in _SCALES of (width, height). They differ by at most one step.
_SHAPES = [
    (width_index, height_index)
    for height_index in range(len(_SCALES))
    for width_index in range(len(_SCALES))
    if abs(width_index - height_index) <= 1
]
_EDGE_MIDPOINTS = ((0, 2), (4, 2), (2, 4), (2, 0))
_QUADRANT_CENTRES = ((1, 1), (3, 1), (1, 3), (3, 3))
TRAINING_POSITIONS = CORNERS_AND_CENTRE + _EDGE_MIDPOINTS + _QUADRANT_CENTRES
_RESIZED_CROP_ATTEMPTS = 10
_FINGERPRINT_BOX_COUNT = 16
# A short side of 256 to 320 pixels for a crop of 224, as in the SlowFast paper.
_DEFAULT_JITTER_ZOOMS = (256 / 224, 320 / 224)

CropFunction = Callable[[FrameSize, np.random.Generator], Sequence[int]]


class TrainingCrop(ABC):
    # The number of random draws in [0, 1) that `choose_box` needs.
    draw_count: ClassVar[int]

    @abstractmethod
    def choose_box(self, frame: FrameSize, size: FrameSize, draws: Sequence[float]) -> Box:
        """A box inside `frame`, for an output of `size`."""

    @abstractmethod
    def describe(self, frame: FrameSize) -> str:
        """The text that identifies this crop in a loader's saved state. `frame` is one of that loader's sizes."""

    def compute_max_box_size(self, frame: FrameSize, size: FrameSize) -> FrameSize:
        """An upper bound on the height and on the width of the boxes."""
        return frame

    def validate_size(self, size: FrameSize) -> None:  # noqa: B027
        """Raise a `UsageError` if the crop's parameters conflict with the output `size`."""


@dataclass(frozen=True)
class MultiScaleCrop(TrainingCrop):
    """The default training crop, from the TSN paper: one of 10 shapes at one of 13 positions.

    The largest shape is the largest box with the aspect ratio of `size` that fits in the frame. The others scale its
    width and height by 0.875, 0.75 or 0.66. The name of this crop is `"multi_scale"`.
    """

    draw_count = 2

    def describe(self, frame: FrameSize) -> str:
        return "multi_scale"

    def choose_box(self, frame: FrameSize, size: FrameSize, draws: Sequence[float]) -> Box:
        shape_draw, position_draw = draws
        box_size = _list_multi_scale_sizes(frame, size)[int(shape_draw * len(_SHAPES))]
        return position_box(frame, box_size, TRAINING_POSITIONS[int(position_draw * len(TRAINING_POSITIONS))])

    def compute_max_box_size(self, frame: FrameSize, size: FrameSize) -> FrameSize:
        box = self.choose_box(frame, size, (0, 0))  # The first shape is the largest.
        return FrameSize(box.height, box.width)


@dataclass(frozen=True)
class RandomResizedCrop(TrainingCrop):
    """A training crop with a random area, aspect ratio and position, as in torchvision's transform of this name.

    If none of 10 random boxes fits in the frame, it takes the largest box whose aspect ratio is within `ratio`, at a
    random position. With the default arguments, the name of this crop is `"random_resized"`.

    Attributes:
        scale: The range of the box's area, as a fraction of the frame's.
        ratio: The range of the box's width divided by its height. The default is 3/4 to 4/3 times that of `size`.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] | None = None
    draw_count = 2 + 2 * _RESIZED_CROP_ATTEMPTS

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", parse_range("scale", self.scale, maximum=1))
        if self.ratio is not None:
            object.__setattr__(self, "ratio", parse_range("ratio", self.ratio))

    def describe(self, frame: FrameSize) -> str:
        return f"random_resized(scale={self.scale}, ratio={self.ratio})"

    def choose_box(self, frame: FrameSize, size: FrameSize, draws: Sequence[float]) -> Box:
        x_draw, y_draw, *shape_draws = draws
        output_ratio = size.width / size.height
        min_ratio, max_ratio = self.ratio or (output_ratio * 3 / 4, output_ratio * 4 / 3)
        for area_draw, ratio_draw in zip(shape_draws[::2], shape_draws[1::2], strict=True):
            area = frame.width * frame.height * _interpolate_range(self.scale, area_draw)
            ratio = min_ratio * (max_ratio / min_ratio) ** ratio_draw
            box_size = _round_size(height=math.sqrt(area / ratio), width=math.sqrt(area * ratio))
            if box_size.width <= frame.width and box_size.height <= frame.height:
                break
        else:
            box_size = _round_size(
                height=min(frame.height, frame.width / min_ratio), width=min(frame.width, frame.height * max_ratio)
            )
        return _position_randomly(frame, box_size, x_draw, y_draw)


@dataclass(frozen=True)
class ShortSideJitterCrop(TrainingCrop):
    """A training crop that resizes the frame's short side to a random length, and takes `size` at a random position.

    It keeps the aspect ratio. A frame is always resized enough to contain `size`. With the default argument, the name
    of this crop is `"short_side_jitter"`.

    Attributes:
        short_side: The range of that length, in pixels. The default is 256 to 320 for a `size` of 224, and in
            proportion for other sizes.
    """

    short_side: tuple[float, float] | None = None
    draw_count = 3

    def __post_init__(self) -> None:
        if self.short_side is not None:
            object.__setattr__(self, "short_side", parse_range("short_side", self.short_side))

    def describe(self, frame: FrameSize) -> str:
        return f"short_side_jitter(short_side={self.short_side})"

    def choose_box(self, frame: FrameSize, size: FrameSize, draws: Sequence[float]) -> Box:
        x_draw, y_draw, length_draw = draws
        # In frame pixels for each output pixel.
        max_scale = min(frame.height / size.height, frame.width / size.width)
        if self.short_side is None:
            scale = max_scale / _interpolate_range(_DEFAULT_JITTER_ZOOMS, length_draw)
        else:
            scale = min(max_scale, min(frame) / _interpolate_range(self.short_side, length_draw))
        return _position_randomly(frame, _round_size(size.height * scale, size.width * scale), x_draw, y_draw)

    def compute_max_box_size(self, frame: FrameSize, size: FrameSize) -> FrameSize:
        box = self.choose_box(frame, size, (0, 0, 0))  # The shortest length gives the largest box.
        return FrameSize(box.height, box.width)

    def validate_size(self, size: FrameSize) -> None:
        if self.short_side is not None and min(self.short_side) < min(size):
            raise UsageError(
                f"short_side starts at {min(self.short_side):g}, but a frame of that size cannot contain a crop of "
                f"{size.height} x {size.width}. Start it at {min(size)} or more, or reduce size."
            )


@dataclass(frozen=True)
class WholeFrameCrop(TrainingCrop):
    """Train on the whole frame, resized to `size`. Evaluate such a model with `views="stretch"`.

    The name of this crop is `"whole_frame"`.
    """

    draw_count = 0

    def describe(self, frame: FrameSize) -> str:
        return "whole_frame"

    def choose_box(self, frame: FrameSize, size: FrameSize, draws: Sequence[float]) -> Box:
        return Box(0, 0, frame.width, frame.height)


@dataclass(frozen=True)
class FunctionCrop(TrainingCrop):
    """The user's function, with a generator that is seeded from the plan."""

    function: CropFunction
    draw_count = 1

    def describe(self, frame: FrameSize) -> str:
        """A function is identified by some of its results, since lambdas and partial functions have no useful name."""
        draws = np.arange(_FINGERPRINT_BOX_COUNT) / _FINGERPRINT_BOX_COUNT
        boxes = np.array([self.choose_box(frame, frame, [draw]) for draw in draws], "<i8")
        return f"function {zlib.crc32(boxes.tobytes()):08x}"

    def choose_box(self, frame: FrameSize, size: FrameSize, draws: Sequence[float]) -> Box:
        (seed_draw,) = draws
        result = self.function(frame, np.random.default_rng(int(seed_draw * 2**53)))
        values: Any = result.tolist() if hasattr(result, "tolist") else result  # An array or a tensor.
        has_four_values = isinstance(values, Sequence) and len(values) == 4
        if not has_four_values or not all(isinstance(value, Integral) for value in values):
            raise UsageError(f"crop returned {result!r}, but must return four integers: x, y, width and height.")
        box = Box(*map(int, values))
        if not (0 <= box.x < box.x + box.width <= frame.width and 0 <= box.y < box.y + box.height <= frame.height):
            raise UsageError(
                f"crop returned {box} for {frame}. The box must be inside the frame, and have at least one pixel."
            )
        return box


CROPS: dict[str, TrainingCrop] = {
    "multi_scale": MultiScaleCrop(),
    "random_resized": RandomResizedCrop(),
    "short_side_jitter": ShortSideJitterCrop(),
    "whole_frame": WholeFrameCrop(),
}


def resolve_crop(crop: str | TrainingCrop | CropFunction | None) -> TrainingCrop:
    if crop is None:
        return MultiScaleCrop()
    if isinstance(crop, TrainingCrop):
        return crop
    if isinstance(crop, str) and crop in CROPS:
        return CROPS[crop]
    # A torchvision transform is callable too, but takes pixels.
    if callable(crop) and not isinstance(crop, type) and not type(crop).__module__.startswith("torchvision"):
        return FunctionCrop(crop)
    raise UsageError(
        f"crop is {crop!r}, but must be one of {', '.join(map(repr, CROPS))}; a crop from vidprep.loaders, such as "
        "RandomResizedCrop(); or a function from a frame's size and a generator to a box."
    )


def compute_crop_sides(largest_side: int, output_side: int) -> list[int]:
    """A `largest_side` of 256 gives 256, 224, 192 and 168. A side within 2 pixels of `output_side` becomes that."""
    sides = (max(1, int(largest_side * scale)) for scale in _SCALES)
    return [output_side if abs(side - output_side) <= 2 else side for side in sides]


@functools.lru_cache(256)
def _list_multi_scale_sizes(frame: FrameSize, size: FrameSize) -> list[FrameSize]:
    largest = _fit_aspect_ratio(frame, size)
    heights = [min(side, frame.height) for side in compute_crop_sides(largest.height, size.height)]
    widths = [min(side, frame.width) for side in compute_crop_sides(largest.width, size.width)]
    return [FrameSize(heights[height_index], widths[width_index]) for width_index, height_index in _SHAPES]


def _fit_aspect_ratio(frame: FrameSize, size: FrameSize) -> FrameSize:
    """The largest size with the aspect ratio of `size` that fits in `frame`."""
    return FrameSize(
        height=min(frame.height, frame.width * size.height // size.width),
        width=min(frame.width, frame.height * size.width // size.height),
    )


def _interpolate_range(bounds: tuple[float, float], draw: float) -> float:
    lower_bound, upper_bound = bounds
    return lower_bound + (upper_bound - lower_bound) * draw


def _round_size(height: float, width: float) -> FrameSize:
    return FrameSize(max(1, round(height)), max(1, round(width)))


def _position_randomly(frame: FrameSize, box_size: FrameSize, x_draw: float, y_draw: float) -> Box:
    x = int(x_draw * (frame.width - box_size.width + 1))
    y = int(y_draw * (frame.height - box_size.height + 1))
    return Box(x, y, box_size.width, box_size.height)
