"""Joining a clip's JPEGs into one image."""

import random

import numpy as np
import pytest
import simplejpeg
from helpers import encode_noise

from vidprep.loaders.jpeg_strips import join_frames


def decode_strips(strips):
    images = [(simplejpeg.decode_jpeg(strip.data), strip.frame_count) for strip in strips]
    return [frame for image, frame_count in images for frame in np.split(image, frame_count)]


def count_strip_frames(jpegs, size=(40, 32), rows=range(1, 31), max_frames=64):
    return [strip.frame_count for strip in join_frames(jpegs, size, rows, max_frames)]


@pytest.mark.parametrize("restart_interval", [0, 1])
def test_strips_decode_to_exactly_the_frames_pixels(restart_interval, seed):
    generator = random.Random(seed)
    joined_count = 0
    jpeg_kinds = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"subsampling": 2}, {"mode": "L"}]
    for case in range(300):
        width = generator.randint(1, 50)
        height = generator.choice([1, 8, 15, 16, 17, 30, 31, 32, 48])
        size = width, height
        jpeg_options = {"restart_marker_blocks": restart_interval, **generator.choice(jpeg_kinds)}
        jpegs = [encode_noise([case, frame], size, **jpeg_options) for frame in range(generator.randint(1, 11))]
        top = generator.randrange(height)
        rows = range(top, generator.choice([height, generator.randint(top + 1, height)]))
        strips = list(join_frames(jpegs, size, rows, max_frames=10))
        joined_count += len(strips) < len(jpegs)
        for frame, jpeg in zip(decode_strips(strips), jpegs, strict=True):
            assert (frame[rows] == simplejpeg.decode_jpeg(jpeg)[rows]).all(), (size, jpeg_options, rows)
    assert joined_count > 100


def test_a_strip_ends_where_the_tables_change_or_at_the_frame_limit():
    jpegs = [encode_noise(frame, quality=quality) for frame, quality in enumerate([80, 80, 80, 70, 80, 80])]
    assert count_strip_frames(jpegs) == [3, 1, 2]
    assert count_strip_frames(jpegs, max_frames=2) == [2, 1, 1, 2]
    assert count_strip_frames([encode_noise(0, (8, 6000))] * 5, (8, 6000)) == [2, 2, 1]


@pytest.mark.parametrize(
    "jpeg",
    [
        pytest.param(encode_noise(0, progressive=True), id="progressive"),
        pytest.param(encode_noise(0, restart_marker_blocks=2), id="restart markers"),
        pytest.param(encode_noise(0, restart_marker_blocks=1) + b"\xff\xd9", id="markers and two end markers"),
        pytest.param(encode_noise(0) + b"\0\0", id="trailing padding"),
        pytest.param(encode_noise(0) + b"\xff\xd9", id="two end markers"),
        pytest.param(encode_noise(0) + b"\0" + encode_noise(1), id="an appended image"),
    ],
)
def test_frames_that_cannot_be_joined_stay_unchanged(jpeg):
    assert list(join_frames([jpeg] * 3, (40, 32), range(1, 31), 64)) == [(jpeg, 1)] * 3


def test_a_thumbnail_in_the_header_is_not_mistaken_for_the_frame():
    jpegs = [encode_noise(frame, exif=b"Exif\0\0" + encode_noise(9, (8, 8))) for frame in range(3)]
    (strip,) = join_frames(jpegs, (40, 32), range(1, 31), 64)
    assert (decode_strips([strip])[2][1:31] == simplejpeg.decode_jpeg(jpegs[2])[1:31]).all()


def test_a_truncated_header_or_another_size_is_a_value_error():
    jpeg = encode_noise(0)
    for length in range(jpeg.index(b"\xff\xda") + 5):
        with pytest.raises(ValueError, match=r"not a JPEG|incomplete"):
            count_strip_frames([jpeg[:length]])
    with pytest.raises(ValueError, match="a frame is 8 x 8, but the clip is 40 x 32"):
        count_strip_frames([jpeg, encode_noise(0, (8, 8))])
