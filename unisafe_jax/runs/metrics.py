"""Classification metrics, and the logistic function.

The logistic functions use NumPy alone, because importing `scipy.special` would add about 0.3 s to
the start of every command that scores posts.
"""

import math
from typing import Any

import numpy as np

# The standard normal quantile of a two-sided 95% interval.
_Z_95 = 1.96


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Returns 1 / (1 + exp(-logits)), without overflow. NaN stays NaN."""
    # np.logaddexp warns on NaN, so NaN is removed first, and restored by the last term.
    return np.exp(-np.logaddexp(0, -np.nan_to_num(logits))) + 0 * logits


def logit(probabilities: np.ndarray) -> np.ndarray:
    """Returns log(p / (1 - p)), the inverse of `sigmoid`."""
    return np.log(probabilities) - np.log1p(-probabilities)


def compute_auroc(scores: Any, labels: Any, weights: Any) -> Any:
    """Computes the weighted AUROC in O(N log N), for NumPy or JAX arrays. A tie counts as half.

    Args:
        scores: (N,).
        labels: (N,), 0 or 1.
        weights: Post weights (..., N).

    Returns:
        The AUROC (...) for each row of `weights`. NaN if a class has no weight.
    """
    xp = scores.__array_namespace__()
    order = xp.argsort(scores)
    scores = scores[order]
    weights = weights[..., order]
    positive_weights = weights * xp.broadcast_to(labels[order], weights.shape)
    cumulative_negatives = xp.cumulative_sum(
        weights - positive_weights, axis=-1, include_initial=True
    )
    negatives_below = cumulative_negatives[..., xp.searchsorted(scores, scores, side="left")]
    negatives_up_to = cumulative_negatives[..., xp.searchsorted(scores, scores, side="right")]
    ordered_pairs = (positive_weights * ((negatives_below + negatives_up_to) / 2)).sum(-1)
    all_pairs = positive_weights.sum(-1) * cumulative_negatives[..., -1]
    return ordered_pairs / xp.where(all_pairs > 0, all_pairs, xp.nan)


def compute_confusion_matrix(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the counts (2, 2) by label and prediction. A logit above 0 predicts a positive."""
    return _count_predictions(labels, logits > 0, class_count=2)


def compute_binary_metrics(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Returns the metric fields of a record, for logits (N,) and labels (N,).

    The AUROC is NaN if a class is absent. Any other undefined ratio is 0.
    """
    counts = compute_confusion_matrix(logits, labels)
    precisions, recalls, f1_scores = _compute_class_metrics(counts)
    return {
        "auroc": float(compute_auroc(logits, labels, np.ones(len(labels)))),
        **_compute_macro_metrics(counts),
        "precision_hateful": float(precisions[1]),
        "recall_hateful": float(recalls[1]),
        "f1_benign": float(f1_scores[0]),
        "f1_hateful": float(f1_scores[1]),
    }


def compute_multiclass_metrics(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    """Returns the metric fields of a record, for probabilities (N, K) and labels (N,).

    `auroc` is the mean one-vs-rest AUROC of the classes for which it is defined.
    """
    class_count = probabilities.shape[1]
    counts = _count_predictions(labels, probabilities.argmax(1), class_count)
    weights = np.ones(len(labels))
    aurocs = [
        float(compute_auroc(probabilities[:, index], labels == index, weights))
        for index in range(class_count)
    ]
    defined_aurocs = [auroc for auroc in aurocs if not math.isnan(auroc)]
    return {
        "auroc": float(np.mean(defined_aurocs)) if defined_aurocs else math.nan,
        **_compute_macro_metrics(counts),
        "class_aurocs": [None if math.isnan(auroc) else auroc for auroc in aurocs],
        "confusion": counts.tolist(),
    }


def compute_operating_points(
    scores: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Counts the posts at or above each possible threshold.

    Args:
        scores: (N,).
        labels: (N,), 0 or 1.

    Returns:
        The T distinct scores in descending order, and the true positives (T,) and false positives
        (T,) with each as the threshold.
    """
    negated_thresholds, threshold_indices = np.unique(-scores, return_inverse=True)
    true_positives = np.bincount(threshold_indices, labels == 1).cumsum()
    false_positives = np.bincount(threshold_indices, labels == 0).cumsum()
    return -negated_thresholds, true_positives, false_positives


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float, float]:
    """Returns a proportion and the bounds of its 95% Wilson interval. All are NaN for 0 trials."""
    if not trials:
        return math.nan, math.nan, math.nan
    proportion = successes / trials
    centre = successes + _Z_95**2 / 2
    half_width = _Z_95 * (successes * (trials - successes) / trials + _Z_95**2 / 4) ** 0.5
    low = (centre - half_width) / (trials + _Z_95**2)
    high = (centre + half_width) / (trials + _Z_95**2)
    # Rounding can move a bound past the proportion, or outside [0, 1].
    return proportion, min(max(low, 0), proportion), max(min(high, 1), proportion)


def _count_predictions(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Returns the confusion matrix (K, K), by label and then by prediction."""
    flat_indices = class_count * labels.astype(int) + predictions
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def _compute_class_metrics(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the precision, recall and F1 (K,) of a confusion matrix (K, K); 0 if undefined."""
    true_positives = counts.diagonal()
    prediction_counts = counts.sum(0)
    label_counts = counts.sum(1)
    precisions = true_positives / prediction_counts.clip(1)
    recalls = true_positives / label_counts.clip(1)
    f1_scores = 2 * true_positives / (prediction_counts + label_counts).clip(1)
    return precisions, recalls, f1_scores


def _compute_macro_metrics(counts: np.ndarray) -> dict[str, float]:
    """As in scikit-learn, a macro average omits a class that is never a label or a prediction."""
    precisions, recalls, f1_scores = _compute_class_metrics(counts)
    is_present = counts.sum(0) + counts.sum(1) > 0
    return {
        "accuracy": float(counts.trace() / counts.sum()),
        "macro_f1": float(f1_scores[is_present].mean()),
        "macro_precision": float(precisions[is_present].mean()),
        "macro_recall": float(recalls[is_present].mean()),
    }
