"""Add protocols to a built dataset. Nothing is encoded again."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vidprep.builder.mirror import open_output
from vidprep.builder.publish import publish_protocols
from vidprep.builder.split_request import SplitRequest, create_protocols, describe_empty_cells, read_split_inputs
from vidprep.builder.workspace import open_workspace
from vidprep.dataset import Dataset, Description
from vidprep.errors import UsageError, translate_os_errors
from vidprep.manifests import CLEAN_SUFFIX, Protocol, parse_fraction
from vidprep.storage import PathOrUrl, open_location


@dataclass(frozen=True)
class SplitResult:
    """What `split_dataset` added.

    Attributes:
        protocols: The names of the new protocols.
        description: The new contents of `dataset.json`, with each protocol's counts and fingerprint.
        messages: Other things that the user should know, such as that an edited manifest was renamed.
    """

    protocols: Sequence[str]
    description: Description
    messages: Sequence[str]


@translate_os_errors()
def split_dataset(
    data: PathOrUrl | Dataset,
    *,
    test: float | str | None = None,
    val: float | str | None = None,
    folds: int | None = None,
    train_fraction: float | str | None = None,
    manifest: str | os.PathLike[str] | None = None,
    protocol: str | None = None,
    group_by: str | None = None,
    seed: int = 0,
    name: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> SplitResult:
    """Add a hold-out, folds, a training subset or your own manifest to a built dataset, as `vidprep split` does.

    Give one of: `test` or `val` or both, `folds` with or without `val`, `protocol` with `val`, `train_fraction`,
    `manifest`. A `Dataset` that is already open does not see the new protocols, so open it again.

    Args:
        data: The dataset, or its path or URL.
        test: Hold out this fraction of each class, in whole groups: `0.2` or `"20%"`.
        val: The same, for validation. With `folds` or `protocol`, these clips are taken from each `train` split.
        folds: Add this many protocols, named `NAME1`, `NAME2` and so on.
        train_fraction: Keep this fraction of each class's training clips, in whole groups, and all held-out clips.
            With one `seed`, a smaller fraction gives a subset of a larger one.
        manifest: A CSV file with the columns `id` and `split`.
        protocol: The protocol or the family of folds from which `train_fraction` or `val` derives new ones. For
            `train_fraction`, the default is the dataset's.
        group_by: A metadata column. Clips with the same value in it stay in one split.
        seed: Chooses the hold-out, the folds or the subset.
        name: The name of the new protocol or family. The default comes from the other arguments.
        overwrite: Replace a protocol of that name, unless it is a published one.
        progress: Show progress bars on a terminal.

    Returns:
        The names of the new protocols, and the dataset's new description.

    Raises:
        UsageError: An argument or the manifest is invalid, or the name is taken.
    """
    request = SplitRequest(
        test_share=None if test is None else parse_fraction(test),
        val_share=None if val is None else parse_fraction(val),
        fold_count=folds,
        train_fraction=None if train_fraction is None else parse_fraction(train_fraction, allows_one=True),
        manifest_path=None if manifest is None else Path(manifest).expanduser(),
        base_name=protocol,
        group_by=group_by,
        seed=seed,
        name=name,
    )
    if isinstance(data, Dataset) and data.is_remote:
        location = data.location  # Unlike `data.path`, it has the credentials.
    else:
        location = open_location(data.path if isinstance(data, Dataset) else data)
    with open_output(location, includes_shards=False, progress=progress) as output:
        return _add_protocols(output.directory, request, overwrite)


def _add_protocols(directory: Path, request: SplitRequest, overwrite: bool) -> SplitResult:
    Dataset(directory)  # This reports a wrong path before a lock is created in it.
    with open_workspace(directory) as workspace:
        data = Dataset(directory)
        clips, old_protocols = read_split_inputs(data), data.get_all_protocols()
        new_protocols = create_protocols(request, data, clips)
        workspace.messages += describe_empty_cells(new_protocols, clips)
        for name in new_protocols:
            _check_protocol_name(name, list(old_protocols))
        protocols = _merge_protocols(directory, old_protocols, new_protocols, overwrite)
        for clip in data.description.get("absent_clips", []):  # A protocol that is replaced forgets them.
            clip["splits"] = {
                name: split for name, split in clip["splits"].items() if protocols.get(name) == old_protocols.get(name)
            }
        description = publish_protocols(workspace, data.description, data.index, clips, protocols, data.description)
    return SplitResult(list(new_protocols), description, workspace.messages)


def _check_protocol_name(name: str, existing_names: Sequence[str]) -> None:
    if not re.fullmatch(r"\w[\w-]{0,99}", name) or name.endswith(CLEAN_SUFFIX):
        raise UsageError(f"{name!r} cannot name a protocol. Use letters, digits, _ and -, and no final {CLEAN_SUFFIX}.")
    for existing_name in existing_names:
        if existing_name != name and existing_name.casefold() == name.casefold():
            raise UsageError(
                f"{name!r} differs from the protocol {existing_name!r} only in case. Choose another --name."
            )


def _merge_protocols(
    directory: Path, old_protocols: Mapping[str, Protocol], new_protocols: Mapping[str, Protocol], overwrite: bool
) -> dict[str, Protocol]:
    """A new family of folds replaces all of the old family, even if that had more folds."""
    new_families = {protocol.rule["family"] for protocol in new_protocols.values() if "family" in protocol.rule}
    protocols = {**old_protocols, **new_protocols}
    for name, old_protocol in sorted(old_protocols.items()):
        family = old_protocol.rule.get("family")
        if name not in new_protocols and family not in new_families:
            continue
        is_protected = old_protocol.rule["kind"] == "published" or (family is not None and family not in new_families)
        if name in new_protocols and new_protocols[name].splits == old_protocol.splits:
            # The new rule is needed if it puts the protocol in a family, or groups later clips by a column.
            if is_protected or new_protocols[name].rule.keys().isdisjoint(("family", "group_by")):
                protocols[name] = old_protocol
        elif is_protected:
            raise UsageError(f"The protocol {name!r} stays as it is. Choose another name with --name.")
        elif not overwrite:
            raise UsageError(f"{directory} has a protocol {name!r} already. Choose another --name, or add --overwrite.")
        elif name not in new_protocols:
            del protocols[name]
    return protocols
