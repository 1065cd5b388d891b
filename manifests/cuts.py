"""Plan the clips that a build stores, from a cut list and the timelines of its videos."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from vidprep.errors import Problem, UsageError
from vidprep.manifests.cut_list import CutRow, format_seconds
from vidprep.manifests.lists import normalize_name
from vidprep.manifests.recipe import (
    EIGHTY_TEN_TEN,
    TIME_TOLERANCE_SECONDS,
    Entry,
    Found,
    Listing,
    Options,
    Span,
    Timeline,
    get_given_splits,
)
from vidprep.manifests.tables import RowError, create_row_error
from vidprep.manifests.times import Time

_CUT_SUFFIX = re.compile(r"@[\d.]+-[\d.]+$")
# Less than this would be printed as 0.0 s.
_MIN_REPORTED_UNUSED_SECONDS = Fraction(1, 20)
_MILLISECOND = Fraction(1, 1000)


class LocatedVideo(NamedTuple):
    file: Found
    # The part of its cuts' ids before the `@`.
    id_prefix: str


class _PathMatch(NamedTuple):
    """How well the directories in a row match those of a file. Greater is better."""

    directory_count: int
    # Whether those are all of the file's directories below its source.
    is_full_path: bool


class _Interval(NamedTuple):
    # The row that gives the interval. For background, the video's first row.
    row: CutRow
    label: str
    span: Span
    is_background: bool


class ClipList:
    """The entries that a list's rows define. Several rows may give one clip, if they agree on its label and split."""

    def __init__(self) -> None:
        self.entries: dict[Found, Entry] = {}
        self.row_errors: list[RowError] = []
        # The line number of the first row that gives each clip id, and that clip.
        self._first_definitions: dict[str, tuple[int, Found]] = {}

    def add_entry(self, clip: Found, entry: Entry, line_number: int) -> None:
        if entry.id not in self._first_definitions:
            self._first_definitions[entry.id] = line_number, clip
            self.entries[clip] = entry
            return
        first_line_number, first_clip = self._first_definitions[entry.id]
        first_entry = self.entries[first_clip]
        if (entry.class_name, entry.split) != (first_entry.class_name, first_entry.split):
            noun = "cut" if clip.span else "video"
            self.row_errors.append(
                (line_number, f"it gives the {noun} of line {first_line_number} another label or split")
            )
        metadata = {name: _join_values(value, entry.metadata[name]) for name, value in first_entry.metadata.items()}
        self.entries[first_clip] = first_entry._replace(metadata=metadata)


def _join_values(values: str, new_value: str) -> str:
    """`a; b` and `c` give `a; b; c`. A value that is empty or already there is not added."""
    if not values:
        return new_value
    return values if new_value in ("", values, *values.split("; ")) else f"{values}; {new_value}"


def format_cut_id(id_prefix: str, span: Span) -> str:
    return f"{id_prefix}@{format_seconds(span.start)}-{format_seconds(span.end)}"


def get_cut_suffix(clip_id: str) -> str:
    """`gate@0.000-5.000` gives `@0.000-5.000`. The id of a whole video gives an empty string."""
    match = _CUT_SUFFIX.search(clip_id)
    return match.group() if match else ""


