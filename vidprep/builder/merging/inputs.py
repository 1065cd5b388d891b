"""Open and name the datasets to merge, and read their clips."""

import hashlib
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidprep.builder.clips import Sample
from vidprep.builder.tasks import EncodedClip
from vidprep.builder.workspace import Workspace
from vidprep.dataset import (
    DESCRIPTION_NAME,
    Dataset,
    FileRecord,
    MergedSource,
    ensure_dataset,
    list_immutable_files,
    serialize_description,
)
from vidprep.errors import UsageError
from vidprep.manifests import UNLABELLED
from vidprep.progress import track_progress
from vidprep.storage import PathOrUrl
from vidprep.threads import map_in_threads

SOURCE_COLUMN = "source_dataset"
# These may differ, because they change neither the size of the frames nor which of them are stored.
_MIXABLE_SETTINGS = ("quality", "decoder")
_MAX_NAME_LENGTH = 60
_DOWNLOAD_THREAD_COUNT = 4


@dataclass(frozen=True)
class MergeInput:
    # It is unique among the inputs, and is valid as the start of a protocol's name.
    name: str
    data: Dataset
    # The merged name of each of its metadata columns.
    column_names: Mapping[str, str]

    def get_merged_id(self, clip_id: str) -> str:
        return f"{self.name}/{clip_id}"

    def get_group_column(self, protocol: str | None = None) -> str | None:
        """The merged name of the column that a protocol groups by, or else that the build grouped by."""
        description = self.data.description
        rule = description["protocols"][protocol]["rule"] if protocol else {}
        return self.column_names.get(rule.get("group_by") or description.get("group_by", ""))

    def compute_digest(self) -> str:
        """A hash of dataset.json, which has the hashes of all other files."""
        return hashlib.sha256(serialize_description(self.data.description)).hexdigest()[:16]

    def list_sources(self) -> list[MergedSource]:
        """Its entries in `merged_from`. An input that is itself merged has one for each of its own sources."""
        if inner_sources := self.data.description.get("merged_from"):
            return [
                MergedSource(name=self.get_merged_id(source["name"]), dataset=source["dataset"])
                for source in inner_sources
            ]
        return [MergedSource(name=self.name, dataset=self.data.description["dataset"])]


def open_inputs(datasets: Sequence[PathOrUrl | Dataset]) -> list[MergeInput]:
    if not isinstance(datasets, Sequence) or isinstance(datasets, str) or len(datasets) < 2:
        raise UsageError("A merge needs a list of two or more datasets, as in: vidprep merge DIR DIR --out DIR")
    opened_datasets = [ensure_dataset(data) for data in datasets]
    canonical_names = [_get_canonical_name(data) for data in opened_datasets]
    for data, canonical_name in zip(opened_datasets, canonical_names, strict=True):
        if canonical_names.count(canonical_name) > 1:
            raise UsageError(f"The dataset {data.path} is named twice. Name each dataset once.")
    fields = zip(_create_names(opened_datasets), opened_datasets, _map_column_names(opened_datasets), strict=True)
    return [MergeInput(name, data, column_names) for name, data, column_names in fields]


def _get_canonical_name(data: Dataset) -> str:
    return str(data.path.resolve()) if isinstance(data.path, Path) else data.location.get_canonical_name()


def _create_names(datasets: Sequence[Dataset]) -> list[str]:
    """Each dataset's directory name. north/data and south/data give `north-data` and `south-data`."""
    paths = [
        data.path.resolve() if isinstance(data.path, Path) and data.name in ("", "..") else data.path
        for data in datasets
    ]
    components = [re.split(r"[/\\]+", str(path).rstrip("/\\")) for path in paths]
    depths = [1] * len(datasets)
    for _ in range(max(map(len, components))):
        names = [_sanitize_name("-".join(parts[-depth:])) for parts, depth in zip(components, depths, strict=True)]
        # Manifests are named after them, and file systems may ignore case.
        name_counts = Counter(name.casefold() for name in names)
        if len(name_counts) == len(names):
            return names
        for index, name in enumerate(names):
            if name_counts[name.casefold()] > 1:
                depths[index] += 1
    raise UsageError(
        f"The directory names of {' and '.join(map(str, paths))} are too similar to identify their clips. Rename one."
    )


