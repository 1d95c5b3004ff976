"""Selects the validation rows that represent real traffic, and so may fit the calibration.

Posts that a model selected for labelling are hateful far more often than random posts.
"""

import logging
from typing import NamedTuple

import numpy as np

from unisafe_jax.runs.decision_rules import BIASED_CALIBRATION_WARNING

log = logging.getLogger(__name__)
_MIN_POSTS_PER_CLASS = 10


class CalibrationSet(NamedTuple):
    """The rows that fit the calibration.

    Attributes:
        mask: (N,), over the validation rows.
        is_biased: Whether the mask includes model-selected rows.
        base_rate: If so, the smoothed positive rate of the random rows, when there are enough.
    """

    mask: np.ndarray
    is_biased: bool = False
    base_rate: float | None = None


def select_calibration_rows(labels: np.ndarray, is_model_selected: np.ndarray) -> CalibrationSet:
    """Selects the random rows, plus the model-selected rows of a class that has too few of those.

    Args:
        labels: The labels (N,) of the validation rows. They are binary if any is model-selected.
        is_model_selected: A mask (N,) of the rows that were not sampled at random.
    """
    is_random = ~is_model_selected
    if is_random.all():
        return CalibrationSet(is_random)
    counts = np.bincount(labels[is_random], minlength=2)
    is_rare_class = counts < _MIN_POSTS_PER_CLASS
    if not is_rare_class.any():
        return CalibrationSet(is_random)
    benign_count, hateful_count = counts.tolist()
    log.warning(
        "Only %d hateful and %d benign posts were drawn at random. %s",
        hateful_count,
        benign_count,
        BIASED_CALIBRATION_WARNING,
    )
    base_rate = None
    if counts.sum() >= _MIN_POSTS_PER_CLASS:
        base_rate = (hateful_count + 0.5) / (hateful_count + benign_count + 1)
    return CalibrationSet(is_random | is_rare_class[labels], True, base_rate)
