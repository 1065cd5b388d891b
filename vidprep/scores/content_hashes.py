"""The hashes by which stored scores identify the clips and labels that they were computed on."""

import hashlib
from collections.abc import Iterable

from vidprep.dataset import Clip, Dataset


def hash_clips(clips: Iterable[Clip]) -> str:
    clip_identities = [(clip.id, clip.label, clip.content) for clip in clips]
    return hashlib.sha256(repr(clip_identities).encode()).hexdigest()[:16]


def hash_protocol_content(dataset: Dataset, protocol: str) -> str:
    return hash_clips(dataset.clips(protocol=protocol))


def combine_hashes(hashes: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(hashes).encode()).hexdigest()[:16]
