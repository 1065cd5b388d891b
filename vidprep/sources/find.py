"""Check the sources that the user named, or look for a dataset under the names of its download."""

import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from vidprep.dataset import has_build_output
from vidprep.errors import UsageError
from vidprep.manifests import RECIPES, Found, Recipe, expanded
from vidprep.sources.parts import group_parts
from vidprep.sources.source_file import split_suffix
from vidprep.sources.walk import is_archive
from vidprep.storage import LocalLocation, Location

SEARCH_DIRECTORIES = (Path(), Path("downloads"))
_MAX_IDENTIFIED_PATHS = 100


def matches_any(name: str, lower_case_patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in lower_case_patterns)


def list_matching_names(directory: Path, patterns: Sequence[str]) -> list[str]:
    if not patterns or not directory.is_dir():
        return []
    return sorted(name for name in os.listdir(directory) if matches_any(name, patterns))


def find_downloads(recipe: Recipe) -> list[Location]:
    """One copy of the dataset in `SEARCH_DIRECTORIES`, or none. A pooled dataset takes all of its sources."""
    pooled_sources = []
    for directory in SEARCH_DIRECTORIES:
        # An archive is preferred to its unpacked copy, which may have lost files.
        for candidates in _list_archives_and_directories(directory, recipe):
            if recipe.is_pooled:
                pooled_sources += candidates
            elif len(candidates) > 1:
                raise UsageError(
                    f"Several things here could be {recipe.title}: {', '.join(map(str, candidates))}. "
                    f"Name one: vidprep build {recipe.name} SOURCE"
                )
            elif candidates:
                return candidates
    return pooled_sources


def create_not_found_error(recipe: Recipe) -> UsageError:
    if not recipe.download_patterns:
        return UsageError(f"Name a source: vidprep build {recipe.name} SOURCE. It holds {recipe.layout}.")
    return UsageError(
        f"{recipe.title} is neither in this directory nor in ./downloads. {recipe.download_hint} "
        f"Then put it in ./downloads, or name it: vidprep build {recipe.name} SOURCE"
    )


def identify_dataset(paths: Sequence[str]) -> Recipe | None:
    """The published dataset whose file names some of these paths have."""
    for path in paths[:_MAX_IDENTIFIED_PATHS]:
        *directories, name = path.split("/")
        if entry := expanded.identify_clip(Found(("", *directories), *split_suffix(name))):
            return RECIPES.get(entry.id.partition("/")[0])
    return None


def check_sources_exist(sources: Sequence[Location]) -> None:
    for source in sources:
        if not source.exists():
            raise UsageError(f"{source} does not exist. Check the path.")


def _list_archives_and_directories(directory: Path, recipe: Recipe) -> tuple[list[Location], list[Location]]:
    names = list_matching_names(directory, recipe.download_patterns)
    children = [
        LocalLocation(directory / name) for name in names if not matches_any(name, recipe.list_download_patterns)
    ]
    file_names = [child.name for child in children if not child.is_directory()]
    first_parts = [LocalLocation(directory / parts.names[0]) for parts in group_parts(file_names)]
    return (
        [file for file in first_parts if is_archive(file)],
        [child for child in children if child.is_directory() and not has_build_output(child)],
    )
