"""Decode, crop, resize, flip and normalise one clip on the CPU."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from vidprep.dataset import Packets
from vidprep.pixels import BilinearResampler, Pixels, allocate_unused_plane
from vidprep.preprocessing.antialiasing import generate_antialiased_crops
from vidprep.preprocessing.crops import Box, Crop, FrameSize, compute_bounding_box, needs_antialiasing
from vidprep.preprocessing.options import PreprocessingOptions
from vidprep.preprocessing.plan import ClipPlan

# The index and the RGBX region of each distinct frame. OpenCV warps RGBX faster than RGB.
Regions = Iterator[tuple[int, Pixels]]


class FrameDecodeError(Exception):
    """A frame of `clip` has a valid checksum, but is not a valid image of the clip's size."""

    def __init__(self, clip: ClipPlan, cause: object) -> None:
        super().__init__(str(cause))
        self.clip = clip


def decode_regions(packets: Packets, clip: ClipPlan, frames: Sequence[int], region: Box) -> Regions:
    """Each region is valid until the next is yielded."""
    try:
        yield from packets.codec.decode_regions(packets, frames, clip.width, clip.height, region)
    except ValueError as error:
        raise FrameDecodeError(clip, error) from error


def decode_views(packets: Packets, clip: ClipPlan) -> Iterator[tuple[ClipPlan, Regions]]:
    """Each plan of `clip.split_views()` with its regions. A frame that several views use is decoded once."""
    if not clip.has_independent_views:
        yield clip, decode_regions(packets, clip, clip.frames, clip.crops[0].region)
        return
    views = clip.split_views()
    use_counts = Counter(frame_index for view in views for frame_index in set(view.frames))
    # H.264 frames depend on earlier ones, so all of them are decoded in one pass.
    shared_frames = [index for index, count in use_counts.items() if count > 1 or not packets.codec.stores_jpegs]
    bounds = compute_bounding_box([crop.region for crop in clip.crops])
    shared_pixels = {index: pixels.copy() for index, pixels in decode_regions(packets, clip, shared_frames, bounds)}

    def generate_regions(view: ClipPlan) -> Regions:
        region = view.crops[0].region
        x = region.x - bounds.x
        y = region.y - bounds.y
        for frame_index in shared_pixels.keys() & view.frames:
            yield frame_index, shared_pixels[frame_index][y : y + region.height, x : x + region.width]
        if own_frames := [frame_index for frame_index in view.frames if frame_index not in shared_pixels]:
            yield from decode_regions(packets, clip, own_frames, region)

    for view in views:
        yield view, generate_regions(view)


