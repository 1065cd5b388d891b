"""The expanded violence set, from the available real clips and synthetic clips for RWF-2000 and UCF-Crime."""

import csv
import shutil
from collections import Counter, defaultdict
from fractions import Fraction
from types import SimpleNamespace

import pytest
from archive_helpers import create_zip, read_files, write_files
from helpers import hash_files, read_numbers, run_cli, write_clip

import vidprep
from vidprep.manifests.lists import read_pinned_table
from vidprep.manifests.recipe import Found, Options, Timeline
from vidprep.manifests.recipes import expanded


@pytest.fixture(scope="module")
def expanded_build(real_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pool")
    for number, name in enumerate(["train/Fight/a_0", "train/Fight/a_1", "val/NonFight/b_0"]):
        write_clip(directory / f"more/RWF-2000/{name}.avi", number, 150, fps=30, codec="mjpeg")
    for number, name in enumerate(["Abuse028", "Abuse001", "Normal_Videos_003", "Arrest001"], 10):
        write_clip(directory / f"more/UCF_Crimes/{name}_x264.mp4", number, 250, fps=30, codec="libx264")
    write_clip(directory / "more/Peliculas/fights/newfi1.avi", 20, 24)
    write_clip(directory / "more/hmdb51/kick/film_kick_f_nm_np1_fr_med_0.avi", 21, 40)
    write_clip(directory / "more/hmdb51/draw_sword/film_draw_sword_f_nm_np1_fr_med_0.avi", 22, 40)
    sources = [
        directory / "more",
        *(real_data_directory / name for name in ("hockey", "crowd", "movies", "UCF-101", "hmdb51")),
    ]
    annotations = real_data_directory / "annotations/ucf_crime/Temporal_Anomaly_Annotation.txt"
    output = run_cli(
        "build", "expanded", *sources, "--annotations", annotations, "--short-side", 64, "--out", directory / "out"
    )
    return SimpleNamespace(sources=sources, path=directory / "out", output=output)


def test_clips_are_balanced_unpadded_and_grouped_by_source_video(expanded_build):
    data = vidprep.open_dataset(expanded_build.path)
    clips = data.clips()
    splits = data.splits()
    assert Counter(clip.label for clip in clips) == {0: len(clips) // 2, 1: len(clips) // 2}
    splits_by_video = defaultdict(set)
    for clip in clips:
        video, _, span = clip.id.rpartition("@")
        start, end = map(Fraction, span.split("-"))
        assert end - start in (1, 5)
        assert abs(clip.num_frames - (end - start) * clip.fps) <= 1 or video.startswith(("crowd", "hmdb51/wave"))
        splits_by_video[video].add(splits[clip.id])
    assert all(len(video_splits) == 1 for video_splits in splits_by_video.values())
    assert {"rwf2000/train/Fight/a_0", "hockey/fi1_xvid", "hmdb51/kick/film_kick_f_nm_np1_fr_med_0"} < set(
        splits_by_video
    )
    assert not [
        video for video in splits_by_video if any(part in video for part in ("newfi1", "sword", "Abuse001", "Arrest"))
    ]
    assert len({clip.group for clip in clips if clip.id.startswith("rwf2000/train")}) == 1


def test_ucf_crime_is_cut_inside_its_annotated_frames(expanded_build):
    data = vidprep.open_dataset(expanded_build.path)
    frames = []
    for clip in data.clips():
        if "Abuse028" in clip.id:
            frame_indices, _ = read_numbers(data.read_frames(clip.id))
            frames += frame_indices
    assert len(frames) == len(set(frames)) == 60
    assert 165 <= min(frames) <= max(frames) < 240


def test_the_summary_reports_how_well_source_and_length_predict_the_label(expanded_build):
    counts_by_source = defaultdict(Counter)
    for row in csv.DictReader((expanded_build.path / "cuts.csv").read_text().splitlines()):
        counts_by_source[row["video"].split("/")[0]][row["label"]] += 1
    accuracy = sum(max(counts.values()) for counts in counts_by_source.values()) / sum(
        counts.total() for counts in counts_by_source.values()
    )
    assert f"from the source alone scores {accuracy:.1%}" in expanded_build.output
    assert ["rwf2000", "5", "s", "1", "2"] in [line.split() for line in expanded_build.output.splitlines()]


def test_the_stored_cut_list_rebuilds_the_same_dataset_from_other_mirrors(expanded_build):
    synthetic_source, hockey_source, *other_sources = expanded_build.sources
    write_files({"mirror.zip": create_zip(read_files(synthetic_source, "x/") | read_files(hockey_source, "data/"))})
    shutil.copy(expanded_build.path / "cuts.csv", "theirs.csv")
    run_cli(
        "build",
        "expanded",
        "mirror.zip",
        *other_sources,
        "--annotations",
        "theirs.csv",
        "--short-side",
        64,
        "--out",
        "out",
    )
    assert hash_files("out") == hash_files(expanded_build.path)


def test_all_sources_give_5000_clips_that_depend_on_the_seed(real_data_directory):
    durations = {
        Found((f"{split}_{name}",), f"{split}{name}{number}", ".avi"): 5
        for split, count in (("train", 800), ("val", 200))
        for name in ("Fight", "NonFight")
        for number in range(count)
    }
    durations |= {Found(("x",), row["id"], ".avi"): 1.64 for row in read_pinned_table("hockey")}
    durations |= {Found(("x",), row["id"].split("/")[1], ".avi"): 3.6 for row in read_pinned_table("crowd")}
    durations |= {Found(("fights",), f"newfi{number}", ".avi"): 1.7 for number in range(100)}
    for file in (real_data_directory / "annotations/testTrainMulti_7030_splits").glob("*1.txt"):
        durations |= {
            Found(("x",), line.split()[0].rpartition(".")[0], ".avi"): 2.6 for line in file.read_text().splitlines()
        }
    annotations = (real_data_directory / "annotations/ucf_crime/Temporal_Anomaly_Annotation.txt").read_bytes()
    durations |= {
        Found(("x",), line.split()[0].rpartition(".")[0], ".mp4"): 500 for line in annotations.decode().splitlines()
    }

    def plan_entries(seed):
        planner = expanded.RECIPE.create_cut_planner(Options(seed=seed, lists={"annotations": annotations}))
        timelines = {
            video: Timeline(Fraction(str(seconds)), Fraction(1, 25))
            for video, seconds in durations.items()
            if planner.wants(video)
        }
        return set(planner.plan(timelines).entries.values())

    entries = plan_entries(0)
    assert Counter(entry.class_name for entry in entries) == {"violent": 2500, "non-violent": 2500}
    assert sum(entry.id.startswith("rwf2000/") for entry in entries) == 2000
    assert plan_entries(0) == entries != plan_entries(1)
