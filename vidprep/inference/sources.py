"""Resolve what the user names into a list of videos and streams."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vidprep.errors import UsageError
from vidprep.media import STANDARD_INPUT, is_stream_source, redact_url, validate_stream_url
from vidprep.sources import VIDEO_SUFFIX, is_hidden_or_system_file

type SourceArgument = str | os.PathLike[str]


class Source:
    """A video file, a URL or standard input. Its `repr` does not show a URL's credentials."""

    def __init__(self, name: str, *, path: Path | None = None, address: str = "") -> None:
        # Safe to print and to store.
        self.name = name
        # None for a stream.
        self.path = path
        # A stream's URL with its credentials, or `-`.
        self.address = address

    @property
    def is_endless(self) -> bool:
        """Whether it is a URL that may be live. That is certain only once it is opened."""
        if self.path or self.address == STANDARD_INPUT:
            return False
        return not (self.name.lower().startswith("http") and VIDEO_SUFFIX.search(self.name))


def resolve_sources(arguments: SourceArgument | Iterable[SourceArgument]) -> list[Source]:
    """A directory gives the videos in it and below it, in the order of their paths."""
    if isinstance(arguments, str | os.PathLike):
        arguments = [arguments]
    sources = [source for argument in arguments for source in _resolve_source(argument)]
    if not sources:
        raise UsageError("videos is empty. Name at least one video file.")
    for source in sources[:-1]:
        if source.is_endless:
            raise UsageError(
                f"{source.name} may never end, so the sources after it would not be read. "
                "Run one `vidprep predict` for each live source."
            )
    return sources


def _resolve_source(argument: SourceArgument) -> list[Source]:
    text = os.fspath(argument)
    if text == STANDARD_INPUT:
        return [Source("stdin", address=text)]
    if is_stream_source(text):
        validate_stream_url(text)
        return [Source(redact_url(text), address=text)]
    path = Path(text).expanduser()
    video_paths = [path]
    if path.is_dir():
        video_paths = sorted(_find_videos(path, ancestors=frozenset()))
        if not video_paths:
            raise UsageError(f"{path} contains no video files. Name a directory of videos, or the videos themselves.")
    return [Source(str(video_path), path=video_path) for video_path in video_paths]


def _find_videos(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    resolved_directory = directory.resolve()
    if resolved_directory in ancestors:  # A symbolic link forms a cycle.
        return
    for path in directory.iterdir():
        if is_hidden_or_system_file(path.name):
            continue
        if path.is_dir():
            yield from _find_videos(path, ancestors | {resolved_directory})
        elif VIDEO_SUFFIX.search(path.name):
            yield path
