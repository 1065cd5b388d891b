"""The second step of a build: group the clips, and assign each clip to a split in each protocol."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vidprep.builder.clips import EncodedClips
from vidprep.builder.existing import ExistingOutput
from vidprep.builder.given_manifest import GivenManifest, get_protocol_name
from vidprep.builder.group_column import describe_ungrouped_clips, discard_crossing_protocols, resolve_group_column
from vidprep.builder.request import BuildRequest
from vidprep.builder.split_history import TransferredSplits, transfer_splits, withhold_unlabelled_clips
from vidprep.dataset import ContentMismatch, Description, KnownClip, summarize_content_mismatch
from vidprep.duplicates import DuplicatePair
from vidprep.errors import UsageError
from vidprep.manifests import (
    UNLABELLED,
    Listing,
    Protocol,
    RandomSplit,
    SplitInputs,
    carry_over_protocols,
    draw_protocol,
    keep_groups_together,
    merge_groups,
)


@dataclass(frozen=True)
class SplitAssignment:
    duplicate_pairs: Sequence[DuplicatePair]
    # The classes, and each clip's label and group.
    inputs: SplitInputs
    # The default protocol is first.
    protocols: Mapping[str, Protocol]
    absent_clips: Sequence[KnownClip]
    content_mismatches: Sequence[ContentMismatch] = ()
    # The metadata column whose values are groups too.
    group_by: str | None = None
    messages: Sequence[str] = ()

    @property
    def default_splits(self) -> Mapping[str, str]:
        return next(iter(self.protocols.values())).splits


def assign_splits(
    request: BuildRequest,
    clips: EncodedClips,
    duplicate_pairs: Sequence[DuplicatePair],
    existing: ExistingOutput,
    manifest: GivenManifest | None,
) -> SplitAssignment:
    listing = clips.listing
    # The description of another dataset says nothing about these clips.
    description = (
        existing.description
        if existing.description and existing.description["dataset"] == request.recipe.name
        else None
    )
    metadata = {clip_id: sample.metadata for clip_id, sample in clips.samples.items()}
    inputs = SplitInputs(listing.classes, clips.get_labels(), _group_clips(clips, duplicate_pairs), metadata)
    old_group_by = description.get("group_by") if description else None
    group_by = resolve_group_column(request.group_by, old_group_by, inputs)
    inputs = inputs.merge_groups_by(group_by)

    stored_protocols = existing.protocols or _recover_protocols(existing, description, inputs)
    transferred = _transfer_old_splits(clips, existing, stored_protocols, description, inputs)
    messages = describe_ungrouped_clips(group_by, inputs)
    if group_by and group_by.casefold() != (old_group_by or "").casefold():
        transferred, redraw_messages = discard_crossing_protocols(
            transferred, listing, inputs, group_by, request.overwrite
        )
        messages += redraw_messages
    protocols = _extend_protocols(listing, transferred.protocols, inputs)
    for name in listing.regrouped_protocols:
        stored_splits = stored_protocols[name].splits if name in stored_protocols else {}
        protocols[name] = Protocol(keep_groups_together(protocols[name].splits, inputs.groups, stored_splits))
    old_default = [description["default_protocol"]] if description else []
    default_name = next(name for name in (*old_default, *listing.protocols) if name in protocols)
    if manifest:
        default_name, protocol = _adopt_manifest(manifest, listing, protocols, inputs)
        if not request.overwrite and default_name in existing.protocols:
            _check_no_clip_moves(manifest, default_name, existing.protocols[default_name], protocol)
        protocols[default_name] = protocol
    ordered_names = (default_name, *listing.protocols, *sorted(protocols))
    return SplitAssignment(
        duplicate_pairs,
        inputs,
        {name: protocols[name] for name in ordered_names},
        transferred.absent_clips,
        _find_content_mismatches(clips.get_contents(), existing, manifest),
        group_by,
        messages,
    )


def _transfer_old_splits(
    clips: EncodedClips,
    existing: ExistingOutput,
    stored_protocols: Mapping[str, Protocol],
    description: Description | None,
    inputs: SplitInputs,
) -> TransferredSplits:
    contents = clips.get_contents()
    old_protocols = dict(stored_protocols)
    for name, rule in clips.listing.protocols.items():
        # The sources gave these splits and no longer do, as when a list loses its column `split`.
        if isinstance(rule, RandomSplit) and name in old_protocols and old_protocols[name].rule["kind"] == "published":
            stored_rule = {"kind": "drawn", "shares": dict(rule.shares), "seed": rule.seed}
            old_protocols[name] = Protocol(old_protocols[name].splits, stored_rule)
    absent_clips = description.get("absent_clips", []) if description else []
    transferred = transfer_splits(old_protocols, existing.contents, absent_clips, contents)
    # A published test split may have no labels, and protocols that are derived from it keep its clips.
    published_ids = {
        clip_id for rule in clips.listing.protocols.values() if not isinstance(rule, RandomSplit) for clip_id in rule
    }
    unlabelled_ids = {clip_id for clip_id, label in inputs.labels.items() if label == UNLABELLED} - published_ids
    return withhold_unlabelled_clips(transferred, {clip_id: contents[clip_id] for clip_id in unlabelled_ids})


def _find_content_mismatches(
    contents: Mapping[str, str], existing: ExistingOutput, manifest: GivenManifest | None
) -> list[ContentMismatch]:
    """Without a manifest to compare with, the previous result stays until a stored clip is replaced or dropped."""
    manifests = [manifest] if manifest else []
    if not existing.contents:  # These were copied into the output directory before the first build.
        manifests += existing.manifests
    if not manifests and existing.description and set(existing.contents.values()) <= set(contents.values()):
        return existing.description.get("content_mismatches", [])
    mismatches = (summarize_content_mismatch(manifest.path.name, manifest.rows, contents) for manifest in manifests)
    return [mismatch for mismatch in mismatches if mismatch]


def _group_clips(clips: EncodedClips, duplicate_pairs: Sequence[DuplicatePair]) -> dict[str, str]:
    ids_by_origin = defaultdict(list)
    for sample in clips.samples.values():
        for origin in sample.origins:
            ids_by_origin[origin].append(sample.id)
    return merge_groups(clips.samples, [*ids_by_origin.values(), *((pair.a, pair.b) for pair in duplicate_pairs)])


def _recover_protocols(
    existing: ExistingOutput, description: Description | None, inputs: SplitInputs
) -> dict[str, Protocol]:
    """Without an index, the manifests give the splits, and dataset.json gives the rules if it is intact."""
    summaries = description["protocols"] if description else {}
    protocols = {}
    for manifest in existing.manifests:
        name = manifest.path.stem
        rows = manifest.rows
        if existing.contents:  # An earlier build wrote it, and the user may have changed labels since.
            rows = [row._replace(label="", class_name="") for row in rows]
        splits, unknown_rows = GivenManifest(manifest.path, rows).match_clips(inputs.classes, inputs.labels)
        splits |= {row.id: row.split for row in unknown_rows if row.split and row.id in existing.contents}
        protocols[name] = Protocol(splits, summaries[name]["rule"] if name in summaries else {"kind": "imported"})
    return protocols


def _extend_protocols(
    listing: Listing, old_protocols: Mapping[str, Protocol], inputs: SplitInputs
) -> dict[str, Protocol]:
    """The old protocols with the new clips added, and the recipe's protocols."""
    protocols = carry_over_protocols(old_protocols, inputs)
    for name, rule in listing.protocols.items():
        if not isinstance(rule, RandomSplit):
            protocols[name] = Protocol({clip_id: split for clip_id, split in rule.items() if clip_id in inputs.labels})
        elif name not in protocols:
            protocols[name] = draw_protocol(rule, inputs, {})
        elif protocols[name].rule["kind"] != "drawn":
            protocols[name] = draw_protocol(rule, inputs, protocols[name].splits)
    return protocols


