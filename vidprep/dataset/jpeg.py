"""The frame store: a clip is its frames' JPEG files, concatenated."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import simplejpeg
from isal import isal_zlib

from vidprep.dataset.frame_codec import Packets, Region
from vidprep.dataset.jpeg_cropping import compute_crop_bounds, crop_jpegs
from vidprep.dataset.jpeg_markers import JpegHeader, group_by_header
from vidprep.dataset.shards import check_clip_size

if TYPE_CHECKING:
    from vidprep.pixels import Pixels

# Chroma upsampling reads this many rows below a row.
_CONTEXT_ROWS = 2
# Cropping the JPEGs first saves time only if it leaves at most this fraction of the pixels to decode.
_MAX_CROPPED_FRACTION = 0.9
# This many frames are cropped at once, so that their data stays in the CPU's cache.
_GROUP_FRAME_COUNT = 16


class JpegCodec:
    file_extension = "mjpeg"
    stores_jpegs = True

    def create_writer(self, path: Path, quality: int, fps: float | None) -> "JpegWriter":
        return JpegWriter(path)

    def decode_rgb(self, packets: Packets, frame_indices: Sequence[int], out: "Pixels") -> None:
        for frame_index, frame_out in zip(frame_indices, out, strict=True):
            simplejpeg.decode_jpeg(packets.data[frame_index], buffer=frame_out)

    def decode_regions(
        self, packets: Packets, frame_indices: Sequence[int], width: int, height: int, region: Region
    ) -> Iterator[tuple[int, "Pixels"]]:
        from vidprep.pixels import allocate_frame_buffer  # Imported here, as that module imports OpenCV.

        x, y, region_width, region_height = region
        distinct_indices = sorted(set(frame_indices))
        index_iterator = iter(distinct_indices)
        for header, jpegs in group_by_header([packets.data[index] for index in distinct_indices], (width, height)):
            for group in itertools.batched(jpegs, _GROUP_FRAME_COUNT):
                reduced_jpegs, bounds, is_complete = _reduce_jpegs(header, group, region)
                left, top, reduced_width, reduced_height = bounds
                buffer = allocate_frame_buffer(reduced_height, reduced_width)
                region_pixels = buffer[y - top : y - top + region_height, x - left : x - left + region_width]
                for jpeg in reduced_jpegs:
                    # libjpeg-turbo's fast upsampling and fast DCT would save another 11%, but lose 0.8 dB.
                    simplejpeg.decode_jpeg(jpeg, "RGBX", buffer=buffer, strict=is_complete)
                    yield next(index_iterator), region_pixels


class _ReducedJpegs(NamedTuple):
    jpegs: Sequence[bytes]
    # The part of the frame to which they decode.
    bounds: Region
    # False if their data continues below `bounds`, which a strict decoder reports as an error.
    is_complete: bool


def _reduce_jpegs(header: JpegHeader, jpegs: Sequence[bytes], region: Region) -> _ReducedJpegs:
    """JPEGs that have the pixels of `region`, and as few others as their coding allows."""
    _, y, _, height = region
    row_count = min(header.height, y + height + _CONTEXT_ROWS) if header.is_single_scan else header.height
    if header.has_independent_mcus:
        bounds = compute_crop_bounds(header, region)
        _, _, cropped_width, cropped_height = bounds
        if cropped_width * cropped_height <= _MAX_CROPPED_FRACTION * header.width * row_count:
            if cropped_jpegs := crop_jpegs(header, jpegs, bounds):
                return _ReducedJpegs(cropped_jpegs, bounds, is_complete=True)
            # The decoder can tell damaged markers from valid irregularities, such as fill bytes.
            return _ReducedJpegs(jpegs, (0, 0, header.width, header.height), is_complete=True)
    # With a smaller height in its header, the decoder stops early. The checksum has shown that the rest is intact.
    reduced_header = header.replace_size(header.width, row_count)
    reduced_jpegs = [reduced_header + memoryview(jpeg)[len(reduced_header) :] for jpeg in jpegs]
    return _ReducedJpegs(reduced_jpegs, (0, 0, header.width, row_count), is_complete=False)


class JpegWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=128 * 2**10)
        self._frame_offsets = [0]
        self._frame_checksums: list[int] = []
        self._checksum = 0

    def write_frame(self, frame: bytes) -> None:
        self._frame_offsets.append(self._frame_offsets[-1] + self._file.write(frame))
        self._frame_checksums.append(isal_zlib.crc32(frame))
        self._checksum = isal_zlib.crc32(frame, self._checksum)
        check_clip_size(self._frame_offsets[-1])

    def finish(self) -> dict[str, Any]:
        self.close()
        return {"frame_offsets": self._frame_offsets, "frame_crc32": self._frame_checksums, "crc32": self._checksum}

    def close(self) -> None:
        self._file.close()
