"""The third step of a build: copy the encoded clips into shards, in an order that depends on their ids alone."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vidprep.builder.changes import ClipChanges
from vidprep.builder.clips import EncodedClips, Sample
from vidprep.builder.existing import PreviousDataset
from vidprep.builder.protocols import SplitAssignment
from vidprep.builder.request import BuildRequest
from vidprep.builder.workspace import Workspace
from vidprep.dataset import ClipExtent, FileRecord, Index, IndexRow, ShardWriter, get_sample_key
from vidprep.errors import CorruptDataError
from vidprep.progress import track_progress

_MIN_SHARD_BYTES, _MAX_SHARD_BYTES = 8 * 2**20, 2**30
# Enough for webdataset to divide the shards among its workers, and for staged files to be deleted in small steps.
_TARGET_SHARD_COUNT = 32
_MAX_THREAD_COUNT = 4
# The start of the name of a shard whose clips are in no split of the default protocol.
_NO_SPLIT = "other"


@dataclass(frozen=True)
class PackedShards:
    """The new shards are still in the workspace."""

    files: Sequence[FileRecord]
    # It has no protocols yet.
    index: Index


class ShardPlan(NamedTuple):
    split: str
    number: int
    samples: list[Sample]

    @property
    def stem(self) -> str:
        """The start of the file's name, as in `train-00003`."""
        return f"{self.split}-{self.number:05}"


class _Shard(NamedTuple):
    file: FileRecord
    extent_by_id: dict[str, ClipExtent]


def pack_clips(
    request: BuildRequest,
    clips: EncodedClips,
    splits: SplitAssignment,
    previous: PreviousDataset | None,
    changes: ClipChanges,
    workspace: Workspace,
) -> PackedShards:
    """A shard file never changes. New clips get new shards, and an edited or corrupt shard is replaced as a whole."""
    old_plans = _assign_to_stored_shards(previous, clips.samples, changes, splits.default_splits) if previous else {}
    shards = _list_unchanged_shards(previous, old_plans) if previous else {}
    plans = {index: plan for index, plan in old_plans.items() if index not in shards}

    assigned_ids = {sample.id for plan in old_plans.values() for sample in plan.samples}
    new_samples = [sample for sample in clips.samples.values() if sample.id not in assigned_ids]
    first_number = max([len(old_plans), *(plan.number + 1 for plan in old_plans.values())])
    new_plans = _plan_shards(new_samples, splits.default_splits, first_number)
    plans |= dict(enumerate(new_plans, max(old_plans, default=-1) + 1))

    shards |= dict(zip(plans, write_shards(list(plans.values()), request, workspace), strict=True))
    ordered_shards = [shards[index] for index in sorted(shards)]
    index = _create_index(clips.samples, splits.inputs.groups, ordered_shards)
    return PackedShards([shard.file for shard in ordered_shards], index)


def write_shards(plans: Sequence[ShardPlan], request: BuildRequest, workspace: Workspace) -> list[_Shard]:
    """Write shards into the workspace. A staged file is deleted as soon as all its samples are in finished shards."""
    remaining_uses = Counter(sample.encoded.path for plan in plans for sample in plan.samples)
    lock, is_cancelled = threading.Lock(), threading.Event()

    def write_shard(plan: ShardPlan) -> _Shard:
        temporary_path = workspace.spool_directory / plan.stem
        extent_by_id = {}
        with temporary_path.open("wb", buffering=2**20) as file:
            writer = ShardWriter(file, request.settings.codec.file_extension)
            for sample in plan.samples:
                if is_cancelled.is_set():
                    raise InterruptedError
                extent_by_id[sample.id] = _copy_sample(sample, writer, workspace)
            writer.finish()
        sha256 = writer.sha256.hexdigest()
        name = f"{plan.stem}-{sha256[:12]}.tar"
        temporary_path.replace(workspace.shard_directory / name)
        for sample in plan.samples:
            release_staged_file(sample.encoded.path)
        return _Shard(FileRecord(path=f"shards/{name}", size=writer.size, sha256=sha256), extent_by_id)

    def release_staged_file(path: Path) -> None:
        with lock:
            remaining_uses[path] -= 1
            is_unused = remaining_uses[path] == 0
        if is_unused and path.parent == workspace.staging_directory:
            path.unlink()

    executor = ThreadPoolExecutor(min(request.worker_count, _MAX_THREAD_COUNT))
    try:
        shards = executor.map(write_shard, plans)
        return list(track_progress(shards, "Packing", unit="shard", total=len(plans), enabled=request.progress))
    finally:
        is_cancelled.set()
        executor.shutdown(cancel_futures=True)


