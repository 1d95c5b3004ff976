"""Skips UniSafe's projectors on rows whose modality was dropped, which saves a fifth of a step.

A batch is sorted as image only, both modalities, text only. Its first `margin` rows then almost
always lack text, and its last `margin` rows an image, so each projector can run on a static slice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Head
from unisafe_jax.models.heads.unisafe import UniSafe
from unisafe_jax.models.layers import Projector

# With --modality_dropout=0.3, 98% of batches of 512 have this fraction of each single modality.
_MARGIN_FRACTION = 3 / 16
_MIN_BATCH_SIZE = 256


def sort_by_modalities(present: Array) -> Array:
    """Returns the permutation (B,) that sorts present (B, 2) as image only, both, text only.

    Padding rows alternate between the two ends, where they count toward both margins.
    """
    rank = present[:, 1].astype(jnp.int32) - present[:, 0]
    padding_rank = jnp.where(jnp.arange(len(present)) % 2, 2, -2)
    return jnp.argsort(jnp.where(present.any(1), rank, padding_rank), stable=True)


def has_margins(present: Array, margin: int) -> Array:
    """Returns whether the first `margin` rows lack text and the last `margin` rows an image."""
    has_leading_text = present[:margin, 1].any()
    has_trailing_image = present[len(present) - margin :, 0].any()
    return ~(has_leading_text | has_trailing_image)


def run_with_sparse_projection[Result](
    head: Head, present: Array, apply_head: Callable[[], Result]
) -> Result:
    """Returns `apply_head()`, computed on slices if the batch has both margins.

    Args:
        head: The head that `apply_head` applies. Only UniSafe is sliced.
        present: The modalities (B, 2) of a batch that `sort_by_modalities` has sorted.
        apply_head: A traceable function that applies `head` to that batch.
    """
    batch_size = len(present)
    if type(head) is not UniSafe or batch_size < _MIN_BATCH_SIZE:
        return apply_head()
    margin = int(batch_size * _MARGIN_FRACTION)

    def apply_sliced_head() -> Result:
        with nn.intercept_methods(partial(_slice_projector_call, batch_size, margin)):
            return apply_head()

    return jax.lax.cond(has_margins(present, margin), apply_sliced_head, apply_head)


def _slice_projector_call(
    batch_size: int, margin: int, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """A Flax interceptor that skips the `margin` rows without a Projector's modality.

    Those are the first rows for text, and the last for images. The result is zero-padded to
    `batch_size`.
    """
    if not isinstance(context.module, Projector):
        return method(*args, **kwargs)
    start = margin if context.module.name == "text" else 0
    match context.method_name:
        case "activations":
            embeddings, dropout, layer = args
            rows = slice(start, start + batch_size - margin)
            return method(embeddings[rows], dropout._replace(salt=dropout.salt[rows]), layer)
        case "classify":
            return jnp.pad(method(*args), (start, margin - start))
        case "project":
            # Only the alignment loss reads the projection, and only for rows with both modalities.
            activations = args[0][:, margin - start : batch_size - margin - start]
            return jnp.pad(method(activations), ((0, 0), (margin, margin)))
    return method(*args, **kwargs)
