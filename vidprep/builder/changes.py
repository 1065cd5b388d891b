"""Compare the clips of the sources with those that are stored. A build loses none of them without `overwrite`."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vidprep.builder.clips import EncodedClips
from vidprep.builder.existing import OVERWRITE_ADVICE, ExistingOutput
from vidprep.builder.split_history import match_clips
from vidprep.dataset import KnownClip
from vidprep.errors import UsageError
from vidprep.manifests import Protocol

_MAX_LISTED_CHANGES = 20


@dataclass(frozen=True)
class ClipChanges:
    # The stored id of each current clip that is not new.
    stored_ids: Mapping[str, str]
    # These three have current ids.
    renamed_ids: Sequence[str]
    relabelled_ids: Sequence[str]
    changed_ids: Sequence[str]
    dropped_ids: Sequence[str]

    @property
    def has_edits(self) -> bool:
        return bool(self.renamed_ids or self.relabelled_ids or self.dropped_ids)


def find_changes(existing: ExistingOutput, clips: EncodedClips) -> ClipChanges:
    known_clips = [
        KnownClip(id=clip_id, content=content, splits={}) for clip_id, content in sorted(existing.contents.items())
    ]
    matches, unmatched = match_clips(known_clips, clips.get_contents())
    stored_ids = {clip_id: matches[clip_id]["id"] for clip_id in sorted(matches)}
    previous = existing.dataset
    # Without a dataset to extend, only the start of each digest is known.
    stored_digests = dict(existing.contents)
    relabelled_ids = []
    if previous:
        stored_digests |= {clip_id: clip.digest for clip_id, clip in previous.intact_clips.items()}
        old_clips = previous.data.get_split_inputs()
        new_clips = old_clips._replace(classes=clips.listing.classes, labels=clips.get_labels())
        relabelled_ids = [
            clip_id
            for clip_id, stored_id in stored_ids.items()
            if new_clips.get_class_name(clip_id) != old_clips.get_class_name(stored_id)
        ]
    return ClipChanges(
        stored_ids=stored_ids,
        renamed_ids=[clip_id for clip_id, stored_id in stored_ids.items() if clip_id != stored_id],
        relabelled_ids=relabelled_ids,
        changed_ids=[
            clip_id
            for clip_id, stored_id in stored_ids.items()
            if not clips.samples[clip_id].digest.startswith(stored_digests[stored_id])
        ],
        dropped_ids=[known["id"] for known in unmatched],
    )


def list_moved_clips(existing: ExistingOutput, changes: ClipChanges, protocols: Mapping[str, Protocol]) -> list[str]:
    """The clips that went from one split of the default protocol to another, as when the list gives a new split."""
    name, protocol = next(iter(protocols.items()))
    old_splits = existing.protocols[name].splits if name in existing.protocols else {}
    return [
        clip_id
        for clip_id, stored_id in changes.stored_ids.items()
        if stored_id in old_splits and protocol.splits.get(clip_id) not in (None, old_splits[stored_id])
    ]


def check_clips_are_kept(existing: ExistingOutput, clips: EncodedClips, changes: ClipChanges, directory: Path) -> None:
    """Refuse sources in which a stored clip is gone or changed, or that give a stored class another label."""
    if existing.dataset:
        _check_classes(existing.dataset.data.classes, list(clips.listing.classes), directory)
    losses = [f"  {clip_id}: gone or unreadable" for clip_id in changes.dropped_ids]
    losses += [f"  {clip_id}: its content has changed" for clip_id in changes.changed_ids]
    if not losses:
        return
    lines = [f"{directory} holds clips that differ from the sources:", *sorted(losses)[:_MAX_LISTED_CHANGES]]
    if len(losses) > _MAX_LISTED_CHANGES:
        lines.append(f"  and {len(losses) - _MAX_LISTED_CHANGES:,} more")
    lines.append("Add --overwrite to drop or replace them, or choose another directory with --out.")
    raise UsageError("\n".join(lines))


def _check_classes(old_classes: list[str], new_classes: list[str], directory: Path) -> None:
    if new_classes[: len(old_classes)] == old_classes:
        return
    advice = OVERWRITE_ADVICE
    if set(old_classes) < set(new_classes):
        appended_classes = [*old_classes, *(name for name in new_classes if name not in old_classes)]
        advice = (
            f"To keep the labels, put new classes last: --classes {shlex.quote(','.join(appended_classes))}. "
            "Add --overwrite to number them again."
        )
    raise UsageError(
        f"{directory} has the classes {', '.join(old_classes)}, and these sources give {', '.join(new_classes)}. "
        f"{advice}"
    )
