"""A detector's input: one vector for each modality of each post."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.item import MODALITIES

# Indexed by a float16's bits. A lookup takes less than half as long as NumPy's conversion.
with np.errstate(invalid="ignore"):
    _FLOAT16_TO_FLOAT32 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


class Features(NamedTuple):
    """The vectors of N posts. Embeddings have unit norm, and an absent modality is zero.

    Attributes:
        image: The image vectors (N, Di), as an array or a LazyEmbeddingArray.
        text: The text vectors (N, Dt), likewise.
        present: A mask (N, 2) of each post's modalities.
    """

    image: Any
    text: Any
    present: np.ndarray

    def select_rows(self, rows: np.ndarray | slice) -> Features:
        """Returns the posts at `rows`. Lazy arrays are read into memory."""
        return Features(self.image[rows], self.text[rows], self.present[rows])

    def match_input_widths(self, widths: Sequence[int], source: str = "the embeddings") -> Features:
        """Adapts the posts to a model's inputs.

        Args:
            widths: The model's widths Di and Dt. A modality of width 0 becomes absent.
            source: Where the vectors come from, for the error message.

        Raises:
            UserError: If a modality that is present has another width.
        """
        present = self.present & (np.array(widths) > 0)
        arrays = [self.image, self.text]
        for modality, width in enumerate(widths):
            if present[:, modality].any():
                require_width(arrays[modality].shape[1], width, modality, source)
            else:
                arrays[modality] = np.broadcast_to(np.float32(0), (len(present), max(width, 1)))
        return Features(arrays[0], arrays[1], present)


def require_width(actual_width: int, expected_width: int, modality: int, source: str) -> None:
    """Raises UserError unless the vectors of `modality` in `source` have the training width."""
    if actual_width != expected_width:
        raise UserError(
            f"In {source}, {MODALITIES[modality]} vectors have {actual_width} values, but those of "
            f"the training posts have {expected_width}. Use the same encoder for both."
        )


def convert_vectors(
    raw_vectors: np.ndarray,
    is_present: np.ndarray,
    row_indices: np.ndarray,
    source: str,
    normalize: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Validates one modality's vectors and copies them to float32.

    Args:
        raw_vectors: Numbers (N, D) of any dtype.
        is_present: A mask (N,). The other rows become zero.
        row_indices: The index (N,) of each row in `source`, for the error message.
        source: Where the vectors come from, for the error message.
        normalize: Whether to L2-normalize each row.

    Returns:
        The vectors (N, D), and their norms (N,) before normalization.

    Raises:
        UserError: If a row that is present is not finite.
    """
    if getattr(raw_vectors, "dtype", None) == np.float16:
        vectors = _FLOAT16_TO_FLOAT32.take(raw_vectors.view(np.uint16))
    else:
        vectors = np.array(raw_vectors, np.float32)
    vectors[~is_present] = 0
    norms = np.sqrt(np.einsum("nd,nd->n", vectors, vectors))
    invalid_rows = row_indices[~np.isfinite(norms)]
    if len(invalid_rows):
        raise UserError(
            f"{source} has NaN or infinite values in rows {format_list(invalid_rows)} (counting "
            "from 0). Correct them, or mark them absent."
        )
    if normalize:
        vectors /= np.where(norms > 0, norms, 1)[:, None]
    return vectors, norms


def create_features(
    image: np.ndarray | None,
    text: np.ndarray | None,
    present: np.ndarray | None = None,
    normalize: bool = True,
) -> Features:
    """Validates arrays and converts them to Features. A row of zeros is an absent modality.

    Args:
        image: The image vectors (N, Di), or None if no post has an image.
        text: The text vectors (N, Dt), or None if no post has a caption.
        present: A mask (N, 2) of each post's modalities. None is all true.
        normalize: Whether to L2-normalize the vectors.
    """
    row_count = next(len(array) for array in (image, text) if array is not None)
    present = np.ones((row_count, 2), bool) if present is None else np.array(present, bool)
    arrays = []
    for modality, array in enumerate((image, text)):
        vectors, norms = convert_vectors(
            np.zeros((row_count, 1)) if array is None else array,
            is_present=present[:, modality],
            row_indices=np.arange(row_count),
            source=f"The {MODALITIES[modality]}",
            normalize=normalize,
        )
        present[:, modality] = norms > 0
        arrays.append(vectors)
    return Features(arrays[0], arrays[1], present)
