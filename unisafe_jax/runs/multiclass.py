"""Converts the logits of several classes to probabilities and to one-vs-rest log-odds."""

import numpy as np

from unisafe_jax.runs.metrics import logit

# Keeps the log-odds finite.
_MIN_PROBABILITY = 1e-15


def softmax(logits: np.ndarray) -> np.ndarray:
    """Returns the class probabilities (..., K) of logits (..., K)."""
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_one_vs_rest_logits(logits: np.ndarray) -> np.ndarray:
    """Returns the log-odds (..., K) of each class against all others, from logits (..., K)."""
    return logit(softmax(logits).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
