"""Tell a URL from a path, and remove its credentials."""

import os
import re
from pathlib import Path

from vidprep.errors import UsageError

# The second form is a password with an unescaped `/`. A colon before only digits and a slash starts a port instead.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/]*@|[^/@?\[:]*:(?!\d+/|:).*@)|\?.*")


def is_url(path_or_url: object) -> bool:
    """A single letter is a Windows drive, as in `C://data`."""
    return isinstance(path_or_url, str) and bool(re.match(r"[\w+:-]{2,}://", path_or_url))


def parse_local_path(path: str | os.PathLike[str]) -> Path:
    """For an output that cannot be remote. `Path` alone would take `s3://bucket` for a directory named `s3:`."""
    if is_url(path):
        raise UsageError(f"{strip_credentials(str(path))} is a URL, but this must be a local path")
    return Path(path).expanduser()


def strip_credentials(path_or_url: str) -> str:
    """`https://me:secret@host/data/?token=secret` gives `https://host/data`. A path is returned unchanged."""
    if not is_url(path_or_url):
        return path_or_url
    return _CREDENTIALS.sub("", path_or_url).rstrip("/")
