"""Visit every file of the sources, descending into directories and archives."""

import io
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vidprep.dataset import has_build_output
from vidprep.errors import DecodeError, Problem, UsageError, is_resource_error
from vidprep.sources.archive_errors import ArchiveError, UnsupportedArchiveError
from vidprep.sources.archives import ArchiveEntries, detect_archive_format, read_archive
from vidprep.sources.parts import ConcatenatedFile, PartSet, find_parts, group_parts, has_archive_name
from vidprep.sources.source_file import (
    IMAGE_SUFFIX,
    VIDEO_SUFFIX,
    SourceFile,
    SourcePath,
    decode_name,
    format_source_path,
    is_hidden_or_system_file,
    normalize_file_name,
)
from vidprep.storage import LocalLocation, Location
from vidprep.threads import map_in_threads

_PREFETCHED_REMOTE_FILES = 32
_MAX_ARCHIVE_DEPTH = 4
# Video hardly compresses, and even raw frames from a fixed camera compress far less than this.
_MAX_EXPANSION_RATIO = 500
# Any archive may unpack to this size, whatever the ratio.
_MIN_EXPANSION_LIMIT_BYTES = 256 * 2**20
_MAX_LISTED_PARTS = 20
_REMOTE_PARTS_ADVICE = "If the server has all the parts, give the URL of each one as a source"


class ExpansionLimit:
    """How many bytes an archive may unpack to, including the archives inside it."""

    def __init__(self, archive_name: str, archive_size: int) -> None:
        self._archive_name = archive_name
        self._remaining_bytes = max(_MIN_EXPANSION_LIMIT_BYTES, _MAX_EXPANSION_RATIO * archive_size)

    def count_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise UsageError(
                f"{self._archive_name} unpacks to over {_MAX_EXPANSION_RATIO} times its size, which is the limit. "
                "If you trust it, unpack it yourself and build from the directory."
            )


class SourceWalker:
    """Calls `visit_file` for each file. An archive counts as a directory that is named after it."""

    def __init__(self, visit_file: Callable[[SourceFile], None], spool_directory: Path) -> None:
        """An archive inside an archive is copied to `spool_directory` before it is read."""
        self.ignored_paths: set[SourcePath] = set()
        # Directories and archives that cannot be opened.
        self.problems: list[Problem] = []
        self._visit_file = visit_file
        self._spool_directory = spool_directory
        self._spool_counter = itertools.count()

    def walk(self, sources: Sequence[Location]) -> None:
        """A source that is named twice, or by two of its parts, is visited once."""
        visited: set[str] = set()

        def is_first_visit(location: Location) -> bool:
            is_new = location.get_canonical_name() not in visited
            visited.add(location.get_canonical_name())
            return is_new

        # Each part of an archive may have a URL with its own signature.
        sources_by_directory: dict[str, dict[str, Location]] = defaultdict(dict)
        for source in sources:
            sources_by_directory[str(source.parent)][source.name] = source

        for source in sources:
            if source.is_directory():
                if is_first_visit(source):
                    self._walk_directory(source, (normalize_file_name(source.name),), {source.get_canonical_name()})
                continue
            siblings = sources_by_directory[str(source.parent)]
            parts = find_parts(source, siblings)
            files = [
                source if name == source.name else siblings.get(name, source.parent / name) for name in parts.names
            ]
            lacks_first_part = parts.missing_names and SourceFile.from_location(source).detect_kind() == "unknown"
            if is_archive(files[0]) or lacks_first_part:
                if is_first_visit(files[0]):
                    self._walk_archive(parts, files, ())
            elif is_first_visit(source):
                self._visit_file(SourceFile.from_location(source, (normalize_file_name(source.parent.name),)))

    def _walk_directory(self, directory: Location, path: SourcePath, ancestors: set[str]) -> None:
        """`ancestors` has the canonical names of `directory` and those above it, to stop at a cycle of links."""
        try:
            names = sorted(directory.list_names())
        except OSError as error:
            if is_resource_error(error):
                raise
            self.problems.append(Problem(format_source_path(path), f"cannot be listed ({error.strerror})"))
            return
        files, subdirectories = {}, []
        for name in names:
            if is_hidden_or_system_file(name):
                self.ignored_paths.add((*path, normalize_file_name(name)))
            elif (child := directory / name).is_directory():
                subdirectories.append(child)
            else:
                files[name] = child

        for parts in group_parts(files):
            if parts.is_archive_by_name or _has_archive_content(files[parts.names[0]]):
                self._walk_archive(parts, [files.pop(name) for name in parts.names], path)
        source_files = (SourceFile.from_location(file, path) for file in files.values())
        if directory.is_remote:
            prefetched = map_in_threads(SourceFile.read_head, source_files, _PREFETCHED_REMOTE_FILES)
            source_files = (source_file for source_file, _ in prefetched)
        for source_file in source_files:
            self._visit_file(source_file)
        for child in subdirectories:
            canonical_name = child.get_canonical_name()
            if canonical_name not in ancestors and not has_build_output(child):
                self._walk_directory(child, (*path, normalize_file_name(child.name)), ancestors | {canonical_name})

    def _walk_archive(
        self,
        parts: PartSet,
        files: Sequence[Location],
        parent_path: SourcePath,
        depth: int = 1,
        limit: ExpansionLimit | None = None,
    ) -> None:
        name = format_source_path((*parent_path, normalize_file_name(parts.names[0])))
        _check_archive(name, parts, depth, files[0].is_remote)
        nested_archives: dict[SourcePath, dict[str, Path]] = defaultdict(dict)
        has_visited_a_file = False
        try:
            with io.BufferedReader(archive_file := _open_parts(files), 64 * 2**10) as stream:
                limit = limit or ExpansionLimit(name, archive_file.size)
                entries = read_archive(stream, limit.count_bytes)
                for source_file in self._name_entries(entries, (*parent_path, normalize_file_name(parts.stem))):
                    has_visited_a_file = True
                    if not has_archive_name(source_file.name):
                        self._visit_file(source_file)
                    elif copy := self._spool_archive(source_file):
                        nested_archives[source_file.directories][source_file.name] = copy
        except ArchiveError as error:
            explanation = _explain_archive_error(error, parts, files[0].is_remote)
            # The files that were already taken from a corrupt archive may be wrong, and the rest are unknown.
            if has_visited_a_file or not parent_path:
                raise DecodeError(f"Cannot read {name}: {explanation}.") from error
            self.problems.append(Problem(name, explanation))
        for path, copies in nested_archives.items():
            for nested_parts in group_parts(copies):
                nested_files = [LocalLocation(copies[name]) for name in nested_parts.names]
                self._walk_archive(nested_parts, nested_files, path, depth + 1, limit)
            for copy in copies.values():
                copy.unlink()

    def _name_entries(self, entries: ArchiveEntries, archive_path: SourcePath) -> Iterator[SourceFile]:
        previous_directory, directories, is_in_hidden_directory = None, archive_path, False
        for raw_name, chunks in entries:
            directory, _, name = decode_name(raw_name).rpartition("/")
            if directory != previous_directory:
                previous_directory = directory
                directories, is_in_hidden_directory = _resolve_entry_directory(archive_path, directory)
            if is_in_hidden_directory:
                self.ignored_paths.add(directories)
            elif is_hidden_or_system_file(name):
                self.ignored_paths.add((*directories, name))
            elif name:
                yield SourceFile((*directories, name), chunks)

    def _spool_archive(self, source_file: SourceFile) -> Path | None:
        copy = self._spool_directory / f"archive-{next(self._spool_counter)}"
        try:
            with copy.open("wb") as file:
                file.writelines(source_file.read_chunks())
        except DecodeError as error:
            self.problems.append(Problem(format_source_path(source_file.path), str(error)))
            return None
        return copy


