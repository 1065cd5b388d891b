"""The contract of `--decoder`: the right frames, or a refusal. Never wrong frames."""

import csv
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import Interpolation
from helpers import build_folder_dataset, draw_numbered_frame, generate_texture, read_numbers, run_cli, write_video
from PIL import Image
from recordings import encode_clips, read_frames

from vidprep.builder.tasks import Failure
from vidprep.media.tone_mapping import is_hdr

PATCHES = np.array(
    [[220, 30, 30], [30, 200, 40], [40, 50, 220], [16, 16, 16], [240, 240, 240], [200, 160, 120]], np.uint8
)


@pytest.fixture(params=["av", "decord", "ffmpeg"])
def decoder(request):
    if request.param == "ffmpeg":
        request.getfixturevalue("ffmpeg_program")
    pytest.importorskip(request.param)
    return request.param


def try_storing_frames(path, decoder="av", **settings):
    """Return a video's stored frames, or the cause of its refusal."""
    (outcome,) = encode_clips(path, decoder=decoder, **{"quality": 95} | settings)
    if isinstance(outcome, Failure):
        return outcome.cause
    frames = read_frames(outcome)
    assert frames.shape[1:3] == (outcome.height, outcome.width)
    return frames


def store_frames(path, decoder="av", **settings):
    frames = try_storing_frames(path, decoder, **settings)
    assert not isinstance(frames, str), frames
    return frames


def store_unless_decord_refuses(path, decoder, **settings):
    frames = try_storing_frames(path, decoder, **settings)
    if isinstance(frames, str):
        assert decoder == "decord", frames
        assert "--decoder av" in frames
        return None
    return frames


def compute_mean_difference(actual, expected):
    return np.abs(np.asarray(actual, float) - expected).mean()


def test_each_decoder_builds_a_dataset(decoder, source_directory):
    data = build_folder_dataset(source_directory, "--decoder", decoder)
    assert read_numbers(data.read_frames("dogs/v7")) == [list(range(10)), [7] * 10]
    assert data.description["settings"]["decoder"] == decoder


def test_metadata_that_is_not_utf8(decoder):
    path = write_video("v.avi", 5, prepare=lambda stream: stream.container.metadata.update(title="a@@b"))
    assert b"a@@b" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"a@@b", b"a\x8c\x8cb"))
    assert read_numbers(store_frames(path, decoder))[0] == list(range(5))


def test_the_headers_frame_count_is_ignored(decoder, real_data_directory):
    for path, count in zip(sorted(real_data_directory.glob("hmdb51/*/*.avi")), (72, 74, 48), strict=True):
        frames = store_unless_decord_refuses(path, decoder)
        assert frames is None or len(frames) == count


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("v.avi", {}),
        ("v.avi", {"codec": "mjpeg"}),
        ("v.mp4", {"codec": "libx264", "muxer": {"movflags": "faststart"}}),
        ("v.mp4", {"codec": "libx264"}),
        ("v.mkv", {"codec": "libx264"}),
        ("v.flv", {"codec": "libx264"}),
    ],
)
def test_a_truncated_file_is_refused(name, options, decoder):
    path = write_video(name, [generate_texture(n) for n in range(40)], **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    cause = try_storing_frames(path, decoder)
    assert isinstance(cause, str)
    assert "cut short" in cause or "cannot decode" in cause


@pytest.mark.parametrize("codec", ["mpeg4", "mjpeg"])
def test_corruption_inside_a_file_is_refused(codec, decoder):
    path = write_video("v.avi", [generate_texture(n, (160, 128), 40) for n in range(9)], codec)
    with av.open(path) as container:
        packet = list(container.demux())[4]
    data = bytearray(path.read_bytes())
    data[packet.pos + packet.size // 2 : packet.pos + packet.size - 8] = b"\xfe" * (packet.size - packet.size // 2 - 8)
    path.write_bytes(data)
    assert isinstance(try_storing_frames(path, decoder), str)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gaps.mp4", {"codec": "libx264", "times": [0, 2, 3, 7]}),
        ("gaps.avi", {"times": [0, 2, 3, 7]}),
        ("gaps-mjpeg.avi", {"codec": "mjpeg", "times": [0, 2, 3, 7]}),
        ("b-frames.mp4", {"codec": "libx264", "options": {"x264-params": "bframes=3:b-adapt=0:scenecut=0"}}),
        ("b-frames.avi", {"options": {"bf": "2", "qmax": "2"}}),
        ("late.mkv", {"codec": "libx264", "times": list(range(50, 62))}),
        ("late.mp4", {"codec": "libx264", "times": list(range(50, 62))}),
    ],
)
def test_each_frame_once_in_display_order(name, options, decoder):
    count = len(options.get("times", range(12)))
    frames = store_unless_decord_refuses(write_video(name, count, **options), decoder)
    assert frames is None or read_numbers(frames)[0] == list(range(count))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_rotated_and_mirrored_video_is_stored_upright(quarter_turns, mirror, decoder):
    picture = generate_texture(0, (96, 64))
    path = write_video(
        "v.mov", [picture] * 3, "libx264", prepare=lambda s: s.set_display_rotation(90 * quarter_turns, mirror)
    )
    expected = np.rot90(picture, quarter_turns)[:, :: -1 if mirror else 1]
    frames = store_unless_decord_refuses(path, decoder) if mirror else store_frames(path, decoder)
    assert frames is None or compute_mean_difference(frames, expected) < 4


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_real_phone_video_is_as_ffmpeg_shows_it(degrees, decoder, real_data_directory, ffmpeg_program):
    path = real_data_directory / f"formats/video_{degrees}.mov"
    subprocess.run([ffmpeg_program, "-loglevel", "error", "-i", path, "-frames:v", "1", "shown.png"], check=True)
    frames = store_unless_decord_refuses(path, decoder, short_side=320)
    assert frames is None or compute_mean_difference(frames[0], np.array(Image.open("shown.png"))) < 3


