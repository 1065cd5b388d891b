"""The options of `split_dataset`, and the protocols that they give."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from vidprep.builder.given_manifest import GivenManifest, get_protocol_name
from vidprep.dataset import Dataset
from vidprep.errors import UsageError
from vidprep.manifests import (
    CLEAN_SUFFIX,
    Protocol,
    SplitInputs,
    add_validation_split,
    create_folds,
    create_holdout,
    create_row_error,
    find_column_name,
    select_training_subset,
)

# Searching more ids than this for a similar one would take seconds.
_MAX_SEARCHED_IDS = 20_000


@dataclass(frozen=True)
class SplitRequest:
    test_share: Fraction | None
    val_share: Fraction | None
    fold_count: int | None
    train_fraction: Fraction | None
    manifest_path: Path | None
    # The protocol or family to derive from.
    base_name: str | None
    group_by: str | None
    seed: int
    name: str | None

    def __post_init__(self) -> None:
        is_holdout = self.test_share is not None or (self.val_share is not None and self.fold_count is None)
        other_modes = (self.fold_count, self.train_fraction, self.manifest_path)
        if [is_holdout, *(mode is not None for mode in other_modes)].count(True) != 1:
            raise UsageError(
                "Give one of: --test and/or --val, --folds with or without --val, --train-fraction, --import, "
                "--compare. See vidprep split --help."
            )
        if self.base_name is not None and (self.test_share or self.fold_count is not None or self.manifest_path):
            raise UsageError(f"--protocol {self.base_name} applies only to --train-fraction, or to --val alone.")
        if self.group_by is not None and self.manifest_path:
            raise UsageError(f"--group-by {self.group_by} does not apply to --import, whose file gives every split.")
        if self.fold_count is not None and type(self.fold_count) is not int:
            raise UsageError(f"folds must be an integer of 2 or more, got {self.fold_count!r}.")
        if type(self.seed) is not int:
            raise UsageError(f"seed must be an integer, got {self.seed!r}.")


def read_split_inputs(data: Dataset) -> SplitInputs:
    """`Dataset.get_split_inputs`, with the clips' metadata."""
    clips = data.get_split_inputs()
    if not data.metadata_columns:
        return clips
    return clips._replace(metadata={clip.id: clip.metadata for clip in data.clips()})


def create_protocols(request: SplitRequest, data: Dataset, clips: SplitInputs) -> dict[str, Protocol]:
    if request.manifest_path:
        name = request.name or get_protocol_name(request.manifest_path)
        return {name: _import_manifest(GivenManifest.read(request.manifest_path), clips)}
    column = None if request.group_by is None else _find_group_column(request.group_by, data, clips)
    if request.train_fraction or request.base_name is not None:
        return _derive_protocols(request, data, clips, column)
    protocols = _draw_protocols(request, clips.merge_groups_by(column))
    if column is None:
        return protocols
    return {name: Protocol(each.splits, each.rule | {"group_by": column}) for name, each in protocols.items()}


def describe_empty_cells(protocols: Mapping[str, Protocol], clips: SplitInputs) -> list[str]:
    """Return a message for each column that the protocols group by and that some clips have no value in."""
    messages = []
    for column in sorted({protocol.rule["group_by"] for protocol in protocols.values() if "group_by" in protocol.rule}):
        if empty_ids := clips.labels.keys() - clips.get_group_keys(column).keys():
            messages.append(
                f"{len(empty_ids):,} clips, such as {min(empty_ids)}, have no value in the column {column!r}. "
                "They are grouped only by shared footage and source video."
            )
    return messages


def _find_group_column(name: str, data: Dataset, clips: SplitInputs) -> str:
    column = find_column_name(name, data.metadata_columns, str(data.path))
    group_count = len(set(clips.merge_groups_by(column).groups.values()))
    if not clips.get_group_keys(column):
        raise UsageError(f"The column {column!r} is empty for every clip. Give --group-by another column.")
    if group_count < 2:
        raise UsageError(
            f"--group-by {column} puts all clips in one group: they have one value in that column, or shared footage "
            "links its values. Give another column."
        )
    return column


