"""`Recipe`, which tells a build how to read one dataset, and the records that a recipe takes and returns."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple

from vidprep.errors import Problem

SPLITS = ("train", "val", "test")
SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
NON_VIOLENT = "non-violent"
VIOLENT = "violent"
VIOLENCE_CLASSES = (NON_VIOLENT, VIOLENT)
UNLABELLED = -1
# Times in cut lists, and in many containers, are rounded to the millisecond.
TIME_TOLERANCE_SECONDS = Fraction(1, 2000)


class Span(NamedTuple):
    """A time interval, in seconds from a video's first frame. The end is exclusive."""

    start: Fraction
    end: Fraction


class Timeline(NamedTuple):
    """When a video has frames. Times are in seconds from its first frame."""

    duration: Fraction
    # The usual time from one frame to the next.
    frame_duration: Fraction
    # The time of each frame. If this is empty, the frames are `frame_duration` apart.
    frame_nanoseconds: Sequence[int] = ()
    # The intervals in which nothing was recorded, in order.
    pauses: Sequence[Span] = ()
    # For a truncated file, the time from which frames are missing. `duration` is then what its header states.
    truncation_time: Fraction | None = None

    def get_frame_time(self, frame_index: int) -> Fraction:
        """Return the time at which a frame starts. The first index is 0, and indices past the end are extrapolated."""
        if not self.frame_nanoseconds:
            return frame_index * self.frame_duration
        known_index = min(frame_index, len(self.frame_nanoseconds) - 1)
        return Fraction(self.frame_nanoseconds[known_index], 10**9) + (frame_index - known_index) * self.frame_duration

    def find_next_frame_time(self, time: Fraction) -> Fraction | None:
        """Return the time of the first frame from `time` on, or None if there is none.

        The missing part of a truncated file counts as having frames, so that its clips are reported as unreadable.
        """
        if not self.frame_nanoseconds or (self.truncation_time is not None and time >= self.truncation_time):
            return time
        frame_index = bisect.bisect_left(self.frame_nanoseconds, (time - TIME_TOLERANCE_SECONDS) * 10**9)
        return self.get_frame_time(frame_index) if frame_index < len(self.frame_nanoseconds) else self.truncation_time

    def has_frames(self, span: Span) -> bool:
        frame_time = self.find_next_frame_time(span.start)
        return frame_time is not None and frame_time + TIME_TOLERANCE_SECONDS < span.end

    def split_at_pauses(self, span: Span) -> list[Span]:
        """Return the parts of `span` that are outside pauses."""
        parts = []
        start = span.start
        for pause in self.pauses:
            if start < pause.end and pause.start < span.end:
                parts.append(Span(start, pause.start))
                start = pause.end
        parts.append(Span(start, span.end))
        return [part for part in parts if part.start < part.end]


class Found(NamedTuple):
    """A video or a directory of frames in the sources. `directories[0]` is the name of the source itself."""

    directories: tuple[str, ...]
    stem: str
    suffix: str = ""
    # The interval, if this is a cut from the video. None for the whole video.
    span: Span | None = None

    @property
    def name(self) -> str:
        return self.stem + self.suffix

    @property
    def path(self) -> str:
        return "/".join((*self.directories, self.name))


class Entry(NamedTuple):
    """A clip's id, class and any given split. Clips that share one of their `origins` are one group."""

    id: str
    class_name: str | None
    split: str | None = None
    origins: tuple[str, ...] = ()
    # Further facts about the clip, as text by column name. They become `Clip.metadata`.
    metadata: Mapping[str, str] = MappingProxyType({})
    # The number of frames that the dataset's list states. The summary says if another number is stored.
    frame_count: int | None = None

    def __hash__(self) -> int:
        """`metadata` is not hashable, but recipes use entries as keys."""
        return hash((self.id, self.class_name, self.split, self.origins))


@dataclass(frozen=True)
class RandomSplit:
    """A protocol that vidprep draws by group, dividing each class among the splits in the ratio of `shares`."""

    shares: Mapping[str, float]
    seed: int = 0
    # Clips that are in no split.
    excluded_ids: Sequence[str] = ()


EIGHTY_TEN_TEN = RandomSplit({"train": 8, "val": 1, "test": 1})

# How a recipe defines a protocol: as a rule for drawing it, or as the split of each clip id.
type ProtocolDefinition = RandomSplit | dict[str, str]


@dataclass
class Listing:
    """The classes, clips and protocols that a recipe finds in the sources. The first protocol is the default."""

    classes: Sequence[str]
    entries: dict[Found, Entry]
    # A protocol may name clips that are not in the sources.
    protocols: dict[str, ProtocolDefinition]
    problems: list[Problem] = field(default_factory=list)
    # Messages for the summary of the build.
    notes: list[str] = field(default_factory=list)
    # The contents of cuts.csv, if the dataset is to include its cut list.
    cut_list: bytes | None = None
    # The pinned protocols in which a new build moves clips, so that those that share footage are in one split.
    regrouped_protocols: Sequence[str] = ()


