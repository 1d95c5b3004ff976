"""Concatenates splits into one dataset, whose vectors stay on disk until they are indexed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from unisafe_jax.store.features import Features, require_width
from unisafe_jax.store.split import Split


class ConcatDataset:
    """The N posts of several splits, with consecutive row indices.

    Args:
        splits: The splits, in row order.
        widths: A model's input widths Di and Dt. A modality of width 0 counts as absent.

    Attributes:
        offsets: The first row of each split, followed by N.
    """

    def __init__(self, splits: Sequence[Split], widths: Sequence[int]) -> None:
        self.splits = splits
        self.widths = widths
        self.offsets = np.cumsum([0, *map(len, splits)])

    @cached_property
    def labels(self) -> np.ndarray:
        """The labels (N,). Every split must have labels."""
        return np.concatenate([split.require_labels() for split in self.splits])

    @cached_property
    def features(self) -> Features:
        """The posts, as lazy arrays. Raises UserError if a split's vectors have another width."""
        masks = [split.present & (np.array(self.widths) > 0) for split in self.splits]
        for split, present in zip(self.splits, masks, strict=True):
            for modality in np.flatnonzero(present.any(0)).tolist():
                require_width(
                    split.widths[modality], self.widths[modality], modality, str(split.directory)
                )
        rows = np.arange(self.offsets[-1])
        image, text = (LazyEmbeddingArray(self, modality, rows) for modality in (0, 1))
        return Features(image, text, np.concatenate(masks))

    def locate_row(self, row: int) -> tuple[Split, int]:
        """Returns the split that contains `row`, and the row's index in that split."""
        split_index = int(np.searchsorted(self.offsets, row, "right")) - 1
        return self.splits[split_index], int(row - self.offsets[split_index])

    def read_record(self, row: int) -> dict[str, Any]:
        """Returns a post's record, with the name of its `split` added."""
        split, split_row = self.locate_row(row)
        return split.read_record(split_row) | {"split": split.name}

    def read_id(self, row: int) -> str:
        """Returns a post's id."""
        return str(self.read_record(row)["id"])

    def read_vectors(self, modality: int, rows: np.ndarray) -> np.ndarray:
        """Returns a modality's float32 vectors (R, max(D, 1)) at `rows` (R,), zero where absent."""
        width = self.widths[modality]
        vectors = np.zeros((len(rows), max(width, 1)), np.float32)
        for split, offset in zip(self.splits, self.offsets[:-1], strict=True):
            if not width or split.widths[modality] != width:
                continue
            is_in_split = (offset <= rows) & (rows < offset + len(split))
            split_vectors, _ = split.read_vectors(modality, rows[is_in_split] - offset)
            if is_in_split.all():  # This avoids a copy.
                return split_vectors
            vectors[is_in_split] = split_vectors
        return vectors


@dataclass(frozen=True)
class LazyEmbeddingArray:
    """A float32 array (N, D) that may not fit in memory. Indexing it reads rows from disk.

    Attributes:
        dataset: The source of the vectors.
        modality: 0 for images, 1 for captions.
        rows: The rows (N,) of `dataset` that it covers.
    """

    dataset: ConcatDataset
    modality: int
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), max(self.dataset.widths[self.modality], 1)

    @property
    def nbytes(self) -> int:
        return np.float32().itemsize * self.shape[0] * self.shape[1]

    def __getitem__(self, index: np.ndarray | slice) -> np.ndarray:
        rows = self.rows[index]
        return self.dataset.read_vectors(self.modality, rows.ravel()).reshape(
            *rows.shape, self.shape[1]
        )

    def select_rows(self, index: np.ndarray) -> LazyEmbeddingArray:
        """Returns the rows that `index` selects, without reading them."""
        return replace(self, rows=self.rows[index])
