"""RWF-2000: 2,000 five-second surveillance clips."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence

from vidprep.errors import Problem, UsageError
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
    Recipe,
    get_given_splits,
    identify_clips,
)

# Zenodo has train/Train_Fight where Kaggle has train/Fight.
_DIRECTORY_PATTERN = re.compile(
    r"(?:^|/)(?P<split>train|val)[/_](?:(?P=split)_)?(?P<negation>non[-_ ]?)?fight$", re.IGNORECASE
)
_CLIP_COUNTS = {"train/Fight": 800, "train/NonFight": 800, "val/Fight": 200, "val/NonFight": 200}


def identify_clip(clip: Found) -> Entry | None:
    match = _DIRECTORY_PATTERN.search("/".join(clip.directories))
    if not match:
        return None
    split = match["split"].lower()
    class_directory, class_name = ("NonFight", NON_VIOLENT) if match["negation"] else ("Fight", VIOLENT)
    source_video = re.sub(r"_\d+$", "", clip.stem)
    return Entry(f"{split}/{class_directory}/{clip.stem}", class_name, split, origins=(source_video,))


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    entries = identify_clips(clips, identify_clip)
    ids = {entry.id for entry in entries.values()}
    clip_counts = Counter(posixpath.dirname(clip_id) for clip_id in ids)
    problems = []
    for directory, expected_count in _CLIP_COUNTS.items():
        clip_count = clip_counts[directory]
        if clip_count > expected_count:
            raise UsageError(
                f"RWF-2000 has {expected_count} clips in {directory}, but the sources have {clip_count}. "
                "Name one copy of the dataset, or build a modified one with `vidprep build folder`."
            )
        if clip_count < expected_count:
            cause = (
                f"{expected_count - clip_count} of {expected_count} clips are not in the sources "
                "(unpacking loses the 24 clips with over-long names, so build from the archive itself)"
            )
            problems.append(Problem(directory, cause))
    protocols: dict[str, ProtocolDefinition] = {"official": get_given_splits(entries), "paper": EIGHTY_TEN_TEN}
    return Listing(VIOLENCE_CLASSES, entries, protocols, problems)


RECIPE = Recipe(
    name="rwf2000",
    title="RWF-2000",
    wants=lambda clip: identify_clip(clip) is not None,
    describe=_describe_clips,
    layout="videos in directories like train/Fight and val/NonFight, or train/Train_Fight",
    clip_count=sum(_CLIP_COUNTS.values()),
    download_patterns=("rwf*2000*",),
    download_hint="Get RWF-2000.7z.001 to .013 from https://zenodo.org/records/15687512, or the zip from Kaggle. "
    "Read its authors' terms first: they forbid redistribution and commercial use.",
    citation="Cheng, Cai and Li (2021). RWF-2000: an open large scale video database for violence detection. ICPR. "
    "doi 10.1109/ICPR48806.2021.9412502.",
    terms="Its authors forbid redistribution and commercial use without their approval, though its Zenodo record "
    "says CC BY 4.0.",
)