def tile_span(span: Span, clip_seconds: Fraction | None, timeline: Timeline) -> tuple[list[Span], Fraction]:
    """Divide `span` into consecutive clips. Return them, and the seconds in remainders shorter than `clip_seconds`.

    Tiling starts again after each pause, so no clip includes one. A clip that would have no frame is omitted.
    """
    if clip_seconds is None:
        return [span], Fraction(0)
    clips = []
    unused_seconds = Fraction(0)
    for start, end in timeline.split_at_pauses(span):
        clip_count = int((end - start + TIME_TOLERANCE_SECONDS) / clip_seconds)
        unused_seconds += end - start - clip_count * clip_seconds
        clip_index = 0
        while (frame_time := timeline.find_next_frame_time(start + clip_index * clip_seconds)) is not None:
            clip_index = max(clip_index, (frame_time + TIME_TOLERANCE_SECONDS - start) // clip_seconds)
            if clip_index >= clip_count:
                break
            clips.append(Span(start + clip_index * clip_seconds, start + (clip_index + 1) * clip_seconds))
            clip_index += 1
    return clips, unused_seconds


def describe_unused_time(unused_seconds: Fraction) -> list[str]:
    """Return a note on the remainders that tiling dropped, or no note if they are negligible."""
    if unused_seconds < _MIN_REPORTED_UNUSED_SECONDS:
        return []
    return [f"In all, {float(unused_seconds):,.1f} s are in no clip: they are ends shorter than --clip-seconds."]


def create_video_filter(rows: Iterable[CutRow]) -> Callable[[Found], bool]:
    """Return a function that says whether `locate_files` could match a video to one of `rows`."""
    listed_paths = {_reverse_cell_path(row.video) for row in rows}
    listed_prefixes = {path[:length] for path in listed_paths for length in range(1, len(path))}

    def is_listed(video: Found) -> bool:
        return any(
            path in listed_prefixes or any(path[:length] in listed_paths for length in range(1, len(path) + 1))
            for path in _list_reversed_paths(video)
        )

    return is_listed


def _reverse_cell_path(cell: str) -> tuple[str, ...]:
    """`./Day1/gate.mp4` gives `("gate.mp4", "day1")`."""
    *directories, name = cell.casefold().split("/")
    return name, *(directory for directory in reversed(directories) if directory not in ("", ".", ".."))


def _list_reversed_paths(video: Found) -> list[tuple[str, ...]]:
    """Return a video's path below its source in the form of `_reverse_cell_path`, with and without its extension."""
    directories = [directory.casefold() for directory in reversed(video.directories[1:])]
    return [(name, *directories) for name in {video.name.casefold(), video.stem.casefold()}]


def locate_files(rows: Sequence[CutRow], videos: Iterable[Found], list_name: str) -> dict[str, LocatedVideo]:
    """Map each `video` cell to its file, by its name and any directories that the cell gives, ignoring case.

    A cell that matches no file is omitted from the result. One that matches several equally well is an error.
    """
    # A path is a name and the directories above it, innermost first. Many videos may have one name.
    videos_by_path = defaultdict(list)
    videos_by_path_prefix = defaultdict(list)
    for video in videos:
        for path in _list_reversed_paths(video):
            videos_by_path[path].append(video)
            for length in range(1, len(path)):
                videos_by_path_prefix[path[:length]].append(video)
    first_line_numbers = {row.video: row.line_number for row in reversed(rows)}

    video_by_cell = {}
    # If cells spell one video's path in several ways, its ids use the one with the most directories.
    directory_counts: dict[Found, int] = defaultdict(int)
    row_errors: list[RowError] = []
    for cell, line_number in first_line_numbers.items():
        path = _reverse_cell_path(cell)
        directories = list(reversed(path[1:]))
        # The cell may give fewer directories than the video has in the sources, or more.
        candidates = videos_by_path_prefix.get(path, []) + [
            video for length in range(len(path), 0, -1) for video in videos_by_path.get(path[:length], [])
        ]
        matches = [(video, match) for video in candidates if (match := _match_directories(directories, video))]
        if not matches:
            continue
        best_match = max(match for _, match in matches)
        video, *other_videos = (video for video, match in matches if match == best_match)
        if other_videos:
            cause = f"{cell!r} could be {video.path} or {other_videos[0].path}; add its directory or extension"
            row_errors.append((line_number, cause))
        else:
            video_by_cell[cell] = video
            directory_counts[video] = max(directory_counts[video], best_match.directory_count)
    if row_errors:
        raise create_row_error(list_name, row_errors)

    id_prefixes = _create_id_prefixes(directory_counts)
    return {cell: LocatedVideo(video, id_prefixes[video]) for cell, video in video_by_cell.items()}


def _match_directories(directories: Sequence[str], video: Found) -> _PathMatch | None:
    """Compare from the innermost directory outwards, until either path ends. Return None if they differ."""
    video_directories = video.directories[1:]
    for directory, video_directory in zip(reversed(directories), reversed(video_directories), strict=False):
        if directory != video_directory.casefold():
            return None
    directory_count = min(len(directories), len(video_directories))
    return _PathMatch(directory_count, is_full_path=directory_count == len(video_directories))


def _create_id_prefixes(directory_counts: Mapping[Found, int]) -> dict[Found, str]:
    """Join each video's innermost directories and its stem. The extension is added only to make a prefix unique."""
    prefixes = {}
    for video, directory_count in directory_counts.items():
        inner_directories = video.directories[len(video.directories) - directory_count :]
        prefixes[video] = "/".join((*inner_directories, video.stem))
    prefix_counts = Counter(prefixes.values())
    return {video: prefix + video.suffix if prefix_counts[prefix] > 1 else prefix for video, prefix in prefixes.items()}


def plan_cuts(
    rows: Sequence[CutRow],
    located_videos: Mapping[str, LocatedVideo],
    timelines: Mapping[Found, Timeline | str],
    options: Options,
    list_name: str,
    *,
    allows_unlabelled: bool = False,
) -> Listing:
    """Return the clips of a cut list. `timelines` has each video's timeline, or the reason why it is unreadable.

    With `allows_unlabelled` and no background, a row without a label gives unlabelled clips.
    """
    classes, class_by_folded_name = resolve_classes(rows, options, list_name)
    clip_list = ClipList()
    listing = Listing(classes, clip_list.entries, protocols={})
    rows_by_video: dict[LocatedVideo, list[CutRow]] = defaultdict(list)
    for row in rows:
        video = located_videos.get(row.video)
        timeline = timelines[video.file] if video else "not in the sources"
        if video and isinstance(timeline, Timeline):
            rows_by_video[video].append(row)
        else:
            listing.problems.append(Problem(row.video, f"{timeline} ({list_name}, line {row.line_number})"))

    row_errors: list[RowError] = []
    unused_seconds = Fraction(0)
    group_origins = list_group_origins(rows, located_videos)
    for video, video_rows in rows_by_video.items():
        timeline = timelines[video.file]
        assert isinstance(timeline, Timeline)
        origins = (f"video:{video.id_prefix}", *group_origins[video])
        intervals, interval_errors = _list_intervals(video_rows, timeline, options.background, allows_unlabelled)
        row_errors += interval_errors
        for row, label, span, is_background in intervals:
            clip_spans, remainder_seconds = tile_span(span, options.clip_seconds, timeline)
            unused_seconds += remainder_seconds
            class_name = class_by_folded_name[label.casefold()] if label else None
            if not clip_spans and not is_background:
                cause = f"shorter than --clip-seconds ({list_name}, line {row.line_number})"
                listing.problems.append(Problem(format_cut_id(video.id_prefix, span), cause))
            for clip_span in clip_spans:
                clip_id = format_cut_id(video.id_prefix, clip_span)
                entry = Entry(clip_id, class_name, row.split if label else None, origins, row.metadata)
                clip_list.add_entry(video.file._replace(span=clip_span), entry, row.line_number)
    row_errors += clip_list.row_errors
    if row_errors:
        raise create_row_error(list_name, sorted(set(row_errors)))
    listing.protocols["default"] = get_given_splits(listing.entries) or EIGHTY_TEN_TEN
    listing.notes += describe_unused_time(unused_seconds)
    return listing


def list_group_origins(
    rows: Iterable[CutRow], located_videos: Mapping[str, LocatedVideo]
) -> dict[LocatedVideo, tuple[str, ...]]:
    """Return each video's `Entry.origins` for the column `group` of all its rows."""
    origins: dict[LocatedVideo, set[str]] = {video: set() for video in located_videos.values()}
    for row in rows:
        if row.group and row.video in located_videos:
            origins[located_videos[row.video]].add(f"group:{row.group.casefold()}")
    return {video: tuple(sorted(video_origins)) for video, video_origins in origins.items()}


def resolve_classes(rows: Sequence[CutRow], options: Options, list_name: str) -> tuple[list[str], dict[str, str]]:
    """Return the class names in label order, and a map to each from its case-folded form."""
    class_by_folded_name = {name.casefold(): name for name in options.classes or ()}
    if options.background and options.background.casefold() not in class_by_folded_name:
        if options.classes:
            raise UsageError(f"--background is {options.background!r}, which --classes does not name. Add it there.")
        class_by_folded_name[options.background.casefold()] = options.background

    first_spellings = {normalize_name(name): name for name in class_by_folded_name.values()}
    row_errors: list[RowError] = []
    for row in rows:
        if not row.label:
            continue
        if options.classes:
            if row.label.casefold() not in class_by_folded_name:
                row_errors.append((row.line_number, f"its label {row.label!r} is not one of --classes"))
            continue
        first_spelling = first_spellings.setdefault(normalize_name(row.label) or row.label, row.label)
        if row.label == first_spelling:
            class_by_folded_name[row.label.casefold()] = row.label
        else:
            cause = f"{row.label!r} is also spelt {first_spelling!r}; use one spelling, or give --classes"
            row_errors.append((row.line_number, cause))
    if row_errors:
        raise create_row_error(list_name, row_errors)
    return list(options.classes or sorted(class_by_folded_name.values())), class_by_folded_name


def _list_intervals(
    rows: Sequence[CutRow], timeline: Timeline, background: str | None, allows_unlabelled: bool
) -> tuple[list[_Interval], list[RowError]]:
    """Return one video's labelled intervals followed by its background intervals, and the errors in its rows."""
    intervals = []
    row_errors: list[RowError] = []
    for row in rows:
        span = Span(Fraction(0), timeline.duration)
        if row.start and row.end:
            span = Span(_convert_to_seconds(row.start, timeline), _convert_to_seconds(row.end, timeline))
        if not row.label and (background or not allows_unlabelled):
            if not background:
                row_errors.append((row.line_number, "it has no label; give one, or use --background"))
        elif span.end > timeline.duration + timeline.frame_duration or span.start >= timeline.duration:
            end = f"{format_seconds(span.end)} s"
            if row.end and row.end.is_frame_index:
                end = f"frame {row.end.value} ({end})"
            cause = f"it ends at {end}, but {row.video} lasts {format_seconds(timeline.duration)} s"
            row_errors.append((row.line_number, cause))
        else:
            intervals.append(_Interval(row, row.label, span, is_background=False))

    if background:
        first_row = rows[0]
        if conflicting_row := next((row for row in rows if row.split != first_row.split), None):
            cause = f"{conflicting_row.video} is in two splits, so its background would belong to neither"
            row_errors.append((conflicting_row.line_number, cause))
        gaps = _find_gaps([interval.span for interval in intervals], timeline)
        background_row = first_row._replace(metadata=_get_video_metadata(rows))
        intervals += [_Interval(background_row, background, gap, is_background=True) for gap in gaps]
    return intervals, row_errors


def _get_video_metadata(rows: Sequence[CutRow]) -> dict[str, str]:
    """Return the values on which a video's rows agree. If it has rows without a label, only those count."""
    rows = [row for row in rows if not row.label] or rows
    values_by_name = {name: {row.metadata[name] for row in rows} for name in rows[0].metadata}
    return {name: values.pop() if len(values) == 1 else "" for name, values in values_by_name.items()}


def _convert_to_seconds(time: Time, timeline: Timeline) -> Fraction:
    """Convert a frame index to a whole number of milliseconds, so that a clip's id gives its exact interval."""
    if not time.is_frame_index:
        return time.value
    seconds = timeline.get_frame_time(int(time.value))
    if timeline.frame_duration < 2 * _MILLISECOND:  # At such a rate, rounding could select the previous frame.
        return seconds
    # Round down, because a container with millisecond timestamps may store the frame at 66.7 ms as 66 or as 67. A cut
    # from 67 would miss it in the first case, and a cut from 66 includes it in both.
    return math.floor(seconds / _MILLISECOND) * _MILLISECOND


def _find_gaps(spans: Iterable[Span], timeline: Timeline) -> list[Span]:
    """Return the intervals of a video that are at least one frame long and outside all `spans`."""
    gaps = []
    covered_until = Fraction(0)
    for span in [*sorted(spans), Span(timeline.duration, timeline.duration)]:
        if span.start - covered_until >= timeline.frame_duration and timeline.has_frames(
            Span(covered_until, span.start)
        ):
            gaps.append(Span(covered_until, span.start))
        covered_until = max(covered_until, span.end)
    return gaps
