"""What a build finds in its output directory."""

import tarfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from vidprep.builder.given_manifest import GivenManifest, get_protocol_name
from vidprep.builder.request import BuildRequest
from vidprep.builder.tasks import EncodedClip
from vidprep.dataset import (
    CONTENT_HASH_DIGITS,
    DESCRIPTION_NAME,
    Dataset,
    Description,
    describe_dataset,
    find_corrupt_files,
    find_hashed_files,
    scan_shard,
)
from vidprep.errors import CorruptDataError, UsageError
from vidprep.manifests import CLEAN_SUFFIX, Protocol, write_manifest
from vidprep.storage import LocalLocation

OVERWRITE_ADVICE = "Add --overwrite to replace it, or choose another directory with --out."
_OUTDATED_VERSIONS = ("0.1.0", "0.2.0")


class IntactClip(NamedTuple):
    digest: str
    source_name: str
    encoded: EncodedClip


@dataclass(frozen=True)
class PreviousDataset:
    """A finished dataset whose encoded clips the build reuses."""

    directory: Path
    data: Dataset
    shard_index_by_id: Mapping[str, int]
    # The indices of the shards that must be written again.
    invalid_shards: frozenset[int]
    # The clips of the other shards, by id.
    intact_clips: Mapping[str, IntactClip]
    # The indices of the shards whose checksums have not been computed.
    unchecked_shards: frozenset[int]

    @property
    def is_outdated(self) -> bool:
        """Whether its clips were stored by a version that took wrong frames or a wrong rate from some videos."""
        return self.data.description["libraries"].get("vidprep") in _OUTDATED_VERSIONS

    def check_shards(self, shard_indices: Collection[int], progress: bool) -> Self:
        """Invalidate those of these shards that have a wrong checksum."""
        if not shard_indices:
            return self
        shards = {index: self.data.description["shards"][index] for index in sorted(shard_indices)}
        faults = find_corrupt_files(self.data, list(shards.values()), progress)
        checked = replace(self, unchecked_shards=self.unchecked_shards.difference(shards))
        return checked.invalidate_shards({index for index, shard in shards.items() if shard["path"] in faults})

    def invalidate_shards(self, shard_indices: Collection[int]) -> Self:
        invalid_shards = self.invalid_shards.union(shard_indices)
        intact_clips = {
            clip_id: clip
            for clip_id, clip in self.intact_clips.items()
            if self.shard_index_by_id[clip_id] not in invalid_shards
        }
        return replace(self, invalid_shards=invalid_shards, intact_clips=intact_clips)


@dataclass(frozen=True)
class ExistingOutput:
    description: Description | None = None
    # None if there is no dataset, or if the build replaces it.
    dataset: PreviousDataset | None = None
    # The splits to keep, even with `overwrite`. The default protocol is first.
    protocols: Mapping[str, Protocol] = field(default_factory=dict)
    # If no dataset opens, the manifests in the directory keep the splits instead.
    manifests: Sequence[GivenManifest] = ()
    # The content hash of each stored clip, by id.
    contents: Mapping[str, str] = field(default_factory=dict)
    # The clips of an outdated dataset that this build replaces.
    replaced_ids: Sequence[str] = ()

    @property
    def has_invalid_shards(self) -> bool:
        return self.dataset is not None and bool(self.dataset.invalid_shards)

    def get_reusable_clips(self) -> dict[str, EncodedClip]:
        """By digest."""
        if self.dataset is None or self.dataset.is_outdated:
            return {}
        return {clip.digest: clip.encoded for clip in self.dataset.intact_clips.values()}


