"""The interface between a run's models and the code that evaluates or serves them.

Shapes: S seeds, F folds and N posts. Logits have `Detector.logit_shape` as further axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from unisafe_jax.records import Record
from unisafe_jax.runs.result_table import ResultTable
from unisafe_jax.store.features import Features

# By regime, whether the model may read the image and the text. `both` masks nothing, so it also
# scores posts that have only one modality.
REGIMES = {"both": (True, True), "image": (True, False), "text": (False, True)}


def get_regime_indices(present: np.ndarray) -> np.ndarray:
    """Maps present (..., 2) to 0 for both modalities, 1 for image, 2 for text, -1 for neither."""
    has_image = present[..., 0]
    has_text = present[..., 1]
    return np.select([has_image & has_text, has_image, has_text], [0, 1, 2], -1)


class Detector(ABC):
    """Computes the logits of one variant of a run.

    Attributes:
        title: The name that tables show.
        seeds: The S seeds of its ensemble.
        widths: The widths of the image and text features that it was trained on.
        reads: A mask (2,) of the modalities that it reads and was trained on.
        regimes: The names of the regimes all of whose modalities it reads.
        gives_probabilities: Whether its uncalibrated outputs are probabilities that scores report.
        logit_shape: The shape of one post's logits: () for the main label, (K,) for a category.
    """

    gives_probabilities = False
    logit_shape: tuple[int, ...] = ()

    def __init__(
        self, title: str, seeds: Sequence[int], reads: Sequence[bool], widths: Sequence[int]
    ) -> None:
        self.title = title
        self.seeds = tuple(seeds)
        self.widths = widths
        self.reads = np.logical_and(reads, widths)
        self.regimes = [
            regime for regime, modalities in REGIMES.items() if (self.reads >= modalities).all()
        ]

    def compute_logits(self, posts: Features, regime: str = "both") -> np.ndarray:
        """Returns logits (S, N). NaN for a post with no modality that it reads in `regime`."""
        return self.compute_regime_logits(posts, [regime])[0]

    def compute_regime_logits(self, posts: Features, regimes: Sequence[str]) -> list[np.ndarray]:
        """Returns `compute_logits` for each regime, from one forward pass where possible."""
        return [logits.mean(1) for logits in self.compute_fold_logits(posts, regimes)]

    def mask_modalities(self, posts: Features, regime: str = "both") -> Features:
        """Returns `posts` with only the modalities that it reads in `regime` marked as present."""
        posts = posts.match_input_widths(self.widths)
        return posts._replace(present=posts.present & REGIMES[regime] & self.reads)

    @abstractmethod
    def compute_fold_logits(self, posts: Features, regimes: Sequence[str]) -> list[np.ndarray]:
        """Returns logits (S, F, N) for each regime. Without cross-validation, F is 1."""

    def compute_projections(self, posts: Features) -> np.ndarray | None:
        """Projects the images and texts of `posts` into their shared space.

        Args:
            posts: N posts, as returned by `mask_modalities`.

        Returns:
            The vectors (N, 2, D), or None if the model has no shared space.
        """
        return None


class LearningCurves(NamedTuple):
    """The training history of one variant.

    Attributes:
        variant: The variant's name.
        metrics: By metric name, its values (epochs, models).
    """

    variant: str
    metrics: dict[str, np.ndarray]


class ModelCollection(Protocol):
    """All variants of a run: either heads on frozen embeddings, or a fine-tuned ensemble.

    Attributes:
        takes_embeddings: Whether it scores exported embeddings. If not, it computes its features
            from raw posts, and no export can supply them.
    """

    takes_embeddings: bool

    def create_detector(self, variant: str) -> Detector:
        """Returns the detector of a variant of any task."""

    def to_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns its manifest entries and its checkpoint arrays."""

    def get_summary_fields(self) -> dict[str, str]:
        """Returns values, by label, for the summary at the top of the report."""

    def build_training_tables(self) -> dict[str, ResultTable]:
        """Returns the report's tables about training, by name."""

    def load_learning_curves(self) -> list[LearningCurves]:
        """Returns the curves that the report plots."""

    def build_result_tables(self, records: Sequence[Record]) -> dict[str, ResultTable]:
        """Returns the tables of the method's paper, from a split's metric records.

        They replace the report's default tables of the same names.
        """
