"""The division of an epoch among ranks, and resuming."""

import json
from pathlib import Path

import pytest
import torch
from helpers import (
    are_batches_equal,
    build_folder_dataset,
    generate_texture,
    run_cli,
    run_torchrun,
    write_class_directories,
    write_image,
)

import vidprep
from vidprep.dataset import Dataset
from vidprep.loaders import ClipLoader
from vidprep.loaders.placement import choose_gpu_index


def load_global_batches(loaders):
    """One epoch, with each step's batches concatenated over the ranks' loaders."""
    return [
        {
            "id": [id for batch in rank_batches for id in batch["id"]],
            "video": torch.cat([batch["video"] for batch in rank_batches]),
        }
        for rank_batches in zip(*loaders, strict=True)
    ]


def create_rank_loaders(loader, data, world_size, global_batch_size=6, **options):
    options |= {"batch_size": global_batch_size // world_size, "world_size": world_size, "flip": True}
    return [loader(data, rank=rank, workers=rank + 1, **options) for rank in range(world_size)]


@pytest.mark.parametrize("balanced", [False, True])
def test_each_step_is_the_same_for_any_number_of_ranks(balanced, loader_factory, mixed_size_dataset):
    def add_noise(video):
        return video // 2 + torch.randint(100, (), dtype=torch.uint8)

    loader_groups = [
        create_rank_loaders(loader_factory, mixed_size_dataset, world_size, balanced=balanced, transform=add_noise)
        for world_size in (1, 2, 3)
    ]
    for _ in range(2):
        single_rank_batches, *multi_rank_epochs = map(load_global_batches, loader_groups)
        assert len(single_rank_batches) == 3
        assert all(are_batches_equal(batches, single_rank_batches) for batches in multi_rank_epochs)


@pytest.mark.parametrize("world_size", [2, 3, 7, 23])
def test_evaluation_gives_each_clip_once_over_the_ranks(world_size, loader_factory, mixed_size_dataset):
    rank_loaders = [
        loader_factory(mixed_size_dataset, train=False, batch_size=3, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    batches_by_rank = [list(clip_loader) for clip_loader in rank_loaders]
    assert list(map(len, batches_by_rank)) == list(map(len, rank_loaders))
    loaded_ids = [id for batches in batches_by_rank for batch in batches for id in batch["id"]]
    assert sorted(loaded_ids) == [clip.id for clip in mixed_size_dataset.clips()]


def test_processes_take_equal_training_steps_and_evaluate_without_padding():
    for split, clip_count in (("train", 11), ("val", 7), ("test", 2)):
        for clip_index in range(clip_count):
            write_image(
                f"source/{split}/{'ab'[clip_index % 2]}/c{clip_index}/1.jpg", generate_texture([clip_count, clip_index])
            )
    data = build_folder_dataset("source")
    Path("script.py").write_text("""
import json, torch, torch.distributed as dist
from vidprep.loaders import ClipLoader

options = dict(size=16, segments=1, dtype=torch.uint8)
# Frameworks create their loaders before the process group.
loaders = {f"{split} {backend}": ClipLoader("out", split, 1, backend=backend, **options)
           for split in ("train", "val", "test") for backend in ("cpu", "dali")}
dist.init_process_group("gloo")
ids_by_loader = {}
for name, loader in loaders.items():
    loaded_ids = []
    for batch in loader:
        loaded_ids += batch["id"]
        if name.startswith("train"):
            dist.all_reduce(torch.ones(1))
    assert len(loaded_ids) == len(loader)
    dist.all_gather_object(ids_by_loader.setdefault(name, [None] * dist.get_world_size()), loaded_ids)
if dist.get_rank() == 0:
    print(json.dumps(ids_by_loader))
dist.destroy_process_group()
""")
    single_rank_batches = [batch["id"] for batch in ClipLoader(data, "train", 3)]
    for name, ids_by_rank in json.loads(run_torchrun(3, "script.py").splitlines()[-1]).items():
        if name.startswith("train"):
            assert list(map(list, zip(*ids_by_rank, strict=True))) == single_rank_batches
        else:
            assert sorted(id for rank_ids in ids_by_rank for id in rank_ids) == [
                clip.id for clip in data.clips(name.split()[0])
            ]


def test_the_rank_is_read_from_the_environment_at_first_use(mixed_size_dataset, monkeypatch):
    clip_loader = ClipLoader(mixed_size_dataset, "train", 2, size=16)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(vidprep.VidprepError, match="rank is unknown"):
        len(clip_loader)
    monkeypatch.setenv("RANK", "1")
    assert are_batches_equal(
        list(clip_loader), list(ClipLoader(mixed_size_dataset, "train", 2, size=16, rank=1, world_size=2))
    )
    assert len(ClipLoader(mixed_size_dataset, "train", 2, world_size=1)) == 2 * len(clip_loader) == 10


@pytest.mark.parametrize(
    ("current_index", "used_indices", "expected_index"),
    [
        pytest.param(0, [], 2, id="nothing selected"),
        pytest.param(3, [3], 3, id="set_device(3)"),
        pytest.param(0, [0], 0, id="set_device(0)"),
        pytest.param(0, [2], 2, id="model on the rank's GPU without set_device"),
        pytest.param(0, [0, 2], 2, id="the same with a stray context on GPU 0"),
    ],
)
def test_local_rank_2_loads_onto_the_trainers_gpu(current_index, used_indices, expected_index):
    assert choose_gpu_index(current_index, used_indices, rank_index=2) == expected_index


def test_resuming_reads_only_the_remaining_clips(loader_factory, mixed_size_dataset, monkeypatch):
    clip_loader = loader_factory(mixed_size_dataset, batch_size=2)
    clip_loader.set_epoch(4)
    expected = list(clip_loader)
    expected_next_epoch = list(clip_loader)
    clip_loader.set_epoch(4)
    batches = iter(clip_loader)
    for _ in range(3):
        next(batches)
    state = json.loads(json.dumps(clip_loader.state_dict()))
    batches.close()
    assert len(json.dumps(state)) < 400

    read_rows = []
    read_packets = Dataset.read_packets

    def record_read(data, row, frames):
        read_rows.append(row)
        return read_packets(data, row, frames)

    monkeypatch.setattr(Dataset, "read_packets", record_read)
    resumed_loader = loader_factory(mixed_size_dataset, batch_size=2)
    resumed_loader.load_state_dict(state)
    resumed_loader.set_epoch(4)
    assert are_batches_equal(list(resumed_loader), expected[3:])
    assert are_batches_equal(list(resumed_loader), expected_next_epoch)
    # Prefetching has also started the epoch after those two.
    for prefetcher in resumed_loader._prefetchers.values():
        prefetcher.wait_until_idle()
    read_ids = sorted(map(mixed_size_dataset.index.get_id, read_rows))
    clip_loader.set_epoch(6)
    planned_ids = [id for batch in expected[3:] + expected_next_epoch + list(clip_loader) for id in batch["id"]]
    assert read_ids == sorted(planned_ids[: len(read_ids)])


def test_a_state_resumes_on_another_number_of_ranks(loader_factory, mixed_size_dataset):
    expected = load_global_batches(create_rank_loaders(loader_factory, mixed_size_dataset, 1))
    saving_loader, _ = create_rank_loaders(loader_factory, mixed_size_dataset, 2)
    next(iter(saving_loader))
    rank_loaders = create_rank_loaders(loader_factory, mixed_size_dataset, 3)
    for clip_loader in rank_loaders:
        clip_loader.load_state_dict(saving_loader.state_dict())
    assert are_batches_equal(load_global_batches(rank_loaders), expected[1:])


def test_a_state_from_the_last_step_starts_the_next_epoch(mixed_size_dataset):
    clip_loader, resumed_loader = (ClipLoader(mixed_size_dataset, "train", 6, size=16) for _ in range(2))
    states = [clip_loader.state_dict() for _ in clip_loader]
    resumed_loader.load_state_dict(states[-1])
    assert are_batches_equal(list(resumed_loader), list(clip_loader))


def test_a_state_from_another_loader_is_rejected(dataset_directory):
    state = ClipLoader(dataset_directory, "train", 2).state_dict()
    other_data = build_folder_dataset(write_class_directories("source", 7))
    run_cli("split", "out", "--test", "0.3")
    other_data = vidprep.open_dataset(other_data.path)
    for clip_loader, foreign_state, message in [
        (ClipLoader(other_data, "train", 2), state, "another dataset"),
        (
            ClipLoader(other_data, "train", 2, protocol="seed0"),
            ClipLoader(other_data, "train", 2).state_dict(),
            "or protocol",
        ),
        (ClipLoader(dataset_directory, "val", 2), state, "split='train'"),
        (ClipLoader(dataset_directory, "train", 2, seed=1), state, "seed=0"),
        (ClipLoader(dataset_directory, "train", 2), state | {"format_version": 2}, "upgrade vidprep"),
        (ClipLoader(dataset_directory, "train", 2), {"epoch": 1}, "not the state"),
    ]:
        with pytest.raises(vidprep.VidprepError, match=message):
            clip_loader.load_state_dict(foreign_state)
