"""Choose the few pairs of clips that are worth comparing, from the nearest neighbours of their descriptors."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vidprep.duplicates.descriptors import ZOOM, Descriptors, concatenate_descriptors, mirror_descriptors
from vidprep.duplicates.search import DescriptorIndex, Indices
from vidprep.duplicates.signature import Floats

# A crop of 15% moves a point by up to 3.6 cells.
_MAX_KEYPOINT_SHIFT = 5.5
# A neighbour's vote halves each time its cosine distance grows by this much.
_VOTE_HALVING_DISTANCE = 0.04
# A clip's best candidate needs this many votes, and its others more.
_MIN_BEST_VOTES = 0.06
_MIN_OTHER_VOTES = 0.6
# A clip gets this many candidates, and one more for each `_DESCRIPTORS_PER_CANDIDATE`.
_CANDIDATES_PER_CLIP = 4
_DESCRIPTORS_PER_CANDIDATE = 30
# This bounds the memory for queries.
_DESCRIPTORS_PER_BATCH = 1 << 15


class Candidate(NamedTuple):
    """Thumbnail `index_a` of the clip with index `clip_a` resembles thumbnail `index_b` of `clip_b`."""

    clip_a: int
    clip_b: int
    is_mirrored: bool
    index_a: int
    index_b: int
    # As in `Transform`. They map the keypoint in a to that in b, after b is mirrored.
    scale: Floats
    shift: Floats


class CandidateSearch:
    """Holds a sample of each clip's descriptors. A query is any frame, as it is and mirrored."""

    def __init__(self, clip_descriptors: Iterable[Descriptors], worker_count: int) -> None:
        parts = list(clip_descriptors)
        self._clip_indices = np.repeat(np.arange(len(parts)), [len(part.vectors) for part in parts])
        self._descriptors = concatenate_descriptors(parts)
        del parts
        self._index = DescriptorIndex(self._descriptors.vectors, worker_count)

    def find_candidates(self, queries: Iterable[tuple[int, Descriptors]], groups: Indices) -> Iterator[Candidate]:
        """Yield each query clip's best candidates among the clips of other groups. `groups` is by clip index."""
        if len(self._clip_indices) == 0:
            return
        batch: dict[int, Descriptors] = {}
        descriptor_count = 0
        for clip_index, descriptors in queries:
            batch[clip_index] = descriptors
            descriptor_count += len(descriptors.vectors)
            if descriptor_count >= _DESCRIPTORS_PER_BATCH:
                yield from self._search_batch(batch, groups)
                batch = {}
                descriptor_count = 0
        if descriptor_count:
            yield from self._search_batch(batch, groups)

    def _search_batch(self, batch: dict[int, Descriptors], groups: Indices) -> Iterator[Candidate]:
        unmirrored = concatenate_descriptors(list(batch.values()))
        queries = concatenate_descriptors([unmirrored, mirror_descriptors(unmirrored)])
        query_clips = np.tile(np.repeat(list(batch), [len(part.vectors) for part in batch.values()]), 2)
        query_rows, index_rows, similarities = self._index.find_neighbours(
            queries.vectors, groups[query_clips], groups[self._clip_indices]
        )
        scales = np.where(self._descriptors.is_zoomed[index_rows], 1 / ZOOM, 1).astype(np.float32)
        shifts = self._descriptors.keypoints[index_rows] - scales[:, None] * queries.keypoints[query_rows]
        clips_a, clips_b = query_clips[query_rows], self._clip_indices[index_rows]
        is_mirrored = query_rows >= len(unmirrored.vectors)
        shifts[is_mirrored, 1] *= -1  # The search has mirrored a, but the comparison mirrors b.
        pair_keys = (clips_a * len(groups) + clips_b) * 2 + is_mirrored
        voter_keys = (clips_a * len(self._clip_indices) + index_rows) * 2 + is_mirrored

        # The neighbours with a plausible shift, best first. Each indexed descriptor votes once for each query clip.
        order = np.argsort(-similarities, kind="stable")
        order = order[np.abs(shifts[order]).max(axis=1) <= _MAX_KEYPOINT_SHIFT]
        _, first_rows = np.unique(voter_keys[order], return_index=True)
        order = order[np.sort(first_rows)]
        _, best_rows, pair_indices = np.unique(pair_keys[order], return_index=True, return_inverse=True)
        votes = np.bincount(pair_indices, 0.5 ** ((1 - similarities[order]) / _VOTE_HALVING_DISTANCE))
        seeds = order[best_rows]

        remaining_counts = {
            clip_index: _CANDIDATES_PER_CLIP + len(part.vectors) // _DESCRIPTORS_PER_CANDIDATE
            for clip_index, part in batch.items()
        }
        ranking = np.lexsort((-votes, clips_a[seeds]))
        is_best = np.diff(clips_a[seeds[ranking]], prepend=-1) != 0
        has_enough_votes = votes[ranking] >= np.where(is_best, _MIN_BEST_VOTES, _MIN_OTHER_VOTES)
        for row in seeds[ranking[has_enough_votes]].tolist():
            clip_a = int(clips_a[row])
            if remaining_counts[clip_a]:
                remaining_counts[clip_a] -= 1
                yield Candidate(
                    clip_a=clip_a,
                    clip_b=int(clips_b[row]),
                    is_mirrored=bool(is_mirrored[row]),
                    index_a=int(queries.thumbnail_indices[query_rows[row]]),
                    index_b=int(self._descriptors.thumbnail_indices[index_rows[row]]),
                    scale=scales[[row, row]],
                    shift=shifts[row],
                )
