"""Frames are stored as a player displays them: tone-mapped, cropped, and upright at their own size."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.bitstream import BitStreamFilterContext
from helpers import draw_numbered_frame, read_numbers, write_video
from recordings import (
    concatenate,
    encode_clips,
    get_codec_arguments,
    list_ranges,
    read_frames,
    read_stored_numbers,
    write_recording,
)

PATCHES = np.array([(118, 118, 118), (40, 40, 40), (190, 60, 50), (50, 160, 70), (60, 80, 190), (255, 255, 255)])
PQ, HLG, BT2020 = 16, 18, 9


def convert_to_hdr_signal(rgb, transfer):
    """Map SDR's white to 203 cd/m2, and apply the formulas of ITU-R BT.2100."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (rgb / 255) ** 2.4 @ to_bt2020.T
    if transfer == PQ:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    luminance = nits @ [[0.2627], [0.6780], [0.0593]] / 1000
    scene = nits / 1000 * luminance ** (-0.2 / 1.2)
    logarithm = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithm)


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize(("codec", "suffix"), [("hevc", "mov"), ("h264", "ts"), ("av1", "mkv")])
def test_hdr_is_tone_mapped(codec, suffix, transfer):
    signal = np.rint(65535 * convert_to_hdr_signal(PATCHES, transfer)).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(signal[None].repeat(64, axis=0).repeat(32, axis=1), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace="bt2020", dst_color_range=1, threads=1)
    arguments = get_codec_arguments(codec)
    with av.open(f"video.{suffix}", "w") as container:
        stream = container.add_stream(
            arguments["codec"], 25, arguments["options"], width=192, height=64, pix_fmt="yuv420p10le"
        )
        context = stream.codec_context
        context.colorspace, context.color_primaries, context.color_trc = BT2020, BT2020, transfer
        container.mux(stream.encode(frame) + stream.encode())
    (outcome,) = encode_clips(f"video.{suffix}", quality=95)
    colours = read_frames(outcome)[0, 32, 16::32].astype(int)
    assert np.abs(colours[:-1] - PATCHES[:-1]).max() <= 8
    assert np.all((colours[-1] > 220) & (colours[-1] < 245))  # Highlights above SDR's white have room left.


def write_bordered_video(path, codec):
    """A numbered 64 x 48 picture, with a green border of 16 at the left, 8 at the right, and 8 above and below."""
    pictures = [np.full((64, 88, 3), (0, 255, 0), np.uint8) for _ in range(4)]
    for number, picture in enumerate(pictures):
        picture[8:56, 16:80] = draw_numbered_frame(number)
    return write_video(path, pictures, codec)


def add_clean_aperture(path):
    """Append a `clap` box to the sample description of a file whose `moov` box comes last."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s8i", 40, b"clap", 64, 1, 48, 1, 4, 1, 0, 1)
    offsets = [data.rindex(name) - 4 for name in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd")]
    offsets.append(offsets[-1] + 16)
    insertion_offset = offsets[-1] + 86
    for offset in offsets:
        data[offset : offset + 4] = (int.from_bytes(data[offset : offset + 4]) + len(box)).to_bytes(4)
    path.write_bytes(data[:insertion_offset] + box + data[insertion_offset:])
    return path


@pytest.mark.parametrize(
    ("codec", "decoder"), [("libx264", "av"), ("mjpeg", "av"), ("libx264", "ffmpeg"), ("libx264", "decord")]
)
def test_a_container_crop_is_applied(codec, decoder, ffmpeg_program):
    pytest.importorskip(decoder)
    (outcome,) = encode_clips(add_clean_aperture(write_bordered_video("video.mov", codec)), decoder=decoder)
    if decoder != "av" and hasattr(outcome, "cause"):
        assert "--decoder av" in outcome.cause
        return
    frames = read_frames(outcome).astype(int)
    assert frames.shape == (4, 48, 64, 3)
    assert read_numbers(frames)[0] == [0, 1, 2, 3]
    assert (frames[..., 1] - frames[..., 0]).max() < 100


def write_rotated_stream(path, numbers, quarter_turns):
    """H.264 that is coded rotated, with an orientation message in each keyframe."""
    pictures = [np.ascontiguousarray(np.rot90(draw_numbered_frame(number), -quarter_turns)) for number in numbers]
    source = write_video("unrotated.h264", pictures, **get_codec_arguments("h264", b_frames=2))
    with av.open(source) as container:
        stream = container.streams.video[0]
        description = f"h264_metadata=display_orientation=insert:rotate={90 * quarter_turns}"
        bitstream_filter = BitStreamFilterContext(description, stream)
        packets = [
            bytes(output) for packet in container.demux() if packet.size for output in bitstream_filter.filter(packet)
        ]
    Path(path).write_bytes(b"".join(packets))
    return path


@pytest.mark.parametrize("quarter_turns", [1, 2])
def test_a_change_of_rotation_is_applied_with_or_without_a_seek(quarter_turns):
    parts = [
        write_recording("first.h264", 20, size=(64, 48)),
        write_rotated_stream("second.h264", range(20, 50), quarter_turns),
        write_recording("third.h264", range(50, 75), size=(64, 48)),
    ]
    path = concatenate("video.h264", *parts)
    assert read_stored_numbers(path) == list_ranges((0, 75))
    assert read_stored_numbers(path, (1.4, 1.6), (2.4, 3)) == list_ranges((35, 40), (60, 75))


def test_each_clip_has_the_size_of_its_own_first_frame():
    first = write_recording("first.ts", 25, size=(64, 48))
    path = concatenate("video.ts", first, write_recording("second.ts", range(25, 50), size=(128, 96)))
    cuts = [(0, 1), (0.6, 1.4), (1, 2)]
    assert [(outcome.width, outcome.height) for outcome in encode_clips(path, *cuts)] == [(64, 48), (64, 48), (128, 96)]
    assert read_stored_numbers(path, *cuts) == list_ranges((0, 25), (15, 35), (25, 50))


def test_a_change_of_aspect_ratio_within_a_clip_gets_black_bars():
    first = write_recording("first.ts", 5, size=(96, 64))
    path = concatenate("video.ts", first, write_recording("second.ts", range(5, 10), size=(64, 128)))
    frames = read_frames(encode_clips(path)[0])[5:]
    assert read_numbers(frames[:, :, 32:64])[0] == list(range(5, 10))
    assert max(frames[:, :, :30].max(), frames[:, :, 66:].max()) < 10


def test_a_change_of_sample_aspect_ratio_is_applied():
    def widen_pixels(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    first = write_recording("first.ts", 25)
    path = concatenate("video.ts", first, write_recording("second.ts", range(25, 50), prepare=widen_pixels))
    assert [(outcome.width, outcome.height) for outcome in encode_clips(path, (0, 1), (1, 2))] == [(64, 64), (64, 32)]
