"""Several splits in one loader, unlabelled clips, sample weights, fields, and states of loaders with such options."""

import json
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import are_batches_equal, build_folder_dataset, list_clip_ids, write_clip

from vidprep import UsageError
from vidprep.loaders import ClipDataset, ClipLoader, RandomResizedCrop, as_webdataset
from vidprep.loaders.columns import read_sample_weights
from vidprep.loaders.plan import BatchPartition

CLIP_LIST = """\
video;label;split;camera;weight;take;negative;zero;blank;thousands
0.avi;a;train;north;0;0;1;0;1;1
1.avi;b;train;007;0,5;1;-2;0;;1,200
2.avi;a;train;north;50%;2;1;0;1;1
3.avi;b;train;south;1;3;1;0;1;1
4.avi;a;train;south;1.0;4;1;0;1;1
5.avi;b;train;;3E+00;5;1;0;1;1
6.avi;a;val;east;;6;;;;
7.avi;b;test;east;;7;;;;
8.avi;;;west;;8;;;;
"""
SMALL = {"size": 16, "segments": 2}
create_loader = partial(ClipLoader, batch_size=2, backend="cpu", **SMALL)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("columns")
    for clip_number in range(9):
        write_clip(directory / f"source/{clip_number}.avi", clip_number)
    Path(directory, "list.csv").write_text(CLIP_LIST)
    return build_folder_dataset(
        directory / "source", "--annotations", directory / "list.csv", output_directory=directory / "out"
    )


def collect(loader, key):
    return [value for batch in loader for value in batch[key]]


def test_several_splits_load_as_one_in_id_order(data):
    expected_ids = sorted(list_clip_ids(data, "train") + list_clip_ids(data, "test"))
    loader = create_loader(data, ["train", "test"])
    assert (loader.split, collect(loader, "id")) == ("test+train", expected_ids)
    assert sorted(collect(create_loader(data, ("test", "train"), train=True, batch_size=1), "id")) == expected_ids
    for create_source in (ClipDataset, as_webdataset):
        assert sorted(sample["id"] for sample in create_source(data, ["train", "test"], **SMALL)) == expected_ids


def test_all_includes_unlabelled_clips_except_in_training(data):
    loader = create_loader(data, "all")
    assert collect(loader, "id") == list_clip_ids(data)
    assert collect(loader, "label") == [0, 1, 0, 1, 0, 1, 0, 1, -1]
    assert sorted(collect(create_loader(data, "all", train=True, batch_size=1), "id")) == list_clip_ids(data)[:8]
    for create_source in (ClipDataset, as_webdataset):
        assert Counter(sample["label"] for sample in create_source(data, "all", **SMALL)) == {0: 4, 1: 4, -1: 1}
        assert Counter(sample["label"] for sample in create_source(data, "all", train=True, **SMALL)) == {0: 4, 1: 4}


def test_each_clip_is_sampled_in_proportion_to_its_weight(data):
    planner = create_loader(data, "train", sample_weight="Weight")._planner
    total_counts = Counter()
    for epoch in range(200):
        (plans,) = planner.generate_batches(epoch, BatchPartition(6))
        counts = Counter(plan.row for plan in plans)
        assert [counts[0], counts[1] + counts[2], counts[3], counts[4], counts[5]] == [0, 1, 1, 1, 3]
        total_counts += counts
    assert 75 < total_counts[1] < 125


@pytest.mark.parametrize(
    "cells",
    [
        ["0.5", "1.125", "1200.5", "3000000"],
        ["0,5", "1,125", "1200,5", "3000000,0"],
        ["50%", "1.125", "1,200.5", "3,000,000"],
        ["5,0E-01", "1,125", "1.200,5", "3.000.000"],
        [",5", "112,5 %", "1 200,5", "3\N{NO-BREAK SPACE}000\N{NO-BREAK SPACE}000"],
    ],
)
def test_numbers_are_read_as_spreadsheets_write_them(cells, data, monkeypatch):
    monkeypatch.setattr(data, "get_metadata_column", lambda name: cells)
    assert read_sample_weights(data, "weight", np.arange(4)).tolist() == [0.5, 1.125, 1200.5, 3e6]


