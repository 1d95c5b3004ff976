"""An immutable view of one split of a store, which reads from disk on demand.

A `modality` argument is 0 for images and 1 for captions.
"""

import copy
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.posts.unicode_normalization import infer_trained_scripts
from unisafe_jax.store.features import Features, convert_vectors
from unisafe_jax.store.split_files import (
    LABELS_FILE,
    REEXPORT_HINT,
    SplitFiles,
    map_array,
)

KEYS_FILE = "keys.npy"
KEY_BYTES = 16
ROWS_IN_MEMORY = 8192
ALL_COLUMNS = (slice(None),)
_MAX_SAMPLED_CAPTIONS = 20_000
_SQUARED_NORM_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Split:
    """N posts of a split, with a choice of encoders. `Store.open_split` creates one.

    Attributes:
        files: The split's files.
        labels: The int8 labels (N,), with UNLABELLED for a post without one. None if none has one.
        is_model_selected: A mask (N,) of the labelled posts that are not a random sample.
        encoder_columns: For each modality, the columns of each encoder's vector to read.
        file_indices: The row (N,) of each post in `files`. None selects every row.
    """

    files: SplitFiles
    labels: np.ndarray | None
    is_model_selected: np.ndarray
    encoder_columns: Sequence[Sequence[slice]] = (ALL_COLUMNS, ALL_COLUMNS)
    file_indices: np.ndarray | None = None

    def __len__(self) -> int:
        return self.files.row_count if self.file_indices is None else len(self.file_indices)

    @property
    def directory(self) -> Path:
        return self.files.directory

    @property
    def name(self) -> str:
        return self.files.directory.name

    @property
    def has_segment_metadata(self) -> bool:
        """Whether the export recorded which posts have segments. Format 1 did not."""
        return not self.files.is_format1

    # Views.

    def select_rows(self, rows: np.ndarray) -> Split:
        """Returns a view of the posts at the indices `rows` (R,)."""
        return replace(
            self,
            labels=None if self.labels is None else self.labels[rows],
            is_model_selected=self.is_model_selected[rows],
            file_indices=self.get_file_indices(rows),
        )

    def select_columns(self, columns: slice) -> Split:
        """Returns a view that reads `columns` of the stored vectors of each modality."""
        return replace(self, encoder_columns=([columns], [columns]))

    def with_labels(self, labels: np.ndarray | None) -> Split:
        """Returns a view of the same posts with other `labels` (N,)."""
        # Unlike `replace`, a copy keeps the cached properties, none of which depends on labels.
        view = copy.copy(self)
        object.__setattr__(view, "labels", labels)
        return view

    def get_file_indices(self, rows: Any) -> Any:
        """Converts an index, an index array or a slice of this view to rows of its files."""
        return rows if self.file_indices is None else self.file_indices[rows]

    # Labels.

    def drop_unlabelled(self) -> Split:
        """Returns a view of the labelled posts, or this view if `labels` is None.

        Raises:
            UserError: If every label is UNLABELLED.
        """
        if self.labels is None or UNLABELLED not in self.labels:
            return self
        rows = np.flatnonzero(self.labels != UNLABELLED)
        if not len(rows):
            raise UserError(f"No post of {self.directory} has a label.")
        return self.select_rows(rows)

    def require_labels(self) -> np.ndarray:
        """Returns `labels` (N,), or raises UserError if they are None."""
        if self.labels is None:
            raise UserError(
                f"The split {self.name} has no labels ({self.directory / LABELS_FILE} is absent)."
            )
        return self.labels

    def has_both_classes(self) -> bool:
        """Returns whether the labels include both 0 and 1."""
        labels = self.require_labels()
        return 0 in labels and 1 in labels

    # Vectors.

    @property
    def image(self) -> np.ndarray | None:
        """The whole of image.npy, regardless of this view's rows and columns."""
        return self.files.vectors[0]

    @property
    def text(self) -> np.ndarray | None:
        """The whole of text.npy, regardless of this view's rows and columns."""
        return self.files.vectors[1]

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The widths Di and Dt of the selected columns. 0 for a modality without a file."""
        return tuple(
            0 if array is None else sum(array[:0, columns].shape[1] for columns in slices)
            for array, slices in zip(self.files.vectors, self.encoder_columns, strict=True)
        )

    def read_stored_vectors(self, modality: int, rows: np.ndarray | int) -> np.ndarray:
        """Returns the unconverted vectors (R, D) at `rows` (R,) of a modality that has a file."""
        array = self.files.vectors[modality]
        assert array is not None, f"{self.directory} has no {MODALITIES[modality]}.npy."
        file_indices = self.get_file_indices(rows)
        blocks = [array[file_indices, columns] for columns in self.encoder_columns[modality]]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def read_vectors(self, modality: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Reads and validates one modality's vectors at `rows` (R,).

        Returns:
            The float32 vectors (R, max(D, 1)), and a mask (R,) of the posts that have the modality.
            The other posts' vectors are zero. Embeddings are L2-normalized.

        Raises:
            UserError: If a vector is not finite, or an exported vector does not have unit norm.
        """
        if not self.widths[modality]:
            return np.zeros((len(rows), 1), np.float32), np.zeros(len(rows), bool)
        file_indices = self.get_file_indices(rows)
        is_present = self.files.present[file_indices, modality]
        source = f"{self.directory}/{MODALITIES[modality]}.npy"
        normalize = self.files.content_kind != "probabilities"
        vectors, norms = convert_vectors(
            self.read_stored_vectors(modality, rows), is_present, file_indices, source, normalize
        )
        if self.files.content_kind == "exported":
            encoder_count = len(self.encoder_columns[modality])
            is_damaged = is_present & (abs(norms**2 - encoder_count) > _SQUARED_NORM_TOLERANCE)
            if is_damaged.any():
                raise UserError(
                    f"{source} is damaged: rows {format_list(file_indices[is_damaged])} (counting "
                    f"from 0) are not unit vectors. {REEXPORT_HINT}"
                )
        return vectors, norms > 0

    def read_features(self, rows: np.ndarray | None = None) -> Features:
        """Returns both modalities of the posts at `rows` (R,), by default of all posts."""
        rows = np.arange(len(self)) if rows is None else rows
        image, has_image = self.read_vectors(0, rows)
        text, has_text = self.read_vectors(1, rows)
        return Features(image, text, np.c_[has_image, has_text])

    @cached_property
    def present(self) -> np.ndarray:
        """A mask (N, 2): whether each post has an image vector, and a text vector.

        The first access reads and validates every vector.
        """
        return np.concatenate(
            [self.read_features(rows).present for rows in create_row_blocks(len(self))]
        )

    # Records.

    def read_record(self, row: int) -> dict[str, Any]:
        """Returns a post's `id`, `text`, extra `columns` and, if it has any, its `notes`."""
        return self.files.read_record(self.get_file_indices(row))

    def iter_records(self, rows: np.ndarray | None = None) -> Iterator[dict[str, Any]]:
        """Yields the record of each post at `rows` (R,), by default of all posts."""
        rows = np.arange(len(self)) if rows is None else rows
        return self.files.iter_records(self.get_file_indices(rows))

    def read_image_paths(self, row: int) -> list[Path]:
        """Returns the paths that a post's image files had at export. Inline images have none."""
        return self.files.read_image_paths(int(self.get_file_indices(row)))

    def has_column(self, name: str) -> bool:
        """Returns whether any post has the extra column `name`. A JSON row can omit a column."""
        key = normalize_column_name(name)
        return any(key in record["columns"] for record in self.iter_records())

    def read_cells(self, name: str) -> Iterator[str]:
        """Yields each post's cell of the extra column `name`, or else an empty string."""
        key = normalize_column_name(name)
        return (record["columns"].get(key, "") for record in self.iter_records())

    def read_required_cells(self, name: str, flag: str) -> Iterator[str]:
        """As `read_cells`, but raises a UserError that names `flag` if no post has the column."""
        if self.has_column(name):
            return self.read_cells(name)
        names = dict.fromkeys(key for record in self.iter_records() for key in record["columns"])
        choices = format_list(names, 30) or "none, as its table had no extra columns"
        raise UserError(
            f"--{flag}={name} is not a column of {self.directory}. Available columns: {choices}."
        )

    # Content identity.

    @cached_property
    def keys(self) -> np.ndarray | None:
        """The content keys (N, 2, KEY_BYTES) of the images and captions, zero where absent.

        None if keys.npy is absent, as in a bare store, or has another shape.
        """
        keys = map_array(self.directory / KEYS_FILE)
        if keys is None or keys.shape != (self.files.row_count, 2, KEY_BYTES):
            return None
        return keys[self.get_file_indices(slice(None))]

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """A uint64 hash (N, 2) of each image and caption, or of each bare vector; 0 if absent."""
        if self.keys is not None:
            return self.keys[..., :8].copy().view("<u8")[..., 0]
        hashes = np.zeros((len(self), 2), np.uint64)
        if self.files.content_kind == "bare":
            for row, modality in np.argwhere(self.present).tolist():
                digest = hashlib.sha256(
                    b"%d" % modality + self.read_stored_vectors(modality, row).tobytes()
                )
                hashes[row, modality] = int.from_bytes(digest.digest()[:8])
        return hashes

    @property
    def fingerprint(self) -> str:
        """A digest of the vectors and labels, which identifies them under any path."""
        return self.compute_fingerprint(self.labels)

    def compute_fingerprint(self, labels: np.ndarray | None) -> str:
        """Returns a digest of the vectors and of `labels`, which are int8 with one row per post."""
        digest = self._vector_digest.copy()
        if labels is not None:
            digest.update(labels.tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def _vector_digest(self) -> hashlib._Hash:
        present = self.files.present[self.get_file_indices(slice(None))]
        digest = hashlib.sha256(np.ascontiguousarray(present).data)
        for modality in np.flatnonzero(self.widths).tolist():
            for rows in create_row_blocks(len(self)):
                digest.update(np.ascontiguousarray(self.read_stored_vectors(modality, rows)).data)
        return digest


def create_row_blocks(row_count: int) -> list[np.ndarray]:
    """Splits the indices below `row_count` into blocks whose vectors fit in memory."""
    return split_into_chunks(np.arange(row_count), ROWS_IN_MEMORY)


def find_exact_duplicates(hashes: np.ndarray, reference_hashes: np.ndarray) -> np.ndarray:
    """Finds the posts whose image and caption all occur in a single reference post.

    Args:
        hashes: The `content_hashes` (N, 2) of the posts to test. An empty post matches nothing.
        reference_hashes: Those (M, 2) of the reference posts.

    Returns:
        A mask (N,).
    """
    # An absent modality has the hash 0, so the XOR of a one-modality post is that modality's hash.
    post_hashes = hashes[:, 0] ^ hashes[:, 1]
    reference_post_hashes = reference_hashes[:, 0] ^ reference_hashes[:, 1]
    return (post_hashes != 0) & np.isin(post_hashes, np.c_[reference_hashes, reference_post_hashes])


def find_trained_scripts(splits: Sequence[Split]) -> list[str]:
    """Returns the Unicode scripts that a model learns from `splits`, from a sample of captions."""
    return infer_trained_scripts(
        split.read_record(row)["text"]
        for split in splits
        for row in range(0, len(split), math.ceil(len(split) / _MAX_SAMPLED_CAPTIONS))
    )
