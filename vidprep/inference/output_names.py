"""Choose the names of a video's output files, so that no edited file and no other video's results are overwritten.

NAME.record.json identifies the video, and has the hash of each file as it was written.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from vidprep.storage import write_atomic

_RECORD_SUFFIX = ".record.json"
_OUTPUT_SUFFIXES = (".windows.csv", ".events.csv", ".timeline.png")
# Most file systems allow 255 bytes, and the output files add suffixes.
_MAX_NAME_BYTES = 180


def choose_output_prefix(output_directory: Path, video_path: Path) -> Path:
    """The first of NAME, NAME.2, NAME.3... that is unused, or has this video's unedited results."""
    return _choose_prefix(output_directory, video_path.name, lambda prefix: _is_writable(prefix, video_path))


def choose_stream_prefix(output_directory: Path, stream_name: str) -> Path:
    """`rtsp://camera/1` gives `camera-1-20260131T220500`, with the local time.

    NAME.windows.csv is created at once, so that a process that reads another channel of the camera takes another name.
    """
    name = re.sub(r"[^\w.]+", "-", stream_name.rpartition("://")[2]).strip("-.")
    return _choose_prefix(output_directory, f"{name}-{time.strftime('%Y%m%dT%H%M%S')}", _reserve_prefix)


def choose_unused_prefix(output_directory: Path, name: str, suffixes: Sequence[str]) -> Path:
    """The first of NAME, NAME.2, NAME.3... that no file has with any of `suffixes`."""
    return _choose_prefix(
        output_directory, name, lambda prefix: not any(Path(f"{prefix}{suffix}").exists() for suffix in suffixes)
    )


def record_output_files(prefix: Path, video_path: Path, keyframe_suffixes: Iterable[str]) -> None:
    """Write the record, and delete the keyframe plots of the prediction that this one replaced."""
    hashes = {suffix: _hash_file(Path(f"{prefix}{suffix}")) for suffix in (*_OUTPUT_SUFFIXES, *keyframe_suffixes)}
    _, previous_hashes = _read_record(prefix)
    for suffix in previous_hashes.keys() - hashes.keys():
        if Path(suffix).name == suffix:
            Path(f"{prefix}{suffix}").unlink(missing_ok=True)
    record = {"video": _identify_video(video_path), "files": hashes}
    write_atomic(Path(f"{prefix}{_RECORD_SUFFIX}"), json.dumps(record, indent=1).encode() + b"\n")


def _choose_prefix(output_directory: Path, name: str, is_available: Callable[[Path], bool]) -> Path:
    name = os.fsdecode(os.fsencode(name)[-_MAX_NAME_BYTES:])
    prefix = output_directory / name
    occurrence = 1
    while not is_available(prefix):
        occurrence += 1
        prefix = output_directory / f"{name}.{occurrence}"
    return prefix


def _reserve_prefix(prefix: Path) -> bool:
    try:
        Path(f"{prefix}.windows.csv").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _is_writable(prefix: Path, video_path: Path) -> bool:
    video_identity, hashes = _read_record(prefix)
    paths = {suffix: Path(f"{prefix}{suffix}") for suffix in (*_OUTPUT_SUFFIXES, *hashes)}
    current_hashes = {suffix: _hash_file(path) for suffix, path in paths.items() if path.is_file()}
    if not current_hashes:
        return True
    return video_identity == _identify_video(video_path) and current_hashes.items() <= hashes.items()


def _read_record(prefix: Path) -> tuple[str | None, dict[str, str]]:
    """The video's identity, and each file's hash by its suffix. An invalid record counts as a missing one."""
    try:
        record = json.loads(Path(f"{prefix}{_RECORD_SUFFIX}").read_bytes())
        return record["video"], dict(record["files"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None, {}


def _identify_video(video_path: Path) -> str:
    """The size and modification time distinguish a new recording at the same path."""
    try:
        status = video_path.stat()
    except OSError:  # The decoder reports this error.
        return ""
    return f"{video_path.resolve()}:{status.st_size}:{status.st_mtime_ns}"


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
