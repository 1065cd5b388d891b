"""A protocol assigns clips to splits. This module extends protocols to added clips, and finds their leaks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, TypedDict

from vidprep.manifests.groups import group_by_key, merge_groups, normalize_group_key
from vidprep.manifests.manifest import compute_fingerprint
from vidprep.manifests.recipe import SPLITS, UNLABELLED, RandomSplit, create_fold_splits
from vidprep.manifests.splits import draw_splits

CLEAN_SUFFIX = "-clean"
UNLABELLED_NAME = "(unlabelled)"
# Protocols of these kinds do not get the clips that a later build adds.
FIXED_KINDS = ("imported", "derived")


class SplitInputs(NamedTuple):
    """A dataset's classes, and the label and the group of each clip id."""

    classes: Sequence[str]
    labels: Mapping[str, int]
    groups: Mapping[str, str]
    # The metadata of each clip id. Only a protocol that groups by a column needs it.
    metadata: Mapping[str, Mapping[str, str]] = MappingProxyType({})

    def get_class_name(self, clip_id: str) -> str:
        """Return the name of a clip's class, or an empty string if it is unlabelled."""
        label = self.labels[clip_id]
        return "" if label == UNLABELLED else self.classes[label]

    def get_group_keys(self, column: str) -> dict[str, str]:
        """Return the normalized text in a metadata column, for each clip id whose cell is not empty."""
        keys = {clip_id: normalize_group_key(cells.get(column, "")) for clip_id, cells in self.metadata.items()}
        return {clip_id: key for clip_id, key in keys.items() if key}

    def merge_groups_by(self, column: str | None) -> "SplitInputs":
        """Return these inputs with one group for all groups that share a value of a metadata column, if given."""
        if column is None:
            return self
        links = [*group_by_key(self.groups), *group_by_key(self.get_group_keys(column))]
        return self._replace(groups=merge_groups(self.groups, links))


@dataclass
class Protocol:
    # The split of each clip id.
    splits: dict[str, str]
    # How the protocol was created, as stored in dataset.json. Its "kind" is one of:
    #   published  given by the recipe or by the user's split directories
    #   drawn      drawn by group, with "shares", "seed" and any ids that are "excluded"
    #   fold       one of the "folds" protocols of a "family", with "seed" and any share of "val"
    #   imported   read from a manifest
    #   derived    another "protocol" with a "train_fraction" of its training clips, or with a share of "val"
    #   merged     the splits of the datasets in a merge, without any ids that are "excluded" to prevent leaks
    #   clean      another protocol without the training clips that leak
    # "group_by" names a metadata column whose values were groups too.
    rule: dict[str, Any] = field(default_factory=lambda: {"kind": "published"})


class Summary(TypedDict):
    """A protocol's entry in dataset.json."""

    rule: dict[str, Any]
    fingerprint: str
    # The number of clips, by split and then by class.
    counts: dict[str, dict[str, int]]
    # The number of clips that share a group with a training clip, for each held-out split that has any.
    leaks: dict[str, int]
    # The ids of the clips that a drawn protocol omits, because they would link two of its splits.
    linking: list[str]


def draw_protocol(rule: RandomSplit, clips: SplitInputs, fixed_splits: Mapping[str, str]) -> Protocol:
    excluded_ids = set(rule.excluded_ids)
    labels = {clip_id: label for clip_id, label in clips.labels.items() if clip_id not in excluded_ids}
    stored_rule: dict[str, Any] = {"kind": "drawn", "shares": dict(rule.shares), "seed": rule.seed}
    if excluded_ids:
        stored_rule["excluded"] = sorted(excluded_ids)
    return Protocol(draw_splits(rule, labels, clips.groups, fixed_splits), stored_rule)


def create_fold_family(
    family: str, fold_by_id: Mapping[str, str], seed: int, folds: Sequence[str] = ()
) -> dict[str, Protocol]:
    splits_by_name = create_fold_splits(family, fold_by_id, folds)
    rule = {"kind": "fold", "family": family, "folds": len(splits_by_name), "seed": seed}
    return {name: Protocol(splits, rule) for name, splits in splits_by_name.items()}


def draw_validation_split(
    splits: Mapping[str, str], clips: SplitInputs, val_share: float, seed: int, fixed_splits: Mapping[str, str]
) -> dict[str, str]:
    """Return `splits` with whole groups moved from `train` to `val`, until that has `val_share` of all its clips.

    The training clips that are in `fixed_splits` keep the splits that they have there.
    """
    labels = {clip_id: clips.labels[clip_id] for clip_id, split in splits.items() if split == "train"}
    val_count = val_share * len(splits)
    rule = RandomSplit({"train": max(len(labels) - val_count, 1), "val": val_count}, seed)
    fixed_splits = {clip_id: split for clip_id, split in fixed_splits.items() if split != "test"}
    other_splits = {clip_id: split for clip_id, split in splits.items() if split != "train"}
    return other_splits | draw_splits(rule, labels, clips.groups, fixed_splits)


