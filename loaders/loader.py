"""`ClipLoader` combines a planner, a backend that executes its plans, and a prefetcher."""

import logging
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, TypedDict, cast

import torch
from joblib import cpu_count

from vidprep.dataset import Dataset, ensure_dataset
from vidprep.errors import UsageError
from vidprep.loaders.backend import Backend, PendingBatch, name_failed_clips
from vidprep.loaders.columns import FieldColumns, Fields
from vidprep.loaders.cpu import CpuBackend
from vidprep.loaders.dali import DaliBackend
from vidprep.loaders.options import ClipOptions, Transform
from vidprep.loaders.placement import resolve_device, resolve_rank
from vidprep.loaders.plan import BatchPartition, Planner
from vidprep.loaders.prefetch import Prefetcher
from vidprep.loaders.selection import BackendChoice, choose_backend, choose_device
from vidprep.loaders.state import LoaderPosition, compute_plan_settings, parse_state, serialize_state
from vidprep.loaders.tensors import count_clip_bytes, get_backend_options, postprocess_batch
from vidprep.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Views
from vidprep.preprocessing.training_crops import CropFunction, TrainingCrop
from vidprep.preprocessing.validation import validate_choice, validate_integer

_MAX_DEFAULT_WORKERS = 8


class Batch(TypedDict):
    """A batch from `ClipLoader`, as a dict. It also has a key for each of the loader's `fields`.

    Attributes:
        video: `[B, T, 3, H, W]` in RGB order, on the loader's device. With several views, it is `[B, V, T, 3, H, W]`.
            `layout="CTHW"` swaps the time and channel axes.
        label: int64 `[B]`, on the loader's device. Each is an index in `classes`, or -1 for an unlabelled clip.
        id: The id of each clip.
    """

    video: torch.Tensor
    label: torch.Tensor
    id: list[str]


class BatchIterator(Iterator[Batch]):
    """One iteration over a loader. Unlike a generator, it continues with the next batch after an error."""

    def __init__(self, steps: Generator[Callable[[], Batch]]) -> None:
        self._steps = steps

    def __next__(self) -> Batch:
        finish_batch = next(self._steps)
        return finish_batch()

    def close(self) -> None:
        """End the iteration and stop its threads. Garbage collection of the iterator does the same."""
        self._steps.close()


