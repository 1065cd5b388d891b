"""Something-Something V1: directories of JPEG frames, and four lists."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from vidprep.errors import Problem, UsageError
from vidprep.manifests.lists import create_line_error, read_list_lines
from vidprep.manifests.recipe import SPLIT_ALIASES, Entry, Found, Listing, Options, Recipe, list_missing_clips

# The number of rows in the list of each subset.
_SUBSET_SIZES = {"train": 86_017, "validation": 11_522, "test": 10_960}
_CLASS_COUNT = 174
_ROW_PATTERN = re.compile(r'"?(?P<id>\d+)"?(?:\s*[;,\t]\s*"?(?P<class_name>.+?)"?)?')
# Some mirrors add one of these headers to the list of labels.
_LABEL_HEADERS = {"label", "labels", "class", "classes", "name", "class_name", "label_name"}


def _is_clip(clip: Found) -> bool:
    if clip.suffix.lower() == ".webm" or clip.name.lower().startswith("something-something-v2"):
        raise UsageError(
            f"{clip.path} belongs to Something-Something V2, which has other clips than V1. "
            "Build it with: vidprep build sthv2"
        )
    return clip.stem.isdecimal() and not clip.suffix


def _read_list(lists: Mapping[str, bytes], stem_suffix: str) -> tuple[str, list[tuple[int, str]]]:
    """Return the file name and the numbered lines of the list whose stem ends with `stem_suffix`."""
    for list_name, data in lists.items():
        if list_name.lower().endswith(f"{stem_suffix}.csv"):
            return list_name, list(read_list_lines(data, list_name))
    raise UsageError(
        f"something-something-v1-{stem_suffix}.csv is not among the sources. Add --annotations DIRECTORY, naming the "
        "directory with the four lists: labels, train, validation and test."
    )


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    _, label_lines = _read_list(options.lists, "labels")
    classes = [line.strip('"') for _, line in label_lines if line.lower() not in _LABEL_HEADERS]
    class_by_folded_name = {name.casefold(): name for name in classes}
    expected_row = "a new id and a class from the list of labels, as in 7;Holding something"
    listed_entries: dict[str, Entry] = {}
    for subset in _SUBSET_SIZES:
        list_name, lines = _read_list(options.lists, subset)
        for index, (line_number, line) in enumerate(lines):
            row = _ROW_PATTERN.fullmatch(line)
            if not row and index == 0:  # Some mirrors add a header.
                continue
            if not row or row["id"] in listed_entries:
                raise create_line_error(list_name, line_number, line, expected_row)
            class_name = class_by_folded_name.get((row["class_name"] or "").casefold())
            is_unlabelled_test_clip = subset == "test" and not row["class_name"]
            if not class_name and not is_unlabelled_test_clip:
                raise create_line_error(list_name, line_number, line, expected_row)
            listed_entries[row["id"]] = Entry(row["id"], class_name, SPLIT_ALIASES[subset])
    return create_official_listing(classes, listed_entries, _SUBSET_SIZES, clips)


def create_official_listing(
    classes: Sequence[str], listed_entries: Mapping[str, Entry], subset_sizes: Mapping[str, int], clips: Sequence[Found]
) -> Listing:
    """Match the clips to the lists, and check the lists against their published lengths."""
    row_counts = Counter(entry.split for entry in listed_entries.values())
    problems = []
    for subset, expected_count in subset_sizes.items():
        row_count = row_counts[SPLIT_ALIASES[subset]]
        if row_count != expected_count:
            cause = f"it has {row_count:,} rows, and the official one {expected_count:,}"
            problems.append(Problem(f"the {subset} list", cause))
    if len(classes) != _CLASS_COUNT:
        cause = f"it has {len(classes)} classes, and the official one {_CLASS_COUNT}"
        problems.append(Problem("the labels list", cause))

    entries = {clip: listed_entries[clip.stem] for clip in clips if clip.stem in listed_entries}
    problems += list_missing_clips(listed_entries, entries)
    problems += [Problem(clip.stem, "in none of the lists") for clip in clips if clip not in entries]
    splits = {clip_id: entry.split or "" for clip_id, entry in listed_entries.items()}
    return Listing(classes, entries, {"official": splits}, problems)


RECIPE = Recipe(
    name="sthv1",
    title="Something-Something V1",
    layout="directories of frames like 20bn-something-something-v1/1/00001.jpg, and the four CSV lists",
    wants=_is_clip,
    describe=_describe_clips,
    flip_pairs=(
        ("Pulling something from left to right", "Pulling something from right to left"),
        ("Pushing something from left to right", "Pushing something from right to left"),
        ("Turning the camera left while filming something", "Turning the camera right while filming something"),
    ),
    audit=False,
    clip_count=sum(_SUBSET_SIZES.values()),
    download_patterns=("20bn-something-something-v1*",),
    list_names=("*labels.csv", "*train.csv", "*validation.csv", "*test.csv"),
    list_download_patterns=("something-something-v1-*.csv",),
    download_hint="Its makers no longer offer V1, so you need a copy that you already hold.",
    citation='Goyal, Kahou, Michalski, Materzynska, Westphal and others (2017). The "something something" video '
    "database for learning and evaluating visual common sense. ICCV.",
    terms="Neither its frames nor its annotations may be redistributed. That includes shards, manifests and reports.",
)
