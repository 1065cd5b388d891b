"""The DALI backend. Several pipelines work on chunks of a batch at once, so reading, decoding and resizing overlap.

torch allocates the batches. One kernel writes DALI's uint8 crops into them, in their final dtype and layout. That also
avoids DLPack, whose deleter in DALI synchronises the whole device and so breaks CUDA graph capture.
"""

import math
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import numpy as np
import simplejpeg
import torch

from vidprep.dataset import JpegCodec, Packets
from vidprep.loaders.backend import BackendError, PacketReader, PendingBatch
from vidprep.loaders.dali_graph import DaliSettings, define_pipeline, prepare_inputs
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.tensors import BatchAllocator, use_loader_stream, write_normalized
from vidprep.preprocessing import ClipPlan, FrameDecodeError
from vidprep.preprocessing.crops import Box, Crop

# The limit on one pipeline's decoded and resized pixels. A single clip can exceed it.
_MAX_CHUNK_BYTES = 96 * 2**20


class DaliBackend:
    settings = DaliSettings()

    def __init__(
        self,
        options: ClipOptions,
        batch_size: int,
        device: torch.device,
        workers: int,
        is_jpeg: bool,
        can_antialias: bool = True,
    ) -> None:
        """If no crop needs antialiasing, `can_antialias=False` omits that branch and its overhead from the graph."""
        self._options = options
        self._device = device
        self._is_jpeg = is_jpeg
        self._can_antialias = can_antialias
        self._allocator = BatchAllocator(options, batch_size, device)
        self._is_cuda = device.type == "cuda"
        pipeline_count = min(self.settings.pipeline_count, workers)
        self._threads_per_pipeline = math.ceil(workers / pipeline_count)
        # None is a placeholder for a pipeline that is built on first use.
        self._idle_pipelines: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(pipeline_count):
            self._idle_pipelines.put(None)

        self.thread_count = pipeline_count if is_jpeg else workers
        self._frames_per_clip = options.frame_set_count * options.frames_per_view
        self._max_chunk_clips = max(1, self.settings.chunk_frames // self._frames_per_clip)
        if not is_jpeg:  # H.264 is decoded on the executor's threads, which each need a chunk.
            self._max_chunk_clips = min(self._max_chunk_clips, math.ceil(2 * batch_size / workers))
        chunks_per_batch = math.ceil(batch_size / self._max_chunk_clips)
        self.prefetch_depth = 1 + math.ceil(self.thread_count / chunks_per_batch)

    def start_batch(self, clips: Sequence[ClipPlan], read_packets: PacketReader, executor: Executor) -> PendingBatch:
        with use_loader_stream(self._device):
            video = self._allocator.allocate(len(clips))

        def load_chunk(batch_slice: slice) -> None:
            self._load_chunk(clips[batch_slice], read_packets(batch_slice), video[batch_slice])

        def get_video() -> torch.Tensor:
            if self._is_cuda:  # torch then reuses the memory only after the caller's queued work has read it.
                video.record_stream(torch.cuda.current_stream(self._device))
            return video

        chunk_size = self._count_chunk_clips(clips)
        jobs = [
            executor.submit(load_chunk, slice(start, start + chunk_size)) for start in range(0, len(clips), chunk_size)
        ]
        return PendingBatch(clips, jobs, get_video)

    def run_self_test(self) -> None:
        """Load one generated clip on the calling thread. Raises whatever stops DALI from working on the device."""
        jpeg = simplejpeg.encode_jpeg(np.zeros((64, 64, 3), np.uint8))
        clip = ClipPlan(64, 64, frames=[0] * self._frames_per_clip, crops=(Crop.from_box(Box(0, 0, 64, 64)),))
        with self._acquire_pipeline() as pipeline:
            pipeline.run(**self._prepare_inputs([clip], [Packets(JpegCodec(), {0: jpeg})]))

    def _count_chunk_clips(self, clips: Sequence[ClipPlan]) -> int:
        size = self._options.output_size
        # The pipeline holds each decoded frame, its region, and each of its crops.
        frame_pixels = 2 * max(clip.width * clip.height for clip in clips)
        frame_pixels += self._options.view_set.crops * size.height * size.width
        if self._can_antialias:  # Between its two passes, the resize holds a float32 image of up to this size.
            row_count = max(crop.region.height for clip in clips for crop in clip.crops) + size.height
            frame_pixels += 4 * self._options.view_set.crops * row_count * size.width
        return max(1, min(_MAX_CHUNK_BYTES // (3 * frame_pixels * self._frames_per_clip), self._max_chunk_clips))

    def _prepare_inputs(self, clips: Sequence[ClipPlan], packets: Sequence[Packets]) -> dict[str, Any]:
        return prepare_inputs(clips, packets, self.settings, self._options.output_size, self._can_antialias)

    def _load_chunk(self, clips: Sequence[ClipPlan], packets: Sequence[Packets], out: torch.Tensor) -> None:
        inputs = self._prepare_inputs(clips, packets)
        frame_set_count = self._options.frame_set_count
        shape = [len(clips), frame_set_count, self._options.frames_per_view, *self._options.output_size, 3]
        try:
            with self._acquire_pipeline() as pipeline:
                outputs = pipeline.run(**inputs)  # With no stream given, this waits for DALI's kernels.
        except RuntimeError as error:
            if self._is_jpeg:
                _check_jpegs(clips, packets)
            raise BackendError(clips, summarize_error(error)) from error
        with use_loader_stream(self._device):
            for output, crop_out in zip(outputs, out.split(frame_set_count, dim=1), strict=True):
                tensor = output.as_reshaped_tensor(shape)
                pixels = torch.as_tensor(tensor if self._is_cuda else np.asarray(tensor), device=self._device)
                write_normalized(pixels.movedim(5, 3), crop_out, self._options)
            if self._is_cuda:  # DALI reuses the memory of `outputs` as soon as they are released.
                torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)).synchronize()

    @contextmanager
    def _acquire_pipeline(self) -> Iterator[Any]:
        pipeline = self._idle_pipelines.get()
        reusable_pipeline = None
        try:
            if pipeline is None:
                pipeline = define_pipeline(
                    self._options,
                    self.settings,
                    self._device,
                    self._threads_per_pipeline,
                    self._is_jpeg,
                    self._can_antialias,
                )
            yield pipeline
            reusable_pipeline = pipeline  # After an error, DALI refuses to run a pipeline again.
        finally:
            self._idle_pipelines.put(reusable_pipeline)


def summarize_error(error: BaseException | None) -> str:
    """DALI's message on one line, without the operator's traceback that precedes the cause."""
    _, _, cause = str(error).rpartition("encountered:")
    for trailer in ("C++ context:", "Current pipeline"):
        cause, _, _ = cause.partition(trailer)
    return " ".join(cause.split()).rstrip(".")[:300]


def _check_jpegs(clips: Sequence[ClipPlan], packets: Sequence[Packets]) -> None:
    """DALI does not always report which sample failed, so find it with the CPU's decoder."""
    for clip, clip_packets in zip(clips, packets, strict=True):
        for jpeg in clip_packets.data.values():
            try:
                simplejpeg.decode_jpeg(jpeg)
            except ValueError as error:
                raise FrameDecodeError(clip, error) from error
