"""Keeps added stores from leaking the first store's held-out posts into training."""

import logging
from collections.abc import Sequence

import numpy as np

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.store.near_duplicates import (
    create_reference_pools,
    find_near_duplicates,
    find_reference_encoder,
)
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store, open_store
from unisafe_jax.training.groups import is_rounded_id, normalize_group, read_groups

log = logging.getLogger(__name__)
_MAX_DUPLICATES = 16
# A substitute encoder that matches more of an added store than this cannot tell posts apart.
_MAX_SUBSTITUTE_MATCH_RATE = 0.5


def exclude_held_out_posts(
    store: Store, training_splits: Sequence[Split], added: Sequence[Split], group_by: str
) -> list[Split]:
    """Removes the added posts that duplicate a held-out post or share its group.

    Every split of `store` that does not train is held out. Its labels are never opened.

    Args:
        store: The first store, with all its encoders.
        training_splits: The splits of `store` that train.
        added: Splits of the other stores.
        group_by: The column of --group_by, or an empty string.

    Returns:
        The remaining rows of each added split that has any.
    """
    if not added:
        return []
    training_names = {split.name for split in training_splits}
    held_out = [
        store.open_split_without_labels(name)
        for name in store.split_names
        if name not in training_names
    ]
    _check_substitute_encoder(store, [*training_splits, *held_out], added)
    if group_by:
        _check_group_column(training_splits, held_out, added, group_by)
    remaining = []
    for split in added:
        is_leaked = np.zeros(len(split), bool)
        for held_out_split in held_out:
            fold_ids = np.zeros(len(held_out_split), int)
            column = group_by if held_out_split.has_column(group_by) else ""
            is_match = find_related_folds([held_out_split], fold_ids, split, column).max(1) >= 0
            if count := np.count_nonzero(is_match & ~is_leaked):
                log.info(
                    "%s: %d of %d posts are left out, as %s of posts in %s.",
                    split.directory,
                    count,
                    len(split),
                    "near-duplicates or group members" if column else "near-duplicates",
                    held_out_split.directory,
                )
            is_leaked |= is_match
        if is_leaked.all():
            log.warning("%s adds no posts: all of them match held-out posts.", split.directory)
        else:
            remaining.append(split.select_rows(np.flatnonzero(~is_leaked)))
    return remaining


def find_related_folds(
    splits: Sequence[Split], fold_ids: np.ndarray, added: Split, group_by: str
) -> np.ndarray:
    """Finds the folds in which each added post has a near-duplicate or a member of its group.

    Args:
        splits: N posts of the first store.
        fold_ids: The fold (N,) of each of these posts.
        added: A posts of another store.
        group_by: The column of --group_by, or an empty string.

    Returns:
        Fold ids (A, K), with repeats, and padded with -1.
    """
    corpus, queries = create_reference_pools(splits, [added])
    related_folds = []
    for modality in (0, 1):
        rows = find_near_duplicates(
            queries.features, corpus.features, modality, _MAX_DUPLICATES
        ).rows
        related_folds.append(np.where(rows >= 0, fold_ids[rows], -1))
    if group_by:
        fold_by_group = dict(zip(read_groups(splits, group_by), fold_ids.tolist(), strict=True))
        fold_by_group.pop("", None)
        groups = map(normalize_group, added.read_cells(group_by))
        related_folds.append(np.array([fold_by_group.get(group, -1) for group in groups]))
    return np.column_stack(related_folds)


def _check_substitute_encoder(
    store: Store, splits: Sequence[Split], added: Sequence[Split]
) -> None:
    """Reports each added store that lacks the first encoder, and refuses it if the shared encoder
    that substitutes for it matches most of its posts."""
    for path in dict.fromkeys(split.directory.parent for split in added):
        first_encoder = find_reference_encoder([store])
        substitute = find_reference_encoder([store, open_store(path)])
        if substitute == first_encoder:
            continue
        fold_ids = np.zeros(sum(map(len, splits)), int)
        is_match = np.concatenate(
            [
                find_related_folds(splits, fold_ids, split, "").max(1) >= 0
                for split in added
                if split.directory.parent == path
            ]
        )
        cause = f"{path} lacks {first_encoder}, which defines near-duplicates in {store.path}"
        if is_match.mean() > _MAX_SUBSTITUTE_MATCH_RATE:
            raise UserError(
                f"{cause}, and under the shared encoder {substitute}, {is_match.sum()} of its "
                f"{len(is_match)} posts count as near-duplicates. Export it with {first_encoder} "
                "too, which keeps its other vectors."
            )
        log.warning("%s. Its posts are compared with %s instead.", cause, substitute)


def _check_group_column(
    training_splits: Sequence[Split], held_out: Sequence[Split], added: Sequence[Split], column: str
) -> None:
    for split in added:
        if not split.has_column(column):
            raise UserError(
                f"{split.directory}, in an additional training store, has no column {column}, "
                "which --group_by requires. Add the column to its table, empty for posts without "
                "a group, and export it again."
            )
    for split in (*training_splits, *held_out, *added):
        if cell := next(filter(is_rounded_id, split.read_cells(column)), None):
            raise UserError(
                f"--group_by={column}: {split.directory} has the value {quote_truncated(cell)}, "
                "a number that has lost digits, so it cannot be matched across stores. Save the "
                "column as text, and export again."
            )
    if names := [split.name for split in held_out if not split.has_column(column)]:
        log.warning(
            "--group_by=%s is missing from the held-out splits %s, so only their near-duplicates "
            "are left out of the added stores.",
            column,
            format_list(names),
        )
