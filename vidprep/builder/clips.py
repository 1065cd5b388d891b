"""The first step of a build: have the sources encoded, and have the recipe name and label the clips."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from vidprep.builder.annotations import find_downloaded_lists, read_annotations
from vidprep.builder.encode_queue import EncodeQueue
from vidprep.builder.given_manifest import GivenManifest
from vidprep.builder.request import BuildRequest
from vidprep.builder.scan import ScanItem, ScanResult, SourceScanner
from vidprep.builder.tasks import EncodedClip, Failure
from vidprep.builder.workspace import Workspace
from vidprep.dataset import CONTENT_HASH_DIGITS
from vidprep.errors import DecodeError, Problem, UsageError
from vidprep.manifests import UNLABELLED, Found, Listing, Options, Span, Timeline
from vidprep.sources import identify_dataset

_MAX_EXAMPLE_FILES = 3


@dataclass(frozen=True, slots=True)
class Sample:
    """A clip with its name and its label."""

    id: str
    label: int
    source_name: str
    # See `ClipSpec.digest`.
    digest: str
    # Clips that share one of these are one group.
    origins: tuple[str, ...]
    encoded: EncodedClip
    # As in `Clip.metadata`.
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def content(self) -> str:
        """As in `Clip.content`."""
        return self.digest[:CONTENT_HASH_DIGITS]


@dataclass(frozen=True)
class EncodedClips:
    # What the recipe says of the clips: their classes, protocols and notes.
    listing: Listing
    samples: Mapping[str, Sample]
    # The clips and files that are absent or unreadable.
    problems: Sequence[Problem]
    ignored_files: Sequence[str]
    # How many clips this run encoded, as opposed to reused.
    encoded_count: int

    def get_contents(self) -> dict[str, str]:
        return {clip_id: sample.content for clip_id, sample in self.samples.items()}

    def get_labels(self) -> dict[str, int]:
        return {clip_id: sample.label for clip_id, sample in self.samples.items()}


def encode_clips(
    request: BuildRequest,
    reusable_clips: Mapping[str, EncodedClip],
    manifest: GivenManifest | None,
    workspace: Workspace,
) -> EncodedClips:
    """`reusable_clips` need no encoding. Their keys are their digests."""
    with closing(EncodeQueue(request, workspace, reusable_clips)) as queue:
        listing, first_pass, encoding_pass = _scan_sources(request, workspace, queue)
    clips = _label_clips(listing, encoding_pass)
    if request.settings.fps is None:
        listing.notes += _describe_wrong_frame_counts(listing, clips.samples)
    problems = [*clips.problems, *listing.problems, *first_pass.problems]
    if manifest and clips.samples:
        problems += manifest.find_absent_clips(listing.classes, clips.get_labels(), problems)
    return replace(
        clips, problems=sorted(set(problems)), ignored_files=[*first_pass.ignored_files, *clips.ignored_files]
    )


def check_complete(clips: EncodedClips, allow_missing: bool) -> None:
    if clips.samples and (allow_missing or not clips.problems):
        return
    lines = [f"Absent or unreadable ({len(clips.problems):,}):"]
    lines += [f"  {name}: {cause}" for name, cause in clips.problems]
    if clips.samples:
        lines.append(
            f"The other {len(clips.samples):,} clips are encoded, and a rerun will not repeat them. Fix the sources "
            "and run the command again, or add --allow-missing to finish without these."
        )
    else:
        lines.append("No clip is left to build from.")
    raise DecodeError("\n".join(lines))


def _scan_sources(
    request: BuildRequest, workspace: Workspace, queue: EncodeQueue
) -> tuple[Listing, ScanResult, ScanResult]:
    """The recipe's listing, the first pass over the sources, and the pass that encoded the clips."""
    recipe = request.recipe
    create_scanner = partial(SourceScanner, request, workspace, queue)
    options = read_annotations(request, workspace.spool_directory)

    # Cuts take two passes: one for the length of each video, and one that encodes them.
    cut_planner = recipe.create_cut_planner(options)
    selector = None if cut_planner else recipe.create_clip_selector(options)
    first_pass = create_scanner((cut_planner or selector or recipe).wants, is_probe=bool(cut_planner)).scan()
    if not request.annotations or options.cut_list:
        options.lists |= first_pass.lists or find_downloaded_lists(request, workspace.spool_directory)
    if not first_pass.items:
        raise _create_no_clips_error(request, first_pass, options)
    if cut_planner:
        listing = cut_planner.plan({item.found: _get_timeline(item) for item in first_pass.items})
        spans = _group_spans_by_video(listing)
        return (
            listing,
            first_pass,
            create_scanner(spans.__contains__, spans=spans, hashed_files=first_pass.hashed_files).scan(),
        )
    found_clips = sorted(item.found for item in first_pass.items)
    if selector:
        return selector.describe(found_clips), first_pass, first_pass
    if recipe.describe is None:
        raise UsageError(f"The recipe {recipe.name!r} has no `describe` function, and gave no cut planner. Add one.")
    return recipe.describe(found_clips, options), first_pass, first_pass


