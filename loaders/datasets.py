"""Sources of single clips, for use with a torch DataLoader or a webdataset pipeline."""

import dataclasses
import json
import os
import random
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypedDict, cast

import torch

from vidprep.dataset import Dataset, Packets, StoredClip, ensure_dataset
from vidprep.errors import CorruptDataError, UsageError
from vidprep.extras import import_optional
from vidprep.loaders.backend import name_failed_clips
from vidprep.loaders.columns import FieldColumns, Fields
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.plan import Planner
from vidprep.loaders.render import SingleClipRenderer
from vidprep.preprocessing import ClipPlan
from vidprep.preprocessing.validation import validate_integer
from vidprep.storage import MemoryReader

_SAMPLE_SHUFFLE_BUFFER_SIZE = 200
_UNSET_EPOCH = -1


class Sample(TypedDict):
    """One clip, as a dict. It also has a key for each of `fields`.

    Attributes:
        video: `[T, 3, H, W]` in RGB order, on the CPU. With several views, it is `[V, T, 3, H, W]`.
        label: An index in `classes`, or -1 for an unlabelled clip.
        id: The clip's id.
    """

    video: torch.Tensor
    label: int
    id: str


class ClipDataset(torch.utils.data.Dataset[Sample]):
    """A map-style torch dataset of clips, in id order, for use with your own DataLoader and sampler.

    It decodes on the CPU. Unlike with `ClipLoader`, shuffling, the division among ranks and resuming are the sampler's
    responsibility. Augmentation is seeded from torch's generator, which a DataLoader seeds for each worker and epoch,
    unless `set_epoch` is called.

    Args:
        data: A built dataset, as a path, a URL or a `Dataset`.
        split: A split's name, a list of names, or `"all"`, as for `ClipLoader`.
        fields: Metadata columns to add to each sample, as for `ClipLoader`. Each value is a `str`, `int` or `float`.
        **options: `segments`, `frames_per_segment`, `frame_gap_seconds`, `size`, `seed`, `protocol`, `train`, `flip`,
            `sampling`, `stride`, `crop`, `num_views`, `views`, `dtype`, `layout`, `channels_last`, `mean`, `std` and
            `transform`, as for `ClipLoader`.

    Attributes:
        dataset: The opened `Dataset`.
        classes: The class names, indexed by label.

    Raises:
        UsageError: An argument is invalid, or the split is empty.
    """

    def __init__(
        self, data: str | os.PathLike[str] | Dataset, split: str | Sequence[str], *, fields: Fields = (), **options: Any
    ) -> None:
        self.dataset = ensure_dataset(data)
        self.classes = self.dataset.classes
        _validate_option_names(options)
        self._options = ClipOptions(**options)
        self._planner = Planner(self.dataset, split, self._options)
        self._field_columns = FieldColumns(self.dataset, fields, self._planner.rows)
        self._render_clip = SingleClipRenderer(self._options)
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.tensor(_UNSET_EPOCH, device="cpu").share_memory_()

    def __len__(self) -> int:
        """The number of clips in the split."""
        return len(self._planner.rows)

    def __getitem__(self, index: int) -> Sample:
        """Load one clip.

        Args:
            index: The clip's index in the split.

        Returns:
            A dict with `video` (`[T, 3, H, W]`, or `[V, T, 3, H, W]` with several views), `label` and `id`.

        Raises:
            CorruptDataError: The stored clip is damaged.
            NetworkError: A request to a remote dataset failed.
        """
        clip = self._plan_clip(int(self._planner.rows[index]))
        return self._create_sample(clip, self.dataset.read_packets(clip.row, clip.frames))

    def set_epoch(self, epoch: int) -> None:
        """Make augmentation depend only on `seed`, `epoch` and the clip. Call it before each epoch.

        Args:
            epoch: The epoch, from 0.

        Raises:
            UsageError: `epoch` is not a non-negative integer.
        """
        validate_integer("epoch", epoch, minimum=0)
        self._epoch.fill_(epoch)

    def _plan_clip(self, row: int) -> ClipPlan:
        epoch = int(self._epoch)
        if epoch == _UNSET_EPOCH:
            epoch = int(torch.randint(2**62, (), device="cpu")) if self._planner.train else 0
        return self._planner.plan_clip(row, epoch, position=row)

    def _create_sample(self, clip: ClipPlan, packets: Packets) -> Sample:
        with name_failed_clips(self.dataset):
            video = self._render_clip(packets, clip)
        sample = Sample(video=video, label=clip.label, id=self.dataset.index.get_id(clip.row))
        return cast(Sample, {**sample, **self._field_columns.get_sample_fields(clip.row)})


