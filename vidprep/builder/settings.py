"""The settings that decide the stored bytes of a clip."""

import functools
import hashlib
import json
import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from vidprep.dataset import STORES, FrameCodec, get_codec
from vidprep.errors import UsageError
from vidprep.extras import import_optional
from vidprep.version import __version__

# The packages that each decoder adds to those that every build uses.
_DECODER_PACKAGES = {"av": [], "decord": ["decord"], "ffmpeg": ["ffmpeg-python"]}
_MIN_SHORT_SIDE = 16


@dataclass(frozen=True)
class Settings:
    short_side: int = 256
    quality: int = 85
    store: str = "frames"
    decoder: str = "av"
    # None keeps every frame.
    fps: float | None = None

    def __post_init__(self) -> None:
        if type(self.quality) is not int or not 1 <= self.quality <= 100:
            raise UsageError(f"--quality is {self.quality!r}, but JPEG quality is an integer from 1 to 100.")
        if type(self.short_side) is not int or self.short_side < _MIN_SHORT_SIDE:
            raise UsageError(f"--short-side is {self.short_side!r}. Give {_MIN_SHORT_SIDE} pixels or more.")
        if self.store not in STORES:
            raise UsageError(f"--store is {self.store!r}, but must be one of: {', '.join(STORES)}.")
        if self.decoder not in _DECODER_PACKAGES:
            raise UsageError(f"--decoder is {self.decoder!r}, but must be one of: {', '.join(_DECODER_PACKAGES)}.")
        if self.decoder != "av" and not find_spec(self.decoder):
            import_optional(self.decoder)  # This raises, with the command that installs it.
        if self.decoder == "ffmpeg" and not shutil.which("ffmpeg"):
            raise UsageError(
                "--decoder ffmpeg needs the ffmpeg program. Install it with: "
                "apt-get install ffmpeg (or brew install ffmpeg)"
            )

    @property
    def codec(self) -> FrameCodec:
        return get_codec(self.store)

    def to_dict(self) -> dict[str, Any]:
        """As dataset.json stores them. `fps` is optional there."""
        fields = {"short_side": self.short_side, "quality": self.quality, "store": self.store, "decoder": self.decoder}
        return fields if self.fps is None else fields | {"fps": self.fps}

    def compute_digest(self) -> str:
        return hashlib.sha256(json.dumps([__version__, self.to_dict()]).encode()).hexdigest()[:12]

    def get_library_versions(self) -> dict[str, str]:
        """The versions on which the stored bytes depend."""
        packages = ["av", "opencv-python-headless", "simplejpeg", *_DECODER_PACKAGES[self.decoder]]
        return {"vidprep": __version__} | {package: _get_package_version(package) for package in packages}


@functools.cache
def _get_package_version(package: str) -> str:
    from importlib import metadata  # Imported here, as workers never need it.

    return metadata.version(package)
