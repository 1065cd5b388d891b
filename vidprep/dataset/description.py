"""dataset.json: what a built dataset holds. Writing it commits a build."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NotRequired, TypedDict, cast, get_args, get_origin, get_type_hints, is_typeddict

from vidprep.errors import CorruptDataError, UsageError, check_format_version, translate_os_errors
from vidprep.manifests import ManifestRow, Summary, find_content_mismatches
from vidprep.storage import Location, PathOrUrl, Store, open_store

FORMAT, FORMAT_VERSION = "vidprep-dataset", 1
DESCRIPTION_NAME = "dataset.json"
WORK_DIRECTORY = ".vidprep-build"
# A merge keeps its unfinished work in this subdirectory of `WORK_DIRECTORY`.
MERGE_WORKSPACE_KEY = "merge"
# While this file exists, the manifests may be newer than dataset.json.
COMMIT_MARKER = f"{WORK_DIRECTORY}/committing"
REPAIR_ADVICE = "Run the `vidprep build` command again to repair it."
# Every path that a description may give for a file. None of them leads out of the dataset's directory.
DATASET_FILE_PATTERN = re.compile(
    r"shards/[a-z]+-\d{5,}-[0-9a-f]{12}\.tar|index-[0-9a-f]{12}\.npz|metadata-[0-9a-f]{12}\.json"
    r"|manifests/\w[\w-]*\.csv|(duplicates|cuts)\.csv"
)
_MAX_SUGGESTED_DIRECTORIES = 5


class FileRecord(TypedDict):
    path: str
    size: int
    sha256: str


class ProtocolSummary(Summary):
    manifest: FileRecord


class MetadataSummary(TypedDict):
    columns: list[str]
    file: FileRecord


class ContentMismatch(TypedDict):
    """A manifest gave the splits of clips that have the ids of this dataset's clips, but other source files."""

    manifest: str
    clips: int
    example: str


class MergedSource(TypedDict):
    """One of the datasets in a merged one."""

    # The ids of its clips start with this and a slash.
    name: str
    # Its recipe's name.
    dataset: str


class KnownClip(TypedDict):
    id: str
    # As in `Clip.content`.
    content: str
    # By protocol.
    splits: dict[str, str]


class Description(TypedDict):
    """The contents of `dataset.json`. docs/format.md describes each key."""

    format: str
    format_version: int
    dataset: str
    classes: list[str]
    flip: bool
    flip_pairs: list[list[str]]
    settings: dict[str, Any]
    libraries: dict[str, str]
    clips: int
    frames: int
    # The number of pairs of clips that share footage, by kind, and the pairs whose labels differ.
    duplicates: dict[str, int]
    label_conflicts: list[list[str]]
    notes: list[str]
    left_out: list[dict[str, str]]
    # duplicates.csv, then cuts.csv if there is one.
    tables: list[FileRecord]
    shards: list[FileRecord]
    default_protocol: str
    protocols: dict[str, ProtocolSummary]
    index: FileRecord
    # Clips that an earlier build had. If they return, they get these splits again.
    absent_clips: NotRequired[list[KnownClip]]
    # The further columns of the user's list.
    metadata: NotRequired[MetadataSummary]
    # The metadata column whose values group the clips.
    group_by: NotRequired[str]
    content_mismatches: NotRequired[list[ContentMismatch]]
    # For a merged dataset: its sources, and a hash of them and of the class map.
    merged_from: NotRequired[list[MergedSource]]
    merge_digest: NotRequired[str]


@translate_os_errors()
def describe_dataset(path: PathOrUrl) -> Description:
    """Read a built dataset's classes, splits and settings without opening its index, as `vidprep info` does.

    Args:
        path: The dataset's directory or URL.

    Returns:
        The contents of its `dataset.json`.

    Raises:
        UsageError: There is no dataset at `path`.
        CorruptDataError: `dataset.json` is damaged.
    """
    return read_description(open_store(path))


def read_description(store: Store) -> Description:
    file = store.root / DESCRIPTION_NAME
    try:
        fields = _parse_json(store.read_file(DESCRIPTION_NAME, lambda data: _has_valid_checksum(_parse_json(data))))
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise UsageError(_explain_missing_description(store.root)) from None
    if fields.get("format") != FORMAT:
        if not store.root.is_remote and has_build_output(store.root):
            raise CorruptDataError(f"{file} is damaged. {REPAIR_ADVICE}")
        raise UsageError(f"{file} was not written by vidprep. Name a directory that `vidprep build` made.")
    if isinstance(format_version := fields.get("format_version"), int):
        check_format_version(store.root, format_version, FORMAT_VERSION)
    if not _has_valid_checksum(fields):
        raise CorruptDataError(f"{file} is damaged or was edited. {REPAIR_ADVICE}")
    del fields["checksum"]
    return _validate_description(fields, file)


def serialize_description(description: Description) -> bytes:
    fields = {**description, "checksum": _compute_checksum(description)}
    return json.dumps(fields, indent=1, ensure_ascii=False).encode() + b"\n"