class ClipRenderer:
    """Writes clips into a batch's memory. Several threads can share one instance."""

    def __init__(
        self, options: PreprocessingOptions, dtype: DTypeLike, lookup_tables: Sequence[NDArray[Any]] = ()
    ) -> None:
        """`dtype` is uint8 or float32. Any other needs `lookup_tables`: each channel's output for each level."""
        self.options = options
        self._dtype = np.dtype(dtype)
        self._is_normalized = self._dtype != np.uint8
        self._gains_and_offsets = compute_gains_and_offsets(options)
        self._lookup_tables = lookup_tables

    @functools.cached_property
    def _interleaved_lookup_table(self) -> NDArray[Any]:
        """The planar path's output for each level, so that `channels_last` gives bit-identical values."""
        ramp = np.arange(256, dtype=np.uint8).repeat(4).reshape(1, 256, 4)
        table = np.empty((3, 1, 256), self._dtype)
        self._write_planar(ramp, table, list(np.empty((4, 1, 256), np.uint8)))
        return np.ascontiguousarray(table.transpose(1, 2, 0))

    def render_clip(self, packets: Packets, clip: ClipPlan, out: NDArray[Any]) -> None:
        """`out` is [V, T, 3, H, W]."""
        # Only independent views give more than one plan, and each of those plans is one view.
        for view_index, (plan, regions) in enumerate(decode_views(packets, clip)):
            self._render_regions(regions, plan, out[view_index:])

    def _render_regions(self, regions: Regions, clip: ClipPlan, out: NDArray[Any]) -> None:
        size = self.options.output_size
        frames_per_view = self.options.frames_per_view
        plane_buffers = [*np.empty((3, *size), np.uint8), allocate_unused_plane(*size)]
        is_antialiased = needs_antialiasing(clip.crops[0].window, size)
        generate_crops = generate_antialiased_crops if is_antialiased else _generate_plain_crops
        temporal_view_count = len(clip.frames) // frames_per_view
        # A frame is decoded once, but can appear at several (temporal view, time) indices of the output.
        output_indices = defaultdict(list)
        for position, frame_index in enumerate(clip.frames):
            output_indices[frame_index].append(divmod(position, frames_per_view))
        for frame_index, crop_index, pixels in generate_crops(regions, clip.crops, size):
            for temporal_view, time_index in output_indices[frame_index]:
                channels = out[crop_index * temporal_view_count + temporal_view, time_index]
                if self.options.channels_last:
                    self._write_interleaved(pixels, channels.transpose(1, 2, 0))
                else:
                    self._write_planar(pixels, channels, plane_buffers)

    def _write_interleaved(self, pixels: Pixels, out: NDArray[Any]) -> None:
        if not self._is_normalized:
            cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB, out)
        else:
            cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), self._interleaved_lookup_table, out)

    def _write_planar(self, pixels: Pixels, channels: NDArray[Any], plane_buffers: list[Pixels]) -> None:
        """`pixels` is RGBX. Its fourth plane goes to the last of `plane_buffers`, and is ignored."""
        if not self._is_normalized:
            cv2.split(pixels, (channels[0], channels[1], channels[2], plane_buffers[3]))
            return
        cv2.split(pixels, plane_buffers)
        if self._lookup_tables:
            for plane, channel, table in zip(plane_buffers, channels, self._lookup_tables, strict=False):
                cv2.LUT(plane, table, channel)
        else:
            for plane, channel, (gain, offset) in zip(plane_buffers, channels, self._gains_and_offsets, strict=False):
                cv2.addWeighted(plane, gain, plane, 0, offset, channel, cv2.CV_32F)


def render_views(
    packets: Packets, clip: ClipPlan, options: PreprocessingOptions, dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    """One clip as normalised float32 or raw uint8: [V, T, 3, H, W], or [V, 3, T, H, W] for `layout="CTHW"`."""
    view_count, frame_count, channel_count, height, width = options.clip_shape
    if options.channels_last:
        video = np.moveaxis(np.empty((view_count, frame_count, height, width, channel_count), dtype), 4, 2)
    elif options.layout == "CTHW":
        video = np.empty((view_count, channel_count, frame_count, height, width), dtype).swapaxes(1, 2)
    else:
        video = np.empty(options.clip_shape, dtype)
    ClipRenderer(options, dtype).render_clip(packets, clip, video)
    return video.swapaxes(1, 2) if options.layout == "CTHW" else video


def compute_gains_and_offsets(options: PreprocessingOptions) -> list[tuple[float, float]]:
    """For each channel, the normalised value is `level * gain + offset`."""
    return [
        (1 / (255 * float(std)), -float(mean) / float(std)) for mean, std in zip(options.mean, options.std, strict=True)
    ]


def _generate_plain_crops(
    regions: Iterable[tuple[int, Pixels]], crops: Sequence[Crop], size: FrameSize
) -> Iterator[tuple[int, int, Pixels]]:
    """Like `generate_antialiased_crops`, with plain bilinear interpolation. Each crop is valid until the next."""
    buffer = np.empty((*size, 4), np.uint8)
    crop_functions = [_create_crop_function(crop, size) for crop in crops]
    for frame_index, region in regions:
        for crop_index, crop_region in enumerate(crop_functions):
            yield frame_index, crop_index, crop_region(region, buffer)


def _create_crop_function(crop: Crop, size: FrameSize) -> Callable[[Pixels, Pixels], Pixels]:
    """A function from a region and a buffer to the crop. It only slices a window that needs no resampling."""
    left, top, right, bottom = crop.window
    has_output_size = right - left == size.width and bottom - top == size.height
    is_pixel_aligned = left % 1 == 0 and top % 1 == 0
    if has_output_size and is_pixel_aligned and not crop.flip:
        window_slices = slice(int(top), int(bottom)), slice(int(left), int(right))
        return lambda region, _buffer: region[window_slices]
    return BilinearResampler(crop.mirrored_window, (size.width, size.height))
