"""The published datasets: real Hockey clips, and synthetic clips with RWF-2000's layout and names."""

import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from archive_helpers import create_7z, create_zip, read_files, split_into_parts, write_files
from helpers import hash_files, list_clip_ids, read_numbers, run_cli, write_clip

import vidprep
from vidprep.manifests.lists import read_pinned_table
from vidprep.manifests.recipe import Found, Options
from vidprep.manifests.recipes import RECIPES


def test_real_hockey_clips_get_their_labels_sizes_and_groups(hockey_directory):
    data = vidprep.open_dataset(hockey_directory)
    clips = {clip.id: clip for clip in data.clips()}
    assert data.classes == ["non-violent", "violent"]
    assert len(clips) == 80
    assert {"no65___xvid", "no142__xvid", "no238mpg_xvid"} < set(clips)
    assert all(clip.label == clip_id.startswith("fi") for clip_id, clip in clips.items())
    assert {(clip.width, clip.height, clip.fps) for clip in clips.values()} == {(320, 256, 25)}
    assert clips["no14_xvid"].group == clips["no13_xvid"].group
    assert len(data.description["left_out"]) == 920


def test_each_missing_hockey_clip_is_reported():
    write_clip("source/fi1_xvid.avi", 0)
    output = run_cli("build", "hockey", "source", expected_status=1)
    assert output.count("not in the sources") == 999
    assert "no238mpg_xvid:" in output
    assert "--allow-missing" in output


def test_a_rearranged_hockey_zip_in_downloads_gives_the_same_dataset(hockey_directory, real_data_directory):
    files = {f"Hockey/{name[:2]}/{name}": data for name, data in read_files(real_data_directory / "hockey").items()}
    write_files({"downloads/HockeyFights.zip": create_zip(files | {"Hockey/README.txt": b"hello"})})
    run_cli("build", "hockey", "--allow-missing")
    assert hash_files("data/hockey") == hash_files(hockey_directory)
    shutil.rmtree("downloads")
    assert "nothing to do" in run_cli("build", "hockey")


@pytest.mark.parametrize(
    ("dataset", "expected_hint"), [("hockey", "Kaggle"), ("rwf2000", "zenodo.org"), ("folder", "SOURCE")]
)
def test_a_build_without_a_source_prints_a_download_hint(dataset, expected_hint):
    assert expected_hint in run_cli("build", dataset, expected_status=1)


def test_a_source_of_another_dataset_is_refused_with_the_expected_layout(source_directory):
    assert "fi1_xvid.avi" in run_cli("build", "hockey", source_directory, expected_status=1)


@pytest.fixture(scope="module")
def rwf2000_videos(tmp_path_factory):
    """2,000 tiny Motion-JPEG clips by (split, class, stem). Their pixels show the class."""
    directory = tmp_path_factory.mktemp("rwf")
    videos = {
        name: write_clip(directory / "v.avi", number, 2, codec="mjpeg").read_bytes()
        for number, name in enumerate(["NonFight", "Fight"])
    }
    unusual_stems = ["-dash_0", "_under_0", 'a,"b"_0', "æ‰“æž¶_0", "in both classes_0"]
    unusual_stems += ["打" * (84 + 16 * number) + "_0" for number in range(6)]
    clips = {}
    for split, count in (("train", 800), ("val", 200)):
        for name, video in videos.items():
            stems = (
                [f"{split}{name}{number // 4}_{number % 4}" for number in range(count - len(unusual_stems))]
                + [split + stem for stem in unusual_stems[5:]]
                + unusual_stems[:5]
            )
            clips |= {(split, name, stem): video + f"{split}{stem}".encode() for stem in stems}
    for number in range(6):
        clips["val", "Fight", f"valFight{number}_0"] = clips["train", "Fight", f"trainFight{number}_0"]
    assert sum(len(f"{stem}.avi".encode()) > 255 for _, _, stem in clips) == 24
    return clips


def test_rwf2000_is_the_same_from_its_solid_7z_in_13_parts_and_from_kaggles_zip(rwf2000_videos, libarchive):
    zenodo_files = {
        f"RWF-2000/{split}/{split.title()}_{name}/{stem}.avi": video
        for (split, name, stem), video in rwf2000_videos.items()
    }
    write_files(
        {
            f"RWF-2000.7z.{number:03}": part
            for number, part in enumerate(split_into_parts(create_7z(zenodo_files), 13), 1)
        }
    )
    write_files(
        {"archive.zip": create_zip({f"RWF-2000/{'/'.join(key)}.avi": video for key, video in rwf2000_videos.items()})}
    )
    assert Path("RWF-2000.7z.013").exists()
    run_cli("build", "rwf2000")
    run_cli("build", "rwf2000", "archive.zip", "--out", "kaggle")
    assert hash_files("data/rwf2000") == hash_files("kaggle")

    data = vidprep.open_dataset("kaggle")
    assert list_clip_ids(data) == sorted(map("/".join, rwf2000_videos))
    assert Counter(data.splits().values()) == {"train": 1600, "val": 400}
    assert all(clip_id.startswith("val/") for clip_id in list_clip_ids(data, "val"))
    assert all(read_numbers(data.read_frames(clip.id))[1] == [clip.label] * 2 for clip in data.clips())
    groups = {clip.id: clip.group for clip in data.clips()}
    assert groups["val/Fight/valFight0_3"] == groups["train/Fight/trainFight0_1"] != groups["train/Fight/trainFight1_1"]
    assert Path("kaggle/duplicates.csv").read_text().count("identical") == 6


def test_an_unpacked_rwf2000_is_reported_to_lack_its_long_file_names(rwf2000_videos):
    files = {
        f"{split}/{name}/{stem}.avi": video
        for (split, name, stem), video in rwf2000_videos.items()
        if len(stem.encode()) < 250
    }
    write_files(files, "RWF-2000")
    output = run_cli("build", "rwf2000", expected_status=1)
    assert "train/Fight: 6 of 800 clips are not in the sources" in output
    assert "from the archive itself" in output


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.protocol_families])
def test_protocol_families_name_exactly_the_numbered_protocols_of_a_recipe(name):
    recipe = RECIPES[name]
    clips = []
    if name == "crowd":  # Its published folds come from the directories of its clips.
        stems = [row["id"].partition("/")[2] for row in read_pinned_table("crowd")]
        clips = [Found(("movies", str(fold), "Violence"), stems[fold], ".avi") for fold in range(1, 6)]
    hmdb51_lists = {f"hit_test_split{number}.txt": b"a_hit_u_nm_np1_fr_med_0.avi 1" for number in (1, 2, 3)}
    protocols = recipe.describe(clips, Options(lists=hmdb51_lists)).protocols

    expected_families = defaultdict(list)
    for protocol in protocols:
        if match := re.fullmatch(r"(?P<family>\D+)\d+", protocol):
            expected_families[match["family"]].append(protocol)
    assert recipe.protocol_families == expected_families
