"""`vidprep merge`, `vidprep diff`, and the comparison of content in `split --compare`."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from pathlib import Path

import pytest
from helpers import REPOSITORY, build_folder_dataset, hash_files, list_clip_ids, run_cli, write_clip

import vidprep
from vidprep.builder import publish
from vidprep.manifests.recipe import CutPlanner, Entry, Listing, Recipe, Span
from vidprep.trainer.lineage import find_leaked_ids, list_training_records, validate_held_out

# The number that each clip shows, its class, and its split in the default protocol.
NORTH_CLIPS = {
    "a": (0, "fight", "train"),
    "b": (1, "calm", "train"),
    "c": (2, "fight", "test"),
    "d": (3, "calm", "test"),
    "e": (4, "calm", "val"),
}
# `x` is a copy of a test clip of north, and `z` of a training clip. `x2` is in the group of `x`.
SOUTH_CLIPS = {
    "a": (10, "brawl", "train"),
    "x": (2, "brawl", "train"),
    "x2": (11, "calm", "train"),
    "y": (12, "calm", "test"),
    "z": (1, "calm", "test"),
    "u": (13, None, "test"),
}


def build_clips(directory, clips, *, column="camera", fold_count=2, recipe_options=None, **options):
    """Build `clips` with a recipe that takes classes and splits as they are given, and return the dataset."""
    directory = Path(directory)
    source = directory.with_name(f"{directory.name}-source")
    for name, (number, _, _) in clips.items():
        write_clip(source / f"{name}.avi", number, 1)

    def describe(found, _):
        entries = {
            clip: Entry(clip.stem, clips[clip.stem][1], origins=(clip.stem[0],), metadata={column: clip.stem[0]})
            for clip in found
        }
        classes = sorted({class_name for _, class_name, _ in clips.values() if class_name})
        return Listing(classes, entries, {"given": {name: split for name, (_, _, split) in clips.items()}})

    recipe = Recipe(directory.name, "", "", lambda clip: bool(clip.suffix), describe, **recipe_options or {})
    vidprep.build_dataset(recipe, source, output_directory=directory, workers=1, **options)
    if fold_count:
        vidprep.split_dataset(directory, folds=fold_count, name="fold")
    return vidprep.open_dataset(directory)


@pytest.fixture(scope="module")
def north(tmp_path_factory):
    return build_clips(tmp_path_factory.mktemp("inputs") / "north", NORTH_CLIPS)


@pytest.fixture(scope="module")
def south(tmp_path_factory):
    return build_clips(tmp_path_factory.mktemp("inputs") / "south", SOUTH_CLIPS, column="Camera", quality=60)


@pytest.fixture(scope="module")
def merged(north, south, tmp_path_factory):
    directory = tmp_path_factory.mktemp("merged") / "both"
    return vidprep.merge_datasets([north, south], output_directory=directory, class_map={"brawl": "fight"})


def merge(*directories, options=(), output_directory="out", expected_status=0):
    return run_cli("merge", *directories, "--out", output_directory, *options, expected_status=expected_status)


def test_a_merge_keeps_frames_classes_groups_and_metadata(north, south, merged):
    vidprep.verify_dataset(merged)
    assert merged.classes == ["calm", "fight"]
    assert len(merged) == len(north) + len(south)
    clips = {clip.id: clip for clip in merged.clips()}
    for data, given_clips in ((north, NORTH_CLIPS), (south, SOUTH_CLIPS)):
        for clip in data.clips():
            merged_clip = clips[f"{data.name}/{clip.id}"]
            assert merged_clip.label == {"calm": 0, "fight": 1, "brawl": 1, None: -1}[given_clips[clip.id][1]]
            assert merged_clip.content == clip.content
            assert merged_clip.metadata == {"camera": clip.id[0], "source_dataset": data.name}
            assert (merged.read_frames(merged_clip.id) == data.read_frames(clip.id)).all()
    assert clips["south/x2"].group == clips["south/x"].group == "north/c"
    assert clips["south/a"].group != clips["north/a"].group
    assert merged.description["duplicates"] == {"identical": 2}
    assert "differ in --quality: 85 in north, 60 in south" in " ".join(merged.description["notes"])


def test_a_merge_keeps_splits_but_trains_on_nothing_that_another_dataset_holds_out(north, south, merged):
    assert list_clip_ids(merged, "train") == ["north/a", "south/a"]
    assert list_clip_ids(merged, "val") == ["north/e"]
    assert list_clip_ids(merged, "test") == ["north/c", "north/d", "south/y", "south/z"]
    assert merged.description["protocols"]["default"]["rule"]["excluded"] == ["north/b", "south/x", "south/x2"]
    assert "in no split: 3 in default" in run_cli("info", merged.path)
    assert all(not summary["leaks"] for summary in merged.description["protocols"].values())
    for data in (north, south):
        for protocol in data.protocols:
            expected_splits = {f"{data.name}/{clip_id}": split for clip_id, split in data.splits(protocol).items()}
            assert merged.splits(f"{data.name}-{protocol}") == expected_splits
    assert merged.list_family_members("south-fold") == ["south-fold1", "south-fold2"]
    test_ids = [list_clip_ids(merged, "test", protocol=fold) for fold in merged.list_family_members("fold")]
    content_by_id = {clip.id: clip.content for clip in merged.clips() if clip.label >= 0}
    assert {content_by_id[clip_id] for clip_id in chain(*test_ids)} == set(content_by_id.values())
    assert all(len({content_by_id[clip_id] for clip_id in fold_ids}) == len(fold_ids) for fold_ids in test_ids)


def test_lineage_recognises_a_clip_before_and_after_repeated_merges(north, merged):
    shutil.copytree(north.path, "again")
    twice = vidprep.merge_datasets([merged, "again"], output_directory="twice")
    assert twice.get_clip_origin("both/south/x") == ("south", "x")
    assert {clip.metadata["source_dataset"] for clip in twice.clips()} == {"again", "both/north", "both/south"}
    for trained_data, scored_data in ((north, merged), (merged, north), (twice, north), (north, twice)):
        records = list_training_records(trained_data, "fold1")
        validate_held_out(records, scored_data, "test", "north-fold1" if scored_data is merged else "fold1")
        with pytest.raises(vidprep.UsageError, match="has trained on"):
            validate_held_out(records, scored_data, "test", "fold2")
    assert find_leaked_ids(list_training_records(north, "given"), merged, "test", "default") == {"south/z"}


def test_equal_directory_names_qualified_classes_and_unequal_families(north):
    for parent in ("2025", "2026"):
        shutil.copytree(north.path, f"{parent}/my data")
    vidprep.split_dataset("2026/my data", folds=3, name="fold", overwrite=True)
    class_map = "fight=violent,calm=non-violent,2026-my-data/calm=violent"
    output = merge("2025/my data", "2026/my data/", options=["--class-map", class_map])
    assert "Pairs that share footage but not their label (3)" in output
    data = vidprep.open_dataset("out")
    assert data.classes == ["non-violent", "violent"]
    assert [clip.id for clip in data.clips() if clip.label == 0] == [f"2025-my-data/{name}" for name in "bde"]
    assert not data.list_family_members("fold")
    assert len(data.list_family_members("2026-my-data-fold")) == 3


def test_a_camera_that_two_datasets_group_by_is_not_in_two_splits(north, south):
    for data in (north, south):
        shutil.copytree(data.path, data.name)
        vidprep.split_dataset(data.name, test=0.5, group_by="camera", name="by-camera")
    cameras = {"a": (40, "calm", "test"), "q": (41, "calm", "train")}
    build_clips("east", cameras, fold_count=0, group_by="camera")
    build_clips("west", {"a": (42, "calm", "train"), "r": (43, "calm", "test")}, fold_count=0, group_by="camera")
    data = vidprep.merge_datasets(["east", "west"], output_directory="out")
    assert data.splits() == {"east/a": "test", "east/q": "train", "west/r": "test"}
    assert len({clip.group for clip in data.clips()}) == 3

    data = vidprep.merge_datasets(["north", "south"], output_directory="out", overwrite=True)
    rules = {name: summary["rule"] for name, summary in data.description["protocols"].items()}
    assert rules["by-camera"]["group_by"] == rules["south-by-camera"]["group_by"] == "camera"
    assert "group_by" not in rules["default"]


def test_mirroring_stays_on_only_if_the_datasets_agree(north, dataset_directory):
    clips = {"l": (20, "left", "train"), "r": (21, "right", "train")}
    build_clips("turns", clips, fold_count=0, recipe_options={"flip_pairs": (("left", "right"),)})
    for other, class_map, expected in (
        (north, {"left": "west"}, (True, [["right", "west"]])),
        (north, {"left": "turn", "right": "turn"}, (True, [])),
        (north, {"calm": "left"}, (False, [])),
        (dataset_directory, None, (False, [["left", "right"]])),
    ):
        data = vidprep.merge_datasets(["turns", other], output_directory="out", class_map=class_map, overwrite=True)
        assert (data.description["flip"], data.description["flip_pairs"]) == expected


@pytest.mark.parametrize("store", ["frames", "video"])
def test_datasets_of_an_older_version_merge_in_both_stores(store):
    old_data = vidprep.open_dataset(REPOSITORY / "tests/format1" / store)
    shutil.copytree(old_data.path, "copy")
    data = vidprep.merge_datasets([old_data, "copy"], output_directory="out")
    vidprep.verify_dataset(data)
    assert data.description["duplicates"]["identical"] == len(old_data)
    # A clip that both inputs have counts once.
    assert data.splits() == {f"{store}/{clip_id}": split for clip_id, split in old_data.splits().items()}
    for clip in old_data.clips():
        assert (data.read_frames(f"copy/{clip.id}") == old_data.read_frames(clip.id)).all()


def test_invalid_merges_change_nothing(north, south):
    expected_hashes = hash_files(north.path)
    build_clips("small", {"s": (20, "calm", "train")}, fold_count=0, store="video")
    Path("mine/shards").mkdir(parents=True)
    for arguments, expected_message in (
        ([north.path], "two or more datasets"),
        ([north.path, north.path / "../north"], "named twice"),
        ([north.path, "absent"], "no dataset in absent"),
        ([north.path, "small"], "differ in --store: frames in north, video in small"),
        ([north.path, south.path, "--class-map", "Brawl=fight"], "no dataset has that class. They have: 'brawl'."),
        ([north.path, south.path, "--class-map", "brawl=Fight"], "only in case or punctuation"),
        ([north.path, south.path, "--out", north.path, "--overwrite"], "into the source"),
        ([north.path, south.path, "--out", "small"], "differs from this merge"),
        ([north.path, south.path, "--out", "mine"], "vidprep did not write"),
    ):
        assert expected_message in run_cli("merge", "--out", "out", *arguments, expected_status=1)
    assert not Path("out").exists()
    assert hash_files(north.path) == expected_hashes
    run_cli("verify", "small")


def test_a_damaged_input_is_reported_and_is_not_changed(north, south):
    shutil.copytree(north.path, "damaged")
    row = north.index.get_row(0)
    with Path("damaged", north.description["shards"][row.shard]["path"]).open("r+b") as shard:
        shard.seek(row.offset + 100)
        shard.write(b"damage")
    expected_hashes = hash_files("damaged")
    assert "must be repaired first" in merge("damaged", south.path, expected_status=1)
    assert not Path("out/dataset.json").exists()
    assert hash_files("damaged") == expected_hashes


def test_a_repeated_merge_finishes_and_repairs_and_keeps_added_protocols(north, south, merged, monkeypatch):
    def interrupt(description):
        raise KeyboardInterrupt

    arguments = [north.path, south.path, "--class-map", "brawl=fight"]
    with monkeypatch.context() as patch:
        patch.setattr(publish, "serialize_description", interrupt)
        merge(*arguments, expected_status=130)
    assert "same `vidprep merge` command" in run_cli("info", "out", expected_status=1)
    merge(*arguments)
    assert hash_files("out") == hash_files(merged.path)

    run_cli("split", "out", "--test", 0.5, "--group-by", "source_dataset", "--name", "x", expected_status=1)
    run_cli("split", "out", "--test", 0.5, "--name", "mine")
    expected_hashes = hash_files("out")
    min(Path("out/shards").iterdir()).unlink()
    merge(*arguments)
    assert hash_files("out") == expected_hashes
    assert "--overwrite" in merge(north.path, south.path, expected_status=1)
    merge(north.path, south.path, "--overwrite")
    assert sorted(path.stem for path in Path("out/manifests").iterdir()) == sorted(merged.protocols)


def test_a_merge_reads_and_writes_urls(north, south, merged, s3):
    s3.put(str(north.path), "bucket/merge/north", recursive=True)
    merge(
        "s3://bucket/merge/north", south.path, "--class-map", "brawl=fight", output_directory="s3://bucket/merge/both"
    )
    assert vidprep.describe_dataset("s3://bucket/merge/both") == merged.description
    run_cli("verify", "s3://bucket/merge/both")
    run_cli("diff", "s3://bucket/merge/both", merged.path)
    assert not list(Path().iterdir())


def test_diff_lists_each_kind_of_change(north):
    clips = {
        "renamed": NORTH_CLIPS["a"],
        "b": (1, "fight", "train"),
        "c": (2, "fight", "val"),
        "d": (30, "calm", "test"),
        "new": (31, "calm", "train"),
    }
    build_clips("new", clips, fold_count=0)
    assert run_cli("diff", north.path, "new", expected_status=1).splitlines() == [
        "Added (1):",
        "  new",
        "Removed (1):",
        "  e",
        "Renamed (1):",
        "  a -> renamed",
        "Relabelled (1):",
        "  b: calm -> fight",
        "Moved between splits (1):",
        "  c: test -> val in given",
        "Changed in content (1):",
        "  d",
        "Protocols removed: fold1, fold2",
        "Metadata: other values in 1 clips, such as renamed",
        "The datasets differ.",
    ]
    assert json.loads(run_cli("diff", "new", north.path, "--json", expected_status=1))["moved"] == [
        {"id": "c", "old": "val", "new": "test", "protocol": "given"}
    ]
    assert vidprep.diff_datasets(north, north.path).is_equal
    assert "no dataset in absent" in run_cli("diff", "new", "absent", expected_status=1)


def test_names_and_settings_do_not_make_datasets_differ_but_class_numbers_do():
    # The first two files are identical, so each must be paired with the one in its own split.
    for path, number in {"train/a/1": 0, "test/a/1": 0, "train/b/2": 1}.items():
        write_clip(f"source/{path}.avi", number, 1)
    build_folder_dataset("source", output_directory="old")
    Path("source/train/a/1.avi").rename("source/train/a/9.avi")
    Path("source/test/a/1.avi").rename("source/test/a/8.avi")
    build_folder_dataset("source", "--quality", 50, output_directory="new")
    output = run_cli("diff", "old", "new")
    assert "Renamed (2)" in output
    assert "Settings: quality 85 -> 50" in output
    build_folder_dataset("source", "--classes", "b,a", output_directory="renumbered")
    assert "Classes renumbered: a 0 -> 1, b 1 -> 0" in run_cli("diff", "new", "renumbered", expected_status=1)


def test_diff_tells_the_cuts_of_one_video_apart():
    write_clip("source/v.avi", 0, 10, fps=10)
    for name, rows in {"old": "v,a,0,0.3\nv,a,0.3,0.6", "new": "v,a,0.3,0.6\nv,a,0.6,0.9"}.items():
        Path("cuts.csv").write_text(f"video,label,start,end\n{rows}")
        build_folder_dataset("source", "--annotations", "cuts.csv", output_directory=name)
    diff = vidprep.diff_datasets("old", "new")
    assert (diff.removed, diff.added, diff.renamed) == (["v@0.000-0.300"], ["v@0.600-0.900"], [])

    def create_recipe(start):
        def plan(timelines):
            span = Span(start, start + Fraction(3, 10))
            entries = {video._replace(span=span): Entry("cut", "a") for video in timelines}
            return Listing(["a"], entries, {"given": {"cut": "train"}})

        recipe = Recipe("own", "", "", lambda clip: bool(clip.suffix))
        return replace(recipe, create_cut_planner=lambda options: CutPlanner(recipe.wants, plan))

    first, second = (
        vidprep.build_dataset(create_recipe(Fraction(start, 10)), "source", output_directory=f"own{start}")
        for start in (0, 1)
    )
    assert vidprep.diff_datasets(first, second).changed == ["cut"]


def test_compare_reports_equal_ids_with_other_content(north):
    build_clips("theirs", NORTH_CLIPS | {"d": (30, "calm", "test")}, fold_count=0)
    manifest = north.path / "manifests/given.csv"
    comparison = vidprep.compare_splits("theirs", manifest, "given")
    assert comparison.first.fingerprint == comparison.second.fingerprint
    assert (comparison.differing_ids, comparison.changed_ids) == ([], ["d"])
    output = run_cli("split", "theirs", "--compare", "given", manifest)
    assert "They differ in content: 1 ids, such as d" in output
    assert "the same" not in output
    Path("plain.csv").write_text("id,split\n" + "".join(f"{name},{clip[2]}\n" for name, clip in NORTH_CLIPS.items()))
    assert "only ids and splits are compared" in run_cli("split", "theirs", "--compare", "given", "plain.csv")
