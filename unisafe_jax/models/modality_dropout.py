"""Modality dropout, for training and for the missing-modality curves."""

import numpy as np
from jax import Array


def drop_modalities[A: (Array, np.ndarray)](present: A, draws: A, rate: A | float) -> A:
    """Drops at most one modality of each post that has both.

    Dropping each modality with probability r, and resampling if both are dropped, gives

        P(image only) = P(text only) = r / (1 + r)

    which needs a single uniform sample per post.

    Args:
        present: Whether each post has (an image, a text), as booleans (..., 2).
        draws: Uniform samples (...) in [0, 1).
        rate: r.

    Returns:
        The modalities (..., 2) that remain. A post with fewer than two is unchanged.
    """
    xp = present.__array_namespace__()
    drop_probability = rate / (1 + rate)
    is_kept = xp.stack([draws >= drop_probability, draws < 1 - drop_probability], axis=-1)
    return present & (is_kept | ~present.all(-1, keepdims=True))
