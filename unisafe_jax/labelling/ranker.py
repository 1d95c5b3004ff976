"""A linear model that ranks a pool's posts by how likely they are to be hateful."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.split import create_row_blocks

_BACKGROUND_POST_COUNT = 500
_MAX_POSTS_PER_CLASS = 1500
_RIDGE_PENALTY = 0.06
_MIN_VARIANCE = 1e-4


class RidgeRanker:
    """Ridge regression on the concatenated image and text vectors, of total width D.

    A few random posts form the background, which standardizes the inputs. Where hate is rare they
    are nearly all benign, so the unlabelled ones also serve as negatives.

    Args:
        dataset: The N posts to rank.
        random_order: A random permutation (N,) of their rows.
        encoder_widths: The width of each encoder's vector, for images and then for captions.
        prompt_directions: The store's directions (K, Di) from benign to harmful prompts, or None.
    """

    def __init__(
        self,
        dataset: ConcatDataset,
        random_order: np.ndarray,
        encoder_widths: Sequence[int],
        prompt_directions: np.ndarray | None,
    ) -> None:
        self._dataset = dataset
        self._random_order = random_order
        self._prompt_directions = prompt_directions
        self._background_rows = random_order[-_BACKGROUND_POST_COUNT:]
        self._means = [
            _average_present_vectors(dataset.read_vectors(modality, self._background_rows))
            for modality in (0, 1)
        ]
        # Scale each encoder's columns to a total variance of 1, so that encoders weigh equally.
        variances = self._read_centred_vectors(self._background_rows).var(0)
        encoder_scales = [
            max(encoder_variances.sum(), _MIN_VARIANCE) ** -0.5
            for encoder_variances in np.split(variances, np.cumsum(encoder_widths)[:-1])
        ]
        self._scales = np.repeat(encoder_scales, encoder_widths)

    def compute_scores(self, labels: np.ndarray) -> np.ndarray:
        """Fits the model to `labels` (N,), and returns scores (N,) that are higher for hate."""
        has_positive = (labels == 1).any()
        weights = self._fit_weights(labels) if has_positive else self._get_zero_shot_weights()
        modality_weights = np.split(weights.astype(np.float32), [len(self._means[0])])

        def score_block(rows: np.ndarray) -> np.ndarray:
            scores = np.zeros(len(rows))
            for modality, direction in enumerate(modality_weights):
                projections = self._dataset.read_vectors(modality, rows) @ direction
                # An absent modality is a zero vector, and must contribute nothing.
                centred_projections = projections - self._means[modality] @ direction
                scores += np.where(projections != 0, centred_projections, 0)
            return scores

        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            return np.concatenate(list(executor.map(score_block, create_row_blocks(len(labels)))))

    def _read_centred_vectors(self, rows: np.ndarray) -> np.ndarray:
        """Returns the inputs (R, D) minus the background mean. An absent modality stays zero."""
        blocks = []
        for modality, mean in enumerate(self._means):
            vectors = self._dataset.read_vectors(modality, rows)
            blocks.append(vectors - mean * vectors.any(1)[:, None])
        return np.hstack(blocks)

    def _fit_weights(self, labels: np.ndarray) -> np.ndarray:
        """Returns the weights (D,) of a class-balanced ridge regression, solved in dual form."""
        shuffled_labels = labels[self._random_order]
        rows_by_class = [
            self._random_order[shuffled_labels == label][:_MAX_POSTS_PER_CLASS] for label in (0, 1)
        ]
        assumed_negatives = self._background_rows[labels[self._background_rows] == UNLABELLED]
        rows = np.concatenate([*rows_by_class, assumed_negatives])
        is_positive = labels[rows] == 1
        sqrt_weights = np.sqrt(np.where(is_positive, 0.5 / is_positive.sum(), 0.5 / len(rows)))
        inputs = self._read_centred_vectors(rows) * self._scales * sqrt_weights[:, None]
        targets = (2 * is_positive - 1) * sqrt_weights
        gram_matrix = inputs @ inputs.T + _RIDGE_PENALTY * np.eye(len(inputs))
        return self._scales * (np.linalg.solve(gram_matrix, targets) @ inputs)

    def _get_zero_shot_weights(self) -> np.ndarray:
        """Returns CLIP's mean prompt direction as weights (D,), or zeros if there is none."""
        modality_weights = [np.zeros(len(mean)) for mean in self._means]
        if self._prompt_directions is not None:
            direction = self._prompt_directions.mean(0)
            for weights in modality_weights:
                if len(weights) >= len(direction):
                    weights[: len(direction)] = direction
        return np.concatenate(modality_weights)


def _average_present_vectors(vectors: np.ndarray) -> np.ndarray:
    """Returns the mean of the nonzero rows of `vectors`, or zeros if there are none."""
    is_present = vectors.any(1)
    return vectors[is_present].sum(0) / max(is_present.sum(), 1)
