"""The frame codecs, by the name of their store."""

import functools

from vidprep.dataset.frame_codec import FrameCodec

STORES = ("frames", "video")


@functools.cache
def get_codec(store: str) -> FrameCodec:
    """A codec is imported on first use, because PyAV and OpenCV take long to import."""
    if store == "video":
        from vidprep.dataset.h264 import H264Codec

        return H264Codec()
    from vidprep.dataset.jpeg import JpegCodec

    return JpegCodec()
