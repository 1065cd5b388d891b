"""The DALI graph, from encoded frames to uint8 crops, and the inputs that it takes.

One sample is a strip: consecutive frames of one clip, stacked vertically. The video store's frames are decoded on
the CPU, and enter the graph after its decoder. Without a GPU, the same graph runs on DALI's CPU operators.

With several training views, each view has its own strips. A frame that occurs more than once in a clip's views is a
strip of its own, which is decoded for the first occurrence and copied for the others.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from vidprep.dataset import Packets
from vidprep.extras import import_optional
from vidprep.loaders.jpeg_strips import JpegStrip, join_frames
from vidprep.loaders.options import ClipOptions
from vidprep.preprocessing import ClipPlan, FrameDecodeError, FrameSize
from vidprep.preprocessing.crops import Edges, needs_antialiasing
from vidprep.preprocessing.render import Regions, decode_views


@dataclass(frozen=True, kw_only=True)
class DaliSettings:
    """`make gpu-check` times alternatives to these defaults."""

    pipeline_count: int = 4
    # A batch is divided into chunks of about this many frames, which run on different pipelines.
    chunk_frames: int = 128
    max_strip_frames: int = 64
    # Also join 4:2:0 frames whose crop includes their first or last row. That row then has slightly wrong colours.
    joins_edge_rows: bool = False
    # The fraction of a chunk for the hardware JPEG decoder. Its pixels differ from those of the CUDA decoder,
    # so with any value but 0 or 1, a frame's pixels depend on its index in the chunk.
    hardware_decoder_load: float = 1.0
    # The CUDA decoder runs Huffman decoding on the GPU for images with more pixels than this, else on the CPU.
    gpu_huffman_threshold: int = 1_000_000
    # Decode only the crop's columns. Before nvJPEG 13.2 that gives wrong pixels at the edges of 4:2:0 images,
    # so nvImageCodec decodes them on the CPU instead.
    decodes_columns: bool = False


class _StripSamples(NamedTuple):
    # In the order of the output.
    strips: list[JpegStrip]
    # The number of strips of each plan from `split_views`.
    counts: list[int]
    # For the index of each strip that is a copy, the index of the earlier strip that is decoded.
    copy_sources: dict[int, int]


def define_pipeline(
    options: ClipOptions,
    settings: DaliSettings,
    device: torch.device,
    thread_count: int,
    is_jpeg: bool,
    can_antialias: bool = True,
) -> Any:
    """The pipeline has one output for each crop, with a sample of [frames, H, W, 3] for each strip."""
    dali = import_optional("nvidia.dali")
    is_cuda = device.type == "cuda"
    pipeline = dali.Pipeline(
        batch_size=max(settings.chunk_frames, options.frame_set_count * options.frames_per_view),
        num_threads=thread_count,
        device_id=device.index if is_cuda else None,
        prefetch_queue_depth=1,
        exec_dynamic=True,
    )
    with pipeline:
        regions = _define_regions(dali, settings, is_cuda, is_jpeg, copies_strips=options.num_views > 1)
        define_crop = _define_crop_with_antialiasing if can_antialias else _define_plain_crop
        pipeline.set_outputs(
            *(define_crop(dali, regions, index, options.output_size) for index in range(options.view_set.crops))
        )
    return pipeline


def _define_regions(dali: Any, settings: DaliSettings, is_cuda: bool, is_jpeg: bool, copies_strips: bool) -> Any:
    """Each sample is [frames, H, W, 3], so a resampling filter cannot reach from one frame of a strip into the next."""
    fn = dali.fn
    if not is_jpeg:
        regions = fn.external_source(name="strips", layout="FHWC")
        return regions.gpu() if is_cuda else regions
    jpegs = fn.external_source(name="strips")
    decode = fn.decoders.image
    if copies_strips:
        is_decoded = fn.external_source(name="is_decoded")
        jpegs, _ = fn._conditional.split(jpegs, predicate=is_decoded)
    elif settings.decodes_columns:
        start = fn.external_source(name="column_starts")
        shape = fn.external_source(name="column_counts")
        decode = partial(fn.decoders.image_slice, start=start, shape=shape, axis_names="W")
    strips = decode(
        jpegs,
        device="mixed" if is_cuda else "cpu",
        output_type=dali.types.RGB,
        adjust_orientation=False,  # Frames were rotated upright when they were stored.
        jpeg_fancy_upsampling=True,  # As libjpeg-turbo does in the CPU backend.
        hw_decoder_load=settings.hardware_decoder_load,
        hybrid_huffman_threshold=settings.gpu_huffman_threshold,
        # A 16:9 frame at the default short side, so that buffers need not grow in the first batches.
        preallocate_width_hint=456,
        preallocate_height_hint=256,
        affine=False,  # Otherwise every pipeline pins its threads to the same cores.
    )
    if copies_strips:
        # `permute_batch` cannot enlarge a batch, so each copy is first a placeholder of one pixel.
        _, placeholders = fn._conditional.split(
            fn.external_source(name="placeholders", layout="HWC"), predicate=is_decoded
        )
        strips = fn._conditional.merge(strips, placeholders.gpu() if is_cuda else placeholders, predicate=is_decoded)
        strips = fn.permute_batch(strips, indices=fn.external_source(name="source_indices"))
    frames = fn.reshape(strips, shape=fn.external_source(name="strip_shapes"), layout="FHWC")
    return fn.slice(
        frames,
        start=fn.external_source(name="region_starts"),
        shape=fn.external_source(name="region_shapes"),
        axis_names="WH",
    )


def _define_plain_crop(dali: Any, regions: Any, crop_index: int, size: FrameSize) -> Any:
    start = dali.fn.external_source(name=f"window_starts{crop_index}")
    end = dali.fn.external_source(name=f"window_ends{crop_index}")
    return _define_resize(dali, regions, start, end, size, antialias=False)


def _define_crop_with_antialiasing(dali: Any, regions: Any, crop_index: int, size: FrameSize) -> Any:
    """Antialias the samples that need it.

    `antialias` applies to all samples of an operator, and overrides a per-sample `interp_type`, so the samples are
    split between two branches. DALI's `enable_conditionals` generates the same operators, but it does so by rewriting
    the source code, which emits deprecation warnings on Python 3.14.
    """
    fn = dali.fn
    predicate = fn.external_source(name=f"needs_antialiasing{crop_index}")

    def split_input(name: str) -> Any:
        """The input's samples that need antialiasing, and the others."""
        return fn._conditional.split(fn.external_source(name=f"{name}{crop_index}"), predicate=predicate)

    large_regions, small_regions = fn._conditional.split(regions, predicate=predicate)
    large_starts, small_starts = split_input("window_starts")
    large_ends, small_ends = split_input("window_ends")
    antialiased_crops = _define_resize(dali, large_regions, large_starts, large_ends, size, antialias=True)
    plain_crops = _define_resize(dali, small_regions, small_starts, small_ends, size, antialias=False)
    return fn._conditional.merge(antialiased_crops, plain_crops, predicate=predicate)


