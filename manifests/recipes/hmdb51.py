"""HMDB-51. Its splits come from the authors' 153 lists: one for each class in each of three protocols."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from vidprep.errors import Problem, UsageError
from vidprep.manifests.lists import create_line_error, normalize_name, read_list_lines, read_pinned_table
from vidprep.manifests.recipe import (
    Entry,
    Found,
    Listing,
    Options,
    ProtocolDefinition,
    Recipe,
    list_missing_clips,
    name_families,
)

_LIST_NAME_PATTERN = re.compile(r"(?P<class_name>.+)_test_split(?P<protocol_number>[123])\.txt", re.IGNORECASE)
_LINE_PATTERN = re.compile(r'"?(?P<stem>.+?)(?:\.avi)?"?[\s,;]+(?P<tag>[012])', re.IGNORECASE)
# A clip with the tag 0 is in no split of that protocol.
_SPLIT_BY_TAG = {"1": "train", "2": "test"}
# A stem is <source>_<class>, followed by this: _<body>_<camera>_np<people>_<view>_<quality>_<number>.
_ATTRIBUTES_REGEX = r"_[a-z]_[a-z]{2}_np\d+_[a-z]{2}_[a-z]{3}_\d+"
_CLIP_COUNT = 6766
_SPLIT_SIZES = {"train": 3570, "test": 1530}


@functools.cache
def _load_classes() -> list[str]:
    return [row["class"] for row in read_pinned_table("hmdb51")]


@functools.cache
def _compile_stem_pattern() -> re.Pattern[str]:
    # The source is matched non-greedily, so that the class draw_sword is not read as sword.
    classes = "|".join(_load_classes())
    return re.compile(rf"(?P<source>.*?)_(?P<class_name>{classes}){_ATTRIBUTES_REGEX}", re.IGNORECASE)


def identify_clip(clip: Found) -> Entry | None:
    """Identify a clip by its file name, without the lists. Its origin is its source video, whatever its class."""
    match = _compile_stem_pattern().fullmatch(clip.stem)
    if not match:
        return None
    class_name = match["class_name"].lower()
    return Entry(f"{class_name}/{clip.stem}", class_name, origins=(normalize_name(match["source"]),))


def _read_lists(lists: Mapping[str, bytes]) -> tuple[dict[str, Entry], dict[str, dict[str, str]]]:
    """Return the entry of every listed clip by id, and the splits of each protocol by its name."""
    listed_entries: dict[str, Entry] = {}
    protocols: dict[str, dict[str, str]] = defaultdict(dict)
    for list_name, data in sorted(lists.items()):
        name_match = _LIST_NAME_PATTERN.fullmatch(list_name)
        if not name_match:
            continue
        class_name = name_match["class_name"].lower()
        for line_number, line in read_list_lines(data, list_name):
            row = _LINE_PATTERN.fullmatch(line)
            if not row:
                raise create_line_error(list_name, line_number, line, "a video's name and 0, 1 or 2")
            clip_id = f"{class_name}/{row['stem']}"
            source_video = re.sub(f"_{re.escape(class_name)}{_ATTRIBUTES_REGEX}$", "", row["stem"])
            listed_entries[clip_id] = Entry(clip_id, class_name, origins=(f"{class_name}/{source_video}",))
            if split := _SPLIT_BY_TAG.get(row["tag"]):
                protocols[f"split{name_match['protocol_number']}"][clip_id] = split
    if not protocols:
        raise UsageError(
            "HMDB-51's split lists are not among the sources. Get test_train_splits.rar from a mirror, or the "
            "lists from github.com/yjxiong/temporal-segment-networks, and name them with --annotations."
        )
    return listed_entries, protocols


def _match_clips(clips: Sequence[Found], listed_entries: Iterable[Entry]) -> dict[Found, Entry]:
    """Match files to listed clips by stem: exactly, then ignoring case, then also ignoring punctuation."""
    entries: dict[Found, Entry] = {}
    unmatched_entries = set(listed_entries)
    for normalize in (str, str.casefold, normalize_name):
        entries_by_stem = defaultdict(list)
        for entry in unmatched_entries:
            _, _, stem = entry.id.partition("/")
            entries_by_stem[normalize(stem)].append(entry)
        for clip in set(clips) - set(entries):
            same_stem = entries_by_stem.get(normalize(clip.stem), [])
            same_class = [entry for entry in same_stem if entry.class_name == clip.directories[-1].lower()]
            candidates = same_class or same_stem
            if len(candidates) == 1:
                entries[clip] = candidates[0]
        unmatched_entries -= set(entries.values())
    return entries


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    listed_entries, splits_by_protocol = _read_lists(options.lists)
    entries = _match_clips(clips, listed_entries.values())

    problems = list_missing_clips(listed_entries, entries)
    unlisted_clips = [clip for clip in clips if clip not in entries and identify_clip(clip)]
    problems += [Problem(clip.name, "in none of the split lists") for clip in unlisted_clips]
    split_sizes = [Counter(splits.values()) for splits in splits_by_protocol.values()]
    if len(listed_entries) != _CLIP_COUNT or split_sizes != [_SPLIT_SIZES] * 3:
        cause = (
            f"not the official 153: they name {len(listed_entries):,} of {_CLIP_COUNT:,} clips, "
            f"in {len(split_sizes)} of 3 protocols"
        )
        problems.append(Problem("the split lists", cause))

    classes = sorted({*_load_classes(), *(entry.class_name or "" for entry in listed_entries.values())})
    protocols: dict[str, ProtocolDefinition] = dict(sorted(splits_by_protocol.items()))
    return Listing(classes, entries, protocols, problems)


RECIPE = Recipe(
    name="hmdb51",
    title="HMDB-51",
    layout="videos in class directories or one rar per class, and the lists from test_train_splits.rar",
    wants=lambda clip: clip.directories[-1].lower() in _load_classes() or identify_clip(clip) is not None,
    describe=_describe_clips,
    clip_count=_CLIP_COUNT,
    protocol_families=name_families("split", fold_count=3),
    download_patterns=("hmdb*",),
    list_names=("*_test_split[123].txt",),
    list_download_patterns=("test_train_splits*", "testtrainmulti_7030_splits*"),
    download_hint="Get hmdb51_org.rar and test_train_splits.rar from a mirror. One is reported on Hugging Face, as "
    "MichiganNLP/hmdb.",
    citation="Kuehne, Jhuang, Garrote, Poggio and Serre (2011). HMDB: A large video database for human motion "
    "recognition. ICCV.",
    terms="The footage comes from films and web videos and belongs to their makers; the labels are the authors'.",
)
