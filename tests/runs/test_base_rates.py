"""Probabilities, thresholds and review loads at low base rates, on simulated scores."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from unisafe_jax import Policy, UserError
from unisafe_jax.runs.calibration import fit_calibration
from unisafe_jax.runs.decision_rules import DecisionRule
from unisafe_jax.runs.metrics import compute_wilson_interval, sigmoid
from unisafe_jax.runs.prevalence import PrevalenceEstimator
from unisafe_jax.runs.thresholds import DECISIONS, choose_thresholds

SERVED_REGIMES = ["both", "image", "text"]


def generate_posts(post_count, base_rate, seed=0):
    """Returns logits (3, N) and labels (N,). The regime `both` sums the other two."""
    rng = np.random.default_rng(seed)
    labels = rng.random(post_count) < base_rate
    modality_logits = rng.normal(size=(2, post_count)) + 1.5 * labels
    return np.vstack([modality_logits.sum(0), modality_logits]), labels


CALIBRATION = fit_calibration(*generate_posts(4000, 0.35))
TRAFFIC_LOGITS, TRAFFIC_LABELS = generate_posts(100_000, 0.02, seed=1)


def compute_probabilities(policy, logits=TRAFFIC_LOGITS, calibration=CALIBRATION):
    """Returns probabilities (3, N) at the policy's base rate."""
    return sigmoid(calibration.with_base_rate(policy.base_rate).calibrate_regimes(logits))


def decide_posts(policy, logits=TRAFFIC_LOGITS):
    """Returns the decision names (N,) of posts that have both modalities."""
    thresholds = choose_thresholds(CALIBRATION, policy, SERVED_REGIMES)
    probabilities = compute_probabilities(policy, logits)
    needs_review = thresholds.exceeds_single_modality_threshold(probabilities[1:].T).any(1)
    post_count = logits.shape[1]
    present = np.ones((post_count, 2), bool)
    indices = thresholds.decide_posts(probabilities[0], present, [()] * post_count, needs_review)
    return np.take(DECISIONS, indices)


def create_estimator(calibration, base_rate):
    rule = DecisionRule(task=None, calibration=calibration, thresholds=None, base_rate=base_rate)
    return PrevalenceEstimator(rule)


def test_base_rate_correction_calibrates_traffic():
    assert compute_probabilities(Policy())[0].mean() > 0.1
    corrected = compute_probabilities(Policy(base_rate=0.02))[0]
    assert corrected.mean() == pytest.approx(0.02, abs=0.003)
    is_high = corrected > 0.5
    assert TRAFFIC_LABELS[is_high].mean() == pytest.approx(corrected[is_high].mean(), abs=0.08)


@given(st.floats(1e-4, 0.3), st.sampled_from([None, 0.5, 0.97]))
def test_base_rate_does_not_change_which_posts_and_segments_are_allowed(base_rate, recall):
    logits = TRAFFIC_LOGITS[:, :2000]
    allowed_masks = []
    segment_masks = []
    for policy in (Policy(target_recall=recall), Policy(target_recall=recall, base_rate=base_rate)):
        allowed_masks.append(decide_posts(policy, logits) == "allow")
        thresholds = choose_thresholds(CALIBRATION, policy, SERVED_REGIMES)
        probabilities = compute_probabilities(policy, logits)[0]
        present = np.ones((1, 2), bool)
        segment_masks.append(thresholds.exceeds_segment_threshold(probabilities, present))
    np.testing.assert_array_equal(*allowed_masks)
    np.testing.assert_array_equal(*segment_masks)


def test_precision_target_holds_at_the_given_base_rate():
    uncorrected = decide_posts(Policy(target_precision=0.6))
    corrected = decide_posts(Policy(target_precision=0.6, base_rate=0.02))
    assert TRAFFIC_LABELS[uncorrected == "flag"].mean() < 0.2
    assert TRAFFIC_LABELS[corrected == "flag"].mean() > 0.58


