"""What the user asked a build to do, checked and with its defaults filled in."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from vidprep.builder.settings import Settings
from vidprep.errors import UsageError
from vidprep.imports import import_object, is_import_path
from vidprep.manifests import RECIPES, ClassList, Options, Recipe, parse_class_names, parse_duration, read_class_list
from vidprep.sources import check_sources_exist, find_downloads
from vidprep.storage import Location, PathOrUrl, open_location


@dataclass(frozen=True, kw_only=True)
class BuildRequest:
    recipe: Recipe
    # Empty if none was named and no download was found.
    sources: Sequence[Location]
    annotations: Sequence[Location]
    manifest_path: Path | None
    settings: Settings
    # It has no lists yet: those are read from `annotations` and `sources`.
    recipe_options: Options
    # The metadata column that groups clips. None keeps the dataset's, and an empty name removes that.
    group_by: str | None = None
    allow_missing: bool
    overwrite: bool
    worker_count: int
    # The address of a Ray cluster to encode on.
    ray_address: str | None
    progress: bool


def get_recipe(dataset: str | Recipe) -> Recipe:
    if isinstance(dataset, Recipe):
        return dataset
    name = str(dataset)
    recipe = import_object(name, "recipe") if is_import_path(name) else RECIPES.get(name.lower())
    if isinstance(recipe, Recipe):
        return recipe
    if is_import_path(name):
        raise UsageError(f"{name} is a {type(recipe).__name__}, but must be a vidprep.manifests.Recipe.")
    raise UsageError(f"There is no dataset {dataset!r}. Give one of {', '.join(RECIPES)}, or package.module:RECIPE.")


def open_locations(paths: PathOrUrl | Sequence[PathOrUrl]) -> list[Location]:
    """One path counts as a list of one."""
    locations = [open_location(paths)] if isinstance(paths, str | os.PathLike) else list(map(open_location, paths))
    check_sources_exist(locations)
    return locations


def find_default_sources(recipe: Recipe, annotations: Sequence[Location]) -> list[Location]:
    if not recipe.download_patterns and annotations:
        return [annotations[0].parent]  # A cut list names its videos relative to its own directory.
    return find_downloads(recipe)


def create_recipe_options(
    recipe: Recipe,
    classes: Sequence[str] | os.PathLike[str] | None,
    clip_seconds: float | Fraction | str | None,
    background: str | None,
    seed: int | None,
) -> Options:
    values = {"classes": classes, "clip_seconds": clip_seconds, "background": background, "seed": seed}
    for name, value in values.items():
        if value is not None and name not in recipe.supported_options:
            supporting = " and ".join(other.name for other in RECIPES.values() if name in other.supported_options)
            raise UsageError(f"--{name.replace('_', '-')} is for {supporting}, not {recipe.name}. Leave it out.")
    class_list = None if classes is None else _read_classes(classes)
    return Options(
        classes=class_list.names if class_list else None,
        first_class_number=class_list.first_number if class_list else 0,
        clip_seconds=None if clip_seconds is None else parse_duration(clip_seconds),
        background=background,
        seed=seed,
    )


def _read_classes(classes: Sequence[str] | os.PathLike[str]) -> ClassList:
    """`classes` is a list of names, names with commas between them, or the path of a file of names."""
    if isinstance(classes, os.PathLike) or (isinstance(classes, str) and _is_file_path(classes)):
        (file,) = open_locations(classes)
        return read_class_list(file.read_bytes(), file.name)
    return ClassList(parse_class_names(classes))


def _is_file_path(text: str) -> bool:
    return text.lower().endswith((".txt", ".csv")) or os.path.isfile(text)


def get_worker_count(workers: int | None) -> int:
    if workers is None:
        from joblib import cpu_count  # It respects a container's CPU quota.

        return int(cpu_count())
    if not isinstance(workers, int) or workers < 1:
        raise UsageError(f"workers is {workers!r}, but must be an integer of 1 or more.")
    return workers
