"""Compare two assignments of clips to splits."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vidprep.builder.given_manifest import GivenManifest
from vidprep.dataset import Dataset, ensure_dataset
from vidprep.errors import translate_os_errors
from vidprep.manifests import ManifestRow, compute_fingerprint, find_content_mismatches
from vidprep.storage import PathOrUrl


@dataclass(frozen=True)
class ComparedProtocol:
    """One side of a `SplitComparison`.

    Attributes:
        name: The protocol's name, or the manifest's path.
        splits: The split of each clip, by id.
        fingerprint: A hash of its ids, classes and splits.
        unknown_clip_count: How many of its ids are not in the dataset.
        contents: The `Clip.content` of each clip, by id. A manifest without the column `content` has none.
    """

    name: str
    splits: Mapping[str, str]
    fingerprint: str
    unknown_clip_count: int
    contents: Mapping[str, str]


@dataclass(frozen=True)
class SplitComparison:
    """The result of `compare_splits`.

    Attributes:
        first: The first protocol or manifest.
        second: The second one.
        differing_ids: The clips whose split differs, in id order. It is empty if their splits are the same.
        clip_counts: How many clips have each pair of splits (first, second). None stands for no split.
        changed_ids: The ids that both have, but for different source files. Fingerprints do not show this.
    """

    first: ComparedProtocol
    second: ComparedProtocol
    differing_ids: Sequence[str]
    clip_counts: Counter[tuple[str | None, str | None]]
    changed_ids: Sequence[str]


@translate_os_errors()
def compare_splits(
    data: PathOrUrl | Dataset, first: str | os.PathLike[str], second: str | os.PathLike[str]
) -> SplitComparison:
    """Compare two protocols or manifests of a dataset, as `vidprep split --compare` does.

    Args:
        data: The dataset, or its path or URL.
        first: A protocol's name, or a manifest's path.
        second: The same.
    """
    dataset = ensure_dataset(data)
    first_protocol, second_protocol = _read_protocol(dataset, first), _read_protocol(dataset, second)
    split_pairs = {
        clip_id: (first_protocol.splits.get(clip_id), second_protocol.splits.get(clip_id))
        for clip_id in sorted(first_protocol.splits.keys() | second_protocol.splits.keys())
    }
    differing_ids = [
        clip_id for clip_id, (first_split, second_split) in split_pairs.items() if first_split != second_split
    ]
    second_rows = [
        ManifestRow(0, clip_id, None, "", "", content) for clip_id, content in second_protocol.contents.items()
    ]
    changed_ids = find_content_mismatches(second_rows, first_protocol.contents)
    return SplitComparison(first_protocol, second_protocol, differing_ids, Counter(split_pairs.values()), changed_ids)


def _read_protocol(dataset: Dataset, name_or_path: str | os.PathLike[str]) -> ComparedProtocol:
    name, clips = os.fspath(name_or_path), dataset.get_split_inputs()
    unknown_rows: list[ManifestRow] = []
    if name in dataset.protocols or not Path(name).is_file():
        splits = dataset.splits(name)
        contents = {clip_id: content for clip_id, content in dataset.index.get_contents().items() if clip_id in splits}
    else:
        manifest = GivenManifest.read(Path(name))
        splits, unknown_rows = manifest.match_clips(clips.classes, clips.labels)
        contents = {row.id: row.content for row in manifest.rows if row.split and row.content}
    rows = [(clip_id, clips.get_class_name(clip_id), split) for clip_id, split in splits.items()]
    rows += [(row.id, row.class_name, row.split) for row in unknown_rows if row.split]
    all_splits = {clip_id: split for clip_id, _, split in rows}
    return ComparedProtocol(name, all_splits, compute_fingerprint(rows), len(all_splits) - len(splits), contents)
