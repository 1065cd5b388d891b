"""The user's own videos: in class directories, with or without split directories, or with a list of labels or cuts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import partial

from vidprep.errors import Problem, UsageError
from vidprep.manifests import cuts
from vidprep.manifests.cut_list import read_cut_list
from vidprep.manifests.label_list import LabelList, read_label_lists
from vidprep.manifests.listed_clips import list_whole_videos, tile_listed_videos
from vidprep.manifests.recipe import (
    EIGHTY_TEN_TEN,
    SPLIT_ALIASES,
    ClipSelector,
    CutPlanner,
    Entry,
    Found,
    Listing,
    Options,
    Recipe,
    Span,
    Timeline,
    get_given_splits,
)

_MAX_LISTED_DIRECTORIES = 30

# The names of nested directories, outermost first.
type DirectoryPath = tuple[str, ...]


def _is_split_name(directory: str) -> bool:
    return directory.lower() in SPLIT_ALIASES


def _strip_wrapper_directories(clips: Sequence[Found], classes: Sequence[str]) -> dict[Found, DirectoryPath]:
    """Return each clip's directories without the outer ones, which name neither a class nor a split."""
    # The name of a source is kept if it is a class (`cats/`, which holds videos) or a split (`train.zip`).
    nested_sources = {clip.directories[0] for clip in clips if len(clip.directories) > 1}
    wrapper_sources = {name for name in nested_sources if name not in classes and not _is_split_name(name)}
    paths = {
        clip: clip.directories[1:] if clip.directories[0] in wrapper_sources else clip.directories for clip in clips
    }
    wrapper_count = _count_shared_wrappers(set(paths.values()), classes)
    return {clip: path[wrapper_count:] for clip, path in paths.items()}


def _count_shared_wrappers(paths: set[DirectoryPath], classes: Sequence[str]) -> int:
    """Count the leading directories that all paths share, and that name neither a class nor a split."""
    max_length = max(map(len, paths))
    wrapper_count = 0
    for depth, names in enumerate(zip(*paths, strict=False)):
        name = names[0]
        if len(set(names)) > 1 or name in classes or depth == max_length - 1:
            break
        # In test/train/cats, `test` is only a wrapper. In train/cats, `train` is a split.
        subdirectories = {path[depth + 1] for path in paths if len(path) > depth + 1}
        if _is_split_name(name) and not any(map(_is_split_name, subdirectories)):
            break
        wrapper_count += 1
    return wrapper_count


def _has_split_directories(paths: set[DirectoryPath]) -> bool:
    split_paths = {path for path in paths if any(map(_is_split_name, path))}
    other_paths = {path for path in paths - split_paths if path}
    if not other_paths:
        return bool(split_paths)
    # With train/a.avi beside truck/b.avi, `train` is a class.
    if all(len(path) == 1 for path in split_paths):
        return False
    # With vehicles/train/a.avi beside animals/b.avi, `train` is a subdirectory of one class.
    top_directories = {path[0] for path in split_paths}
    return len(top_directories) > 1 or any(map(_is_split_name, top_directories))


def _validate_class_level(paths: Iterable[DirectoryPath]) -> None:
    """Reject a layout such as day1/cats and day2/cats, in which either level could hold the classes."""
    # For each name in the top two levels, the top-level directories that have that name or contain it.
    top_directories_by_name = defaultdict(set)
    for path in paths:
        for name in path[:2]:
            top_directories_by_name[name].add(path[0])
    for name, top_directories in sorted(top_directories_by_name.items()):
        if len(top_directories) > 1:
            raise UsageError(
                f"It is unclear which directories are the classes: '{name}' occurs under or beside "
                f"{', '.join(sorted(top_directories - {name}))}. Name the classes with --classes A,B,..."
            )


def _validate_class_spellings(classes: Sequence[str]) -> None:
    spelling_counts = Counter(name.casefold() for name in classes)
    if colliding_names := [name for name in classes if spelling_counts[name.casefold()] > 1]:
        raise UsageError(
            f"The class directories {', '.join(colliding_names)} differ only in case. Rename them, "
            "or list them all in --classes if they are different classes."
        )


