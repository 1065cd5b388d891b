"""Surveillance Camera Fight: 150 fights and 150 other scenes. data/scfd.csv pins its source videos and folds."""

import functools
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


@functools.cache
def _load_entries() -> dict[str, Entry]:
    """Return the entry of each clip, by its id, which is its stem."""
    entries = {}
    for row in read_pinned_table("scfd"):
        class_name = NON_VIOLENT if row["id"].startswith("nofi") else VIOLENT
        entries[row["id"]] = Entry(row["id"], class_name, origins=(row["group"],))
    return entries


def identify_clip(clip: Found) -> Entry | None:
    return _load_entries().get(clip.stem.lower())


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    entries = identify_clips(clips, identify_clip)
    read_column = functools.partial(read_pinned_column, "scfd")
    protocols: dict[str, ProtocolDefinition] = {
        **create_fold_splits("fold", read_column("fold")),
        **create_fold_splits("random", read_column("random")),
    }
    notes = [
        "random1 to random5 are drawn by clip, as in papers, so most cameras are in both train and test. "
        "fold1 to fold5 keep each source video in one split."
    ]
    return Listing(VIOLENCE_CLASSES, entries, protocols, list_missing_clips(read_column("id"), entries), notes)


RECIPE = Recipe(
    name="scfd",
    title="Surveillance Camera Fight",
    layout="videos named like fight/fi001.mp4 and noFight/nofi001.mp4",
    wants=lambda clip: identify_clip(clip) is not None,
    describe=_describe_clips,
    clip_count=300,
    protocol_families=name_families("fold", "random", fold_count=5),
    download_patterns=("fight-detection-surv-dataset*", "scfd*"),
    download_hint="Clone https://github.com/seymanurakti/fight-detection-surv-dataset, or download its zip.",
    citation="Aktı, Tataroğlu and Ekenel (2019).",  # noqa: RUF001
    terms="Its repository has the MIT licence. The footage belongs to those who published it.",
)
