"""The groups and the protocols of a merged dataset."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vidprep.builder.clips import Sample
from vidprep.builder.merging.inputs import MergeInput
from vidprep.duplicates import DuplicatePair
from vidprep.errors import UsageError
from vidprep.manifests import (
    RECIPES,
    SPLITS,
    UNLABELLED,
    Protocol,
    SplitInputs,
    group_by_key,
    merge_groups,
    normalize_group_key,
)

_DEFAULT_PROTOCOL = "default"


class MergedProtocols(NamedTuple):
    # The default protocol is first.
    protocols: dict[str, Protocol]
    notes: list[str]


def _get_input_groups(samples: Mapping[str, Sample]) -> dict[str, str]:
    """The group that each clip has in its own dataset."""
    return {clip_id: sample.origins[0] for clip_id, sample in samples.items()}


def group_samples(
    inputs: Sequence[MergeInput], samples: Mapping[str, Sample], duplicate_pairs: Sequence[DuplicatePair]
) -> dict[str, str]:
    """Join the inputs' groups that share footage, a source file, a published clip or a `--group-by` value."""
    links = [*group_by_key(_get_input_groups(samples)), *([pair.a, pair.b] for pair in duplicate_pairs)]
    input_names, published_ids, column_keys = {}, {}, {}
    for merge_input in inputs:
        column = merge_input.get_group_column()
        for clip_id in merge_input.data.index.iterate_ids():
            merged_id = merge_input.get_merged_id(clip_id)
            input_names[merged_id] = merge_input.name
            dataset_name, original_id = merge_input.data.get_clip_origin(clip_id)
            if dataset_name in RECIPES and dataset_name != "folder":
                published_ids[merged_id] = f"{dataset_name}/{original_id}"
            if column and (key := normalize_group_key(samples[merged_id].metadata[column])):
                column_keys[merged_id] = f"{column}={key}"
    contents = {clip_id: sample.content for clip_id, sample in samples.items()}
    for clip_ids in (*group_by_key(contents), *group_by_key(published_ids), *group_by_key(column_keys)):
        # Within one input, its own groups say whether the cuts of a video belong together.
        if len({input_names[clip_id] for clip_id in clip_ids}) > 1:
            links.append(clip_ids)
    return merge_groups(samples, links)


def merge_protocols(inputs: Sequence[MergeInput], clips: SplitInputs, samples: Mapping[str, Sample]) -> MergedProtocols:
    """`default` and the protocols that all inputs have span all inputs. NAME-PROTOCOL is one input's protocol."""
    protocols: dict[str, Protocol] = {}
    input_groups = _get_input_groups(samples)
    leak_counts, copy_counts = {}, {}
    for name, input_protocols, rule in _list_joined_protocols(inputs):
        splits_by_input = [_read_splits(*pair) for pair in zip(inputs, input_protocols, strict=True)]
        splits = {clip_id: split for input_splits in splits_by_input for clip_id, split in input_splits.items()}
        splits = _drop_unlabelled_clips(splits, clips.labels)
        rule |= _get_grouping_rule(inputs, input_protocols)
        groups = clips.merge_groups_by(rule.get("group_by")).groups
        if leaking_ids := _find_new_leaks(splits, groups, input_groups):
            leak_counts[name] = len(leaking_ids)
        if copy_ids := _find_repeated_clips(splits_by_input, samples) - leaking_ids:
            copy_counts[name] = len(copy_ids)
        if excluded_ids := leaking_ids | copy_ids:
            rule["excluded"] = sorted(excluded_ids)
        protocols[name] = Protocol({clip_id: splits[clip_id] for clip_id in splits.keys() - excluded_ids}, rule)

    for merge_input in inputs:
        for input_protocol in merge_input.data.list_base_protocols():
            name = f"{merge_input.name}-{input_protocol}"
            if name.casefold() in map(str.casefold, protocols):
                raise UsageError(
                    f"Two protocols would be named {name!r}. Rename the directory {merge_input.data.path}."
                )
            rule = _create_rule(merge_input, input_protocol, family_prefix=f"{merge_input.name}-")
            rule |= _get_grouping_rule([merge_input], [input_protocol])
            protocols[name] = Protocol(_read_splits(merge_input, input_protocol), rule)

    notes = [
        *_describe_exclusions(
            "To prevent leaks, the clips that share footage or a group with another dataset's held-out clips",
            leak_counts,
        ),
        *_describe_exclusions("So that no clip counts twice, its copies in later datasets", copy_counts),
    ]
    return MergedProtocols(protocols, notes)


