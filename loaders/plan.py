"""The plan of each batch: its clips, frames, crops and flips.

A plan is a pure function of seed, epoch and position. It uses no pixels and no global random state, and both backends
execute the same plan. A position is an index in the epoch's order of clips, counted over all ranks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.dataset import Dataset
from vidprep.errors import UsageError
from vidprep.loaders.columns import read_sample_weights
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.split_rows import select_split_rows
from vidprep.preprocessing import (
    ClipPlan,
    FrameSize,
    Views,
    generate_random_draws,
    plan_evaluation_views,
    sample_training_frames,
)
from vidprep.preprocessing.crops import Crop, Edges, needs_antialiasing
from vidprep.preprocessing.plan import plan_evaluation_crops

# Independent streams of random draws. Changing a value changes every batch for a given seed.
_SHUFFLE_STREAM = 0
_AUGMENTATION_STREAM = 1
_RESAMPLED_SHUFFLE_STREAM = 2
_WEIGHT_STREAM = 3
# Each further training view of a clip adds this to _AUGMENTATION_STREAM.
_VIEW_STREAM_STEP = 256


class _ViewDraws(NamedTuple):
    """The random numbers in [0, 1) for one view."""

    seed: float
    flip: float
    frames: list[float]
    crop: list[float]


class BatchPartition(NamedTuple):
    """How each global batch is divided among the ranks, and which rank this process is."""

    batch_size: int
    rank: int = 0
    world_size: int = 1

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.world_size


class Step(NamedTuple):
    # The positions of one rank's clips.
    positions: range
    # The position at which the next global batch starts.
    end_position: int


class Planner:
    """Plans the epochs of one loader."""

    def __init__(
        self,
        data: Dataset,
        split: str | Sequence[str],
        options: ClipOptions,
        balanced: bool = False,
        weight_column: str | None = None,
    ) -> None:
        self.split_name, self.rows, self.train = select_split_rows(data, split, options.protocol, options.train)
        self.balanced = balanced
        self.weight_column = weight_column
        # Reading a row's fields from column views is faster than creating a record for it.
        self._labels = data.index.rows["label"]
        self._frame_counts = data.index.rows["num_frames"]
        self._frame_rates = data.index.rows["fps"]
        self._widths = data.index.rows["width"]
        self._heights = data.index.rows["height"]
        self._options = options
        self._allows_flip = data.description["flip"] if options.flip is None else options.flip
        self._flipped_labels: dict[int, int] = {}
        for class_names in data.description["flip_pairs"]:
            first_label, second_label = (data.classes.index(name) for name in class_names)
            self._flipped_labels[first_label] = second_label
            self._flipped_labels[second_label] = first_label
        self._validate_options(data)
        # One for each of `rows`.
        self.weights = None if weight_column is None else read_sample_weights(data, weight_column, self.rows)

    def _validate_options(self, data: Dataset) -> None:
        options = self._options
        if self.train and options.view_set != Views():
            raise UsageError(
                f"views is {options.views!r}, but views are for evaluation. Add train=False, or omit views."
            )
        if not self.train:
            options.validate_for_evaluation()
        if options.frame_gap_seconds is not None and not self._frame_rates[self.rows].all():
            clip_id = data.index.get_id(int(self.rows[self._frame_rates[self.rows].argmin()]))
            raise UsageError(
                f"frame_gap_seconds is {options.frame_gap_seconds:g}, but the clip {clip_id!r} has no frame rate, as "
                "it was built from image files. Omit frame_gap_seconds to take consecutive frames."
            )
        if self.balanced and not self.train:
            raise UsageError(
                "balanced=True repeats some clips and skips others, so it is for training only. Omit balanced."
            )
        if self.weight_column is not None and not self.train:
            raise UsageError(
                "sample_weight repeats some clips and skips others, so it is for training only. Omit sample_weight. "
                "To get the weights in each batch, use fields."
            )
        if self.weight_column is not None and self.balanced:
            raise UsageError("sample_weight and balanced=True both set how often a clip is sampled. Omit one of them.")
        if options.view_set.has_flipped_crops and (self._flipped_labels or not self._allows_flip):
            advice = "Use 5crop." if self._flipped_labels else "Use 5crop, or add flip=True if mirroring is safe."
            raise UsageError(f"Ten crops include mirrored ones, which can change this dataset's labels. {advice}")

    def generate_steps(self, partition: BatchPartition, start_position: int = 0) -> Iterator[Step]:
        """The steps in which this rank has at least one clip."""
        global_batch_size = partition.global_batch_size
        clip_count = len(self.rows)
        # Training drops an incomplete last batch.
        stop_position = clip_count - global_batch_size + 1 if self.train else clip_count
        for batch_start in range(start_position, stop_position, global_batch_size):
            # Evaluation divides an incomplete batch evenly: 2 clips on 3 ranks give 1, 1 and 0.
            batch_length = min(global_batch_size, clip_count - batch_start)
            rank_start = batch_start + _divide_rounding_up(batch_length * partition.rank, partition.world_size)
            rank_end = batch_start + _divide_rounding_up(batch_length * (partition.rank + 1), partition.world_size)
            if rank_start < rank_end:
                yield Step(range(rank_start, rank_end), batch_start + global_batch_size)

    def count_steps(self, partition: BatchPartition) -> int:
        full_step_count = len(self.rows) // partition.global_batch_size
        remaining_steps = self.generate_steps(partition, full_step_count * partition.global_batch_size)
        return full_step_count + len(list(remaining_steps))

    def generate_batches(
        self, epoch: int, partition: BatchPartition, start_position: int = 0
    ) -> Iterator[list[ClipPlan]]:
        rows = self._order_rows(epoch)
        for step in self.generate_steps(partition, start_position):
            yield [self.plan_clip(int(rows[position]), epoch, position) for position in step.positions]

    def plan_clip(self, row: int, epoch: int, position: int) -> ClipPlan:
        label = self._labels.item(row)
        num_frames = self._frame_counts.item(row)
        fps = self._frame_rates.item(row)
        frame = self.get_frame_size(row)
        options = self._options
        view_draws = [self._generate_view_draws(epoch, position, view) for view in range(options.num_views)]
        seed = int(view_draws[0].seed * 2**53)
        if not self.train:
            plan = plan_evaluation_views(options, num_frames, frame.width, frame.height, fps)
            return plan._replace(row=row, label=label, seed=seed)

        flips = [self._allows_flip and draws.flip < 0.5 for draws in view_draws]
        if label in self._flipped_labels:  # The views share a label, so they must share the flip that changes it.
            flips = [flips[0] for _ in flips]
            if flips[0]:
                label = self._flipped_labels[label]
        frames, crops = [], []
        for draws, flip in zip(view_draws, flips, strict=True):
            frames += sample_training_frames(options, num_frames, draws.frames, fps)
            crops.append(Crop.from_box(options.training_crop.choose_box(frame, options.output_size, draws.crop), flip))
        return ClipPlan(frame.width, frame.height, frames, tuple(crops), len(crops) > 1, row, label, seed)

    def get_frame_size(self, row: int) -> FrameSize:
        return FrameSize(self._heights.item(row), self._widths.item(row))

    def can_need_antialiasing(self) -> bool:
        """Whether any crop in any epoch can need antialiasing."""
        options = self._options
        frame_sizes = set(zip(self._widths[self.rows].tolist(), self._heights[self.rows].tolist(), strict=True))
        for width, height in frame_sizes:
            window: Edges
            if self.train:
                box_size = options.training_crop.compute_max_box_size(FrameSize(height, width), options.output_size)
                window = (0, 0, box_size.width, box_size.height)
            else:
                window = plan_evaluation_crops(options, width, height)[0].window
            if needs_antialiasing(window, options.output_size):
                return True
        return False

    def _generate_view_draws(self, epoch: int, position: int, view: int) -> _ViewDraws:
        """The order of the draws is fixed: seed, two for the crop, flip, frames, and any more for the crop."""
        options = self._options
        crop_draw_count = options.training_crop.draw_count
        frames_end = 4 + options.segments
        stream = _AUGMENTATION_STREAM + view * _VIEW_STREAM_STEP
        draw_epoch = epoch if self.train else 0
        draws = generate_random_draws(options.seed, draw_epoch, stream, position, frames_end + crop_draw_count).tolist()
        crop_draws = draws[1:3] + draws[frames_end:]
        return _ViewDraws(seed=draws[0], flip=draws[3], frames=draws[4:frames_end], crop=crop_draws[:crop_draw_count])

    def _order_rows(self, epoch: int) -> NDArray[np.int64]:
        if not self.train:
            return self.rows
        rows = self._shuffle_rows(self.rows, epoch, _SHUFFLE_STREAM)
        if self.balanced:
            rows = self._shuffle_rows(self._balance_classes(rows), epoch, _RESAMPLED_SHUFFLE_STREAM)
        elif self.weights is not None:
            (draw,) = generate_random_draws(self._options.seed, epoch, _WEIGHT_STREAM, position=0, count=1)
            indices = _resample_systematically(self.weights[np.searchsorted(self.rows, rows)], draw)
            rows = self._shuffle_rows(rows[indices], epoch, _RESAMPLED_SHUFFLE_STREAM)
        return rows

    def _shuffle_rows(self, rows: NDArray[np.int64], epoch: int, stream: int) -> NDArray[np.int64]:
        sort_keys = generate_random_draws(self._options.seed, epoch, stream, position=0, count=len(rows))
        return rows[np.argsort(sort_keys, kind="stable")]

    def _balance_classes(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """As many rows, equally divided among the classes. A class repeats a clip only after using all of its clips."""
        labels = self._labels[rows]
        _, first_indices = np.unique(labels, return_index=True)
        # In order of appearance in the shuffled rows, so that the remainder goes to random classes.
        class_labels = labels[np.sort(first_indices)]
        quotas = [len(part) for part in np.array_split(rows, len(class_labels))]
        return np.concatenate(
            [np.resize(rows[labels == label], quota) for label, quota in zip(class_labels, quotas, strict=True)]
        )


def _resample_systematically(weights: NDArray[np.float64], draw: float) -> NDArray[np.intp]:
    """As many indices as there are `weights`. Each occurs its expected number of times, rounded up or down.

    The weights 3, 0 and 1 cover [0, 3) and [3, 4). With a `draw` of 0.5, the evenly spaced points are 2/3, 2 and 10/3,
    which give the indices 0, 0 and 2.
    """
    ends = np.cumsum(weights / weights.max())
    points = (np.arange(len(weights)) + draw) * (ends[-1] / len(weights))
    # Rounding can carry the last point to the end of the last interval.
    return np.minimum(np.searchsorted(ends, points, side="right"), np.flatnonzero(weights)[-1])


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
