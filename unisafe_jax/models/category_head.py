"""The multiclass head that every category uses, independently of the main label's head."""

import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Extras, Variant
from unisafe_jax.models.layers import Dropout
from unisafe_jax.models.standardized_head import StandardizedInputHead


class CategoryHead(StandardizedInputHead):
    """A hidden layer for each modality m, with two readouts of K logits: u_m and v_m.

        logits = v_image + v_text    if both modalities are present
        logits = u_m                 if only m is present

    The logits are (B, K). The extra `alone` (2, B, K) holds u_image and u_text.

    Attributes:
        class_count: K.
    """

    class_count: int = 2

    @property
    def logit_shape(self) -> tuple[int, ...]:
        return (self.class_count,)

    def forward(
        self, image: Array, text: Array, present: Array, dropout: Dropout | None
    ) -> tuple[Array, Extras]:
        readouts = []
        for modality_index, embeddings in enumerate((image, text)):
            # A modality that the store lacks is one column of zeros, and needs no hidden layer.
            hidden_width = self.hidden_width if embeddings.shape[1] > 1 else 1
            _, outputs = self.apply_modality_branch(
                modality_index, embeddings, dropout, hidden_width, 2 * self.class_count
            )
            # A class's two outputs are adjacent, so removing trailing classes truncates the layer.
            readouts.append(outputs.reshape(self.class_count, 2, -1).transpose(1, 2, 0))
        unimodal_logits, bimodal_terms = jnp.stack(readouts, 1)
        selected_unimodal_logits = jnp.where(present.T[..., None], unimodal_logits, 0).sum(0)
        has_both = present.all(1)[:, None]
        logits = jnp.where(has_both, bimodal_terms.sum(0), selected_unimodal_logits)
        return logits, {"alone": unimodal_logits}


def create_category_variant(name: str, class_count: int) -> Variant:
    """Returns the variant that predicts the category `name`, with `class_count` logits a post."""
    return Variant(
        title=name,
        head=CategoryHead,
        fixed={"modality_dropout": 0, "hidden_width": 64, "shared_width": 0},
        required_modalities=(False, False),
        arguments={"class_count": class_count},
    )
