"""A plain DALI pipeline on directories of JPEG frames: read, decode, crop, resize, flip and normalise.

DALI's own reader and prefetch queue do the work. Frames and crops are drawn in advance, so that is not timed.
"""

import random

import numpy as np
import simplejpeg
import torch
from nvidia import dali
from nvidia.dali import fn, types

from vidprep.preprocessing import IMAGENET_MEAN, IMAGENET_STD, FrameSize, MultiScaleCrop, sampling

SEGMENTS = 8
SIZE = 224


def plan_frames(directories):
    """Each frame's path, and the corners of its crop as (y, x). A crop that ends left of its start is mirrored."""
    generator = random.Random(0)
    paths, starts, ends = [], [], []
    for directory in generator.sample(directories, len(directories)):
        files = sorted(directory.iterdir())
        height, width, *_ = simplejpeg.decode_jpeg_header(files[0].read_bytes())
        box = MultiScaleCrop().choose_box(
            FrameSize(height, width), FrameSize(SIZE, SIZE), (generator.random(), generator.random())
        )
        left, right = box.x, box.x + box.width
        if generator.random() >= 0.5:
            left, right = right, left
        frame_indices = sampling.sample_random_frames(len(files), [generator.random() for _ in range(SEGMENTS)])
        paths += [str(files[frame_index]) for frame_index in frame_indices]
        starts += [(box.y, left)] * SEGMENTS
        ends += [(box.y + box.height, right)] * SEGMENTS
    return paths, np.float32(starts), np.float32(ends)


def generate_batches(plan, batch_size, device, thread_count, hardware_decoder_load):
    """An infinite sequence of float16 batches in channels-last memory. DALI has no bfloat16."""
    frame_count = batch_size * SEGMENTS
    is_cuda = device.type == "cuda"
    paths, starts, ends = (values[: len(values) // frame_count * frame_count] for values in plan)
    windows = list(zip(starts.reshape(-1, frame_count, 2), ends.reshape(-1, frame_count, 2), strict=True))
    pipeline = dali.Pipeline(frame_count, thread_count, device.index, prefetch_queue_depth=3, exec_dynamic=True)
    with pipeline:
        jpegs, _ = fn.readers.file(files=paths, prefetch_queue_depth=3)
        start, end = fn.external_source(windows, num_outputs=2, cycle=True)
        frames = fn.decoders.image(
            jpegs,
            device="mixed" if is_cuda else "cpu",
            jpeg_fancy_upsampling=True,
            hw_decoder_load=hardware_decoder_load,
            preallocate_width_hint=512,
            preallocate_height_hint=512,
        )
        frames = fn.resize(frames, size=[SIZE, SIZE], roi_start=start, roi_end=end, antialias=False)
        mean, std = ([255 * value for value in values] for values in (IMAGENET_MEAN, IMAGENET_STD))
        pipeline.set_outputs(
            fn.crop_mirror_normalize(frames, mean=mean, std=std, dtype=types.FLOAT16, output_layout="HWC")
        )
    while True:
        (output,) = pipeline.run()
        yield torch.from_dlpack(output.as_tensor()).view(batch_size, SEGMENTS, SIZE, SIZE, 3).movedim(-1, 2)