def create_file_record(path_template: str, data: bytes) -> FileRecord:
    """`{}` in `path_template` is replaced by the start of the data's hash."""
    sha256 = hashlib.sha256(data).hexdigest()
    return FileRecord(path=path_template.format(sha256[:12]), size=len(data), sha256=sha256)


def matches_checksum(file: FileRecord, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == file["sha256"]


def list_immutable_files(description: Description) -> list[FileRecord]:
    """The files whose bytes are fixed. A manifest may be saved again, as long as its rows stay the same."""
    metadata_files = [description["metadata"]["file"]] if "metadata" in description else []
    return [description["index"], *metadata_files, *description["tables"], *description["shards"]]


def list_all_paths(description: Description) -> set[str]:
    manifests = [protocol["manifest"] for protocol in description["protocols"].values()]
    return {file["path"] for file in (*list_immutable_files(description), *manifests)}


def summarize_content_mismatch(
    manifest_name: str, rows: Sequence[ManifestRow], contents: Mapping[str, str]
) -> ContentMismatch | None:
    clip_ids = find_content_mismatches(rows, contents)
    return ContentMismatch(manifest=manifest_name, clips=len(clip_ids), example=clip_ids[0]) if clip_ids else None


def format_content_mismatch(mismatch: ContentMismatch) -> str:
    return (
        f"Not the same data: the content of {mismatch['clips']:,} clips, such as {mismatch['example']}, differs from "
        f"what the manifest {mismatch['manifest']} records. Equal fingerprints then mean only equal ids and splits."
    )


def has_build_output(directory: Location) -> bool:
    """Whether vidprep built, or began to build, a dataset in this directory."""
    with suppress(OSError):
        names = directory.list_names()
        return WORK_DIRECTORY in names or bool(_select_hashed_files(directory, names))
    return False


def find_hashed_files(directory: Location) -> list[str]:
    """The paths of the indexes, metadata files and shards in a directory. Their names show that vidprep wrote them."""
    return _select_hashed_files(directory, directory.list_names())


def _select_hashed_files(directory: Location, names: list[str]) -> list[str]:
    paths = [name for name in names if name.startswith(("index-", "metadata-"))]
    if "shards" in names and (shard_directory := directory / "shards").is_directory():
        paths += [f"shards/{name}" for name in shard_directory.list_names()]
    return [path for path in paths if DATASET_FILE_PATTERN.fullmatch(path)]


def _compute_checksum(fields: object) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _has_valid_checksum(fields: dict[str, Any]) -> bool:
    other_fields = {key: value for key, value in fields.items() if key != "checksum"}
    return fields.get("checksum") == _compute_checksum(other_fields)


def _parse_json(data: bytes) -> dict[str, Any]:
    """Empty unless `data` is a JSON object."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _validate_description(fields: dict[str, Any], file: Location) -> Description:
    """Its checksum is correct, so a fault here means that another program wrote the file."""
    description = cast(Description, fields)
    if not _has_type(fields, Description) or description["default_protocol"] not in description["protocols"]:
        raise UsageError(f"{file} lacks a field, or has one of the wrong type. Build it again.")
    for path in list_all_paths(description):
        if not DATASET_FILE_PATTERN.fullmatch(path):
            raise UsageError(f"{file} points to {path!r}, which is no file of a dataset. Build it again.")
    if not all(re.fullmatch(r"[0-9a-f]{64}", shard["sha256"]) for shard in description["shards"]):
        raise UsageError(f"{file} has a shard checksum that is not a SHA-256. Build it again.")
    return description


def _has_type(value: Any, annotation: Any) -> bool:
    """pydantic could check this, but importing it would double the time of `vidprep info`."""
    if is_typeddict(annotation):
        if not isinstance(value, dict) or not annotation.__required_keys__ <= value.keys():
            return False
        return all(_has_type(value[key], field) for key, field in get_type_hints(annotation).items() if key in value)
    container_type = get_origin(annotation)
    if container_type in (list, dict):
        items = value.values() if isinstance(value, dict) else value
        return isinstance(value, container_type) and all(_has_type(item, get_args(annotation)[-1]) for item in items)
    return annotation is Any or isinstance(value, annotation)


def _explain_missing_description(root: Location) -> str:
    directory = root.local_path
    if directory is None:
        return f"There is no dataset at {root}. The address must be that of the directory with {DESCRIPTION_NAME}."
    if not directory.exists():
        return f"There is no dataset in {directory}, which does not exist. Make one with `vidprep build`."
    if (directory / WORK_DIRECTORY).is_dir():
        command = "merge" if (directory / WORK_DIRECTORY / MERGE_WORKSPACE_KEY).is_dir() else "build"
        return f"The {command} in {directory} is unfinished. Run the same `vidprep {command}` command to finish it."
    if any(directory.glob("index-*.npz")):
        return f"{directory / DESCRIPTION_NAME} is missing. {REPAIR_ADVICE}"
    datasets_inside = sorted(str(file.parent) for file in directory.glob(f"*/{DESCRIPTION_NAME}"))
    if datasets_inside:
        suggestions = " or ".join(datasets_inside[:_MAX_SUGGESTED_DIRECTORIES])
        return f"There is no dataset in {directory}. Did you mean {suggestions}?"
    return f"There is no dataset in {directory}. Make one with `vidprep build`."
