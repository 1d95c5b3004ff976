"""The base class of the interaction head and the category head."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Extras, Head, Hints, Variables
from unisafe_jax.models.layers import Dropout, Linear, apply_dropout, gelu
from unisafe_jax.models.losses import Targets
from unisafe_jax.posts.item import MODALITIES

# The root-mean-square standard deviation of each encoder's dimensions after standardization.
_INPUT_STD = 0.5
# Bounds the gain of an encoder whose embeddings are constant.
_MIN_TOTAL_VARIANCE = 1e-3


class StandardizedInputHead(Head):
    """A head that standardizes its inputs, and has a loss term for each modality alone.

    A subclass's `forward` returns the extra `alone` (2, B, *logit_shape): the logits from only the
    image and from only the text. Dropout layers 0 to 3 are taken by `apply_modality_branch`.
    """

    loss_weights: ClassVar[Mapping[str, float]] = {"alone": 1.0}

    def standardize_inputs(self, modality: str, embeddings: Array) -> Array:
        """Returns (x - centre) * gain as columns (D, B), for `embeddings` x (B, D).

        `adapt` sets both variables. They are outside `params`, so the optimizer leaves them fixed.
        """
        shape = (1, embeddings.shape[1])
        centre = self.variable("inputs", f"{modality}_centre", jnp.zeros, shape).value
        gain = self.variable("inputs", f"{modality}_gain", jnp.ones, shape).value
        return ((embeddings - centre) * gain).T

    def apply_modality_branch(
        self,
        modality_index: int,
        embeddings: Array,
        dropout: Dropout | None,
        hidden_width: int,
        output_width: int,
    ) -> tuple[Array, Array]:
        """Applies one modality's two-layer perceptron.

            s = dropout(standardize_inputs(x))
            outputs = readout(dropout(gelu(hidden(s))))

        Args:
            modality_index: 0 for the image, 1 for the text.
            embeddings: x (B, D).
            dropout: The batch's dropout, or None in inference.
            hidden_width: The width of the hidden layer.
            output_width: The width of the readout layer.

        Returns:
            s (D, B) and the outputs (output_width, B).
        """
        modality = MODALITIES[modality_index]
        standardized = self.standardize_inputs(modality, embeddings)
        standardized = apply_dropout(standardized, dropout, layer=modality_index)
        hidden_layer = Linear(embeddings.shape[1], hidden_width, name=f"{modality}_hidden")
        hidden = gelu(hidden_layer(standardized))
        hidden = apply_dropout(hidden, dropout, layer=2 + modality_index)
        readout_layer = Linear(hidden_width, output_width, name=f"{modality}_readout")
        return standardized, readout_layer(hidden)

    def loss_terms(self, extras: Extras, targets: Targets) -> dict[str, Array]:
        """Returns `alone`: the sum of each modality's cross-entropy over the posts that have it."""
        terms = map(targets.cross_entropy, extras["alone"], targets.present.T, strict=True)
        return {"alone": sum(terms, jnp.zeros(()))}

    def adapt(
        self, variables: Variables, posts: tuple[Array, Array, Array], hints: Hints
    ) -> Variables:
        """Fits the standardization to the posts that have each modality.

        Each dimension is centred on its mean. All dimensions of one encoder share the gain
        0.5 / sqrt(their mean variance).
        """
        image, text, present = posts
        statistics = variables["inputs"]
        ids_by_modality = (hints.image_owners, hints.text_owners)
        for modality, embeddings, is_present, encoder_ids in zip(
            MODALITIES, (image, text), present.T, ids_by_modality, strict=True
        ):
            row_weights = is_present / jnp.maximum(is_present.sum(), 1)
            mean = row_weights @ embeddings
            variance = row_weights @ jnp.square(embeddings) - jnp.square(mean)
            encoder_variance = _compute_encoder_variance(variance, encoder_ids)
            statistics[f"{modality}_centre"] = mean[None]
            statistics[f"{modality}_gain"] = _INPUT_STD * jax.lax.rsqrt(encoder_variance)[None]
        return variables


def _compute_encoder_variance(variance: Array, encoder_ids: Array) -> Array:
    """Replaces each entry of `variance` (D,) by the mean over the dimensions of its encoder."""
    total_variance = jnp.zeros_like(variance).at[encoder_ids].add(variance)[encoder_ids]
    dimension_count = jnp.zeros_like(variance).at[encoder_ids].add(1)[encoder_ids]
    return jnp.maximum(total_variance, _MIN_TOTAL_VARIANCE) / dimension_count
