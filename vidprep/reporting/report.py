"""Write a self-contained HTML report on a dataset, or on a model's mistakes."""

import base64
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from vidprep.dataset import Clip, Dataset, ensure_dataset, get_sample_key, list_immutable_files
from vidprep.errors import translate_os_errors
from vidprep.manifests import RECIPES, UNLABELLED, UNLABELLED_NAME, read_table
from vidprep.reporting.run_report import render_run_report
from vidprep.reporting.summary import format_size
from vidprep.reporting.templates import render_template
from vidprep.storage import parse_local_path

_DEFAULT_FILE_NAME = "report.html"
# These limits keep the page to a few megabytes, however large the dataset is.
_MAX_SAMPLES = 48
_MAX_SAMPLES_PER_CLASS = 4
_MAX_PAIRS = 60
_MAX_LEFT_OUT_ITEMS = 500
_MAX_HISTOGRAM_ROWS = 12

_FRAMES_PER_SAMPLE = 5
_FRAMES_PER_PAIRED_CLIP = 4
_THUMBNAIL_HEIGHT = 96
_MAX_THUMBNAIL_WIDTH = 3 * _THUMBNAIL_HEIGHT


class _Figure(NamedTuple):
    """A row of thumbnails from one clip, and its caption."""

    clip_id: str
    class_name: str
    split: str
    image_url: str


@translate_os_errors()
def write_report(
    data: Dataset | str | os.PathLike[str],
    *,
    run: str | os.PathLike[str] | None = None,
    output_path: str | os.PathLike[str] | None = None,
) -> Path:
    """Write one HTML page on a dataset: class balance, fingerprints, clip sizes, sample frames and shared footage.

    With `run`, the page is on a model's mistakes instead: the most confident ones as videos, a confusion matrix that
    filters them, scores by class, group and metadata column, and ROC and calibration plots. This imports no torch.

    Either page embeds all that it shows, so it can be opened offline or sent as one file.

    Args:
        data: An open dataset, or its path or URL.
        run: The directory of a finished run or family of folds, or one that `eval` wrote.
        output_path: The file to write. An existing file is replaced. The default is `report.html` in `run`.
            Without `run`, it is in the dataset's directory, or in the current directory if the dataset is at a URL.

    Returns:
        The path of the page.

    Raises:
        UsageError: There is no such dataset, `output_path` is not writable, or `run` has no scores or belongs to
            other data.
        CorruptDataError: A file of the dataset or of `run` is missing or corrupt.
        NetworkError: A dataset at a URL cannot be reached.
        ResourceError: The disk is full.
    """
    dataset = ensure_dataset(data)
    run_directory = None if run is None else parse_local_path(run).expanduser()
    if output_path is not None:
        path = parse_local_path(output_path)
    elif run_directory is not None:
        path = run_directory / _DEFAULT_FILE_NAME
    elif dataset.is_remote:
        path = Path(_DEFAULT_FILE_NAME)
    else:  # A relative path stays relative.
        path = Path(data.path if isinstance(data, Dataset) else data, _DEFAULT_FILE_NAME)
    path = path.expanduser()
    page = _render_report(dataset) if run_directory is None else render_run_report(dataset, run_directory)
    path.write_text(page, "utf-8")
    return path


