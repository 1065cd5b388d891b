"""Export a dataset as frame directories and list files, in the format that TSM and MMAction2 read."""

import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from joblib import cpu_count

from vidprep.dataset import Clip, Dataset, ensure_dataset, get_sample_key
from vidprep.errors import UsageError, translate_os_errors
from vidprep.manifests import write_table
from vidprep.progress import track_progress
from vidprep.storage import parse_local_path

FRAME_NAME_FORMAT = "img_{:05}.jpg"
# TSM's loader silently drops clips with fewer frames.
TSM_MIN_FRAMES = 3
_FRAMES_PER_READ = 256
_WINDOWS_DEVICE_NAME_PATTERN = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)")
_MAX_DIRECTORY_NAME_LENGTH = 100


@dataclass(frozen=True)
class ExportResult:
    """What `export_dataset` wrote.

    Attributes:
        directory: The output directory.
        list_files: One list file for each split that has clips, such as `train.txt`, sorted by name.
        short_clip_ids: The ids of the exported clips that have fewer than 3 frames, which TSM's loader drops.
    """

    directory: Path
    list_files: tuple[Path, ...]
    short_clip_ids: tuple[str, ...]


@translate_os_errors()
def export_dataset(
    data: Dataset | str | os.PathLike[str],
    *,
    output_directory: str | os.PathLike[str] | None = None,
    protocol: str | None = None,
    progress: bool = False,
) -> ExportResult:
    """Export the clips of one protocol as JPEG files, with the list files that TSM and MMAction2 read.

    The frames of each clip are `frames/DIRECTORY/img_00001.jpg` and so on. Each split has a list file, such as
    `train.txt`, with one line of `DIRECTORY FRAME_COUNT LABEL` for each clip. `classes.txt` has the class names in
    label order, and `folders.csv` maps each clip id to its directory. `metadata.csv` has any metadata columns. If the
    export fails, no partial output remains.

    Args:
        data: An open dataset, or its path or URL.
        output_directory: A new or empty directory. The default is `NAME-frames` in the current directory, where `NAME`
            is the name of the dataset's directory.
        protocol: The protocol whose splits are exported. The default is the dataset's default protocol.
        progress: Whether to show a progress bar, if standard error is a terminal.

    Returns:
        The output directory, the list files, and the ids of the clips that are too short for TSM's loader.

    Raises:
        UsageError: There is no such dataset or protocol, or `output_directory` is not empty or not writable.
        CorruptDataError: A file of the dataset is missing or corrupt.
        NetworkError: A dataset at a URL cannot be reached.
        ResourceError: The disk is full.
    """
    dataset = ensure_dataset(data)
    directory = Path(f"{dataset.name}-frames") if output_directory is None else parse_local_path(output_directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UsageError(f"The output directory {directory} is not empty. Choose a new or empty one with --out.")
    splits = dataset.splits(protocol)
    if not splits:
        raise UsageError(
            f"No clip of {dataset.path} is in a split, so there is nothing to export. Give the clips labels."
        )
    clip_by_row = {row: clip for row, clip in enumerate(dataset.clips()) if clip.id in splits}
    clips = list(clip_by_row.values())
    directory_by_id = _create_directory_names(clip.id for clip in clips)

    parent_directory = directory.absolute().parent
    parent_directory.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=".vidprep-export-", dir=parent_directory))
    # `mkdtemp` makes a directory private to the user, whereas its subdirectory gets the usual permissions.
    staging_directory = temporary_directory / "export"
    try:
        _write_frames(dataset, clip_by_row, directory_by_id, staging_directory / "frames", progress)
        list_names = _write_split_lists(clips, splits, directory_by_id, staging_directory)
        class_lines = (" ".join(name.split()) + "\n" for name in dataset.classes)
        (staging_directory / "classes.txt").write_text("".join(class_lines), "utf-8", newline="\n")
        (staging_directory / "folders.csv").write_bytes(write_table(("id", "folder"), directory_by_id.items()))
        if dataset.metadata_columns:
            rows = ((clip.id, *clip.metadata.values()) for clip in clips)
            (staging_directory / "metadata.csv").write_bytes(write_table(("id", *dataset.metadata_columns), rows))
        if directory.exists():
            directory.rmdir()  # Windows cannot rename onto a directory, even an empty one.
        staging_directory.replace(directory)
    finally:
        shutil.rmtree(temporary_directory)
    return ExportResult(
        directory=directory,
        list_files=tuple(directory / name for name in list_names),
        short_clip_ids=tuple(clip.id for clip in clips if clip.num_frames < TSM_MIN_FRAMES),
    )


def _write_frames(
    dataset: Dataset,
    clip_by_row: Mapping[int, Clip],
    directory_by_id: Mapping[str, str],
    frames_directory: Path,
    progress: bool,
) -> None:
    def write_clip(row: int) -> None:
        clip = clip_by_row[row]
        clip_directory = frames_directory / directory_by_id[clip.id]
        clip_directory.mkdir(parents=True, exist_ok=True)
        for start in range(0, clip.num_frames, _FRAMES_PER_READ):
            frame_indices = range(start, min(start + _FRAMES_PER_READ, clip.num_frames))
            for frame_number, jpeg in enumerate(dataset.read_jpegs(row, frame_indices), start + 1):
                (clip_directory / FRAME_NAME_FORMAT.format(frame_number)).write_bytes(jpeg)

    executor = ThreadPoolExecutor(cpu_count())
    try:
        results = executor.map(write_clip, clip_by_row)
        # Iterating raises any exception from a thread.
        for _ in track_progress(results, "Exporting", unit="clip", total=len(clip_by_row), enabled=progress):
            pass
    finally:
        executor.shutdown(cancel_futures=True)


def _write_split_lists(
    clips: Iterable[Clip], splits: Mapping[str, str], directory_by_id: Mapping[str, str], output_directory: Path
) -> list[str]:
    """Write one list file for each split, and return their sorted names."""
    lines_by_file_name: dict[str, list[str]] = {}
    for clip in clips:
        lines = lines_by_file_name.setdefault(f"{splits[clip.id]}.txt", [])
        lines.append(f"{directory_by_id[clip.id]} {clip.num_frames} {clip.label}\n")
    for file_name, lines in lines_by_file_name.items():
        (output_directory / file_name).write_text("".join(lines), "utf-8", newline="\n")
    return sorted(lines_by_file_name)


def _create_directory_names(ids: Iterable[str]) -> dict[str, str]:
    """Map clip ids to relative paths. A hash is appended to an id that was changed, or that collides by case."""
    sanitized_paths = {clip_id: "/".join(map(_sanitize_name, clip_id.split("/"))) for clip_id in ids}
    path_counts = Counter(path.lower() for path in sanitized_paths.values())
    directory_by_id = {}
    for clip_id, path in sanitized_paths.items():
        is_unique = path == clip_id and path_counts[path.lower()] == 1
        directory_by_id[clip_id] = path if is_unique else f"{path}_{get_sample_key(clip_id)[:8]}"
    return directory_by_id


def _sanitize_name(name: str) -> str:
    """List files are split at spaces, and file systems restrict the characters and the length of a name."""
    if _WINDOWS_DEVICE_NAME_PATTERN.match(name):
        name = f"_{name}"
    # Windows drops a final dot.
    return re.sub(r"[^\w@+.-]|^\.|\.$", "_", name[:_MAX_DIRECTORY_NAME_LENGTH], flags=re.ASCII) or "_"