def _define_resize(dali: Any, images: Any, start: Any, end: Any, size: FrameSize, antialias: bool) -> Any:
    return dali.fn.resize(
        images, size=list(size), roi_start=start, roi_end=end, interp_type=dali.types.INTERP_LINEAR, antialias=antialias
    )


def prepare_inputs(
    clips: Sequence[ClipPlan], packets: Sequence[Packets], settings: DaliSettings, size: FrameSize, can_antialias: bool
) -> dict[str, Any]:
    """The pipeline's inputs by name, each with one entry for each strip."""
    inputs: dict[str, Any]
    views = [view for clip in clips for view in clip.split_views()]
    if not packets[0].codec.stores_jpegs:
        inputs = {
            "strips": [
                _stack_regions(view, regions)
                for pair in zip(packets, clips, strict=True)
                for view, regions in decode_views(*pair)
            ]
        }
        strip_counts = [1] * len(views)
    else:
        samples = _list_strip_samples(clips, packets, settings)
        inputs = _prepare_jpeg_inputs(views, samples, settings, copies_strips=clips[0].has_independent_views)
        strip_counts = samples.counts
    for crop_index, crops in enumerate(zip(*(view.crops for view in views), strict=True)):
        crop_inputs = _prepare_window_inputs([crop.mirrored_window for crop in crops])
        if can_antialias:
            crop_inputs["needs_antialiasing"] = np.array([needs_antialiasing(crop.window, size) for crop in crops])
        for name, clip_values in crop_inputs.items():
            inputs[f"{name}{crop_index}"] = clip_values.repeat(strip_counts, axis=0)
    return inputs


