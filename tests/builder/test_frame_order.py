"""The order of image files whose names may be decimal times."""

import random

import pytest
from helpers import build_folder_dataset, draw_numbered_frame, read_numbers, write_image

from vidprep import DecodeError
from vidprep.builder.frame_order import order_frames

ORDERED_NAMES = {
    "eighths": [f"{index / 8}" for index in range(4, 16)],
    "whole seconds without a point": [f"t_{index / 4:g}s" for index in range(9)],
    "within one second": ["0.125", "0.25", "0.375", "0.5"],
    "uneven": ["0.5", "1.05", "1.125", "1.5", "2.75"],
    "leading zero": ["1.05", "1.125", "1.5"],
    "decimal comma": ["0,25", "0,5", "0,75", "1", "1,25"],
    "30 fps": [f"cam2_{round(index / 30, 3)}" for index in range(100)],
    "float repr": [str(index * 0.1) for index in range(40)],
    "unix times": [str(round(1700000000 + index * 0.04, 2)) for index in range(60)],
    "time of day": [f"12.30.{index / 4:g}" for index in range(1, 4)],
    "fixed width": [f"{index / 25:.3f}" for index in range(60)],
    "counter": [f"clip3.{index}" for index in range(1, 25)],
    "counter with a step": [f"clip3.{index}" for index in range(3, 30, 4)],
    "counter with gaps": ["7.3", "7.20", "7.21", "7.45"],
    "second and frame": [f"{second}.{frame}" for second in range(3) for frame in range(25)],
    "counter that outgrows its padding": [f"1.{index:02}" for index in range(95, 105)],
}


@pytest.mark.parametrize("stems", ORDERED_NAMES.values(), ids=ORDERED_NAMES)
def test_names_are_sorted_in_frame_order(stems):
    names = [f"{stem}.jpg" for stem in stems]
    shuffled_names = random.Random(0).sample(names, len(names))
    assert [shuffled_names[index] for index in order_frames(shuffled_names)] == names


@pytest.mark.parametrize("stems", [["3.7", "3.18", "3.25"], ["1.50", "1.125", "2.5"]])
def test_ambiguous_names_are_refused(stems):
    with pytest.raises(DecodeError, match="decimal times or counters"):
        order_frames([f"{stem}.jpg" for stem in stems])


def test_a_build_stores_frames_named_by_time_in_order():
    for index, stem in enumerate(ORDERED_NAMES["eighths"]):
        write_image(f"source/a/clip/{stem}.jpg", draw_numbered_frame(index))
    frame_numbers, _ = read_numbers(build_folder_dataset("source").read_frames("a/clip"))
    assert frame_numbers == list(range(12))
