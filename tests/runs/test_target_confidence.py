"""Simulates --target_precision and --target_recall on score distributions with known tails."""

import itertools
import re

import numpy as np
import pytest
from scipy import stats

from unisafe_jax import Policy
from unisafe_jax.runs.calibration import Calibration
from unisafe_jax.runs.metrics import logit
from unisafe_jax.runs.thresholds import choose_thresholds

HELD_OUT_RATE = 0.35
TRIAL_COUNT = 150
# The logits of negatives and of positives.
DISTRIBUTIONS = {
    "weak": (stats.norm(0), stats.norm(1)),
    "strong": (stats.norm(0), stats.norm(2.5)),
    "heavy_tails": (stats.logistic(0, 0.5), stats.logistic(1.4, 0.5)),
    # Every threshold above 0 has a precision of 0.69, or of 0.178 at a base rate of 0.05.
    "plateau": (stats.uniform(-3.13, 4.13), stats.uniform(0, 1)),
}


def create_calibration(logits, labels):
    regime_logits = np.full((3, len(labels)), np.nan)
    regime_logits[0] = logits
    return Calibration(
        np.array([[1.0, 0.0]] * 3), regime_logits, labels, np.ones(len(labels), bool)
    )


def simulate_thresholds(name, post_count, policy, trial_count=TRIAL_COUNT):
    """Returns the review and flag thresholds (2, trial_count) as raw logits."""
    rng = np.random.default_rng(post_count)
    shape = (trial_count, post_count)
    labels = (rng.random(shape) < HELD_OUT_RATE).astype(int)
    negatives, positives = (
        distribution.rvs(shape, random_state=rng) for distribution in DISTRIBUTIONS[name]
    )
    results = []
    for trial in zip(np.where(labels, positives, negatives), labels, strict=True):
        calibration = create_calibration(*trial)
        thresholds = choose_thresholds(calibration, policy, ["both"])
        probabilities = np.clip([thresholds.review_at[0], thresholds.flag_at[0]], 1e-15, 1 - 1e-15)
        prior_shift = calibration.compute_prior_shifts(policy.base_rate)[0]
        results.append(logit(probabilities) - prior_shift)
    return np.transpose(results)


def measure_precision_target(name, post_count, target, base_rate, trial_count=TRIAL_COUNT):
    """Returns the fraction of trials that miss the target, and the mean true recall of flag."""
    policy = Policy(target_precision=target, base_rate=base_rate)
    flag_at = simulate_thresholds(name, post_count, policy, trial_count)[1]
    false_positive_rate, recall = (distribution.sf(flag_at) for distribution in DISTRIBUTIONS[name])
    rate = base_rate or HELD_OUT_RATE
    is_wrong = (1 - target) * rate * recall < target * (1 - rate) * false_positive_rate
    return (is_wrong & (recall > 1e-9)).mean(), recall.mean()


def assert_error_rate_within_alpha(error_rate):
    assert error_rate * TRIAL_COUNT <= stats.binom.ppf(0.995, TRIAL_COUNT, 0.1)


@pytest.mark.parametrize("post_count", [100, 1000])
@pytest.mark.parametrize(
    ("name", "target", "base_rate"),
    [
        ("weak", 0.7, None),
        ("strong", 0.9, None),
        ("heavy_tails", 0.9, None),
        ("plateau", 0.7, None),
        ("strong", 0.5, 0.05),
        ("plateau", 0.18, 0.05),
    ],
)
def test_precision_target_holds_with_90_percent_confidence(name, post_count, target, base_rate):
    assert_error_rate_within_alpha(measure_precision_target(name, post_count, target, base_rate)[0])


@pytest.mark.parametrize(
    ("name", "target", "base_rate", "min_recall"),
    [("strong", 0.9, None, 0.65), ("weak", 0.5, None, 0.65), ("strong", 0.5, 0.05, 0.65)],
)
def test_precision_target_keeps_recall(name, target, base_rate, min_recall):
    assert measure_precision_target(name, 1000, target, base_rate, 30)[1] > min_recall


@pytest.mark.parametrize(
    ("name", "post_count", "base_rate"),
    [*itertools.product(["weak", "plateau"], [100, 1000], [None]), ("strong", 300, 0.05)],
)
def test_recall_target_holds_with_90_percent_confidence(name, post_count, base_rate):
    policy = Policy(target_recall=0.9, base_rate=base_rate)
    recall = DISTRIBUTIONS[name][1].sf(simulate_thresholds(name, post_count, policy)[0])
    assert_error_rate_within_alpha((recall < 0.9).mean())
    assert recall.mean() < 0.99


def test_negatives_with_the_top_scores_do_not_block_lower_thresholds():
    labels = np.r_[np.zeros(5, int), np.ones(400, int), np.zeros(595, int)]
    calibration = create_calibration(np.linspace(5, -5, 1000), labels)
    thresholds = choose_thresholds(calibration, Policy(target_precision=0.9), ["both"])
    assert 405 <= (calibration.logits[0] >= logit(thresholds.flag_at[0]) - 1e-9).sum() <= 444


@pytest.mark.parametrize("base_rate", [None, 0.05])
def test_highest_supported_precision_in_the_warning_can_be_requested(base_rate):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 2
    calibration = create_calibration(rng.normal(size=300) + labels, labels)

    def get_warnings(target):
        policy = Policy(target_precision=target, base_rate=base_rate)
        return choose_thresholds(calibration, policy, ["both"]).warnings

    supported = float(re.search(r"precision of at most ([\d.]+)", get_warnings(1)[0])[1])
    assert not get_warnings(supported)
    assert get_warnings(supported + 0.001)