def _adopt_manifest(
    manifest: GivenManifest, listing: Listing, protocols: Mapping[str, Protocol], inputs: SplitInputs
) -> tuple[str, Protocol]:
    """The name and the content of the protocol that `--manifest` makes the default."""
    splits, _ = manifest.match_clips(inputs.classes, inputs.labels)
    name = get_protocol_name(manifest.path)
    for candidate in (name, *listing.protocols):
        if candidate in protocols and protocols[candidate].splits == splits:
            return candidate, protocols[candidate]
    recipe_default, rule = next(iter(listing.protocols.items()))
    if isinstance(rule, RandomSplit):
        # The manifest replaces the random split. Clips that it does not name are assigned in its proportions.
        split_sizes = dict(sorted(Counter(splits.values()).items()))
        return recipe_default, draw_protocol(
            RandomSplit(split_sizes, excluded_ids=manifest.find_excluded_ids(inputs.classes, inputs.labels)),
            inputs,
            splits,
        )
    if name in listing.protocols:  # A published protocol keeps its name.
        name += "-imported"
    return name, Protocol(splits, {"kind": "imported"})


def _check_no_clip_moves(manifest: GivenManifest, name: str, old_protocol: Protocol, new_protocol: Protocol) -> None:
    if any(new_protocol.splits.get(clip_id, split) != split for clip_id, split in old_protocol.splits.items()):
        raise UsageError(
            f"{manifest.path} would move clips between the splits of the protocol {name!r}. Add it under another "
            f"name with `vidprep split DIR --import {manifest.path} --name NAME`, or add --overwrite."
        )
