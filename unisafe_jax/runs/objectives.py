"""The two training objectives: sigmoid cross-entropy and softmax cross-entropy.

An objective's fields are traced, so tasks with the same kind of objective share a compiled program.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from unisafe_jax.models.losses import ClassTargets, Targets
from unisafe_jax.runs.metrics import compute_auroc


class BinaryObjective(NamedTuple):
    """One logit per row, for labels of 0 and 1.

    Attributes:
        label_column: The task's column in a batch's labels (B, T).
        class_weights: The loss weights of the negative and the positive class.
    """

    label_column: Any = 0
    class_weights: Any = (1.0, 1.0)

    def build_targets(self, labels: Array, present: Array) -> Targets:
        """Returns the training targets of labels (B, T) and present (B, 2)."""
        return Targets(labels[:, self.label_column], present, self.class_weights)

    def build_validation_targets(self, labels: Array, present: Array) -> Targets:
        """Returns the targets of the validation loss, which has no class weights."""
        return Targets(labels[:, self.label_column], present)

    def compute_auroc(self, logits: Array, targets: Any) -> Array:
        """Returns the AUROC of logits (B,), over the rows that have a modality."""
        return compute_auroc(logits, targets.labels, targets.present.any(1).astype(logits.dtype))


class MulticlassObjective(NamedTuple):
    """One logit per row and class. Rows without a label (-1) count as padding.

    Attributes:
        label_column: The task's column in a batch's labels (B, T).
        class_weights: Loss weights (K,). K is the largest class count among the tasks of the
            program, and the weight of a class that this task lacks is 0.
    """

    label_column: Any
    class_weights: Any

    def build_targets(self, labels: Array, present: Array) -> Targets:
        """Returns the training targets of labels (B, T) and present (B, 2)."""
        class_indices = labels[:, self.label_column].astype(jnp.int32)
        is_labelled = class_indices >= 0
        present = present & is_labelled[:, None]
        return ClassTargets(class_indices.clip(0), present, self.class_weights)

    def build_validation_targets(self, labels: Array, present: Array) -> Targets:
        """Returns the targets of the validation loss, which are weighted as in training."""
        return self.build_targets(labels, present)

    def compute_auroc(self, logits: Array, targets: Any) -> Array:
        """Returns the macro one-vs-rest AUROC of logits (B, K), over the classes that occur."""
        log_probabilities = jax.nn.log_softmax(targets.mask_padding_classes(logits))
        one_hot_labels = jax.nn.one_hot(targets.labels, logits.shape[1])
        row_weights = targets.present.any(1).astype(logits.dtype)
        compute_class_aurocs = jax.vmap(compute_auroc, in_axes=(1, 1, None))
        return jnp.nanmean(compute_class_aurocs(log_probabilities, one_hot_labels, row_weights))


type Objective = BinaryObjective | MulticlassObjective
