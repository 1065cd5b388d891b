"""Fuzz targets: each parser that vidprep implements, with a valid sample of its input."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from archive_helpers import create_tar

from vidprep.dataset.index import ROW_DTYPE, Index
from vidprep.errors import VidprepError
from vidprep.manifests.cut_list import read_cut_list
from vidprep.manifests.cuts import locate_files, plan_cuts
from vidprep.manifests.manifest import match_rows, read_manifest
from vidprep.manifests.recipe import Found, Options, Timeline
from vidprep.manifests.recipes import RECIPES
from vidprep.sources.archive_errors import ArchiveError
from vidprep.sources.archives import read_archive
from vidprep.sources.walk import ExpansionLimit

FORMAT_1_DIRECTORY = Path(__file__).absolute().parent / "format1"
_INDEX_SAMPLE = next(FORMAT_1_DIRECTORY.glob("frames/index-*")).read_bytes()
_SHARD_SIZE = 1 << 20
_TAR_BLOCK_SIZE = 512
_TAR_MAGIC_OFFSET = 257


class FuzzTarget(NamedTuple):
    parse: Callable[[bytes], object]
    sample: bytes


def parse_cut_list(data):
    rows = read_cut_list(data, "cuts.csv")
    video = Found(("source", "day"), "a", ".mp4")
    options = Options(clip_seconds=Fraction(5), background="calm")
    timelines = {video: Timeline(Fraction(100), Fraction(1, 25))}
    return plan_cuts(rows, locate_files(rows, [video], "cuts.csv"), timelines, options, "cuts.csv")


def parse_manifest(data):
    return match_rows(read_manifest(data, "m.csv"), "m.csv", ["a", "b"], {"a/1": 0, "b/2": 1, "3": -1})


def create_recipe_target(recipe_name, videos, sample_by_list_name):
    """Return a target for a recipe's annotation lists. Its input is the lists' contents, separated by zero bytes."""
    recipe = RECIPES[recipe_name]

    def parse_lists(data):
        options = Options(lists=dict(zip(sample_by_list_name, data.split(b"\0"), strict=False)))
        if cut_planner := recipe.create_cut_planner(options):
            return cut_planner.plan(dict.fromkeys(videos, Timeline(Fraction(60), Fraction(1, 30))))
        return recipe.describe(videos, options)

    return FuzzTarget(parse_lists, b"\0".join(sample_by_list_name.values()))


def parse_index(data):
    """Parse `data` as an index file, and as each array of a valid index.

    A mutated file rarely passes the zip checksums, so it alone would not reach the validation of the arrays.
    """
    valid_index = Index.from_bytes(_INDEX_SAMPLE)
    row_count = len(valid_index)
    array_bytes = data[len(_INDEX_SAMPLE) // 3 :].ljust(valid_index.rows.nbytes)
    mutated_indexes = [
        replace(valid_index, rows=np.frombuffer(array_bytes, ROW_DTYPE, row_count)),
        replace(valid_index, id_bounds=np.frombuffer(array_bytes, "<i8", row_count + 1)),
        replace(valid_index, id_bytes=array_bytes[: len(valid_index.id_bytes)]),
    ]
    class_count = 2
    protocol_count = len(valid_index.splits)
    for candidate in (data, *(index.to_bytes() for index in mutated_indexes)):
        try:
            index = Index.from_bytes(candidate)
            index.validate(class_count, protocol_count, [_SHARD_SIZE] * 9)
        except ValueError:
            continue
        assert len(list(index.iterate_ids())) == len(index)
        assert all(offset + size <= _SHARD_SIZE for offset, size in index.rows[["offset", "size"]].tolist())


def parse_tar(data):
    # Restore the magic string, so that format detection always selects the tar reader.
    magic = b"ustar"
    archive = data[:_TAR_MAGIC_OFFSET] + magic + data[_TAR_MAGIC_OFFSET + len(magic) :]
    members = read_archive(io.BufferedReader(io.BytesIO(archive)), ExpansionLimit("a", 0).count_bytes)
    return [name for name, _ in members]


# `make fuzz` lists these names.
TARGETS = {
    "cuts": FuzzTarget(
        parse_cut_list, b"Title\nvideo;label;start;end;split;group\nday/a.mp4;fight;0:10,5;20 s;train;g\n"
    ),
    "manifest": FuzzTarget(
        parse_manifest, b'id,label,split,class,format_version\na/1,0,train,a,1\n"B/2.avi",b,Test,,\n'
    ),
    "sthv1": create_recipe_target(
        "sthv1",
        [Found(("s",), "1")],
        {"labels.csv": b"A, b\nC", "train.csv": b"1;A, b", "validation.csv": b"2;C", "test.csv": b"3"},
    ),
    "sthv2": create_recipe_target(
        "sthv2",
        [Found(("s",), "1", ".webm")],
        {
            "labels.json": b'{"A b": "0"}',
            "train.json": b'[{"id": "1", "template": "A [b]"}]',
            "validation.json": b"[]",
            "test.json": b'[{"id": "2"}]',
            "test-answers.csv": b"2;A b",
        },
    ),
    "ucf101": create_recipe_target(
        "ucf101",
        [Found(("s",), "v_Archery_g08_c01", ".avi")],
        {
            "trainlist01.txt": b"Archery/v_Archery_g08_c01.avi 3\r\n",
            "testlist01.txt": b"Archery/v_Archery_g01_c01.avi\r\n",
        },
    ),
    "hmdb51": create_recipe_target(
        "hmdb51",
        [Found(("s", "hit"), "a_hit_u_nm_np1_fr_med_0", ".avi")],
        {f"hit_test_split{split_number}.txt": b"a_hit_u_nm_np1_fr_med_0.avi 1 \n" for split_number in (1, 2, 3)},
    ),
    "crime": create_recipe_target(
        "expanded",
        [Found(("s",), name, ".mp4") for name in ("Fighting003_x264", "Normal_Videos_003_x264")],
        {"temporal_anomaly_annotation.txt": b"Fighting003_x264.mp4  Fighting  30  400  -1  -1\n"},
    ),
    "index": FuzzTarget(parse_index, _INDEX_SAMPLE),
    # The slice drops the padding after the end-of-archive blocks.
    "tar": FuzzTarget(parse_tar, create_tar({"a/" + "é" * 80: b"x", "b": b""})[: 7 * _TAR_BLOCK_SIZE]),
}


def run_target(target_name, data):
    """Parse `data`, and propagate only the exceptions that are not meant for users."""
    with suppress(VidprepError, ArchiveError):
        TARGETS[target_name].parse(data)
