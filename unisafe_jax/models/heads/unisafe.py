"""UniSafe: a projector for each modality, centroid pooling and one linear classifier."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Extras, Head, Variant
from unisafe_jax.models.layers import Dropout, Linear, Projector
from unisafe_jax.models.losses import Targets


class UniSafe(Head):
    """Projects each modality m into a shared space, and classifies the centroid.

        z_m = projector_m(x_m)
        logit = classifier(mean of z_m over the present modalities)

    The extras `image` and `text` hold z_m (shared_width, B).

    Attributes:
        align_reduction: `mean` or `sum`, the alignment loss's reduction over the dimensions of z.
    """

    align_reduction: str = "mean"

    loss_weights: ClassVar[Mapping[str, float]] = {"align": 0.1}

    def forward(
        self, image: Array, text: Array, present: Array, dropout: Dropout | None
    ) -> tuple[Array, Extras]:
        classifier = Linear(self.shared_width, 1, name="classifier")
        projections = {}
        modality_logits = []
        for layer, (modality, embeddings) in enumerate([("image", image), ("text", text)]):
            input_width = embeddings.shape[1]
            projector = Projector(input_width, self.hidden_width, self.shared_width, name=modality)
            hidden = projector.activations(embeddings, dropout, layer)
            projections[modality] = projector.project(hidden)
            modality_logits.append(projector.classify(hidden, classifier))
        # The classifier is affine, so the centroid's logit is the mean of the modalities' logits.
        logit_sum = jnp.where(present, jnp.stack(modality_logits, 1), 0).sum(1)
        return logit_sum / jnp.maximum(present.sum(1), 1), projections

    def loss_terms(self, extras: Extras, targets: Targets) -> dict[str, Array]:
        """Returns `align`: (z_image - z_text)^2, averaged over the posts with both modalities."""
        squares = jnp.square(extras["image"] - extras["text"])
        distances = squares.mean(0) if self.align_reduction == "mean" else squares.sum(0)
        return {"align": targets.mean(distances, targets.present.all(1))}


VARIANTS = {
    "unisafe": Variant("UniSafe", UniSafe, required_modalities=(False, False)),
    "no_align": Variant("UniSafe without alignment", UniSafe, {"align_weight": 0}),
    "no_moddrop": Variant("UniSafe without modality dropout", UniSafe, {"modality_dropout": 0}),
}
