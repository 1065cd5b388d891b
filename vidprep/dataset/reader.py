"""A built dataset: its clips, splits and frames."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from vidprep.dataset.description import COMMIT_MARKER, REPAIR_ADVICE, FileRecord, matches_checksum, read_description
from vidprep.dataset.frame_codec import FrameCodec, Packets
from vidprep.dataset.index import SPLIT_CODES, Index, IndexRow
from vidprep.dataset.metadata import MetadataColumns, parse_metadata_columns
from vidprep.dataset.shards import ClipExtent, StoredClip
from vidprep.dataset.stores import get_codec
from vidprep.errors import (
    CorruptDataError,
    NetworkError,
    ResourceError,
    UsageError,
    VidprepError,
    is_resource_error,
    translate_os_errors,
)
from vidprep.manifests import (
    CLEAN_SUFFIX,
    RECIPES,
    ManifestRow,
    Protocol,
    SplitInputs,
    find_column_name,
    is_truncated_or_corrupt,
    match_rows,
    read_manifest,
    write_manifest,
)
from vidprep.storage import DEFAULT_CACHE_GB, ByteRange, PathOrUrl, SampleExtent, Store, open_store

_EXPORT_JPEG_QUALITY = 95


@dataclass(frozen=True, slots=True)
class Clip:
    """One clip of a built dataset.

    Attributes:
        id: Its name, which is unique in the dataset.
        label: The index of its class in `Dataset.classes`, or -1 if it has none.
        group: The id of the first clip in its group. A group's clips share footage or a source video.
        num_frames: How many frames are stored.
        width: The stored width in pixels.
        height: The stored height in pixels.
        fps: Its frame rate, or None if it was built from image files.
        content: The first 16 hexadecimal digits of its source file's SHA-256. The cuts of one video share them.
        metadata: Its text in each of `Dataset.metadata_columns`, such as `{"camera": "north"}`. An empty cell is `""`.
    """

    id: str
    label: int
    group: str
    num_frames: int
    width: int
    height: int
    fps: float | None
    content: str
    metadata: dict[str, str] = field(default_factory=dict, hash=False)


class Dataset:
    """A built dataset. It keeps no file open, so threads can share it and processes can pickle it.

    Attributes:
        path: Its absolute path, or its URL without credentials.
        classes: The class names, in label order.
        protocols: The names of its protocols. A protocol assigns clips to `train`, `val` and `test`.
        default_protocol: The protocol that is used when none is named.
        metadata_columns: The sorted names of the further columns in the list that it was built from.
        description: The contents of `dataset.json`.
    """

    @translate_os_errors()
    def __init__(self, source: PathOrUrl | Store) -> None:
        self._store = open_store(source) if isinstance(source, str | os.PathLike) else source
        root = self.location = self._store.root
        self.path: Path | str = root.local_path.absolute() if root.local_path else str(root)
        self.is_remote = root.is_remote
        self.name = self.path.name if isinstance(self.path, Path) else self.path.rpartition("/")[2]
        self.description = read_description(self._store)
        try:
            self.index = self._read_index()
        except CorruptDataError:  # A build may have just committed, and removed the index that the description named.
            self.description = read_description(self._store)
            self.index = self._read_index()
        self.classes = list(self.description["classes"])
        self.protocols = list(self.description["protocols"])
        self.default_protocol = self.description["default_protocol"]
        metadata = self.description.get("metadata")
        self.metadata_columns = list(metadata["columns"]) if metadata else []

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        return f"<vidprep dataset {str(self.path)!r}: {len(self)} clips, {len(self.classes)} classes>"

    @property
    def codec(self) -> FrameCodec:
        return get_codec(self.description["settings"]["store"])

    def clips(self, split: str | None = None, *, protocol: str | None = None) -> list[Clip]:
        """List clips in id order.

        Args:
            split: `"train"`, `"val"` or `"test"`. Without it, all clips are listed, or all that `protocol` uses.
            protocol: The protocol that defines the split. The default is the dataset's.
        """
        clip_ids = list(self.index.iterate_ids())
        rows = np.arange(len(self)) if split is None and protocol is None else self.get_rows(split, protocol)
        columns = ["label", "group", "num_frames", "width", "height", "fps", "content"]
        records = zip(rows.tolist(), self.index.rows[columns][rows].tolist(), strict=True)
        clips = [
            Clip(clip_ids[row], label, clip_ids[group], num_frames, width, height, fps or None, f"{content:016x}")
            for row, (label, group, num_frames, width, height, fps, content) in records
        ]
        for name, values in self._metadata.items():
            for clip, row in zip(clips, rows.tolist(), strict=True):
                clip.metadata[name] = values[row]
        return clips

    def get_metadata_column(self, name: str) -> list[str]:
        """Return each clip's text in one metadata column, in the order of `clips()`. An empty cell is `""`.

        Args:
            name: One of `metadata_columns`, in any case.

        Raises:
            UsageError: There is no such column.
        """
        return list(self._metadata[find_column_name(name, self.metadata_columns, str(self.path))])

    def splits(self, protocol: str | None = None) -> dict[str, str]:
        """Map the id of each clip in a protocol to its split.

        Args:
            protocol: The default is the dataset's.
        """
        return self._get_splits(self.resolve_protocol(protocol))

    def read_frames(self, id: str, frames: Sequence[int] | None = None) -> NDArray[np.uint8]:
        """Decode a clip's frames.

        Args:
            id: The clip's id.
            frames: The indices of the frames, from 0. The default is all of them.

        Returns:
            uint8 [N, H, W, 3], in RGB order.
        """
        row = self.index.find_row(id)
        if row is None:
            raise UsageError(f"{self.path} has no clip {id!r}. Ids look like {self.index.get_id(0)!r}.")
        clip = self.index.get_row(row)
        frame_indices = range(clip.num_frames) if frames is None else frames
        for frame_index in frame_indices:
            if not 0 <= frame_index < clip.num_frames:
                raise UsageError(f"The clip {id!r} has frames 0 to {clip.num_frames - 1}, and no frame {frame_index}.")
        pixels = np.empty((len(frame_indices), clip.height, clip.width, 3), np.uint8)
        self.codec.decode_rgb(self.read_packets(row, frame_indices), frame_indices, pixels)
        return pixels

    def resolve_protocol(self, protocol: str | None = None) -> str:
        """The stored name of `protocol`, or of the default one. Its manifest is checked against the index."""
        protocol = protocol or self.default_protocol
        if protocol not in self.protocols:
            protocol = protocol.removesuffix(CLEAN_SUFFIX)  # Only a protocol that leaks has a separate clean variant.
        if protocol not in self.protocols:
            message = f"{self.path} has no protocol {protocol!r}. It has: {', '.join(self.protocols)}."
            if families := dict.fromkeys(filter(None, map(self.get_protocol_family, self.protocols))):
                message += f" `train` and `eval` also accept a family of folds: {', '.join(families)}."
            raise UsageError(message)
        try:
            self._check_manifest(protocol)
        except VidprepError:
            # A later build rewrites the manifests before it commits. This object continues with the index that it has.
            is_being_committed = not self.is_remote and Path(self.path, COMMIT_MARKER).exists()
            if not is_being_committed and read_description(self._store) == self.description:
                raise
        return protocol

    def get_rows(self, split: str | None, protocol: str | None = None) -> NDArray[np.int64]:
        """The index rows of a split's clips, or of all the clips that the protocol uses."""
        protocol = self.resolve_protocol(protocol)
        split_names = self.description["protocols"][protocol]["counts"]
        if split is not None and split not in list(split_names):
            raise UsageError(f"The protocol {protocol!r} has no split {split!r}. It has: {', '.join(split_names)}.")
        codes = self.index.splits[self.protocols.index(protocol)]
        return np.flatnonzero(codes if split is None else codes == SPLIT_CODES[split])

    def get_all_protocols(self) -> dict[str, Protocol]:
        """The protocols as the index has them. Their manifests are not checked."""
        summaries = self.description["protocols"]
        return {name: Protocol(self._get_splits(name), summary["rule"]) for name, summary in summaries.items()}

    def list_base_protocols(self) -> list[str]:
        """`protocols` without the clean variants, which follow from the others."""
        return [name for name, summary in self.description["protocols"].items() if summary["rule"]["kind"] != "clean"]

    def get_protocol_family(self, protocol: str) -> str | None:
        """The family of folds that `protocol` belongs to: `fold` for `fold3`, and `fold-clean` for `fold3-clean`."""
        base_name = protocol.removesuffix(CLEAN_SUFFIX)
        family: str | None = self.description["protocols"][base_name]["rule"].get("family")
        if recipe := RECIPES.get(self.description["dataset"]):
            family = next((name for name, members in recipe.protocol_families.items() if base_name in members), family)
        return family and family + protocol.removeprefix(base_name)

    def list_family_members(self, name: str) -> list[str]:
        """The folds of the family `name`, or their clean variants for NAME-clean. A protocol's name has none."""
        family = name.removesuffix(CLEAN_SUFFIX)
        if family in self.protocols:
            return []
        members = [protocol for protocol in self.protocols if self.get_protocol_family(protocol) == family]
        members.sort(key=lambda protocol: (len(protocol), protocol))  # fold2 precedes fold10.
        return [self.resolve_protocol(member + name.removeprefix(family)) for member in members]

    def get_clip_origin(self, clip_id: str) -> tuple[str, str]:
        """The name of the recipe that built a clip, and the clip's id before any merge."""
        for source in self.description.get("merged_from", ()):
            if clip_id.startswith(prefix := f"{source['name']}/"):
                return source["dataset"], clip_id.removeprefix(prefix)
        return self.description["dataset"], clip_id

    def get_split_inputs(self) -> SplitInputs:
        clip_ids = list(self.index.iterate_ids())
        labels = dict(zip(clip_ids, self.index.rows["label"].tolist(), strict=True))
        group_rows = self.index.rows["group"].tolist()
        groups = {clip_id: clip_ids[row] for clip_id, row in zip(clip_ids, group_rows, strict=True)}
        return SplitInputs(self.classes, labels, groups)

    def read_replaced_manifest(self, protocol: str) -> list[ManifestRow]:
        """The rows of a protocol's manifest if the file differs from what the build wrote, and otherwise none."""
        manifest = self.description["protocols"][protocol]["manifest"]
        data = self._read_unverified(manifest)
        return [] if matches_checksum(manifest, data) else read_manifest(data, f"{self.path}/{manifest['path']}")

    def read_file(self, file: FileRecord) -> bytes:
        """One of the files that dataset.json lists. Its checksum is verified."""
        data = self._read_unverified(file)
        if not matches_checksum(file, data):
            raise CorruptDataError(f"{self.path}/{file['path']} is damaged. {REPAIR_ADVICE}")
        return data

    def open_file(self, file: FileRecord) -> BinaryIO:
        try:
            return self._store.open_file(file["path"], file["size"])
        except OSError as error:
            raise _create_read_error(f"{self.path}/{file['path']}", error) from error

    def read_packets(self, row: int, frame_indices: Sequence[int]) -> Packets:
        """Some frames of the clip in an index row, still encoded. The rest of the clip is not read."""
        with self.open_clip(row) as clip:
            return clip.read_packets(self.codec, clip.read_metadata(), frame_indices)

    def read_jpegs(self, row: int, frame_indices: Sequence[int]) -> list[bytes]:
        """The stored JPEGs. The video store has none, so its frames are decoded and encoded again."""
        if not self.codec.stores_jpegs:
            frames = self.read_frames(self.index.get_id(row), frame_indices)
            return [simplejpeg.encode_jpeg(frame, _EXPORT_JPEG_QUALITY) for frame in frames]
        jpegs = self.read_packets(row, frame_indices).data
        return [jpegs[frame_index] for frame_index in frame_indices]

    def is_available_locally(self, row: int) -> bool:
        """Whether a clip can be read with no network request."""
        return not self.is_remote or self._store.is_available_locally(self._get_sample_extent(self.index.get_row(row)))

    @contextmanager
    def open_clip(self, row: int) -> Iterator[StoredClip]:
        """A read error inside the `with` block is raised again with the clip's id and its shard."""
        clip = self.index.get_row(row)
        extent = ClipExtent(clip.offset, clip.size, ByteRange(clip.meta_offset, clip.meta_size, clip.meta_crc32))
        try:
            yield StoredClip(self._store.get_sample_reader(self._get_sample_extent(clip)), extent)
        except NetworkError as error:
            raise NetworkError(f"Cannot read the clip {self.index.get_id(row)!r}. {error}") from error
        except (CorruptDataError, OSError) as error:
            raise _create_read_error(self.describe_clip(row), error) from error

    def describe_clip(self, row: int) -> str:
        """The id and the shard of the clip in an index row, for an error message."""
        shard_path = self._get_sample_extent(self.index.get_row(row)).shard_path
        return f"the clip {self.index.get_id(row)!r} from {self.path}/{shard_path}"

    @cached_property
    def _metadata(self) -> MetadataColumns:
        if "metadata" not in self.description:
            return {}
        file = self.description["metadata"]["file"]
        try:
            data = self.read_file(file)
        except CorruptDataError as error:
            if read_description(self._store).get("metadata") != self.description["metadata"]:
                raise UsageError(f"{self.path} was built again with other metadata. Open it again.") from error
            raise
        try:
            return parse_metadata_columns(data, self.metadata_columns, len(self))
        except (ValueError, RecursionError) as error:
            raise CorruptDataError(f"{self.path}/{file['path']} is invalid: {error}. {REPAIR_ADVICE}") from error

    def _read_index(self) -> Index:
        file = self.description["index"]
        shard_sizes = [shard["size"] for shard in self.description["shards"]]
        try:
            index = Index.from_bytes(self.read_file(file))
            index.validate(len(self.description["classes"]), len(self.description["protocols"]), shard_sizes)
        except (ValueError, OverflowError) as error:
            message = f"{self.path}/{file['path']} is not a valid index: {error}. {REPAIR_ADVICE}"
            raise CorruptDataError(message) from error
        return index

    def _get_sample_extent(self, clip: IndexRow) -> SampleExtent:
        shard = self.description["shards"][clip.shard]
        return SampleExtent(shard["path"], shard["size"], shard["sha256"], clip.meta_offset, clip.offset + clip.size)

    def _get_splits(self, protocol: str) -> dict[str, str]:
        split_by_code = {code: split for split, code in SPLIT_CODES.items()}
        codes = self.index.splits[self.protocols.index(protocol)].tolist()
        splits = zip(self.index.iterate_ids(), map(split_by_code.get, codes), strict=True)
        return {clip_id: split for clip_id, split in splits if split}

    def _check_manifest(self, protocol: str) -> None:
        """Rows for other clips are allowed, because a build that adds clips writes them just before it commits."""
        manifest = self.description["protocols"][protocol]["manifest"]
        data = self._read_unverified(manifest)
        if matches_checksum(manifest, data):
            return
        path = f"{self.path}/{manifest['path']}"
        clips, splits = self.get_split_inputs(), self._get_splits(protocol)
        write_expected = partial(write_manifest, splits, clips.labels, clips.groups, clips.get_class_name)
        expected_data = write_expected(self.index.get_contents())
        if not matches_checksum(manifest, expected_data):  # It was written without the column `content`.
            expected_data = write_expected()
        if is_truncated_or_corrupt(data, expected_data):
            raise CorruptDataError(f"{path} is damaged. {REPAIR_ADVICE}")
        manifest_splits, _ = match_rows(read_manifest(data, path), path, self.classes, clips.labels)
        if manifest_splits != splits:
            raise CorruptDataError(
                f"{path} is damaged or was edited. To use an edit, add it as a protocol of its own: "
                f"vidprep split {self.path} --import {path} --name NAME. Otherwise: {REPAIR_ADVICE}"
            )

    def _read_unverified(self, file: FileRecord) -> bytes:
        try:
            return self._store.read_file(file["path"], partial(matches_checksum, file))
        except OSError as error:
            raise _create_read_error(f"{self.path}/{file['path']}", error) from error


