"""Crops that shrink a frame by 2x or more are antialiased, and others are not."""

import random

import cv2
import numpy as np
import pytest
import torch
from gpu_check.loader_cases import assert_backends_agree
from helpers import assert_close, build_folder_dataset, convert_to_images, write_image, write_video
from PIL import Image

from vidprep.dataset import jpeg
from vidprep.loaders import VIEWS, ClipDataset, ClipLoader, as_webdataset, video_windows
from vidprep.loaders.plan import BatchPartition
from vidprep.preprocessing import FrameSize
from vidprep.preprocessing.antialiasing import generate_antialiased_crops
from vidprep.preprocessing.crops import Box, Crop, compute_output_size, get_evaluation_crops, needs_antialiasing

# At size 28, evaluation resizes the short side to 32. These shrink by less than 2x, by exactly 2x, by up to 8x, and
# (in the square view) by 2x on one axis while the other is enlarged or unchanged.
NOISE_FRAME_SIZES = [(63, 63), (80, 64), (114, 65), (70, 131), (301, 256), (99, 31), (32, 70), (40, 30)]
# (period in pixels, phase, axis along which the stripes alternate).
STRIPE_PATTERNS = [(period, phase, axis) for period in (2, 3, 4) for phase in range(period) for axis in (0, 1)]


def generate_stripes(period, phase, axis, side=224):
    """A sinusoid with a mean of 128 and an amplitude of 100."""
    wave = 128 + 100 * np.cos(2 * np.pi * (np.arange(side) + phase) / period)
    stripes = np.tile(wave.round().astype(np.uint8)[:, None, None], (1, side, 3))
    return stripes if axis == 0 else np.ascontiguousarray(stripes.transpose(1, 0, 2))


def resize_with_pillow(image, window, size, padding=32):
    """The antialiased reference. Padding makes Pillow replicate the edge pixels, as the loaders do."""
    padded = np.pad(image, [(padding, padding), (padding, padding), (0, 0)], mode="edge")
    box = tuple(edge + padding for edge in window)
    return np.asarray(Image.fromarray(padded).resize((size.width, size.height), Image.Resampling.BILINEAR, box))


def resize_without_antialiasing(image, window, size):
    left, top, right, bottom = window
    y_centres, x_centres = ((np.arange(side) + 0.5) / side for side in size)
    coordinates = np.meshgrid(left + x_centres * (right - left) - 0.5, top + y_centres * (bottom - top) - 0.5)
    height, width, _ = image.shape
    grid = (np.stack(coordinates, axis=-1) + 0.5) / (width, height) * 2 - 1
    pixels = torch.from_numpy(image).double().permute(2, 0, 1)
    resized = torch.nn.functional.grid_sample(
        pixels[None], torch.from_numpy(grid)[None], padding_mode="border", align_corners=False
    )
    return resized[0].permute(1, 2, 0).round().numpy()


def compute_expected_crop(frame, crop, size, train):
    """A training crop reads only its own pixels. An evaluation crop is a part of the resized frame."""
    x, y, width, height = crop.region
    if train:
        image, window = frame[y : y + height, x : x + width], crop.window
    else:
        image, window = frame, np.add(crop.window, (x, y, x, y))
    left, top, right, bottom = window
    is_antialiased = round(max((right - left) / size.width, (bottom - top) / size.height), 6) >= 2
    resize = resize_with_pillow if is_antialiased else resize_without_antialiasing
    pixels = resize(image, window, size)
    return pixels[:, ::-1] if crop.flip else pixels


@pytest.fixture(scope="module", params=["frames", "video"])
def noise_dataset(request, tmp_path_factory):
    """Clips of two frames of noise, in which a wrong weight, or a row from the adjacent frame, is visible."""
    directory = tmp_path_factory.mktemp("noise")
    generator = np.random.default_rng(0)
    for width, height in NOISE_FRAME_SIZES:
        for frame_index in range(2):
            pixels = generator.integers(0, 256, (height, width, 3), np.uint8)
            # Without chroma subsampling, DALI joins a clip's frames into a strip for any crop.
            write_image(directory / f"source/train/a/{width}x{height}/{frame_index}.jpg", pixels, subsampling=0)
    return build_folder_dataset(directory / "source", "--store", request.param, output_directory=directory / "out")


@pytest.fixture(scope="module")
def stripes_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stripes")
    for index, pattern in enumerate(STRIPE_PATTERNS):
        write_image(directory / f"source/train/a/{index:02}/0.jpg", generate_stripes(*pattern), quality=100)
    return build_folder_dataset(directory / "source", output_directory=directory / "out")


