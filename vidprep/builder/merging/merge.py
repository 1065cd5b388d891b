"""A merge from start to finish. Its last two steps are those of a build."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from vidprep.builder.changes import find_changes
from vidprep.builder.clips import EncodedClips, Sample
from vidprep.builder.commit import commit_dataset
from vidprep.builder.existing import OVERWRITE_ADVICE, ExistingOutput
from vidprep.builder.merging.classes import MergedClasses, merge_classes
from vidprep.builder.merging.inputs import MergeInput, check_settings, open_inputs, open_local_copy, read_samples
from vidprep.builder.merging.protocols import group_samples, merge_protocols
from vidprep.builder.mirror import open_output
from vidprep.builder.pack import pack_clips
from vidprep.builder.protocols import SplitAssignment
from vidprep.builder.request import BuildRequest, get_worker_count
from vidprep.builder.settings import Settings
from vidprep.builder.workspace import Workspace, check_output_directory, open_workspace
from vidprep.dataset import (
    DESCRIPTION_NAME,
    MERGE_WORKSPACE_KEY,
    WORK_DIRECTORY,
    Dataset,
    describe_dataset,
    has_build_output,
)
from vidprep.duplicates import DuplicatePair, find_duplicate_pairs, read_audited_clips
from vidprep.errors import CorruptDataError, Problem, UsageError, translate_os_errors
from vidprep.manifests import RECIPES, Listing, Options, Recipe, SplitInputs, parse_class_map
from vidprep.progress import track_progress
from vidprep.storage import LocalLocation, PathOrUrl, open_location


@translate_os_errors()
def merge_datasets(
    datasets: Sequence[PathOrUrl | Dataset],
    *,
    output_directory: PathOrUrl,
    class_map: str | Mapping[str, str] | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Dataset:
    """Copy built datasets into a new one without encoding them again, as `vidprep merge` does.

    Each clip keeps its split, group and metadata, and its id gains the name of its dataset's directory. The leak audit
    runs across the datasets, and a clip that shares footage with another dataset's held-out clip is not trained on.
    A second call with the same arguments finishes a merge that stopped, and repairs damaged files.

    Args:
        datasets: Two or more datasets, or their paths or URLs. They need the same `store`, `short_side` and `fps`.
        output_directory: A path or a URL.
        class_map: New class names, as `{"fight": "violent"}` or `"fight=violent"`. Classes that have one name are
            joined. `NAME/OLD` renames a class only in the dataset whose directory is `NAME`.
        overwrite: Replace another dataset in `output_directory`.
        progress: Show progress bars on a terminal.

    Returns:
        The merged dataset.

    Raises:
        UsageError: An argument is invalid, the datasets' settings differ, or the output holds another dataset.
        CorruptDataError: One of the datasets is damaged.
        NetworkError: A server failed.
        ResourceError: The disk is full, or another command is writing to the output.
    """
    inputs = open_inputs(datasets)
    notes = check_settings(inputs)
    classes = merge_classes(inputs, {} if class_map is None else parse_class_map(class_map))
    request = _create_request(inputs, classes, overwrite, progress)
    with open_output(open_location(output_directory), request.sources, progress=progress) as output:
        _check_output(output.directory, request)
        with open_workspace(output.directory, MERGE_WORKSPACE_KEY) as workspace:
            _run_merge(request, inputs, classes, notes, workspace)
    return Dataset(output_directory)


def _create_request(
    inputs: Sequence[MergeInput], classes: MergedClasses, overwrite: bool, progress: bool
) -> BuildRequest:
    """What the steps of a build need to know. Of the settings, they use only the store."""
    recipe = Recipe("merged", "Merged", "", lambda clip: False, flip=classes.flip, flip_pairs=classes.flip_pairs)
    return BuildRequest(
        recipe=recipe,
        sources=[each.data.location if each.data.is_remote else open_location(each.data.path) for each in inputs],
        annotations=(),
        manifest_path=None,
        settings=Settings(store=inputs[0].data.description["settings"]["store"]),
        recipe_options=Options(),
        allow_missing=False,
        overwrite=overwrite,
        worker_count=get_worker_count(None),
        ray_address=None,
        progress=progress,
    )


def _check_output(directory: Path, request: BuildRequest) -> None:
    check_output_directory(directory, request.sources, request.recipe)
    is_finished = (directory / DESCRIPTION_NAME).exists()
    is_unfinished_merge = (directory / WORK_DIRECTORY / MERGE_WORKSPACE_KEY).exists()
    if has_build_output(LocalLocation(directory)) and not (is_finished or is_unfinished_merge or request.overwrite):
        raise UsageError(f"{directory} holds an unfinished or damaged build. {OVERWRITE_ADVICE}")


def _run_merge(
    request: BuildRequest,
    inputs: Sequence[MergeInput],
    classes: MergedClasses,
    setting_notes: Sequence[str],
    workspace: Workspace,
) -> None:
    merge_digest = _compute_merge_digest(inputs, classes)
    existing = _read_existing_output(workspace.output_directory, merge_digest, request.overwrite)
    local_copies = [open_local_copy(each, workspace, request.progress) for each in inputs]
    try:
        samples = _read_all_samples(inputs, local_copies, classes, request.progress)
        duplicate_pairs = _audit_inputs(inputs, local_copies, request.progress)
        labels = {clip_id: sample.label for clip_id, sample in samples.items()}
        split_inputs = SplitInputs(
            classes.names,
            labels,
            group_samples(inputs, samples, duplicate_pairs),
            {clip_id: sample.metadata for clip_id, sample in samples.items()},
        )
        protocols, protocol_notes = merge_protocols(inputs, split_inputs, samples)
        splits = SplitAssignment(duplicate_pairs, split_inputs, {**protocols, **existing.protocols}, absent_clips=())
        notes = [*_describe_inputs(inputs), *setting_notes, *classes.notes, *protocol_notes]
        clips = EncodedClips(Listing(classes.names, {}, {}, notes=notes), samples, _list_problems(inputs), (), 0)
        shards = pack_clips(request, clips, splits, None, find_changes(ExistingOutput(), clips), workspace)
    except CorruptDataError as error:
        # The advice in a build's own messages does not apply here.
        paths = " and ".join(str(each.data.path) for each in inputs)
        raise CorruptDataError(f"{error} One of {paths} must be repaired first: `vidprep verify` finds it.") from error

    largest_description = max((each.data for each in inputs), key=len).description
    merge_fields = {
        "settings": largest_description["settings"],
        "libraries": largest_description["libraries"],
        "merged_from": [source for each in inputs for source in each.list_sources()],
        "merge_digest": merge_digest,
    }
    commit_dataset(request, clips, splits, shards, existing, workspace, merge_fields)
    workspace.clear()


def _compute_merge_digest(inputs: Sequence[MergeInput], classes: MergedClasses) -> str:
    arguments = [[(each.name, each.compute_digest()) for each in inputs], classes.names, classes.labels_by_input]
    return hashlib.sha256(json.dumps(arguments).encode()).hexdigest()[:16]


def _read_existing_output(directory: Path, merge_digest: str, overwrite: bool) -> ExistingOutput:
    """A repeated merge keeps the protocols that `vidprep split` has added."""
    if not (directory / DESCRIPTION_NAME).exists():
        return ExistingOutput()
    description = None
    try:
        description = describe_dataset(directory)
        if description.get("merge_digest") == merge_digest:
            return ExistingOutput(description, protocols=Dataset(directory).get_all_protocols())
        conflict = "a dataset that differs from this merge"
    except CorruptDataError:
        conflict = "a damaged dataset"
    if not overwrite:
        raise UsageError(f"{directory} holds {conflict}. {OVERWRITE_ADVICE}")
    return ExistingOutput(description)


def _read_all_samples(
    inputs: Sequence[MergeInput], local_copies: Sequence[Dataset], classes: MergedClasses, progress: bool
) -> dict[str, Sample]:
    arguments = zip(inputs, local_copies, classes.labels_by_input, strict=True)
    samples = (sample for input_arguments in arguments for sample in read_samples(*input_arguments))
    tracked_samples = track_progress(
        samples, "Reading", unit="clip", total=sum(map(len, local_copies)), enabled=progress
    )
    return {sample.id: sample for sample in tracked_samples}


def _audit_inputs(inputs: Sequence[MergeInput], local_copies: Sequence[Dataset], progress: bool) -> list[DuplicatePair]:
    audited_clips = {}
    for merge_input, local_copy in zip(inputs, local_copies, strict=True):
        for clip_id, audited_clip in read_audited_clips(local_copy, progress=progress).items():
            audited_clips[merge_input.get_merged_id(clip_id)] = audited_clip
    return find_duplicate_pairs(audited_clips, worker_count=get_worker_count(None), progress=progress)


def _describe_inputs(inputs: Sequence[MergeInput]) -> list[str]:
    notes = ["Merged from " + ", ".join(f"{each.name} ({len(each.data):,} clips)" for each in inputs) + "."]
    for source in (source for each in inputs for source in each.list_sources()):
        if source["dataset"] in RECIPES and not RECIPES[source["dataset"]].audit:
            notes.append(f"The leak audit is off for {source['name']}, so only its identical files were looked for.")
    return notes


def _list_problems(inputs: Sequence[MergeInput]) -> list[Problem]:
    return [
        Problem(each.get_merged_id(problem["name"]), problem["cause"])
        for each in inputs
        for problem in each.data.description["left_out"]
    ]
