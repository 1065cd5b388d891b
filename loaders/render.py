"""The CPU renderer, with torch's dtypes and tensors."""

import cv2
import numpy as np
import torch

from vidprep.dataset import Packets
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.tensors import allocate_batch, get_backend_options, postprocess_batch
from vidprep.preprocessing import ClipPlan, ClipRenderer
from vidprep.preprocessing.render import compute_gains_and_offsets


def get_storage_dtype(options: ClipOptions) -> torch.dtype:
    """NumPy has no bfloat16, so both 16-bit types are written as bit patterns from a lookup table."""
    return torch.int16 if options.dtype.itemsize == 2 else options.dtype


def create_renderer(options: ClipOptions) -> ClipRenderer:
    """It writes to arrays of `get_storage_dtype(options)`."""
    if options.dtype.itemsize != 2:
        return ClipRenderer(options, np.uint8 if options.dtype == torch.uint8 else np.float32)
    levels = torch.arange(256.0, device="cpu")
    lookup_tables = [
        (levels * gain + offset).to(options.dtype).view(torch.int16).numpy()
        for gain, offset in compute_gains_and_offsets(options)
    ]
    return ClipRenderer(options, np.int16, lookup_tables)


class SingleClipRenderer:
    """Produces one clip's final tensor at a time, on the calling thread."""

    def __init__(self, options: ClipOptions) -> None:
        self._options = options
        self._backend_options = get_backend_options(options)
        self._renderer = create_renderer(self._backend_options)

    def __call__(self, packets: Packets, clip: ClipPlan) -> torch.Tensor:
        # OpenCV's thread pool would compete with a DataLoader's workers, and is unusable after a fork.
        if cv2.getNumThreads() > 1:
            cv2.setNumThreads(1)
        options = self._backend_options
        video = allocate_batch((1, *options.clip_shape), options, torch.device("cpu"))
        self._renderer.render_clip(packets, clip, video.view(get_storage_dtype(options))[0].numpy())
        return postprocess_batch(video, [clip], self._options)[0]
