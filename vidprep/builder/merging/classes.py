"""The classes of a merged dataset, and its rule for mirroring."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vidprep.builder.merging.inputs import MergeInput
from vidprep.errors import UsageError
from vidprep.manifests import VIOLENCE_CLASSES, normalize_name

_MAX_LISTED_CLASSES = 20


@dataclass(frozen=True)
class MergedClasses:
    names: Sequence[str]
    # For each input, the merged label of each of its labels.
    labels_by_input: Sequence[Sequence[int]]
    flip: bool
    flip_pairs: tuple[tuple[str, str], ...]
    notes: Sequence[str]


def merge_classes(inputs: Sequence[MergeInput], class_map: Mapping[str, str]) -> MergedClasses:
    _check_old_names(inputs, class_map)
    # For each input, the merged name of each of its classes.
    name_maps = [
        {name: class_map.get(each.get_merged_id(name), class_map.get(name, name)) for name in each.data.classes}
        for each in inputs
    ]
    _check_spellings(inputs, name_maps)
    names = list(dict.fromkeys(name for name_map in name_maps for name in name_map.values()))
    if set(names) == set(VIOLENCE_CLASSES):
        names = list(VIOLENCE_CLASSES)
    label_by_name = {name: label for label, name in enumerate(names)}
    labels_by_input = [[label_by_name[name] for name in name_map.values()] for name_map in name_maps]

    notes = []
    if sum(len(set(labels)) for labels in labels_by_input) == len(names):
        notes.append("The datasets have no class in common. To join two classes, merge with --class-map OLD=NEW.")
    flip_conflict = _find_flip_conflict(inputs, name_maps)
    if flip_conflict and any(each.data.description["flip"] for each in inputs):
        notes.append(f"Mirroring is off by default, because {flip_conflict}.")
    return MergedClasses(names, labels_by_input, flip_conflict is None, _list_flip_pairs(inputs, name_maps), notes)


def _check_old_names(inputs: Sequence[MergeInput], class_map: Mapping[str, str]) -> None:
    names = list(dict.fromkeys(name for each in inputs for name in each.data.classes))
    qualified_names = {each.get_merged_id(name) for each in inputs for name in each.data.classes}
    for old_name in sorted(class_map.keys() - {*names, *qualified_names}):
        # With hundreds of classes, one that differs only in case would not be among those listed.
        similar_names = [name for name in names if normalize_name(name) == normalize_name(old_name)]
        listed_names = ", ".join(map(repr, similar_names or names[:_MAX_LISTED_CLASSES]))
        raise UsageError(f"--class-map renames {old_name!r}, but no dataset has that class. They have: {listed_names}.")


def _check_spellings(inputs: Sequence[MergeInput], name_maps: Sequence[Mapping[str, str]]) -> None:
    """Refuse to make two classes of `NonFight` in one input and `non-fight` in another."""
    spellings = defaultdict(set)
    for name_map in name_maps:
        for name in name_map.values():
            spellings[normalize_name(name) or name].add(name)
    for merge_input, name_map in zip(inputs, name_maps, strict=True):
        for old_name, name in name_map.items():
            similar_names = spellings[normalize_name(name) or name]
            # An input that has all the spellings shows that they are different classes, as "C" and "C#" are.
            if len(similar_names) > 1 and not any(similar_names <= set(other.values()) for other in name_maps):
                other_name = min(similar_names - {name})
                raise UsageError(
                    f"The class {name!r} of {merge_input.name} differs from {other_name!r} only in case or "
                    f"punctuation. Join them with --class-map '{old_name}={other_name}', or give one another name."
                )


def _get_mirrored_classes(inputs: Sequence[MergeInput], name_maps: Sequence[Mapping[str, str]]) -> dict[str, set[str]]:
    """The classes that mirroring turns each merged class into, according to any of the inputs."""
    mirrored_classes = defaultdict(set)
    for merge_input, name_map in zip(inputs, name_maps, strict=True):
        swaps: dict[str, str] = {}
        for first, second in merge_input.data.description["flip_pairs"]:
            swaps |= {first: second, second: first}
        for old_name, name in name_map.items():
            mirrored_classes[name].add(name_map[swaps.get(old_name, old_name)])
    return mirrored_classes


def _find_flip_conflict(inputs: Sequence[MergeInput], name_maps: Sequence[Mapping[str, str]]) -> str | None:
    """The reason why mirroring is not safe for the merged dataset, if there is one."""
    for merge_input in inputs:
        if not merge_input.data.description["flip"]:
            return f"it is off in {merge_input.name}"
    for name, mirrored_names in _get_mirrored_classes(inputs, name_maps).items():
        if len(mirrored_names) > 1:
            return f"it would turn clips of {name!r} into {' or '.join(map(repr, sorted(mirrored_names)))}"
    return None


def _list_flip_pairs(
    inputs: Sequence[MergeInput], name_maps: Sequence[Mapping[str, str]]
) -> tuple[tuple[str, str], ...]:
    """The pairs of classes that all inputs agree to swap. They apply also if the user turns mirroring on."""
    mirrored_classes = _get_mirrored_classes(inputs, name_maps)
    return tuple(
        (name, other_name)
        for name, other_names in sorted(mirrored_classes.items())
        for other_name in other_names
        if name < other_name and other_names == {other_name} and mirrored_classes[other_name] == {name}
    )
