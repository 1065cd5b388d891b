"""A reconstruction of the P-TSM paper's pool of 1 s and 5 s clips, from whichever source datasets are given."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

from vidprep.errors import Problem, UsageError
from vidprep.manifests.cut_list import format_seconds, read_cut_list
from vidprep.manifests.cuts import LocatedVideo, plan_cuts
from vidprep.manifests.lists import create_line_error, read_list_lines
from vidprep.manifests.recipe import (
    NON_VIOLENT,
    TIME_TOLERANCE_SECONDS,
    VIOLENCE_CLASSES,
    VIOLENT,
    CutPlanner,
    Entry,
    Found,
    Listing,
    Options,
    Recipe,
    Span,
    Timeline,
)
from vidprep.manifests.recipes import crowd, hmdb51, hockey, rwf2000, ucf101
from vidprep.manifests.splits import compute_shuffle_key
from vidprep.manifests.tables import write_table

_SOURCE_RECIPE_MODULES = (rwf2000, hockey, crowd, ucf101, hmdb51)
_MAX_CLIPS_PER_CLASS = 2500
_SHORT_SECONDS = 1
_LONG_SECONDS = 5
# The classes of the source datasets that count as violent. `punch` and `kick` are HMDB-51's.
_VIOLENT_SOURCE_CLASSES = {VIOLENT, "punch", "kick"}
# These classes of HMDB-51 and UCF-101 are too similar to fighting to be negative examples.
_EXCLUDED_CLASS_PATTERN = re.compile(r"hit|sword.*|draw_sword|fencing|shoot_gun|Punch|Boxing.*|SumoWrestling|Fencing")
# Only UCF-Crime's test videos have temporal annotations. Its normal test videos have a `_` before their number.
_CRIME_STEM_PATTERN = re.compile(r"((?P<crime>Abuse|Assault|Fighting)\d{3}|Normal_Videos_\d{3})_x264")
_CRIME_ROW_PATTERN = re.compile(r"(?P<stem>\S+?)(?:\.mp4)?[\s,;]+\w+(?P<frames>(?:[\s,;]+-?\d{1,9}){4})")
_CRIME_FPS = 30


class _Candidate(NamedTuple):
    """A cut that may be selected. Candidates are selected in sorted order."""

    # Its index among the candidates of its video, so that every video gives one cut before any gives two.
    rank: int
    shuffle_key: bytes
    video: Entry
    span: Span

    @property
    def seconds(self) -> int:
        return int(self.span.end - self.span.start)


def _get_source_dataset(entry: Entry) -> str:
    dataset, _, _ = entry.id.partition("/")
    return dataset


def _identify_in_source_datasets(clip: Found) -> Iterator[tuple[str, Entry]]:
    """Yield the name of each source dataset that recognizes `clip`, with the entry that it gives."""
    # UCF-Crime and Movies have no recipes of their own.
    if match := _CRIME_STEM_PATTERN.fullmatch(clip.stem):
        yield "ucf-crime", Entry(clip.stem, VIOLENT if match["crime"] else NON_VIOLENT)
    elif re.fullmatch(r"newfi\d+", clip.stem):
        yield "movies", Entry(f"fights/{clip.stem}", VIOLENT)
    elif clip.directories[-1].lower() == "nofights" and clip.suffix.lower() == ".mpg":
        yield "movies", Entry(f"noFights/{clip.stem}", NON_VIOLENT)
    for module in _SOURCE_RECIPE_MODULES:
        if entry := module.identify_clip(clip):
            yield module.RECIPE.name, entry


def identify_clip(clip: Found) -> Entry | None:
    """Identify a source video as `dataset/id`, with its class in this pool and its group in its own dataset."""
    if not clip.suffix:  # A directory of frames cannot be cut by time.
        return None
    for dataset, entry in _identify_in_source_datasets(clip):
        if not _EXCLUDED_CLASS_PATTERN.fullmatch(entry.class_name or ""):
            class_name = VIOLENT if entry.class_name in _VIOLENT_SOURCE_CLASSES else NON_VIOLENT
            origin = entry.origins[0] if entry.origins else entry.id
            return Entry(f"{dataset}/{entry.id}", class_name, origins=(f"{dataset}/{origin}",))
    return None


def _read_crime_intervals(lists: Mapping[str, bytes]) -> dict[str, list[Span]]:
    """Return the annotated intervals of UCF-Crime's videos, by id."""
    intervals = {}
    for list_name, data in lists.items():
        for line_number, line in read_list_lines(data, list_name):
            row = _CRIME_ROW_PATTERN.fullmatch(line)
            if not row:
                raise create_line_error(list_name, line_number, line, "a name, a class and four frame numbers")
            # A row has the start and the end of two intervals. An unused interval is -1 -1.
            times = [Fraction(int(frame), _CRIME_FPS) for frame in re.findall(r"-?\d+", row["frames"])]
            spans = [Span(*times[:2]), Span(*times[2:])]
            intervals[f"ucf-crime/{row['stem']}"] = [span for span in spans if span.start >= 0]
    return intervals


