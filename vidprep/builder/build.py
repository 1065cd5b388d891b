"""A build from start to finish."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Literal

from vidprep.builder.changes import ClipChanges, check_clips_are_kept, find_changes, list_moved_clips
from vidprep.builder.clips import EncodedClips, check_complete, encode_clips
from vidprep.builder.commit import commit_dataset
from vidprep.builder.existing import (
    ExistingOutput,
    check_remaining_shards,
    check_settings,
    read_existing_output,
    read_previous_dataset,
)
from vidprep.builder.given_manifest import GivenManifest
from vidprep.builder.mirror import open_output
from vidprep.builder.outdated import discard_outdated_clips
from vidprep.builder.pack import pack_clips
from vidprep.builder.protocols import assign_splits
from vidprep.builder.request import (
    BuildRequest,
    create_recipe_options,
    find_default_sources,
    get_recipe,
    get_worker_count,
    open_locations,
)
from vidprep.builder.settings import Settings
from vidprep.builder.shared_footage import audit_clips
from vidprep.builder.workspace import Workspace, check_output_directory, open_workspace
from vidprep.dataset import DESCRIPTION_NAME, Dataset, describe_dataset
from vidprep.errors import CorruptDataError, translate_os_errors
from vidprep.manifests import Recipe, parse_frame_rate
from vidprep.sources import create_not_found_error
from vidprep.storage import PathOrUrl, open_location


@dataclass(frozen=True)
class BuildReport:
    """What a call of `build_dataset` did.

    Attributes:
        sources: The paths and URLs that it read.
        has_changed_output: False if the dataset was already complete.
        encoded_clip_count: How many clips it encoded, as opposed to reused.
        replaced_clip_ids: The clips that vidprep 0.2 or earlier had stored with other frames or another rate.
        ignored_files: The files in the sources that are not clips.
        messages: Other things that the user should know, such as that an edited manifest was renamed.
        renamed_clip_ids: The new ids of the stored clips whose id changed.
        relabelled_clip_ids: The stored clips whose class changed.
        dropped_clip_ids: The stored clips that it removed.
        moved_clip_ids: The stored clips to which the sources or the options gave another default split.
    """

    sources: Sequence[str] = ()
    has_changed_output: bool = False
    encoded_clip_count: int = 0
    replaced_clip_ids: Sequence[str] = ()
    ignored_files: Sequence[str] = ()
    messages: Sequence[str] = ()
    renamed_clip_ids: Sequence[str] = ()
    relabelled_clip_ids: Sequence[str] = ()
    dropped_clip_ids: Sequence[str] = ()
    moved_clip_ids: Sequence[str] = ()


class BuiltDataset(Dataset):
    """A `Dataset` that `build_dataset` returned.

    Attributes:
        build_report: What that call did.
    """

    def __init__(self, path: PathOrUrl, build_report: BuildReport) -> None:
        super().__init__(path)
        self.build_report = build_report


@translate_os_errors()
def build_dataset(
    dataset: str | Recipe,
    sources: PathOrUrl | Sequence[PathOrUrl] = (),
    *,
    output_directory: PathOrUrl | None = None,
    annotations: PathOrUrl | Sequence[PathOrUrl] = (),
    manifest: str | os.PathLike[str] | None = None,
    clip_seconds: float | Fraction | str | None = None,
    background: str | None = None,
    seed: int | None = None,
    classes: Sequence[str] | os.PathLike[str] | None = None,
    group_by: str | None = None,
    allow_missing: bool = False,
    overwrite: bool = False,
    short_side: int = 256,
    fps: float | Fraction | str | None = None,
    quality: int = 85,
    store: Literal["frames", "video"] = "frames",
    decoder: Literal["av", "decord", "ffmpeg"] = "av",
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = False,
) -> BuiltDataset:
    """Turn a dataset, as downloaded, into shards and split manifests, as `vidprep build` does.

    A second call with the same arguments continues a build that stopped, adds new clips and repairs damaged files.
    It also applies new labels and names, for which nothing is encoded.

    Args:
        dataset: A dataset's name, such as `"hockey"` or `"folder"`. Or your own `Recipe`, which can be given as
            `"package.module:RECIPE"`.
        sources: The paths or URLs of directories, archives or videos. By default, the dataset's download is looked
            for in the current directory and in `downloads`.
        output_directory: A path or a URL. The default is `data/DATASET`.
        annotations: Split lists that are not among the sources. For `folder`: a table of videos and labels, lists
            of `PATH LABEL`, or a cut list.
        manifest: A CSV file that gives the splits of the default protocol.
        clip_seconds: For `folder`: divide videos or cuts into clips of this length.
        background: For `folder`: the label for the time that the cut list leaves out.
        seed: For `expanded`: chooses the cuts.
        classes: For `folder`: the class names in label order, or the path of a file with one on each line.
        group_by: Keep clips that have the same value in this metadata column in one split. Later builds remember
            it, until it is given as `""`.
        allow_missing: Finish without the clips that are absent or unreadable, and record them in `dataset.json`.
        overwrite: Allow stored clips to be dropped or replaced, and the classes or the settings to change.
        short_side: Frames are scaled down until their short side has this many pixels.
        fps: Store only the frame that is on screen at each `1 / fps` seconds. A slower video keeps its own rate.
        quality: The JPEG quality from 1 to 100, or its equivalent for the video store.
        store: `"frames"` stores JPEGs, and `"video"` stores H.264, which is smaller and slower to load.
        decoder: The library that decodes the sources.
        workers: The number of encoding processes. The default is one for each CPU core.
        ray: Encode on this Ray cluster: `"auto"`, or its head's `HOST:PORT`.
        progress: Show progress bars on a terminal.

    Returns:
        The built dataset.

    Raises:
        UsageError: An argument or a list is invalid, or the output holds a dataset that differs from the sources.
        DecodeError: Clips are absent or unreadable. The message names each of them.
        NetworkError: A server or the Ray cluster failed.
        ResourceError: The disk is full, or another build is writing to the output.
    """
    recipe = get_recipe(dataset)
    annotation_locations = open_locations(annotations)
    request = BuildRequest(
        recipe=recipe,
        recipe_options=create_recipe_options(recipe, classes, clip_seconds, background, seed),
        settings=Settings(short_side, quality, store, decoder, fps=None if fps is None else parse_frame_rate(fps)),
        sources=open_locations(sources) or find_default_sources(recipe, annotation_locations),
        annotations=annotation_locations,
        manifest_path=None if manifest is None else Path(manifest).expanduser(),
        group_by=group_by,
        allow_missing=allow_missing,
        overwrite=overwrite,
        worker_count=get_worker_count(workers),
        ray_address=ray,
        progress=progress,
    )
    output_directory = output_directory or f"data/{recipe.name}"
    with open_output(open_location(output_directory), request.sources, progress=progress) as output:
        build = _run_build if request.sources else _check_finished_build
        report = build(request, output.directory)
    has_changed_output = report.has_changed_output or output.has_uploaded
    return BuiltDataset(output_directory, replace(report, has_changed_output=has_changed_output))


def _run_build(request: BuildRequest, output_directory: Path) -> BuildReport:
    """The steps of a build. Each returns an immutable record, and only the last one changes the dataset."""
    check_output_directory(output_directory, request.sources, request.recipe)
    manifest = GivenManifest.read(request.manifest_path) if request.manifest_path else None
    with open_workspace(output_directory, f"{request.recipe.name}-{request.settings.compute_digest()}") as workspace:
        existing, clips, changes = _read_clips(request, manifest, workspace)
        if not request.overwrite:
            check_clips_are_kept(existing, clips, changes, output_directory)
        check_complete(clips, request.allow_missing)
        existing = discard_outdated_clips(existing, clips.samples)
        duplicate_pairs = audit_clips(request, clips, existing.dataset, changes)
        splits = assign_splits(request, clips, duplicate_pairs, existing, manifest)
        shards = pack_clips(request, clips, splits, existing.dataset, changes, workspace)
        commit_dataset(request, clips, splits, shards, existing, workspace)
        workspace.clear()
    return BuildReport(
        sources=[str(source) for source in request.sources],
        has_changed_output=workspace.has_changed_output or request.overwrite or existing.has_invalid_shards,
        encoded_clip_count=clips.encoded_count,
        replaced_clip_ids=existing.replaced_ids,
        ignored_files=clips.ignored_files,
        messages=[*splits.messages, *workspace.messages],
        renamed_clip_ids=changes.renamed_ids,
        relabelled_clip_ids=changes.relabelled_ids,
        dropped_clip_ids=changes.dropped_ids,
        moved_clip_ids=list_moved_clips(existing, changes, splits.protocols),
    )


def _read_clips(
    request: BuildRequest, manifest: GivenManifest | None, workspace: Workspace
) -> tuple[ExistingOutput, EncodedClips, ClipChanges]:
    """Encode the clips that are not stored intact. An edit does not read the shards that look unmodified."""
    existing = read_existing_output(request, workspace.output_directory)
    clips = encode_clips(request, existing.get_reusable_clips(), manifest, workspace)
    changes = find_changes(existing, clips)
    if not changes.has_edits:
        reusable_count = len(existing.get_reusable_clips())
        existing = check_remaining_shards(existing, request.progress)
        if len(existing.get_reusable_clips()) < reusable_count:
            repaired = encode_clips(request, existing.get_reusable_clips(), manifest, workspace)
            clips = replace(repaired, encoded_count=clips.encoded_count + repaired.encoded_count)
            changes = find_changes(existing, clips)
    return existing, clips, changes


def _check_finished_build(request: BuildRequest, output_directory: Path) -> BuildReport:
    """There are no sources. That is not an error if the download was deleted after the build."""
    not_found_error = create_not_found_error(request.recipe)
    needs_sources = (
        request.overwrite or request.manifest_path or request.group_by or not request.recipe.download_patterns
    )
    if needs_sources or not (output_directory / DESCRIPTION_NAME).exists():
        raise not_found_error
    check_settings(request, describe_dataset(output_directory), output_directory)
    previous = read_previous_dataset(output_directory, request.progress)
    if previous.check_shards(previous.unchecked_shards, request.progress).invalid_shards:
        raise CorruptDataError(f"{output_directory} is damaged, and repairing it needs the source. {not_found_error}")
    return BuildReport()