@translate_os_errors()
def open_dataset(
    path: PathOrUrl,
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
) -> Dataset:
    """Open a dataset that `vidprep build` wrote. This imports no torch.

    Args:
        path: Its directory, or an fsspec URL such as `s3://bucket/hockey`.
        storage_options: For a URL: options for its fsspec file system.
        cache: For a URL: a local directory that keeps the clips that were read.
        cache_gb: The size limit of `cache`.

    Raises:
        UsageError: There is no dataset at `path`.
        CorruptDataError: Its description or its index is damaged.
        NetworkError: The server cannot be reached, or refuses access.
    """
    return Dataset(open_store(path, storage_options, cache, cache_gb))


def ensure_dataset(data: PathOrUrl | Dataset) -> Dataset:
    return data if isinstance(data, Dataset) else Dataset(data)


def _create_read_error(subject: str, error: CorruptDataError | OSError) -> VidprepError:
    if not isinstance(error, OSError):
        return CorruptDataError(f"Cannot read {subject}: {error}. {REPAIR_ADVICE}")
    if is_resource_error(error):
        return ResourceError(f"Cannot read {subject}: {error.strerror}. Free that resource, then try again.")
    return CorruptDataError(f"Cannot read {subject}: {error.strerror}. {REPAIR_ADVICE}")
