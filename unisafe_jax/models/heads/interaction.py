"""A head with a bilinear image-text interaction, which also scores either modality alone."""

import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.head import Extras, Hints, Variables, Variant
from unisafe_jax.models.layers import Dropout, Linear, apply_dropout
from unisafe_jax.models.standardized_head import StandardizedInputHead
from unisafe_jax.posts.item import MODALITIES

# The initial readout weight of a hidden unit that is initialized from a prompt.
_PROMPT_READOUT_WEIGHT = 0.1
_PAIR_DROPOUT_LAYER = 4


class Interaction(StandardizedInputHead):
    """A hidden layer for each modality m, with two readouts u_m and v_m, and a low-rank product.

        logit = v_image + v_text + pair(f_image * f_text)    if both modalities are present
        logit = u_m                                          if only m is present

    f_m (shared_width, B) is an affine map of the standardized embedding, and * is elementwise. The
    extra `alone` (2, B) holds u_image and u_text.
    """

    def forward(
        self, image: Array, text: Array, present: Array, dropout: Dropout | None
    ) -> tuple[Array, Extras]:
        readouts = []
        factors = []
        for modality_index, embeddings in enumerate((image, text)):
            standardized, outputs = self.apply_modality_branch(
                modality_index, embeddings, dropout, self.hidden_width, output_width=2
            )
            readouts.append(outputs)
            layer_name = f"{MODALITIES[modality_index]}_factor"
            factor_layer = Linear(embeddings.shape[1], self.shared_width, name=layer_name)
            factors.append(factor_layer(standardized))
        image_factors, text_factors = factors
        products = apply_dropout(image_factors * text_factors, dropout, _PAIR_DROPOUT_LAYER)
        pair_term = Linear(self.shared_width, 1, name="pair")(products)[0]

        unimodal_logits, bimodal_terms = jnp.stack(readouts, 1)
        selected_unimodal_logits = jnp.where(present.T, unimodal_logits, 0).sum(0)
        has_both = present.all(1)
        logits = jnp.where(has_both, bimodal_terms.sum(0) + pair_term, selected_unimodal_logits)
        return logits, {"alone": unimodal_logits}

    def adapt(
        self, variables: Variables, posts: tuple[Array, Array, Array], hints: Hints
    ) -> Variables:
        """Fits the standardization, and initializes the first hidden units with `hints.prompts`."""
        variables = super().adapt(variables, posts, hints)
        if hints.prompts is None:
            return variables
        image, text, _ = posts
        unit_count = min(len(hints.prompts), self.hidden_width)
        for modality, embeddings in zip(MODALITIES, (image, text), strict=True):
            padding_width = embeddings.shape[1] - hints.prompts.shape[1]
            if padding_width < 0:
                continue
            prompts = jnp.pad(hints.prompts, ((0, 0), (0, padding_width)))
            hidden = variables["params"][f"{modality}_hidden"]
            readout = variables["params"][f"{modality}_readout"]
            hidden["weight"] = hidden["weight"].at[:unit_count].set(prompts[:unit_count])
            readout["weight"] = readout["weight"].at[:, :unit_count].set(_PROMPT_READOUT_WEIGHT)
        return variables


VARIANTS = {
    # The loss already scores every post in all three regimes, so modality dropout adds nothing.
    "interaction": Variant(
        "Interaction head", Interaction, {"modality_dropout": 0}, required_modalities=(False, False)
    ),
}
