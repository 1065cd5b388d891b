"""Check every stored byte of a dataset."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from vidprep.dataset.description import (
    REPAIR_ADVICE,
    ContentMismatch,
    FileRecord,
    format_content_mismatch,
    list_immutable_files,
    summarize_content_mismatch,
)
from vidprep.dataset.reader import Dataset, ensure_dataset
from vidprep.errors import CorruptDataError, UsageError, VidprepError, translate_os_errors
from vidprep.progress import track_progress
from vidprep.storage import PathOrUrl
from vidprep.threads import map_in_threads

_THREAD_COUNT = 8


@dataclass(frozen=True)
class Verification:
    """The result of `verify_dataset` for an intact dataset.

    Attributes:
        path: The dataset's path or URL.
        clip_count: How many clips were checked.
        shard_count: How many shards were checked.
        messages: Other things that the user should know, such as that a manifest describes other source files.
    """

    path: str
    clip_count: int
    shard_count: int
    messages: Sequence[str] = ()


@translate_os_errors()
def verify_dataset(data: PathOrUrl | Dataset, *, progress: bool = False) -> Verification:
    """Check every byte of a built dataset against its checksums, as `vidprep verify` does.

    Args:
        data: The dataset, or its path or URL.
        progress: Show a progress bar on a terminal.

    Raises:
        CorruptDataError: Something is damaged. The message names each damaged file and clip.
    """
    dataset = ensure_dataset(data)  # This checks dataset.json and the index.
    if faults := [*_find_manifest_faults(dataset), *_find_data_faults(dataset, progress)]:
        raise CorruptDataError("\n".join([f"{dataset.path} is damaged:", *faults, REPAIR_ADVICE]))
    messages = tuple(map(format_content_mismatch, _find_content_mismatches(dataset)))
    return Verification(str(dataset.path), len(dataset), len(dataset.description["shards"]), messages)


def find_corrupt_files(dataset: Dataset, files: Sequence[FileRecord], progress: bool) -> dict[str, str]:
    """The fault of each file that differs from what was written, by path."""
    results = map_in_threads(partial(_find_file_fault, dataset), files, _THREAD_COUNT)
    tracked_results = track_progress(results, "Checking", unit="file", total=len(files), enabled=progress)
    return {file["path"]: fault for file, fault in tracked_results if fault}


def _find_file_fault(dataset: Dataset, file: FileRecord) -> str | None:
    try:
        with dataset.open_file(file) as stream:
            sha256 = hashlib.file_digest(cast(Any, stream), "sha256").hexdigest()
            size = stream.tell()
    except CorruptDataError as error:
        return _get_cause(error)
    if size != file["size"]:
        return f"it has {size:,} bytes, not {file['size']:,}"
    return None if sha256 == file["sha256"] else "wrong checksum"


def _find_manifest_faults(dataset: Dataset) -> Iterator[str]:
    for protocol in dataset.protocols:
        try:
            dataset.resolve_protocol(protocol)
        except (CorruptDataError, UsageError) as error:  # A manifest that no longer parses raises the second.
            yield str(error)


def _find_content_mismatches(dataset: Dataset) -> Iterator[ContentMismatch]:
    """Those that the build recorded, and those of manifests that were copied into the dataset since."""
    yield from dataset.description.get("content_mismatches", [])
    for protocol in dataset.protocols:
        rows = dataset.read_replaced_manifest(protocol)
        if rows and (mismatch := summarize_content_mismatch(f"{protocol}.csv", rows, dataset.index.get_contents())):
            yield mismatch


def _find_data_faults(dataset: Dataset, progress: bool) -> Iterator[str]:
    shards = dataset.description["shards"]
    shard_indices = {shard["path"]: shard_index for shard_index, shard in enumerate(shards)}
    files = [file for file in list_immutable_files(dataset.description) if file != dataset.description["index"]]
    for path, fault in find_corrupt_files(dataset, files, progress).items():
        yield f"{path}: {fault}"
        if path in shard_indices:
            yield from _find_clip_faults(dataset, shard_indices[path])


def _find_clip_faults(dataset: Dataset, shard_index: int) -> Iterator[str]:
    for row in np.flatnonzero(dataset.index.rows["shard"] == shard_index).tolist():
        try:
            with dataset.open_clip(row) as clip:
                for _ in clip.read_blocks(clip.read_metadata()):
                    pass
        except VidprepError as error:
            yield f"  clip {dataset.index.get_id(row)}: {_get_cause(error)}"


def _get_cause(error: VidprepError) -> str:
    """The fault itself, without the path and the advice that `Dataset` adds."""
    return getattr(error.__cause__, "strerror", None) or str(error.__cause__)
