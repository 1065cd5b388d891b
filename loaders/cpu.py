"""The CPU backend: threads that read, decode and crop directly into the batch's tensor."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor

import cv2
import torch

from vidprep.loaders.backend import PacketReader, PendingBatch
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.render import create_renderer, get_storage_dtype
from vidprep.loaders.tensors import BatchAllocator, get_loader_stream, use_loader_stream
from vidprep.preprocessing import ClipPlan


class CpuBackend:
    def __init__(self, options: ClipOptions, batch_size: int, device: torch.device, workers: int, pinned: bool) -> None:
        cv2.setNumThreads(1)  # OpenCV's thread pool would compete with the workers for cores.
        self.thread_count = workers
        # Small batches need more of them in flight to keep every worker busy.
        self.prefetch_depth = max(2, math.ceil(4 * workers / batch_size))
        self._renderer = create_renderer(options)
        self._storage_dtype = get_storage_dtype(options)
        self._allocator = BatchAllocator(options, batch_size, torch.device("cpu"), pinned or device.type == "cuda")
        self._device = device

    def start_batch(self, clips: Sequence[ClipPlan], read_packets: PacketReader, executor: Executor) -> PendingBatch:
        video = self._allocator.allocate(len(clips))
        video_array = video.view(self._storage_dtype).numpy()

        def load_clips(batch_slice: slice) -> None:
            for packets, clip, clip_array in zip(
                read_packets(batch_slice), clips[batch_slice], video_array[batch_slice], strict=True
            ):
                self._renderer.render_clip(packets, clip, clip_array)

        job_count = min(self.thread_count, len(clips))
        jobs = [executor.submit(load_clips, slice(index, None, job_count)) for index in range(job_count)]
        return PendingBatch(clips, jobs, lambda: self._copy_to_device(video))

    def _copy_to_device(self, video: torch.Tensor) -> torch.Tensor:
        if self._device.type != "cuda":
            return video.to(self._device)
        # On the loader's stream, the copy overlaps the work that the caller has already queued.
        with use_loader_stream(self._device):
            video = video.to(self._device, non_blocking=True)
        caller_stream = torch.cuda.current_stream(self._device)
        caller_stream.wait_stream(get_loader_stream(self._device))
        video.record_stream(caller_stream)
        return video
