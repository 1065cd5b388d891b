"""Run the leak audit for a build."""

from collections.abc import Iterable
from contextlib import nullcontext

from vidprep.builder.changes import ClipChanges
from vidprep.builder.clips import EncodedClips
from vidprep.builder.existing import PreviousDataset
from vidprep.builder.request import BuildRequest
from vidprep.builder.tasks import EncodedClip
from vidprep.duplicates import AuditedClip, DuplicatePair, create_audited_clip, find_duplicate_pairs
from vidprep.errors import CorruptDataError
from vidprep.manifests import read_table
from vidprep.version import __version__


def audit_clips(
    request: BuildRequest, clips: EncodedClips, previous: PreviousDataset | None, changes: ClipChanges
) -> list[DuplicatePair]:
    """An edit that adds no footage adds no pair, so only the clips of the stored pairs are searched again."""
    has_new_footage = bool(changes.changed_ids) or len(changes.stored_ids) < len(clips.samples)
    if previous and changes.has_edits and not has_new_footage:
        expected_pairs = _read_stored_pairs(previous, changes)
        if expected_pairs is not None:
            pairs = _find_pairs(request, clips, sorted({clip_id for pair in expected_pairs for clip_id in pair}))
            if {frozenset((pair.a, pair.b)) for pair in pairs} == expected_pairs:
                return pairs
    return _find_pairs(request, clips, clips.samples)


def _find_pairs(request: BuildRequest, clips: EncodedClips, clip_ids: Iterable[str]) -> list[DuplicatePair]:
    def create_clip(encoded: EncodedClip) -> AuditedClip:
        return create_audited_clip(lambda: nullcontext(encoded.open()), request.settings.codec)

    audited_clips = {clip_id: create_clip(clips.samples[clip_id].encoded) for clip_id in clip_ids}
    return find_duplicate_pairs(audited_clips, worker_count=request.worker_count, progress=request.progress)


def _read_stored_pairs(previous: PreviousDataset, changes: ClipChanges) -> set[frozenset[str]] | None:
    """The pairs in duplicates.csv, with current ids. None if they cannot stand for the result of a whole audit."""
    description = previous.data.description
    if description["libraries"].get("vidprep") != __version__:
        return None
    duplicates_file, *_ = description["tables"]
    try:
        rows = [
            cells for _, cells in read_table(previous.data.read_file(duplicates_file), "duplicates.csv", ("a", "b"))
        ]
    except CorruptDataError:
        return None
    current_ids = {stored_id: clip_id for clip_id, stored_id in changes.stored_ids.items()}
    pairs = set()
    for row in rows:
        if row["a"] in current_ids and row["b"] in current_ids:
            pairs.add(frozenset((current_ids[row["a"]], current_ids[row["b"]])))
        elif row["kind"] == "identical":  # In a large set of identical clips, only the first one has rows.
            return None
    return pairs
