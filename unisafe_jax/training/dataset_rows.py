"""Lays out the rows of a task group: the first store's posts, their folds, and added posts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.features import Features
from unisafe_jax.store.near_duplicates import create_reference_pools
from unisafe_jax.store.split import Split
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.folds import assign_folds
from unisafe_jax.training.groups import compute_group_ids
from unisafe_jax.training.leakage import find_related_folds
from unisafe_jax.training.task_selection import LabelledSplit, TaskGroup

log = logging.getLogger(__name__)
# The fold_id of a row that no fold holds out.
NO_FOLD = -1


@dataclass(frozen=True, eq=False)
class DatasetRows:
    """The N rows that the tasks of one group share.

    Fold k trains on the rows with `fold_ids != k`, and validates on those with `fold_ids == k` and
    `is_validation`. A dev split is the case of one fold: its rows have the fold_id 0, and the
    training rows have NO_FOLD.

    Attributes:
        splits: Each split that supplies rows, with its role, `train` or `dev`.
        validation_splits: The splits of the validation rows, in row order.
        features: The embeddings, which are read from disk when they are indexed.
        labels: (N, T), a column for each task.
        fold_ids: (N,).
        is_validation: (N,). It is false for added posts and for oversampled copies.
    """

    splits: list[tuple[Split, str]]
    validation_splits: list[Split]
    features: Features
    labels: np.ndarray
    fold_ids: np.ndarray
    is_validation: np.ndarray

    @property
    def fold_count(self) -> int:
        return int(self.fold_ids.max()) + 1

    @property
    def is_train(self) -> np.ndarray:
        """A mask (N,) of the rows that at least one fold trains on."""
        return self.fold_ids != 0 if self.fold_count == 1 else np.ones(len(self.fold_ids), bool)

    def select_features(self, mask: np.ndarray) -> Features:
        """Returns the rows where `mask` (N,) is true, without reading their embeddings."""
        image, text, present = self.features
        return Features(image.select_rows(mask), text.select_rows(mask), present[mask])


class _RowBlock(NamedTuple):
    """Consecutive rows that come from one split."""

    posts: LabelledSplit
    fold_ids: np.ndarray
    is_validation: bool


class RowBuilder:
    """Builds the rows of each task group, and reuses the near-duplicate search between groups.

    Args:
        config: Supplies --folds and --group_by.
        widths: The image and text widths of the heads. A modality of width 0 counts as absent.
    """

    def __init__(self, config: TrainConfig, widths: tuple[int, int]) -> None:
        self._config = config
        self._widths = widths
        self._duplicate_caches: dict[tuple[tuple[str, bytes], ...], dict[bool, np.ndarray]] = {}

    def build_rows(self, group: TaskGroup) -> DatasetRows:
        """Returns the first store's training rows, the added rows, and then any dev rows."""
        if self._config.folds:
            train_blocks = self._assign_folds(group)
            dev_blocks = []
        else:
            *train_splits, dev_split = group.splits
            train_blocks = _create_blocks(train_splits, NO_FOLD, is_validation=False)
            dev_blocks = _create_blocks([dev_split], fold_id=0, is_validation=True)
        added_blocks = self._select_added_rows(group, train_blocks)
        # Without oversampling, a small first store would be lost among many added posts.
        copy_count = _count_rows(added_blocks) // max(_count_rows(train_blocks), 1)
        copies = [block._replace(is_validation=False) for block in train_blocks] * copy_count

        blocks = train_blocks + added_blocks + copies + dev_blocks
        roles = [(train_blocks, "train"), (dev_blocks, "dev"), (added_blocks, "train")]
        return DatasetRows(
            splits=[(block.posts.split, role) for blocks, role in roles for block in blocks],
            validation_splits=[block.posts.split for block in blocks if block.is_validation],
            features=ConcatDataset([block.posts.split for block in blocks], self._widths).features,
            labels=np.concatenate([block.posts.labels for block in blocks]),
            fold_ids=np.concatenate([block.fold_ids for block in blocks]),
            is_validation=np.concatenate(
                [np.full(len(block.fold_ids), block.is_validation) for block in blocks]
            ),
        )

    def _assign_folds(self, group: TaskGroup) -> list[_RowBlock]:
        blocks = _create_blocks(group.splits, NO_FOLD, is_validation=True)
        splits = [block.posts.split for block in blocks]
        group_by = self._config.group_by
        row_key = tuple((s.name, s.get_file_indices(np.arange(len(s))).tobytes()) for s in splits)
        fold_ids = assign_folds(
            _create_reference_features(splits),
            np.concatenate([block.posts.labels for block in blocks]),
            self._config.folds,
            group_ids=compute_group_ids(splits, group_by) if group_by else None,
            needs_every_class=all(task.needs_every_class_per_fold for task in group.tasks),
            duplicate_cache=self._duplicate_caches.setdefault(row_key, {}),
        )
        block_fold_ids = np.split(
            fold_ids, np.cumsum([len(split) for split in splits[:-1]], dtype=int)
        )
        return [
            block._replace(fold_ids=ids) for block, ids in zip(blocks, block_fold_ids, strict=True)
        ]

    def _select_added_rows(
        self, group: TaskGroup, train_blocks: Sequence[_RowBlock]
    ) -> list[_RowBlock]:
        """Under cross-validation, an added post gets the fold_id of its near-duplicates and group
        members, so that fold never trains on it. It is left out if they span several folds."""
        blocks = []
        for block in _create_blocks(group.added_splits, NO_FOLD, is_validation=False):
            split = block.posts.split
            related_folds = block.fold_ids[:, None]
            if self._config.folds:
                related_folds = find_related_folds(
                    [train_block.posts.split for train_block in train_blocks],
                    np.concatenate([train_block.fold_ids for train_block in train_blocks]),
                    split,
                    self._config.group_by,
                )
            fold_ids = related_folds.max(1)
            is_safe = ((related_folds == NO_FOLD) | (related_folds == fold_ids[:, None])).all(1)
            if count := np.count_nonzero(~is_safe):
                log.info(
                    "%s: %d posts match posts of several folds; left out.", split.directory, count
                )
            is_kept = is_safe & ConcatDataset([split], self._widths).features.present.any(1)
            labels = " or ".join(task.description for task in group.tasks)
            log.info("%s adds %d posts with %s.", split.directory, is_kept.sum(), labels)
            if is_kept.any():
                blocks.append(_RowBlock(block.posts.select_rows(is_kept), fold_ids[is_kept], False))
        return blocks


def _create_blocks(
    splits: Sequence[LabelledSplit], fold_id: int, is_validation: bool
) -> list[_RowBlock]:
    """Returns a block of the labelled posts of each split that has any."""
    labelled_splits = [split.drop_unlabelled() for split in splits if split.is_labelled.any()]
    return [
        _RowBlock(posts, np.full(len(posts.labels), fold_id), is_validation)
        for posts in labelled_splits
    ]


def _count_rows(blocks: Sequence[_RowBlock]) -> int:
    return sum(len(block.fold_ids) for block in blocks)


def _create_reference_features(splits: Sequence[Split]) -> Features:
    """Returns the embeddings that define near-duplicates, in the first split's modalities."""
    (reference,) = create_reference_pools(splits)
    first_split = reference.splits[0]
    widths = np.where(first_split.present.any(0), first_split.widths, 0).tolist()
    return ConcatDataset(reference.splits, widths).features
