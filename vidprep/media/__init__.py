"""From a video or an image file to upright, correctly coloured frames, with their times.

A video goes through these modules, in this order:

    container, demuxer     open the file, and read its packets from any index
    packet_scan            one pass over the packets; bitstream, h264_headers and hevc_headers parse them
    indexing               the `FrameIndex`; timestamps and frame_rate have the rules for time
    decoder                `VideoDecoder`, which decodes a selection of frames; corruption decides which are intact
    frame_encoder          scale and compress a frame; planes and tone_mapping convert its colours

A URL or a pipe has no index. stream_receiver puts its packets into a packet_queue, and stream_decoder decodes them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
