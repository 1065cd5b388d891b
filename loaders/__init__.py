"""Stream batches of clips from a built dataset."""

from vidprep.loaders.datasets import ClipDataset, as_webdataset
from vidprep.loaders.loader import Batch, ClipLoader
from vidprep.loaders.preview import write_preview
from vidprep.loaders.windows import Window, video_windows
from vidprep.preprocessing import (
    CROPS,
    VIEWS,
    Box,
    FrameSize,
    MultiScaleCrop,
    RandomResizedCrop,
    ShortSideJitterCrop,
    Views,
    WholeFrameCrop,
)

__all__ = [
    "CROPS",
    "VIEWS",
    "Batch",
    "Box",
    "ClipDataset",
    "ClipLoader",
    "FrameSize",
    "MultiScaleCrop",
    "RandomResizedCrop",
    "ShortSideJitterCrop",
    "Views",
    "WholeFrameCrop",
    "Window",
    "as_webdataset",
    "video_windows",
    "write_preview",
]
