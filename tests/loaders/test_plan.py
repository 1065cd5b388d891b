"""Frame indices and crop boxes, compared with the values from TSM's rules."""

import itertools
import math

import numpy as np
import pytest

from vidprep.preprocessing import FrameSize, MultiScaleCrop, generate_random_draws
from vidprep.preprocessing.crops import compute_resized_size, get_evaluation_crops
from vidprep.preprocessing.sampling import sample_random_frames, sample_segment_frames
from vidprep.preprocessing.training_crops import compute_crop_sides

SIZE = FrameSize(224, 224)


@pytest.mark.parametrize(
    ("num_frames", "middle_frames", "first_frames"),
    [
        (3, "0 0 0 1 1 2 2 2", "0 0 0 1 1 1 2 2"),
        (8, "0 1 2 3 4 5 6 7", "0 1 2 3 4 5 6 7"),
        (15, "0 2 4 6 8 10 12 14", "0 1 3 5 7 9 11 13"),
        (37, "2 6 11 16 20 25 30 34", "0 4 9 13 18 23 27 32"),
        (150, "9 28 46 65 84 103 121 140", "0 18 37 56 75 93 112 131"),
    ],
)
def test_evaluation_samples_the_middle_or_first_frame_of_each_segment(num_frames, middle_frames, first_frames):
    assert sample_segment_frames(num_frames, 8) == list(map(int, middle_frames.split()))
    assert sample_segment_frames(num_frames, 8, from_start=True) == list(map(int, first_frames.split()))


@pytest.mark.parametrize(("segments", "num_frames"), [(7, 6), (12, 8), (25, 30)])
def test_evaluation_frames_round_as_floats_do(segments, num_frames):
    assert sample_segment_frames(num_frames, segments) != [
        (2 * segment + 1) * num_frames // (2 * segments) for segment in range(segments)
    ]


@pytest.mark.parametrize("segments", [8, 16])
@pytest.mark.parametrize("num_frames", [1, 7, 8, 9, 30, 41])
def test_every_frame_is_reachable_in_order(num_frames, segments):
    draws = [*np.random.default_rng(0).random((300, segments)).tolist(), [0.0] * segments, [1 - 2**-53] * segments]
    samples = [sample_random_frames(num_frames, clip_draws) for clip_draws in draws]
    assert set(itertools.chain(*samples)) == set(range(num_frames))
    assert all(sample == sorted(sample) for sample in samples)


@pytest.mark.parametrize("key", [0, 7, 2**64 - 1])
def test_random_draws_are_those_of_a_new_philox_generator(key):
    for count in (1, 6, 3):
        generator = np.random.Generator(np.random.Philox(key=key, counter=[0, 11, 1, 2**61 + 1]))
        draws = generate_random_draws(key, epoch=2**61 + 1, stream=1, position=11, count=count)
        assert draws.tolist() == generator.random(count).tolist()


def test_training_frames_follow_the_formula():
    for draws in np.random.default_rng(0).random((100, 8)).tolist():
        assert sample_random_frames(47, draws) == [
            math.floor(47 / 8 * (segment + draw)) for segment, draw in enumerate(draws)
        ]
        assert sample_random_frames(47, draws, like_tsm=True) == [
            5 * segment + int(5 * draw) for segment, draw in enumerate(draws)
        ]
        assert sample_random_frames(3, draws, like_tsm=True) == sample_segment_frames(3, 8)


@pytest.mark.parametrize(
    ("short_side", "expected_sides"),
    [(100, [100, 87, 75, 66]), (240, [240, 210, 180, 158]), (256, [256, 224, 192, 168]), (226, [224, 197, 169, 149])],
)
def test_crop_sides_follow_the_four_scales(short_side, expected_sides):
    assert compute_crop_sides(short_side, 224) == expected_sides


def list_training_boxes(width, height):
    draws = itertools.product((np.arange(10) + 0.5) / 10, (np.arange(13) + 0.5) / 13)
    return [
        MultiScaleCrop().choose_box(FrameSize(height, width), SIZE, (shape_draw, position_draw))
        for shape_draw, position_draw in draws
    ]


def test_training_crops_have_ten_shapes_and_thirteen_positions():
    boxes = list_training_boxes(455, 256)
    assert [(box.width, box.height) for box in boxes[::13]] == [
        (256, 256), (224, 256), (256, 224), (224, 224), (192, 224), (224, 192), (192, 192),
        (168, 192), (192, 168), (168, 168),
    ]  # fmt: skip
    assert [(box.x, box.y) for box in boxes[39:52]] == [
        (0, 0), (228, 0), (0, 32), (228, 32), (114, 16), (0, 16), (228, 16), (114, 32), (114, 0),
        (57, 8), (171, 8), (57, 24), (171, 24),
    ]  # fmt: skip


@pytest.mark.parametrize(("width", "height"), [(222, 222), (400, 222), (223, 500), (2, 1), (177, 100)])
def test_a_crop_stays_within_the_frame(width, height):
    evaluation_boxes = [crop.region for crop in get_evaluation_crops(FrameSize(height, width), SIZE, 3, "full")]
    for box in list_training_boxes(width, height) + evaluation_boxes:
        assert 0 <= box.x < box.x + box.width <= width
        assert 0 <= box.y < box.y + box.height <= height


@pytest.mark.parametrize(("width", "left"), [(320, 48), (455, 116), (457, 116), (459, 118)])
def test_the_centre_crop_rounds_halves_to_even(width, left):
    (crop,) = get_evaluation_crops(FrameSize(256, width), SIZE, 1)
    origin = crop.region.x, crop.region.y
    assert np.add(crop.window, [*origin, *origin]).tolist() == [left, 16, left + 224, 240]


def test_evaluation_resizes_the_short_side():
    assert compute_resized_size(FrameSize(100, 176), SIZE) == (256, 450)
    assert compute_resized_size(FrameSize(176, 100), FrameSize(112, 112)) == (225, 128)