def is_archive(file: Location) -> bool:
    return has_archive_name(file.name) or _has_archive_content(file)


def estimate_clip_count(sources: Sequence[Location]) -> int | None:
    """A total for the progress bar, from names alone. It is None unless all sources are local directories."""
    roots = [source.local_path for source in sources if source.local_path and source.is_directory()]
    if len(roots) < len(sources):
        return None
    clip_count = 0
    for directory, subdirectories, names in itertools.chain.from_iterable(map(os.walk, roots)):
        subdirectories[:] = [
            name
            for name in subdirectories
            if not is_hidden_or_system_file(name) and not has_build_output(LocalLocation(Path(directory, name)))
        ]
        video_count = sum(bool(VIDEO_SUFFIX.search(name)) and not is_hidden_or_system_file(name) for name in names)
        clip_count += video_count or any(map(IMAGE_SUFFIX.search, names))
    return clip_count or None


def _has_archive_content(file: Location) -> bool:
    with suppress(DecodeError):
        return detect_archive_format(SourceFile.from_location(file).read_head()) is not None
    return False


def _check_archive(name: str, parts: PartSet, depth: int, is_remote: bool) -> None:
    if parts.missing_names:
        verb = "is" if len(parts.missing_names) == 1 else "are"
        advice = _REMOTE_PARTS_ADVICE if is_remote else "Put all the parts in one directory"
        raise UsageError(
            f"{name} is one of several parts, and {', '.join(parts.missing_names[:_MAX_LISTED_PARTS])} {verb} missing. "
            f"{advice}."
        )
    if depth > _MAX_ARCHIVE_DEPTH:
        raise UsageError(f"{name} is nested in {_MAX_ARCHIVE_DEPTH} other archives. Unpack the outer ones first.")


def _open_parts(files: Sequence[Location]) -> ConcatenatedFile:
    try:
        return ConcatenatedFile(files)
    except OSError as error:
        raise ArchiveError(error.strerror) from error


def _resolve_entry_directory(archive_path: SourcePath, directory: str) -> tuple[SourcePath, bool]:
    """The directory's path, and whether it is hidden. The path then ends at its first hidden component."""
    names = [name for name in directory.split("/") if name not in ("", ".", "..")]
    if names and names[0] == archive_path[-1]:
        del names[0]  # cats.zip that holds cats/ is one directory, not two.
    for depth, name in enumerate(names, 1):
        if is_hidden_or_system_file(name):
            return (*archive_path, *names[:depth]), True
    return (*archive_path, *names), False


def _explain_archive_error(error: ArchiveError, parts: PartSet, is_remote: bool) -> str:
    cause = str(error).rstrip(". ")
    is_rar = re.search(r"(?i)\.r(ar|\d+)$", parts.names[0])
    unpack_advice = f"it with `{'unrar x' if is_rar else '7z x'}`, then build from the directory"
    if isinstance(error, UnsupportedArchiveError):
        return f"{cause}. Unpack {unpack_advice}"
    if "CRC" in cause and is_rar:  # Some versions of libarchive misread rar's text compression.
        return f"{cause}. Download it again, or if it is intact, unpack {unpack_advice}"
    if "CRC" in cause:
        return f"{cause}. Download it again"
    if parts.next_name and is_remote:
        return f"{cause}. Most likely the part {parts.next_name} is missing. {_REMOTE_PARTS_ADVICE}"
    if parts.next_name:
        return f"{cause}. Most likely the part {parts.next_name} is missing; if not, download the parts again"
    return f"{cause}. Name a directory or a complete archive; if this should be one, download it again"
