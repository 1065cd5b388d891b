"""Draw splits by group. The result depends only on ids, labels, groups and a seed, not on a library's generator."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial

from vidprep.manifests.recipe import UNLABELLED, RandomSplit


def compute_shuffle_key(seed: int, name: str) -> bytes:
    """Return a sort key that shuffles names. Adding other names does not change their relative order."""
    return hashlib.sha256(f"{seed}:{name}".encode()).digest()


def draw_splits(
    rule: RandomSplit, labels: Mapping[str, int], groups: Mapping[str, str], fixed_splits: Mapping[str, str]
) -> dict[str, str]:
    """Map clip ids to splits, keeping each group in one split and each class close to `rule.shares`.

    The clips in `fixed_splits` keep their splits, and a new clip gets the split of its group. A new clip whose group
    is already in two splits gets none, because it would leak in either.
    """
    ids_by_group = defaultdict(list)
    for clip_id, label in labels.items():
        if label != UNLABELLED:
            ids_by_group[groups[clip_id]].append(clip_id)

    splits = {clip_id: split for clip_id, split in fixed_splits.items() if clip_id in labels}
    unassigned_groups = []
    for group, ids in ids_by_group.items():
        group_splits = {splits[clip_id] for clip_id in ids if clip_id in splits}
        if len(group_splits) == 1:
            splits.update(dict.fromkeys(ids, group_splits.pop()))
        elif not group_splits:
            unassigned_groups.append(group)

    class_sizes = Counter((split, labels[clip_id]) for clip_id, split in splits.items())
    split_sizes = Counter(splits.values())

    def compute_cost(added_counts: Counter[int], split: str) -> tuple[float, float]:
        """Return the cost of adding clips to a split: for their own classes, then for all classes to break ties."""
        # The Sainte-Laguë apportionment method: 500 single clips at 8:1:1 give exactly 400, 50 and 50.
        class_cost = sum(count * (2 * class_sizes[split, label] + count) for label, count in added_counts.items())
        overall_cost = 2 * split_sizes[split] + added_counts.total()
        return class_cost / rule.shares[split], overall_cost / rule.shares[split]

    # Large groups are assigned first, so that single clips remain to correct the sizes.
    unassigned_groups.sort(key=lambda group: (-len(ids_by_group[group]), compute_shuffle_key(rule.seed, group)))
    for group in unassigned_groups:
        added_counts = Counter(labels[clip_id] for clip_id in ids_by_group[group])
        split = min(rule.shares, key=partial(compute_cost, added_counts))
        splits.update(dict.fromkeys(ids_by_group[group], split))
        for label, count in added_counts.items():
            class_sizes[split, label] += count
        split_sizes[split] += added_counts.total()
    return splits
