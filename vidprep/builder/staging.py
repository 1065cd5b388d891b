"""A staged clip is one file: its frames, its metadata as JSON, and a trailer with that JSON's size and CRC-32."""

import base64
import os
import struct
from pathlib import Path
from typing import Any

from isal import isal_zlib

from vidprep.builder.settings import Settings
from vidprep.builder.tasks import EncodedClip
from vidprep.dataset import ClipExtent, StoredClip, check_clip_size, serialize_metadata
from vidprep.errors import CorruptDataError
from vidprep.storage import ByteRange, FileReader

_TRAILER = struct.Struct("<II")


class StagedClipWriter:
    """The file appears at `path` only when it is complete."""

    def __init__(self, path: Path, settings: Settings, fps: float | None) -> None:
        self._path = path
        self._temporary_path = path.with_suffix(f".{os.getpid()}.partial")
        self._writer = settings.codec.create_writer(self._temporary_path, settings.quality, fps)

    def write_frame(self, frame: Any) -> None:
        self._writer.write_frame(frame)

    def finish(self, signature: bytes, **metadata: Any) -> EncodedClip:
        metadata |= self._writer.finish()
        metadata["num_frames"] = len(metadata["frame_crc32"])
        metadata["signature"] = base64.b64encode(signature).decode()
        text = serialize_metadata(metadata)
        with self._temporary_path.open("ab") as file:
            frames_size = file.tell()
            check_clip_size(frames_size)
            metadata_range = ByteRange(frames_size, len(text), isal_zlib.crc32(text))
            file.write(text + _TRAILER.pack(metadata_range.size, metadata_range.crc32))
        self._temporary_path.replace(self._path)
        return EncodedClip.from_metadata(self._path, ClipExtent(0, frames_size, metadata_range), metadata)

    def close(self) -> None:
        try:
            self._writer.close()  # First, because Windows cannot delete an open file.
        finally:
            self._temporary_path.unlink(missing_ok=True)


def get_staged_file_size(clip: EncodedClip) -> int:
    return clip.extent.size + clip.extent.metadata_range.size + _TRAILER.size


def read_staged_clip(path: Path) -> EncodedClip | None:
    """None if the file is missing or incomplete, as after a power failure."""
    try:
        with path.open("rb") as file:
            trailer_offset = file.seek(-_TRAILER.size, os.SEEK_END)
            metadata_size, metadata_crc32 = _TRAILER.unpack(file.read())
        frames_size = trailer_offset - metadata_size
        extent = ClipExtent(0, frames_size, ByteRange(frames_size, metadata_size, metadata_crc32))
        return EncodedClip.from_metadata(path, extent, StoredClip(FileReader(path), extent).read_metadata())
    except (OSError, ValueError, CorruptDataError):
        return None
