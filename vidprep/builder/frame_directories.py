"""Order a directory's image files into a clip."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vidprep.builder.frame_order import order_frames, parse_frame_name
from vidprep.builder.tasks import ImageFile
from vidprep.errors import DecodeError
from vidprep.sources import SourceFile, SourcePath

# TSN's extraction tools put optical flow beside the colour frames.
_FLOW_PREFIXES = ("flow_", "x_", "y_")


class FrameSequence(NamedTuple):
    frames: list[ImageFile]
    digest: str
    other_image_names: list[str]
    # Why the frames cannot be used.
    fault: str | None


class _Image(NamedTuple):
    file: ImageFile
    sha256: bytes


class FrameDirectory:
    """Images that are not local files are appended to `spool_file`, for a worker to read."""

    def __init__(self, path: SourcePath, spool_file: BinaryIO | None) -> None:
        self.path = path
        self._spool_file = spool_file
        # A series is the images whose names have the same prefix before their first number. None is for no number.
        self._series: dict[str | None, list[_Image]] = defaultdict(list)
        self._fault_by_name: dict[str, str] = {}

    def add_image(self, file: SourceFile) -> None:
        spool_file = None if file.local_path else self._spool_file
        path, offset = (spool_file.name, spool_file.tell()) if spool_file else (str(file.local_path), 0)
        sha256, size = hashlib.sha256(), 0
        try:
            for chunk in file.read_chunks():
                sha256.update(chunk)
                size += len(chunk)
                if spool_file:
                    spool_file.write(chunk)
        except DecodeError as error:
            self._fault_by_name[file.name] = f"its frame {file.name}: {error}"
        image = _Image(ImageFile(file.name, path, offset, size), sha256.digest())
        self._series[parse_frame_name(file.name).prefix].append(image)

    def close_spool_file(self) -> Path | None:
        if not self._spool_file:
            return None
        self._spool_file.close()
        return Path(self._spool_file.name)

    def select_frames(self) -> FrameSequence:
        """A cover image, or optical flow beside colour frames, is left out."""
        prefixes = _select_series(self._series)
        images = [image for prefix in prefixes for image in self._series[prefix]]
        fault = None
        try:
            self._check_images(prefixes, images)
            images = [images[index] for index in order_frames([image.file.name for image in images])]
        except DecodeError as error:
            fault = str(error)
        other_series = (series for prefix, series in self._series.items() if prefix not in prefixes)
        return FrameSequence(
            frames=[image.file for image in images],
            digest=hashlib.sha256(b"".join(image.sha256 for image in images)).hexdigest(),
            other_image_names=[image.file.name for series in other_series for image in series],
            fault=fault,
        )

    def _check_images(self, prefixes: Sequence[str], images: Sequence[_Image]) -> None:
        if unreadable_names := self._fault_by_name.keys() & {image.file.name for image in images}:
            raise DecodeError(self._fault_by_name[min(unreadable_names)])
        if len(prefixes) > 1:
            examples = " and ".join(min(self._series[prefix]).file.name for prefix in prefixes[:2])
            raise DecodeError(f"it mixes several series of images, such as {examples}; give each its own directory")


def _select_series(series: Mapping[str | None, Sequence[_Image]]) -> list[str]:
    """The prefixes of the series that may be frames. Each preference applies only if some series satisfies it."""
    prefixes = sorted(prefix for prefix in series if prefix is not None)
    prefixes = [prefix for prefix in prefixes if not prefix.startswith(_FLOW_PREFIXES)] or prefixes
    return [prefix for prefix in prefixes if len(series[prefix]) > 1] or prefixes
