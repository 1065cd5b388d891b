"""The interface that the two stores share: JPEG for `store="frames"`, and H.264 for `store="video"`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from vidprep.pixels import Pixels

# The x, y, width and height of a part of a frame, in pixels.
Region = tuple[int, int, int, int]


class Packets(NamedTuple):
    """Some encoded frames of one clip."""

    codec: "FrameCodec"
    # By the frame's index in the clip.
    data: dict[int, bytes]
    # What the decoder needs besides the frames. JPEGs need nothing.
    header: bytes = b""


class ClipWriter(Protocol):
    """Writes one clip's frames to a file."""

    def write_frame(self, frame: Any) -> None: ...

    def finish(self) -> dict[str, Any]:
        """Close the file. Returns the metadata that its reader needs: `frame_offsets`, the checksums and more."""

    def close(self) -> None: ...


class FrameCodec(Protocol):
    """How a clip's frames are stored. Decoding raises `ValueError` for an invalid frame."""

    # Of a clip's member in a shard.
    file_extension: str
    # Whether each packet is a complete JPEG file.
    stores_jpegs: bool

    def create_writer(self, path: Path, quality: int, fps: float | None) -> ClipWriter: ...

    def decode_rgb(self, packets: Packets, frame_indices: Sequence[int], out: "Pixels") -> None:
        """Decode these frames into `out`, which is [len(frame_indices), height, width, 3]."""

    def decode_regions(
        self, packets: Packets, frame_indices: Sequence[int], width: int, height: int, region: Region
    ) -> Iterator[tuple[int, "Pixels"]]:
        """Each distinct frame's index, and its `region` as RGBX, which is valid only until the next is yielded."""
