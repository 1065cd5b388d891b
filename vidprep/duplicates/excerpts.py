"""Shorten a signature to a part by which the clip can still be recognised."""

import numpy as np

from vidprep.duplicates.signature import Signature

# The part is chosen from up to this many thumbnails in the middle of the clip.
_MAX_CONSIDERED_COUNT = 256
# The lengths to try, in thumbnails. Fast motion takes more bytes for each, but is also recognised from fewer.
_LENGTHS = (32, 16, 10)
_TARGET_BYTES = 2500


def create_excerpt(data: bytes) -> bytes:
    """Return a signature of about 2 KB. It is the middle of the clip, unless little moves there."""
    signature = Signature(data)
    first = max(0, (signature.thumbnail_count - _MAX_CONSIDERED_COUNT) // 2)
    thumbnails = signature.read_thumbnails(first, min(signature.thumbnail_count, first + _MAX_CONSIDERED_COUNT))
    changes = np.diff(thumbnails, axis=0)
    # The square root keeps a cut from outweighing lasting motion.
    cumulative_motion = np.cumsum([0, *np.sqrt(np.einsum("tij,tij->t", changes, changes))])
    excerpt = data
    for length in _LENGTHS:
        if length < len(thumbnails):
            motion = cumulative_motion[length - 1 :] - cumulative_motion[: 1 - length]
            starts = np.flatnonzero(motion >= motion.max() / 2)
            start = first + int(starts[np.abs(starts - (len(motion) - 1) // 2).argmin()])
            excerpt = signature.slice_thumbnails(start, start + length)
        if len(excerpt) <= _TARGET_BYTES:
            break
    return excerpt
