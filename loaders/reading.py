"""Read each batch's encoded frames, and prefetch those of a remote dataset."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from functools import partial
from typing import NamedTuple

from vidprep.dataset import Dataset, Packets
from vidprep.loaders.backend import PacketReader
from vidprep.preprocessing import ClipPlan

# Enough to hide 0.1 s of latency at 1,000 clips per second.
_MAX_CLIPS_AHEAD = 128
_MAX_BYTES_AHEAD = 256 * 2**20


class PlannedBatch(NamedTuple):
    clips: list[ClipPlan]
    read_packets: PacketReader


def attach_packet_readers(data: Dataset, plans: Iterator[list[ClipPlan]], executor: Executor) -> Iterator[PlannedBatch]:
    """Remote clips are requested in advance on `executor`. Local clips are read by the thread that decodes them."""
    if not data.is_remote:
        for clips in plans:
            yield PlannedBatch(clips, partial(_collect_packets, data, clips, [None] * len(clips)))
        return
    requested_batches: deque[tuple[PlannedBatch, int]] = deque()
    clips_ahead = bytes_ahead = 0
    for clips in plans:
        requests = [
            None if data.is_available_locally(clip.row) else executor.submit(data.read_packets, clip.row, clip.frames)
            for clip in clips
        ]
        byte_count = sum(_estimate_encoded_bytes(data, clip) for clip in clips)
        requested_batches.append((PlannedBatch(clips, partial(_collect_packets, data, clips, requests)), byte_count))
        clips_ahead += len(clips)
        bytes_ahead += byte_count
        while clips_ahead - len(clips) >= _MAX_CLIPS_AHEAD or bytes_ahead > _MAX_BYTES_AHEAD:
            oldest_batch, byte_count = requested_batches.popleft()
            clips_ahead -= len(oldest_batch.clips)
            bytes_ahead -= byte_count
            yield oldest_batch
    while requested_batches:
        oldest_batch, _ = requested_batches.popleft()
        yield oldest_batch


def _estimate_encoded_bytes(data: Dataset, clip: ClipPlan) -> int:
    row = data.index.rows[clip.row]
    return int(row["size"]) * len(set(clip.frames)) // int(row["num_frames"])


def _collect_packets(
    data: Dataset, clips: Sequence[ClipPlan], requests: Sequence[Future[Packets] | None], batch_slice: slice
) -> list[Packets]:
    """Wait for each clip's request, or read the clip now if it has none."""
    return [
        request.result() if request else data.read_packets(clip.row, clip.frames)
        for clip, request in zip(clips[batch_slice], requests[batch_slice], strict=True)
    ]
