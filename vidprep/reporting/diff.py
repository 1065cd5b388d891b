"""Compare two built datasets. A clip is identified by its content, so a renamed clip is still the same clip."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vidprep.dataset import SPLIT_CODES, Dataset, ensure_dataset
from vidprep.errors import translate_os_errors
from vidprep.manifests import RECIPES, UNLABELLED, UNLABELLED_NAME, get_cut_suffix
from vidprep.storage import PathOrUrl

_SPLIT_BY_CODE = {code: split for split, code in SPLIT_CODES.items()}


@dataclass(frozen=True, slots=True)
class ClipChange:
    """One difference in a clip that both datasets have.

    Attributes:
        id: The clip's id in the second dataset.
        old: The id, class name or split in the first dataset. None stands for no class or no split.
        new: The same in the second dataset.
        protocol: The protocol, if the difference is in the split.
    """

    id: str
    old: str | None
    new: str | None
    protocol: str | None = None


@dataclass(frozen=True)
class DatasetDiff:
    """The result of `diff_datasets`: what changes from the first dataset to the second. Clips are in id order.

    Attributes:
        added: The ids of the clips that only the second dataset has.
        removed: The ids of the clips that only the first has.
        renamed: The clips that have the same content under another id.
        relabelled: The clips that have another class.
        moved: The clips that have another split, once for each protocol that both datasets have.
        changed: The ids that both datasets have, with different content.
        other_differences: Differences in the protocols that they have, and in the numbering of their classes.
        notes: Differences in settings and metadata.
    """

    added: Sequence[str]
    removed: Sequence[str]
    renamed: Sequence[ClipChange]
    relabelled: Sequence[ClipChange]
    moved: Sequence[ClipChange]
    changed: Sequence[str]
    other_differences: Sequence[str]
    notes: Sequence[str]

    @property
    def is_equal(self) -> bool:
        """Whether the clips, their content, their labels and their splits are equal. Ids and `notes` do not count."""
        return not any((self.added, self.removed, self.relabelled, self.moved, self.changed, self.other_differences))


class _ComparedClip(NamedTuple):
    id: str
    # The hash of the source, and the range if the clip is a cut.
    content: tuple[str, str]
    class_name: str | None
    # The code of its split in each protocol that both datasets have.
    split_codes: bytes
    # Its cells that are not empty.
    metadata: Mapping[str, str]


# What must be equal for two clips to be paired. They are tried in order.
_MATCH_KEYS: tuple[Callable[[_ComparedClip], Hashable], ...] = (
    lambda clip: (clip.id, clip.content),
    # Of several identical files, each is paired with the one that has its class and its splits.
    lambda clip: (clip.content, clip.class_name, clip.split_codes),
    lambda clip: clip.content,
    lambda clip: clip.id,
)


@translate_os_errors()
def diff_datasets(first: PathOrUrl | Dataset, second: PathOrUrl | Dataset) -> DatasetDiff:
    """List the clips that differ between two built datasets, as `vidprep diff` does. No frame is read.

    A clip's content is its source file's hash and, for a cut, its time range. It does not depend on storage settings.

    Args:
        first: The old dataset, or its path or URL.
        second: The new one.

    Returns:
        The differences.

    Raises:
        UsageError: A path has no dataset, or a dataset's manifest was edited.
        CorruptDataError: A dataset's description, index or manifest is damaged.
    """
    old_data, new_data = ensure_dataset(first), ensure_dataset(second)
    new_protocols = new_data.list_base_protocols()
    protocols = [protocol for protocol in old_data.list_base_protocols() if protocol in new_protocols]
    reads_digests = not (_has_ranges_in_ids(old_data) and _has_ranges_in_ids(new_data))
    old_clips, new_clips = (_read_clips(data, protocols, reads_digests) for data in (old_data, new_data))
    pairs, removed_clips, added_clips = _match_clips(old_clips, new_clips)
    return DatasetDiff(
        added=[clip.id for clip in added_clips],
        removed=[clip.id for clip in removed_clips],
        renamed=[ClipChange(new.id, old.id, new.id) for old, new in pairs if old.id != new.id],
        relabelled=[
            ClipChange(new.id, old.class_name, new.class_name) for old, new in pairs if old.class_name != new.class_name
        ],
        moved=[
            move
            for old, new in pairs
            if old.split_codes != new.split_codes
            for move in _list_moves(old, new, protocols)
        ],
        changed=[new.id for old, new in pairs if old.content != new.content],
        other_differences=[*_compare_protocols(old_data, new_data), *_compare_class_numbers(old_data, new_data)],
        notes=[*_compare_settings(old_data, new_data), *_compare_metadata(pairs)],
    )


def _has_ranges_in_ids(data: Dataset) -> bool:
    """A user's own recipe may name cuts in any way. Their ranges are then only in the digests in the shards."""
    if sources := data.description.get("merged_from"):
        return all(source["dataset"] in RECIPES for source in sources)
    return data.description["dataset"] in RECIPES