def _render_report(dataset: Dataset) -> str:
    description = dataset.description
    clips = dataset.clips()
    clip_by_id = {clip.id: clip for clip in clips}
    splits = dataset.splits()

    def create_figure(clip: Clip, start_frame: int, frame_count: int, thumbnail_count: int) -> _Figure:
        last_frame = min(start_frame + frame_count, clip.num_frames) - 1
        frame_indices = np.linspace(start_frame, last_frame, thumbnail_count).round().astype(int).tolist()
        return _Figure(
            clip_id=clip.id,
            class_name=UNLABELLED_NAME if clip.label == UNLABELLED else dataset.classes[clip.label],
            split=splits.get(clip.id, "no split"),
            image_url=_encode_thumbnails(dataset.read_frames(clip.id, frame_indices)),
        )

    samples = [create_figure(clip, 0, clip.num_frames, _FRAMES_PER_SAMPLE) for clip in _select_samples(clips)]
    pairs = _read_duplicate_pairs(dataset, splits)
    shown_pairs = []
    for pair in pairs[:_MAX_PAIRS]:
        frame_count = int(pair["frames"])
        figure_a = create_figure(clip_by_id[pair["a"]], int(pair["start_a"]), frame_count, _FRAMES_PER_PAIRED_CLIP)
        figure_b = create_figure(clip_by_id[pair["b"]], int(pair["start_b"]), frame_count, _FRAMES_PER_PAIRED_CLIP)
        shown_pairs.append((pair, figure_a, figure_b))

    return render_template(
        "report.html",
        description=description,
        recipe=RECIPES.get(description["dataset"]),
        name=dataset.name,
        total_size=format_size(sum(file["size"] for file in list_immutable_files(description))),
        length_histogram=_compute_length_histogram(clips),
        size_histogram=_count_most_common(f"{clip.width} x {clip.height}" for clip in clips),
        rate_histogram=_count_most_common(f"{clip.fps:.4g} fps" if clip.fps else "unknown" for clip in clips),
        samples=samples,
        pair_count=len(pairs),
        shown_pairs=shown_pairs,
        shown_left_out=description["left_out"][:_MAX_LEFT_OUT_ITEMS],
    )


def _select_samples(clips: Iterable[Clip]) -> list[Clip]:
    """Select a few clips of each class, in an order that is pseudo-random but the same on every run."""
    clips_by_label = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: get_sample_key(clip.id)):
        clips_by_label[clip.label].append(clip)
    samples_per_class = min(_MAX_SAMPLES_PER_CLASS, max(1, _MAX_SAMPLES // len(clips_by_label)))
    samples = [clip for label in sorted(clips_by_label) for clip in clips_by_label[label][:samples_per_class]]
    return samples[:_MAX_SAMPLES]


def _read_duplicate_pairs(dataset: Dataset, splits: Mapping[str, str]) -> list[dict[str, str]]:
    """Return the rows of duplicates.csv: first those whose labels differ, and then those whose splits differ."""
    duplicates_file, *_ = dataset.description["tables"]
    pairs = [row for _, row in read_table(dataset.read_file(duplicates_file), "duplicates.csv", ("a", "b"))]
    return sorted(pairs, key=lambda pair: (pair["labels"] == "same", splits.get(pair["a"]) == splits.get(pair["b"])))


def _encode_thumbnails(frames: NDArray[np.uint8]) -> str:
    """Return a data URL of one JPEG that shows the [N, H, W, 3] frames side by side."""
    _, height, width, _ = frames.shape
    thumbnail_width = max(1, min(_MAX_THUMBNAIL_WIDTH, width * _THUMBNAIL_HEIGHT // height))
    thumbnail_size = thumbnail_width, _THUMBNAIL_HEIGHT
    image = np.hstack([cv2.resize(frame, thumbnail_size, interpolation=cv2.INTER_AREA) for frame in frames])
    jpeg = simplejpeg.encode_jpeg(image, quality=75, colorsubsampling="420")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def _count_most_common(values: Iterable[str]) -> list[tuple[str, int]]:
    counts = Counter(values).most_common()
    if len(counts) <= _MAX_HISTOGRAM_ROWS:
        return counts
    other_count = sum(count for _, count in counts[_MAX_HISTOGRAM_ROWS:])
    return [*counts[:_MAX_HISTOGRAM_ROWS], ("others", other_count)]


def _compute_length_histogram(clips: Sequence[Clip]) -> list[tuple[str, int]]:
    """Count clips by their number of frames, in logarithmically spaced bins with titles such as `41` or `42-49`."""
    lengths = np.array([clip.num_frames for clip in clips])
    edges = np.unique(np.geomspace(lengths.min(), lengths.max() + 1, _MAX_HISTOGRAM_ROWS + 1).round().astype(int))
    counts, _ = np.histogram(lengths, edges)
    titles = [f"{start}" if end == start + 1 else f"{start}-{end - 1}" for start, end in itertools.pairwise(edges)]
    return list(zip(titles, counts.tolist(), strict=True))