def _map_column_names(datasets: Sequence[Dataset]) -> list[dict[str, str]]:
    """`Camera` in one dataset and `camera` in another become one column, with the first spelling."""
    spellings = {SOURCE_COLUMN: SOURCE_COLUMN}
    column_maps = []
    for data in datasets:
        column_map = {}
        # In a dataset that is not itself merged, a column of that name is the user's own.
        used_names = set() if "merged_from" in data.description else {SOURCE_COLUMN}
        for column in data.metadata_columns:
            name = spellings.setdefault(column.casefold(), column)
            while name in used_names:
                name += "_2"
            column_map[column] = name
            used_names.add(name)
        column_maps.append(column_map)
    return column_maps


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^\w-]+", "-", name)[-_MAX_NAME_LENGTH:].strip("-") or "dataset"


def check_settings(inputs: Sequence[MergeInput]) -> list[str]:
    """Refuse inputs whose frames cannot be in one dataset. Return a note for each other setting that differs."""
    notes = []
    all_settings: list[Mapping[str, Any]] = [merge_input.data.description["settings"] for merge_input in inputs]
    for key in sorted({key for settings in all_settings for key in settings}):
        values = [settings.get(key) for settings in all_settings]
        if values.count(values[0]) == len(values):
            continue
        option = f"--{key.replace('_', '-')}"
        listed_values = ", ".join(
            f"{'none' if value is None else value} in {merge_input.name}"
            for merge_input, value in zip(inputs, values, strict=True)
        )
        if key not in _MIXABLE_SETTINGS:
            raise UsageError(
                f"The datasets differ in {option}: {listed_values}. A dataset has one value, and a merge does not "
                f"encode. Build them with the same {option}."
            )
        notes.append(f"The clips differ in {option}: {listed_values}.")
    return notes


def open_local_copy(merge_input: MergeInput, workspace: Workspace, progress: bool) -> Dataset:
    """A remote dataset is downloaded, without its manifests. A run that stopped leaves its files for the next one."""
    data = merge_input.data
    if not data.is_remote:
        return data
    directory = workspace.staging_directory / merge_input.compute_digest()

    def download_file(file: FileRecord) -> None:
        path = directory / file["path"]
        if path.exists() and _compute_file_hash(path) == file["sha256"]:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with data.open_file(file) as remote_file, path.open("wb") as local_file:
            shutil.copyfileobj(remote_file, local_file)

    files = list_immutable_files(data.description)
    downloads = map_in_threads(download_file, files, _DOWNLOAD_THREAD_COUNT)
    for _ in track_progress(downloads, "Downloading", unit="file", total=len(files), enabled=progress):
        pass
    (directory / DESCRIPTION_NAME).write_bytes(serialize_description(data.description))
    return Dataset(directory)


def _compute_file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_samples(merge_input: MergeInput, local_copy: Dataset, merged_labels: Sequence[int]) -> Iterator[Sample]:
    """`merged_labels` has the new label for each of the input's."""
    shard_paths = [Path(local_copy.path, shard["path"]) for shard in local_copy.description["shards"]]
    for row, clip in enumerate(local_copy.clips()):
        with local_copy.open_clip(row) as stored_clip:
            stored_metadata = stored_clip.read_metadata()
        shard_path = shard_paths[local_copy.index.get_row(row).shard]
        metadata = {merge_input.column_names[column]: value for column, value in clip.metadata.items()}
        inner_source = metadata.get(SOURCE_COLUMN)
        metadata[SOURCE_COLUMN] = merge_input.get_merged_id(inner_source) if inner_source else merge_input.name
        yield Sample(
            id=merge_input.get_merged_id(clip.id),
            label=UNLABELLED if clip.label == UNLABELLED else merged_labels[clip.label],
            source_name=stored_metadata["name"],
            digest=stored_metadata["source_sha256"],
            origins=(merge_input.get_merged_id(clip.group),),
            encoded=EncodedClip.from_metadata(shard_path, stored_clip.extent, stored_metadata),
            metadata=metadata,
        )
