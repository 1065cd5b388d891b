"""A recipe in the user's own package."""

import sys

import pytest
from archive_helpers import write_files
from helpers import run_cli

import vidprep

RECIPE_MODULE = b"""
from vidprep.manifests import EIGHTY_TEN_TEN, Entry, Listing, Recipe

def describe(found, options):
    entries = {clip: Entry(clip.stem, clip.directories[-1], metadata={"file": clip.name}) for clip in found}
    return Listing(["cats", "dogs"], entries, {"default": EIGHTY_TEN_TEN})

Pets = Recipe(name="pets", title="Pets", layout="CLASS/v1.avi", wants=lambda clip: clip.stem == "v1", describe=describe)
"""


@pytest.fixture(autouse=True)
def user_package():
    write_files({"my_lab/__init__.py": b"", "my_lab/recipes.py": RECIPE_MODULE})
    yield
    unload_user_package()


def unload_user_package():
    for name in ("my_lab", "my_lab.recipes"):
        sys.modules.pop(name, None)


def test_a_recipe_builds_by_its_import_path_and_its_dataset_imports_nothing(source_directory):
    run_cli("build", "my_lab.recipes:Pets", source_directory)
    unload_user_package()
    assert [(clip.id, clip.metadata) for clip in vidprep.open_dataset("data/pets").clips()] == [
        ("v1", {"file": "v1.avi"})
    ]
    run_cli("info", "data/pets")
    run_cli("verify", "data/pets")
    assert "my_lab" not in sys.modules


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("my_lab.other:Pets", "Cannot find the recipe my_lab.other:Pets: No module named"),
        ("my_lab.recipes:PETS", "has no attribute 'PETS'"),
        ("my_lab.recipes.py:Pets", "Omit .py"),
        ("my_lab.recipes:describe", "is a function, but must be a vidprep.manifests.Recipe"),
        ("my_lab/recipes", "package.module:RECIPE"),
    ],
)
def test_a_wrong_import_path_is_explained(name, expected_message, source_directory):
    with pytest.raises(vidprep.UsageError, match=expected_message):
        vidprep.build_dataset(name, source_directory)
