"""Assigns posts to stratified folds that keep near-duplicates, and groups, together."""

import logging
from typing import NamedTuple

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.store.connected_components import find_components, find_first_members
from unisafe_jax.store.features import Features
from unisafe_jax.store.near_duplicates import NEAR_DUPLICATE_COSINE, find_duplicate_groups

log = logging.getLogger(__name__)


class _Assignment(NamedTuple):
    """Each post's fold (N,), and each fold's count (F, C) of the classes that it must have."""

    fold_ids: np.ndarray
    required_counts: np.ndarray


def assign_folds(
    posts: Features,
    labels: np.ndarray,
    fold_count: int,
    group_ids: np.ndarray | None = None,
    needs_every_class: bool = True,
    duplicate_cache: dict[bool, np.ndarray] | None = None,
) -> np.ndarray:
    """Assigns folds from the posts alone, with no seed, so that different runs can be paired.

    Posts that are near-duplicates in either modality share a fold. If that unbalances the folds,
    only near-duplicates in both modalities do, and failing that, none.

    Args:
        posts: N posts, with the reference encoder's embeddings.
        labels: Class indices (N, T) of T tasks, or -1. Folds are stratified on all of them.
        fold_count: The number of folds F.
        group_ids: For each post (N,), the row of a post that must be in the same fold.
        needs_every_class: Whether each fold must have every class, or merely some posts.
        duplicate_cache: Keeps the results of `find_duplicate_groups` for these posts.

    Returns:
        Fold ids (N,).

    Raises:
        UserError: There are too few groups to give each fold the classes that it needs.
    """
    rows = np.arange(len(labels))
    group_ids = rows if group_ids is None else group_ids
    duplicate_cache = {} if duplicate_cache is None else duplicate_cache
    class_masks = np.transpose([task == k for task in labels.T for k in range(task.max() + 1)])
    required_masks = class_masks if needs_every_class else np.ones((len(rows), 1), bool)

    def assign_components(duplicate_ids: np.ndarray) -> _Assignment:
        targets = np.r_[find_first_members(duplicate_ids), group_ids]
        component_ids = find_components(np.r_[rows, rows], targets, len(rows))
        component_counts = _count_by_class(component_ids, class_masks)
        fold_ids = _assign_groups_greedily(component_counts, fold_count)[component_ids]
        return _Assignment(fold_ids, _count_by_class(fold_ids, required_masks, fold_count))

    baseline = None
    for match_both in (False, True):
        if match_both not in duplicate_cache:
            duplicate_cache[match_both] = find_duplicate_groups(posts, match_both)
        fold_ids, counts = assign_components(duplicate_cache[match_both])
        is_balanced = _has_half_of(counts, counts.mean(0))
        if not is_balanced:
            baseline = baseline or assign_components(rows)
            _check_group_count(baseline, group_ids, fold_count)
            # Large --group_by groups unbalance the folds by themselves.
            is_balanced = _has_half_of(counts, baseline.required_counts.min(0))
        if is_balanced:
            if match_both:
                _warn_of_grouping(fold_count, "only posts that match in both image and text")
            return fold_ids
    assert baseline
    _warn_of_grouping(fold_count, "no near-duplicates")
    return baseline.fold_ids


def _count_by_class(bin_ids: np.ndarray, class_masks: np.ndarray, min_bins: int = 0) -> np.ndarray:
    """Returns counts (bins, K) of the posts in each bin (N,) and class of `class_masks` (N, K)."""
    return np.transpose([np.bincount(bin_ids, mask, min_bins) for mask in class_masks.T])


def _assign_groups_greedily(class_counts: np.ndarray, fold_count: int) -> np.ndarray:
    """Gives each of G groups, largest first, to the fold that has least of its classes (G, K)."""
    fractions = class_counts / np.maximum(class_counts.sum(0), 1)
    shuffled = np.random.default_rng(0).permutation(len(class_counts))
    fold_fractions = np.zeros((fold_count, class_counts.shape[1]))
    fold_ids = np.zeros(len(class_counts), int)
    for group in shuffled[np.argsort(-class_counts.sum(1)[shuffled], kind="stable")]:
        fold_ids[group] = np.argmin(fold_fractions @ fractions[group])
        fold_fractions[fold_ids[group]] += fractions[group]
    return fold_ids


def _has_half_of(counts: np.ndarray, reference_counts: np.ndarray) -> bool:
    """Returns whether every fold has at least half the reference count, and 1, of each class."""
    return bool((counts >= np.maximum(1, reference_counts // 2)).all())


def _check_group_count(baseline: _Assignment, group_ids: np.ndarray, fold_count: int) -> None:
    if not baseline.required_counts.all():
        raise UserError(
            f"--group_by leaves too few groups ({len(np.unique(group_ids))}) for {fold_count} "
            "folds that each have both classes. Reduce --folds, or use another column."
        )


def _warn_of_grouping(fold_count: int, grouped_posts: str) -> None:
    log.warning(
        "Grouping all near-duplicates (cosine > %s) would unbalance --folds=%d, so %s are kept in "
        "the same fold. The cross-validated AUROC may be optimistic.",
        NEAR_DUPLICATE_COSINE,
        fold_count,
        grouped_posts,
    )
