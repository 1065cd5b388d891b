"""A clip's signature: a grey thumbnail of each frame, without black bars, compressed.

The layout is `_HEADER`, then chunks. A chunk is `_CHUNK_HEADER` and a zlib stream of [frame, row, column] bytes. Each
byte is a quantized grey level minus that of the previous frame, modulo 256. All sums are of integers, so the thumbnails
are the same on every machine.
"""

import functools
import struct
import zlib
from typing import NamedTuple

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from vidprep.duplicates.bars import find_content_box, split_at_bar_changes

THUMBNAIL_SIDE = 24
type Floats = NDArray[np.float32]

# Signatures are stored in shards and checkpoints, so any change to their meaning needs another prefix. Those of vidprep
# 0.2.0 are hashes, and have none.
_VERSION_PREFIX = b"vidprep2"
# The prefix, the thumbnails per second, and the clip's frames per thumbnail.
_HEADER = struct.Struct("<8sfI")
# The number of thumbnails, the grey levels per quantization step, and the size of the zlib stream.
_CHUNK_HEADER = struct.Struct("<HBI")
_THUMBNAILS_PER_CHUNK = 256
# The rate that is assumed for a directory of frames.
_DEFAULT_FPS = 25
# A clip at a multiple of this rate has a thumbnail for only every second frame, or third, and so on.
_TARGET_FPS = 27
_MAX_QUANTIZATION_STEP = 6
# The half-width of the triangular filter, in cells. With a box filter, a cropped copy would alias differently.
_FILTER_RADIUS = 1.25


def is_current_signature(signature: bytes) -> bool:
    return signature.startswith(_VERSION_PREFIX)


@functools.lru_cache(64)
def get_reduction_factor(width: int, height: int) -> int:
    """Return the factor by which to downscale a frame of this size for `SignatureBuilder.add_frame`."""
    for factor in (8, 4, 2):
        if min(width, height) >= 2 * THUMBNAIL_SIDE * factor:
            return factor
    return 1


