"""Wide frames are stored with restart markers, and only a crop's MCUs are decoded."""

import random

import numpy as np
import pytest
import simplejpeg
from gpu_check.loader_cases import assert_backends_agree
from helpers import build_folder_dataset, convert_to_images, encode_noise, generate_texture, write_image, write_video
from PIL import Image

from vidprep.dataset import JpegCodec, Packets
from vidprep.dataset.jpeg_markers import parse_header
from vidprep.loaders import video_windows
from vidprep.media.jpeg_encoder import JpegEncoder
from vidprep.preprocessing import Box

WIDE_SIZE = 230, 130


def decode_regions(jpegs, size, region):
    packets = Packets(JpegCodec(), dict(enumerate(jpegs)))
    regions = packets.codec.decode_regions(packets, range(len(jpegs)), *size, region)
    return np.stack([pixels[..., :3].copy() for _, pixels in regions])


def decode_and_slice(jpegs, region):
    x, y, width, height = region
    return np.stack([simplejpeg.decode_jpeg(jpeg)[y : y + height, x : x + width] for jpeg in jpegs])


@pytest.fixture(scope="module")
def wide_source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wide") / "source"
    frames = [generate_texture(seed, WIDE_SIZE, cells=40) for seed in range(3)]
    write_video(directory / "train/a/video.avi", frames)
    for frame_index, frame in enumerate(frames):
        write_image(directory / f"train/a/png/{frame_index}.png", frame)
        write_image(directory / f"train/a/jpeg/{frame_index}.jpg", frame)
    return directory


@pytest.fixture(scope="module")
def wide_dataset(wide_source):
    return build_folder_dataset(wide_source, output_directory=wide_source.with_name("out"))


def test_any_region_has_exactly_the_pixels_of_the_whole_frame(seed):
    generator = random.Random(seed)
    jpeg_kinds = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"subsampling": 2}, {"mode": "L"}]

    def choose_range(length):
        """Half of the edges are next to an MCU boundary."""
        edges = [edge for edge in range(length + 1) if edge % 16 in (15, 0, 1) or edge == length]
        return sorted(generator.sample(generator.choice([edges, range(length + 1)]), 2))

    for case in range(150):
        size = width, height = generator.choice([1, 17, 33, 34, 36, 48, 75]), generator.choice([1, 17, 34, 48, 63])
        options = {"restart_marker_blocks": generator.choice([0, 1, 1, 1, 2]), **generator.choice(jpeg_kinds)}
        jpegs = [encode_noise([case, frame], size, quality=95, **options) for frame in range(generator.randint(1, 3))]
        for _ in range(10):
            (left, right), (top, bottom) = choose_range(width), choose_range(height)
            region = left, top, right - left, bottom - top
            assert (decode_regions(jpegs, size, region) == decode_and_slice(jpegs, region)).all(), (size, region)


def test_only_the_mcus_of_the_region_are_decoded(monkeypatch):
    jpeg = encode_noise(0, (160, 96), restart_marker_blocks=1)
    decoded_shapes = []
    decode_jpeg = simplejpeg.decode_jpeg

    def record_shape(*arguments, **options):
        decoded_shapes.append(decode_jpeg(*arguments, **options).shape)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record_shape)
    decode_regions([jpeg] * 2, (160, 96), (70, 40, 25, 23))
    assert decoded_shapes == [(32, 32, 4)] * 2


def test_a_clip_may_mix_kinds_of_jpeg():
    marked_jpeg = encode_noise(0, (96, 48), restart_marker_blocks=1)
    jpegs = [
        marked_jpeg,
        encode_noise(1, (96, 48)),
        encode_noise(2, (96, 48), restart_marker_blocks=1, progressive=True),
        marked_jpeg.replace(b"\xff\xd3", b"\xff\xff\xd3"),  # Fill bytes may precede a marker.
        encode_noise(3, (96, 48), restart_marker_blocks=1, quality=50),
        marked_jpeg + encode_noise(4),
        encode_noise(5, (96, 48), restart_marker_blocks=1, exif=b"Exif\0\0" + encode_noise(6)) + b"\0\0",
    ]
    region = 40, 20, 20, 20
    assert (decode_regions(jpegs, (96, 48), region) == decode_and_slice(jpegs, region)).all()


