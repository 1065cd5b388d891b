"""Real Life Violence Situations: 1,000 violent and 1,000 other clips."""

import re
from collections.abc import Sequence

from vidprep.manifests.recipe import (
    EIGHTY_TEN_TEN,
    NON_VIOLENT,
    VIOLENCE_CLASSES,
    VIOLENT,
    Entry,
    Found,
    Listing,
    Options,
    ProtocolDefinition,
    RandomSplit,
    Recipe,
    identify_clips,
    list_missing_clips,
)

_STEM_PATTERN = re.compile(r"(?P<prefix>N?V)_0*(?P<number>[0-9]{1,4})")
_CLASS_BY_PREFIX = {"NV": NON_VIOLENT, "V": VIOLENT}
_NUMBERS = range(1, 1001)


def identify_clip(clip: Found) -> Entry | None:
    match = _STEM_PATTERN.fullmatch(clip.stem.upper())
    if not match or int(match["number"]) not in _NUMBERS:
        return None
    return Entry(f"{match['prefix']}_{match['number']}", _CLASS_BY_PREFIX[match["prefix"]])


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    entries = identify_clips(clips, identify_clip)
    expected_ids = [f"{prefix}_{number}" for prefix in _CLASS_BY_PREFIX for number in _NUMBERS]
    protocols: dict[str, ProtocolDefinition] = {
        "default": EIGHTY_TEN_TEN,
        "holdout": RandomSplit({"train": 8, "test": 2}),
    }
    return Listing(VIOLENCE_CLASSES, entries, protocols, list_missing_clips(expected_ids, entries))


RECIPE = Recipe(
    name="rlvs",
    title="Real Life Violence Situations",
    layout="videos named like Violence/V_1.mp4 and NonViolence/NV_1.mp4",
    wants=lambda clip: identify_clip(clip) is not None,
    describe=_describe_clips,
    clip_count=len(_CLASS_BY_PREFIX) * len(_NUMBERS),
    download_patterns=("real?life?violence*", "rlvs*"),
    download_hint="Search Kaggle for Real Life Violence Situations Dataset.",
    citation="Soliman and others (2019).",
    terms="The footage belongs to those who published it, and the labels to the dataset's authors.",
)
