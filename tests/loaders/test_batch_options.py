"""Runs of frames, non-square sizes, training crops and several training views."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gpu_check.loader_cases import assert_backends_agree
from helpers import assert_close, build_folder_dataset, convert_to_images, read_numbers, write_clip
from test_antialiasing import compute_expected_crop

from vidprep import UsageError, open_dataset
from vidprep.dataset import JpegCodec
from vidprep.loaders import (
    CROPS,
    ClipDataset,
    ClipLoader,
    FrameSize,
    RandomResizedCrop,
    ShortSideJitterCrop,
    Views,
    as_webdataset,
    video_windows,
)
from vidprep.loaders.dali_graph import DaliSettings, prepare_inputs
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.plan import BatchPartition, Planner
from vidprep.preprocessing import PreprocessingOptions, plan_evaluation_views, render_views, sample_training_frames


def crop_left_half(frame, generator):
    return int(generator.integers(frame.width // 4)), 0, frame.width // 2, frame.height


@pytest.fixture(scope="module")
def rates_directory(tmp_path_factory):
    """Has `source` and `frames`, with numbered clips of 2 s at 5, 10 and 30 fps, and `video`, the same in H.264."""
    directory = tmp_path_factory.mktemp("rates")
    for fps in (5, 10, 30):
        write_clip(directory / f"source/train/a/{fps:02}.avi", fps, frames=2 * fps, fps=fps)
    for store in ("frames", "video"):
        build_folder_dataset(directory / "source", "--store", store, output_directory=directory / store)
    return directory


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize(("gap_seconds", "expected_gaps"), [(0.2, [1, 2, 6]), (0.01, [1, 1, 1]), (None, [1, 1, 1])])
def test_the_frame_gap_is_a_time(gap_seconds, expected_gaps, train, rates_directory):
    options = {"crop": "whole_frame"} if train else {"views": "stretch"}
    options |= {"segments": 2, "frames_per_segment": 3, "frame_gap_seconds": gap_seconds, "size": (48, 64)}
    dataset = ClipDataset(rates_directory / "frames", "train", train=train, dtype=torch.uint8, **options)
    for sample, expected_gap in zip(dataset, expected_gaps, strict=True):
        frames, _ = read_numbers(convert_to_images(sample["video"]))
        assert frames == sorted(frames)
        assert np.diff(np.reshape(frames, (2, 3))).tolist() == [[expected_gap] * 2] * 2


def test_windows_and_the_numpy_renderer_give_the_pixels_of_the_loaders(rates_directory):
    options = {"segments": 2, "frames_per_segment": 2, "frame_gap_seconds": 0.15, "size": (20, 30), "layout": "CTHW"}
    options |= {"views": "accurate"}
    dataset = ClipDataset(rates_directory / "frames", "train", train=False, **options)
    expected = dataset[2]["video"]
    (window,) = video_windows(rates_directory / "source/train/a/30.avi", 2, **options)
    assert window.video().equal(expected)
    preprocessing = PreprocessingOptions(**options)
    plan = plan_evaluation_views(preprocessing, num_frames=60, width=64, height=48, fps=30)
    assert np.array_equal(render_views(dataset.dataset.read_packets(2, plan.frames), plan, preprocessing), expected)


@pytest.mark.parametrize(
    ("store", "options"),
    [
        ("frames", {"crop": RandomResizedCrop(scale=(0.2, 1)), "num_views": 3, "size": (14, 24)}),
        ("video", {"crop": "short_side_jitter", "num_views": 2, "size": (30, 20)}),
        ("frames", {"crop": "whole_frame", "num_views": 2, "size": (56, 24), "frames_per_segment": 2}),
        ("frames", {"crop": crop_left_half, "size": (40, 32)}),
        ("frames", {"num_views": 4, "size": (32, 48)}),
        ("frames", {"train": False, "views": "stretch", "size": (20, 40)}),
        ("frames", {"train": False, "views": "10crop", "size": (10, 18)}),
        ("video", {"train": False, "views": "accurate", "size": (36, 24), "frames_per_segment": 2}),
    ],
)
def test_each_view_has_the_pixels_of_its_plan(store, options, loader_factory, rates_directory):
    options = {"segments": 4, "batch_size": 3, "flip": True} | options
    loader = loader_factory(rates_directory / store, **options)
    (batch,) = loader
    (cpu_batch,) = loader_factory(rates_directory / store, backend="cpu", device="cpu", **options)
    assert_backends_agree(batch["video"], cpu_batch["video"], batch["id"])
    size = FrameSize(*batch["video"].shape[-2:])
    assert size == options["size"] or options["views"] == "accurate"
    (plans,) = loader._planner.generate_batches(0, BatchPartition(3))
    for clip_id, plan, video in zip(batch["id"], plans, convert_to_images(batch["video"]), strict=True):
        frames = loader.dataset.read_frames(clip_id)
        expected = [
            compute_expected_crop(frames[frame_index], crop, size, train=options.get("train", True))
            for view in plan.split_views()
            for crop in view.crops
            for frame_index in view.frames
        ]
        assert_close(video.reshape(-1, *size, 3), np.stack(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (1, 2, 3)}, r"size is \(1, 2, 3\)"),
        ({"size": (0, 8)}, r"size is \(0, 8\)"),
        ({"frames_per_segment": 0}, "frames_per_segment is 0"),
        ({"frames_per_segment": 2, "stride": 2}, "frames_per_segment is 2, but stride=2"),
        ({"frames_per_segment": 2, "frame_gap_seconds": 0}, "frame_gap_seconds is 0"),
        ({"frame_gap_seconds": 0.1}, "Set frames_per_segment"),
        ({"frames_per_segment": 2, "frame_gap_seconds": 0.1}, "has no frame rate"),
        ({"crop": "random"}, "crop is 'random'"),
        ({"crop": RandomResizedCrop}, "crop is <class"),
        ({"crop": "whole_frame", "train": False}, "crop is for training only"),
        ({"num_views": 0}, "num_views is 0"),
        ({"num_views": 2, "train": False}, "num_views is for training only"),
        ({"views": Views(crops=3, fit="stretch"), "train": False}, "views.crops is 3"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(options, message, mixed_size_dataset):
    for loader_class in (ClipLoader, ClipDataset):
        with pytest.raises(UsageError, match=message):
            loader_class(mixed_size_dataset, "train", **options)


@pytest.mark.parametrize("num_frames", [1, 3, 5, 6, 16, 17, 20, 41, 150])
def test_runs_stay_inside_the_clip_and_inside_their_segments_if_they_fit(num_frames):
    options = PreprocessingOptions(segments=4, frames_per_segment=3, frame_gap_seconds=0.08)
    draws = [*np.random.default_rng(0).random((500, 4)).tolist(), [0.0] * 4, [1 - 2**-53] * 4]
    samples = [sample_training_frames(options, num_frames, clip_draws, fps=25) for clip_draws in draws]
    samples += np.reshape(
        plan_evaluation_views(replace(options, views="2clip"), num_frames, 8, 8, 25).frames, (2, -1)
    ).tolist()
    runs = np.reshape(samples, (-1, 4, 3))
    assert (runs.min(), runs.max() < num_frames) == (0, True)
    assert (np.diff(runs[..., 0]) >= 0).all()
    if num_frames > 4:
        assert (np.diff(runs) == 2).all()
    if num_frames > 16:
        assert (np.diff(samples) >= 0).all()
    if num_frames > 20:
        assert runs.max() == num_frames - 1
    dense_frames = plan_evaluation_views(replace(options, views="dense"), num_frames, 8, 8, 25).frames
    assert len(dense_frames) == 10 * 12
    assert max(dense_frames) < num_frames


@pytest.mark.parametrize(
    "crop", [*CROPS.values(), RandomResizedCrop((0.9, 1), (2, 3)), ShortSideJitterCrop((300, 400))]
)
def test_boxes_are_inside_the_frame_and_within_the_stated_maximum(crop, seed):
    generator = np.random.default_rng(seed)
    for _ in range(300):
        frame, size = (FrameSize(*generator.choice([1, 2, 113, 224, 256, 455], 2).tolist()) for _ in range(2))
        box = crop.choose_box(frame, size, generator.random(crop.draw_count).tolist())
        max_size = crop.compute_max_box_size(frame, size)
        assert 0 <= box.x < box.x + box.width <= frame.width
        assert 0 <= box.y < box.y + box.height <= frame.height
        # The multi-scale crop can round a smaller shape up to `size`.
        assert box.width <= max(size.width, max_size.width)
        assert box.height <= max(size.height, max_size.height)


def sample_box_sizes(crop, size):
    """The widths and the heights of 500 boxes in a frame of 256 x 455."""
    draws = np.random.default_rng(0).random((500, crop.draw_count)).tolist()
    _, _, widths, heights = np.transpose([crop.choose_box(FrameSize(256, 455), FrameSize(*size), row) for row in draws])
    return widths, heights


def test_boxes_cover_the_ranges_of_their_crop():
    widths, heights = sample_box_sizes(RandomResizedCrop(scale=(0.2, 0.4)), (128, 256))
    areas = widths * heights / (256 * 455)
    assert (areas.min(), areas.max()) == pytest.approx((0.2, 0.4), rel=0.02)
    assert ((widths / heights).min(), (widths / heights).max()) == pytest.approx((1.5, 8 / 3), rel=0.02)
    for crop in (ShortSideJitterCrop(), ShortSideJitterCrop((256, 320))):
        widths, heights = sample_box_sizes(crop, (224, 224))
        assert (widths == heights).all()
        assert (widths.min(), widths.max()) == (179, 224)
    widths, heights = sample_box_sizes(CROPS["multi_scale"], (128, 224))
    assert (set(widths), set(heights)) == ({448, 392, 336, 295}, {256, 224, 192, 168})


@pytest.mark.parametrize(
    ("create_crop", "message"),
    [
        (lambda: RandomResizedCrop(scale=(0.5, 2)), r"scale is \(0.5, 2\)"),
        (lambda: RandomResizedCrop(ratio=(2, 1)), r"ratio is \(2, 1\)"),
        (lambda: ShortSideJitterCrop((20, 40)), "short_side starts at 20"),
        (lambda: lambda frame, generator: (0, 0, 8.5, 8), "must return four integers"),
        (lambda: lambda frame, generator: (1, 0, frame.width, 8), "must be inside the frame"),
    ],
)
def test_an_invalid_crop_is_refused(create_crop, message, mixed_size_dataset):
    with pytest.raises(UsageError, match=message):
        next(iter(ClipLoader(mixed_size_dataset, "train", 1, size=32, crop=create_crop())))


@pytest.mark.parametrize("create_source", [ClipDataset, as_webdataset])
def test_training_views_differ_and_the_first_is_the_single_view(create_source, rates_directory):
    def load_videos(num_views):
        source = create_source(rates_directory / "frames", "train", size=24, segments=4, num_views=num_views)
        if create_source is ClipDataset:
            source.set_epoch(0)
        return torch.stack([sample["video"] for sample in source])

    videos = load_videos(4)
    assert videos.shape == (3, 4, 4, 3, 24, 24)
    assert len(videos.flatten(0, 1).unique(dim=0)) == 12
    assert videos[:, 0].equal(load_videos(1))


def test_views_share_a_flip_only_if_it_changes_their_label(mixed_size_dataset):
    for flip_pairs, expected_flips in (([], 4), ([["a", "b"]], 2)):
        data = open_dataset(mixed_size_dataset.path)
        data.description["flip_pairs"] = flip_pairs
        planner = ClipLoader(data, "train", num_views=2, flip=True)._planner
        plans = [planner.plan_clip(0, epoch, position=0) for epoch in range(40)]
        assert len({tuple(crop.flip for crop in plan.crops) for plan in plans}) == expected_flips
        assert all(plan.label == (plan.crops[0].flip and bool(flip_pairs)) for plan in plans)


def test_a_frame_that_several_views_use_is_decoded_once(rates_directory):
    data = open_dataset(rates_directory / "frames")
    options = ClipOptions(segments=4, size=24, num_views=4)
    plan = Planner(data, "train", options).plan_clip(0, epoch=0, position=0)
    expected_frames = sorted(set(plan.frames))
    assert len(expected_frames) < len(plan.frames)
    decoded_frames = []

    class RecordingCodec(JpegCodec):
        def decode_regions(self, *arguments, **keywords):
            for frame_index, pixels in super().decode_regions(*arguments, **keywords):
                decoded_frames.append(frame_index)
                yield frame_index, pixels

    packets = data.read_packets(0, plan.frames)
    render_views(packets._replace(codec=RecordingCodec()), plan, options)
    assert sorted(decoded_frames) == expected_frames
    inputs = prepare_inputs([plan], [packets], DaliSettings(), options.output_size, can_antialias=False)
    assert inputs["strip_shapes"][inputs["is_decoded"], 0].sum() == len(expected_frames)