class _WebDatasetStages(ClipDataset):
    """The stages that vidprep adds to a webdataset pipeline."""

    _pass_count = 0

    def load_samples(self, sources: Iterable[dict[str, str]]) -> Iterator[Sample]:
        """One pass over this worker's shards. Its order and its augmentation depend on `seed` and the pass's number."""
        # Unless a DataLoader's workers are persistent, each starts again at pass 0, but gets a new seed from torch.
        worker = torch.utils.data.get_worker_info()
        generator = random.Random(f"{self._options.seed} {self._pass_count} {worker.seed if worker else ''}")
        self._pass_count += 1
        shards, epoch = list(sources), 0
        if self._planner.train:
            generator.shuffle(shards)
            epoch = generator.getrandbits(62)
        samples = self._read_samples(shards)
        if self._planner.train:
            samples = import_optional("webdataset").shuffle(_SAMPLE_SHUFFLE_BUFFER_SIZE, rng=generator)(samples)
        for row, sample in samples:
            yield self._decode_sample(self._planner.plan_clip(row, epoch, position=row), sample)

    def group_rows_by_shard(self) -> dict[str, list[int]]:
        """The split's rows by shard path, both in storage order."""
        rows = self._planner.rows
        shard_indices = self.dataset.index.rows["shard"][rows].tolist()
        offsets = self.dataset.index.rows["offset"][rows].tolist()
        shards = self.dataset.description["shards"]
        rows_by_shard: dict[str, list[int]] = {}
        for shard_index, _, row in sorted(zip(shard_indices, offsets, rows.tolist(), strict=True)):
            rows_by_shard.setdefault(shards[shard_index]["path"], []).append(row)
        return rows_by_shard

    def _read_samples(self, sources: Iterable[dict[str, str]]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Read each shard with webdataset, and yield (row, sample) for the split's clips. None may be missing."""
        tar_iterators = import_optional("webdataset").tariterators
        rows_by_shard = self.group_rows_by_shard()
        shard_records = {shard["path"]: shard for shard in self.dataset.description["shards"]}
        for source in sources:
            shard_path = source["url"]
            unread_rows = {self.dataset.index.get_id(row): row for row in rows_by_shard[shard_path]}
            with self.dataset.open_file(shard_records[shard_path]) as stream, suppress(tarfile.TarError):
                members = tar_iterators.tar_file_expander([{**source, "stream": stream}])
                for sample in tar_iterators.group_by_keys(members):
                    row = unread_rows.pop(_parse_clip_id(sample), None)
                    if row is not None:
                        yield row, sample
            if unread_rows:
                raise CorruptDataError(f"{shard_path} lacks the clip {min(unread_rows)!r}. Run `vidprep verify` on it.")

    def _decode_sample(self, clip: ClipPlan, sample: dict[str, Any]) -> Sample:
        codec = self.dataset.codec
        # The bytes come from webdataset, and are checked against the index like those that vidprep reads itself.
        with self.dataset.open_clip(clip.row) as stored:
            extent = stored.extent
            metadata = StoredClip(MemoryReader(sample["json"], extent.metadata_range.offset), extent).read_metadata()
            frames = StoredClip(MemoryReader(sample.get(codec.file_extension, b""), extent.offset), extent)
            return self._create_sample(clip, frames.read_packets(codec, metadata, clip.frames))


def _validate_option_names(names: Iterable[str]) -> None:
    valid_names = ["fields", *(field.name for field in dataclasses.fields(ClipOptions))]
    for name in names:
        if name in ("balanced", "sample_weight"):
            raise UsageError(f"{name} sets the order of clips, so only ClipLoader takes it. Use that, or a sampler.")
        if name not in valid_names:
            raise UsageError(
                f"{name} is not an option of ClipDataset or as_webdataset. They take: {', '.join(sorted(valid_names))}."
            )


def _parse_clip_id(sample: dict[str, Any]) -> str:
    try:
        return str(json.loads(sample["json"])["id"])
    except (KeyError, ValueError):
        return ""


def as_webdataset(data: str | os.PathLike[str] | Dataset, split: str | Sequence[str], **options: Any) -> Any:
    """Create a standard webdataset pipeline of a split's clips. It needs the `webdataset` extra.

    The pipeline reads complete shards sequentially, divides them among ranks and DataLoader workers, and decodes on the
    CPU. For training, it shuffles the shards and then the samples. Unlike with `ClipLoader`, ranks can get different
    numbers of clips, and an epoch cannot be resumed.

    Args:
        data: A built dataset, as a path, a URL or a `Dataset`.
        split: A split's name, a list of names, or `"all"`, as for `ClipLoader`.
        **options: The same options as for `ClipDataset`.

    Returns:
        An iterable `webdataset.FluidWrapper` of dicts with `video`, `label` and `id`, like those of `ClipDataset`.

    Raises:
        UsageError: An argument is invalid, the split is empty, or webdataset is not installed.
        CorruptDataError: During iteration, if a shard is damaged.
    """
    webdataset = import_optional("webdataset")
    stages = _WebDatasetStages(data, split, **options)
    shard_list = webdataset.SimpleShardList(list(stages.group_rows_by_shard()))
    shards = webdataset.FluidWrapper(shard_list).compose(webdataset.split_by_node, webdataset.split_by_worker)
    return shards.compose(stages.load_samples)
