"""Write a dataset's manifests, index and description. Replacing dataset.json commits them."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from vidprep.builder.workspace import Workspace
from vidprep.dataset import (
    COMMIT_MARKER,
    DESCRIPTION_NAME,
    SPLIT_CODES,
    Description,
    FileRecord,
    Index,
    create_file_record,
    find_hashed_files,
    list_all_paths,
    matches_checksum,
    serialize_description,
)
from vidprep.errors import UsageError
from vidprep.manifests import (
    Protocol,
    SplitInputs,
    add_clean_variants,
    find_content_mismatches,
    is_truncated_or_corrupt,
    match_rows,
    read_manifest,
    summarize_protocol,
    write_manifest,
)
from vidprep.storage import LocalLocation


def publish_protocols(
    workspace: Workspace,
    other_fields: Mapping[str, Any],
    index: Index,
    clips: SplitInputs,
    protocols: Mapping[str, Protocol],
    old_description: Description | None,
) -> Description:
    """`other_fields` is the description without its protocols and its index. The first protocol is the default."""
    protocols = add_clean_variants(protocols, clips)
    old_summaries = old_description["protocols"] if old_description else {}
    commit_marker = workspace.output_directory / COMMIT_MARKER
    commit_marker.touch()
    summaries = {}
    contents = index.get_contents()
    for name, protocol in protocols.items():
        old_manifest = old_summaries[name]["manifest"] if name in old_summaries else None
        manifest = _publish_manifest(workspace, name, protocol, clips, contents, old_manifest)
        summaries[name] = {**summarize_protocol(protocol, clips), "manifest": manifest}

    clip_ids = list(index.iterate_ids())
    split_codes = [
        [SPLIT_CODES[protocol.splits.get(clip_id)] for clip_id in clip_ids] for protocol in protocols.values()
    ]
    index_data = replace(index, splits=np.array(split_codes, np.uint8)).to_bytes()
    index_file = create_file_record("index-{}.npz", index_data)
    workspace.write_output_file(index_file["path"], index_data)

    new_fields = {"default_protocol": next(iter(protocols)), "protocols": summaries, "index": index_file}
    description = cast(Description, {**other_fields, **new_fields})
    workspace.write_output_file(DESCRIPTION_NAME, serialize_description(description))
    commit_marker.unlink()
    _remove_unused_files(workspace.output_directory, description, old_description)
    return description


def _publish_manifest(
    workspace: Workspace,
    name: str,
    protocol: Protocol,
    clips: SplitInputs,
    contents: Mapping[str, str],
    old_manifest: FileRecord | None,
) -> FileRecord:
    """A manifest that the user has edited is renamed first, so that the edit is not lost."""
    data = write_manifest(protocol.splits, clips.labels, clips.groups, clips.get_class_name, contents)
    manifest = create_file_record(f"manifests/{name}.csv", data)
    path = workspace.output_directory / manifest["path"]
    existing_data = path.read_bytes() if path.is_file() else b""
    is_unedited = (
        data.startswith(existing_data)
        or is_truncated_or_corrupt(existing_data, data)
        or (old_manifest is not None and matches_checksum(old_manifest, existing_data))
    )
    if not is_unedited:
        existing_splits = _parse_splits(existing_data, manifest["path"], clips)
        has_same_splits = existing_splits == protocol.splits
        if has_same_splits and not find_content_mismatches(read_manifest(existing_data, name), contents):
            return manifest  # It was only saved again, as by a spreadsheet.
        # A manifest that was copied here before the first build has become a part of the protocol.
        is_adopted = not old_manifest and existing_splits and existing_splits.items() <= protocol.splits.items()
        if not is_adopted:
            backup = _rename_to_backup(path)
            workspace.messages.append(
                f"{path} had been edited. It is restored, and the edited file is now {backup.name}."
            )
    workspace.write_output_file(manifest["path"], data)
    return manifest


def _parse_splits(data: bytes, name: str, clips: SplitInputs) -> dict[str, str] | None:
    """None if the manifest is invalid, or names a clip that the dataset lacks."""
    with suppress(UsageError):
        splits, unknown_rows = match_rows(read_manifest(data, name), name, clips.classes, clips.labels)
        return None if unknown_rows else splits
    return None


def _rename_to_backup(path: Path) -> Path:
    candidates = (path.with_suffix(f".edited{number or ''}.csv") for number in itertools.count())
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def _remove_unused_files(directory: Path, description: Description, old_description: Description | None) -> None:
    # A build that was killed may have left files that no description names.
    paths = set(find_hashed_files(LocalLocation(directory)))
    if old_description:
        paths |= list_all_paths(old_description)
    for path in paths - list_all_paths(description):
        (directory / path).unlink(missing_ok=True)
