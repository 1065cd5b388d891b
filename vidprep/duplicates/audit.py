"""Find the pairs of clips that share footage, and serialize them as duplicates.csv."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vidprep.duplicates.match import SignatureReader, find_matches
from vidprep.manifests import group_by_key, write_table

_COLUMNS = ("a", "b", "kind", "frames", "start_a", "start_b", "labels")
# If more clips than this are identical, only the first is paired with others, to avoid a quadratic number of rows.
_MAX_FULLY_PAIRED_CLIPS = 50
# A match that covers this fraction of both clips is a copy. A shorter one is an overlap.
_MIN_COPY_COVERAGE = 0.85


class AuditedClip(NamedTuple):
    # The hash of the source's bytes.
    digest: str
    # Without a signature, the clip is compared by its digest only.
    read_signature: SignatureReader | None
    num_frames: int


class DuplicatePair(NamedTuple):
    """The ids of two clips that share footage, with `a < b`."""

    a: str
    b: str
    # "identical", "copy" or "overlap".
    kind: str
    # The length of the shared footage, in frames of `a`.
    frame_count: int
    # The index of its first frame in each clip.
    start_a: int
    start_b: int


def find_duplicate_pairs(
    clips: Mapping[str, AuditedClip], *, worker_count: int = 1, progress: bool = False
) -> list[DuplicatePair]:
    """Return the sorted pairs of clips that have identical sources or matching signatures."""
    identical_sets = group_by_key({clip_id: clip.digest for clip_id, clip in clips.items()})
    pairs = [
        DuplicatePair(id_a, id_b, "identical", clips[id_a].num_frames, 0, 0)
        for ids in identical_sets
        for id_a, id_b in _pair_identical_clips(ids)
    ]

    # Only the first of a set of identical clips is searched. Its matches also apply to the others.
    redundant_ids = {clip_id for ids in identical_sets for clip_id in ids[1:]}
    readers = {
        clip_id: clip.read_signature
        for clip_id, clip in sorted(clips.items())
        if clip.read_signature and clip_id not in redundant_ids
    }
    searched_ids = list(readers)
    equivalent_ids = {ids[0]: ids for ids in identical_sets if len(ids) <= _MAX_FULLY_PAIRED_CLIPS}

    for match in find_matches(list(readers.values()), worker_count, progress):
        clip_a, clip_b = searched_ids[match.clip_a], searched_ids[match.clip_b]
        # A thumbnail can stand for several frames, and the last one for fewer.
        frames_a = range(match.frames_a.start, min(match.frames_a.stop, clips[clip_a].num_frames))
        frames_b = range(match.frames_b.start, min(match.frames_b.stop, clips[clip_b].num_frames))
        coverage = min(len(frames_a) / clips[clip_a].num_frames, len(frames_b) / clips[clip_b].num_frames)
        kind = "copy" if coverage >= _MIN_COPY_COVERAGE else "overlap"
        ids_a, ids_b = (equivalent_ids.get(clip_id, [clip_id]) for clip_id in (clip_a, clip_b))
        for id_a, id_b in itertools.product(ids_a, ids_b):
            if id_a < id_b:
                pairs.append(DuplicatePair(id_a, id_b, kind, len(frames_a), frames_a.start, frames_b.start))
            else:
                pairs.append(DuplicatePair(id_b, id_a, kind, len(frames_b), frames_b.start, frames_a.start))
    return sorted(pairs)


def _pair_identical_clips(ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    if len(ids) > _MAX_FULLY_PAIRED_CLIPS:
        return ((ids[0], other_id) for other_id in ids[1:])
    return itertools.combinations(ids, 2)


def summarize_pairs(pairs: Sequence[DuplicatePair], labels: Mapping[str, int]) -> dict[str, Any]:
    """Return the keys of dataset.json that describe the pairs."""
    return {
        "duplicates": dict(sorted(Counter(pair.kind for pair in pairs).items())),
        "label_conflicts": [[pair.a, pair.b] for pair in pairs if labels[pair.a] != labels[pair.b]],
    }


def serialize_pairs(pairs: Sequence[DuplicatePair], labels: Mapping[str, int]) -> bytes:
    """Return the contents of duplicates.csv."""
    rows = []
    for pair in pairs:
        label_agreement = "same" if labels[pair.a] == labels[pair.b] else "different"
        rows.append((pair.a, pair.b, pair.kind, pair.frame_count, pair.start_a, pair.start_b, label_agreement))
    return write_table(_COLUMNS, rows)