def read_existing_output(request: BuildRequest, directory: Path) -> ExistingOutput:
    description = None
    if (directory / DESCRIPTION_NAME).exists():
        with suppress(CorruptDataError):  # The dataset is then built again.
            description = describe_dataset(directory)
            if not request.overwrite:
                check_settings(request, description, directory)
            is_outdated = description["libraries"].get("vidprep") in _OUTDATED_VERSIONS
            is_replaced = request.overwrite and (is_outdated or bool(_list_changed_settings(request, description)))
            dataset = None if is_replaced else read_previous_dataset(directory, request.progress)
            if description["dataset"] != request.recipe.name:
                return ExistingOutput(description, dataset)
            data = dataset.data if dataset else Dataset(directory)
            return ExistingOutput(description, dataset, data.get_all_protocols(), contents=data.index.get_contents())
    manifests = [
        GivenManifest.read(path)
        for path in sorted(directory.glob("manifests/*.csv"))
        if path.stem == get_protocol_name(path) and not path.stem.endswith(CLEAN_SUFFIX) and not _has_no_rows(path)
    ]
    was_committed = (directory / DESCRIPTION_NAME).exists() or any(directory.glob("index-*.npz"))
    contents = _scan_stored_contents(directory, description) if was_committed else {}
    return ExistingOutput(description, manifests=manifests, contents=contents)


def _has_no_rows(manifest_path: Path) -> bool:
    """A dataset of unlabelled clips has such a manifest."""
    return manifest_path.read_bytes() == write_manifest({}, {}, {}, str, {})


def _scan_stored_contents(directory: Path, description: Description | None) -> dict[str, str]:
    """Without an index, the shards themselves say which clips they hold."""
    paths = (
        [shard["path"] for shard in description["shards"]]
        if description
        else find_hashed_files(LocalLocation(directory))
    )
    contents = {}
    for path in paths:
        with suppress(tarfile.TarError, ValueError, KeyError, FileNotFoundError):
            for metadata, _ in scan_shard(directory / path):
                contents[metadata["id"]] = metadata["source_sha256"][:CONTENT_HASH_DIGITS]
    return contents


def read_previous_dataset(directory: Path, progress: bool) -> PreviousDataset:
    """This reads each clip's metadata, and all of each shard that was modified after the last commit."""
    data = Dataset(directory)
    shards = data.description["shards"]
    shard_paths = [directory.absolute() / shard["path"] for shard in shards]
    shard_index_by_id = dict(zip(data.index.iterate_ids(), data.index.rows["shard"].tolist(), strict=True))
    intact_clips, invalid_shards = {}, set()
    for row, (clip_id, shard_index) in enumerate(shard_index_by_id.items()):
        try:
            with data.open_clip(row) as clip:
                metadata = clip.read_metadata()
        except CorruptDataError:
            invalid_shards.add(shard_index)
        else:
            encoded = EncodedClip.from_metadata(shard_paths[shard_index], clip.extent, metadata)
            intact_clips[clip_id] = IntactClip(metadata["source_sha256"], metadata["name"], encoded)
    unchecked_shards = frozenset(range(len(shards)))
    previous = PreviousDataset(directory, data, shard_index_by_id, frozenset(), intact_clips, unchecked_shards)
    commit_time = (directory / DESCRIPTION_NAME).stat().st_mtime_ns
    modified_shards = [
        index for index, shard in enumerate(shards) if _is_modified(shard_paths[index], shard["size"], commit_time)
    ]
    return previous.invalidate_shards(invalid_shards).check_shards(modified_shards, progress)


def _is_modified(path: Path, expected_size: int, commit_time: int) -> bool:
    try:
        status = path.stat()
    except FileNotFoundError:
        return True
    return status.st_size != expected_size or status.st_mtime_ns >= commit_time


def check_remaining_shards(existing: ExistingOutput, progress: bool) -> ExistingOutput:
    if existing.dataset is None:
        return existing
    return replace(existing, dataset=existing.dataset.check_shards(existing.dataset.unchecked_shards, progress))


def check_settings(request: BuildRequest, description: Description, directory: Path) -> None:
    if changes := _list_changed_settings(request, description):
        raise UsageError(f"{directory} was built with other settings ({'; '.join(changes)}). {OVERWRITE_ADVICE}")


def _list_changed_settings(request: BuildRequest, description: Description) -> list[str]:
    old_settings = {"dataset": description["dataset"], **description["settings"]}
    new_settings = {"dataset": request.recipe.name, **request.settings.to_dict()}
    return [
        f"{key.replace('_', '-')} {old_settings.get(key)}, not {new_settings.get(key)}"
        for key in new_settings | old_settings
        if old_settings.get(key) != new_settings.get(key)
    ]