@pytest.mark.parametrize("budget", [0.01, 0.05, 0.3])
def test_review_budget_is_met_and_the_note_states_recall_and_miss_rate(budget):
    policy = Policy(base_rate=0.02, review_budget=budget)
    is_allowed = decide_posts(policy) == "allow"
    assert (~is_allowed).mean() == pytest.approx(budget, rel=0.2)
    (note,) = choose_thresholds(CALIBRATION, policy, SERVED_REGIMES).notes
    recall_percent = int(re.search(r"(\d+)% of hateful posts go to review or are flagged", note)[1])
    false_negative_percent = int(re.search(r"false-negative rate .*? is (\d+)%", note)[1])
    assert (~is_allowed[TRAFFIC_LABELS]).mean() == pytest.approx(recall_percent / 100, abs=0.04)
    assert recall_percent + false_negative_percent == 100


@given(st.floats(0.01, 0.9))
def test_review_budget_counts_posts_that_reach_the_single_modality_threshold(budget):
    decisions = decide_posts(Policy(review_budget=budget), CALIBRATION.logits)
    assert (decisions != "allow").mean() <= budget


def test_flags_that_set_the_same_threshold_are_rejected():
    with pytest.raises(UserError, match="--target_recall and --review_budget"):
        Policy(target_recall=0.9, review_budget=0.1)


@pytest.mark.parametrize("base_rate", [0.005, 0.02, 0.35])
def test_base_rate_of_unlabelled_traffic_is_estimated(base_rate):
    rows = np.arange(3000)
    regimes = rows % 3
    estimates = []
    drifts = []
    for seed in range(10):
        calibration = fit_calibration(*generate_posts(4000, 0.35, seed + 100))
        estimator = create_estimator(calibration, calibration.positive_rate)
        logits, _ = generate_posts(len(rows), base_rate, seed + 2)
        probabilities = sigmoid(calibration.calibrate_regimes(logits))
        bin_indices = estimator.compute_bin_indices(probabilities[regimes, rows], regimes)
        estimates.append(estimator.estimate_base_rate(bin_indices))
        drifts.append(estimator.compute_drift(bin_indices))
    assert sum(estimate.low <= base_rate <= estimate.high for estimate in estimates) >= 8
    assert max(estimate.high - estimate.low for estimate in estimates) < 0.04 + base_rate / 8
    is_shifted = base_rate < 0.3
    assert {estimate.is_far for estimate in estimates} == {is_shifted}
    assert {drift > 0.1 for drift in drifts} == {is_shifted}
    assert estimator.estimate_base_rate(bin_indices[:99]) is None


@given(st.integers(1, 500).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_wilson_interval_matches_scipy(counts):
    expected = binomtest(*counts).proportion_ci(method="wilson")
    assert compute_wilson_interval(*counts)[1:] == pytest.approx(tuple(expected), abs=1e-4)


@pytest.mark.parametrize(("scale", "is_mixture"), [(1, True), (0.6, False)])
def test_estimate_reports_traffic_that_is_not_a_mixture_of_the_held_out_classes(scale, is_mixture):
    estimator = create_estimator(CALIBRATION, 0.02)
    probabilities = compute_probabilities(Policy(), scale * TRAFFIC_LOGITS[:, :1000])[0]
    estimate = estimator.estimate_base_rate(
        estimator.compute_bin_indices(probabilities, np.zeros(1000, int))
    )
    assert estimate.fits == is_mixture
    assert ("unreliable" in str(estimate)) != is_mixture


@pytest.mark.parametrize("flags", [{"review_budget": 0.5}, {"review_at": 0.001, "flag_at": 0.7}])
def test_segment_and_single_modality_thresholds_ignore_explicit_thresholds(flags):
    expected = choose_thresholds(CALIBRATION, Policy(base_rate=0.02), SERVED_REGIMES)
    actual = choose_thresholds(CALIBRATION, Policy(base_rate=0.02, **flags), SERVED_REGIMES)
    np.testing.assert_allclose(actual.single_modality_threshold, expected.single_modality_threshold)
    np.testing.assert_allclose(actual.segment_threshold, expected.segment_threshold)


def test_review_budget_is_met_when_some_regimes_have_few_posts():
    logits = CALIBRATION.logits.copy()
    logits[:2, 8:] = np.nan
    calibration = fit_calibration(logits, CALIBRATION.labels)
    policy = Policy(base_rate=0.02, review_budget=0.05)
    text_probabilities = compute_probabilities(policy, calibration=calibration)[2]
    review_at = choose_thresholds(calibration, policy, SERVED_REGIMES).review_at[2]
    assert (text_probabilities >= review_at).mean() == pytest.approx(0.05, rel=0.2)