def _draw_protocols(request: SplitRequest, clips: SplitInputs) -> dict[str, Protocol]:
    seed, val_share = request.seed, request.val_share
    if request.fold_count is None:
        shares = {split: share for split, share in (("val", val_share), ("test", request.test_share)) if share}
        return {request.name or f"seed{seed}": create_holdout(clips, shares, seed)}
    folds = create_folds(clips, request.name or f"seed{seed}-fold", request.fold_count, seed)
    if val_share is None:
        return folds
    return {
        name: Protocol(add_validation_split(fold.splits, clips, val_share, seed), fold.rule | {"val": float(val_share)})
        for name, fold in folds.items()
    }


def _derive_protocols(
    request: SplitRequest, data: Dataset, clips: SplitInputs, column: str | None
) -> dict[str, Protocol]:
    base_name = request.base_name or data.default_protocol
    name = request.name or _create_derived_name(request, base_name)
    members = data.list_family_members(base_name)
    if not members:
        protocols = {name: _derive_protocol(request, data, clips, column, data.resolve_protocol(base_name))}
    else:
        protocols = {}
        for number, member in enumerate(members, 1):
            protocol = _derive_protocol(request, data, clips, column, member)
            protocol.rule |= {"family": name, "folds": len(members)}
            protocols[f"{name}{number}"] = protocol
    for new_name, protocol in protocols.items():
        if new_name == protocol.rule["protocol"].removesuffix(CLEAN_SUFFIX):
            raise UsageError(
                f"The protocol {new_name!r} cannot replace the one that it is derived from. Change --name."
            )
    return protocols


def _create_derived_name(request: SplitRequest, base_name: str) -> str:
    """As in `train25-paper`, `val10-fold` and `train0_5-seed1-clean-paper`."""
    split = "train" if request.train_fraction else "val"
    percentage = 100 * float(request.train_fraction or request.val_share or 0)
    parts = [f"{split}{percentage:.3g}".replace(".", "_")]
    if request.seed:
        parts.append(f"seed{request.seed}")
    if base_name.endswith(CLEAN_SUFFIX):  # A new protocol's name cannot end with it.
        parts.append("clean")
    return "-".join([*parts, base_name.removesuffix(CLEAN_SUFFIX)])


def _derive_protocol(
    request: SplitRequest, data: Dataset, clips: SplitInputs, column: str | None, base_name: str
) -> Protocol:
    splits = data.splits(base_name)
    if "train" not in splits.values():
        raise UsageError(f"The protocol {base_name!r} has no training clips. Name another with --protocol.")
    rule: dict[str, Any] = {"kind": "derived", "protocol": base_name, "seed": request.seed}
    base_rule = data.description["protocols"][base_name.removesuffix(CLEAN_SUFFIX)]["rule"]
    if column := column or base_rule.get("group_by"):
        rule["group_by"] = column
        clips = clips.merge_groups_by(column)
    if request.train_fraction:
        rule["train_fraction"] = float(request.train_fraction)
        return Protocol(select_training_subset(splits, clips, request.train_fraction, request.seed), rule)
    assert request.val_share
    if "val" in splits.values():
        raise UsageError(f"The protocol {base_name!r} has a val split already. Name another with --protocol.")
    rule["val"] = float(request.val_share)
    return Protocol(add_validation_split(splits, clips, request.val_share, request.seed), rule)


def _import_manifest(manifest: GivenManifest, clips: SplitInputs) -> Protocol:
    splits, unknown_rows = manifest.match_clips(clips.classes, clips.labels)
    if not unknown_rows:
        return Protocol(splits, {"kind": "imported"})
    first_row, *other_rows = unknown_rows
    similar_ids = difflib.get_close_matches(first_row.id, list(clips.labels)[:_MAX_SEARCHED_IDS], 1)
    example_id = similar_ids[0] if similar_ids else min(clips.labels)
    faults = [(first_row.line_number, f"there is no clip {first_row.id!r} (ids look like {example_id!r})")]
    faults += [(row.line_number, f"there is no clip {row.id!r}") for row in other_rows]
    raise create_row_error(str(manifest.path), faults)
