"""Platt scaling: turns the mean logit of a variant's seeds into a probability, for each regime.

Shapes: S seeds and N posts. An axis of length 3 has the regimes, in the order of REGIMES.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from unisafe_jax.runs.detector import REGIMES, Detector, get_regime_indices
from unisafe_jax.runs.metrics import logit, sigmoid
from unisafe_jax.store.features import Features

RELIABILITY_BIN_COUNT = 10
# With this slope, a model that is no better than chance predicts the base rate, and the order of
# its scores is preserved.
_MIN_SLOPE = 1e-3
_MAX_NEWTON_STEPS = 50


class Calibration(NamedTuple):
    """A linear map of logits for each regime, and the held-out posts that it was fitted to.

    Attributes:
        coefficients: The slope and intercept (3, 2).
        logits: The uncalibrated held-out logits (3, N). NaN where a post lacks the regime.
        labels: The labels (N,), 0 or 1.
        is_calibration_row: A mask (N,) of the posts that the fit used. It normally excludes
            model-selected posts, which are not a random sample.
    """

    coefficients: np.ndarray
    logits: np.ndarray
    labels: np.ndarray
    is_calibration_row: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Calibration:
        """Returns the calibration that `to_arrays` stored as `arrays`."""
        return cls(arrays["lines"], arrays["logits"], arrays["labels"], arrays["counted"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the checkpoint's arrays, whose keys must not change."""
        return {
            "lines": self.coefficients,
            "logits": self.logits,
            "labels": self.labels,
            "counted": self.is_calibration_row,
        }

    @property
    def positive_rate(self) -> float:
        """The positive rate of the fitted posts, which is the base rate that the fit assumes."""
        return float(self.labels[self.is_calibration_row].mean())

    def calibrate_logits(self, logits: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Returns the ensemble's calibrated logits (N,).

        Args:
            logits: The logits (S, N) of each seed.
            present: The modalities (N, 2) that the model read, which select each post's regime.
        """
        slope, intercept = self.coefficients[get_regime_indices(present)].T
        return slope * logits.mean(0) + intercept

    def calibrate_regimes(self, mean_logits: np.ndarray) -> np.ndarray:
        """Returns calibrated logits (3, N), from the mean logits (3, N) of the seeds."""
        return self.coefficients[:, :1] * mean_logits + self.coefficients[:, 1:]

    def calibrate_held_out_logits(self, regime: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the calibrated logits (M,) and labels (M,) of a regime's fitted posts."""
        is_fitted = self.find_fitted_rows(regime)
        slope, intercept = self.coefficients[regime]
        return slope * self.logits[regime, is_fitted] + intercept, self.labels[is_fitted]

    def find_fitted_rows(self, regime: int) -> np.ndarray:
        """Returns a mask (N,) of the posts that fitted the regime with this index."""
        return ~np.isnan(self.logits[regime]) & self.is_calibration_row

    def is_calibrated(self, regime: int) -> bool:
        """Returns whether the posts that fitted the regime include both classes."""
        return _has_both_classes(self.labels[self.find_fitted_rows(regime)])

    def compute_prior_shifts(self, base_rate: float | None) -> np.ndarray:
        """Returns the log-odds (3,) that Bayes' rule adds to correct each regime to `base_rate`.

        The shift is 0 if `base_rate` is None, and for a regime that is not calibrated.
        """
        shifts = np.zeros(len(REGIMES))
        if not base_rate:
            return shifts
        for regime in filter(self.is_calibrated, range(len(REGIMES))):
            held_out_rate = self.labels[self.find_fitted_rows(regime)].mean()
            shifts[regime] = logit(np.array(base_rate)) - logit(held_out_rate)
        return shifts

    def with_base_rate(self, base_rate: float | None) -> Calibration:
        """Returns the calibration for traffic with this positive rate. None changes nothing."""
        coefficients = self.coefficients.copy()
        coefficients[:, 1] += self.compute_prior_shifts(base_rate)
        return self._replace(coefficients=coefficients)


def compute_held_out_logits(
    detector: Detector, posts: Features, fold_ids: np.ndarray | None
) -> np.ndarray:
    """Scores each post with the models that did not train on it.

    Args:
        detector: The variant to score with.
        posts: The N validation posts.
        fold_ids: The fold (N,) that held each post out. None is a single fold.

    Returns:
        The mean logits of the seeds, (3, N, *detector.logit_shape). NaN where a post or the
        detector lacks the regime.
    """
    rows = np.arange(len(posts.present))
    if fold_ids is None:
        fold_ids = np.zeros(len(rows), int)
    held_out_logits = np.full((len(REGIMES), len(rows), *detector.logit_shape), np.nan)
    fold_logits = detector.compute_fold_logits(posts, detector.regimes)
    for regime, logits in zip(detector.regimes, fold_logits, strict=True):
        has_regime = (posts.present >= REGIMES[regime]).all(1)
        post_logits = logits.mean(0)[fold_ids, rows]
        held_out_logits[list(REGIMES).index(regime), has_regime] = post_logits[has_regime]
    return held_out_logits


def fit_calibration(
    held_out_logits: np.ndarray, labels: np.ndarray, is_calibration_row: np.ndarray | None = None
) -> Calibration:
    """Fits Platt scaling to each regime.

    Args:
        held_out_logits: (3, N), with NaN where a post lacks the regime.
        labels: (N,), 0 or 1.
        is_calibration_row: A mask (N,) of the posts to fit. None uses all.
    """
    labels = labels.astype(np.int8)
    if is_calibration_row is None:
        is_calibration_row = np.ones(len(labels), bool)
    coefficients = []
    for logits in held_out_logits:
        is_fitted = ~np.isnan(logits) & is_calibration_row
        coefficients.append(fit_platt(logits[is_fitted], labels[is_fitted]))
    return Calibration(np.array(coefficients), held_out_logits, labels, is_calibration_row)


def fit_platt(logits: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Fits p = sigmoid(slope * logit + intercept) by maximum likelihood.

    Args:
        logits: (N,).
        labels: (N,), 0 or 1.

    Returns:
        The slope, which is positive, and the intercept. They are (1, 0) if a class is absent.
    """
    if not _has_both_classes(labels):
        return 1.0, 0.0
    positive_count = labels.sum()
    negative_count = len(labels) - positive_count
    # Platt's smoothed targets keep the slope finite when the classes are separable.
    targets = np.where(
        labels, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2)
    )
    # Standardising makes the tolerance and _MIN_SLOPE independent of the scale of the logits.
    mean = logits.mean()
    std = logits.std() or 1.0
    inputs = np.column_stack([(logits - mean) / std, np.ones(len(logits))])

    prior_logit = logit(targets.mean())
    slope, intercept = _fit_logistic_regression(inputs, targets, np.array([0.0, prior_logit]))
    if slope <= _MIN_SLOPE:
        slope = _MIN_SLOPE
        intercept = prior_logit
    return float(slope / std), float(intercept - slope * mean / std)


def _fit_logistic_regression(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Minimises the cross-entropy of inputs (N, D) by Newton's method, starting from `weights`.

    Importing scipy.optimize would add half a second to every `train` command.
    """

    def compute_loss(weights: np.ndarray) -> float:
        outputs = inputs @ weights
        return float((np.logaddexp(0, outputs) - targets * outputs).sum())

    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = sigmoid(inputs @ weights)
        gradient = inputs.T @ (probabilities - targets)
        hessian = (inputs.T * probabilities * (1 - probabilities)) @ inputs
        step = np.linalg.solve(hessian + 1e-9 * np.eye(len(weights)), gradient)
        if np.abs(step).max() < 1e-6:
            break
        while compute_loss(weights - step) > compute_loss(weights):
            step /= 2
        weights = weights - step
    return weights


def compute_reliability_curve(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Computes a reliability diagram over RELIABILITY_BIN_COUNT bins of equal width.

    Args:
        probabilities: (N,).
        labels: (N,), 0 or 1.

    Returns:
        The post count, mean probability and positive rate (3, B) of the B non-empty bins.
    """
    bin_indices = np.minimum(
        (probabilities * RELIABILITY_BIN_COUNT).astype(int), RELIABILITY_BIN_COUNT - 1
    )
    counts = np.bincount(bin_indices)
    is_filled = counts > 0
    counts = counts[is_filled]
    mean_probabilities = np.bincount(bin_indices, probabilities)[is_filled] / counts
    positive_rates = np.bincount(bin_indices, labels)[is_filled] / counts
    return np.array([counts, mean_probabilities, positive_rates])


def compute_calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Returns the expected calibration error of probabilities (N,) for labels (N,)."""
    counts, mean_probabilities, positive_rates = compute_reliability_curve(probabilities, labels)
    return float(np.average(np.abs(mean_probabilities - positive_rates), weights=counts))


def _has_both_classes(labels: np.ndarray) -> bool:
    return bool(0 < labels.sum() < len(labels))
