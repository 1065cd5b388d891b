"""Select nested subsets of a training split, for learning curves."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from fractions import Fraction

from vidprep.manifests.protocols import SplitInputs
from vidprep.manifests.splits import compute_shuffle_key


def select_training_subset(
    splits: Mapping[str, str], clips: SplitInputs, train_fraction: Fraction, seed: int
) -> dict[str, str]:
    """Return `splits` with about `train_fraction` of its training clips, in whole groups and with every class.

    The groups are a prefix of one order, so a smaller fraction gives a subset of what a larger one gives.
    """
    label_counts_by_group: dict[str, Counter[int]] = defaultdict(Counter)
    for clip_id, split in splits.items():
        if split == "train":
            label_counts_by_group[clips.groups[clip_id]][clips.labels[clip_id]] += 1
    target_count = train_fraction * sum(counts.total() for counts in label_counts_by_group.values())
    missing_labels = {label for counts in label_counts_by_group.values() for label in counts}

    selected_groups = set()
    selected_count = 0
    for group in _iterate_stratified(label_counts_by_group, seed):
        label_counts = label_counts_by_group[group]
        is_closer_without_group = 2 * selected_count + label_counts.total() > 2 * target_count
        if is_closer_without_group and not missing_labels:
            break
        selected_groups.add(group)
        selected_count += label_counts.total()
        missing_labels.difference_update(label_counts)
    return {
        clip_id: split
        for clip_id, split in splits.items()
        if split != "train" or clips.groups[clip_id] in selected_groups
    }


def _iterate_stratified(label_counts_by_group: Mapping[str, Counter[int]], seed: int) -> Iterator[str]:
    """Yield each group once. The next one is a random group of the class that is furthest below its share."""
    class_sizes: Counter[int] = Counter()
    groups_by_label: dict[int, deque[str]] = defaultdict(deque)
    for group in sorted(label_counts_by_group, key=lambda group: compute_shuffle_key(seed, group)):
        class_sizes.update(label_counts_by_group[group])
        for label in label_counts_by_group[group]:
            groups_by_label[label].append(group)

    yielded_counts: Counter[int] = Counter()
    yielded_groups = set()

    def compute_priority(label: int) -> float:
        """The lowest value is first, and that is a class with no clip yet."""
        return (yielded_counts[label] + 0.5) / class_sizes[label] if yielded_counts[label] else 0.0

    heap = [(0.0, label) for label in sorted(class_sizes)]
    while heap:
        priority, label = heapq.heappop(heap)
        # The entry is out of date if a group that was chosen for another class had clips of this one.
        if priority == compute_priority(label):
            group = groups_by_label[label].popleft()
            if group not in yielded_groups:
                yielded_groups.add(group)
                yielded_counts.update(label_counts_by_group[group])
                yield group
        if groups_by_label[label]:
            heapq.heappush(heap, (compute_priority(label), label))