@pytest.mark.parametrize("damage", ["truncated", "missing marker", "missing data", "other size"])
def test_a_damaged_frame_is_a_value_error(damage):
    jpeg = encode_noise(0, (96, 48), restart_marker_blocks=1)
    marker_offset = jpeg.index(b"\xff\xd0")
    damaged_jpegs = {
        "truncated": jpeg[:-200] + b"\xff\xd9",
        "missing marker": jpeg[:marker_offset] + jpeg[marker_offset + 2 :],
        "missing data": jpeg[: marker_offset - 40] + jpeg[marker_offset:],
        "other size": encode_noise(0, (96, 32), restart_marker_blocks=1),
    }
    with pytest.raises(ValueError, match=r"Corrupt JPEG data|a frame is 96 x 32"):
        decode_regions([jpeg, damaged_jpegs[damage]], (96, 48), (0, 0, 20, 20))


@pytest.mark.parametrize(
    ("size", "has_markers"),
    [((455, 256), True), ((129, 227), True), ((341, 256), False), ((320, 256), False), ((176, 100), False)],
)
def test_only_large_and_wide_or_tall_frames_get_markers_and_they_cost_no_quality(size, has_markers):
    image = Image.fromarray(generate_texture(0, size, cells=30))
    luma, *chroma = image.convert("YCbCr").split()
    planes = [np.array(luma), *(np.array(plane.reduce(2)) for plane in chroma)]
    reference = simplejpeg.encode_jpeg(np.array(image), 85, "RGB", "420")

    def compute_error(jpeg):
        return np.abs(simplejpeg.decode_jpeg(jpeg).astype(int) - np.array(image)).mean()

    encoder = JpegEncoder(85)
    for jpeg in (encoder.encode_planes(*planes), encoder.encode_rgbx(np.array(image.convert("RGBA")))):
        assert parse_header(jpeg).has_independent_mcus == has_markers
        assert compute_error(jpeg) < compute_error(reference) + 0.4


def test_a_build_marks_the_frames_that_it_compresses_and_keeps_the_source_jpegs(wide_dataset, wide_source):
    jpegs = {clip.id: wide_dataset.read_jpegs(row, [0])[0] for row, clip in enumerate(wide_dataset.clips())}
    assert parse_header(jpegs["train/a/video"]).has_independent_mcus
    assert parse_header(jpegs["train/a/png"]).has_independent_mcus
    assert jpegs["train/a/jpeg"] == (wide_source / "train/a/jpeg/0.jpg").read_bytes()


@pytest.mark.parametrize("box", [Box(0, 0, 64, 64), Box(48, 32, 64, 64), Box(166, 66, 64, 64)])
def test_both_backends_load_the_stored_pixels(box, loader_factory, wide_dataset):
    options = {"train": True, "size": 64, "segments": 3, "flip": False, "batch_size": 3, "crop": lambda *_: box}
    (batch,) = loader_factory(wide_dataset, **options)
    (cpu_batch,) = loader_factory(wide_dataset, backend="cpu", device="cpu", **options)
    assert_backends_agree(batch["video"], cpu_batch["video"], batch["id"])
    for clip_id, video in zip(cpu_batch["id"], convert_to_images(cpu_batch["video"]), strict=True):
        assert (video == wide_dataset.read_frames(clip_id)[:, box.y : box.y + 64, box.x : box.x + 64]).all()


def test_a_window_of_the_source_has_the_stored_pixels(wide_dataset, wide_source):
    (window,) = video_windows(wide_source / "train/a/video.avi", 1)
    for frame_index, frame in enumerate(wide_dataset.read_frames("train/a/video")):
        assert (window.decode_frame(frame_index) == frame).all()
