"""Adapt protocols that were pinned from clips' names to the groups that the leak audit finds in their footage."""

from collections.abc import Mapping


def keep_groups_together(
    pinned_splits: Mapping[str, str], groups: Mapping[str, str], stored_splits: Mapping[str, str]
) -> dict[str, str]:
    """Give each clip the split of its group's first clip, by id. The clips in `stored_splits` keep theirs.

    A group that has stored clips follows the first of those. The choice of that clip does not depend on its split, so
    the protocols of a family of folds stay consistent with each other.
    """
    clip_ids = sorted(pinned_splits.keys() & groups.keys())
    split_by_group: dict[str, str] = {}
    for splits in (stored_splits, pinned_splits):
        for clip_id in clip_ids:
            if clip_id in splits:
                split_by_group.setdefault(groups[clip_id], splits[clip_id])
    return {clip_id: stored_splits.get(clip_id, split_by_group[groups[clip_id]]) for clip_id in clip_ids}