def test_dvd_video_gets_square_pixels(decoder, real_data_directory):
    frames = store_unless_decord_refuses(real_data_directory / "movies/noFights/71avi.mpg", decoder)
    assert frames is None or frames.shape[1:3] == (256, 455)


@pytest.mark.parametrize(
    ("size", "aspect", "expected"),
    [
        ((64, 48), 1, (64, 48)),
        ((360, 288), Fraction(65535, 65534), (320, 256)),
        ((360, 640), 1, (256, 455)),
        ((200, 100), 2, (200, 50)),
        ((352, 240), Fraction(10, 11), (320, 240)),
    ],
)
def test_frames_get_square_pixels_and_are_never_enlarged(size, aspect, expected, decoder):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)

    path = write_video("v.mp4", [generate_texture(0, size)] * 2, "libx264", prepare=prepare)
    assert compute_mean_difference(store_frames(path, decoder), generate_texture(0, expected)) < 5


@pytest.mark.parametrize("size", [(192, 64), (960, 320), (1920, 640), (3072, 1024)])
@pytest.mark.parametrize(
    ("matrix", "color_range", "pixels"),
    [
        (5, 1, "yuv420p"),
        (5, 2, "yuv420p"),
        (1, 1, "yuv420p"),
        (1, 2, "yuv420p"),
        (4, 1, "yuv420p"),
        (7, 1, "yuv420p"),
        (9, 1, "yuv420p10le"),
        (5, 1, "yuv444p"),
    ],
)
def test_flat_colours_are_preserved(matrix, color_range, pixels, size, decoder):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, color_range

    picture = np.array(Image.fromarray(PATCHES[None]).resize(size, Image.Resampling.NEAREST))
    path = write_video("v.mp4", [picture] * 2, "libx264", pixels=pixels, prepare=prepare)
    frames = store_unless_decord_refuses(path, decoder)
    if frames is not None:
        _, height, width, _ = frames.shape
        assert np.abs(frames[0, height // 2, width // 12 :: width // 6] - PATCHES.astype(int)).max() <= 4


@pytest.mark.parametrize("size", [(321, 241), (640, 360), (1920, 1080)])
def test_a_picture_is_the_same_in_either_matrix(size):
    def store_with_matrix(matrix):
        def prepare(stream):
            stream.codec_context.colorspace, stream.codec_context.color_range = matrix, 1

        picture = generate_texture(0, size, cells=12)
        return store_frames(write_video(f"{matrix}.mkv", [picture], "ffv1", options={"level": "1"}, prepare=prepare))

    assert (
        np.abs(store_with_matrix(1).astype(int) - store_with_matrix(5)).mean() < 1.6
    )  # With the matrix ignored, it is over 5.


def test_motion_jpeg_with_video_levels():
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = 5, 1

    picture = np.array(Image.fromarray(PATCHES[None]).resize((192, 64), Image.Resampling.NEAREST))
    path = write_video("v.avi", [picture], "mjpeg", pixels="yuv420p", options={"strict": "unofficial"}, prepare=prepare)
    assert np.abs(store_frames(path)[0, 32, 16::32] - PATCHES.astype(int)).max() <= 3


def test_every_file_in_formats(decoder, real_data_directory):
    rows = list(csv.DictReader((real_data_directory / "formats.csv").read_text().splitlines()))
    assert {row["file"] for row in rows} == {file.name for file in (real_data_directory / "formats").iterdir()}
    accepted_count = 0
    for row in rows:
        frames = store_unless_decord_refuses(real_data_directory / "formats" / row["file"], decoder)
        if frames is None:
            continue
        accepted_count += 1
        width = int(row["upright_width"]) * Fraction(row["pixel_aspect"].replace(":", "/"))
        height = int(row["upright_height"])
        scale = min(1, 256 / min(width, height))
        assert frames.shape[:3] == (int(row["frames"]), round(height * scale), round(width * scale)), row

        with av.open(real_data_directory / "formats" / row["file"]) as container:
            last = list(container.decode(container.streams.best("video")))[-1]
        if is_hdr(last):  # FFmpeg's conversion does no tone mapping.
            continue
        interpolation = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
        expected = np.rot90(last.to_ndarray(format="rgb24", interpolation=interpolation), last.rotation // 90)
        # Coarse blocks, since 4:2:0 JPEG blurs the edges between colours.
        actual_blocks, expected_blocks = (
            cv2.resize(x.astype(np.float32), (6, 6), interpolation=cv2.INTER_AREA) for x in (frames[-1], expected)
        )
        assert compute_mean_difference(actual_blocks, expected_blocks) < 2.5, row
    assert accepted_count >= (8 if decoder == "decord" else len(rows))


def test_no_real_clip_is_refused_as_corrupt(real_data_directory):
    videos = [
        *real_data_directory.glob("crowd/**/*.avi"),
        *real_data_directory.glob("UCF-101/*/*.avi"),
        *real_data_directory.glob("movies/*/*.mpg"),
    ]
    assert len(videos) == 23
    assert all(len(store_frames(video, short_side=32)) > 20 for video in videos)


@pytest.mark.parametrize("codec", ["libx264", "mjpeg"])
@pytest.mark.parametrize("size", [(912, 512), (1280, 720), (1920, 1080)])
def test_downscaling_does_not_alias(size, codec, decoder):
    lines = np.zeros((size[1], size[0], 3), np.uint8)
    lines[:, ::2] = 255
    frames = store_frames(write_video("v.mkv", [lines], codec), decoder)
    averaged = cv2.resize(lines, frames.shape[2:0:-1], interpolation=cv2.INTER_AREA)
    assert frames.std() < averaged.std() + 3  # Picking pixels would give up to 127.
    assert abs(frames.mean() - 127.5) < 2


def test_the_edge_of_an_odd_sized_frame_is_clean():
    path = write_video("v.mkv", [np.full((241, 321, 3), 200, np.uint8)], "ffv1", options={"level": "1"})
    assert np.ptp(store_frames(path)) <= 1


def test_small_motion_jpeg_keeps_its_bytes(decoder):
    path = write_video("source/a/v.avi", 5, "mjpeg")
    with av.open(path) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
    assert build_folder_dataset("source", "--decoder", decoder).read_jpegs(0, range(5)) == packets


def test_motion_jpeg_as_opencv_writes_it():
    for api in (cv2.CAP_OPENCV_MJPEG, cv2.CAP_FFMPEG):
        writer = cv2.VideoWriter("v.avi", api, cv2.VideoWriter.fourcc(*"MJPG"), 30, (400, 222))
        for number in range(20):
            writer.write(draw_numbered_frame(number, size=(400, 222)))
        writer.release()
        assert read_numbers(store_frames("v.avi"))[0] == list(range(20))


def test_a_change_of_size_in_mid_stream(decoder):
    segments = [
        write_video("segment.h264", [draw_numbered_frame(n, size=size) for n in numbers], "libx264").read_bytes()
        for size, numbers in (((64, 48), range(5)), ((128, 96), range(5, 10)))
    ]
    Path("v.h264").write_bytes(b"".join(segments))
    frames = store_unless_decord_refuses("v.h264", decoder)
    assert frames is None or (frames.shape[1:3], read_numbers(frames)[0]) == ((48, 64), list(range(10)))


@pytest.mark.parametrize(("module", "package"), [("decord", "decord"), ("ffmpeg", "ffmpeg-python")])
def test_a_missing_extra_gives_the_command_that_installs_it(module, package, source_directory):
    code = f"import sys; sys.modules[{module!r}] = None; from vidprep.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "build", "folder", source_directory, "--decoder", module]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.rpartition(": ")[2]) == (1, f"pip install {package}\n")


def test_a_missing_ffmpeg_program_is_named(source_directory, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "install ffmpeg" in run_cli("build", "folder", source_directory, "--decoder", "ffmpeg", expected_status=1)
