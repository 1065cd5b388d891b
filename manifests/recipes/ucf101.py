"""UCF-101. data/ucf101.csv has its classes in label order, and how many clips each of their 25 groups has."""

import functools
import re
from collections.abc import Mapping, Sequence

from vidprep.errors import UsageError
from vidprep.manifests.lists import read_list_lines, read_pinned_table
from vidprep.manifests.recipe import (
    Entry,
    Found,
    Listing,
    Options,
    ProtocolDefinition,
    Recipe,
    identify_clips,
    list_missing_clips,
    name_families,
)

_STEM_PATTERN = re.compile(r"v_[a-z]+_g\d\d_c\d\d", re.IGNORECASE)
_LIST_NAME_PATTERN = re.compile(r"(?P<split>train|test)list0(?P<protocol_number>[123])\.txt")
_TEST_GROUP_NUMBERS = {1: range(1, 8), 2: range(8, 15), 3: range(15, 22)}


@functools.cache
def _load_entries() -> dict[str, Entry]:
    """Return the entry of each clip, by its lower-case stem."""
    entries = {}
    for row in read_pinned_table("ucf101"):
        class_name = row["class"]
        # The files of this one class are spelt differently from its directory.
        stem_prefix = f"v_{class_name.replace('HandstandPush', 'HandStandPush')}"
        for group_number, clip_count in enumerate(row["clips"], 1):
            origins = (f"{class_name}_g{group_number:02}",)
            for clip_number in range(1, int(clip_count) + 1):
                stem = f"{stem_prefix}_g{group_number:02}_c{clip_number:02}"
                entries[stem.lower()] = Entry(f"{class_name}/{stem}", class_name, origins=origins)
    return entries


def identify_clip(clip: Found) -> Entry | None:
    return _load_entries().get(clip.stem.lower())


def _get_official_split(stem: str, protocol_number: int) -> str:
    group_number = int(stem[-6:-4])  # The 09 in v_Archery_g09_c01.
    return "test" if group_number in _TEST_GROUP_NUMBERS[protocol_number] else "train"


def _validate_lists(lists: Mapping[str, bytes]) -> None:
    """The splits are derived from the file names, so a list that gives other splits must not be silently ignored."""
    for list_name, data in lists.items():
        name_match = _LIST_NAME_PATTERN.fullmatch(list_name.lower())
        if not name_match:
            continue
        split = name_match["split"]
        for line_number, line in read_list_lines(data, list_name):
            stem_match = _STEM_PATTERN.search(line)
            if stem_match and _get_official_split(stem_match.group(), int(name_match["protocol_number"])) != split:
                raise UsageError(
                    f"{list_name}, line {line_number}: {stem_match.group()} is not in the official {split} split. "
                    "Omit the lists, because the splits follow from the file names. For other splits, use --manifest."
                )


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    _validate_lists(options.lists)
    classes = [row["class"] for row in read_pinned_table("ucf101")]
    entries = identify_clips(clips, identify_clip)
    all_ids = {entry.id for entry in _load_entries().values()}
    protocols: dict[str, ProtocolDefinition] = {
        f"split{number}": {clip_id: _get_official_split(clip_id, number) for clip_id in all_ids}
        for number in _TEST_GROUP_NUMBERS
    }
    return Listing(classes, entries, protocols, list_missing_clips(all_ids, entries))


RECIPE = Recipe(
    name="ucf101",
    title="UCF-101",
    layout="videos named like v_ApplyEyeMakeup_g01_c01.avi",
    wants=lambda clip: identify_clip(clip) is not None,
    describe=_describe_clips,
    clip_count=13_320,
    protocol_families=name_families("split", fold_count=3),
    download_patterns=("ucf*101*",),
    list_names=("trainlist0?.txt", "testlist0?.txt"),
    list_download_patterns=("ucf101traintestsplits*", "ucftraintestlist"),
    download_hint="Get UCF101.rar from the University of Central Florida's page on it, or a mirror's zip.",
    citation="Soomro, Zamir and Shah (2012). UCF101: A dataset of 101 human actions classes from videos in the wild. "
    "arXiv:1212.0402.",
    terms="The footage belongs to those who put it on YouTube, and the labels to the dataset's authors.",
)