def test_fields_are_in_batches_and_samples(data, loader_factory):
    fields = {"camera": str, "weight": float, "take": int}
    expected = [("north", 0), ("007", 0.5), ("north", 0.5), ("south", 1), ("south", 1), ("", 3)]
    expected = {clip_id: (*expected[take], take) for take, clip_id in enumerate(list_clip_ids(data, "train"))}
    (batch,) = loader_factory(data, batch_size=6, fields=fields)
    assert (batch["weight"].dtype, batch["take"].dtype) == (torch.float32, torch.int64)
    assert batch["weight"].device == batch["video"].device
    values = zip(batch["camera"], batch["weight"].tolist(), batch["take"].tolist(), strict=True)
    assert dict(zip(batch["id"], values, strict=True)) == expected
    for create_source in (ClipDataset, as_webdataset):
        samples = create_source(data, "train", fields=fields, **SMALL)
        assert {sample["id"]: tuple(sample[name] for name in fields) for sample in samples} == expected
    assert collect(create_loader(data, ["val", "test"], fields=["take"]), "take") == ["6", "7"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": []}, r"split is \[\]"),
        ({"split": None}, "split is None"),
        ({"split": ["train", "train"]}, "some clips twice"),
        ({"split": ["train", "all"]}, "some clips twice"),
        ({"split": ["train", "dev"]}, "has no split 'dev'"),
        ({"sample_weight": "height"}, "sample_weight: .*'height'"),
        ({"sample_weight": [1, 2]}, "sample_weight must be the name"),
        ({"sample_weight": "negative"}, "the clip '1.*' has -2 in the column 'negative'"),
        ({"sample_weight": "zero"}, "at least one weight must be positive"),
        ({"sample_weight": "blank"}, "the clip '1.*' has '' in the column 'blank', which is not a number"),
        ({"sample_weight": "camera"}, "'north' in the column 'camera', which is not a number"),
        ({"sample_weight": "thousands"}, r"could mean 1200 or 1\.200"),
        ({"sample_weight": "weight", "train": False}, "sample_weight .* is for training only"),
        ({"sample_weight": "weight", "balanced": True}, "sample_weight and balanced"),
        ({"fields": "camera"}, "fields is 'camera'"),
        ({"fields": ["label"]}, "fields has 'label'"),
        ({"fields": ["height"]}, "fields: .*'height'"),
        ({"fields": {"take": bool}}, "must be str, int or float"),
        ({"fields": {"weight": int}}, "'0,5' in the column 'weight', which is not an integer"),
    ],
)
def test_invalid_selections_are_refused(options, message, data):
    with pytest.raises(UsageError, match=message):
        create_loader(data, **{"split": "train"} | options)


@pytest.mark.parametrize("name", ["sample_weight", "balanced", "workers"])
def test_sources_of_single_clips_refuse_the_options_of_clip_loader(name, data):
    for create_source in (ClipDataset, as_webdataset):
        with pytest.raises(UsageError, match=f"^{name} "):
            create_source(data, "train", **{name: 1})


def crop_square(frame, generator, side=20):
    return generator.integers(frame.width - side), generator.integers(frame.height - side), side, side


@pytest.mark.parametrize("crop", [RandomResizedCrop(), crop_square])
def test_batches_do_not_depend_on_ranks_or_on_resuming(crop, data):
    options = {"crop": crop, "num_views": 2, "size": (12, 20), "frames_per_segment": 2, "frame_gap_seconds": 0.1}
    create_training_loader = partial(create_loader, data, "train", sample_weight="weight", flip=True, **options)
    loader = create_training_loader()
    loader.set_epoch(3)
    batches = iter(loader)
    next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    expected = list(batches)
    rank_loaders = [create_training_loader(batch_size=1, rank=rank, world_size=2) for rank in range(2)]
    for rank_loader in rank_loaders:
        rank_loader.load_state_dict(state)
    resumed = [
        {"id": first["id"] + second["id"], "video": torch.cat([first["video"], second["video"]])}
        for first, second in zip(*rank_loaders, strict=True)
    ]
    assert len(resumed) == 2
    assert are_batches_equal(resumed, expected)


@pytest.mark.parametrize(
    ("name", "saved_value", "value"),
    [
        ("split", ["train", "val"], "train"),
        ("frames_per_segment", 2, 3),
        ("frame_gap_seconds", 0.1, 0.2),
        ("num_views", 2, 1),
        ("sample_weight", "weight", "take"),
        ("crop", "whole_frame", None),
        ("crop", RandomResizedCrop(), RandomResizedCrop(scale=(0.5, 1))),
        ("crop", crop_square, partial(crop_square, side=21)),
    ],
)
def test_a_state_from_other_options_is_refused_by_name(name, saved_value, value, data):
    options = {"split": "train", "train": True, "frames_per_segment": 2}
    state = create_loader(data, **options | {name: saved_value}).state_dict()
    with pytest.raises(UsageError, match=f"from a loader with {name}="):
        create_loader(data, **options | {name: value}).load_state_dict(state)


def test_a_state_resumes_at_another_size_and_number_of_segments(data):
    first_loader = create_loader(data, "train")
    batches = iter(first_loader)
    next(batches)
    second_loader = create_loader(data, "train", size=(16, 24), segments=1)
    second_loader.load_state_dict(first_loader.state_dict())
    assert [batch["id"] for batch in second_loader] == [batch["id"] for batch in batches] != []


def test_a_state_without_the_newer_keys_implies_their_defaults(data):
    state = create_loader(data, "train").state_dict()
    old_keys = ["format_version", "split", "clips", "seed", "train", "balanced", "epoch", "position"]
    old_state = {key: state[key] for key in old_keys}
    loader = create_loader(data, "train")
    loader.load_state_dict(old_state | {"position": 4})
    assert len(list(loader)) == 1
    with pytest.raises(UsageError, match="num_views=1, not 2"):
        create_loader(data, "train", num_views=2).load_state_dict(old_state)
