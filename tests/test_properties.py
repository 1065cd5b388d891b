"""Properties that hold for any input. Each case is generated from its seed."""

import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from archive_helpers import create_zip, write_files
from helpers import build_folder_dataset, draw_numbered_frame, write_image

from vidprep.dataset.index import ROW_DTYPE
from vidprep.loaders.options import ClipOptions
from vidprep.loaders.plan import BatchPartition, Planner
from vidprep.manifests.manifest import match_rows, read_manifest, write_manifest
from vidprep.manifests.recipe import RandomSplit
from vidprep.manifests.splits import draw_splits

# Includes CSV delimiters, quotes, spreadsheet formula prefixes and multibyte characters.
NAME_CHARACTERS = "ab01 ,;\"'=+-@|#é漢🙂"
EVALUATION_VIEWS = ["centre", "3crop", "10crop", "accurate", "dense", "square", "whole"]


@pytest.fixture(params=range(8))
def rng(request, seed):
    return random.Random(f"{request.param} {seed}")


def generate_names(rng, count):
    names = set()
    for name_index in range(count):
        characters = rng.choices(NAME_CHARACTERS, k=rng.randint(1, 9))
        names.add("".join(characters).strip() + str(name_index))
    return sorted(names)


def generate_index_rows(rng):
    row_count = rng.randint(24, 90)
    rows = np.zeros(row_count, ROW_DTYPE)
    for field, maximum in {"num_frames": 300, "width": 700, "height": 700}.items():
        rows[field] = [rng.choice([1, 2, 223, rng.randint(1, maximum)]) for _ in range(row_count)]
    return rows


def create_random_planner(rng, rows, train):
    dataset = SimpleNamespace(
        get_rows=lambda split, protocol: np.arange(len(rows)),
        index=SimpleNamespace(rows=rows),
        description={"flip": True, "flip_pairs": []},
    )
    options = ClipOptions(
        segments=rng.randint(1, 20),
        size=rng.choice([7, 112, 224]),
        seed=rng.randrange(2**70),
        train=train,
        sampling=rng.choice(["full", "tsm"]),
        stride=rng.choice([None, None, 1, 5]),
        views="centre" if train else rng.choice(EVALUATION_VIEWS),
    )
    return Planner(dataset, "any", options)


def concatenate_rank_batches(batches_by_rank, step_count):
    """Return the global batch of each step. In evaluation, a rank may have no batch in the last step."""
    global_batches = [[] for _ in range(step_count)]
    for rank_batches in batches_by_rank:
        for global_batch, rank_batch in zip(global_batches, rank_batches, strict=False):
            global_batch.extend(rank_batch)
    return global_batches


def assert_plan_within_clip(clip_plan, frame_count):
    assert 0 <= min(clip_plan.frames) <= max(clip_plan.frames) < frame_count
    for crop in clip_plan.crops:
        x, y, width, height = crop.region
        assert 0 <= x < x + width <= clip_plan.width
        assert 0 <= y < y + height <= clip_plan.height
        left, top, right, bottom = crop.window
        assert 0 <= left < right <= width + 1e-9
        assert 0 <= top < bottom <= height + 1e-9


@pytest.mark.parametrize("train", [True, False], ids=["training", "evaluation"])
def test_plan_is_within_clip_bounds_and_independent_of_world_size(train, rng):
    rows = generate_index_rows(rng)
    planner = create_random_planner(rng, rows, train)
    epoch = rng.randrange(1000)
    world_size = rng.randint(1, 6)
    batch_size = rng.randint(1, 4)
    global_batch_size = world_size * batch_size

    global_batches = list(planner.generate_batches(epoch, BatchPartition(global_batch_size)))
    batches_by_rank = [
        list(planner.generate_batches(epoch, BatchPartition(batch_size, rank, world_size)))
        for rank in range(world_size)
    ]
    assert concatenate_rank_batches(batches_by_rank, len(global_batches)) == global_batches

    resume_step = rng.randrange(len(global_batches))
    resumed_batches = planner.generate_batches(
        epoch, BatchPartition(global_batch_size), resume_step * global_batch_size
    )
    assert list(resumed_batches) == global_batches[resume_step:]

    clip_plans = [clip_plan for batch in global_batches for clip_plan in batch]
    dropped_count = len(rows) % global_batch_size if train else 0
    assert len(clip_plans) == len(rows) - dropped_count
    assert len({clip_plan.row for clip_plan in clip_plans}) == len(clip_plans)
    for clip_plan in clip_plans:
        assert_plan_within_clip(clip_plan, rows["num_frames"][clip_plan.row])


def test_draw_splits_keeps_groups_together_and_preserves_existing_assignments(rng):
    clip_ids = generate_names(rng, rng.randint(1, 200))
    labels = {clip_id: rng.randrange(4) for clip_id in clip_ids}
    # About a third of the clips join one of 20 shared groups.
    groups = {clip_id: rng.choice([clip_id, clip_id, rng.choice(clip_ids[:20])]) for clip_id in clip_ids}
    split_weights = {"train": rng.randint(1, 9), "val": 1, "test": rng.randint(1, 3)}
    rule = RandomSplit(split_weights, rng.randrange(100))
    old_labels = {clip_id: labels[clip_id] for clip_id in rng.sample(clip_ids, len(clip_ids) // 2)}

    old_splits = draw_splits(rule, old_labels, groups, {})
    new_splits = draw_splits(rule, labels, groups, old_splits)
    assert old_splits.items() <= new_splits.items()
    assert new_splits.keys() == labels.keys()

    splits_by_group = defaultdict(set)
    for clip_id, split in new_splits.items():
        splits_by_group[groups[clip_id]].add(split)
    assert all(len(splits) == 1 for splits in splits_by_group.values())

    shuffled_labels = dict(rng.sample(sorted(labels.items()), len(labels)))
    assert draw_splits(rule, shuffled_labels, groups, old_splits) == new_splits


def test_manifest_round_trips(rng):
    clip_ids = generate_names(rng, 50)
    classes = generate_names(rng, 3)
    labels = {clip_id: rng.randrange(3) for clip_id in clip_ids}
    splits = {clip_id: rng.choice(["train", "val", "test"]) for clip_id in clip_ids}
    groups = {clip_id: clip_id for clip_id in clip_ids}
    manifest = write_manifest(splits, labels, groups, lambda clip_id: classes[labels[clip_id]])
    assert match_rows(read_manifest(manifest, "m.csv"), "m.csv", classes, labels) == (splits, [])


def test_jpeg_frames_round_trip_byte_for_byte(seed):
    rng = random.Random(seed)
    expected_clips = {}
    files = []
    for clip_number, name in enumerate(generate_names(rng, 25)):
        size = (rng.randint(1, 90), rng.randint(1, 90))
        frames = [draw_numbered_frame(frame_index, clip_number, size) for frame_index in range(rng.randint(1, 9))]
        jpegs = [write_image("frame.jpg", frame).read_bytes() for frame in frames]
        clip_id = f"{rng.choice('ab')}/{name}"
        expected_clips[clip_id] = (size, jpegs)
        files += [(f"{clip_id}/{frame_index}.jpg", jpeg) for frame_index, jpeg in enumerate(jpegs)]
    shuffled_files = dict(rng.sample(files, len(files)))
    write_files({"source.zip": create_zip(shuffled_files)})

    dataset = build_folder_dataset("source.zip")
    stored_clips = {}
    for row, clip in enumerate(dataset.clips()):
        stored_clips[clip.id] = ((clip.width, clip.height), dataset.read_jpegs(row, range(clip.num_frames)))
    assert stored_clips == expected_clips
