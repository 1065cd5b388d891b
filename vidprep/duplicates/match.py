"""Find the pairs of clips that share footage, from their signatures.

1. `CandidateSearch` proposes a few pairs for each clip, each with a pair of similar frames.
2. `verify_seeds` aligns each pair in space and in time, and compares its motion.

A clip with hundreds of copies is therefore matched with a few of them, which is enough to connect them all.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vidprep.duplicates.candidates import Candidate, CandidateSearch
from vidprep.duplicates.compare import Seed, SharedRange, verify_seeds
from vidprep.duplicates.descriptors import Descriptors, compute_index_descriptors, compute_query_descriptors
from vidprep.duplicates.geometry import Transform
from vidprep.duplicates.parallel import map_in_processes
from vidprep.duplicates.search import Indices
from vidprep.duplicates.signature import Signature
from vidprep.progress import track_progress

# Returns a clip's signature. It is called several times, so that the signatures need not all be in memory.
type SignatureReader = Callable[[], bytes]

_CANDIDATES_PER_BATCH = 64
# With fewer clips, starting worker processes takes longer than they save.
_MIN_PARALLEL_CLIPS = 3000
# Batches that are verified together cannot skip each other's pairs. Their number does not depend on that of the
# workers, so that the matches do not either.
_PARALLEL_BATCH_COUNT = 32
_MAX_WORKERS = 16
_CLIPS_PER_PARALLEL_CALL = 1024
_CACHE_BYTES = 48 * 2**20
# In a larger set of connected clips, only the pairs that connect it further are compared.
_MAX_FULLY_COMPARED_CLIPS = 8
# A clip's copies can fill all its candidates. The clips of a set this large are searched again, outside their set.
_MIN_SEARCHED_AGAIN_CLIPS = 3
_MAX_ROUNDS = 6
# A shorter match can be misaligned by a frame, so a second candidate for the same pair is compared too.
_MIN_SETTLED_FRAMES = 16


class Match(NamedTuple):
    """The clips with the indices `clip_a` and `clip_b` show the same footage in these frames."""

    clip_a: int
    clip_b: int
    frames_a: range
    frames_b: range


class _Batch(NamedTuple):
    candidates: Sequence[Candidate]
    seeds: Sequence[Seed]


def find_matches(readers: Sequence[SignatureReader], worker_count: int, progress: bool) -> list[Match]:
    """Return at most one match for each pair of clips, with `clip_a < clip_b`."""
    if len(readers) < 2:
        return []
    matcher = _Matcher(readers, worker_count, progress)
    query_indices = np.arange(len(readers))
    groups = np.arange(len(readers))
    for _ in range(_MAX_ROUNDS):
        if len(query_indices) == 0 or len(np.unique(groups)) == 1:
            break
        matcher.match_clips(query_indices, groups)
        old_sizes = np.bincount(groups)[groups]
        groups = matcher.get_components()
        sizes = np.bincount(groups)[groups]
        query_indices = np.flatnonzero((sizes > old_sizes) & (sizes >= _MIN_SEARCHED_AGAIN_CLIPS))
    return [matcher.matches[pair] for pair in sorted(matcher.matches)]


def find_copies(readers: Sequence[SignatureReader], reference_readers: Sequence[SignatureReader]) -> set[int]:
    """Return the indices of the clips of `readers` that share footage with any of the reference clips."""
    if not readers or not reference_readers:
        return set()
    matcher = _Matcher([*readers, *reference_readers], worker_count=1, progress=False)
    clip_indices = np.arange(len(readers) + len(reference_readers))
    matcher.match_clips(clip_indices, (clip_indices >= len(readers)).astype(np.intp))
    return {match.clip_a for match in matcher.matches.values()}


class _SignatureCache:
    """Keeps the most recently used signatures. `functools.lru_cache` cannot limit their total size."""

    def __init__(self, readers: Sequence[SignatureReader]) -> None:
        self._readers = readers
        self._signatures: OrderedDict[int, Signature] = OrderedDict()
        self._byte_count = 0

    def open(self, index: int) -> Signature:
        if index not in self._signatures:
            self._signatures[index] = Signature(self._readers[index]())
            self._byte_count += self._signatures[index].max_byte_count
        self._signatures.move_to_end(index)
        while self._byte_count > _CACHE_BYTES and len(self._signatures) > 1:
            _, oldest = self._signatures.popitem(last=False)
            self._byte_count -= oldest.max_byte_count
        return self._signatures[index]


class _Matcher:
    def __init__(self, readers: Sequence[SignatureReader], worker_count: int, progress: bool) -> None:
        self.matches: dict[tuple[int, int], Match] = {}
        self._open_signature = _SignatureCache(readers).open
        is_large = len(readers) >= _MIN_PARALLEL_CLIPS
        self._worker_count = min(worker_count, _MAX_WORKERS) if is_large else 1
        self._parallel_batch_count = _PARALLEL_BATCH_COUNT if is_large else 1
        self._shows_progress = progress
        descriptors = self._describe_clips(compute_index_descriptors, range(len(readers)), "Indexing footage")
        self._search = CandidateSearch(descriptors, self._worker_count)
        # Union-find over the matches.
        self._parents = list(range(len(readers)))
        self._sizes = [1] * len(readers)

    def match_clips(self, query_indices: Indices, groups: Indices) -> None:
        """Add the matches between the query clips and the clips of other groups."""
        clip_indices = query_indices.tolist()
        descriptors = self._describe_clips(compute_query_descriptors, clip_indices, "Auditing")
        queries = zip(clip_indices, descriptors, strict=True)
        candidates = filter(self._is_needed, self._search.find_candidates(queries, groups))
        all_batches = map(self._drop_redundant, itertools.batched(candidates, _CANDIDATES_PER_BATCH))
        for batches in itertools.batched(all_batches, self._parallel_batch_count):
            results = map_in_processes(_verify_candidates, map(self._attach_seeds, batches), self._worker_count)
            for match in itertools.chain.from_iterable(results):
                self._add_match(match)

    def get_components(self) -> Indices:
        return np.array([self._find_root(index) for index in range(len(self._parents))])

    def _describe_clips(
        self, compute_descriptors: Callable[[Signature], Descriptors], clip_indices: Sequence[int], title: str
    ) -> Iterator[Descriptors]:
        descriptors = itertools.chain.from_iterable(
            map_in_processes(compute_descriptors, map(self._open_signature, indices), self._worker_count)
            for indices in itertools.batched(clip_indices, _CLIPS_PER_PARALLEL_CALL)
        )
        yield from track_progress(
            descriptors, title, unit="clip", total=len(clip_indices), enabled=self._shows_progress
        )

    def _is_needed(self, candidate: Candidate) -> bool:
        root = self._find_root(candidate.clip_a)
        if root != self._find_root(candidate.clip_b):
            return True
        pair = min(candidate.clip_a, candidate.clip_b), max(candidate.clip_a, candidate.clip_b)
        is_settled = pair in self.matches and len(self.matches[pair].frames_a) >= _MIN_SETTLED_FRAMES
        return self._sizes[root] <= _MAX_FULLY_COMPARED_CLIPS and not is_settled

    def _drop_redundant(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Keep only a clip's best candidate in each large set of connected clips."""
        kept_candidates = []
        seen_keys = set()
        for candidate in candidates:
            root = self._find_root(candidate.clip_b)
            if self._sizes[root] <= _MAX_FULLY_COMPARED_CLIPS or (candidate.clip_a, root) not in seen_keys:
                kept_candidates.append(candidate)
            seen_keys.add((candidate.clip_a, root))
        return kept_candidates

    def _attach_seeds(self, candidates: Sequence[Candidate]) -> _Batch:
        seeds = [
            Seed(
                signature_a=self._open_signature(candidate.clip_a),
                signature_b=self._open_signature(candidate.clip_b),
                index_a=candidate.index_a,
                index_b=candidate.index_b,
                is_mirrored=candidate.is_mirrored,
                transform=Transform(candidate.scale, candidate.shift, gain=1),
            )
            for candidate in candidates
        ]
        return _Batch(candidates, seeds)

    def _add_match(self, match: Match) -> None:
        pair = match.clip_a, match.clip_b
        self.matches[pair] = max(self.matches.get(pair, match), match, key=lambda each: len(each.frames_a))
        self._connect_clips(match.clip_a, match.clip_b)

    def _find_root(self, index: int) -> int:
        while self._parents[index] != index:
            index = self._parents[index]
        return index

    def _connect_clips(self, clip_a: int, clip_b: int) -> None:
        smaller, larger = sorted((self._find_root(clip_a), self._find_root(clip_b)), key=self._sizes.__getitem__)
        if smaller != larger:
            self._parents[smaller] = larger
            self._sizes[larger] += self._sizes[smaller]


def _verify_candidates(batch: _Batch) -> list[Match]:
    shared_ranges = sorted(verify_seeds(batch.seeds).items())
    return [_create_match(batch.candidates[index], batch.seeds[index], shared) for index, shared in shared_ranges]


def _create_match(candidate: Candidate, seed: Seed, shared: SharedRange) -> Match:
    stride_a, stride_b = seed.signature_a.frame_stride, seed.signature_b.frame_stride
    frames_a = range(shared.first_a * stride_a, (shared.last_a + 1) * stride_a)
    frames_b = range(shared.first_b * stride_b, (shared.last_b + 1) * stride_b)
    if candidate.clip_a < candidate.clip_b:
        return Match(candidate.clip_a, candidate.clip_b, frames_a, frames_b)
    return Match(candidate.clip_b, candidate.clip_a, frames_b, frames_a)
