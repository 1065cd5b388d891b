"""The video store: a clip is an MP4 file of H.264, in which every fourth frame is a keyframe and none is reordered."""

import base64
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from isal import isal_zlib

from vidprep.dataset.frame_codec import Packets, Region
from vidprep.pixels import Pixels

KEYFRAME_INTERVAL = 4
# From JPEG's range of 0-255 to video's limited range, as (gain, offset).
_LUMA_TRANSFORM = np.array([[219 / 255, 16]])
_CHROMA_TRANSFORM = np.array([[224 / 255, 128 - 128 * 224 / 255]])
_X264_PARAMETERS = f"keyint={KEYFRAME_INTERVAL}:scenecut=0:bframes=0:cpu-independent=1:colormatrix=smpte170m"

_thread_state = threading.local()


class H264Codec:
    file_extension = "mp4"
    stores_jpegs = False

    def create_writer(self, path: Path, quality: int, fps: float | None) -> "Mp4Writer":
        return Mp4Writer(path, quality, fps)

    def decode_rgb(self, packets: Packets, frame_indices: Sequence[int], out: Pixels) -> None:
        _, height, width, _ = out.shape
        frames = dict(self.decode_regions(packets, frame_indices, width, height, (0, 0, width, height)))
        for frame_index, frame_out in zip(frame_indices, out, strict=True):
            frame_out[:] = frames[frame_index][..., :3]

    def decode_regions(
        self, packets: Packets, frame_indices: Sequence[int], width: int, height: int, region: Region
    ) -> Iterator[tuple[int, Pixels]]:
        """`packets` runs from each requested frame's keyframe up to that frame."""
        decoder = _get_decoder(packets.header)
        requested_indices = set(frame_indices)
        x, y, region_width, region_height = region
        for frame_index in sorted(packets.data):
            try:
                (frame,) = decoder.decode(av.Packet(packets.data[frame_index]))
            except MemoryError:  # PyAV's is also an FFmpegError.
                raise
            except av.FFmpegError as error:
                raise ValueError(str(error)) from error
            if frame_index in requested_indices:
                pixels = np.asarray(cv2.cvtColor(frame.to_ndarray(), cv2.COLOR_YUV2RGBA_I420), np.uint8)
                yield frame_index, pixels[y : y + region_height, x : x + region_width]


def _get_decoder(header: bytes) -> Any:
    """Each thread keeps its decoder, because creating one costs as much as decoding a frame."""
    if getattr(_thread_state, "header", None) != header:
        decoder = av.CodecContext.create("h264", "r")
        decoder.extradata = header
        decoder.thread_count = 1
        _thread_state.header, _thread_state.decoder = header, decoder
    return _thread_state.decoder


def pack_video_planes(planes: Sequence[Pixels]) -> Pixels:
    """Full-range 4:2:0 planes as one limited-range array. H.264 needs even sides, so an odd side is padded by one."""
    y, u, v = planes
    y = np.pad(y, [(0, side % 2) for side in y.shape], "edge")
    limited_planes = [
        cv2.transform(y, _LUMA_TRANSFORM),
        cv2.transform(u, _CHROMA_TRANSFORM),
        cv2.transform(v, _CHROMA_TRANSFORM),
    ]
    return np.concatenate(limited_planes, axis=None, dtype=np.uint8).reshape(-1, y.shape[1])


class Mp4Writer:
    def __init__(self, path: Path, quality: int, fps: float | None) -> None:
        self._path = path
        self._rate = Fraction(min(max(fps or 25, 0.01), 1000)).limit_denominator(1001)
        # A quality of 85 gives x264's default rate factor, which is 23.
        self._rate_factor = min(51, max(1, round(23 + (85 - quality) / 2)))
        self._container = av.open(path, "w", "mp4", container_options={"fflags": "+bitexact"})
        self._stream: av.VideoStream | None = None
        self._frame_count = 0

    def write_frame(self, planes: Pixels) -> None:
        """`planes` is from `pack_video_planes`."""
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        if self._stream is None:
            self._stream = self._add_stream(frame.width, frame.height)
        frame.pts = self._frame_count
        frame.time_base = 1 / self._rate
        self._frame_count += 1
        self._container.mux(self._stream.encode(frame))

    def finish(self) -> dict[str, Any]:
        """The metadata has the offset of each frame's packet, so that a loader needs no demuxer."""
        assert self._stream
        self._container.mux(self._stream.encode())
        self.close()
        offsets, checksums, end_offset = [], [], 0
        with av.open(self._path, "r", "mp4") as container:
            header = container.streams.video[0].codec_context.extradata or b""
            for packet in container.demux():
                if packet.size and packet.pos is not None:
                    offsets.append(packet.pos)
                    checksums.append(isal_zlib.crc32(bytes(packet)))
                    end_offset = packet.pos + packet.size
        assert len(checksums) == self._frame_count
        return {
            "frame_offsets": [*offsets, end_offset],
            "frame_crc32": checksums,
            "crc32": self._compute_file_checksum(),
            "keyframe_interval": KEYFRAME_INTERVAL,
            "avcc": base64.b64encode(header).decode(),
        }

    def close(self) -> None:
        self._container.close()

    def _add_stream(self, width: int, height: int) -> av.VideoStream:
        options = {
            "crf": str(self._rate_factor),
            "preset": "veryfast",
            "tune": "fastdecode",
            "x264-params": _X264_PARAMETERS,
        }
        stream = self._container.add_stream("libx264", self._rate, options, width=width, height=height)
        stream.codec_context.thread_count = 1
        return stream

    def _compute_file_checksum(self) -> int:
        checksum = 0
        with self._path.open("rb") as file:
            while block := file.read(2**20):
                checksum = isal_zlib.crc32(block, checksum)
        return checksum
