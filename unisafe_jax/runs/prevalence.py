"""Estimates the base rate of unlabelled posts, and their drift, from their scores.

Shapes: each of the 3 regimes has B bins, so a flat histogram has 3 * B entries.
"""

from typing import NamedTuple

import numpy as np

from unisafe_jax.runs.decision_rules import DecisionRule
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.metrics import sigmoid

_BIN_COUNT = 10
_SAMPLE_COUNT = 200
_DIRICHLET_PRIOR = 0.25
# The grid is finest near zero, where real base rates are.
_CANDIDATE_RATES = np.linspace(0, 1, 601) ** 2
_MIN_POSTS = 100
# An estimate within this factor of the assumed rate is not reported as far from it.
_MAX_RATE_RATIO = 1.5
# The limit on the mean chi-square per bin, which is near 1 for a true mixture.
_MAX_CHI_SQUARE = 2.2


class BaseRateEstimate(NamedTuple):
    """The estimated fraction of posts that are hateful.

    Attributes:
        rate: The posterior median.
        low: The lower bound of its 95% interval.
        high: The upper bound.
        assumed: The base rate that the probabilities assume.
        fits: Whether the scores match a mixture of the held-out classes. If they do not, the
            estimate is unreliable.
    """

    rate: float
    low: float
    high: float
    assumed: float
    fits: bool

    @property
    def is_far(self) -> bool:
        """Whether `assumed` is outside the interval, and differs from `rate` by a large factor."""
        is_ratio_small = 1 / _MAX_RATE_RATIO < self.rate / self.assumed < _MAX_RATE_RATIO
        return not (is_ratio_small or self.low <= self.assumed <= self.high)

    def __str__(self) -> str:
        summary = (
            f"About {self.rate:.1%} of these posts are hateful ({self.low:.1%} to {self.high:.1%})"
        )
        if not self.fits:
            return (
                f"{summary}, but this estimate is unreliable: their scores are not distributed "
                f"like those of the held-out posts. The probabilities assume {self.assumed:.1%}. "
                "Label a random sample to measure the rate."
            )
        if self.is_far:
            return (
                f"{summary}, far from the {self.assumed:.1%} that the probabilities assume. Verify "
                "the rate on a labelled random sample, and pass it as --base_rate."
            )
        return f"{summary}, and the probabilities assume {self.assumed:.1%}."


