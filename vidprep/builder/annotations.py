"""Read a dataset's lists of splits, labels or cuts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vidprep.builder.request import BuildRequest
from vidprep.errors import DecodeError, UsageError
from vidprep.manifests import Options, Recipe, has_time_columns, is_class_file_name, read_class_list
from vidprep.sources import SEARCH_DIRECTORIES, SourceFile, SourceWalker, is_archive, list_matching_names, matches_any
from vidprep.storage import LocalLocation, Location

_MAX_LIST_BYTES = 256 * 2**20


def read_list(file: SourceFile) -> bytes:
    data = bytearray()
    try:
        for chunk in file.read_chunks():
            data += chunk
            if len(data) > _MAX_LIST_BYTES:
                raise DecodeError("it is too large to be a list")
    except DecodeError as error:
        raise UsageError(f"Cannot read {'/'.join(file.path)}: {error}.") from error
    return bytes(data)


def read_annotations(request: BuildRequest, spool_directory: Path) -> Options:
    """The recipe's options, with the lists from `annotations`."""
    recipe, options = request.recipe, replace(request.recipe_options, lists={})
    for location in request.annotations:
        if _is_user_list(location, recipe):
            options = _add_user_list(options, location.name, read_list(SourceFile.from_location(location)), recipe)
        elif found_lists := _read_lists([location], recipe, spool_directory):
            options.lists |= found_lists
        else:
            raise UsageError(
                f"{location} holds no list that `{recipe.name}` can use. It takes {_describe_annotations(recipe)}."
            )
    if options.cut_list and options.label_lists:
        raise UsageError("--annotations names a cut list and a list without times. Join them into one cut list.")
    return options


def _add_user_list(options: Options, name: str, data: bytes, recipe: Recipe) -> Options:
    if "label_lists" not in recipe.supported_options or has_time_columns(data, name):
        if options.cut_list:
            raise UsageError("--annotations names two cut lists. Join them into one file.")
        return replace(options, cut_list=(name, data))
    if not is_class_file_name(name):
        return replace(options, label_lists=[*options.label_lists, (name, data)])
    if options.classes:
        raise UsageError(f"{name} is read as a file of class names, but the classes are already given. Omit one.")
    class_list = read_class_list(data, name)
    return replace(options, classes=class_list.names, first_class_number=class_list.first_number)


def find_downloaded_lists(request: BuildRequest, spool_directory: Path) -> dict[str, bytes]:
    """The lists under the names of their download, beside a source or in `SEARCH_DIRECTORIES`."""
    source_directories = [source.local_path.absolute().parent for source in request.sources if source.local_path]
    for directory in (*source_directories, *SEARCH_DIRECTORIES):
        if names := list_matching_names(directory, request.recipe.list_download_patterns):
            return _read_lists([LocalLocation(directory / name) for name in names], request.recipe, spool_directory)
    return {}


def _is_user_list(location: Location, recipe: Recipe) -> bool:
    if "cut_list" not in recipe.supported_options or matches_any(location.name, recipe.list_names):
        return False
    return not location.is_directory() and not is_archive(location)


def _describe_annotations(recipe: Recipe) -> str:
    if recipe.list_names:
        return " or ".join(recipe.list_names)
    if "label_lists" in recipe.supported_options:
        return "files: a table of videos and labels, lists of PATH LABEL, or a cut list"
    return "a cut list as CSV" if "cut_list" in recipe.supported_options else "no --annotations"


def _read_lists(locations: Sequence[Location], recipe: Recipe, spool_directory: Path) -> dict[str, bytes]:
    lists = {}

    def visit_file(file: SourceFile) -> None:
        if matches_any(file.name, recipe.list_names):
            lists[file.name] = read_list(file)

    SourceWalker(visit_file, spool_directory).walk(locations)
    return lists