def _describe_wrong_frame_counts(listing: Listing, samples: Mapping[str, Sample]) -> list[str]:
    examples = [
        f"{entry.id} has {samples[entry.id].encoded.num_frames:,}, not {entry.frame_count:,}"
        for entry in listing.entries.values()
        if entry.id in samples and entry.frame_count not in (None, samples[entry.id].encoded.num_frames)
    ]
    if not examples:
        return []
    return [
        f"{len(examples):,} clips have another number of frames than the list states: {min(examples)}. All are stored."
    ]


def _get_timeline(item: ScanItem) -> Timeline | str:
    if isinstance(item.outcome, Failure):
        return f"{item.found.name} is unreadable: {item.outcome.cause}"
    assert isinstance(item.outcome, Timeline)
    return item.outcome


def _group_spans_by_video(listing: Listing) -> dict[Found, list[Span]]:
    spans = defaultdict(list)
    for clip in listing.entries:
        assert clip.span
        spans[clip._replace(span=None)].append(clip.span)
    return dict(spans)


def _label_clips(listing: Listing, scan: ScanResult) -> EncodedClips:
    """Join the recipe's entries to the encoded frames. A failure becomes a problem."""
    label_by_class = {None: UNLABELLED} | {name: label for label, name in enumerate(listing.classes)}
    samples: dict[str, Sample] = {}
    source_paths, problems, second_copies = {}, [], []
    for found, digest, outcome in sorted(scan.items, key=lambda item: (item.found.name, item.found)):
        entry = listing.entries.get(found)
        if entry is None:
            continue
        if isinstance(outcome, Failure):
            problems.append(Problem(entry.id, f"{found.name} is unreadable: {outcome.cause}"))
        elif entry.id not in samples:
            assert isinstance(outcome, EncodedClip)
            if entry.class_name not in label_by_class:
                raise UsageError(
                    f"The recipe gives {entry.id} the class {entry.class_name!r}, which is not in `Listing.classes`: "
                    f"{', '.join(listing.classes)}."
                )
            label = label_by_class[entry.class_name]
            samples[entry.id] = Sample(entry.id, label, found.name, digest, entry.origins, outcome, entry.metadata)
            source_paths[entry.id] = found.path
        elif samples[entry.id].digest == digest:
            second_copies.append(f"{found.path} (a second copy)")
        else:
            raise UsageError(
                f"{source_paths[entry.id]} and {found.path} would both be the clip {entry.id}, but they differ. "
                "Rename one, or name only one copy of the dataset."
            )
    for found in listing.entries.keys() - {item.found for item in scan.items}:
        problems.append(Problem(listing.entries[found].id, f"{found.name} disappeared during the build"))
    return EncodedClips(listing, samples, problems, second_copies, scan.encoded_count)


def _create_no_clips_error(request: BuildRequest, scan: ScanResult, options: Options) -> UsageError:
    recipe, sources = request.recipe, ", ".join(map(str, request.sources))
    if user_lists := [options.cut_list] if options.cut_list else options.label_lists:
        lines = [f"No video named in {' or '.join(name for name, _ in user_lists)} is in {sources}."]
        if not options.cut_list:
            lines.append("Expected: a table with the header video,label, or lines of a path and a class number.")
    else:
        lines = [f"No clip for `{recipe.name}` is in {sources}.", f"Expected: {recipe.layout}."]
    if scan.ignored_files:
        lines.append(f"Found instead: {', '.join(scan.ignored_files[:_MAX_EXAMPLE_FILES])}.")
    lines += [f"  {name}: {cause}" for name, cause in scan.problems]
    if recipe.download_patterns and scan.ignored_files:
        other_recipe = identify_dataset(scan.ignored_files)
        if other_recipe and other_recipe is not recipe:
            lines.append(f"Those look like {other_recipe.title}. Try: vidprep build {other_recipe.name} SOURCE")
        else:
            lines.append(
                "For other datasets, see `vidprep build --help`. For your own clips: vidprep build folder SOURCE"
            )
    return UsageError("\n".join(lines))