class PrevalenceEstimator:
    """Fits a histogram of scores as a mixture of the held-out benign and hateful histograms.

    The estimate is biased if the score distribution of either class has changed since training.

    Args:
        rule: The rule whose probabilities are to be analysed.
    """

    def __init__(self, rule: DecisionRule) -> None:
        self._assumed_rate = rule.base_rate
        # The edges of a regime that is not calibrated stay NaN.
        self._bin_edges = np.full((len(REGIMES), _BIN_COUNT - 1), np.nan)
        # By label, regime and bin.
        self._held_out_counts = np.zeros((2, len(REGIMES), _BIN_COUNT))
        quantiles = np.arange(1, _BIN_COUNT) / _BIN_COUNT
        for regime in filter(rule.calibration.is_calibrated, range(len(REGIMES))):
            logits, labels = rule.calibration.calibrate_held_out_logits(regime)
            scores = sigmoid(logits)
            class_balanced_weights = 1 / np.bincount(labels)[labels]
            edges = np.quantile(
                scores, quantiles, weights=class_balanced_weights, method="inverted_cdf"
            )
            self._bin_edges[regime] = edges
            np.add.at(self._held_out_counts, (labels, regime, np.searchsorted(edges, scores)), 1)

    def compute_bin_indices(self, probabilities: np.ndarray, regimes: np.ndarray) -> np.ndarray:
        """Assigns posts to the bins of the flat histogram.

        Args:
            probabilities: The calibrated probabilities (N,).
            regimes: The regime indices (N,).

        Returns:
            The bin indices (M,) of the M posts that have a probability in a calibrated regime.
        """
        edges = self._bin_edges[regimes]
        is_usable = ~np.isnan(probabilities) & ~np.isnan(edges[:, 0])
        bin_indices = regimes * _BIN_COUNT + (edges < probabilities[:, None]).sum(1)
        return bin_indices[is_usable]

    def estimate_base_rate(self, bin_indices: np.ndarray) -> BaseRateEstimate | None:
        """Estimates the base rate of the posts with these bin indices (M,).

        The interval includes the sampling error of the held-out histograms.

        Returns:
            None for fewer than 100 posts.
        """
        if len(bin_indices) < _MIN_POSTS:
            return None
        counts = _count_bins(bin_indices)
        class_distributions = self._sample_class_distributions(counts.sum(1) / len(bin_indices))
        rate, low, high = _compute_posterior_quantiles(counts, class_distributions)
        chi_square = _compute_mean_chi_square(counts, class_distributions, rate)
        return BaseRateEstimate(rate, low, high, self._assumed_rate, chi_square < _MAX_CHI_SQUARE)

    def compute_drift(self, bin_indices: np.ndarray) -> float:
        """Measures how far the posts with these bin indices (M,) are from the held-out posts.

        Returns:
            The total variation distance, from 0 to 1, between their histogram and the held-out
            histogram at the assumed base rate. NaN for fewer than 100 posts.
        """
        if len(bin_indices) < _MIN_POSTS:
            return np.nan
        class_totals = self._held_out_counts.sum(-1, keepdims=True)
        benign, hateful = self._held_out_counts / class_totals.clip(1)
        mixture = benign + self._assumed_rate * (hateful - benign)
        counts = _count_bins(bin_indices)
        expected_counts = mixture * counts.sum(1, keepdims=True)
        return float(abs(counts - expected_counts).sum() / 2 / len(bin_indices))

    def _sample_class_distributions(self, regime_fractions: np.ndarray) -> np.ndarray:
        """Draws each class's bin probabilities (samples, 2, 3 * B) from a Dirichlet posterior."""
        # The regimes share their held-out posts, so the counts are scaled to count each post once.
        effective_counts = self._held_out_counts * np.square(regime_fractions).sum()
        samples = np.random.default_rng(0).gamma(
            effective_counts + _DIRICHLET_PRIOR, size=(_SAMPLE_COUNT, *effective_counts.shape)
        )
        return (samples / samples.sum(-1, keepdims=True)).reshape(_SAMPLE_COUNT, 2, -1)


def _count_bins(bin_indices: np.ndarray) -> np.ndarray:
    """Returns the histogram (3, B)."""
    return np.bincount(bin_indices, minlength=len(REGIMES) * _BIN_COUNT).reshape(-1, _BIN_COUNT)


def _compute_posterior_quantiles(
    counts: np.ndarray, class_distributions: np.ndarray
) -> list[float]:
    """Returns the median and the 95% bounds of the base rate, under a uniform prior."""
    class_weights = np.column_stack([1 - _CANDIDATE_RATES, _CANDIDATE_RATES])
    log_likelihoods = np.log(class_weights @ class_distributions) @ counts.ravel()
    likelihoods = np.exp(log_likelihoods - log_likelihoods.max(1, keepdims=True))
    posteriors = likelihoods * np.gradient(_CANDIDATE_RATES)
    cdf = (posteriors / posteriors.sum(1, keepdims=True)).mean(0).cumsum()
    return _CANDIDATE_RATES[np.searchsorted(cdf, (0.5, 0.025, 0.975))].tolist()


def _compute_mean_chi_square(
    counts: np.ndarray, class_distributions: np.ndarray, rate: float
) -> float:
    """Compares `counts` (3, B) with the mixture at `rate`, in the regimes that have posts."""
    regime_totals = counts.sum(1).repeat(_BIN_COUNT)
    sampled_counts = np.array([1 - rate, rate]) @ class_distributions * regime_totals
    is_used = sampled_counts.any(0)
    expected_counts = sampled_counts.mean(0)
    squared_errors = np.square(counts.ravel() - expected_counts)
    variances = expected_counts + sampled_counts.var(0)
    return float((squared_errors[is_used] / variances[is_used]).mean())
