"""Run the leak audit again on a built dataset, without its sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vidprep.builder.mirror import open_output
from vidprep.builder.publish import publish_protocols
from vidprep.builder.request import get_worker_count
from vidprep.builder.split_request import read_split_inputs
from vidprep.builder.workspace import Workspace, open_workspace
from vidprep.dataset import Dataset, Description, create_file_record, ensure_dataset
from vidprep.duplicates import DuplicatePair, find_duplicate_pairs, read_audited_clips, serialize_pairs, summarize_pairs
from vidprep.errors import UsageError, translate_os_errors
from vidprep.manifests import group_by_key, merge_groups
from vidprep.storage import PathOrUrl, open_location


@dataclass(frozen=True)
class AuditResult:
    """What `audit_dataset` found.

    Attributes:
        pairs: The ids of each two clips that share footage, as in `duplicates.csv`.
        description: The new contents of `dataset.json`, with each protocol's leaks.
        messages: Other things that the user should know, such as that an edited manifest was renamed.
    """

    pairs: Sequence[tuple[str, str]]
    description: Description
    messages: Sequence[str]


@translate_os_errors()
def audit_dataset(data: PathOrUrl | Dataset, *, progress: bool = False) -> AuditResult:
    """Search a built dataset for shared footage again, as `vidprep audit` does. No clip changes its split.

    It rewrites `duplicates.csv`, joins the groups of the new pairs, and updates each protocol's leaks and its clean
    variant. A `Dataset` that is already open does not see the result, so open it again.

    Args:
        data: The dataset, or its path or URL.
        progress: Show progress bars on a terminal.

    Raises:
        UsageError: There is no dataset at `data`, or its clips changed during the audit.
        CorruptDataError: A clip is damaged.
        ResourceError: A build is writing to the dataset.
    """
    dataset = ensure_dataset(data)
    clips = read_audited_clips(dataset, progress=progress)
    pairs = find_duplicate_pairs(clips, worker_count=get_worker_count(None), progress=progress)
    # Unlike `dataset.path`, `dataset.location` has the credentials.
    location = dataset.location if dataset.is_remote else open_location(dataset.path)
    with (
        open_output(location, includes_shards=False, progress=progress) as output,
        open_workspace(output.directory) as workspace,
    ):
        current_dataset = Dataset(output.directory)
        if current_dataset.description["shards"] != dataset.description["shards"]:
            raise UsageError(f"{dataset.path} was built again after it was opened. Run the audit again.")
        description = _publish_pairs(workspace, current_dataset, pairs)
    return AuditResult([(pair.a, pair.b) for pair in pairs], description, workspace.messages)


def _publish_pairs(workspace: Workspace, dataset: Dataset, pairs: Sequence[DuplicatePair]) -> Description:
    clips = read_split_inputs(dataset)
    # The stored groups stay joined, because they also stand for source videos, which only a build can tell apart.
    groups = merge_groups(clips.groups, [*group_by_key(clips.groups), *((pair.a, pair.b) for pair in pairs)])
    row_by_id = {clip_id: row for row, clip_id in enumerate(dataset.index.iterate_ids())}
    rows = dataset.index.rows.copy()
    rows["group"] = [row_by_id[groups[clip_id]] for clip_id in row_by_id]

    old_table, *other_tables = dataset.description["tables"]
    table = serialize_pairs(pairs, clips.labels)
    workspace.write_output_file(old_table["path"], table)
    fields = {
        **dataset.description,
        **summarize_pairs(pairs, clips.labels),
        "tables": [create_file_record(old_table["path"], table), *other_tables],
    }
    index = replace(dataset.index, rows=rows)
    protocols = dataset.get_all_protocols()
    return publish_protocols(workspace, fields, index, clips._replace(groups=groups), protocols, dataset.description)
