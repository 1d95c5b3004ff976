"""Estimates, on held-out posts, the review load: the fraction that is reviewed or flagged.

Every `calibration` here is already corrected to the policy's base rate. An axis of length 3 has
the regimes, in the order of REGIMES.
"""

import numpy as np

from unisafe_jax.runs.calibration import Calibration
from unisafe_jax.runs.confidence_bounds import compute_lower_bound
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.metrics import compute_operating_points, sigmoid
from unisafe_jax.runs.policy import Policy


def find_budget_threshold(
    calibration: Calibration,
    single_modality_threshold: np.ndarray,
    is_calibrated: np.ndarray,
    policy: Policy,
) -> float:
    """Returns the lowest `review_at` whose review load is at most `policy.review_budget`.

    One threshold for all regimes gives the highest recall, since their calibrated probabilities
    are comparable.

    Args:
        calibration: Holds the held-out posts.
        single_modality_threshold: (3,), as in `Thresholds`.
        is_calibrated: A mask (3,). All posts of the other regimes count toward the load.
        policy: Gives the budget and the base rate.
    """
    if not is_calibrated.any():
        return 0
    regimes, scores, labels = _compute_post_scores(calibration, single_modality_threshold)
    scores = np.where(is_calibrated[regimes], scores, 1)
    thresholds, true_positives, false_positives = compute_operating_points(scores, labels)
    base_rate = policy.base_rate or labels.mean()
    positive_loads = base_rate * true_positives / true_positives[-1]
    negative_loads = (1 - base_rate) * false_positives / false_positives[-1]
    is_within_budget = positive_loads + negative_loads <= policy.review_budget
    above_all_scores = min(np.nextafter(thresholds[0], np.inf), 1)
    return float(thresholds[is_within_budget].min(initial=above_all_scores))


def describe_review_load(
    calibration: Calibration,
    review_at: np.ndarray,
    single_modality_threshold: np.ndarray,
    policy: Policy,
) -> str:
    """Returns a message with the recall and the review load of these thresholds (3,)."""
    regimes, scores, labels = _compute_post_scores(calibration, single_modality_threshold)
    reaches_review = scores >= review_at[regimes]
    is_detected = reaches_review[labels == 1]
    recall = is_detected.mean()
    min_recall = compute_lower_bound(is_detected.sum(), len(is_detected))
    false_positive_rate = reaches_review[labels == 0].mean()
    base_rate = policy.base_rate or labels.mean()
    review_load = base_rate * recall + (1 - base_rate) * false_positive_rate
    recall_percent = round(100 * recall)
    return (
        f"{recall_percent}% of hateful posts go to review or are flagged (at least "
        f"{min_recall:.0%} with 90% confidence, from {len(is_detected)} held-out hateful posts). "
        f"The false-negative rate (hateful posts that are allowed) is {100 - recall_percent}%. "
        f"At a base rate of {base_rate:.1%}, {review_load:.1%} of all posts go to review or are "
        "flagged."
    )


def _compute_post_scores(
    calibration: Calibration, single_modality_threshold: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the regime index, score and label (N,) of each post that fitted the calibration.

    The score is the post's probability. If its image or caption alone has a higher probability
    that reaches `single_modality_threshold`, the score is that one.
    """
    is_fitted = np.array([calibration.find_fitted_rows(index) for index in range(len(REGIMES))])
    rows = np.flatnonzero(is_fitted.any(0))
    regimes = is_fitted.argmax(0)[rows]
    probabilities = sigmoid(calibration.calibrate_regimes(calibration.logits))
    reaches_threshold = probabilities[1:] >= single_modality_threshold[1:, None]
    single_modality_scores = np.where(reaches_threshold, probabilities[1:], 0).max(0)
    scores = np.maximum(probabilities[regimes, rows], single_modality_scores[rows])
    return regimes, scores, calibration.labels[rows]