def carry_over_protocols(previous_protocols: Mapping[str, Protocol], clips: SplitInputs) -> dict[str, Protocol]:
    """Update the protocols of a previous build for the current clips.

    Existing clips keep their splits, and new groups are assigned by each protocol's rule. Published protocols and
    clean variants are not returned, because each build derives them again.
    """
    protocols: dict[str, Protocol] = {}
    for name, protocol in previous_protocols.items():
        rule = protocol.rule
        splits = {clip_id: split for clip_id, split in protocol.splits.items() if clip_id in clips.labels}
        if not splits or name in protocols:
            continue
        column = rule.get("group_by")
        # Without its column, a protocol cannot tell which split a new clip belongs in.
        has_lost_column = column is not None and not clips.get_group_keys(column)
        if rule["kind"] in FIXED_KINDS or has_lost_column:
            protocols[name] = Protocol(splits, rule)
        elif rule["kind"] == "drawn":
            random_split = RandomSplit(rule["shares"], rule["seed"], rule.get("excluded", ()))
            protocol = draw_protocol(random_split, clips.merge_groups_by(column), splits)
            protocols[name] = Protocol(protocol.splits, rule | protocol.rule)
        elif rule["kind"] == "fold":
            protocols |= _extend_fold_family(rule, previous_protocols, clips.merge_groups_by(column))
    return protocols


def _extend_fold_family(
    rule: Mapping[str, Any], previous_protocols: Mapping[str, Protocol], clips: SplitInputs
) -> dict[str, Protocol]:
    """Keep each clip in its fold, and distribute new groups equally among the folds."""
    family = rule["family"]
    members = (name for name, protocol in previous_protocols.items() if protocol.rule.get("family") == family)
    folds = sorted((name.removeprefix(family) for name in members), key=int)
    fixed_folds: dict[str, str] = {}
    for fold in folds:
        splits = previous_protocols[family + fold].splits
        fixed_folds |= {clip_id: fold for clip_id, split in splits.items() if split == "test"}
    equal_shares = RandomSplit(dict.fromkeys(folds, 1), rule["seed"])
    fold_by_id = draw_splits(equal_shares, clips.labels, clips.groups, fixed_folds)
    protocols = {}
    for name, splits in create_fold_splits(family, fold_by_id, folds).items():
        if "val" in rule:
            splits = draw_validation_split(splits, clips, rule["val"], rule["seed"], previous_protocols[name].splits)
        protocols[name] = Protocol(splits, dict(rule))
    return protocols


def find_leaking_clips(splits: Mapping[str, str], groups: Mapping[str, str]) -> set[str]:
    """Return the ids of all clips in the groups that have both training and held-out clips."""
    training_groups = {groups[clip_id] for clip_id, split in splits.items() if split == "train"}
    held_out_groups = {groups[clip_id] for clip_id, split in splits.items() if split != "train"}
    leaking_groups = training_groups & held_out_groups
    return {clip_id for clip_id in splits if groups[clip_id] in leaking_groups}


def _find_protocol_leaks(protocol: Protocol, clips: SplitInputs) -> set[str]:
    return find_leaking_clips(protocol.splits, clips.merge_groups_by(protocol.rule.get("group_by")).groups)


def add_clean_variants(protocols: Mapping[str, Protocol], clips: SplitInputs) -> dict[str, Protocol]:
    """Add NAME-clean for each protocol that leaks. It omits the leaking training clips, and keeps all held-out ones."""
    base_protocols = {name: protocol for name, protocol in protocols.items() if protocol.rule["kind"] != "clean"}
    all_protocols = dict(base_protocols)
    for name, protocol in base_protocols.items():
        if leaking_ids := _find_protocol_leaks(protocol, clips):
            splits = {
                clip_id: split
                for clip_id, split in protocol.splits.items()
                if split != "train" or clip_id not in leaking_ids
            }
            all_protocols.setdefault(name + CLEAN_SUFFIX, Protocol(splits, {"kind": "clean"}))
    return all_protocols


def summarize_protocol(protocol: Protocol, clips: SplitInputs) -> Summary:
    splits = protocol.splits
    fingerprint = compute_fingerprint(
        (clip_id, clips.get_class_name(clip_id), split) for clip_id, split in splits.items()
    )
    leak_counts = Counter(splits[clip_id] for clip_id in _find_protocol_leaks(protocol, clips))
    linking_ids = []
    if protocol.rule["kind"] in ("drawn", "fold"):
        omitted_ids = clips.labels.keys() - splits.keys() - set(protocol.rule.get("excluded", ()))
        linking_ids = [clip_id for clip_id in omitted_ids if clips.labels[clip_id] != UNLABELLED]
    return Summary(
        rule=protocol.rule,
        fingerprint=fingerprint,
        counts=_count_clips(protocol, clips),
        leaks={split: leak_counts[split] for split in ("val", "test") if leak_counts[split]},
        linking=sorted(linking_ids),
    )


def _count_clips(protocol: Protocol, clips: SplitInputs) -> dict[str, dict[str, int]]:
    """Count clips by split and class. A split that the rule requests is included even if it is empty."""
    split_names = set(protocol.splits.values())
    if protocol.rule["kind"] != "published":
        split_names |= {"train", *protocol.rule.get("shares", ())}
    clip_counts = Counter(
        (split, clips.get_class_name(clip_id) or UNLABELLED_NAME) for clip_id, split in protocol.splits.items()
    )
    counts = {}
    for split in SPLITS:
        if split in split_names:
            counts[split] = {name: clip_counts[split, name] for name in (*clips.classes, UNLABELLED_NAME)}
            if not counts[split][UNLABELLED_NAME]:
                del counts[split][UNLABELLED_NAME]
    return counts
