"""Generate videos with the faults of real recordings, and decode them for comparison."""

import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import simplejpeg
from helpers import draw_numbered_frame, read_numbers, write_video

from vidprep.builder.encode import encode
from vidprep.builder.settings import Settings
from vidprep.builder.tasks import ClipSpec, Failure, Task
from vidprep.dataset.jpeg import JpegCodec
from vidprep.manifests.recipe import Span

TS_PACKET_BYTES = 188


def get_codec_arguments(codec, gop=10, b_frames=0, open_gop=False, extra=""):
    """Return the arguments of `write_video` for a fixed GOP structure."""
    structure = f"keyint={gop}:min-keyint={gop}:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop={int(open_gop)}{extra}"
    if codec == "h264":
        return {"codec": "libx264", "options": {"crf": "16", "preset": "veryfast", "x264-params": structure}}
    if codec == "hevc":
        parameters = f"{structure}:log-level=none:pools=none:frame-threads=1:rc-lookahead=8:ctu=16"
        return {"codec": "libx265", "options": {"crf": "16", "preset": "ultrafast", "x265-params": parameters}}
    if codec in ("vp8", "vp9"):
        options = {"g": str(gop), "keyint_min": str(gop), "b": "500k", "cpu-used": "5"}
        return {"codec": {"vp8": "libvpx", "vp9": "libvpx-vp9"}[codec], "options": options}
    if codec == "mjpeg":
        return {"codec": codec}
    if codec == "av1":
        return {"codec": "libsvtav1", "options": {"g": str(gop), "preset": "10", "crf": "20", "svtav1-params": "lp=1"}}
    options = {"g": str(gop), "bf": str(b_frames), "qmin": "2", "qmax": "2", "sc_threshold": "1000000000"}
    return {"codec": codec, "options": options}


def write_recording(path, frames, codec="h264", *, size=(64, 64), structure=None, **arguments):
    """`frames` is a count or a range of numbered frames. `structure` has arguments of `get_codec_arguments`."""
    numbers = range(frames) if isinstance(frames, int) else frames
    pictures = [draw_numbered_frame(number, size=size) for number in numbers]
    return write_video(path, pictures, **get_codec_arguments(codec, **structure or {}), **arguments)


def remux(source, target, edit_packet, *, muxer=None, prepare=None):
    """Copy a video. `edit_packet(index, packet)` returns the packet to write, or None to drop it."""
    with av.open(source) as reader, av.open(target, "w", container_options=muxer or {}) as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0], opaque=True)
        if prepare:
            prepare(stream)
        for packet_index, packet in enumerate(packet for packet in reader.demux() if packet.size):
            if (edited_packet := edit_packet(packet_index, packet)) is not None:
                edited_packet.stream = stream
                writer.mux(edited_packet)
    return Path(target)


def replace_data(packet, data):
    copy = av.Packet(bytes(data))
    for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
        setattr(copy, name, getattr(packet, name))
    return copy


def list_packets(path):
    """Return the byte offset and data of each packet."""
    with av.open(path) as container:
        return [(packet.pos, bytes(packet)) for packet in container.demux() if packet.size]


def shift_transport_timestamps(path, packet_indices, seconds):
    """Rewrite timestamps in place, since no muxer writes one that goes backwards."""
    data = bytearray(Path(path).read_bytes())
    offsets = [offset for offset, _ in list_packets(path)]
    for packet_index in packet_indices:
        header = data.index(b"\0\0\1\xe0", offsets[packet_index])
        field_count = 2 if data[header + 7] & 0x40 else 1
        for start in range(header + 9, header + 9 + 5 * field_count, 5):
            field = int.from_bytes(data[start : start + 5])
            ticks = (field >> 33 & 7) << 30 | (field >> 17 & 0x7FFF) << 15 | field >> 1 & 0x7FFF
            ticks = (ticks + round(seconds * 90_000)) % 2**33
            field = field & 0xF100010001 | ticks >> 30 << 33 | (ticks >> 15 & 0x7FFF) << 17 | (ticks & 0x7FFF) << 1
            data[start : start + 5] = field.to_bytes(5)
    Path(path).write_bytes(data)


def concatenate(target, *paths):
    Path(target).write_bytes(b"".join(Path(path).read_bytes() for path in paths))
    return Path(target)


def hash_frame(frame):
    return zlib.crc32(frame if isinstance(frame, bytes) else frame.to_ndarray().tobytes())


def hash_reference_frames(path):
    """Decode from the start with PyAV alone."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        stream.codec_context.options = {"flags": "+bitexact"}
        return [hash_frame(frame) for frame in container.decode(stream)]


def hash_selection(decoder, frame_indices):
    """A corrupt frame gives None."""
    return [picture and hash_frame(picture.data) for _, picture in decoder.decode_frames(frame_indices)]


def encode_clips(path, *cuts, **settings):
    """Return the outcome of each cut, given as (start, end) in seconds, or that of the whole video."""
    spans = [Span(Fraction(str(start)), Fraction(str(end))) for start, end in cuts] or [None]
    clips = tuple(ClipSpec(f"clip{clip_index}", span) for clip_index, span in enumerate(spans))
    return encode(Task(Path(path), clips, Settings(**settings), Path()))


def read_frames(outcome):
    assert not isinstance(outcome, Failure), outcome
    clip = outcome.open()
    packets = clip.read_packets(JpegCodec(), clip.read_metadata(), range(outcome.num_frames))
    return np.stack([simplejpeg.decode_jpeg(jpeg) for jpeg in packets.data.values()])


def read_stored_numbers(path, *cuts, **arguments):
    """Return the frame numbers in each stored clip, or None for a clip that is refused."""
    outcomes = encode_clips(path, *cuts, **arguments)
    return [None if isinstance(outcome, Failure) else read_numbers(read_frames(outcome))[0] for outcome in outcomes]


def list_ranges(*bounds):
    return [None if bound is None else list(range(*bound)) for bound in bounds]
