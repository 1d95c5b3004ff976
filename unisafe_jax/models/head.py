"""The base class of all heads, and `Variant`, which pairs a head with fixed hyperparameters."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from unisafe_jax.models.layers import Dropout
from unisafe_jax.models.losses import Targets

# Intermediate arrays that `Head.forward` passes to `Head.loss_terms`, by name.
Extras = dict[str, Array]
# Flax's variable collections, such as {"params": ..., "batch_stats": ...}.
Variables = Any


class Hints(NamedTuple):
    """A store's metadata about its embeddings, for `Head.adapt`.

    Attributes:
        image_owners: The index (Di,) of the encoder that produced each image dimension.
        text_owners: The index (Dt,) of the encoder that produced each text dimension.
        prompts: P zero-shot directions (P, D) toward harmful content, in the first D dimensions of
            an embedding. None if the store has none.
    """

    image_owners: Any
    text_owners: Any
    prompts: Any = None


class Head(nn.Module):
    """A classifier of image and text embeddings. A subclass implements `forward`.

    Attributes:
        hidden_width: The value of --hidden_width.
        shared_width: The value of --shared_width.
        reads: Whether the head uses (the image, the text).
        loss_weights: The default weight of each of `loss_terms`. The flag --NAME_weight sets or
            sweeps the weight of the term NAME.
    """

    hidden_width: int = 512
    shared_width: int = 256

    reads: ClassVar[tuple[bool, bool]] = (True, True)
    loss_weights: ClassVar[Mapping[str, float]] = {}

    @nn.compact
    def __call__(
        self, image: Array, text: Array, present: Array, dropout: Dropout | None = None
    ) -> tuple[Array, Extras]:
        """Sets absent modalities to zero, calls `forward`, and validates its result."""
        chex.assert_rank([image, text], 2)
        chex.assert_shape(present, (len(image), 2))
        chex.assert_equal_shape_prefix([image, text], 1)
        # Unlike a multiplication by zero, `where` also removes NaN.
        image = jnp.where(present[:, :1], image, 0)
        text = jnp.where(present[:, 1:], text, 0)
        with nn.intercept_methods(partial(_mask_batch_norm_padding, present.any(1))):
            result = self.forward(image, text, present, dropout)
        if not isinstance(result, tuple):
            raise TypeError("forward must return logits and extras, as in: return logits, {}")
        logits, extras = result
        chex.assert_shape(
            logits,
            (len(image), *self.logit_shape),
            custom_message="forward must return one logit per post.",
        )
        return logits, dict(extras or {})

    @property
    def logit_shape(self) -> tuple[int, ...]:
        """The shape of one post's logits: (), or (K,) for a category's head."""
        return ()

    def forward(
        self, image: Array, text: Array, present: Array, dropout: Dropout | None
    ) -> tuple[Array, Extras]:
        """Computes the logits of a batch.

        Args:
            image: Embeddings (B, Di), which are zero where the image is absent.
            text: Embeddings (B, Dt), which are zero where the text is absent.
            present: Whether each post has (an image, a text), as booleans (B, 2).
            dropout: The batch's dropout in training, and None in inference.

        Returns:
            The logits (B, *logit_shape), and the extras that `loss_terms` needs.
        """
        raise NotImplementedError

    def loss(self, logits: Array, targets: Targets) -> Array:
        """Returns the scalar main loss of the logits from `forward`: by default, cross-entropy."""
        return targets.cross_entropy(logits)

    def loss_terms(self, extras: Extras, targets: Targets) -> dict[str, Array]:
        """Computes the auxiliary losses.

            total loss = loss(logits, targets) + sum over names of weight[name] * term[name]

        Args:
            extras: The second result of `forward`.
            targets: The batch's labels and modalities.

        Returns:
            An unweighted scalar for each name in `loss_weights`.
        """
        return {}

    def adapt(
        self, variables: Variables, posts: tuple[Array, Array, Array], hints: Hints
    ) -> Variables:
        """Applies a data-dependent initialization. By default it changes nothing.

        Args:
            variables: Randomly initialized variables, which may be modified in place.
            posts: The image (N, Di), text (N, Dt) and present (N, 2) arrays of training posts.
            hints: The store's metadata about the embeddings.

        Returns:
            The variables that training starts from.
        """
        return variables

    def compute_variable_shapes(self, widths: Sequence[int]) -> Variables:
        """Returns the variables as `jax.ShapeDtypeStruct` leaves, without allocating them.

        Args:
            widths: (Di, Dt). A width of 0 is a modality that the store lacks.
        """
        embeddings = [np.zeros((1, max(width, 1)), np.float32) for width in widths]
        present = np.ones((1, 2), bool)
        return jax.eval_shape(lambda: self.init(jax.random.key(0), *embeddings, present))

    def count_variables(self, widths: Sequence[int]) -> int:
        """Returns the number of scalars in all variables, for embeddings of these `widths`."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.compute_variable_shapes(widths)))


def _mask_batch_norm_padding(
    is_post: Array, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """A Flax interceptor: `nn.BatchNorm` computes statistics only where `is_post` (B,) is true."""
    if isinstance(context.module, nn.BatchNorm) and args and args[0].shape[:1] == is_post.shape:
        # A batch of only padding is left unmasked, as the mean of no rows is NaN.
        row_mask = is_post | ~is_post.any()
        feature_axes = [1] * (args[0].ndim - 1)
        kwargs = {"mask": row_mask.reshape(-1, *feature_axes)} | kwargs
    return method(*args, **kwargs)


@dataclass(frozen=True)
class Variant:
    """A model that --variants can name.

    Attributes:
        title: The name that tables and figures show.
        head: The subclass of `Head`.
        fixed: Hyperparameter values that override the flags, as `{"modality_dropout": 0}`.
        required_modalities: Whether the variant is skipped in a store without (images, texts).
        file: The name of the --heads file that defines it. None for a built-in variant.
        arguments: Further keyword arguments of the head's constructor.
    """

    title: str
    head: type[Head]
    fixed: Mapping[str, float] = field(default_factory=dict)
    required_modalities: tuple[bool, bool] = (True, True)
    file: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def create_head(self, settings: Mapping[str, float]) -> Head:
        """Returns the Flax module for the `hidden_width` and `shared_width` in `settings`."""
        return self.head(
            hidden_width=int(settings["hidden_width"]),
            shared_width=int(settings["shared_width"]),
            **self.arguments,
        )
