"""Crop JPEGs without decoding them, by copying the MCUs that a region needs into smaller JPEGs.

This needs a restart marker after every MCU. For example, a region of 192 x 192 in a frame of 455 x 256 needs at most
14 x 14 of its 29 x 16 MCUs. The region's pixels are exactly those of the whole frame.
"""

from collections.abc import Sequence

from vidprep.dataset.frame_codec import Region
from vidprep.dataset.jpeg_markers import JpegHeader, get_marker_codes, join_scans

_BLOCK_SIDE = 8


def compute_crop_bounds(header: JpegHeader, region: Region) -> Region:
    """The part of the frame that decoding `region` needs. It starts on an MCU boundary."""
    x, y, width, height = region
    left, right = _expand_range(x, x + width, header.mcu_width, header.width)
    top, bottom = _expand_range(y, y + height, header.mcu_height, header.height)
    return left, top, right - left, bottom - top


def _expand_range(start: int, stop: int, mcu_side: int, frame_side: int) -> tuple[int, int]:
    # Chroma upsampling reads the adjacent pixel. libjpeg-turbo uses another filter for images under 5 pixels wide.
    stop = min(frame_side, max(stop + 1, _BLOCK_SIDE))
    start = max(0, min(start - 1, stop - _BLOCK_SIDE))
    return start - start % mcu_side, stop


def crop_jpegs(header: JpegHeader, jpegs: Sequence[bytes], bounds: Region) -> list[bytes] | None:
    """`jpegs` all start with `header`, and `bounds` is from `compute_crop_bounds`. None if their markers are irregular.

    One call handles several frames, because each NumPy operation has a fixed cost and may wait for the GIL.
    """
    scans = join_scans(header, jpegs)
    if scans is None:
        return None
    x, y, width, height = bounds
    rows = slice(y // header.mcu_height, 1 + (y + height - 1) // header.mcu_height)
    columns = slice(x // header.mcu_width, 1 + (x + width - 1) // header.mcu_width)
    grid_shape = len(jpegs), header.mcu_row_count, header.mcu_column_count
    preceding_offsets = scans.code_offsets[:-1].reshape(grid_shape)[:, rows, columns]
    following_offsets = scans.code_offsets[1:].reshape(grid_shape)[:, rows, columns]
    _, row_count, column_count = following_offsets.shape
    scans.data[following_offsets] = get_marker_codes(row_count * column_count).reshape(row_count, column_count)

    # Each row of MCUs is one slice, from the end of the marker before it to the end of the marker after it.
    data = scans.data.data[1:]
    row_starts = preceding_offsets[:, :, 0].tolist()
    row_stops = following_offsets[:, :, -1].tolist()
    cropped_header = header.replace_size(width, height)
    return [
        b"".join([cropped_header, *[data[start:stop] for start, stop in zip(starts, stops, strict=True)]])
        for starts, stops in zip(row_starts, row_stops, strict=True)
    ]
