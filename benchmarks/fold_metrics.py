"""The cross-validated AUROC that the accuracy studies report."""

from collections.abc import Sequence

import numpy as np

from unisafe_jax.evaluation.bootstrap import BootstrapEstimate, compute_bootstrap_aurocs

FOLD_COUNT = 5


def create_fold_masks(fold_ids: np.ndarray, is_included: np.ndarray) -> list[np.ndarray]:
    """Returns a mask (N,) for each fold, of its rows among those where `is_included` is true."""
    return [is_included & (fold_ids == fold_id) for fold_id in range(FOLD_COUNT)]


def estimate_mean_fold_auroc(
    logits: np.ndarray, labels: np.ndarray, fold_masks: Sequence[np.ndarray]
) -> BootstrapEstimate:
    """Averages the AUROC over folds. Pooling them would mix logits of different scales.

    The resamples depend only on the folds, so the difference of two estimates is paired.

    Args:
        logits: Each row's logit (N,) from the fold that held it out.
        labels: Binary labels (N,).
        fold_masks: The result of `create_fold_masks`.
    """
    estimates = [
        compute_bootstrap_aurocs({0: logits[None, mask]}, labels[mask], seed)[0]
        for seed, mask in enumerate(fold_masks)
    ]
    return BootstrapEstimate(
        sum(estimate.value for estimate in estimates) / len(estimates),
        np.mean([estimate.resampled for estimate in estimates], 0),
    )


def format_difference(difference: BootstrapEstimate) -> str:
    """Returns a signed difference, followed by its 95% interval."""
    low, high = difference.interval
    return f"{difference.value:+.4f} [{low:+.4f}, {high:+.4f}]"
