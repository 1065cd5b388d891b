"""Crowd Violence (Violent Flows): 246 YouTube clips. data/crowd.csv pins its groups and drawn splits."""

import functools
from collections.abc import Sequence

from vidprep.manifests.lists import normalize_name, read_pinned_column, read_pinned_table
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

_FOLD_DIRECTORIES = {"1", "2", "3", "4", "5"}


@functools.cache
def _load_entries() -> dict[str, Entry]:
    """Return the entry of each clip, by its normalized stem."""
    entries = {}
    for row in read_pinned_table("crowd"):
        class_directory, _, stem = row["id"].partition("/")
        class_name = VIOLENT if class_directory == "Violence" else NON_VIOLENT
        entries[normalize_name(stem)] = Entry(row["id"], class_name, origins=(row["group"],))
    return entries


def identify_clip(clip: Found) -> Entry | None:
    return _load_entries().get(normalize_name(clip.stem))


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    entries = identify_clips(clips, identify_clip)
    read_column = functools.partial(read_pinned_column, "crowd")
    protocols: dict[str, ProtocolDefinition] = {}
    notes = []

    # The authors' folds are given only by the paths, as in movies/1/Violence.
    fold_by_id = {entry.id: clip.directories[-2] for clip, entry in entries.items() if len(clip.directories) > 1}
    if (
        len(fold_by_id) == len({entry.id for entry in entries.values()})
        and set(fold_by_id.values()) <= _FOLD_DIRECTORIES
    ):
        protocols.update(create_fold_splits("fold", fold_by_id))
    else:
        notes.append(
            "There are no protocols fold1 to fold5: they come from the directories 1 to 5, which this copy lacks. "
            "grouped1 to grouped5 are five folds by source video."
        )
    # They were drawn from the names, which do not show the footage that two YouTube videos share.
    grouped_folds = create_fold_splits("grouped", read_column("grouped"))
    protocols.update(grouped_folds)
    protocols["holdout"] = read_column("holdout")
    problems = list_missing_clips(read_column("id"), entries)
    return Listing(VIOLENCE_CLASSES, entries, protocols, problems, notes, regrouped_protocols=list(grouped_folds))


RECIPE = Recipe(
    name="crowd",
    title="Crowd Violence (Violent Flows)",
    layout="videos under their original names, in directories like movies/1/Violence",
    wants=lambda clip: identify_clip(clip) is not None,
    describe=_describe_clips,
    clip_count=246,
    protocol_families=name_families("fold", "grouped", fold_count=5),
    download_patterns=("movies.rar", "movies.zip", "movies", "*violent*flow*", "*crowd*violence*"),
    download_hint="Get movies.rar from the authors' page on Violent Flows.",
    citation="Hassner, Itcher and Kliper-Gross (2012).",
    terms="The footage belongs to those who put it on YouTube, and the labels to the dataset's authors.",
)
