"""Kinetics-400, -600 and -700: cuts of YouTube videos. The CSV lists give the version, the classes and the splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from vidprep.errors import Problem, UsageError
from vidprep.manifests.lists import normalize_name
from vidprep.manifests.recipe import SPLIT_ALIASES, SPLITS, Entry, Found, Listing, Options, Recipe, get_given_splits
from vidprep.manifests.tables import RowError, clean_cell, create_row_error, read_table

# Each version is named after its number of classes.
_VERSIONS = (400, 600, 700)
_YOUTUBE_ID = r"[0-9A-Za-z_-]{11}"
# Some copies omit the times, and some have two extensions, as in NAME.mp4.webm.
_STEM_PATTERN = re.compile(
    rf"(?P<youtube_id>{_YOUTUBE_ID})(?:_(?P<start>[0-9]{{1,9}})_(?P<end>[0-9]{{1,9}}))?(?:\.\w{{3,4}})?"
)
# 59.0 is 59, but 1.000 may be a thousand.
_TIME_PATTERN = re.compile(r"([0-9]{1,9})(?:[.,]0{1,2})?")
_SPLIT_NAMES = SPLIT_ALIASES | {"validate": "val"}
_LIST_NAMES = (*(f"*{name}.csv" for name in _SPLIT_NAMES), "train.txt", "val.txt")
_LIST_HINT = "Name the official lists of one version with --annotations, as in --annotations k400/annotations."


def _format_id(youtube_id: str, start: str, end: str) -> str:
    return f"{youtube_id}_{int(start):06}_{int(end):06}"


def _read_list(list_name: str, data: bytes) -> list[Entry]:
    try:
        rows = read_table(data, list_name, ("youtube_id", "time_start", "time_end"))
    except UsageError as error:
        raise UsageError(f"{error} {_LIST_HINT}") from None
    name_words = re.findall(r"[a-z]+", list_name.lower())
    named_split = next((word for word in reversed(name_words) if word in _SPLIT_NAMES), "")
    entries = []
    row_errors: list[RowError] = []
    for line_number, cells in rows:
        youtube_id = cells["youtube_id"].strip()
        start, end = (_TIME_PATTERN.fullmatch(cells[column].strip()) for column in ("time_start", "time_end"))
        # Kinetics-600 has a further test list, "holdout", whose clips are stored but are in no split.
        split_name = cells.get("split", "").strip().lower() or named_split
        is_holdout = "holdout" in name_words or "holdout" in split_name
        if not youtube_id:
            row_errors.append((line_number, "its youtube_id is empty"))
        elif not re.fullmatch(_YOUTUBE_ID, youtube_id):
            cause = (
                f"{youtube_id!r} is no YouTube id (a spreadsheet changes ids that start with -, so use the original)"
            )
            row_errors.append((line_number, cause))
        elif not start or not end:
            times = f"{cells['time_start']!r} and {cells['time_end']!r}"
            row_errors.append((line_number, f"time_start and time_end must be whole seconds, got {times}"))
        elif split_name not in _SPLIT_NAMES and not is_holdout:
            row_errors.append((line_number, f"its split is {split_name!r}, not train, val or test"))
        else:
            class_name = clean_cell(cells.get("label", cells.get("class", ""))) or None
            split = None if is_holdout else _SPLIT_NAMES[split_name]
            entries.append(Entry(_format_id(youtube_id, start[1], end[1]), class_name, split, origins=(youtube_id,)))
    if row_errors:
        raise create_row_error(list_name, row_errors)
    return entries


def _read_lists(lists: Mapping[str, bytes]) -> list[Entry]:
    entries = []
    list_by_version = {}
    for list_name, data in sorted(lists.items()):
        list_entries = _read_list(list_name, data)
        class_count = len({entry.class_name for entry in list_entries if entry.class_name})
        for version in _VERSIONS:
            if version == class_count or str(version) in re.findall(r"\d+", list_name):
                list_by_version[version] = list_name
        entries += list_entries
    if len(list_by_version) > 1:
        versions = ", and ".join(f"{name} is of Kinetics-{version}" for version, name in list_by_version.items())
        raise UsageError(f"The lists are of different versions: {versions}. {_LIST_HINT}")
    if not any(entry.class_name for entry in entries):
        raise UsageError(f"No list with labels, such as train.csv or val.csv, is among the sources. {_LIST_HINT}")
    return entries


def _rank_entry(entry: Entry) -> tuple[int, bool, str]:
    """Of several rows for one clip, the lowest is used: held out before training, and labelled before unlabelled."""
    return ("test", "val", "train", None).index(entry.split), entry.class_name is None, entry.class_name or ""


def _is_replacement(clip: Found) -> bool:
    return any("replacement" in directory.lower() for directory in clip.directories)


def _find_candidates(clip: Found, entries_by_video: Mapping[str, Sequence[Entry]]) -> Sequence[Entry]:
    """Return the listed clips that a file could be."""
    match = _STEM_PATTERN.fullmatch(clip.stem)
    if not match:
        return []
    entries = entries_by_video.get(match["youtube_id"], [])
    if match["start"]:
        clip_id = _format_id(match["youtube_id"], match["start"], match["end"])
        exact_entries = [entry for entry in entries if entry.id == clip_id]
        # The publisher's own script matches a replacement by its YouTube id alone.
        if exact_entries or not _is_replacement(clip):
            return exact_entries
    if len(entries) <= 1:
        return entries
    directories = set(map(normalize_name, clip.directories))
    return [
        entry for entry in entries if entry.class_name and normalize_name(entry.class_name) in directories
    ] or entries


def _match_clips(clips: Sequence[Found], listed: Mapping[str, Entry]) -> tuple[dict[Found, Entry], list[Problem]]:
    entries_by_video = defaultdict(list)
    for entry in listed.values():
        (youtube_id,) = entry.origins
        entries_by_video[youtube_id].append(entry)
    entries, problems = {}, []
    for clip in clips:
        candidates = _find_candidates(clip, entries_by_video)
        if len(candidates) == 1:
            entries[clip] = candidates[0]
        elif candidates:
            cause = f"the lists have {len(candidates)} cuts of this video, and its name does not say which it is"
            problems.append(Problem(clip.path, cause))
        else:
            problems.append(Problem(clip.path, "in none of the lists"))
    return entries, problems


def _describe_coverage(listed: Mapping[str, Entry], entries: Mapping[Found, Entry]) -> Iterator[str]:
    listed_counts = Counter(entry.split for entry in listed.values())
    found_counts = Counter(listed[clip_id].split for clip_id in {entry.id for entry in entries.values()})
    if found_counts != listed_counts:
        counts = (
            f"{split} {found_counts[split]:,} of {listed_counts[split]:,}" for split in SPLITS if listed_counts[split]
        )
        yield (
            f"The sources have these listed clips: {', '.join(counts)}. Every copy of Kinetics lacks other clips, so "
            "compare scores only if their fingerprints are equal."
        )


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    rows = _read_lists(options.lists)
    classes = sorted({row.class_name for row in rows if row.class_name})
    listed: dict[str, Entry] = {}
    conflicting_ids = set()
    for row in sorted(rows, key=_rank_entry):
        first_row = listed.setdefault(row.id, row)
        if first_row.split != row.split or row.class_name not in (None, first_row.class_name):
            conflicting_ids.add(row.id)

    entries, problems = _match_clips(clips, listed)
    replacement_ids = {entry.id for clip, entry in entries.items() if _is_replacement(clip)}
    replaced_clips = [
        clip for clip, entry in entries.items() if entry.id in replacement_ids and not _is_replacement(clip)
    ]
    for clip in replaced_clips:
        del entries[clip]

    if len(classes) in _VERSIONS:
        notes = [f"The lists are those of Kinetics-{len(classes)}."]
    else:
        notes = [f"The lists have {len(classes):,} classes, so they are not all of Kinetics-400, -600 or -700."]
    notes += _describe_coverage(listed, entries)
    if replaced_clips:
        notes.append(f"Replacements were used instead of {len(replaced_clips):,} files.")
    if conflicting_ids := conflicting_ids.intersection(entry.id for entry in entries.values()):
        notes.append(
            f"The lists give {len(conflicting_ids):,} clips, such as {min(conflicting_ids)}, two splits or classes. "
            "Each has its held-out split, and then its alphabetically first class."
        )
    return Listing(classes, entries, {"official": get_given_splits(entries)}, problems, notes)


RECIPE = Recipe(
    name="kinetics",
    title="Kinetics-400, -600 or -700",
    layout="videos named like YOUTUBEID_000059_000069.mp4 or YOUTUBEID.mp4, and the CSV lists",
    wants=lambda clip: bool(clip.suffix and _STEM_PATTERN.fullmatch(clip.stem)),
    describe=_describe_clips,
    audit=False,
    download_patterns=("k[467]00*", "kinetics*"),
    list_names=_LIST_NAMES,
    list_download_patterns=("kinetics*.csv", "annotations"),
    download_hint="https://github.com/cvdfoundation/kinetics-dataset says how to download the videos and the lists.",
    citation="Kay and others (2017) for Kinetics-400, and Carreira and others (2018, 2019) for -600 and -700.",
    terms="The footage belongs to those who put it on YouTube, and the labels to the dataset's authors.",
)
