"""Hockey Fight: 500 fights and 500 other plays. data/hockey.csv pins its groups and splits."""

import functools
import re
from collections.abc import Sequence

from vidprep.manifests.lists import read_pinned_column, read_pinned_table
from vidprep.manifests.recipe import (
    NON_VIOLENT,
    VIOLENCE_CLASSES,
    VIOLENT,
    Entry,
    Found,
    Listing,
    Options,
    ProtocolDefinition,
    Recipe,
    create_fold_splits,
    identify_clips,
    list_missing_clips,
    name_families,
)

_STEM_PATTERN = re.compile(r"(?P<prefix>fi|no)0*(?P<number>\d+)(?:mpg)?_*(?:xvid)?", re.IGNORECASE)


def _normalize_stem(stem: str) -> str | None:
    """`no238mpg_xvid` and `NO0238` both become `no238`."""
    match = _STEM_PATTERN.fullmatch(stem)
    return match["prefix"].lower() + match["number"] if match else None


@functools.cache
def _load_entries() -> dict[str | None, Entry]:
    """Return the entry of each clip, by its normalized stem."""
    entries = {}
    for row in read_pinned_table("hockey"):
        class_name = VIOLENT if row["id"].startswith("fi") else NON_VIOLENT
        entries[_normalize_stem(row["id"])] = Entry(row["id"], class_name, origins=(row["group"],))
    return entries


def identify_clip(clip: Found) -> Entry | None:
    return _load_entries().get(_normalize_stem(clip.stem))


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    entries = identify_clips(clips, identify_clip)
    read_column = functools.partial(read_pinned_column, "hockey")
    protocols: dict[str, ProtocolDefinition] = {
        "paper": read_column("paper"),
        "holdout": read_column("holdout"),
        **create_fold_splits("fold", read_column("fold")),
        **create_fold_splits("block", read_column("block")),
    }
    return Listing(VIOLENCE_CLASSES, entries, protocols, list_missing_clips(read_column("id"), entries))


RECIPE = Recipe(
    name="hockey",
    title="Hockey Fight",
    layout="videos named like fi1_xvid.avi and no1_xvid.avi",
    wants=lambda clip: identify_clip(clip) is not None,
    describe=_describe_clips,
    clip_count=1000,
    protocol_families=name_families("fold", "block", fold_count=5),
    download_patterns=("hockey*",),
    download_hint="Search the web or Kaggle for HockeyFights.zip.",
    citation="Bermejo Nievas, Deniz, Bueno and Sukthankar (2011).",
    terms="The footage belongs to its broadcasters, and the labels to the dataset's authors.",
)
