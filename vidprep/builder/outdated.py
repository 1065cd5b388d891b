"""Replace the clips that an older vidprep stored wrongly."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from vidprep.builder.clips import Sample
from vidprep.builder.existing import ExistingOutput
from vidprep.builder.tasks import EncodedClip
from vidprep.dataset import ClipMetadata, FrameCodec

_BYTE_KEYS = ("frame_offsets", "frame_crc32", "crc32")
# The encoder that writes restart markers rounds differently, by less than this mean number of grey levels.
_MAX_ROUNDING_ERROR = 0.5


def discard_outdated_clips(existing: ExistingOutput, samples: Mapping[str, Sample]) -> ExistingOutput:
    """An outdated dataset's clips have all been encoded again. The shards of those that differ are then rewritten."""
    previous = existing.dataset
    if previous is None or not previous.is_outdated:
        return existing
    invalid_shards = set()
    replaced_ids = []
    for clip_id, clip in previous.intact_clips.items():
        if clip_id not in samples:  # It was renamed, so its shard is written again in any case.
            continue
        old_metadata = _read_frame_metadata(clip.encoded)
        new_metadata = _read_frame_metadata(samples[clip_id].encoded)
        if old_metadata != new_metadata:
            invalid_shards.add(previous.shard_index_by_id[clip_id])
            if not _have_same_frames(clip.encoded, samples[clip_id].encoded, previous.data.codec):
                replaced_ids.append(clip_id)
    return replace(existing, dataset=previous.invalidate_shards(invalid_shards), replaced_ids=replaced_ids)


def _read_frame_metadata(clip: EncodedClip) -> ClipMetadata:
    """It has the frames' checksums, size and rate."""
    return {key: value for key, value in clip.open().read_metadata().items() if key not in ("id", "name")}


def _have_same_frames(old_clip: EncodedClip, new_clip: EncodedClip, codec: FrameCodec) -> bool:
    """Whether the clips differ only in their signatures, and in restart markers, which change every frame's bytes."""
    from vidprep.media import needs_restart_markers  # Imported here, as that module imports OpenCV.

    old_metadata, new_metadata = _read_frame_metadata(old_clip), _read_frame_metadata(new_clip)
    changed_keys = {key for key in new_metadata if key != "signature" and old_metadata.get(key) != new_metadata[key]}
    if not changed_keys:
        return True
    if not (codec.stores_jpegs and needs_restart_markers(new_clip.width, new_clip.height)):
        return False
    if not changed_keys.issubset(_BYTE_KEYS):
        return False
    errors = np.abs(_decode_sample(old_clip, codec) - _decode_sample(new_clip, codec)).mean(axis=(1, 2, 3))
    return bool(errors.max() < _MAX_ROUNDING_ERROR)


def _decode_sample(clip: EncodedClip, codec: FrameCodec) -> NDArray[np.int16]:
    """The first, the middle and the last JPEG, in grey and at an eighth of their size."""
    stored_clip = clip.open()
    frame_indices = (0, clip.num_frames // 2, clip.num_frames - 1)
    jpegs = stored_clip.read_packets(codec, stored_clip.read_metadata(), frame_indices).data.values()
    return np.array([simplejpeg.decode_jpeg(jpeg, "GRAY", min_width=1, min_height=1) for jpeg in jpegs], np.int16)
