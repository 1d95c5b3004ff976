"""The random draw: a fixed order in which posts are sampled for labelling.

Each post has a random rank. The cutoff is the highest rank that a label file has sampled.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.store.annotations import RANK_LIMIT, Annotation
from unisafe_jax.store.content_hash import compute_row_hashes
from unisafe_jax.store.split import Split
from unisafe_jax.store.split_files import map_array
from unisafe_jax.store.store import Store

# Format 2 ranked posts by row. An export keeps those ranks here, and NO_RANK for later posts.
LEGACY_RANKS_FILE = "legacy_ranks.npy"
NO_RANK = -1
_MAX_P_VALUE = 1e-4


def compute_positional_ranks(row_count: int) -> np.ndarray:
    """Returns the ranks (N,) that format 2 gave to the rows of a split of `row_count` posts."""
    return np.argsort(np.random.default_rng(0).permutation(row_count)) * RANK_LIMIT // row_count


def load_legacy_ranks(split_directory: Path, row_count: int, is_legacy: bool) -> np.ndarray:
    """Returns the format 2 rank (N,) of each post of a split, or NO_RANK.

    Args:
        split_directory: The split's directory.
        row_count: Its number of posts, N.
        is_legacy: Whether it was exported in format 1 or 2.
    """
    if is_legacy:
        return compute_positional_ranks(row_count)
    ranks = map_array(split_directory / LEGACY_RANKS_FILE)
    if ranks is None:
        return np.full(row_count, NO_RANK)
    if ranks.shape != (row_count,):
        raise UserError(
            f"{split_directory / LEGACY_RANKS_FILE} has shape {ranks.shape}, not ({row_count},). "
            "Restore it, or export to a new --out."
        )
    return np.array(ranks)


class RandomDraw:
    """Draws a split's posts by ascending rank. A rank is a function of the post's content alone."""

    def __init__(self, store: Store, split: Split) -> None:
        self._split = split
        self._ranks = load_legacy_ranks(split.directory, len(split), store.is_legacy_export)
        self._is_legacy = self._ranks != NO_RANK

    def has_legacy_rank(self, row: int) -> bool:
        """Returns whether the post was first exported in format 1 or 2."""
        return bool(self._is_legacy[row])

    def get_ranks(self, rows: np.ndarray) -> np.ndarray:
        """Returns the ranks (R,) of `rows` (R,), uniform from 0 up to RANK_LIMIT."""
        unranked_rows = rows[self._ranks[rows] == NO_RANK]
        digest_prefixes = b"".join(
            hashlib.sha256(content_hash.encode()).digest()[:8]
            for content_hash in compute_row_hashes(self._split, unranked_rows)
        )
        self._ranks[unranked_rows] = np.frombuffer(digest_prefixes, ">u8") % RANK_LIMIT
        return self._ranks[rows]

    def is_below_cutoff(
        self, annotations: Mapping[int, Annotation], rows: np.ndarray
    ) -> np.ndarray:
        """Finds the posts that rank below a post that was randomly sampled.

        Args:
            annotations: The split's annotations, by row.
            rows: The rows (R,) to test.

        Returns:
            A mask (R,).
        """
        drawn_ranks = {
            row: annotation.random_rank
            for row, annotation in annotations.items()
            if annotation.chosen_by == "random"
        }
        cutoff = max((rank for rank in drawn_ranks.values() if rank is not None), default=0)
        unranked_rows = np.array([row for row, rank in drawn_ranks.items() if rank is None], int)
        inferred_cutoff, positional_cutoff = self._infer_cutoffs(unranked_rows, len(annotations))
        ranks = self.get_ranks(rows)
        for index in np.flatnonzero(np.isin(rows, list(annotations))).tolist():
            recorded_rank = annotations[int(rows[index])].random_rank
            if recorded_rank is not None:
                ranks[index] = recorded_rank
        is_below = ranks < max(cutoff, inferred_cutoff)
        if positional_cutoff:
            is_below |= compute_positional_ranks(len(self._split))[rows] < positional_cutoff
        return is_below

    def _infer_cutoffs(self, rows: np.ndarray, annotation_count: int) -> tuple[int, int]:
        """Infers which order drew the random `rows` (R,) that record no rank.

        Returns:
            Their highest rank in this draw's order and in the positional order. Each is 0 unless
            that order drew them. A sample that the user drew matches neither.
        """
        if not len(rows):
            return 0, 0

        def is_mostly_annotated(cutoff: int, row_count: int) -> bool:
            """Returns whether the annotations can cover half of the posts below `cutoff`."""
            return cutoff * row_count <= 2 * annotation_count * RANK_LIMIT

        if self._is_legacy[rows].any():
            # Format 2 drew these rows, and a post that it never ranked says nothing of its cutoff.
            cutoff = int(self.get_ranks(rows[self._is_legacy[rows]]).max())
            if is_mostly_annotated(cutoff, int(self._is_legacy.sum())):
                return cutoff, 0
            return 0, 0
        cutoff = int(self.get_ranks(rows).max())
        # Format 2 may have drawn them from a bare store, or from another export of this table.
        row_count = len(self._split)
        positional_cutoff = int(compute_positional_ranks(row_count)[rows].max())
        if positional_cutoff < cutoff and is_mostly_annotated(positional_cutoff, row_count):
            return 0, positional_cutoff
        # The probability that an unrelated sample ranks this low does not depend on row_count.
        p_value = (cutoff / RANK_LIMIT) ** len(rows)
        if p_value < _MAX_P_VALUE or is_mostly_annotated(cutoff, row_count):
            return cutoff, 0
        return 0, 0
