"""Crop geometry, and the fixed crops for evaluation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# A crop's position is the (x, y) of its top-left corner, in quarters of the frame's size minus the crop's.
CORNERS_AND_CENTRE = ((0, 0), (4, 0), (0, 4), (4, 4), (2, 2))
_LEFT_RIGHT_CENTRE = ((0, 2), (4, 2), (2, 2))
_TOP_BOTTOM_CENTRE = ((2, 0), (2, 4), (2, 2))
# 2, less a margin for the rounding error in a window's edges.
_MIN_ANTIALIASED_SCALE = 2 - 1e-9

# The left, top, right and bottom edges, in pixels.
Edges = tuple[float, float, float, float]


class FrameSize(NamedTuple):
    """The size of a frame, in the same order as a loader's `size`.

    Attributes:
        height: In pixels.
        width: In pixels.
    """

    height: int
    width: int


class Box(NamedTuple):
    """A rectangle in a frame. A `crop` function returns one, or any four integers in this order.

    Attributes:
        x: The first column, from 0.
        y: The first row, from 0.
        width: The number of columns.
        height: The number of rows.
    """

    x: int
    y: int
    width: int
    height: int


class Crop(NamedTuple):
    """Slice `region` from a frame, resize its `window` to the output size, and mirror the result if `flip`."""

    region: Box
    # Relative to the region's top-left corner.
    window: Edges
    flip: bool

    @classmethod
    def from_box(cls, box: Box, flip: bool = False) -> "Crop":
        """A training crop, which reads only the pixels of `box`."""
        return cls(box, (0, 0, box.width, box.height), flip)

    @property
    def mirrored_window(self) -> Edges:
        """`window`, with its left and right edges swapped if `flip`."""
        left, top, right, bottom = self.window
        return (right, top, left, bottom) if self.flip else self.window


def needs_antialiasing(window: Edges, size: FrameSize) -> bool:
    """Whether resizing `window` to `size` shrinks either axis by 2x or more.

    Beyond 2x, plain bilinear interpolation skips input pixels. All windows in one region have the same size.
    """
    left, top, right, bottom = window
    return max((right - left) / size.width, (bottom - top) / size.height) >= _MIN_ANTIALIASED_SCALE


def compute_output_size(size: FrameSize, fit: str) -> FrameSize:
    """The size of an evaluation crop."""
    return _add_evaluation_margin(size) if fit == "full" else size


def compute_resized_size(frame: FrameSize, size: FrameSize, fit: str = "crop") -> FrameSize:
    """A frame's size after evaluation resizes it: 100 x 176 gives 256 x 450 for a `size` of 224."""
    target = size if fit in ("whole", "stretch") else _add_evaluation_margin(size)
    if fit in ("square", "stretch"):
        return target
    if _is_taller(frame, target):
        return FrameSize(target.width * frame.height // frame.width, target.width)
    return FrameSize(target.height, target.height * frame.width // frame.height)


def get_evaluation_crops(frame: FrameSize, size: FrameSize, crop_count: int, fit: str = "crop") -> tuple[Crop, ...]:
    """Each crop equals resizing the frame and then cropping, in one resampling."""
    height, width = frame
    resized = compute_resized_size(frame, size, fit)
    output = compute_output_size(size, fit)
    boxes = _position_evaluation_boxes(resized, output, crop_count, fit)
    windows = [
        (
            box.x * width / resized.width,
            box.y * height / resized.height,
            (box.x + box.width) * width / resized.width,
            (box.y + box.height) * height / resized.height,
        )
        for box in boxes
    ]
    if needs_antialiasing(windows[0], output):
        x_range = _compute_antialiasing_range([box.x for box in boxes], output.width, width, resized.width)
        y_range = _compute_antialiasing_range([box.y for box in boxes], output.height, height, resized.height)
        region = Box(x_range.start, y_range.start, len(x_range), len(y_range))
    else:
        region = _compute_bounding_region(windows, width, height)
    # Ten crops are five boxes, each followed by its mirror image.
    flips = (False, True) if crop_count > len(boxes) else (False,)
    return tuple(
        Crop(region, (left - region.x, top - region.y, right - region.x, bottom - region.y), flip)
        for left, top, right, bottom in windows
        for flip in flips
    )


def position_box(frame: FrameSize, box_size: FrameSize, position: tuple[int, int]) -> Box:
    # The step rounds down, as TSM's does, so the rightmost crop can end up to 3 pixels before the frame's edge.
    x_step = (frame.width - box_size.width) // 4
    y_step = (frame.height - box_size.height) // 4
    x_quarters, y_quarters = position
    return Box(x_quarters * x_step, y_quarters * y_step, box_size.width, box_size.height)


def compute_bounding_box(boxes: Sequence[Box]) -> Box:
    x = min(box.x for box in boxes)
    y = min(box.y for box in boxes)
    return Box(x, y, max(box.x + box.width for box in boxes) - x, max(box.y + box.height for box in boxes) - y)


def _add_evaluation_margin(size: FrameSize) -> FrameSize:
    """A side of 224 becomes 256."""
    return FrameSize(*(round(side * 256 / 224) for side in size))


def _is_taller(frame: FrameSize, other: FrameSize) -> bool:
    """Whether `frame` has the greater ratio of height to width."""
    return frame.height * other.width > frame.width * other.height


def _position_evaluation_boxes(resized: FrameSize, output: FrameSize, crop_count: int, fit: str) -> list[Box]:
    """Boxes of the `output` size in the resized frame."""
    max_x = resized.width - output.width
    max_y = resized.height - output.height
    if crop_count == 1:
        return [Box(round(max_x / 2), round(max_y / 2), output.width, output.height)]
    if fit == "whole":
        last_index = crop_count - 1
        return [
            Box(index * max_x // last_index, index * max_y // last_index, output.width, output.height)
            for index in range(crop_count)
        ]
    positions: tuple[tuple[int, int], ...] = CORNERS_AND_CENTRE
    if crop_count == 3:
        positions = _TOP_BOTTOM_CENTRE if _is_taller(resized, output) else _LEFT_RIGHT_CENTRE
    return [position_box(resized, output, position) for position in positions]


def _compute_bounding_region(windows: Sequence[Edges], width: int, height: int) -> Box:
    """The bounding box of `windows`, with a margin of one pixel because interpolation reads beyond their edges."""
    lefts, tops, rights, bottoms = zip(*windows, strict=True)
    left = max(0, int(min(lefts)) - 1)
    top = max(0, int(min(tops)) - 1)
    right = min(width, math.ceil(max(rights)) + 1)
    bottom = min(height, math.ceil(max(bottoms)) + 1)
    return Box(left, top, right - left, bottom - top)


def _compute_antialiasing_range(box_starts: Sequence[int], side: int, length: int, resized_length: int) -> range:
    """The region's pixels on one axis, for boxes that start at `box_starts` in the resized frame.

    It has a margin of one resized pixel, which covers the filter's reach beyond the boxes. It starts on a pixel
    boundary of both the frame and the resized frame, as the CPU's kernel requires. For example, 300 pixels that are
    resized to 128 have such a boundary every 75 pixels, which is every 32 resized pixels.
    """
    if resized_length > length:  # The filter reaches further than that margin on an axis that is enlarged.
        return range(length)
    period_count = math.gcd(length, resized_length)
    period_index = max(0, min(box_starts) - 1) // (resized_length // period_count)
    end = math.ceil((max(box_starts) + side + 1) * length / resized_length)
    return range(period_index * (length // period_count), min(length, end))