def _describe_exclusions(subject: str, counts_by_protocol: Mapping[str, int]) -> Iterator[str]:
    if counts_by_protocol:
        counts = ", ".join(f"{count:,} in {name}" for name, count in counts_by_protocol.items())
        yield f"{subject} are in no split: {counts}. dataset.json names them as `excluded`."


def _find_repeated_clips(splits_by_input: Sequence[Mapping[str, str]], samples: Mapping[str, Sample]) -> set[str]:
    """The clips that an earlier input has too, with the same content, label and split."""
    earlier_keys: set[tuple[str, int, str]] = set()
    repeated_ids = set()
    for splits in splits_by_input:
        keys = {clip_id: (samples[clip_id].digest, samples[clip_id].label, split) for clip_id, split in splits.items()}
        repeated_ids |= {clip_id for clip_id, key in keys.items() if key in earlier_keys}
        earlier_keys.update(keys.values())
    return repeated_ids


def _list_joined_protocols(inputs: Sequence[MergeInput]) -> Iterator[tuple[str, list[str], dict[str, Any]]]:
    """Yield each protocol that spans all inputs: its name, the protocol of each input in it, and its rule."""
    yield _DEFAULT_PROTOCOL, [each.data.default_protocol for each in inputs], {"kind": "merged"}
    for name in inputs[0].data.list_base_protocols():
        if name == _DEFAULT_PROTOCOL or any(name not in each.data.protocols for each in inputs):
            continue
        # With 3 folds in one input and 5 in another, fold1 to fold3 would not test every clip.
        families = {
            tuple(each.data.list_family_members(each.data.get_protocol_family(name) or name)) for each in inputs
        }
        if len(families) == 1:
            yield name, [name] * len(inputs), _create_rule(inputs[0], name)


def _create_rule(merge_input: MergeInput, input_protocol: str, family_prefix: str = "") -> dict[str, Any]:
    rule: dict[str, Any] = {"kind": "merged"}
    if family := merge_input.data.get_protocol_family(input_protocol):
        rule |= {"family": family_prefix + family, "folds": len(merge_input.data.list_family_members(family))}
    return rule


def _get_grouping_rule(inputs: Sequence[MergeInput], input_protocols: Sequence[str]) -> dict[str, str]:
    """The key `group_by` of a merged rule, if all these protocols group by one column."""
    columns = {each.get_group_column(protocol) for each, protocol in zip(inputs, input_protocols, strict=True)}
    column = columns.pop()
    return {"group_by": column} if column and not columns else {}


def _read_splits(merge_input: MergeInput, protocol: str) -> dict[str, str]:
    return {merge_input.get_merged_id(clip_id): split for clip_id, split in merge_input.data.splits(protocol).items()}


def _drop_unlabelled_clips(splits: Mapping[str, str], labels: Mapping[str, int]) -> dict[str, str]:
    """A published test split may have no labels. It must not become part of a split that is scored."""
    labelled_splits = {split for clip_id, split in splits.items() if labels[clip_id] != UNLABELLED}
    return {
        clip_id: split
        for clip_id, split in splits.items()
        if labels[clip_id] != UNLABELLED or split not in labelled_splits
    }


def _find_new_leaks(splits: Mapping[str, str], groups: Mapping[str, str], input_groups: Mapping[str, str]) -> set[str]:
    """The clips that the merge has put in one group with a clip of a later split: train, then val, then test.

    A leak within one input's group is that input's own, and stays as it is.
    """
    input_groups_by_split = defaultdict(set)
    for clip_id, split in splits.items():
        input_groups_by_split[groups[clip_id], split].add(input_groups[clip_id])
    leaking_ids = set()
    for clip_id, split in splits.items():
        own_group = {input_groups[clip_id]}
        later_splits = SPLITS[SPLITS.index(split) + 1 :]
        if any(
            not input_groups_by_split.get((groups[clip_id], later), own_group) <= own_group for later in later_splits
        ):
            leaking_ids.add(clip_id)
    return leaking_ids