def _prepare_window_inputs(windows: Sequence[Edges]) -> dict[str, NDArray[Any]]:
    """resize takes (y, x), and mirrors a window that ends left of its start."""
    return {
        "window_starts": np.array([(top, left) for left, top, _, _ in windows], np.float32),
        "window_ends": np.array([(bottom, right) for _, _, right, bottom in windows], np.float32),
    }


def _list_strip_samples(clips: Sequence[ClipPlan], packets: Sequence[Packets], settings: DaliSettings) -> _StripSamples:
    strips: list[JpegStrip] = []
    counts = []
    copy_sources = {}
    for clip, clip_packets in zip(clips, packets, strict=True):
        repeated_frames = _find_repeated_frames(clip) if clip.has_independent_views else set()
        decoded_indices: dict[int, int] = {}  # The index of the first strip of each repeated frame.
        for view in clip.split_views():
            region = view.crops[0].region
            exact_rows = range(0) if settings.joins_edge_rows else range(region.y, region.y + region.height)
            first_strip_index = len(strips)
            for frames in _isolate_frames(view.frames, repeated_frames) if repeated_frames else [view.frames]:
                if frames[0] in decoded_indices:
                    copy_sources[len(strips)] = decoded_indices[frames[0]]
                elif frames[0] in repeated_frames:
                    decoded_indices[frames[0]] = len(strips)
                jpegs = [clip_packets.data[frame_index] for frame_index in frames]
                try:
                    strips += join_frames(jpegs, (clip.width, clip.height), exact_rows, settings.max_strip_frames)
                except ValueError as error:
                    raise FrameDecodeError(clip, error) from error
            counts.append(len(strips) - first_strip_index)
    return _StripSamples(strips, counts, copy_sources)


def _find_repeated_frames(clip: ClipPlan) -> set[int]:
    return {frame_index for frame_index, count in Counter(clip.frames).items() if count > 1}


def _isolate_frames(frames: list[int], isolated_frames: set[int]) -> Iterator[list[int]]:
    """Divide `frames` into runs. [1, 3, 5, 7] with the `isolated_frames` {5} gives [1, 3], [5] and [7]."""
    for is_isolated, run in itertools.groupby(frames, isolated_frames.__contains__):
        if is_isolated:
            yield from ([frame_index] for frame_index in run)
        else:
            yield list(run)


def _prepare_jpeg_inputs(
    views: Sequence[ClipPlan], samples: _StripSamples, settings: DaliSettings, copies_strips: bool
) -> dict[str, Any]:
    """The inputs of `_define_regions`, by name."""
    decodes_columns = settings.decodes_columns and not copies_strips
    strip_count = len(samples.strips)
    regions = [view.crops[0].region for view in views]
    starts = np.array([(region.x, region.y) for region in regions], np.int32).repeat(samples.counts, axis=0)
    shapes = np.array([(region.width, region.height) for region in regions], np.int32).repeat(samples.counts, axis=0)
    # [frames, H, W, 3], where `reshape` infers H, which includes the padding.
    strip_shapes = np.full((strip_count, 4), (0, -1, 0, 3), np.int32)
    strip_shapes[:, 0] = [strip.frame_count for strip in samples.strips]
    strip_shapes[:, 2] = shapes[:, 0] if decodes_columns else np.repeat([view.width for view in views], samples.counts)
    inputs: dict[str, Any] = {
        "strips": [np.frombuffer(strip.data, np.uint8) for strip in samples.strips],
        "strip_shapes": strip_shapes,
        "region_starts": starts,
        "region_shapes": shapes,
    }
    if copies_strips:
        source_indices = np.array([samples.copy_sources.get(index, index) for index in range(strip_count)], np.int32)
        inputs |= {
            "source_indices": source_indices,
            "is_decoded": source_indices == np.arange(strip_count),
            "placeholders": np.zeros((strip_count, 1, 1, 3), np.uint8),
        }
    if decodes_columns:
        inputs |= {"column_starts": starts[:, :1].copy(), "column_counts": shapes[:, :1].copy()}
        starts[:, 0] = 0  # The decoded image starts at the region's first column.
    return inputs


def _stack_regions(clip: ClipPlan, regions: Regions) -> Any:
    decoded = {frame_index: cv2.cvtColor(region, cv2.COLOR_RGBA2RGB) for frame_index, region in regions}
    return np.stack([decoded[frame_index] for frame_index in clip.frames])
