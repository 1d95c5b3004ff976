"""A batch's targets, with the masked mean and the cross-entropies that losses are built from."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

# Its softmax probability underflows to 0, and unlike -inf it leaves gradients finite.
_PADDING_CLASS_LOGIT = -1e4


class Targets(NamedTuple):
    """The targets of a batch, for a binary label.

    Attributes:
        labels: 0 or 1 (B,).
        present: Whether each post has (an image, a text), (B, 2). A row with neither is padding.
        class_weights: The loss weights of (the negative class, the positive class).
    """

    labels: Array
    present: Array
    class_weights: tuple[float, float] = (1.0, 1.0)

    def mean(self, values: Array, where: Array | None = None) -> Array:
        """Averages over the rows that are not padding.

        Args:
            values: One value (B,) per row.
            where: A mask (B,) of the rows to include. None includes all.

        Returns:
            A scalar, which is 0 if no row is included.
        """
        is_included = self.present.any(1) & (True if where is None else where)
        return jnp.where(is_included, values, 0).sum() / jnp.maximum(is_included.sum(), 1)

    def cross_entropy(self, logits: Array, where: Array | None = None) -> Array:
        """Computes the class-weighted binary cross-entropy.

            mean of -w_y (y log p + (1 - y) log(1 - p)),    p = sigmoid(logit)

        Args:
            logits: Log-odds (B,) of the positive class.
            where: A mask (B,) of the rows to include, as for `mean`.

        Returns:
            A scalar.
        """
        weights = jnp.where(self.labels > 0, self.class_weights[1], self.class_weights[0])
        return self.mean(weights * optax.sigmoid_binary_cross_entropy(logits, self.labels), where)


class ClassTargets(Targets):
    """The targets of a batch, for a category.

    `labels` (B,) are class indices, and `class_weights` has K entries. A class of weight 0 is
    padding, which lets categories with different class counts share one compiled program.
    """

    def mask_padding_classes(self, logits: Array) -> Array:
        """Returns `logits` (B, K) with a probability of 0 for each padding class."""
        return jnp.where(jnp.asarray(self.class_weights)[None] > 0, logits, _PADDING_CLASS_LOGIT)

    def cross_entropy(self, logits: Array, where: Array | None = None) -> Array:
        """Computes the class-weighted softmax cross-entropy.

            mean of -w_y log softmax(logits)_y

        Args:
            logits: Unnormalized log-probabilities (B, K).
            where: A mask (B,) of the rows to include, as for `mean`.

        Returns:
            A scalar.
        """
        losses = optax.softmax_cross_entropy_with_integer_labels(
            self.mask_padding_classes(logits), self.labels
        )
        return self.mean(jnp.asarray(self.class_weights)[self.labels] * losses, where)
