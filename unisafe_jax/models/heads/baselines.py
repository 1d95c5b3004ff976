"""The paper's baselines, which apply one projector and a linear classifier to a feature vector."""

import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Extras, Head, Variant
from unisafe_jax.models.layers import Dropout, Linear, Projector


class _MLPHead(Head):
    """logit = classifier(projector(features)). A subclass implements `build_features`."""

    def build_features(self, image: Array, text: Array, present: Array) -> Array:
        """Returns one feature vector per post, (B, D), from the arguments of `forward`."""
        raise NotImplementedError

    def forward(
        self, image: Array, text: Array, present: Array, dropout: Dropout | None
    ) -> tuple[Array, Extras]:
        features = self.build_features(image, text, present)
        input_width = features.shape[1]
        projector = Projector(input_width, self.hidden_width, self.shared_width, name="projector")
        classifier = Linear(self.shared_width, 1, name="classifier")
        return projector.classify(projector.activations(features, dropout), classifier), {}


class ImageOnly(_MLPHead):
    """Classifies the image embedding."""

    reads = (True, False)

    def build_features(self, image: Array, text: Array, present: Array) -> Array:
        return image


class TextOnly(_MLPHead):
    """Classifies the text embedding."""

    reads = (False, True)

    def build_features(self, image: Array, text: Array, present: Array) -> Array:
        return text


class LateFusion(_MLPHead):
    """Classifies the concatenated embeddings, (B, Di + Dt)."""

    def build_features(self, image: Array, text: Array, present: Array) -> Array:
        return jnp.concatenate([image, text], 1)


class ImputedFusion(_MLPHead):
    """Classifies the zero-imputed embeddings and the two presence indicators, (B, Di + Dt + 2)."""

    def build_features(self, image: Array, text: Array, present: Array) -> Array:
        return jnp.concatenate([image, text, present], 1)


_NO_MODALITY_DROPOUT = {"modality_dropout": 0}
VARIANTS = {
    "image_only": Variant(
        "Image only", ImageOnly, _NO_MODALITY_DROPOUT, required_modalities=ImageOnly.reads
    ),
    "text_only": Variant(
        "Text only", TextOnly, _NO_MODALITY_DROPOUT, required_modalities=TextOnly.reads
    ),
    "late_fusion": Variant("Late fusion", LateFusion, _NO_MODALITY_DROPOUT),
    "imputed_fusion": Variant("Imputed fusion", ImputedFusion),
}
