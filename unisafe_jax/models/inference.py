"""The compiled program that scores posts with a stack of trained heads."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Head, Variables

_GPU_VMAP_WIDTH = 64


@partial(jax.jit, static_argnums=(0, 1))
def compute_pattern_logits(
    head: Head,
    patterns: tuple[tuple[bool, bool], ...],
    variables: Variables,
    image: Array,
    text: Array,
) -> Array:
    """Scores every post once for each pattern of present modalities.

    XLA computes once what the patterns share. As the head is vmapped over single posts, the zeros
    of an absent modality pass through it once, and not once per post.

    Args:
        head: The Flax module.
        patterns: P pairs of (image is present, text is present).
        variables: The variables of M models, stacked on the first axis.
        image: Embeddings (N, Di).
        text: Embeddings (N, Dt).

    Returns:
        Logits (M, N, P), with a last axis of classes for a category's head.
    """

    def score_post(model_variables: Variables, post_image: Array, post_text: Array) -> Array:
        pattern_logits = []
        for has_image, has_text in patterns:
            logits, _ = head.apply(
                model_variables,
                post_image if has_image else jnp.zeros_like(post_image),
                post_text if has_text else jnp.zeros_like(post_text),
                jnp.array([[has_image, has_text]]),
            )
            pattern_logits.append(logits[0])
        return jnp.stack(pattern_logits)

    def score_posts(model_variables: Variables) -> Array:
        return jax.vmap(partial(score_post, model_variables))(image[:, None], text[:, None])

    # By default a GPU rounds to TF32, which would give other scores than a CPU.
    with jax.default_matmul_precision("highest"):
        batch_size = None if jax.default_backend() == "cpu" else _GPU_VMAP_WIDTH
        return jax.lax.map(score_posts, variables, batch_size=batch_size)