def _read_clips(data: Dataset, protocols: Sequence[str], reads_digests: bool) -> list[_ComparedClip]:
    protocol_indices = [data.protocols.index(data.resolve_protocol(protocol)) for protocol in protocols]
    split_codes = data.index.splits[protocol_indices].T
    clips = []
    for row, clip in enumerate(data.clips()):
        content = clip.content, get_cut_suffix(clip.id)
        if reads_digests:
            with data.open_clip(row) as stored_clip:
                content = stored_clip.read_metadata()["source_sha256"], ""
        class_name = None if clip.label == UNLABELLED else data.classes[clip.label]
        metadata = {column: value for column, value in clip.metadata.items() if value}
        clips.append(_ComparedClip(clip.id, content, class_name, split_codes[row].tobytes(), metadata))
    return clips


def _match_clips(
    old_clips: Sequence[_ComparedClip], new_clips: Sequence[_ComparedClip]
) -> tuple[list[tuple[_ComparedClip, _ComparedClip]], list[_ComparedClip], list[_ComparedClip]]:
    """Return the pairs (old, new), the old clips that have no pair, and the new clips that have none."""
    pairs = []
    unmatched_old = {clip.id: clip for clip in old_clips}
    unmatched_new = {clip.id: clip for clip in new_clips}
    for get_key in _MATCH_KEYS:
        old_ids_by_key: dict[Hashable, list[str]] = defaultdict(list)
        for clip in reversed(unmatched_old.values()):
            old_ids_by_key[get_key(clip)].append(clip.id)
        for clip in list(unmatched_new.values()):
            if old_ids := old_ids_by_key.get(get_key(clip)):
                pairs.append((unmatched_old.pop(old_ids.pop()), unmatched_new.pop(clip.id)))
    pairs.sort(key=lambda pair: pair[1].id)
    return pairs, list(unmatched_old.values()), list(unmatched_new.values())


def _list_moves(old: _ComparedClip, new: _ComparedClip, protocols: Sequence[str]) -> Iterator[ClipChange]:
    for protocol, old_code, new_code in zip(protocols, old.split_codes, new.split_codes, strict=True):
        if old_code != new_code:
            yield ClipChange(new.id, _SPLIT_BY_CODE[old_code], _SPLIT_BY_CODE[new_code], protocol)


def _compare_protocols(old_data: Dataset, new_data: Dataset) -> Iterator[str]:
    for change, data, other_data in (("removed", old_data, new_data), ("added", new_data, old_data)):
        if names := [name for name in data.list_base_protocols() if name not in other_data.protocols]:
            yield f"Protocols {change}: {', '.join(names)}"
    if old_data.default_protocol != new_data.default_protocol:
        yield f"Default protocol: {old_data.default_protocol} -> {new_data.default_protocol}"


def _compare_class_numbers(old_data: Dataset, new_data: Dataset) -> Iterator[str]:
    new_labels = {name: label for label, name in enumerate(new_data.classes)}
    changes = [
        f"{name} {old_label} -> {new_labels[name]}"
        for old_label, name in enumerate(old_data.classes)
        if new_labels.get(name, old_label) != old_label
    ]
    if changes:
        yield f"Classes renumbered: {', '.join(changes)}"


def _compare_settings(old_data: Dataset, new_data: Dataset) -> Iterator[str]:
    old_settings, new_settings = old_data.description["settings"], new_data.description["settings"]
    changes = [
        f"{key.replace('_', '-')} {old_settings.get(key, 'none')} -> {new_settings.get(key, 'none')}"
        for key in old_settings | new_settings
        if old_settings.get(key) != new_settings.get(key)
    ]
    if changes:
        yield f"Settings: {', '.join(changes)}"


def _compare_metadata(pairs: Sequence[tuple[_ComparedClip, _ComparedClip]]) -> Iterator[str]:
    if clip_ids := [new.id for old, new in pairs if old.metadata != new.metadata]:
        yield f"Metadata: other values in {len(clip_ids):,} clips, such as {clip_ids[0]}"


def format_diff(diff: DatasetDiff) -> Iterator[str]:
    """Yield a section for each kind of difference, with one line for each clip, and then the result."""
    sections = {
        "Added": diff.added,
        "Removed": diff.removed,
        "Renamed": [f"{change.old} -> {change.new}" for change in diff.renamed],
        "Relabelled": [
            f"{change.id}: {change.old or UNLABELLED_NAME} -> {change.new or UNLABELLED_NAME}"
            for change in diff.relabelled
        ],
        "Moved between splits": _format_moves(diff.moved),
        "Changed in content": diff.changed,
    }
    for title, lines in sections.items():
        if lines:
            yield f"{title} ({len(lines):,}):"
            yield from (f"  {line}" for line in lines)
    yield from diff.other_differences
    yield from diff.notes
    yield "The clips, their content, labels and splits are equal." if diff.is_equal else "The datasets differ."


def _format_moves(moves: Sequence[ClipChange]) -> list[str]:
    texts_by_id = defaultdict(list)
    for move in moves:
        texts_by_id[move.id].append(f"{move.old or 'none'} -> {move.new or 'none'} in {move.protocol}")
    return [f"{clip_id}: {', '.join(texts)}" for clip_id, texts in texts_by_id.items()]
