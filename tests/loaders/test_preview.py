"""`write_preview`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import convert_to_images, run_cli
from http_server import serve_directory
from PIL import Image

from vidprep.errors import UsageError
from vidprep.loaders import ClipLoader, write_preview

CAPTION_HEIGHT = 26


def test_each_row_is_a_caption_above_the_loaders_frames(mixed_size_dataset, capfd):
    options = {"segments": 2, "size": 48, "seed": 5, "flip": True}
    assert write_preview(mixed_size_dataset, output_path="sheet.png", clips=3, **options) == Path("sheet.png")
    assert capfd.readouterr() == ("", "")
    rows = np.asarray(Image.open("sheet.png")).reshape(3, CAPTION_HEIGHT + 48, 2 * 48, 3)
    batch = next(iter(ClipLoader(mixed_size_dataset, "train", 3, dtype=torch.uint8, backend="cpu", **options)))
    for row, frames in zip(rows, convert_to_images(batch["video"]), strict=True):
        assert row[:CAPTION_HEIGHT].min() < 128
        assert (row[CAPTION_HEIGHT:] == np.hstack(frames)).all()


def test_the_default_path_is_in_a_local_dataset_or_else_the_working_directory(dataset_directory):
    directory = shutil.copytree(dataset_directory, Path("data").absolute())
    assert write_preview("data", size=16) == directory / "preview.png"
    with serve_directory(directory) as server:
        assert write_preview(server.url, size=16) == Path("preview.png")
    assert Path("preview.png").read_bytes() == (directory / "preview.png").read_bytes()


def test_clips_is_limited_to_the_size_of_the_split(mixed_size_dataset):
    image = Image.open(write_preview(mixed_size_dataset, output_path="sheet.JPG", clips=100, size=16))
    assert (image.format, image.size) == ("JPEG", (8 * 16, 20 * (CAPTION_HEIGHT + 16)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_path": "sheet.gif"}, "must end in .png or .jpg"),
        ({"output_path": "missing/sheet.png"}, "No such file or directory: missing/sheet.png"),
        ({"clips": 0}, "clips is 0"),
        ({"size": 0}, "size is 0"),
        ({"split": "val"}, "has no split 'val'"),
    ],
)
def test_invalid_arguments_raise_a_usage_error(options, message, mixed_size_dataset):
    with pytest.raises(UsageError, match=message):
        write_preview(mixed_size_dataset, **{"output_path": "sheet.png"} | options)


def test_the_command_shows_each_view_as_a_row(dataset_directory):
    arguments = "--split train,val --train --clips 1 --segments 2 --frames-per-segment 2 --frame-gap-seconds 0.1"
    arguments += " --size 16x24 --crop random_resized --num-views 3 --out sheet.png"
    run_cli("preview", dataset_directory, *arguments.split())
    options = {"segments": 2, "frames_per_segment": 2, "frame_gap_seconds": 0.1, "size": (16, 24), "num_views": 3}
    options |= {"train": True, "crop": "random_resized", "dtype": torch.uint8, "backend": "cpu"}
    (views,) = convert_to_images(next(iter(ClipLoader(dataset_directory, ["train", "val"], 1, **options)))["video"])
    assert np.array_equal(np.asarray(Image.open("sheet.png"))[CAPTION_HEIGHT:], np.vstack(list(map(np.hstack, views))))
    assert "128x224" in run_cli("preview", dataset_directory, "--size", "16x0", expected_status=2)
