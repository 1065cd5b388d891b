"""The last step of a build: move the shards into the dataset, and describe it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vidprep.builder.clips import EncodedClips
from vidprep.builder.existing import ExistingOutput
from vidprep.builder.pack import PackedShards
from vidprep.builder.protocols import SplitAssignment
from vidprep.builder.publish import publish_protocols
from vidprep.builder.request import BuildRequest
from vidprep.builder.workspace import Workspace
from vidprep.dataset import (
    FORMAT,
    FORMAT_VERSION,
    MetadataSummary,
    create_file_record,
    create_metadata_columns,
    serialize_metadata_columns,
)
from vidprep.duplicates import serialize_pairs, summarize_pairs


def commit_dataset(
    request: BuildRequest,
    clips: EncodedClips,
    splits: SplitAssignment,
    shards: PackedShards,
    existing: ExistingOutput,
    workspace: Workspace,
    merge_fields: Mapping[str, Any] | None = None,
) -> None:
    """`merge_fields` are the keys of dataset.json that a merge adds or replaces."""
    recipe, listing, labels, pairs = request.recipe, clips.listing, splits.inputs.labels, splits.duplicate_pairs
    (workspace.output_directory / "shards").mkdir(exist_ok=True)
    for shard in shards.files:
        new_shard = workspace.shard_directory / Path(shard["path"]).name
        if new_shard.exists():
            new_shard.replace(workspace.output_directory / shard["path"])
    tables = {"duplicates.csv": serialize_pairs(pairs, labels)}
    if listing.cut_list:
        tables["cuts.csv"] = listing.cut_list
    for path, data in tables.items():
        workspace.write_output_file(path, data)

    previous = existing.dataset
    if previous and not previous.is_outdated and previous.data.description["shards"] == shards.files:
        library_versions = previous.data.description["libraries"]  # They produced the stored bytes.
    else:
        library_versions = request.settings.get_library_versions()
    description: dict[str, Any] = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "dataset": recipe.name,
        "classes": list(listing.classes),
        "flip": recipe.flip,
        "flip_pairs": [list(pair) for pair in recipe.flip_pairs if set(pair) <= set(listing.classes)],
        "settings": request.settings.to_dict(),
        "libraries": library_versions,
        "clips": len(clips.samples),
        "frames": sum(sample.encoded.num_frames for sample in clips.samples.values()),
        **summarize_pairs(pairs, labels),
        "notes": listing.notes,
        "left_out": [{"name": name, "cause": cause} for name, cause in clips.problems],
        "tables": [create_file_record(path, data) for path, data in tables.items()],
        "shards": shards.files,
    }
    description |= merge_fields or {}
    if splits.absent_clips:
        description["absent_clips"] = splits.absent_clips
    if splits.group_by:
        description["group_by"] = splits.group_by
    if splits.content_mismatches:
        description["content_mismatches"] = splits.content_mismatches
    row_metadata = [clips.samples[clip_id].metadata for clip_id in shards.index.iterate_ids()]
    if metadata_summary := write_metadata_file(workspace, row_metadata):
        description["metadata"] = metadata_summary
    if existing.description and "metadata" in existing.description:
        columns = metadata_summary["columns"] if metadata_summary else []
        if removed_columns := [name for name in existing.description["metadata"]["columns"] if name not in columns]:
            workspace.messages.append(
                f"Removed metadata columns, which the list no longer has: {', '.join(removed_columns)}"
            )
    publish_protocols(workspace, description, shards.index, splits.inputs, splits.protocols, existing.description)


def write_metadata_file(workspace: Workspace, row_metadata: Sequence[Mapping[str, str]]) -> MetadataSummary | None:
    """`row_metadata` is in index order. Returns the `metadata` of dataset.json, or None if there are no columns."""
    columns = create_metadata_columns(row_metadata)
    if not columns:
        return None
    data = serialize_metadata_columns(columns)
    file = create_file_record("metadata-{}.json", data)
    workspace.write_output_file(file["path"], data)
    return MetadataSummary(columns=list(columns), file=file)