class SignatureBuilder:
    """Computes a clip's signature from a stream of frames, of which it buffers at most one chunk."""

    def __init__(self, fps: float | None) -> None:
        fps = fps or _DEFAULT_FPS
        self._frame_stride = max(1, round(fps / _TARGET_FPS))
        self._frame_count = 0
        self._pending_frames: list[NDArray[np.uint8]] = []
        self._signature = bytearray(_HEADER.pack(_VERSION_PREFIX, fps / self._frame_stride, self._frame_stride))

    def add_frame(self, reduced_frame: NDArray[np.uint8], frame_size: tuple[int, int]) -> None:
        """Add a grey frame that was downscaled from `frame_size`, (width, height), by `get_reduction_factor`."""
        if self._frame_count % self._frame_stride == 0:
            width, height = frame_size
            factor = get_reduction_factor(width, height)
            self._pending_frames.append(reduced_frame[: max(1, height // factor), : max(1, width // factor)])
            if len(self._pending_frames) == _THUMBNAILS_PER_CHUNK:
                self._flush_frames()
        self._frame_count += 1

    def finish(self) -> bytes:
        """Return the signature, which is empty if no frame was added."""
        self._flush_frames()
        return bytes(self._signature) if self._frame_count else b""

    def _flush_frames(self) -> None:
        if self._pending_frames:
            shots = split_at_bar_changes(np.array(self._pending_frames))
            thumbnails = np.concatenate([_compute_thumbnails(shot) for shot in shots])
            self._signature += _encode_chunk(thumbnails, _choose_quantization_step(thumbnails))
            self._pending_frames = []


class _Chunk(NamedTuple):
    start: int
    stop: int
    quantization_step: int
    data: memoryview


class Signature:
    """Reads a signature. Only the chunks that a call needs are decompressed, so a clip may have any length."""

    def __init__(self, data: bytes) -> None:
        if not is_current_signature(data):
            raise ValueError(f"a signature must start with {_VERSION_PREFIX!r}, got {data[:8]!r}")
        _, fps, frame_stride = _HEADER.unpack_from(data)
        self._data = data
        # Thumbnails per second.
        self.fps: float = fps
        # Thumbnail i shows the clip's frame `i * frame_stride`.
        self.frame_stride: int = frame_stride
        self.thumbnail_count = 0
        self._chunks: list[_Chunk] = []
        self._decoded_chunks: dict[int, NDArray[np.uint8]] = {}
        offset = _HEADER.size
        while offset < len(data):
            count, step, size = _CHUNK_HEADER.unpack_from(data, offset)
            offset += _CHUNK_HEADER.size
            stream = memoryview(data)[offset : offset + size]
            self._chunks.append(_Chunk(self.thumbnail_count, self.thumbnail_count + count, step, stream))
            self.thumbnail_count += count
            offset += size
        # The memory that it holds, with the chunks that the last read decompressed.
        self.max_byte_count = len(data) + min(self.thumbnail_count, 3 * _THUMBNAILS_PER_CHUNK) * THUMBNAIL_SIDE**2

    def __reduce__(self) -> tuple[type["Signature"], tuple[bytes]]:
        return Signature, (self._data,)

    def read_thumbnails(self, start: int, stop: int) -> Floats:
        """Return the grey levels of a non-empty range of thumbnails, as [thumbnail, row, column]."""
        indices = range(start // _THUMBNAILS_PER_CHUNK, (stop - 1) // _THUMBNAILS_PER_CHUNK + 1)
        self._decoded_chunks = {index: self._decode_chunk(index) for index in indices}
        parts = []
        for index, levels in self._decoded_chunks.items():
            chunk = self._chunks[index]
            parts.append(levels[max(0, start - chunk.start) : stop - chunk.start] * np.float32(chunk.quantization_step))
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def slice_thumbnails(self, start: int, stop: int) -> bytes:
        """Return the signature of a range of at most 256 thumbnails."""
        indices = (start // _THUMBNAILS_PER_CHUNK, (stop - 1) // _THUMBNAILS_PER_CHUNK)
        step = min(self._chunks[index].quantization_step for index in indices)
        header = _HEADER.pack(_VERSION_PREFIX, self.fps, self.frame_stride)
        return header + _encode_chunk(self.read_thumbnails(start, stop), step)

    def _decode_chunk(self, index: int) -> NDArray[np.uint8]:
        if index in self._decoded_chunks:
            return self._decoded_chunks[index]
        deltas = np.frombuffer(isal_zlib.decompress(self._chunks[index].data), np.uint8)
        return np.cumsum(deltas.reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE), axis=0, dtype=np.uint8)


def _compute_thumbnails(frames: NDArray[np.uint8]) -> Floats:
    rows, columns = find_content_box(frames)
    content = frames[:, rows, columns].astype(np.float32)
    frame_count, height, width = content.shape
    row_weights, column_weights = _compute_filter_weights(height), _compute_filter_weights(width)
    sums = row_weights @ (content.reshape(-1, width) @ column_weights.T).reshape(frame_count, height, -1)
    thumbnails: Floats = sums / np.outer(row_weights.sum(axis=1), column_weights.sum(axis=1))
    return thumbnails


@functools.lru_cache(256)
def _compute_filter_weights(length: int) -> Floats:
    """Return [cell, pixel] weights for one axis. They are integers, and small enough for exact sums in float32."""
    pixels_per_cell = length / THUMBNAIL_SIDE
    distances = np.abs(np.arange(length) + 0.5 - (np.arange(THUMBNAIL_SIDE)[:, None] + 0.5) * pixels_per_cell)
    weights = np.maximum(0, 1 - distances / max(1, _FILTER_RADIUS * pixels_per_cell))
    return np.asarray(np.rint(200 * weights / weights.sum(axis=1, keepdims=True)), np.float32)


def _choose_quantization_step(thumbnails: Floats) -> int:
    """Return a step that is small beside the usual change between frames: 1 for a fixed camera, more for a pan."""
    changes = np.abs(np.diff(np.rint(thumbnails), axis=0)).sum(axis=(1, 2)) / THUMBNAIL_SIDE**2
    if len(changes) == 0:
        return 1
    lower_quartile = np.sort(changes)[len(changes) // 4]
    return int(min(_MAX_QUANTIZATION_STEP, 1 + 1.5 * lower_quartile))


def _encode_chunk(thumbnails: Floats, quantization_step: int) -> bytes:
    levels = np.rint(thumbnails / quantization_step).clip(0, 255).astype(np.uint8)
    deltas = levels.copy()
    deltas[1:] -= levels[:-1]
    # ISA-L is faster, but its output depends on the CPU, and so would the shards' checksums.
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    stream = compressor.compress(deltas.tobytes()) + compressor.flush()
    return _CHUNK_HEADER.pack(len(levels), quantization_step, len(stream)) + stream