def _list_candidates(video: Entry, timeline: Timeline, intervals: Sequence[Span], seed: int) -> Iterator[_Candidate]:
    """Tile each interval with cuts that lie entirely in the video. The seed selects their length and first frame."""

    def compute_key(*parts: object) -> bytes:
        return compute_shuffle_key(seed, ":".join(map(str, (video.id, *parts))))

    # RWF-2000's clips last 5 s. They are used whole, and are selected before all others.
    is_rwf2000 = _get_source_dataset(video) == "rwf2000"
    spans = []
    recorded_intervals = [part for interval in intervals for part in timeline.split_at_pauses(interval)]
    for start, end in recorded_intervals:
        available_seconds = min(end, timeline.duration) - start + TIME_TOLERANCE_SECONDS
        prefers_long_cuts = is_rwf2000 or compute_key(start)[0] % 2 == 1
        cut_seconds = _LONG_SECONDS if prefers_long_cuts and available_seconds >= _LONG_SECONDS else _SHORT_SECONDS
        cut_count = max(0, int(available_seconds / cut_seconds))
        spare_frame_count = int((available_seconds - cut_count * cut_seconds) / timeline.frame_duration)
        # A container can overstate the duration by a frame, so the offset leaves the last two spare frames unused.
        offset_frames = int.from_bytes(compute_key(start, "shift")) % max(1, spare_frame_count - 1)
        first_start = round(start + offset_frames * timeline.frame_duration, 3)
        cut_starts = (first_start + index * cut_seconds for index in range(cut_count))
        spans += [Span(cut_start, cut_start + cut_seconds) for cut_start in cut_starts]
    spans = [span for span in spans if timeline.has_frames(span)]
    for rank, span in enumerate(sorted(spans, key=lambda span: compute_key(span.start))):
        yield _Candidate(-1 if is_rwf2000 else rank, compute_key(span.start), video, span)


def _select_balanced_cuts(candidates: Sequence[_Candidate]) -> list[_Candidate]:
    """Select equally many cuts of both classes.

    The cuts of the majority class match those of the minority class in source dataset and length where possible, then
    in length alone, and then in neither.
    """
    candidates = sorted(candidates)
    by_class = [[cut for cut in candidates if cut.video.class_name == name] for name in VIOLENCE_CLASSES]
    minority, unselected = sorted(by_class, key=len)
    minority = minority[:_MAX_CLIPS_PER_CLASS]
    stratifiers: list[Callable[[_Candidate], Hashable]] = [
        lambda cut: (_get_source_dataset(cut.video), cut.seconds),
        lambda cut: cut.seconds,
        lambda cut: None,
    ]
    selected: list[_Candidate] = []
    for get_stratum in stratifiers:
        deficits = Counter(map(get_stratum, minority)) - Counter(map(get_stratum, selected))
        remaining = []
        for cut in unselected:
            stratum = get_stratum(cut)
            if deficits[stratum] > 0 and len(selected) < len(minority):
                deficits[stratum] -= 1
                selected.append(cut)
            else:
                remaining.append(cut)
        unselected = remaining
    return minority + selected


def _draw_cut_list(videos: Mapping[Found, Entry], timelines: Mapping[Found, Timeline | str], options: Options) -> bytes:
    crime_intervals = _read_crime_intervals(options.lists)
    # A video that is in the sources twice is used once.
    timeline_by_entry = {entry: timelines[video] for video, entry in videos.items()}
    candidates: list[_Candidate] = []
    for entry, timeline in timeline_by_entry.items():
        if not isinstance(timeline, Timeline):
            continue
        intervals = [Span(Fraction(0), timeline.duration)]
        if _get_source_dataset(entry) == "ucf-crime" and entry.class_name == VIOLENT:
            if not crime_intervals:
                raise UsageError("UCF-Crime needs its annotations. Add --annotations Temporal_Anomaly_Annotation.txt.")
            intervals = crime_intervals.get(entry.id, [])
        candidates += _list_candidates(entry, timeline, intervals, options.seed or 0)

    selected = sorted((cut.video, cut.span) for cut in _select_balanced_cuts(candidates))
    if not selected:
        raise UsageError("The sources do not have 1 s of video of each class. Add Hockey, Crowd Violence or RWF-2000.")
    rows = (
        (video.id, video.class_name or "", format_seconds(span.start), format_seconds(span.end), video.origins[0])
        for video, span in selected
    )
    return write_table(("video", "label", "start", "end", "group"), rows)