def _copy_sample(sample: Sample, writer: ShardWriter, workspace: Workspace) -> ClipExtent:
    source = sample.encoded.open()
    try:
        metadata = source.read_metadata() | {"id": sample.id, "name": sample.source_name}
        return writer.add_sample(sample.label, metadata, source)
    except (CorruptDataError, FileNotFoundError) as error:
        if sample.encoded.path.is_relative_to(workspace.root):
            sample.encoded.path.unlink(missing_ok=True)
        elif sample.encoded.path.exists():
            sample.encoded.path.touch()  # The next build checks every shard that is newer than dataset.json.
        raise CorruptDataError(
            f"The encoded copy of {sample.id} was damaged ({error}). Run the command again."
        ) from error


def _plan_shards(samples: Sequence[Sample], splits: Mapping[str, str], first_number: int) -> list[ShardPlan]:
    """Each split gets its own shards, of about equal size."""
    total_size = sum(sample.encoded.extent.size for sample in samples)
    size_limit = min(max(total_size // _TARGET_SHARD_COUNT, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
    samples_by_split = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: get_sample_key(sample.id)):
        samples_by_split[splits.get(sample.id, _NO_SPLIT)].append(sample)
    plans = []
    for split, split_samples in sorted(samples_by_split.items()):
        split_size = sum(sample.encoded.extent.size for sample in split_samples)
        shard_count = math.ceil(split_size / size_limit)
        samples_by_shard = defaultdict(list)
        offset = 0
        for sample in split_samples:
            samples_by_shard[offset * shard_count // split_size].append(sample)
            offset += sample.encoded.extent.size
        for number, shard_samples in enumerate(samples_by_shard.values(), first_number):
            plans.append(ShardPlan(split, number, shard_samples))
    return plans


def _assign_to_stored_shards(
    previous: PreviousDataset, samples: Mapping[str, Sample], changes: ClipChanges, splits: Mapping[str, str]
) -> dict[int, ShardPlan]:
    """What each stored shard holds after this build, by its index. A clip leaves it if its split is now another."""
    plans = []
    for shard in previous.data.description["shards"]:
        split, number, _ = Path(shard["path"]).name.split("-")
        plans.append(ShardPlan(split, int(number), []))
    for clip_id in sorted(changes.stored_ids, key=get_sample_key):
        plan = plans[previous.shard_index_by_id[changes.stored_ids[clip_id]]]
        if plan.split == splits.get(clip_id, _NO_SPLIT):
            plan.samples.append(samples[clip_id])
    return {index: plan for index, plan in enumerate(plans) if plan.samples}


def _list_unchanged_shards(previous: PreviousDataset, plans: Mapping[int, ShardPlan]) -> dict[int, _Shard]:
    stored_labels = previous.data.get_split_inputs().labels
    stored_counts = Counter(previous.shard_index_by_id.values())
    shards = {}
    for index, plan in plans.items():
        extent_by_id = {
            sample.id: clip.encoded.extent
            for sample in plan.samples
            if (clip := previous.intact_clips.get(sample.id))
            and previous.shard_index_by_id[sample.id] == index
            and (clip.digest, clip.source_name) == (sample.digest, sample.source_name)
            and stored_labels[sample.id] == sample.label
        }
        if len(extent_by_id) == len(plan.samples) == stored_counts[index]:
            shards[index] = _Shard(previous.data.description["shards"][index], extent_by_id)
    return shards


def _create_index(samples: Mapping[str, Sample], groups: Mapping[str, str], shards: Sequence[_Shard]) -> Index:
    row_by_id = {clip_id: row for row, clip_id in enumerate(sorted(samples))}
    index_rows = {}
    for shard_index, shard in enumerate(shards):
        for clip_id, extent in shard.extent_by_id.items():
            sample = samples[clip_id]
            index_rows[clip_id] = IndexRow(
                label=sample.label,
                group=row_by_id[groups[clip_id]],
                num_frames=sample.encoded.num_frames,
                width=sample.encoded.width,
                height=sample.encoded.height,
                fps=sample.encoded.fps or 0,
                shard=shard_index,
                offset=extent.offset,
                size=extent.size,
                meta_offset=extent.metadata_range.offset,
                meta_size=extent.metadata_range.size,
                meta_crc32=extent.metadata_range.crc32,
                content=int(sample.content, 16),
            )
    return Index.from_rows(list(row_by_id), [index_rows[clip_id] for clip_id in row_by_id])
