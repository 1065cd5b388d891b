"""What a build sends to a worker, and what comes back."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from vidprep.builder.settings import Settings
from vidprep.dataset import ClipExtent, ClipMetadata, StoredClip
from vidprep.manifests import Span, Timeline
from vidprep.storage import FileReader


class ImageFile(NamedTuple):
    """One frame's image: `size` bytes at `offset` in the file at `path`."""

    name: str
    path: str
    offset: int
    size: int


class ServedFile(NamedTuple):
    """A file that a worker cannot open itself. It sends a `ReadRequest` for each block that it needs."""

    key: str
    size: int


class ReadRequest(NamedTuple):
    key: str
    offset: int
    max_size: int


# A video, or a clip's frames.
TaskSource = Path | ServedFile | list[ImageFile]


class ClipSpec(NamedTuple):
    """A whole source, or the cut `span` of it."""

    # The source's SHA-256. A cut's digest keeps the first 16 digits of that.
    digest: str
    span: Span | None = None


class Task(NamedTuple):
    source: TaskSource
    clips: tuple[ClipSpec, ...]
    settings: Settings
    # Each clip is written here, and named after its digest.
    staging_directory: Path
    # Whether to compute signatures for the leak audit.
    computes_signatures: bool = True
    # Only find the video's timeline, and encode nothing.
    is_probe: bool = False
    # A long video's frame index. A probe writes it, and the tasks for the video's ranges read it.
    index_file: Path | ServedFile | None = None


class EncodedClip(NamedTuple):
    """A clip's frames in a local file, which is a staged file or a shard."""

    path: Path
    extent: ClipExtent
    num_frames: int
    width: int
    height: int
    fps: float | None

    @classmethod
    def from_metadata(cls, path: Path, extent: ClipExtent, metadata: ClipMetadata) -> Self:
        return cls(
            path=path,
            extent=extent,
            num_frames=metadata["num_frames"],
            width=metadata["width"],
            height=metadata["height"],
            fps=metadata["fps"],
        )

    def open(self) -> StoredClip:
        return StoredClip(FileReader(self.path), self.extent)


class Failure(NamedTuple):
    cause: str
    # The file is not a video at all, as opposed to a corrupt one.
    is_not_video: bool = False


# A worker returns one for each of a task's clips. A probe gives a `Timeline`.
Outcome = EncodedClip | Timeline | Failure


def create_clip_specs(source_digest: str, spans: Sequence[Span]) -> list[ClipSpec]:
    """One for each span, or one for the whole source if there are no spans."""
    if not spans:
        return [ClipSpec(source_digest)]
    digests = (hashlib.sha256(f"{source_digest} {span.start} {span.end}".encode()).hexdigest() for span in spans)
    return [ClipSpec(source_digest[:16] + digest[16:], span) for digest, span in zip(digests, spans, strict=True)]
