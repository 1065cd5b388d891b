"""The windows of a video file. Its index tells in advance which frames they need, and only those are encoded."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from vidprep.errors import DecodeError, is_resource_error
from vidprep.inference.prefetching import prefetch_items
from vidprep.inference.records import Gap
from vidprep.inference.windows import EncodedWindow, FrameGroup, FrameGrouper, WindowSettings
from vidprep.manifests import Span
from vidprep.media import FrameEncoder, Indices, Size, VideoDecoder, translate_ffmpeg_errors

_PREFETCHED_PICTURE_COUNT = 4


class _Frame(NamedTuple):
    timestamp: Fraction
    # Its index among the frames that the build's `fps` selects.
    position: int
    # None if the frame is corrupt, or no window needs it.
    jpeg: bytes | None = None
    is_corrupt: bool = False


def read_file_windows(path: str | os.PathLike[str], settings: WindowSettings) -> Generator[EncodedWindow | Gap]:
    """Yield each window without a corrupt frame, and each corrupt or missing range.

    Raises:
        DecodeError: The file cannot be read or decoded, or every window includes a corrupt frame.
    """
    try:
        with VideoDecoder(path) as decoder, translate_ffmpeg_errors():
            yield from _FileWindowReader(path, decoder, settings).read_windows()
    except (DecodeError, OSError) as error:
        if isinstance(error, OSError) and is_resource_error(error):
            raise
        cause = getattr(error, "strerror", None) or error
        raise DecodeError(f"Cannot read {path}: {cause}. Check the path, and that the video plays.") from error


class _FileWindowReader:
    def __init__(self, path: str | os.PathLike[str], decoder: VideoDecoder, settings: WindowSettings) -> None:
        self._path = path
        self._decoder = decoder
        self._index = index = decoder.index
        self._settings = settings
        self._encoder = FrameEncoder(settings.short_side, settings.quality)
        self._frame_size: Size | None = None
        self._frame_rate = settings.limit_frame_rate(index.frame_rate)
        # A truncated file ends where it begins to lack frames.
        complete_span = Span(Fraction(0), index.complete_duration)
        frame_count = max(1, index.find_frames(complete_span).stop)
        self._end = index.get_time(frame_count - 1) + 1 / index.frame_rate
        self._frame_indices = np.arange(frame_count, dtype=np.int32)
        if settings.fps:
            self._frame_indices = index.select_frames(complete_span, settings.fps)

    def read_windows(self) -> Iterator[EncodedWindow | Gap]:
        window_count = 0
        with closing(self._read_frames()) as frames:  # Its thread must stop before the decoder is closed.
            for item in self._group_frames(self._insert_gaps(frames)):
                if isinstance(item, Gap):
                    yield item
                elif not any(frame.is_corrupt for frame in item.frames):
                    window_count += 1
                    timestamps = [float(frame.timestamp) for frame in item.frames]
                    jpegs = {offset: frame.jpeg for offset, frame in enumerate(item.frames) if frame.jpeg}
                    yield EncodedWindow(float(item.start), float(item.end), timestamps, self._frame_rate, jpegs)
        if window_count == 0:
            raise DecodeError(self._index.truncation_message or "every window has a damaged frame")

    def _group_frames(self, items: Iterable[_Frame | Gap]) -> Iterator[FrameGroup[_Frame] | Gap]:
        grouper = FrameGrouper[_Frame](self._settings)
        for item in items:
            if isinstance(item, Gap):
                yield item
            else:
                yield from grouper.advance_to(item.timestamp)
                grouper.add_frame(item)
        yield grouper.create_last_group(self._end)

    def _get_time(self, position: int) -> Fraction:
        return self._index.get_time(int(self._frame_indices[position]))

    def _find_needed_positions(self) -> Indices:
        position_count = len(self._frame_indices)
        if self._settings.select_frames is None:
            return np.arange(position_count, dtype=np.int32)
        # Known corruption is reported even where it affects no frame that a window needs.
        is_needed = self._index.has_corrupt_packet(self._frame_indices)
        # The first frame sets the size of all, and the last one reveals corruption at the end.
        is_needed[[0, -1]] = True
        for group in self._group_frames(_Frame(self._get_time(index), index) for index in range(position_count)):
            assert isinstance(group, FrameGroup)
            offsets = self._settings.list_needed_frames(len(group.frames), self._frame_rate)
            is_needed[[group.frames[offset].position for offset in offsets]] = True
        return np.flatnonzero(is_needed).astype(np.int32)

    def _read_frames(self) -> Generator[_Frame]:
        """Every frame. One that no window needs is decoded only where corruption starts or ends, to locate that."""
        previous_frame = None
        with closing(self._encode_frames(self._decoder, self._find_needed_positions())) as frames:
            for frame in frames:
                if previous_frame and frame.position > previous_frame.position + 1:
                    yield from self._read_skipped_frames(previous_frame, frame)
                yield frame
                previous_frame = frame

    def _read_skipped_frames(self, previous_frame: _Frame, next_frame: _Frame) -> Iterator[_Frame]:
        positions = range(previous_frame.position + 1, next_frame.position)
        if next_frame.is_corrupt == previous_frame.is_corrupt:
            for position in positions:
                yield _Frame(self._get_time(position), position, is_corrupt=next_frame.is_corrupt)
        else:
            with VideoDecoder(self._path, self._index) as second_decoder:
                yield from self._encode_frames(second_decoder, np.array(positions, np.int32))

    def _encode_frames(self, decoder: VideoDecoder, positions: Indices) -> Generator[_Frame]:
        pictures = prefetch_items(decoder.decode_frames(self._frame_indices[positions]), _PREFETCHED_PICTURE_COUNT)
        with closing(pictures):
            for position, (_, picture) in zip(map(int, positions), pictures, strict=True):
                jpeg = None
                if picture is not None:
                    with suppress(DecodeError):  # A corrupt Motion-JPEG frame is only detected here.
                        encoded_frame = self._encoder.encode_picture(picture, self._frame_size)
                        self._frame_size = encoded_frame.size
                        jpeg = bytes(encoded_frame.data)
                yield _Frame(self._get_time(position), position, jpeg, is_corrupt=jpeg is None)

    def _insert_gaps(self, frames: Iterable[_Frame]) -> Iterator[_Frame | Gap]:
        """Pass the frames through, and add a `Gap` where each range of corrupt ones ends."""
        gap_start = None
        for frame in frames:
            if frame.is_corrupt and gap_start is None:
                gap_start = frame.timestamp
            elif not frame.is_corrupt and gap_start is not None:
                yield Gap(float(gap_start), float(frame.timestamp), "damaged")
                gap_start = None
            yield frame
        if gap_start is None and self._index.truncation_message:
            gap_start = self._index.complete_duration
        if gap_start is not None:
            yield Gap(float(gap_start), float(self._index.duration), "damaged")