@dataclass
class Options:
    """The build options and annotation files that are passed to a recipe."""

    classes: Sequence[str] | None = None
    clip_seconds: Fraction | None = None
    background: str | None = None
    seed: int | None = None
    # The contents of split and label lists, by file name.
    lists: dict[str, bytes] = field(default_factory=dict)
    # The name and contents of a cut list.
    cut_list: tuple[str, bytes] | None = None
    # The name and contents of each list that gives labels to whole videos.
    label_lists: Sequence[tuple[str, bytes]] = ()
    # The number by which a label list refers to the first of `classes`.
    first_class_number: int = 0


class ClipSelector(NamedTuple):
    """Replaces a recipe's `wants` and `describe` when the options decide which files are clips."""

    wants: Callable[[Found], bool]
    describe: Callable[[Sequence[Found]], Listing]


class CutPlanner(NamedTuple):
    """How to cut clips from long videos."""

    # Whether a video is needed.
    wants: Callable[[Found], bool]
    # Called once with the timeline of each needed video, or with the reason why it is unreadable.
    plan: Callable[[Mapping[Found, Timeline | str]], Listing]


@dataclass(frozen=True)
class Recipe:
    """How to recognize one dataset's files and derive its classes and protocols."""

    name: str
    title: str
    # The expected directory layout, for help and error messages.
    layout: str
    # Whether a path is one of the dataset's clips. It gets one path at a time, because the sources are streamed.
    wants: Callable[[Found], bool]
    # Called once with all clips that `wants` accepted, unless `create_cut_planner` returns a planner.
    describe: Callable[[Sequence[Found], Options], Listing] | None = None
    create_cut_planner: Callable[[Options], CutPlanner | None] = lambda options: None
    # The fields of `Options` that the recipe reads.
    supported_options: tuple[str, ...] = ()
    # Whether a horizontal flip is a valid augmentation, and the pairs of classes that it swaps.
    flip: bool = True
    flip_pairs: tuple[tuple[str, str], ...] = ()
    # Whether to search for shared footage. Files with identical bytes are always detected.
    audit: bool = True
    # Whether its clips are cuts from other datasets, with ids like hockey/fi1_xvid@0.000-1.000.
    is_pooled: bool = False
    # The number of clips in the published dataset.
    clip_count: int | None = None
    # The published protocols that are folds of one experiment, by the name of their family.
    protocol_families: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # Lower-case glob patterns for the names of the download, of its list files, and of the download of those lists.
    download_patterns: tuple[str, ...] = ()
    list_names: tuple[str, ...] = ()
    list_download_patterns: tuple[str, ...] = ()
    download_hint: str = ""
    citation: str = ""
    terms: str = ""
    # It is called unless `create_cut_planner` returns a planner.
    create_clip_selector: Callable[[Options], ClipSelector | None] = lambda options: None


def name_families(*family_names: str, fold_count: int) -> dict[str, Sequence[str]]:
    """`name_families("split", fold_count=2)` gives `{"split": ["split1", "split2"]}`."""
    return {family: [f"{family}{fold}" for fold in range(1, fold_count + 1)] for family in family_names}


def get_given_splits(entries: Mapping[Found, Entry]) -> dict[str, str]:
    """Return the split of each clip whose path or row in a cut list gives one."""
    return {entry.id: entry.split for entry in entries.values() if entry.split}


def identify_clips(clips: Sequence[Found], identify: Callable[[Found], Entry | None]) -> dict[Found, Entry]:
    """Return the entry of each clip that `identify` recognizes."""
    return {clip: entry for clip in clips if (entry := identify(clip))}


def list_missing_clips(expected_ids: Iterable[str], entries: Mapping[Found, Entry]) -> list[Problem]:
    missing_ids = set(expected_ids) - {entry.id for entry in entries.values()}
    return [Problem(clip_id, "not in the sources") for clip_id in missing_ids]


def create_fold_splits(
    family: str, fold_by_id: Mapping[str, str], folds: Iterable[str] = ()
) -> dict[str, dict[str, str]]:
    """Return one protocol for each fold, in which that fold is `test` and all others are `train`.

    The `folds` are included even if they have no clips.
    """
    protocols = {}
    for test_fold in sorted({*fold_by_id.values(), *folds}, key=int):
        protocols[f"{family}{test_fold}"] = {
            clip_id: "test" if fold == test_fold else "train" for clip_id, fold in fold_by_id.items()
        }
    return protocols
