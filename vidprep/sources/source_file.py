"""One file of a source, and what its name and first bytes say it is."""

import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from vidprep.errors import DecodeError, is_resource_error
from vidprep.storage import Location

CHUNK_BYTES = 2**20

VIDEO_SUFFIX = re.compile(
    r"\.(3g2|3gp|asf|avi|divx|dv|f4v|flv|h26[45]|hevc|m2t?s|m2v|m4v|mjpe?g|mkv|mov|mp4|mpe?g|mts|mxf"
    r"|ogv|qt|rm|rmvb|ts|vob|webm|wmv|y4m)$",
    re.IGNORECASE,
)
IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|bmp|webp|tiff?)$", re.IGNORECASE)
# The groups are named after FFmpeg's decoders.
_IMAGE_MAGIC = re.compile(
    rb"(?P<mjpeg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<bmp>BM.{4}\0{4})|(?P<webp>RIFF.{4}WEBP)|(?P<tiff>II\*\0|MM\0\*)",
    re.DOTALL,
)
_VIDEO_MAGIC = re.compile(rb"RIFF.{4}AVI |.{4}ftyp(?!avi[fs]|hei|m[is]f1|M4A)|\x1aE\xdf\xa3|FLV\x01", re.DOTALL)
_SYSTEM_FILE_NAMES = {"__macosx", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}

# A path as its components. The first is the name of the source.
SourcePath = tuple[str, ...]


class SourceFile:
    """A file in a source. Read it once, before the next file is visited. Reading may raise `DecodeError`."""

    __slots__ = ("_chunks", "_head", "location", "path")

    def __init__(self, path: SourcePath, chunks: Iterator[bytes], location: Location | None = None) -> None:
        self.path = path
        # None for a file inside an archive.
        self.location = location
        self._chunks = chunks
        self._head: bytes | DecodeError | None = None

    @classmethod
    def from_location(cls, location: Location, directories: SourcePath = ()) -> Self:
        return cls((*directories, normalize_file_name(location.name)), _read_chunks(location), location)

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def directories(self) -> SourcePath:
        return self.path[:-1]

    @property
    def local_path(self) -> Path | None:
        """None if the file is inside an archive or on a server."""
        return self.location.local_path if self.location else None

    def read_head(self) -> bytes:
        """The first chunk. `read_chunks` still includes it."""
        if self._head is None:
            try:
                self._head = next(self._chunks, b"")
            except DecodeError as error:
                self._head = error
        if isinstance(self._head, DecodeError):
            raise self._head
        return self._head

    def read_chunks(self) -> Iterator[bytes]:
        return itertools.chain([self.read_head()], self._chunks)

    def has_video_suffix(self) -> bool:
        return bool(VIDEO_SUFFIX.search(self.name))

    def detect_kind(self) -> Literal["image", "video", "unknown"]:
        """An "unknown" file may still be a video, but it is not an error if it is not."""
        if self.has_video_suffix() or _VIDEO_MAGIC.match(self.read_head()):
            return "video"
        return "image" if detect_image_codec(self.read_head()) or IMAGE_SUFFIX.search(self.name) else "unknown"


def detect_image_codec(head: bytes) -> str | None:
    match = _IMAGE_MAGIC.match(head)
    return match.lastgroup if match else None


def is_hidden_or_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILE_NAMES


def decode_name(raw_name: bytes) -> str:
    """One spelling of a name, whichever file system or archive it came from."""
    return unicodedata.normalize("NFC", raw_name.decode("utf-8", "backslashreplace"))


def normalize_file_name(name: str) -> str:
    """`decode_name` for a name that the operating system has decoded in the user's locale."""
    return decode_name(os.fsencode(name))


def split_suffix(name: str) -> tuple[str, str]:
    """`a.v2.avi` gives `a.v2` and `.avi`. `Dr. No, part 1` has no suffix."""
    stem, suffix = posixpath.splitext(name)
    return (stem, suffix) if re.fullmatch(r"\.[\w-]{1,12}", suffix) else (name, "")


def format_source_path(path: SourcePath) -> str:
    """Without the source's name, so that it reads the same for a directory and an archive."""
    return "/".join(path[1:] or path)


def _read_chunks(location: Location) -> Iterator[bytes]:
    try:
        yield from location.read_chunks(CHUNK_BYTES)
    except OSError as error:
        if is_resource_error(error):
            raise
        raise DecodeError(f"cannot be read ({error.strerror})") from error
