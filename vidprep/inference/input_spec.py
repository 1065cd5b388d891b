"""The preprocessing and the classes that training, evaluation and prediction must agree on."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """The input that a model expects, and the classes that it outputs.

    Attributes:
        classes: The class names, in the order of the model's logits.
        segments: The number of equal parts of time into which a clip is divided.
        frames_per_segment: The length of the run of frames from each segment. It is over 1 for a model on frame
            differences, which computes them itself.
        frame_gap_seconds: The time between the frames of a run.
        size: The side of a square frame, or its (height, width), in pixels.
        views: The name of the views on which the model is evaluated.
        sampling: How a frame is chosen from each segment.
        stride: If set, frames are this far apart, instead of one from each segment.
        layout: The order of the time and channel axes.
        mean: Subtracted from red, green and blue, on a scale of 0 to 1.
        std: Divides red, green and blue after the subtraction.
    """

    classes: tuple[str, ...]
    segments: int
    frames_per_segment: int = 1
    frame_gap_seconds: float | None = None
    size: int | tuple[int, int]
    views: str = "centre"
    sampling: Literal["full", "tsm"]
    stride: int | None
    layout: Literal["TCHW", "CTHW"]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def view_shape(self) -> tuple[int, int, int, int]:
        """The shape of one view of one clip, without the batch axis."""
        height, width = (self.size, self.size) if isinstance(self.size, int) else self.size
        frame_count = self.segments * self.frames_per_segment
        if self.layout == "TCHW":
            return frame_count, 3, height, width
        return 3, frame_count, height, width
