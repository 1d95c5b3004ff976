"""Platt scaling, and the thresholds that are chosen from a calibration."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression

from unisafe_jax import Policy, UserError
from unisafe_jax.runs.calibration import Calibration, compute_calibration_error, fit_platt
from unisafe_jax.runs.metrics import sigmoid
from unisafe_jax.runs.thresholds import DECISIONS, choose_thresholds


def generate_posts(post_count, seed=0, offset=0.0):
    """Returns calibrated logits (N,) and their labels (N,)."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=post_count) + offset
    return logits, (rng.random(post_count) < sigmoid(logits)).astype(int)


def decide_posts(policy, held_out_posts, logits):
    """Returns the decision names (N,) and the warnings, under an identity calibration."""
    held_out_logits, held_out_labels = held_out_posts
    calibration = Calibration(
        np.array([[1.0, 0.0]] * 3),
        np.stack([held_out_logits] * 3),
        held_out_labels,
        np.ones(len(held_out_labels), bool),
    )
    thresholds = choose_thresholds(calibration, policy, ["both"])
    present = np.ones((len(logits), 2), bool)
    indices = thresholds.decide_posts(sigmoid(logits), present, [()] * len(logits))
    return np.take(DECISIONS, indices), thresholds.warnings


def test_platt_scaling_matches_logistic_regression_and_reduces_calibration_error():
    logits, labels = generate_posts(20_000)
    distorted = 0.01 * logits - 3
    slope, intercept = fit_platt(distorted, labels)
    reference = LogisticRegression(alpha=1e-9).fit(logits[:, None], labels)
    assert 0.01 * slope == pytest.approx(reference.coef_.item(), rel=0.01)
    assert compute_calibration_error(sigmoid(distorted), labels) > 0.4
    assert compute_calibration_error(sigmoid(slope * distorted + intercept), labels) < 0.015


@given(st.integers(1, 5000), st.integers(1, 5000))
def test_platt_scaling_converges_to_the_smoothed_targets_of_separable_classes(
    negative_count, positive_count
):
    labels = np.repeat([0, 1], [negative_count, positive_count])
    slope, intercept = fit_platt(labels.astype(float), labels)
    expected = [1 / (negative_count + 2), (positive_count + 1) / (positive_count + 2)]
    assert sigmoid(np.array([intercept, slope + intercept])) == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.tuples(st.floats(-1e3, 1e3, width=32), st.booleans()), max_size=20))
def test_platt_scaling_is_finite_and_increasing(rows):
    logits, labels = np.array(rows, float).reshape(-1, 2).T
    slope, intercept = fit_platt(logits, labels)
    assert slope > 0
    assert np.isfinite([slope, intercept]).all()


def test_predict_does_not_import_scipy_special(meme_run):
    script = (
        "import sys, unisafe_jax; unisafe_jax.predict(sys.argv[1], split='test', review_at=0); "
        "print('scipy.special' in sys.modules)"
    )
    command = [sys.executable, "-c", script, meme_run]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "False\n"


def test_targets_hold_on_new_posts():
    logits, labels = generate_posts(50_000, seed=1)
    policy = Policy(target_precision=0.9, target_recall=0.95)
    decisions, warnings = decide_posts(policy, generate_posts(3000), logits)
    assert not warnings
    assert 0.9 <= labels[decisions == "flag"].mean() < 0.93
    assert 0.95 <= (decisions[labels == 1] != "allow").mean() < 0.97


def test_unmet_targets_warn_and_send_posts_to_review():
    policy = Policy(target_precision=0.99, target_recall=0.99)
    decisions, warnings = decide_posts(policy, generate_posts(40), np.array([-30.0, 0, 30]))
    assert set(decisions) == {"review"}
    assert "--target_recall=0.99 cannot be met" in warnings[0]
    assert "--target_precision=0.99 cannot be met" in warnings[1]


def test_default_thresholds_keep_recall_when_positives_are_rare():
    logits, labels = generate_posts(50_000, seed=1, offset=-6)
    decisions, _ = decide_posts(Policy(), generate_posts(20_000, offset=-6), logits)
    assert (decisions[labels == 1] != "allow").mean() > 0.85


@given(st.tuples(st.floats(0, 1), st.floats(0, 1)))
def test_decisions_are_monotonic_in_the_probability_and_nan_goes_to_review(thresholds):
    policy = Policy(review_at=min(thresholds), flag_at=max(thresholds))
    logits = np.r_[np.linspace(-9, 9, 30), np.nan]
    decisions, _ = decide_posts(policy, generate_posts(50), logits)
    ranks = [("allow", "review", "flag").index(decision) for decision in decisions[:-1]]
    assert ranks == sorted(ranks)
    assert decisions[-1] == "review"


def test_regime_without_both_classes_goes_to_review():
    negatives_only = (np.zeros(9), np.zeros(9, int))
    decisions, warnings = decide_posts(Policy(), negatives_only, np.array([-30.0, 30]))
    assert set(decisions) == {"review"}
    assert len(warnings) == 1
    assert "not calibrated" in warnings[0]


@pytest.mark.parametrize(
    "flags", [{"review_at": 0.9, "flag_at": 0.1}, {"flag_at": 0.5, "target_precision": 0.9}]
)
def test_contradictory_policy_is_rejected(flags):
    with pytest.raises(UserError, match="--flag_at"):
        Policy(**flags)