def _describe_clips(clips: Sequence[Found], options: Options) -> Listing:
    given_classes = options.classes or ()
    paths = _strip_wrapper_directories(clips, given_classes)
    directory_names = {name for path in paths.values() for name in path}
    split_directories = {name for name in directory_names if _is_split_name(name) and name not in given_classes}
    has_splits = bool(split_directories) and _has_split_directories(set(paths.values()))
    distinct_files = {(paths[clip], clip.stem, clip.suffix) for clip in clips}
    stem_counts = Counter((path, stem) for path, stem, _ in distinct_files)

    entries = {}
    problems = []
    class_paths = set()
    for clip, path in paths.items():
        # With a.avi beside a.mp4, the ids need the extensions to be unique.
        file_name = clip.stem if stem_counts[path, clip.stem] == 1 else clip.name
        clip_id = "/".join((*path, file_name))
        split_directory = next((name for name in path if has_splits and name in split_directories), None)
        class_path = tuple(name for name in path if name != split_directory)
        class_name = next((name for name in class_path if not given_classes or name in given_classes), None)
        if class_name is None:
            problems.append(Problem(clip_id, f"not in a directory of {'--classes' if given_classes else 'any class'}"))
        elif has_splits and split_directory is None:
            problems.append(Problem(clip_id, "outside the train, val and test directories"))
        else:
            split = SPLIT_ALIASES[split_directory.lower()] if split_directory else None
            entries[clip] = Entry(clip_id, class_name, split)
            class_paths.add(class_path)

    found_classes = sorted({entry.class_name or "" for entry in entries.values()})
    if not given_classes:
        _validate_class_level(class_paths)
        _validate_class_spellings(found_classes)
    elif empty_classes := [name for name in given_classes if name not in found_classes]:
        raise UsageError(
            f"--classes names {', '.join(empty_classes)}, but no clip is in such a directory. "
            f"The directories with clips are: {', '.join(sorted(directory_names)[:_MAX_LISTED_DIRECTORIES])}."
        )
    protocol = get_given_splits(entries) if has_splits else EIGHTY_TEN_TEN
    return Listing(given_classes or found_classes, entries, {"default": protocol}, problems)


def _tile_whole_videos(timelines: Mapping[Found, Timeline | str], options: Options) -> Listing:
    """Divide each video in the class directories into clips of `options.clip_seconds`."""
    videos = _describe_clips(list(timelines), options)
    entries = {}
    problems = list(videos.problems)
    unused_seconds = Fraction(0)
    for video, entry in videos.entries.items():
        timeline = timelines[video]
        if isinstance(timeline, str):
            problems.append(Problem(entry.id, timeline))
            continue
        spans, remainder_seconds = cuts.tile_span(Span(Fraction(0), timeline.duration), options.clip_seconds, timeline)
        if not spans:
            problems.append(Problem(entry.id, "shorter than --clip-seconds"))
            continue
        unused_seconds += remainder_seconds
        for span in spans:
            clip_id = cuts.format_cut_id(entry.id, span)
            entries[video._replace(span=span)] = entry._replace(id=clip_id, origins=(entry.id,))
    protocol = get_given_splits(entries) or EIGHTY_TEN_TEN
    return Listing(videos.classes, entries, {"default": protocol}, problems, cuts.describe_unused_time(unused_seconds))


def _create_cut_planner(options: Options) -> CutPlanner | None:
    if options.cut_list:
        list_name, data = options.cut_list
        rows = read_cut_list(data, list_name)

        def plan_listed_cuts(timelines: Mapping[Found, Timeline | str]) -> Listing:
            return cuts.plan_cuts(rows, cuts.locate_files(rows, timelines, list_name), timelines, options, list_name)

        return CutPlanner(cuts.create_video_filter(rows), plan_listed_cuts)
    if options.label_lists and (options.clip_seconds or options.background):
        label_lists = read_label_lists(options.label_lists)
        return CutPlanner(_create_list_filter(label_lists), partial(tile_listed_videos, label_lists, options=options))
    if options.background:
        raise UsageError("--background labels the time outside a cut list's intervals. Add --annotations cuts.csv.")
    return CutPlanner(RECIPE.wants, partial(_tile_whole_videos, options=options)) if options.clip_seconds else None


def _create_clip_selector(options: Options) -> ClipSelector | None:
    if not options.label_lists:
        return None
    label_lists = read_label_lists(options.label_lists)
    return ClipSelector(_create_list_filter(label_lists), partial(list_whole_videos, label_lists, options=options))


def _create_list_filter(label_lists: Sequence[LabelList]) -> Callable[[Found], bool]:
    return cuts.create_video_filter(row for label_list in label_lists for rows in label_list.readings for row in rows)


RECIPE: Recipe = Recipe(
    name="folder",
    title="Your own clips: class directories, a list of labels, or a cut list",
    wants=lambda clip: True,
    describe=_describe_clips,
    create_cut_planner=_create_cut_planner,
    supported_options=("classes", "clip_seconds", "background", "cut_list", "label_lists"),
    create_clip_selector=_create_clip_selector,
    layout="CLASS/video or SPLIT/CLASS/video, where a video may be a directory of numbered frames",
    flip=False,
)
