"""From a path or a URL to the object that reads it. The network code is imported only for a URL."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vidprep.errors import UsageError
from vidprep.storage.location import LocalLocation, Location
from vidprep.storage.store import LocalStore, Store
from vidprep.storage.urls import is_url

DEFAULT_CACHE_GB = 20.0
PathOrUrl = str | os.PathLike[str]


def open_location(path_or_url: PathOrUrl) -> Location:
    if local_path := _get_local_path(path_or_url):
        return LocalLocation(local_path)
    from vidprep.storage.remote import RemoteLocation

    return RemoteLocation.from_url(str(path_or_url), {})


def open_store(
    path_or_url: PathOrUrl,
    storage_options: Mapping[str, Any] | None = None,
    cache_directory: str | os.PathLike[str] | None = None,
    cache_gb: float = DEFAULT_CACHE_GB,
) -> Store:
    if local_path := _get_local_path(path_or_url):
        return LocalStore(local_path)
    if not cache_gb > 0:
        raise UsageError(f"cache_gb is {cache_gb!r}, but must be more than 0.")
    from vidprep.storage.cache import SampleCache
    from vidprep.storage.remote import RemoteLocation
    from vidprep.storage.remote_store import RemoteStore

    cache = SampleCache(Path(cache_directory), int(cache_gb * 1e9)) if cache_directory else None
    return RemoteStore(RemoteLocation.from_url(str(path_or_url), storage_options or {}), cache)


def _get_local_path(path_or_url: PathOrUrl) -> Path | None:
    # A drive letter loses the slash before it: file:///C:/data is C:/data.
    path = re.sub(r"^file://(/(?=[A-Za-z]:))?", "", os.fspath(path_or_url))
    return None if is_url(path) else Path(path).expanduser()
