"""One pass over the sources: decide which files are clips, and send them to the workers."""

import hashlib
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

from vidprep.builder.annotations import read_list
from vidprep.builder.encode_queue import EncodeQueue
from vidprep.builder.frame_directories import FrameDirectory
from vidprep.builder.request import BuildRequest
from vidprep.builder.tasks import EncodedClip, Failure, Outcome, ServedFile, create_clip_specs
from vidprep.builder.workspace import Workspace
from vidprep.errors import DecodeError, Problem
from vidprep.manifests import Found, Span
from vidprep.progress import create_progress_bar
from vidprep.sources import (
    IMAGE_SUFFIX,
    SourceFile,
    SourcePath,
    SourceWalker,
    estimate_clip_count,
    format_source_path,
    matches_any,
    split_suffix,
)
from vidprep.storage import RemoteLocation, get_file_version

# A directory with fewer images than this, above other directories of images, holds thumbnails and not a clip.
_MIN_FRAMES_ABOVE_OTHER_CLIPS = 3


# A file's canonical name and its version.
FileKey = tuple[str, Hashable]


class ScanItem(NamedTuple):
    found: Found
    # Empty if the file could not be read.
    digest: str
    outcome: Outcome


@dataclass(frozen=True)
class ScanResult:
    items: Sequence[ScanItem]
    ignored_files: Sequence[str]
    # Faults that belong to no clip, such as an archive that does not open.
    problems: Sequence[Problem]
    # The recipe's lists that are among the sources, by file name.
    lists: Mapping[str, bytes]
    # The SHA-256 of each video that was probed, so that the next pass need not read all of it again.
    hashed_files: Mapping[FileKey, str]
    encoded_count: int


class _VideoCandidate(NamedTuple):
    found: Found
    digest_or_failure: str | Failure
    # Whether its name or its first bytes say that it is a video.
    is_declared_video: bool


class _ImageDirectory(NamedTuple):
    digest_or_failure: str | Failure
    frame_count: int
    other_image_names: list[str]


