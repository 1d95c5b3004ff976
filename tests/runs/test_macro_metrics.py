"""Macro averages against scikit-learn, with absent classes."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_fscore_support

from unisafe_jax.runs.metrics import compute_binary_metrics, compute_multiclass_metrics


def generate_pairs(class_count):
    class_index = st.integers(0, class_count - 1)
    return st.lists(st.tuples(class_index, class_index), min_size=1, max_size=8)


def assert_matches_sklearn(record, labels, predictions):
    expected = precision_recall_fscore_support(
        labels, predictions, average="macro", zero_division=0
    )
    actual = [record[f"macro_{name}"] for name in ("precision", "recall", "f1")]
    assert actual == pytest.approx(expected[:3])


@given(generate_pairs(2))
@example([(1, 1), (1, 1)])
def test_binary_macro_metrics_match_sklearn(pairs):
    labels, predictions = np.transpose(pairs)
    assert_matches_sklearn(compute_binary_metrics(predictions - 0.5, labels), labels, predictions)


@given(generate_pairs(5))
def test_multiclass_macro_metrics_match_sklearn(pairs):
    labels, predictions = np.transpose(pairs)
    assert_matches_sklearn(
        compute_multiclass_metrics(np.eye(5)[predictions], labels), labels, predictions
    )
