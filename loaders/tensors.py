"""The memory layout of a batch, its normalisation, and the user's transform.

Inside the loaders, every batch is viewed as [B, V, T, 3, H, W], regardless of its memory layout.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from vidprep.errors import UsageError
from vidprep.loaders.options import ClipOptions
from vidprep.preprocessing import ClipPlan

# The number that an iteration has in use, so that the next iteration starts without allocating.
_MAX_SPARE_BUFFERS = 4


def get_backend_options(options: ClipOptions) -> ClipOptions:
    """With a transform, a backend produces raw frames, and `postprocess_batch` normalises them."""
    return replace(options, dtype=torch.uint8, layout="TCHW", channels_last=False) if options.transform else options


def count_clip_bytes(options: ClipOptions) -> int:
    return math.prod(options.clip_shape) * options.dtype.itemsize


def _view_as_batch(memory: torch.Tensor, shape: Sequence[int], options: ClipOptions) -> torch.Tensor:
    """A flat tensor as `shape`, [B, V, T, 3, H, W], with the channel axis where `options` puts it in memory."""
    clip_count, view_count, frame_count, channel_count, height, width = shape
    if options.channels_last:
        return memory.view(clip_count, view_count, frame_count, height, width, channel_count).movedim(5, 3)
    if options.layout == "CTHW":
        return memory.view(clip_count, view_count, channel_count, frame_count, height, width).movedim(2, 3)
    return memory.view(*shape)


def allocate_batch(shape: Sequence[int], options: ClipOptions, device: torch.device) -> torch.Tensor:
    return _view_as_batch(torch.empty(math.prod(shape), dtype=options.dtype, device=device), shape, options)


class BatchAllocator:
    """Allocates a backend's batches. It reuses host memory, because fresh memory costs a page fault for every page."""

    def __init__(self, options: ClipOptions, batch_size: int, device: torch.device, pinned: bool = False) -> None:
        self._options = options
        self._clip_bytes = count_clip_bytes(options)
        self._buffer_shape = batch_size, self._clip_bytes
        self._device = device
        self._pinned = pinned
        self._spare_buffers: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_SPARE_BUFFERS)

    def allocate(self, clip_count: int) -> torch.Tensor:
        if self._pinned or self._device.type != "cpu":  # torch caches these kinds of memory itself.
            shape = clip_count, self._clip_bytes
            memory = torch.empty(shape, dtype=torch.uint8, device=self._device, pin_memory=self._pinned)
        else:
            buffer = self._spare_buffers.pop() if self._spare_buffers else np.empty(self._buffer_shape, np.uint8)
            used_rows = buffer[:clip_count]
            # The buffer is reused only after its last tensor is freed, so a batch that the user keeps stays intact.
            weakref.finalize(used_rows, self._spare_buffers.append, buffer)
            memory = torch.from_numpy(used_rows)
        values = memory.view(-1).view(self._options.dtype)
        return _view_as_batch(values, (clip_count, *self._options.clip_shape), self._options)


@contextmanager
def use_loader_stream(device: torch.device) -> Iterator[None]:
    """Queue CUDA work on the loaders' stream, concurrently with the caller's. On other devices, this does nothing."""
    if device.type != "cuda":
        yield
        return
    # The outer context restores the thread's previous GPU without creating a CUDA context on it.
    with torch.cuda.device(device), torch.cuda.stream(get_loader_stream(device)):
        yield


@functools.cache
def get_loader_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all loaders on a GPU, because torch caches freed memory separately for each stream."""
    return torch.cuda.Stream(device, priority=-1)


def write_normalized(pixels: torch.Tensor, out: torch.Tensor, options: ClipOptions) -> None:
    """From uint8 [B, V, T, 3, H, W] to `out`. On a GPU, one kernel normalises, casts and reorders the memory."""
    if options.dtype == torch.uint8:
        out.copy_(pixels)
        return
    gain, offset = _get_gain_and_offset(tuple(map(float, options.mean)), tuple(map(float, options.std)), out.device)
    if not out.is_cpu:
        torch.addcmul(offset, pixels, gain, out=out)
        return
    # The CPU kernel is vectorised only if its operands share a dtype and a memory order. One clip fits the cache.
    buffer = torch.empty_like(out[0], dtype=torch.float32)
    gain, offset = (torch.empty_like(buffer[0, 0]).copy_(values) for values in (gain, offset))
    for clip_pixels, clip_out in zip(pixels, out, strict=True):
        clip_out.copy_(torch.addcmul(offset, buffer.copy_(clip_pixels), gain, out=buffer))


@functools.lru_cache(64)
def _get_gain_and_offset(
    mean: tuple[float, ...], std: tuple[float, ...], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    means, deviations = torch.tensor([mean, std], dtype=torch.float32, device="cpu").view(2, 3, 1, 1)
    # These copies block until they are complete, so any CUDA stream may read the results.
    return (1 / (255 * deviations)).to(device), (-means / deviations).to(device)


def postprocess_batch(video: torch.Tensor, clips: Sequence[ClipPlan], options: ClipOptions) -> torch.Tensor:
    """Apply the transform and the layout to a backend's batch, and drop the axis of views if there is one view."""
    if options.transform:
        pixels = torch.stack([_transform_clip(views, clip, options) for views, clip in zip(video, clips, strict=True)])
        video = allocate_batch(pixels.shape, options, pixels.device)
        write_normalized(pixels, video, options)
    if options.layout == "CTHW":
        video = video.transpose(2, 3)
    return video.squeeze(1)


def _transform_clip(views: torch.Tensor, clip: ClipPlan, options: ClipOptions) -> torch.Tensor:
    """torch's CPU generator is seeded from the plan, so random transforms depend on neither resuming nor ranks."""
    assert options.transform
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(clip.seed)
        results = [options.transform(view) for view in views]
    for result in results:
        _validate_transform_result(result)
    return torch.stack(results)


def _validate_transform_result(result: object) -> None:
    if not isinstance(result, torch.Tensor):
        description = type(result).__name__
    elif result.dtype != torch.uint8 or result.ndim != 4 or result.shape[1] != 3:
        description = f"{result.dtype} {list(result.shape)}"
    else:
        return
    raise UsageError(
        f"transform returned {description}, but must return uint8 [T, 3, H, W]. The loader normalises its result."
    )
