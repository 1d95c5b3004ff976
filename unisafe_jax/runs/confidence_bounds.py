"""One-sided 90% confidence statements about the recall and precision of score thresholds."""

from typing import Any

import numpy as np

_ALPHA = 0.1
_START_RATIO = 3


def compute_lower_bound(successes: Any, trials: Any, alpha: float = _ALPHA) -> np.ndarray:
    """Computes the Clopper-Pearson lower bound of a binomial proportion.

    Args:
        successes: Success counts, of any shape.
        trials: Trial counts, broadcastable to `successes`.
        alpha: The probability that the bound exceeds the true proportion.

    Returns:
        The bounds, in the shape of `successes`.
    """
    from scipy.special import betaincinv  # Slow to import, and only targets need it.

    bounds = betaincinv(np.maximum(successes, 1), trials - successes + 1, alpha)
    return np.where(successes > 0, bounds, 0)


def find_precision_threshold(
    true_positives: np.ndarray, flagged_counts: np.ndarray, target: float
) -> int | None:
    """Finds the lowest threshold whose precision is at least `target` with 90% confidence.

    Testing every threshold at level alpha would give chance many attempts. This is fixed-sequence
    testing with fallback instead: each sequence runs from its start toward lower thresholds and
    stops at its first failure. The starts share alpha, and a sequence that reaches the next start
    passes its share on. The family-wise error rate is at most alpha under any dependence.

    Args:
        true_positives: The positives (T,) at or above each threshold, highest threshold first.
        flagged_counts: All posts (T,) at or above each threshold.
        target: The required precision, at the base rate of these posts.

    Returns:
        An index into the thresholds, or None if no threshold supports `target`.
    """
    starts, start_alphas = _choose_starts(flagged_counts, target)
    ends = [*starts[1:], len(flagged_counts)]
    threshold_index = None
    alpha = 0.0
    for start, end, start_alpha in zip(starts, ends, start_alphas, strict=True):
        alpha += start_alpha
        # The start is tested separately, so that an unreachable target costs O(log T) bounds.
        if compute_lower_bound(true_positives[start], flagged_counts[start], alpha) < target:
            alpha = 0.0
            continue
        bounds = compute_lower_bound(true_positives[start:end], flagged_counts[start:end], alpha)
        passed_count = int(np.logical_and.accumulate(bounds >= target).sum())
        threshold_index = start + passed_count - 1
        if start + passed_count < end:
            alpha = 0.0
    return threshold_index


def _choose_starts(flagged_counts: np.ndarray, target: float) -> tuple[list[int], np.ndarray]:
    """Returns the start indices (S,) and the alpha (S,) of each. Neither depends on a label."""
    post_count = flagged_counts[-1]
    log_target = np.log(np.clip(target, 1e-12, 1 - 1e-12))
    min_count = max(np.log(_ALPHA) / log_target, 1)
    start_count = 1 + max(int(np.log(post_count / min_count) / np.log(_START_RATIO)), 0)
    # Precision usually falls with the threshold, so the earlier starts are the likelier to pass.
    weights = 1 / np.arange(1, start_count + 1)
    alphas = _ALPHA * weights / weights.sum()
    # The first start has the fewest posts that can pass at its alpha, if all are positive.
    first_count = np.ceil(np.log(alphas[0]) / log_target)
    counts = np.minimum(first_count * _START_RATIO ** np.arange(start_count), post_count)
    # Tied scores can give several starts one index.
    starts, start_ids = np.unique(np.searchsorted(flagged_counts, counts), return_inverse=True)
    return starts.tolist(), np.bincount(start_ids, alphas)
