"""Create the hold-outs and folds of `vidprep split`, with scikit-learn's stratified, group-aware k-fold."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

from vidprep.errors import UsageError
from vidprep.manifests.protocols import Protocol, SplitInputs, create_fold_family, draw_protocol, draw_validation_split
from vidprep.manifests.recipe import UNLABELLED, RandomSplit
from vidprep.manifests.splits import compute_shuffle_key


def create_folds(clips: SplitInputs, family: str, fold_count: int, seed: int) -> dict[str, Protocol]:
    """Create the protocols FAMILY1, FAMILY2 and so on. Each labelled clip is in the `test` split of exactly one."""
    if fold_count < 2:
        raise UsageError(f"--folds must be 2 or more, got {fold_count}.")
    fold_indices = _assign_folds(clips, fold_count, seed)
    return create_fold_family(family, {clip_id: str(index + 1) for clip_id, index in fold_indices.items()}, seed)


def add_validation_split(
    splits: Mapping[str, str], clips: SplitInputs, val_share: Fraction, seed: int
) -> dict[str, str]:
    """Return `splits` with `val_share` of all its clips, and at least one group, moved from `train` to `val`."""
    group_sizes = Counter(clips.groups[clip_id] for clip_id, split in splits.items() if split == "train")
    if len(group_sizes) < 2:
        raise UsageError(
            f"--val needs training clips in 2 or more groups, but they are in {len(group_sizes)}. Leave out --val."
        )
    train_share = Fraction(group_sizes.total(), len(splits))
    if val_share >= train_share:
        raise UsageError(
            f"--val {float(val_share):g} leaves no training clips. Give less than their share of all clips, "
            f"which is {float(train_share):.2g}."
        )
    new_splits = draw_validation_split(splits, clips, float(val_share), seed, {})
    # Every group may be larger than a split's share. That split then gets the smallest one.
    smallest_group = min(group_sizes, key=lambda group: (group_sizes[group], compute_shuffle_key(seed, group)))
    for empty_split in {"train", "val"}.difference(new_splits.values()):
        for clip_id, split in splits.items():
            if split == "train" and clips.groups[clip_id] == smallest_group:
                new_splits[clip_id] = empty_split
    return new_splits


def create_holdout(clips: SplitInputs, held_out_shares: Mapping[str, Fraction], seed: int) -> Protocol:
    """Create a protocol with the given shares of `val` and `test`, each rounded by `_round_share`."""
    rounded_shares = {split: _round_share(share) for split, share in held_out_shares.items()}
    shares = {"train": Fraction(1) - sum(rounded_shares.values()), **rounded_shares}
    if min(shares.values()) <= 0:
        given = " and ".join(f"{split}={float(share):g}" for split, share in held_out_shares.items())
        raise UsageError(
            f"The shares of val and test must each be at least 0.01 and together less than 1, got {given}."
        )
    split_by_fold = _interleave_splits(shares)
    try:
        fold_indices = _assign_folds(clips, len(split_by_fold), seed)
    except UsageError:  # There are too few clips for that many folds, so `draw_protocol` assigns all of them.
        fold_indices = {}
    splits = {clip_id: split_by_fold[index] for clip_id, index in fold_indices.items()}
    return draw_protocol(RandomSplit({split: float(share) for split, share in shares.items()}, seed), clips, splits)


def _round_share(share: Fraction) -> Fraction:
    """Round to a simple fraction if one is close, as 1/3 is to 0.333, and otherwise to a whole percentage."""
    simple_fraction = share.limit_denominator(20)
    return simple_fraction if abs(simple_fraction - share) < Fraction(1, 250) else round(share, 2)


def _interleave_splits(shares: Mapping[str, Fraction]) -> list[str]:
    """Return the split of each of the fewest equal folds that give these shares.

    The splits are interleaved because scikit-learn puts the largest groups in the first folds. Shares of 3/5 and 2/5
    give train, test, train, test, train.
    """
    fold_count = math.lcm(*(share.denominator for share in shares.values()))
    positions = [
        ((2 * index + 1) / share, split) for split, share in shares.items() for index in range(int(share * fold_count))
    ]
    return [split for _, split in sorted(positions)]


def _assign_folds(clips: SplitInputs, fold_count: int, seed: int) -> dict[str, int]:
    """Map the id of each labelled clip to the index of its fold."""
    from sklearn.model_selection import StratifiedGroupKFold

    ids = sorted(clip_id for clip_id, label in clips.labels.items() if label != UNLABELLED)
    # The seed determines the groups' indices, so that the result does not depend on scikit-learn's own shuffling.
    groups = sorted({clips.groups[clip_id] for clip_id in ids}, key=lambda group: compute_shuffle_key(seed, group))
    index_by_group = {group: index for index, group in enumerate(groups)}
    labels = [clips.labels[clip_id] for clip_id in ids]
    group_indices = [index_by_group[clips.groups[clip_id]] for clip_id in ids]

    message = f"{len(ids)} clips in {len(groups)} groups are too few for {fold_count} folds. Use fewer folds."
    if len(groups) < fold_count:
        raise UsageError(message)
    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of classes that have fewer clips than folds.
            folds = list(StratifiedGroupKFold(fold_count).split(ids, labels, group_indices))
    except ValueError as error:
        raise UsageError(message) from error
    return {ids[row]: fold_index for fold_index, (_, test_rows) in enumerate(folds) for row in test_rows}
