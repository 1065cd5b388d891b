"""Join label lists to the videos in the sources."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from vidprep.errors import Problem, UsageError
from vidprep.manifests import cuts
from vidprep.manifests.cut_list import CutRow
from vidprep.manifests.label_list import LabelList, parse_integer
from vidprep.manifests.recipe import (
    EIGHTY_TEN_TEN,
    SPLIT_ALIASES,
    Entry,
    Found,
    Listing,
    Options,
    Timeline,
    get_given_splits,
)
from vidprep.manifests.tables import RowError, create_row_error

_MAX_UNNAMED_CLASS_COUNT = 100_000


class _LocatedList(NamedTuple):
    name: str
    rows: list[CutRow]
    videos: dict[str, cuts.LocatedVideo]


def list_whole_videos(label_lists: Sequence[LabelList], videos: Sequence[Found], options: Options) -> Listing:
    """Each listed video or directory of frames is one clip."""
    located_lists, classes = _locate_lists(label_lists, videos, options)
    class_by_folded_name = {name.casefold(): name for name in classes}
    return _merge_listings(classes, [_list_clips(located, class_by_folded_name) for located in located_lists])


def tile_listed_videos(
    label_lists: Sequence[LabelList], timelines: Mapping[Found, Timeline | str], options: Options
) -> Listing:
    """Each row is a cut that covers its whole video."""
    located_lists, classes = _locate_lists(label_lists, timelines, options)
    options = replace(options, classes=classes)
    listings = [
        cuts.plan_cuts(rows, videos, timelines, options, name, allows_unlabelled=True)
        for name, rows, videos in located_lists
    ]
    return _merge_listings(classes, listings)


def _locate_lists(
    label_lists: Sequence[LabelList], videos: Collection[Found], options: Options
) -> tuple[list[_LocatedList], list[str]]:
    """Return the lists, with class names in place of class numbers, and the classes in label order."""
    located_lists = [_choose_reading(label_list, videos) for label_list in label_lists]
    _check_lists_are_disjoint(located_lists)
    if not options.classes:
        options = replace(options, classes=_list_numbered_classes(label_lists, options.background))
    located_lists = [
        located._replace(rows=_replace_class_numbers(located, label_list.has_header, options))
        for located, label_list in zip(located_lists, label_lists, strict=True)
    ]
    all_rows = [row for located in located_lists for row in located.rows]
    classes, _ = cuts.resolve_classes(all_rows, options, " or ".join(located.name for located in located_lists))
    return located_lists, classes


def _choose_reading(label_list: LabelList, videos: Collection[Found]) -> _LocatedList:
    """Return the reading whose paths name the most videos."""
    name = label_list.name
    readings = [_LocatedList(name, rows, cuts.locate_files(rows, videos, name)) for rows in label_list.readings]

    def count_located_rows(reading: _LocatedList) -> int:
        return sum(row.video in reading.videos for row in reading.rows if row.label)

    best, *others = sorted(readings, key=count_located_rows, reverse=True)
    if others and count_located_rows(best) == count_located_rows(others[0]) > 0:
        raise UsageError(
            f"The lines of {name} could be PATH LABEL or PATH NUM_FRAMES LABEL, because the sources have videos for "
            "both. Use a table with the header video,label."
        )
    return best


def _check_lists_are_disjoint(located_lists: Sequence[_LocatedList]) -> None:
    list_name_by_video: dict[Found, str] = {}
    for name, rows, videos in located_lists:
        files = {row.line_number: videos[row.video].file for row in rows if row.video in videos}
        row_errors = [
            (line_number, f"{file.name} is also in {list_name_by_video[file]}; keep it in one list")
            for line_number, file in files.items()
            if file in list_name_by_video
        ]
        if row_errors:
            raise create_row_error(name, row_errors)
        list_name_by_video |= dict.fromkeys(files.values(), name)


def _list_numbered_classes(label_lists: Sequence[LabelList], background: str | None) -> list[str] | None:
    """Name the classes after their numbers, in numeric order. Return None unless all labels are numbers."""
    labels = {row.label for label_list in label_lists for row in label_list.readings[0] if row.label}
    numbers = {label: number for label in labels if (number := parse_integer(label)) is not None}
    if not labels or len(numbers) < len(labels):
        return None
    if all(label_list.has_header for label_list in label_lists):
        classes = sorted(labels, key=lambda label: (numbers[label], label))
    else:  # Each number stays the clip's label, even if a lower one is unused.
        class_count = min(max(0, *numbers.values()) + 1, _MAX_UNNAMED_CLASS_COUNT)
        classes = list(map(str, range(class_count)))
    return [*classes, background] if background and background not in classes else classes


def _replace_class_numbers(located: _LocatedList, has_header: bool, options: Options) -> list[CutRow]:
    """A table's labels are class numbers only if all of them are integers, and none is the name of a class."""
    classes = options.classes or ()
    labels = {row.label for row in located.rows if row.label}
    has_names = any(parse_integer(label) is None for label in labels) or not labels.isdisjoint(classes)
    if not classes or (has_header and has_names):
        return located.rows
    class_by_number = dict(enumerate(classes, options.first_class_number))
    valid_range = f"{min(class_by_number)} to {max(class_by_number)}"
    row_errors: list[RowError] = [
        (row.line_number, f"its label is {row.label}, but the classes are numbered {valid_range}")
        for row in located.rows
        if row.label and int(row.label) not in class_by_number
    ]
    if row_errors:
        raise create_row_error(located.name, row_errors)
    return [row._replace(label=class_by_number[int(row.label)]) if row.label else row for row in located.rows]


def _list_clips(located: _LocatedList, class_by_folded_name: Mapping[str, str]) -> Listing:
    clip_list = cuts.ClipList()
    problems = []
    group_origins = cuts.list_group_origins(located.rows, located.videos)
    for row in located.rows:
        video = located.videos.get(row.video)
        if video is None:
            problems.append(Problem(row.video, f"not in the sources ({located.name}, line {row.line_number})"))
            continue
        entry = Entry(
            id=video.id_prefix,
            class_name=class_by_folded_name[row.label.casefold()] if row.label else None,
            split=row.split if row.label else None,
            origins=group_origins[video],
            metadata=row.metadata,
            frame_count=row.frame_count,
        )
        clip_list.add_entry(video.file, entry, row.line_number)
    if clip_list.row_errors:
        raise create_row_error(located.name, clip_list.row_errors)
    return Listing([], clip_list.entries, {}, problems)


def _merge_listings(classes: Sequence[str], listings: Sequence[Listing]) -> Listing:
    merged = Listing(classes, entries={}, protocols={})
    for listing in listings:
        merged.entries |= listing.entries
        merged.problems += listing.problems
        merged.notes += listing.notes
    if unlabelled_count := sum(entry.class_name is None for entry in merged.entries.values()):
        merged.notes.append(f"{unlabelled_count:,} clips have no label, so they are in no split.")
    merged.protocols["default"] = get_given_splits(merged.entries) or _get_directory_splits(merged) or EIGHTY_TEN_TEN
    return merged


def _get_directory_splits(listing: Listing) -> dict[str, str]:
    """Return splits only if every labelled clip is below one directory such as `train`, and there are several."""
    splits = {}
    for video, entry in listing.entries.items():
        if entry.class_name is not None:
            names = {SPLIT_ALIASES.get(name.lower()) for name in video.directories[1:] or video.directories}
            directory_splits = [split for split in names if split]
            if len(directory_splits) != 1:
                return {}
            splits[entry.id] = directory_splits[0]
    return splits if len(set(splits.values())) > 1 else {}