def _describe_label_bias(listing: Listing) -> list[str]:
    """Tabulate the clips by source dataset and length, and report the accuracy of predicting the label from those."""
    counts_by_source: dict[str, Counter[str | None]] = defaultdict(Counter)
    counts_by_length: dict[str, Counter[str | None]] = defaultdict(Counter)
    counts_by_both: dict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)
    for clip, entry in listing.entries.items():
        source = _get_source_dataset(entry)
        length = f"{float(clip.span.end - clip.span.start):g} s" if clip.span else ""
        counts_by_source[source][entry.class_name] += 1
        counts_by_length[length][entry.class_name] += 1
        counts_by_both[source, length][entry.class_name] += 1

    def format_accuracy(strata: Iterable[Counter[str | None]]) -> str:
        correct_count = sum(max(class_counts.values()) for class_counts in strata)
        return f"{correct_count / max(1, len(listing.entries)):.1%}"

    lines = [f"{'Source and length':<20}{NON_VIOLENT:>12}{VIOLENT:>9}"]
    for (source, length), class_counts in sorted(counts_by_both.items()):
        lines.append(f"  {source:<12}{length:>6}{class_counts[NON_VIOLENT]:>12,}{class_counts[VIOLENT]:>9,}")
    lines.append(
        f"Guessing the label from the source alone scores {format_accuracy(counts_by_source.values())}, "
        f"from the length alone {format_accuracy(counts_by_length.values())}, "
        f"and from both {format_accuracy(counts_by_both.values())}."
    )
    return lines


def _create_cut_planner(options: Options) -> CutPlanner:
    """Follow the cut list in `options` if there is one, and otherwise draw one."""
    given_rows = []
    if options.cut_list:
        given_name, given_data = options.cut_list
        given_rows = read_cut_list(given_data, given_name)
    listed_ids = {row.video for row in given_rows}

    def is_needed(video: Found) -> bool:
        entry = identify_clip(video)
        return entry is not None and (not given_rows or entry.id in listed_ids)

    def plan_pool(timelines: Mapping[Found, Timeline | str]) -> Listing:
        videos = {video: entry for video in sorted(timelines) if (entry := identify_clip(video))}
        list_name, cut_list = options.cut_list or ("cuts.csv", _draw_cut_list(videos, timelines, options))
        rows = given_rows or read_cut_list(cut_list, list_name)
        located_videos = {entry.id: LocatedVideo(video, entry.id) for video, entry in videos.items()}
        listing = plan_cuts(rows, located_videos, timelines, Options(classes=VIOLENCE_CLASSES), list_name)
        if not given_rows:  # A drawn list omits unreadable videos, so `plan_cuts` has not reported them.
            for video, timeline in timelines.items():
                if isinstance(timeline, str):
                    listing.problems.append(Problem(videos[video].id, timeline))
        return replace(listing, notes=_describe_label_bias(listing), cut_list=cut_list)

    return CutPlanner(is_needed, plan_pool)


RECIPE = Recipe(
    name="expanded",
    title="The expanded violence set (a reconstruction)",
    layout="any of RWF-2000, UCF-Crime, Hockey, Movies, Crowd Violence, HMDB-51 and UCF-101, as downloaded",
    wants=lambda clip: identify_clip(clip) is not None,
    create_cut_planner=_create_cut_planner,
    supported_options=("seed", "cut_list"),
    is_pooled=True,
    download_patterns=(
        *(pattern for module in _SOURCE_RECIPE_MODULES for pattern in module.RECIPE.download_patterns),
        "ucf*crime*",
        "anomaly-videos-part*",
        "testing_normal_videos*",
        "peliculas*",
    ),
    list_names=("temporal_anomaly_annotation*.txt",),
    list_download_patterns=("temporal_anomaly_annotation*.txt",),
    download_hint="It is cut from other datasets: `vidprep build hockey` and the like say where to get each.",
    citation="After Zhang, Li, Guo and Liang (2022), doi 10.1117/1.JEI.31.4.043030, section 4.3. Cite each source too.",
    terms="Each source's own terms apply to its clips. RWF-2000's may not be redistributed.",
)
