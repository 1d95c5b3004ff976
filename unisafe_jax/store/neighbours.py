"""Nearest-neighbour search by cosine: exact for few posts, and in O(N log N) time for many."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.store.split import create_row_blocks

MAX_EXACT_ROWS = 20_000
_TREE_COUNT = 8
_LEAF_ROWS = 512
_PCA_WIDTH = 32
_PCA_SAMPLE_ROWS = 4096
_BLOCK_ROWS = 2048


class CosineIndex:
    """An index of one modality's vectors.

    Above MAX_EXACT_ROWS posts, it compares only those that share a leaf of a random-projection
    tree, so it can miss a neighbour.

    Args:
        vectors: Unit vectors (N, D), as an array or a LazyEmbeddingArray.
        is_present: A mask (N,) of the rows to search.
    """

    def __init__(self, vectors: Any, is_present: np.ndarray) -> None:
        self._vectors = vectors
        self._rows = np.flatnonzero(is_present)
        self._trees: list[_RandomProjectionTree] = []
        if len(self._rows) > MAX_EXACT_ROWS:
            # Along the principal axes, unrelated posts differ far more than near-duplicates do.
            sample = vectors[self._rows[:: max(1, len(self._rows) // _PCA_SAMPLE_ROWS)]]
            eigenvectors = np.linalg.eigh(np.atleast_2d(np.cov(sample.T))).eigenvectors
            self._principal_axes = eigenvectors[:, -_PCA_WIDTH:].astype(np.float32)
            points = self._project_rows(vectors, self._rows)
            self._trees = [
                _RandomProjectionTree(points, np.random.default_rng(seed))
                for seed in range(_TREE_COUNT)
            ]

    def _project_rows(self, vectors: Any, rows: np.ndarray) -> np.ndarray:
        blocks = create_row_blocks(len(rows))
        return np.concatenate([vectors[rows[block]] @ self._principal_axes for block in blocks])

    def iter_candidate_pairs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields pairs of row blocks. Two near-duplicates very likely occur in the same pair."""
        if not self._trees:
            blocks = split_into_chunks(self._rows, _BLOCK_ROWS)
            for index, block in enumerate(blocks):
                for other_block in blocks[: index + 1]:
                    yield block, other_block
        for tree in self._trees:
            for leaf in tree.leaves:
                # Only duplicates make a leaf larger than a block. Each tree shuffles its leaves
                # differently, so their blocks overlap across trees.
                for block in split_into_chunks(self._rows[leaf], _BLOCK_ROWS):
                    yield block, block

    def find_nearest(
        self, queries: Any, rows: np.ndarray, count: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """Finds the nearest neighbours of each query.

        Args:
            queries: Unit vectors (M, D), as an array or a LazyEmbeddingArray.
            rows: The rows (Q,) of `queries` to search for.
            count: The number K of neighbours.

        Returns:
            The neighbours' rows (Q, K) and cosines (Q, K), nearest first. If there are fewer than
            K neighbours, the remaining cosines are -inf.
        """
        best_rows = np.full((len(rows), count), -1)
        best_cosines = np.full((len(rows), count), -np.inf, np.float32)
        if not len(rows):
            return best_rows, best_cosines
        for query_indices, candidate_rows in self._iter_candidates(queries, rows):
            candidate_vectors = self._vectors[candidate_rows]
            for block in split_into_chunks(query_indices, _BLOCK_ROWS):
                cosines = queries[rows[block]] @ candidate_vectors.T
                if self._trees:  # An earlier tree may have found the same neighbour.
                    for known_rows in best_rows[block].T:
                        cosines[known_rows[:, None] == candidate_rows] = -np.inf
                best_rows[block], best_cosines[block] = _merge_top_k(
                    best_rows[block], best_cosines[block], candidate_rows, cosines
                )
        return best_rows, best_cosines

    def _iter_candidates(
        self, queries: Any, rows: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields indices into `rows`, with the indexed rows to compare those queries with."""
        if not self._trees:
            for block in split_into_chunks(self._rows, _BLOCK_ROWS):
                yield np.arange(len(rows)), block
            return
        points = self._project_rows(queries, rows)
        for tree in self._trees:
            for query_indices, leaf in zip(tree.assign_leaves(points), tree.leaves, strict=True):
                if len(query_indices) and len(leaf):
                    yield query_indices, self._rows[leaf[:_BLOCK_ROWS]]


def _merge_top_k(
    best_rows: np.ndarray, best_cosines: np.ndarray, candidate_rows: np.ndarray, cosines: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Merges C candidates into the best K neighbours of Q queries.

    Args:
        best_rows: The neighbours (Q, K) so far.
        best_cosines: Their cosines (Q, K).
        candidate_rows: The candidates (C,).
        cosines: Their cosines (Q, C). This array is overwritten.

    Returns:
        The new `best_rows` and `best_cosines`.
    """
    query_count, count = best_rows.shape
    query_indices = np.arange(query_count)
    row_columns = [best_rows]
    cosine_columns = [best_cosines]
    # For a small K, repeated argmax is far faster than a partition.
    for _ in range(min(count, len(candidate_rows))):
        best_candidates = cosines.argmax(1)
        row_columns.append(candidate_rows[best_candidates, None])
        cosine_columns.append(cosines[query_indices, best_candidates, None])
        cosines[query_indices, best_candidates] = -np.inf
    merged_rows = np.hstack(row_columns)
    merged_cosines = np.hstack(cosine_columns)
    order = np.argsort(-merged_cosines, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(merged_rows, order, 1), np.take_along_axis(merged_cosines, order, 1)


class _RandomProjectionTree:
    """Splits each node at its mean along a random direction, with one direction per level.

    Attributes:
        leaves: For each leaf, the shuffled indices of its training points.
    """

    def __init__(self, points: np.ndarray, rng: np.random.Generator) -> None:
        depth = max(1, round(np.log2(len(points) / _LEAF_ROWS)))
        self._directions = rng.standard_normal((depth, points.shape[1]), np.float32)
        self._thresholds: list[np.ndarray] = []
        self.leaves = [rng.permutation(leaf) for leaf in self.assign_leaves(points)]

    def assign_leaves(self, points: np.ndarray) -> list[np.ndarray]:
        """Returns the indices of the `points` (N, P) in each leaf. The first call fits the tree."""
        nodes = np.zeros(len(points), int)
        for level, direction in enumerate(self._directions):
            projections = points @ direction
            if level == len(self._thresholds):
                sums = np.bincount(nodes, projections, minlength=2**level)
                counts = np.bincount(nodes, minlength=2**level)
                # The offset stops rounding errors from splitting a node of identical points.
                self._thresholds.append(sums / counts.clip(1) + 1e-4)
            nodes = 2 * nodes + (projections > self._thresholds[level][nodes])
        leaf_ends = np.bincount(nodes, minlength=2 ** len(self._directions)).cumsum()
        return np.split(np.argsort(nodes, kind="stable").astype(np.int32), leaf_ends[:-1])
