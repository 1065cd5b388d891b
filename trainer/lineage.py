"""Detect overlap between the clips that a checkpoint has trained on and those that it is to be scored on."""

from collections.abc import Iterable, Sequence

from vidprep.dataset import Clip, Dataset
from vidprep.errors import UsageError
from vidprep.manifests import RECIPES

# [dataset name, clip id, content hash], as checkpoints store it. A merge does not change it.
ClipRecord = list[str]


def list_training_records(dataset: Dataset, protocol: str) -> list[ClipRecord]:
    return list_split_records(dataset, "train", protocol)


def list_split_records(dataset: Dataset, split: str, protocol: str) -> list[ClipRecord]:
    if split not in dataset.description["protocols"][protocol]["counts"]:
        return []
    return [[*dataset.get_clip_origin(clip.id), clip.content] for clip in dataset.clips(split, protocol=protocol)]


def merge_records(*record_lists: Iterable[ClipRecord]) -> list[ClipRecord]:
    """The sorted union."""
    unique_records = {tuple(record) for records in record_lists for record in records}
    return [list(record) for record in sorted(unique_records)]


def _get_published_source(dataset_name: str, clip_id: str) -> tuple[str, str] | None:
    """The published dataset and clip id that a clip is, or is cut from.

    It is None for a user's own clips, whose ids are arbitrary file names.
    """
    if dataset_name in RECIPES and RECIPES[dataset_name].is_pooled:
        # A pooled dataset's ids have the form DATASET/ID@CUT.
        dataset_name, _, clip_id = clip_id.rpartition("@")[0].partition("/")
    return None if dataset_name == "folder" else (dataset_name, clip_id)


class _TrainedClipSet:
    """Published clips are identified by dataset and id, and a user's own clips by their content hash."""

    def __init__(self, records: Iterable[ClipRecord]) -> None:
        self._published_sources: set[tuple[str, str]] = set()
        self._unpublished_hashes: set[str] = set()
        self._all_hashes: set[str] = set()
        for dataset_name, clip_id, content_hash in records:
            self._all_hashes.add(content_hash)
            if source := _get_published_source(dataset_name, clip_id):
                self._published_sources.add(source)
            else:
                self._unpublished_hashes.add(content_hash)

    def contains_source(self, dataset: Dataset, clip: Clip) -> bool:
        if source := _get_published_source(*dataset.get_clip_origin(clip.id)):
            return source in self._published_sources or clip.content in self._unpublished_hashes
        return clip.content in self._all_hashes

    def contains_footage(self, dataset: Dataset, clip: Clip) -> bool:
        """Also true for a published clip that is an exact duplicate of a trained one."""
        return clip.content in self._all_hashes or self.contains_source(dataset, clip)


def validate_held_out(trained_on: Sequence[ClipRecord], dataset: Dataset, split: str, protocol: str) -> None:
    """Raise an error if `trained_on` includes clips of `split`."""
    clips = dataset.clips(split, protocol=protocol)
    # The protocol's own training clips are exempt: a leak in a published protocol is not the user's error.
    exempt_records = {tuple(record) for record in list_training_records(dataset, protocol)}
    trained_clips = _TrainedClipSet(record for record in trained_on if tuple(record) not in exempt_records)
    if trained_ids := [clip.id for clip in clips if trained_clips.contains_source(dataset, clip)]:
        raise UsageError(
            f"This model, or one that it was initialised from, has trained on {len(trained_ids):,} of the "
            f"{len(clips):,} {split} clips of the protocol {protocol}, such as {trained_ids[0]}. A score on them "
            "would not be a held-out score. Use the protocol that it was trained with, or other weights."
        )


def find_leaked_ids(trained_on: Sequence[ClipRecord], dataset: Dataset, split: str, protocol: str) -> set[str]:
    """The ids of the clips of `split` that share footage with a clip in `trained_on`."""
    trained_clips = _TrainedClipSet(trained_on)
    trained_groups = {clip.group for clip in dataset.clips() if trained_clips.contains_footage(dataset, clip)}
    return {clip.id for clip in dataset.clips(split, protocol=protocol) if clip.group in trained_groups}