class SourceScanner:
    """With `is_probe`, it only finds each video's timeline. With `spans`, it encodes those cuts of each video."""

    def __init__(
        self,
        request: BuildRequest,
        workspace: Workspace,
        queue: EncodeQueue,
        is_clip: Callable[[Found], bool],
        *,
        is_probe: bool = False,
        spans: Mapping[Found, Sequence[Span]] | None = None,
        hashed_files: Mapping[FileKey, str] | None = None,
    ) -> None:
        self._request = request
        self._workspace = workspace
        self._is_clip = is_clip
        self._is_probe = is_probe
        self._spans = spans or {}
        self._walker = SourceWalker(self._visit_file, workspace.spool_directory)
        self._queue = queue
        self._hashed_files = dict(hashed_files or {})
        self._lists: dict[str, bytes] = {}
        self._videos: list[_VideoCandidate] = []
        self._image_directories: dict[SourcePath, _ImageDirectory] = {}
        # A directory's images usually arrive consecutively, and are encoded as soon as the next directory begins.
        self._open_directory: FrameDirectory | None = None
        # The directories whose images did not arrive consecutively.
        self._interleaved_paths: set[SourcePath] = set()

    def scan(self) -> ScanResult:
        title = "Measuring" if self._is_probe else "Encoding"
        total = self._estimate_total()
        with create_progress_bar(title, unit="clip", total=total, enabled=self._request.progress) as progress_bar:
            self._queue.begin_pass(self._is_probe, progress_bar.update)
            try:
                self._walker.walk(self._request.sources)
                self._submit_open_directory()
            finally:
                if self._open_directory:
                    self._open_directory.close_spool_file()
            self._queue.drain()
            video_items = self._list_video_items()
            video_ancestors = {path for item in video_items for path in _list_prefixes(item.found.directories)}
            self._rescan_directories(self._interleaved_paths - video_ancestors)
            image_items = self._list_image_items(video_ancestors)
        return ScanResult(
            items=video_items + image_items,
            ignored_files=sorted(map(format_source_path, self._walker.ignored_paths)),
            problems=self._walker.problems,
            lists=self._lists,
            hashed_files=self._hashed_files,
            encoded_count=self._queue.encoded_count,
        )

    def _estimate_total(self) -> int | None:
        if not self._request.progress:
            return None
        cut_count = sum(map(len, self._spans.values()))
        return cut_count or self._request.recipe.clip_count or estimate_clip_count(self._request.sources)

    def _visit_file(self, file: SourceFile) -> None:
        directories = file.directories
        is_in_open_directory = self._open_directory is not None and self._open_directory.path == directories
        if (is_in_open_directory or self._is_clip(_describe_frame_directory(directories))) and _is_image(file):
            self._visit_image(file)
        elif matches_any(file.name, self._request.recipe.list_names):
            self._lists[file.name] = read_list(file)
        elif self._is_clip(found := Found(directories, *split_suffix(file.name))) and not _is_image(file):
            self._visit_video(file, found)
        else:
            self._walker.ignored_paths.add(file.path)

    def _visit_video(self, file: SourceFile, found: Found) -> None:
        spans = self._spans.get(found, ())
        version = get_file_version(file.local_path) if file.local_path and os.path.isfile(file.local_path) else None
        try:
            source, digest = self._open_video(file)
        except DecodeError as error:
            # Only its name can say whether a file that cannot be read is a video.
            failure = Failure(str(error), is_not_video=True)
            for clip in create_clip_specs("", spans):
                self._videos.append(_VideoCandidate(found._replace(span=clip.span), failure, file.has_video_suffix()))
            return
        clips = create_clip_specs(digest, spans)
        is_declared_video = file.detect_kind() == "video"
        self._videos += [
            _VideoCandidate(found._replace(span=span), digest, is_declared_video) for digest, span in clips
        ]
        is_copy = isinstance(source, Path) and not file.local_path
        self._queue.submit(source, digest, clips, spool_file=cast(Path, source) if is_copy else None, version=version)

    def _open_video(self, file: SourceFile) -> tuple[Path | ServedFile, str]:
        """What a worker reads the video from, and the video's SHA-256."""
        key = _get_file_key(file) if self._is_probe or self._hashed_files else None
        if key and (digest := self._hashed_files.get(key)):
            if file.local_path:
                return file.local_path, digest
            if served_file := self._queue.serve_by_ranges(cast(RemoteLocation, file.location), digest):
                return served_file, digest
        path, digest = self._hash_and_spool(file)
        if key:
            self._hashed_files[key] = digest
        return path, digest

    def _hash_and_spool(self, file: SourceFile) -> tuple[Path, str]:
        """A local path and the SHA-256. A decoder has to seek, so a video from an archive or a server is copied."""
        sha256 = hashlib.sha256()
        if file.local_path:
            for chunk in file.read_chunks():
                sha256.update(chunk)
            return file.local_path, sha256.hexdigest()
        with self._workspace.open_spool_file() as spool_file:
            for chunk in file.read_chunks():
                sha256.update(chunk)
                spool_file.write(chunk)
            spool_file.truncate()
        return Path(spool_file.name), sha256.hexdigest()

    def _visit_image(self, file: SourceFile) -> None:
        if not self._open_directory or self._open_directory.path != file.directories:
            self._submit_open_directory()
            if file.directories in self._image_directories:
                self._interleaved_paths.add(file.directories)
                return
            spool_file = None if file.local_path else self._workspace.open_spool_file()
            self._open_directory = FrameDirectory(file.directories, spool_file)
        self._open_directory.add_image(file)

    def _submit_open_directory(self) -> None:
        directory, self._open_directory = self._open_directory, None
        if directory:
            self._submit_directory(directory, directory.close_spool_file())

    def _submit_directory(self, directory: FrameDirectory, spool_file: Path | None) -> None:
        sequence = directory.select_frames()
        fault = sequence.fault
        if self._is_probe:
            fault = "a directory of frames has no times to cut by"
        elif self._request.settings.fps:
            fault = "a directory of frames has no times, which --fps needs"
        self._image_directories[directory.path] = _ImageDirectory(
            Failure(fault) if fault else sequence.digest, len(sequence.frames), sequence.other_image_names
        )
        clips = create_clip_specs(sequence.digest, ()) if sequence.frames and not fault else []
        self._queue.submit(sequence.frames, sequence.digest, clips, spool_file)

    def _rescan_directories(self, paths: set[SourcePath]) -> None:
        """An archive may hold a directory's images far apart. A second pass then copies them all out."""
        if not paths:
            return
        with self._workspace.open_spool_file() as spool_file:
            directories = {path: FrameDirectory(path, spool_file) for path in sorted(paths)}

            def visit_file(file: SourceFile) -> None:
                if file.directories in directories and _is_image(file):
                    directories[file.directories].add_image(file)

            SourceWalker(visit_file, self._workspace.spool_directory).walk(self._request.sources)
        while directories:
            _, directory = directories.popitem()
            self._submit_directory(directory, spool_file=None)
        self._queue.drain()

    def _create_item(self, found: Found, digest_or_failure: str | Failure) -> ScanItem:
        if isinstance(digest_or_failure, Failure):
            return ScanItem(found, "", digest_or_failure)
        return ScanItem(found, digest_or_failure, self._queue.outcomes[digest_or_failure])

    def _list_video_items(self) -> list[ScanItem]:
        items = []
        for found, digest_or_failure, is_declared_video in self._videos:
            item = self._create_item(found, digest_or_failure)
            if is_declared_video or found.span or _is_video(item.outcome):
                items.append(item)
            else:
                self._walker.ignored_paths.add((*found.directories, found.name))
        return items

    def _list_image_items(self, video_ancestors: set[SourcePath]) -> list[ScanItem]:
        image_ancestors = {prefix for path in self._image_directories for prefix in _list_prefixes(path[:-1])}
        items = []
        for path, directory in self._image_directories.items():
            self._walker.ignored_paths.update((*path, name) for name in directory.other_image_names)
            if not directory.frame_count:
                continue
            # Images beside or above other clips are thumbnails or figures.
            has_few_frames = directory.frame_count < _MIN_FRAMES_ABOVE_OTHER_CLIPS
            if path in video_ancestors or (path in image_ancestors and has_few_frames):
                self._walker.ignored_paths.add((*path, "(its numbered images)"))
            else:
                items.append(self._create_item(_describe_frame_directory(path), directory.digest_or_failure))
        return items


def _get_file_key(file: SourceFile) -> FileKey | None:
    """None for a file inside an archive, or one that cannot be read."""
    if file.location is None or not file.location.is_file():
        return None
    return file.location.get_canonical_name(), file.location.get_version()


def _list_prefixes(path: SourcePath) -> list[SourcePath]:
    """`(a, b)` gives `(a,)` and `(a, b)`."""
    return [path[:length] for length in range(1, len(path) + 1)]


def _describe_frame_directory(path: SourcePath) -> Found:
    return Found(path[:-1] or path, path[-1])


def _is_image(file: SourceFile) -> bool:
    try:
        return file.detect_kind() == "image"
    except DecodeError:
        return bool(IMAGE_SUFFIX.search(file.name))


def _is_video(outcome: Outcome) -> bool:
    """FFmpeg opens a GIF logo or a HEIC photo as a video of one frame."""
    if isinstance(outcome, Failure):
        return not outcome.is_not_video
    if isinstance(outcome, EncodedClip):
        return outcome.num_frames > 1
    return outcome.duration > outcome.frame_duration
