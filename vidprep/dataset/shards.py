"""The WebDataset shards. A sample is KEY.cls, KEY.json, and KEY.mjpeg or KEY.mp4. See docs/format.md."""

import base64
import hashlib
import itertools
import json
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from isal import isal_zlib

from vidprep.dataset.frame_codec import FrameCodec, Packets
from vidprep.errors import DecodeError
from vidprep.storage import ByteRange, RangeReader

# The largest size that a ustar header can state.
_MAX_CLIP_BYTES = 8**11 - 1
_MEMBERS_PER_SAMPLE = 3

# The contents of KEY.json.
ClipMetadata = dict[str, Any]


class ClipExtent(NamedTuple):
    """Where a clip's frames and its metadata are, in a shard or in a staged file."""

    offset: int
    size: int
    metadata_range: ByteRange


class StoredClip(NamedTuple):
    reader: RangeReader
    extent: ClipExtent

    def read_metadata(self) -> ClipMetadata:
        (text,) = self.reader.read_ranges([self.extent.metadata_range])
        metadata: ClipMetadata = json.loads(text)
        return metadata

    def read_packets(self, codec: FrameCodec, metadata: ClipMetadata, frame_indices: Iterable[int]) -> Packets:
        """The packets that decoding these frames needs: for each, those from its keyframe up to it."""
        offsets, checksums = metadata["frame_offsets"], metadata["frame_crc32"]
        keyframe_interval = metadata.get("keyframe_interval", 1)
        runs = (range(index - index % keyframe_interval, index + 1) for index in frame_indices)
        packet_indices = sorted({index for run in runs for index in run})
        ranges = [
            ByteRange(self.extent.offset + offsets[index], offsets[index + 1] - offsets[index], checksums[index])
            for index in packet_indices
        ]
        packets = dict(zip(packet_indices, self.reader.read_ranges(ranges), strict=True))
        return Packets(codec, packets, base64.b64decode(metadata.get("avcc", "")))

    def read_blocks(self, metadata: ClipMetadata) -> Iterator[bytes]:
        """All of the clip's frames, a bounded number of bytes at a time."""
        return self.reader.read_blocks(ByteRange(self.extent.offset, self.extent.size, metadata["crc32"]))


def get_sample_key(clip_id: str) -> str:
    """Short and free of dots, whatever the clip is called. Sorting by it mixes the classes."""
    return hashlib.sha256(clip_id.encode()).hexdigest()[:20]


def serialize_metadata(metadata: ClipMetadata) -> bytes:
    return json.dumps(metadata, sort_keys=True, separators=(",", ":")).encode()


def check_clip_size(size: int) -> None:
    if size > _MAX_CLIP_BYTES:
        raise DecodeError("its frames take over 8 GiB, the limit for one clip; cut it into shorter ones")


class ShardWriter:
    """Writes a plain ustar file with no times, owners or other traces of the machine."""

    def __init__(self, file: BinaryIO, frames_extension: str) -> None:
        self.size = 0
        self.sha256 = hashlib.sha256()
        self._file = file
        self._frames_extension = frames_extension

    def add_sample(self, label: int, metadata: ClipMetadata, source: StoredClip) -> ClipExtent:
        key = get_sample_key(metadata["id"])
        label_text = b"%d" % label
        metadata_text = serialize_metadata(metadata)
        self._write_member(f"{key}.cls", len(label_text), [label_text])
        metadata_offset = self._write_member(f"{key}.json", len(metadata_text), [metadata_text])
        frames_size = source.extent.size
        frames_offset = self._write_member(f"{key}.{self._frames_extension}", frames_size, source.read_blocks(metadata))
        metadata_range = ByteRange(metadata_offset, len(metadata_text), isal_zlib.crc32(metadata_text))
        return ClipExtent(frames_offset, frames_size, metadata_range)

    def finish(self) -> None:
        self._write(bytes(2 * tarfile.BLOCKSIZE))

    def _write_member(self, name: str, size: int, chunks: Iterable[bytes]) -> int:
        """Returns the offset of the member's data."""
        header = tarfile.TarInfo(name)
        header.size = size
        self._write(header.tobuf(tarfile.USTAR_FORMAT))
        data_offset = self.size
        for chunk in chunks:
            self._write(chunk)
        self._write(bytes(-size % tarfile.BLOCKSIZE))
        return data_offset

    def _write(self, data: bytes) -> None:
        self._file.write(data)
        self.sha256.update(data)
        self.size += len(data)


def scan_shard(path: Path) -> Iterator[tuple[ClipMetadata, ClipExtent]]:
    """List a shard's samples without an index."""
    with tarfile.open(path, "r:") as archive:
        for _, metadata_member, frames_member in itertools.batched(archive, _MEMBERS_PER_SAMPLE):
            metadata_file = archive.extractfile(metadata_member)
            text = metadata_file.read() if metadata_file else b""
            metadata_range = ByteRange(metadata_member.offset_data, metadata_member.size, isal_zlib.crc32(text))
            yield json.loads(text), ClipExtent(frames_member.offset_data, frames_member.size, metadata_range)