@pytest.mark.parametrize("views", [None, *VIEWS])
def test_each_crop_matches_the_reference_for_its_scale_in_both_backends(views, loader_factory, noise_dataset):
    """One batch mixes antialiased and plain crops. `views=None` is training."""
    train = views is None
    options = {"train": train, "views": views or "centre", "size": 28, "segments": 2, "flip": True, "batch_size": 8}
    clip_loader = loader_factory(noise_dataset, **options)
    cpu_loader = loader_factory(noise_dataset, backend="cpu", device="cpu", **options)
    for epoch in range(6 if train else 1):
        (batch,), (cpu_batch,) = clip_loader, cpu_loader
        assert_backends_agree(batch["video"], cpu_batch["video"], batch["id"])
        (plans,) = clip_loader._planner.generate_batches(epoch, BatchPartition(8))
        size = FrameSize(*batch["video"].shape[-2:])
        for clip_id, plan, video in zip(batch["id"], plans, convert_to_images(batch["video"]), strict=True):
            frames = noise_dataset.read_frames(clip_id)
            expected = []
            for crop in plan.crops:
                frame_crops = [compute_expected_crop(frame, crop, size, train) for frame in frames]
                expected += [frame_crops[frame_index] for frame_index in plan.frames]
            assert_close(video.reshape(-1, *size, 3), np.stack(expected))


@pytest.mark.parametrize("size", [112, 100, 75, 56, 41, 28])
def test_stripes_that_are_too_fine_for_the_output_become_grey(size, loader_factory, stripes_dataset):
    """The frames shrink by 2x to 8x. Without antialiasing, stripes keep up to their full amplitude of 100."""
    options = {"train": False, "views": "whole", "segments": 1, "batch_size": len(STRIPE_PATTERNS)}
    (batch,) = loader_factory(stripes_dataset, size=size, **options)
    for (period, phase, axis), video in zip(STRIPE_PATTERNS, batch["video"].cpu().float(), strict=True):
        if period <= 224 / size:
            assert abs(video.mean() - 128) < 2, (period, phase, axis)
            assert video.std() < 8, (period, phase, axis)
        elif period == 4 and size == 112:  # The output can represent this period, so it must not be removed.
            assert video.std() > 20, (period, phase, axis)


def test_pixels_do_not_depend_on_how_frames_are_grouped(mixed_size_dataset, monkeypatch):
    dataset = ClipDataset(
        mixed_size_dataset, "train", train=False, size=32, segments=7, views="3crop", dtype=torch.uint8
    )
    videos = []
    for frame_count in (1, 3, 16):
        monkeypatch.setattr(jpeg, "_GROUP_FRAME_COUNT", frame_count)
        videos.append(torch.stack([sample["video"] for sample in dataset]))
    assert all(video.equal(videos[0]) for video in videos)


def test_every_kind_of_loader_antialiases_alike():
    path = write_video("source/train/a/clip.avi", [generate_stripes(2, 0, axis=1)])
    data = build_folder_dataset("source")
    options = {"train": False, "size": 60, "segments": 1, "dtype": torch.uint8}
    (batch,) = ClipLoader(data, "train", backend="cpu", **options)
    assert data.read_frames(batch["id"][0]).std() > 80
    assert batch["video"].float().std() < 8
    (window,) = video_windows(path, 1, **options)
    assert window.video().equal(batch["video"])
    for (sample,) in (ClipDataset(data, "train", **options), as_webdataset(data, "train", **options)):
        assert sample["video"].equal(batch["video"][0])


def test_evaluation_regions_cover_the_filter_for_any_frame_size(seed):
    generator = random.Random(seed)
    antialiased_count = 0
    for _ in range(300):
        width, height = generator.randint(1, 160), generator.randint(1, 160)
        size = FrameSize(generator.randint(6, 40), generator.randint(6, 40))
        views = generator.choice(list(VIEWS.values()))
        output_size = compute_output_size(size, views.fit)
        crops = get_evaluation_crops(FrameSize(height, width), size, views.crops, views.fit)
        if not needs_antialiasing(crops[0].window, output_size):
            continue
        antialiased_count += 1
        frame = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
        x, y, region_width, region_height = crops[0].region
        region = cv2.cvtColor(frame, cv2.COLOR_RGB2RGBA)[y : y + region_height, x : x + region_width]
        for crop, (_, _, pixels) in zip(
            crops, generate_antialiased_crops([(0, region)], crops, output_size), strict=True
        ):
            expected = compute_expected_crop(frame, crop, output_size, train=False)
            assert np.abs(pixels[..., :3].astype(int) - expected).max() <= 2, (width, height, size, views)
    assert antialiased_count > 100


def test_every_scale_matches_pillow_up_to_the_first_and_last_pixel():
    """Each axis is shrunk by 1x to 9x, in steps of 1/12, and by 100x, while the other is halved."""
    generator = np.random.default_rng(0)
    size = FrameSize(12, 12)
    for length in [*range(12, 109), 1200]:
        for height, width in [(length, 24), (24, length)]:
            region = generator.integers(0, 2, (height, width, 4), np.uint8) * 255
            crop = Crop.from_box(Box(0, 0, width, height))
            ((_, _, pixels),) = generate_antialiased_crops([(0, region)], [crop], size)
            expected = resize_with_pillow(region[..., :3], crop.window, size, padding=128)
            assert np.abs(pixels[..., :3].astype(int) - expected).max() <= 1, (width, height)
