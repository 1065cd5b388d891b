"""Find each descriptor's nearest neighbours in other clips, with an inverted file index.

The indexed descriptors are clustered, and each is listed under its few nearest centroids. A query is compared with the
list of its own nearest centroid only.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vidprep.duplicates.descriptors import MAX_SIMILARITY
from vidprep.duplicates.parallel import map_in_threads

type Indices = NDArray[np.intp]
type Vectors = NDArray[np.int8]

_LISTS_PER_VECTOR = 4
_MIN_LIST_SIZE = 1024
# A list that is this many times the usual size is subsampled. It holds thousands of copies of the same footage.
_MAX_LIST_SIZE_RATIO = 8
_TRAINING_VECTORS_PER_LIST = 32
_TRAINING_ITERATIONS = 3
_NEIGHBOUR_COUNT = 3
_MIN_SIMILARITY = 0.7
# This keeps a block of dot products in the CPU's cache.
_PRODUCTS_PER_BLOCK = 1 << 18


class Neighbours(NamedTuple):
    query_rows: Indices
    index_rows: Indices
    # Cosines.
    similarities: NDArray[np.float32]


class DescriptorIndex:
    def __init__(self, vectors: Vectors, worker_count: int) -> None:
        self._vectors = vectors
        self._worker_count = worker_count
        entry_count = _LISTS_PER_VECTOR * len(vectors)
        list_size = max(_MIN_LIST_SIZE, round(1.5 * math.sqrt(entry_count)))
        list_count = entry_count // list_size
        if list_count <= 2 * _LISTS_PER_VECTOR:
            self._centroids = vectors[:1]
            self._lists = [np.arange(len(vectors), dtype=np.int32)]
            return
        self._centroids = _train_centroids(vectors, list_count)
        nearest_lists = self._find_nearest_lists(vectors, _LISTS_PER_VECTOR)
        self._lists = []
        for entries in _group_rows(nearest_lists.ravel(), list_count):
            stride = 1 + len(entries) // (_MAX_LIST_SIZE_RATIO * list_size)
            self._lists.append((entries[::stride] // _LISTS_PER_VECTOR).astype(np.int32))

    def find_neighbours(self, queries: Vectors, query_groups: Indices, index_groups: Indices) -> Neighbours:
        """Return the most similar indexed vectors of each query, apart from those that have the query's group."""

        def search_list(list_rows: tuple[Indices, NDArray[np.int32]]) -> Neighbours:
            query_rows, index_rows = list_rows
            if len(query_rows) == 0 or len(index_rows) == 0:
                return Neighbours(np.empty(0, np.intp), np.empty(0, np.intp), np.empty(0, np.float32))
            groups = query_groups[query_rows].astype(np.int32), index_groups[index_rows].astype(np.int32)
            columns, products = _find_nearest(queries[query_rows], self._vectors[index_rows], _NEIGHBOUR_COUNT, groups)
            rows, ranks = np.nonzero(products >= _MIN_SIMILARITY * MAX_SIMILARITY)
            similarities = products[rows, ranks] / MAX_SIMILARITY
            return Neighbours(query_rows[rows], index_rows[columns[rows, ranks]].astype(np.intp), similarities)

        query_rows_by_list = _group_rows(self._find_nearest_lists(queries, 1)[:, 0], len(self._lists))
        parts = map_in_threads(search_list, zip(query_rows_by_list, self._lists, strict=True), self._worker_count)
        return Neighbours(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def _find_nearest_lists(self, vectors: Vectors, count: int) -> NDArray[np.int32]:
        def search_centroids(part: Vectors) -> NDArray[np.int32]:
            return _find_nearest(part, self._centroids, count)[0]

        parts = np.array_split(vectors, self._worker_count)
        return np.concatenate(list(map_in_threads(search_centroids, parts, self._worker_count)))


def _find_nearest(
    queries: Vectors, vectors: Vectors, count: int, groups: tuple[NDArray[np.int32], NDArray[np.int32]] | None = None
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return the [query, rank] rows of `vectors` with the greatest dot products, and those products.

    `groups` has the group of each query and of each vector. A pair with equal groups gets the product -inf.
    """
    transposed_vectors = vectors.astype(np.float32).T
    nearest_rows = np.empty((len(queries), count), np.int32)
    nearest_products = np.empty((len(queries), count), np.float32)
    block_size = max(64, _PRODUCTS_PER_BLOCK // len(vectors))
    for start in range(0, len(queries), block_size):
        block = slice(start, start + block_size)
        products = queries[block].astype(np.float32) @ transposed_vectors
        if groups:
            query_groups, vector_groups = groups
            np.copyto(products, -np.inf, where=query_groups[block, None] == vector_groups)
        rows = np.arange(len(products))
        for rank in range(count):  # For so few ranks, this is several times as fast as `argpartition`.
            columns = products.argmax(axis=1)
            nearest_rows[block, rank] = columns
            nearest_products[block, rank] = products[rows, columns]
            products[rows, columns] = -np.inf
    return nearest_rows, nearest_products


def _train_centroids(vectors: Vectors, count: int) -> Vectors:
    """Spherical k-means on a sample. Unlike scikit-learn's, it is exact, so every machine gets the same lists."""
    sample = vectors[np.linspace(0, len(vectors) - 1, count * _TRAINING_VECTORS_PER_LIST).astype(int)]
    centroids = sample[::_TRAINING_VECTORS_PER_LIST]
    for _ in range(_TRAINING_ITERATIONS):
        nearest_centroids, _ = _find_nearest(sample, centroids, 1)
        sums = centroids.astype(np.int64)
        np.add.at(sums, nearest_centroids[:, 0], sample.astype(np.int64))
        norms = np.sqrt(np.maximum(1, (sums**2).sum(axis=1, keepdims=True)))
        centroids = np.rint(127 * sums / norms).astype(np.int8)
    return centroids


def _group_rows(labels: NDArray[np.int32], label_count: int) -> list[Indices]:
    """Return the indices at which each label occurs."""
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels, minlength=label_count))[:-1])
