"""What checkpoints and results record about the dataset of a run."""

import statistics
from collections.abc import Iterable
from typing import Any, NotRequired, TypedDict

from vidprep.dataset import Clip, Dataset
from vidprep.manifests import UNLABELLED_NAME
from vidprep.scores import hash_clips, hash_protocol_content


class DataSummary(TypedDict):
    """The content of a run's data.json.

    Attributes:
        dataset: The name of the recipe that built the dataset.
        protocol: The protocol that the run uses.
        fingerprint: A hash of the protocol's splits.
        content: A hash of every clip's id, label and source file.
        settings: The build settings.
        clip_seconds: The median duration of the training clips, or None if no clip has a frame rate.
        longest_seconds: The duration of the longest clip, or None likewise.
        protocol_content: Like `content`, for the clips of the protocol only. Files of 0.2.0 lack it.
        allows_flip: Whether the dataset allows mirroring. Files of 0.2.0 lack it.
        has_flip_pairs: Whether mirroring swaps some of its classes. Files of 0.2.0 lack it.
    """

    dataset: str
    protocol: str
    fingerprint: str
    content: str
    settings: dict[str, Any]
    clip_seconds: float | None
    longest_seconds: float | None
    protocol_content: NotRequired[str]
    allows_flip: NotRequired[bool]
    has_flip_pairs: NotRequired[bool]


def summarize_data(dataset: Dataset, protocol: str) -> DataSummary:
    training_durations = _list_durations(dataset.clips("train", protocol=protocol))
    all_clips = dataset.clips()
    return {
        "dataset": dataset.description["dataset"],
        "protocol": protocol,
        "fingerprint": dataset.description["protocols"][protocol]["fingerprint"],
        "content": hash_clips(all_clips),
        "protocol_content": hash_protocol_content(dataset, protocol),
        "allows_flip": dataset.description["flip"],
        "has_flip_pairs": bool(dataset.description["flip_pairs"]),
        "settings": dataset.description["settings"],
        "clip_seconds": statistics.median_low(training_durations) if training_durations else None,
        "longest_seconds": max(_list_durations(all_clips), default=None),
    }


def list_held_out_splits(dataset: Dataset, protocol: str) -> list[str]:
    """Those of `val` and `test` that have labelled clips, in that order."""
    counts_by_split = dataset.description["protocols"][protocol]["counts"]

    def has_labelled_clips(split: str) -> bool:
        class_counts = counts_by_split.get(split, {})
        return any(count for class_name, count in class_counts.items() if class_name != UNLABELLED_NAME)

    return [split for split in ("val", "test") if has_labelled_clips(split)]


def _list_durations(clips: Iterable[Clip]) -> list[float]:
    return [clip.num_frames / clip.fps for clip in clips if clip.fps]
