"""Something-Something V2: WebM files, and lists in JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vidprep.errors import UsageError
from vidprep.manifests.lists import create_line_error, normalize_name, read_list_lines
from vidprep.manifests.recipe import SPLIT_ALIASES, Entry, Found, Listing, Options
from vidprep.manifests.recipes import sthv1

# The number of rows in the list of each subset.
_SUBSET_SIZES = {"train": 168_913, "validation": 24_777, "test": 27_157}
_ANSWER_PATTERN = re.compile(r'"?(?P<id>\d+)"?\s*[;,\t](?P<class_name>.+)')


def _read_json_list(lists: Mapping[str, bytes], stem_suffix: str) -> Any:
    for list_name, data in lists.items():
        if list_name.lower().endswith(f"{stem_suffix}.json"):
            try:
                return json.loads(data)
            except (ValueError, RecursionError) as error:
                raise UsageError(f"{list_name} is not valid JSON ({error}). Use the official file.") from None
    raise UsageError(f"{stem_suffix}.json is not among the sources. Add --annotations, naming the download of labels.")


def _read_test_answers(
    list_name: str, data: bytes, listed_entries: Mapping[str, Entry], class_by_normalized_name: Mapping[str, str]
) -> dict[str, Entry]:
    """Return labelled entries for the test clips, whose labels were published later in a separate CSV file."""
    test_ids = {clip_id for clip_id, entry in listed_entries.items() if entry.split == "test"}
    test_entries = {}
    for line_number, line in read_list_lines(data, list_name):
        row = _ANSWER_PATTERN.fullmatch(line)
        if not row and line_number == 1:  # A header.
            continue
        class_name = class_by_normalized_name.get(normalize_name(row["class_name"])) if row else None
        if not row or row["id"] not in test_ids or class_name is None:
            expected_row = "a test clip's id and its class, as in 7;Holding something"
            raise create_line_error(list_name, line_number, line, expected_row)
        test_entries[row["id"]] = Entry(row["id"], class_name, "test")
    return test_entries


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    listed_entries: dict[str, Entry] = {}
    try:
        label_by_class = {name: int(label) for name, label in _read_json_list(options.lists, "labels").items()}
        # A row's template is its class name with brackets, such as "Holding [something]".
        class_by_normalized_name = {normalize_name(name): name for name in label_by_class}
        for subset in _SUBSET_SIZES:
            for row in _read_json_list(options.lists, subset):
                class_name = None if subset == "test" else class_by_normalized_name[normalize_name(row["template"])]
                entry = Entry(str(row["id"]), class_name, SPLIT_ALIASES[subset])
                if listed_entries.setdefault(entry.id, entry) != entry:
                    raise UsageError(
                        f"The JSON lists give the clip {entry.id} two classes or splits. Use the official files."
                    )
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"The JSON lists are not as published ({error!r}). Use the official files.") from None

    for list_name, data in options.lists.items():
        if list_name.lower().endswith(".csv"):
            listed_entries |= _read_test_answers(list_name, data, listed_entries, class_by_normalized_name)
            if unlabelled_ids := [clip_id for clip_id, entry in listed_entries.items() if not entry.class_name]:
                raise UsageError(
                    f"{list_name} has no class for {len(unlabelled_ids):,} clips, such as {unlabelled_ids[0]}. "
                    "Download it again."
                )
    classes = sorted(label_by_class, key=lambda name: label_by_class[name])
    return sthv1.create_official_listing(classes, listed_entries, _SUBSET_SIZES, clips)


RECIPE = replace(
    sthv1.RECIPE,
    name="sthv2",
    title="Something-Something V2",
    layout="videos like 20bn-something-something-v2/1.webm, and the lists in JSON",
    wants=lambda clip: clip.stem.isdecimal() and bool(clip.suffix),
    describe=_describe_clips,
    clip_count=sum(_SUBSET_SIZES.values()),
    download_patterns=("20bn-something-something-v2*",),
    list_names=("*labels.json", "*train.json", "*validation.json", "*test.json", "*test-answers.csv"),
    list_download_patterns=(
        "20bn-something-something-download-package-labels*",
        "something-something-v2-*.json",
        "labels",
    ),
    download_hint="Qualcomm offers it, with a separate download of labels: search the web for its name.",
    terms="Qualcomm's licence for it applies to shards, manifests and reports too. Read it before you share any.",
)