class ClipLoader:
    """An iterable of batches of clips from a built dataset.

    Each iteration is the next epoch, and yields a `Batch` for each step. Training shuffles and augments the clips, and
    drops an incomplete last batch. Evaluation yields each clip once, in id order, divided among the ranks without
    padding. The loader needs no sampler: for a given `seed` and global batch size, each training step has the same
    clips, frames and crops for any number of ranks and workers.

    During iteration, a damaged clip raises a `CorruptDataError` that names it, and a failed request raises a
    `NetworkError`. After either, `next` on the same iterator returns the following batch.

    Example:
        ```python
        loader = ClipLoader("data/hockey", "train", batch_size=16)
        for batch in loader:
            logits = model(batch["video"])  # The input is [16, 8, 3, 224, 224].
        ```

    Args:
        data: A built dataset, as a path, a URL or a `Dataset`.
        split: `"train"`, `"val"` or `"test"`; a list of those; or `"all"`. That is every clip of the dataset, with or
            without a label or a split; or, with `protocol`, every clip that the protocol uses.
        batch_size: The number of clips in a batch, on one rank.
        segments: A clip is divided into this many equal segments, and frames are sampled from each.
        frames_per_segment: The number of frames from each segment, so that T is `segments * frames_per_segment`.
        frame_gap_seconds: The time between a segment's frames. It is rounded to a number of frames at each clip's
            frame rate, and to at least 1. By default, the frames are consecutive.
        size: The side of square frames, or (height, width), in pixels. Views with `fit="full"` are larger by
            256 / 224. Resizing is bilinear, and antialiased if it shrinks either axis by 2x or more.
        seed: With the epoch, it determines the order of clips, and their frames, crops and flips.
        protocol: The protocol that defines the splits. By default, the dataset's default protocol.
        train: Whether to shuffle and augment. By default, true only for the `train` split alone. Training omits
            unlabelled clips.
        flip: Whether to mirror half of the training clips. By default, the dataset's setting.
        sampling: How training samples frames. `"full"` can sample any frame. `"tsm"` reproduces TSM, which never
            samples the last `num_frames % segments` frames of a clip.
        stride: If given, sample a run of frames that are this many frames apart, as 3D networks expect. The run wraps
            around in a clip that is too short.
        crop: The training crop: `"multi_scale"` (the default), `"random_resized"`, `"short_side_jitter"` or
            `"whole_frame"`; a `RandomResizedCrop` or a `ShortSideJitterCrop`; or a function from a `FrameSize` and a
            `numpy.random.Generator` to a `Box`.
        num_views: The number of training views of each clip. Each has its own random frames, crop and flip.
        views: The frames and crops for evaluation: a `Views`, or one of `"centre"`, `"3crop"`, `"5crop"`, `"10crop"`,
            `"2clip"`, `"accurate"`, `"dense"`, `"square"`, `"whole"` and `"stretch"`.
        balanced: Whether to sample every class equally often in a training epoch, by repeating and skipping clips.
        sample_weight: The name of a metadata column. A training epoch samples each clip in proportion to its number
            there, by repeating and skipping clips.
        fields: Metadata columns to add to each batch, under their names. In a list, such as `["camera"]`, each gives
            a list of strings. In a mapping, such as `{"camera": str, "score": float}`, `float` gives a float32 tensor
            and `int` an int64 tensor, on the loader's device.
        dtype: `torch.float32`, `torch.float16` or `torch.bfloat16` for normalised values, or `torch.uint8` for raw
            pixels.
        layout: The order of a clip's axes, `"TCHW"` or `"CTHW"`.
        channels_last: Whether each pixel's channels are adjacent in memory, which is faster for convolutions on a GPU.
            It changes neither the shape nor the values.
        mean: The red, green and blue means to subtract, on a scale of 0 to 1. By default, ImageNet's.
        std: The standard deviations to divide by, on the same scale. By default, ImageNet's.
        transform: A function from and to a uint8 `[T, 3, H, W]` tensor on `device`. It is applied to each view, after
            cropping and before normalisation, with torch's CPU generator seeded for the clip.
        backend: `"cpu"` decodes on threads, and `"dali"` with NVIDIA DALI. `"auto"` uses DALI if it works on the GPU.
        device: The device of the batches. By default, this rank's GPU if there is one, DALI is installed and `backend`
            is not `"cpu"`; otherwise the CPU.
        pin_memory: Whether batches on the CPU are in page-locked memory, for faster copies to a GPU.
        workers: The number of decoding threads. By default, this machine's cores divided by its ranks, up to 8.
        rank: This process's rank. By default, it is read at each use from `torch.distributed`, or else from torchrun's
            environment variables.
        world_size: The number of ranks, with the same default source as `rank`.

    Attributes:
        dataset: The opened `Dataset`.
        classes: The class names, indexed by label.
        split: The split's name. The names of several are joined, as in `"train+val"`.
        batch_size: The number of clips in a batch, on one rank.

    Raises:
        UsageError: An argument is invalid, a clip's weight or numeric field is invalid, or the split is empty or
            smaller than one global training batch.
        CorruptDataError: The dataset's index is damaged.
        NetworkError: A remote dataset cannot be reached.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | Dataset,
        split: str | Sequence[str],
        batch_size: int = 16,
        *,
        segments: int = 8,
        frames_per_segment: int = 1,
        frame_gap_seconds: float | None = None,
        size: int | tuple[int, int] = 224,
        seed: int = 0,
        protocol: str | None = None,
        train: bool | None = None,
        flip: bool | None = None,
        sampling: Literal["full", "tsm"] = "full",
        stride: int | None = None,
        crop: str | TrainingCrop | CropFunction | None = None,
        num_views: int = 1,
        views: str | Views = "centre",
        balanced: bool = False,
        sample_weight: str | None = None,
        fields: Fields = (),
        dtype: torch.dtype = torch.float32,
        layout: Literal["TCHW", "CTHW"] = "TCHW",
        channels_last: bool = False,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        transform: Transform | None = None,
        backend: Literal["auto", "cpu", "dali"] = "auto",
        device: str | torch.device | None = None,
        pin_memory: bool = False,
        workers: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._options = ClipOptions(
            segments=segments, frames_per_segment=frames_per_segment, frame_gap_seconds=frame_gap_seconds, size=size,
            seed=seed, protocol=protocol, train=train, flip=flip, sampling=sampling, stride=stride, crop=crop,
            num_views=num_views, views=views, dtype=dtype, layout=layout, channels_last=channels_last, mean=mean,
            std=std, transform=transform,
        )  # fmt: skip
        validate_integer("batch_size", batch_size, minimum=1)
        validate_integer("workers", workers or 0, minimum=0)
        validate_choice("backend", backend, ("auto", "cpu", "dali"))
        self.dataset = ensure_dataset(data)
        self.classes = self.dataset.classes
        self.batch_size = batch_size
        self._requested_backend = backend
        self._is_device_requested = device is not None
        self._device = choose_device(backend, device)
        self._planner = Planner(self.dataset, split, self._options, balanced, sample_weight)
        self.split = self._planner.split_name
        self._field_columns = FieldColumns(self.dataset, fields, self._planner.rows)
        self._pinned = pin_memory and torch.cuda.is_available()
        self._workers = workers
        self._requested_rank = rank
        self._requested_world_size = world_size
        if rank is None or world_size is None:  # The process group may not exist yet.
            self._validate_partition(BatchPartition(batch_size))
        else:
            self._validate_partition(BatchPartition(batch_size, *resolve_rank(rank, world_size)))
        # By process id and device. A forked child cannot use its parent's threads.
        self._backends: dict[tuple[int, torch.device], Backend] = {}
        # After a complete training epoch, the prefetcher that has started the next. Its key is what it is valid for.
        self._prefetchers: dict[tuple[Backend, BatchPartition, LoaderPosition], Prefetcher] = {}
        # Where the next iteration starts, and what the caller has consumed. They differ during an iteration.
        self._next_position = self._consumed_position = LoaderPosition()

    def __repr__(self) -> str:
        return (
            f"ClipLoader({str(self.dataset.path)!r}, {self.split!r}, batch_size={self.batch_size}, "
            f"backend={self.backend!r}, device={str(self._device)!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_backends": {}, "_prefetchers": {}}

    def __len__(self) -> int:
        """The number of batches that this rank gets in a complete epoch."""
        return self._planner.count_steps(self._get_partition())

    @property
    def device(self) -> torch.device:
        """The device of the batches. A CUDA device includes its index."""
        if self._device.type != "cuda":
            return self._device
        rank, _ = resolve_rank(self._requested_rank, self._requested_world_size)
        return resolve_device(self._device, rank)

    @property
    def backend(self) -> str:
        """The backend in use, `"cpu"` or `"dali"`.

        Raises:
            ResourceError: `backend="dali"` was requested, but DALI cannot start on the GPU.
        """
        return self._choose_backend().name

    @property
    def backend_reason(self) -> str:
        """Why the loader uses that backend, as a clause that can follow "because"."""
        return self._choose_backend().reason

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next iteration. Without this call, epochs count up from 0.

        Args:
            epoch: The epoch, from 0. If a loaded state is in this epoch, its position is kept.

        Raises:
            UsageError: `epoch` is not a non-negative integer.
        """
        validate_integer("epoch", epoch, minimum=0)
        if epoch != self._next_position.epoch:
            self._next_position = LoaderPosition(int(epoch))
        self._consumed_position = self._next_position

    def state_dict(self) -> dict[str, Any]:
        """Get the position after the last batch that was returned. Prefetched batches do not count.

        Returns:
            A small JSON-serialisable dict for `load_state_dict`. It is the same on every rank.
        """
        return serialize_state(self._compute_plan_settings(), self._consumed_position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration resume from a saved position. The numbers of ranks and workers can differ.

        Args:
            state: A result of `state_dict`.

        Raises:
            UsageError: `state` is malformed, is from a newer vidprep, or is from a loader with other clips or with
                another value of an option that the state records. The message names that option.
        """
        self._next_position = self._consumed_position = parse_state(state, self._compute_plan_settings())

    def __iter__(self) -> BatchIterator:
        """Iterate over the next epoch, or over the remainder of a loaded state's epoch.

        Returns:
            An iterator of `Batch`. Its `close` method stops its threads before the end of the epoch.
        """
        if torch.utils.data.get_worker_info():
            raise UsageError(
                "A ClipLoader cannot run in a DataLoader's worker: every worker would give the same batches, in every "
                "epoch. Iterate over the ClipLoader itself, or give the DataLoader a ClipDataset."
            )
        return BatchIterator(self._generate_steps())

    def _generate_steps(self) -> Generator[Callable[[], Batch]]:
        partition = self._get_partition()
        start = self._next_position
        next_epoch_start = LoaderPosition(start.epoch + 1)
        self._next_position = next_epoch_start
        self._consumed_position = start
        backend = self._get_backend()
        prefetcher = self._prefetchers.pop((backend, partition, start), None)
        self._prefetchers.clear()
        if prefetcher is None:
            batch_bytes = self.batch_size * count_clip_bytes(get_backend_options(self._options))
            prefetcher = Prefetcher(
                self.dataset, self._planner, partition, backend, batch_bytes, start.epoch, start.position
            )
        # Training drops an incomplete last batch.
        min_step_clips = partition.global_batch_size if self._planner.train else 1
        is_prefetcher_kept = False
        try:
            for step in self._planner.generate_steps(partition, start.position):
                pending = prefetcher.take_batch(start.epoch)
                is_last_step = step.end_position + min_step_clips > len(self._planner.rows)
                if is_last_step and self._planner.train:
                    self._prefetchers = {(backend, partition, next_epoch_start): prefetcher}
                    is_prefetcher_kept = True
                end = next_epoch_start if is_last_step else LoaderPosition(start.epoch, step.end_position)
                yield partial(self._finish_batch, pending, end)
            self._consumed_position = next_epoch_start
        finally:
            if not is_prefetcher_kept:
                prefetcher.close()

    def _get_partition(self) -> BatchPartition:
        """Resolved at each use, because frameworks initialise the process group after they create their loaders."""
        partition = BatchPartition(self.batch_size, *resolve_rank(self._requested_rank, self._requested_world_size))
        self._validate_partition(partition)
        return partition

    def _validate_partition(self, partition: BatchPartition) -> None:
        clip_count = len(self._planner.rows)
        if self._planner.train and clip_count < partition.global_batch_size:
            ranks_clause = f" on each of {partition.world_size} ranks" if partition.world_size > 1 else ""
            raise UsageError(
                f"The {self.split} split has {clip_count} clips, and training uses complete batches of "
                f"{partition.batch_size}{ranks_clause}. Set batch_size to {clip_count // partition.world_size} or less."
            )

    def _choose_backend(self) -> BackendChoice:
        return choose_backend(self._requested_backend, self.device, self._is_device_requested)

    def _get_backend(self) -> Backend:
        device = self.device
        key = os.getpid(), device
        if key not in self._backends:
            workers = _get_default_worker_count() if self._workers is None else max(1, self._workers)
            arguments = get_backend_options(self._options), self.batch_size, device, workers
            if self.backend == "dali":
                is_jpeg = self.dataset.codec.stores_jpegs
                can_antialias = self._planner.can_need_antialiasing()
                self._backends[key] = DaliBackend(*arguments, is_jpeg=is_jpeg, can_antialias=can_antialias)
            else:
                self._backends[key] = CpuBackend(*arguments, pinned=self._pinned)
            logging.getLogger("vidprep").info("Loading with %r because %s", self, self.backend_reason)
        return self._backends[key]

    def _finish_batch(self, pending: PendingBatch, end: LoaderPosition) -> Batch:
        with name_failed_clips(self.dataset):
            for job in pending.jobs:
                job.result()
        video = postprocess_batch(pending.get_video(), pending.clips, self._options)
        if self._pinned and video.is_cpu:
            video = video.pin_memory()
        rows = [clip.row for clip in pending.clips]
        labels = torch.tensor([clip.label for clip in pending.clips], dtype=torch.int64, device="cpu")
        batch: dict[str, Any] = {
            "video": video,
            "label": self._copy_to_device(labels, video.device),
            "id": [self.dataset.index.get_id(row) for row in rows],
        }
        for name, values in self._field_columns.get_batch_fields(rows).items():
            batch[name] = self._copy_to_device(values, video.device) if isinstance(values, torch.Tensor) else values
        self._consumed_position = end
        return cast(Batch, batch)

    def _copy_to_device(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        if self._pinned or device.type == "cuda":  # A copy from pageable memory may wait for the GPU.
            values = values.pin_memory()
        return values.to(device, non_blocking=True)

    def _compute_plan_settings(self) -> dict[str, Any]:
        return compute_plan_settings(self.dataset, self._planner, self._options)


def _get_default_worker_count() -> int:
    """The CPU cores are divided among the ranks on this machine."""
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(cpu_count() // local_world_size, _MAX_DEFAULT_WORKERS))
