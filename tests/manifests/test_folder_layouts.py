"""How the `folder` recipe derives classes, splits and ids from paths."""

import pytest

from vidprep import VidprepError
from vidprep.manifests.recipe import Found, Options
from vidprep.manifests.recipes.folder import RECIPE


def describe_paths(paths, classes=None):
    clips = []
    for path in paths.split():
        *directories, stem = path.split("/")
        clips.append(Found(tuple(directories), stem, ".avi"))
    return RECIPE.describe(clips, Options(classes))


def format_entries(paths, classes=None):
    listing = describe_paths(paths, classes)
    assert not listing.problems
    entries = listing.entries.values()
    return " ".join(":".join(filter(None, (entry.id, entry.class_name, entry.split))) for entry in entries)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("src/b/1 src/a/2", "b/1:b a/2:a"),
        ("zip/x/y/a/1 zip/x/y/b/2", "a/1:a b/2:b"),
        ("src/a/1 src/a/2", "a/1:a a/2:a"),
        ("a/1 b/2", "a/1:a b/2:b"),
        ("part1/a/1 part2/b/2", "a/1:a b/2:b"),
        ("src/a/monday/1 src/b/2", "a/monday/1:a b/2:b"),
        ("src/Train/a/1 src/validation/a/2", "Train/a/1:a:train validation/a/2:a:val"),
        ("src/train/a/1 src/train/b/2", "train/a/1:a:train train/b/2:b:train"),
        ("train/a/1 test/a/2", "train/a/1:a:train test/a/2:a:test"),
        ("test/train/a/1 test/val/a/2", "train/a/1:a:train val/a/2:a:val"),
        ("src/a/train/1 src/b/test/2", "a/train/1:a:train b/test/2:b:test"),
        ("src/train/1 src/truck/2", "train/1:train truck/2:truck"),
        ("src/vehicles/train/1 src/animals/2", "vehicles/train/1:vehicles animals/2:animals"),
    ],
)
def test_ids_classes_and_splits_are_derived_from_paths(paths, expected):
    assert format_entries(paths) == expected


def test_labels_follow_the_sorted_names_or_classes():
    assert list(describe_paths("src/b/1 src/a/2").classes) == ["a", "b"]
    assert list(describe_paths("src/b/1 src/a/2", ["b", "a"]).classes) == ["b", "a"]


@pytest.mark.parametrize("paths", ["src/day1/a/1 src/day2/a/2 src/day2/b/3", "src/a/1 src/b/2 src/backup/a/1"])
def test_an_ambiguous_layout_asks_for_classes(paths):
    with pytest.raises(VidprepError, match="--classes"):
        describe_paths(paths)
    assert {entry.class_name for entry in describe_paths(paths, ["a", "b"]).entries.values()} == {"a", "b"}


def test_classes_that_differ_only_in_case_are_refused():
    with pytest.raises(VidprepError, match="differ only in case"):
        describe_paths("src/train/Fight/1 src/val/fight/2")


def test_a_misspelt_class_is_refused_with_the_existing_names():
    with pytest.raises(VidprepError, match=r"names fihgt.*calm, fight"):
        describe_paths("src/calm/1 src/fight/2", ["calm", "fihgt"])


@pytest.mark.parametrize(
    ("paths", "classes", "expected_id"),
    [
        ("src/a/1 src/b/2 src/intro", None, "intro"),
        ("src/train/a/1 src/test/2", None, "test/2"),
        ("src/train/a/1 src/extra/a/2", None, "extra/a/2"),
        ("src/a/1 src/b/2", ["a"], "b/2"),
    ],
)
def test_a_clip_outside_the_class_or_split_directories_is_reported(paths, classes, expected_id):
    assert [problem.name for problem in describe_paths(paths, classes).problems] == [expected_id]
