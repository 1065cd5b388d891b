"""The options that determine a model's input: which frames and crops it has, and their format."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Literal

from vidprep.errors import UsageError
from vidprep.preprocessing.crops import FrameSize, compute_output_size
from vidprep.preprocessing.training_crops import CropFunction, TrainingCrop, resolve_crop
from vidprep.preprocessing.validation import is_positive_number, validate_choice, validate_integer
from vidprep.preprocessing.views import Views, resolve_views

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """Validated options. The docstring of `ClipLoader` describes each field."""

    segments: int = 8
    frames_per_segment: int = 1
    frame_gap_seconds: float | None = None
    size: int | tuple[int, int] = 224
    sampling: Literal["full", "tsm"] = "full"
    stride: int | None = None
    crop: str | TrainingCrop | CropFunction | None = None
    num_views: int = 1
    views: str | Views = "centre"
    layout: Literal["TCHW", "CTHW"] = "TCHW"
    channels_last: bool = False
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD

    def __post_init__(self) -> None:
        self._validate_frames()
        self.training_crop.validate_size(self.requested_size)
        validate_integer("num_views", self.num_views, minimum=1)
        if self.view_set.clips > 2 and not (self.view_set.dense or self.stride):
            raise UsageError(
                f"views.clips is {self.view_set.clips}, but more than 2 clips need dense sampling. "
                "Pass a stride, or set dense=True in views."
            )
        validate_choice("layout", self.layout, ("TCHW", "CTHW"))
        validate_choice("channels_last", self.channels_last, (False, True))
        for name, values in (("mean", self.mean), ("std", self.std)):
            if not hasattr(values, "__len__") or len(values) != 3 or not all(0 <= value <= 1 for value in values):
                raise UsageError(f"{name} is {values!r}, but must be three values from 0 to 1: red, green and blue.")
        if not all(self.std):
            raise UsageError(f"std is {self.std!r}, but cannot contain 0. For no scaling, pass (1, 1, 1).")

    def _validate_frames(self) -> None:
        validate_integer("segments", self.segments, minimum=1)
        validate_integer("frames_per_segment", self.frames_per_segment, minimum=1)
        validate_choice("sampling", self.sampling, ("full", "tsm"))
        if self.stride is not None:
            validate_integer("stride", self.stride, minimum=1)
            if self.frames_per_segment > 1:
                raise UsageError(
                    f"frames_per_segment is {self.frames_per_segment}, but stride={self.stride} takes one run of "
                    "frames instead of segments. Omit one of them."
                )
        if self.frame_gap_seconds is not None:
            if not is_positive_number(self.frame_gap_seconds):
                raise UsageError(f"frame_gap_seconds is {self.frame_gap_seconds!r}, but must be a positive number.")
            if self.frames_per_segment == 1:
                raise UsageError(
                    f"frame_gap_seconds is {self.frame_gap_seconds:g}, but each segment has one frame. "
                    "Set frames_per_segment to 2 or more, or omit frame_gap_seconds."
                )

    def validate_for_evaluation(self) -> None:
        """Refuse the options that only training can honour."""
        if self.crop is not None:
            raise UsageError(f"crop is {self.crop!r}, but crop is for training only. For evaluation, use views.")
        if self.num_views != 1:
            raise UsageError(
                f"num_views is {self.num_views}, but num_views is for training only. For evaluation, use views."
            )

    @cached_property
    def view_set(self) -> Views:
        """`views`, with a name resolved."""
        return resolve_views(self.views)

    @cached_property
    def training_crop(self) -> TrainingCrop:
        """`crop`, with a name or a function resolved."""
        return resolve_crop(self.crop)

    @cached_property
    def requested_size(self) -> FrameSize:
        """`size`, as a height and a width."""
        sides = self.size if isinstance(self.size, tuple | list) else (self.size, self.size)
        if len(sides) != 2 or not all(isinstance(side, Integral) and side >= 1 for side in sides):
            raise UsageError(
                f"size is {self.size!r}, but must be an integer of at least 1, or two of them: (height, width)."
            )
        return FrameSize(*map(int, sides))

    @cached_property
    def output_size(self) -> FrameSize:
        """The height and width of a view. It differs from `size` for `fit="full"`."""
        return compute_output_size(self.requested_size, self.view_set.fit)

    @property
    def frames_per_view(self) -> int:
        return self.segments * self.frames_per_segment

    @property
    def frame_set_count(self) -> int:
        """The number of sets of frames in a clip's plan."""
        return self.view_set.clips * self.num_views

    @property
    def clip_shape(self) -> tuple[int, int, int, int, int]:
        """[V, T, 3, H, W], regardless of `layout`."""
        return self.view_set.crops * self.frame_set_count, self.frames_per_view, 3, *self.output_size
