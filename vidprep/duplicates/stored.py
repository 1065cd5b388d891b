"""Read the signatures of stored clips. One that an older vidprep wrote is computed again from the stored frames."""

import base64
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

import numpy as np

from vidprep.dataset import ClipMetadata, Dataset, FrameCodec, StoredClip
from vidprep.duplicates.audit import AuditedClip
from vidprep.duplicates.signature import SignatureBuilder, get_reduction_factor, is_current_signature
from vidprep.errors import CorruptDataError
from vidprep.progress import track_progress

type ClipOpener = Callable[[], AbstractContextManager[StoredClip]]

_REMOTE_THREAD_COUNT = 16
_FRAMES_PER_READ = 64


def read_audited_clips(dataset: Dataset, *, progress: bool = False) -> dict[str, AuditedClip]:
    """Return each clip by its id, with a signature of the current version, as `find_duplicate_pairs` takes it.

    The values of several datasets can be audited together, for as long as their shards exist.
    """

    def read_clip(row: int) -> AuditedClip:
        return create_audited_clip(partial(dataset.open_clip, row), dataset.codec, keep_in_memory=dataset.is_remote)

    clips = _map_rows(dataset, read_clip, range(len(dataset)))
    clips_by_row = dict(track_progress(clips, "Reading", unit="clip", total=len(dataset), enabled=progress))
    return {clip_id: clips_by_row[row] for row, clip_id in enumerate(dataset.index.iterate_ids())}


def iterate_signatures(dataset: Dataset, rows: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the index rows that have a signature, each with its current signature, in the order of their shards."""

    def read_signature(row: int) -> bytes:
        with dataset.open_clip(row) as clip:
            metadata = clip.read_metadata()
            signature = base64.b64decode(metadata["signature"])
            return _compute_signature(clip, dataset.codec, metadata) if _is_outdated(signature) else signature

    return ((row, signature) for row, signature in _map_rows(dataset, read_signature, rows) if signature)


def create_audited_clip(open_clip: ClipOpener, codec: FrameCodec, *, keep_in_memory: bool = False) -> AuditedClip:
    """A stored signature is read again whenever the audit needs it, unless `keep_in_memory` is set."""
    with open_clip() as clip:
        metadata = clip.read_metadata()
        signature = base64.b64decode(metadata["signature"])
        if _is_outdated(signature):
            signature = _compute_signature(clip, codec, metadata)
            keep_in_memory = True
    reader = partial(bytes, signature) if keep_in_memory else partial(_read_stored_signature, open_clip)
    return AuditedClip(metadata["source_sha256"], reader if signature else None, metadata["num_frames"])


def _is_outdated(signature: bytes) -> bool:
    """An empty signature is not outdated: its dataset has no audit."""
    return bool(signature) and not is_current_signature(signature)


def _read_stored_signature(open_clip: ClipOpener) -> bytes:
    with open_clip() as clip:
        return base64.b64decode(clip.read_metadata()["signature"])


def _compute_signature(clip: StoredClip, codec: FrameCodec, metadata: ClipMetadata) -> bytes:
    import cv2  # Imported here, as it is slow to load and only older datasets need it.

    width, height = metadata["width"], metadata["height"]
    factor = get_reduction_factor(width, height)
    reduced_width, reduced_height = width // factor, height // factor
    builder = SignatureBuilder(metadata["fps"])
    for frame_indices in itertools.batched(range(metadata["num_frames"]), _FRAMES_PER_READ):
        frames = np.empty((len(frame_indices), height, width, 3), np.uint8)
        try:
            codec.decode_rgb(clip.read_packets(codec, metadata, frame_indices), frame_indices, frames)
        except ValueError as error:
            raise CorruptDataError(f"its frames do not decode ({error})") from error
        for frame in frames:
            grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)[: reduced_height * factor, : reduced_width * factor]
            reduced_frame = cv2.resize(grey, (reduced_width, reduced_height), interpolation=cv2.INTER_AREA)
            builder.add_frame(np.asarray(reduced_frame, np.uint8), (width, height))
    return builder.finish()


def _map_rows[T](dataset: Dataset, read_row: Callable[[int], T], rows: Sequence[int]) -> Iterator[tuple[int, T]]:
    # A server without range requests sends whole shards, so each shard's clips are read together.
    sorted_rows = sorted(rows, key=dataset.index.rows["shard"].tolist().__getitem__)
    executor = ThreadPoolExecutor(_REMOTE_THREAD_COUNT)
    try:
        results = executor.map(read_row, sorted_rows) if dataset.is_remote else map(read_row, sorted_rows)
        yield from zip(sorted_rows, results, strict=True)
    finally:
        executor.shutdown(cancel_futures=True)
