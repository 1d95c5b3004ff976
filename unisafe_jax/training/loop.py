"""Training of one model, as pure functions. `executors.py` compiles them and vmaps over replicas.

Shapes: N rows in the data set, B rows in a batch, T tasks that share the rows, F folds, and Di and
Dt values in an image and a text embedding.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from unisafe_jax.models.head import Head, Hints, Variables
from unisafe_jax.models.layers import Dropout
from unisafe_jax.models.modality_dropout import drop_modalities
from unisafe_jax.runs.objectives import Objective
from unisafe_jax.training.sparse_projection import run_with_sparse_projection, sort_by_modalities

# Threefry, unlike rbg, gives a seed the same random numbers at any position in a vmapped batch.
_PRNG_IMPLEMENTATION = "threefry2x32"
PADDING_ROW = -1


class Hyperparameters(NamedTuple):
    """Traced scalars, so that one compiled program serves every value."""

    learning_rate: Any
    weight_decay: Any
    dropout: Any
    modality_dropout: Any
    # By the name of the head's loss term.
    loss_weights: dict[str, Any]


class Replica(NamedTuple):
    """All that differs between the models of one compiled program. Every leaf is traced."""

    seed: Any
    fold_id: Any
    hyperparameters: Hyperparameters
    objective: Objective


@dataclass(frozen=True)
class StaticConfig:
    """All that a compiled program is specialised to, apart from the shapes of its data.

    Attributes:
        head: The Flax module to train.
        batch_size: Rows in one optimiser step.
        mask_per: `row` draws modality dropout for each row, and `batch` once for each batch.
        precision: JAX's name for the matmul precision of a step. None is the backend's default.
        use_sparse_projection: Whether to skip the projector on rows whose modality was dropped.
            It needs a branch, and under vmap both sides of a branch run, so only an unmapped
            replica gains from it.
    """

    head: Head
    batch_size: int
    mask_per: str = "row"
    precision: str | None = None
    use_sparse_projection: bool = False


class Batch(NamedTuple):
    """Rows of a data set: image (B, Di), text (B, Dt), present (B, 2) and labels (B, T)."""

    image: Any
    text: Any
    present: Any
    labels: Any

    def select_rows(self, rows: Any) -> Batch:
        """Gathers `rows` (..., B). A PADDING_ROW gives a row in which no modality is present."""
        batch = Batch(*(array[rows] for array in self))
        return batch._replace(present=batch.present & (rows != PADDING_ROW)[..., None])


class FoldIndices(NamedTuple):
    """Each fold's train_rows (F, max) and validation_rows (F, max), filled with PADDING_ROW.

    Training with a dev split is the case F = 1.
    """

    train_rows: Any
    validation_rows: Any

    def select_fold(self, fold_id: Any) -> FoldIndices:
        """Returns the rows of one fold, without the leading axis."""
        if len(self.train_rows) == 1:
            # With a static index, vmap gathers the validation rows once, not once per replica.
            fold_id = 0
        return FoldIndices(self.train_rows[fold_id], self.validation_rows[fold_id])


class InitializationSample(NamedTuple):
    """The training rows that `Head.adapt` sees, their row indices (B,), and the store's hints."""

    batch: Batch
    rows: Any
    hints: Hints


class TrainState(NamedTuple):
    """The current variables and optimiser state, and the variables of the best epoch so far."""

    variables: Variables
    optimizer_state: optax.OptState
    best_variables: Variables


class EpochMetrics(NamedTuple):
    """Scalars for one replica and epoch. Stacked, they have the shape (replicas, epochs)."""

    train_loss: Any
    validation_loss: Any
    validation_auroc: Any


def create_train_state(
    config: StaticConfig, replica: Replica, sample: InitializationSample, folds: FoldIndices
) -> TrainState:
    """Initialises the head from the replica's seed, and adapts it to the fold's training rows."""
    image, text, present, _ = sample.batch
    variables = config.head.init(_derive_key(replica.seed, 0), image[:1], text[:1], present[:1])
    # Validation rows must not influence even the input statistics.
    train_rows = folds.select_fold(replica.fold_id).train_rows
    is_train = jnp.isin(sample.rows, train_rows, method="binary_search")
    inputs = (image, text, present & is_train[:, None])
    variables = config.head.adapt(variables, inputs, sample.hints)
    optimizer_state = _create_optimizer(replica.hyperparameters).init(variables["params"])
    return TrainState(variables, optimizer_state, best_variables=variables)


def train_epoch(
    config: StaticConfig,
    state: TrainState,
    replica: Replica,
    data: Batch,
    folds: FoldIndices,
    epoch: Array,
) -> tuple[TrainState, EpochMetrics]:
    """Makes one pass over the fold's training rows, then evaluates on its validation rows.

    Args:
        config: The head and the batch size.
        state: The state after the previous epoch.
        replica: The seed, fold, hyperparameters and objective.
        data: All N rows, on the device.
        folds: Indices into `data`.
        epoch: The epoch's number, from 1. With the seed, it determines all random draws.

    Returns:
        The updated state, and the epoch's metrics.
    """
    batch_rows, step_keys = shuffle_into_batches(config, replica, folds, epoch)
    state, loss_sum = train_steps(config, state, replica, data, batch_rows, step_keys)
    train_loss = loss_sum / (batch_rows != PADDING_ROW).sum()

    validation = data.select_rows(folds.select_fold(replica.fold_id).validation_rows)
    logits = compute_logits(config, state.variables, validation)
    loss, auroc = evaluate_logits(config, replica, logits, validation.labels, validation.present)
    return state, EpochMetrics(train_loss, loss, auroc)


def shuffle_into_batches(
    config: StaticConfig, replica: Replica, folds: FoldIndices, epoch: Array
) -> tuple[Array, Array]:
    """Returns an epoch's row indices (steps, B), padded at the end, and key data (steps, 2)."""
    rows = folds.select_fold(replica.fold_id).train_rows
    batch_size = min(config.batch_size, len(rows))
    step_count = math.ceil(len(rows) / batch_size)
    keys = jax.random.split(_derive_key(replica.seed, epoch), step_count + 1)
    shuffled = jax.random.permutation(keys[0], rows)
    padding = step_count * batch_size - len(rows)
    padded = jnp.pad(shuffled, (0, padding), constant_values=PADDING_ROW)
    return padded.reshape(step_count, batch_size), jax.random.key_data(keys[1:])


def train_steps(
    config: StaticConfig,
    state: TrainState,
    replica: Replica,
    data: Batch,
    batch_rows: Array,
    step_keys: Array,
) -> tuple[TrainState, Array]:
    """Takes one step for each row of `batch_rows` (steps, B), which holds indices into `data`.

    Returns:
        The updated state, and the loss summed over all rows that are not padding.
    """

    def run_step(state: TrainState, inputs: tuple[Array, Array]) -> tuple[TrainState, Array]:
        rows, key_data = inputs
        key = jax.random.wrap_key_data(key_data, impl=_PRNG_IMPLEMENTATION)
        batch, dropout = draw_batch(config, data, rows, key, replica.hyperparameters)
        state, loss = train_step(config, state, replica, batch, dropout)
        return state, loss * (rows != PADDING_ROW).sum()

    state, losses = jax.lax.scan(run_step, state, (batch_rows, step_keys))
    return state, losses.sum()


def draw_batch(
    config: StaticConfig, data: Batch, rows: Array, key: Array, hyperparameters: Hyperparameters
) -> tuple[Batch, Dropout]:
    """Gathers `rows` (B,), applies modality dropout, and draws the dropout of hidden units."""
    mask_bits, dropout_salt = jax.random.bits(key, (2, len(rows)))
    uniform = (mask_bits >> 8) / 2**24
    if config.mask_per == "batch":
        uniform = jnp.full_like(uniform, uniform[0])
    present = data.select_rows(rows).present
    present = drop_modalities(present, uniform, hyperparameters.modality_dropout)
    order = sort_by_modalities(present)
    batch = data.select_rows(rows[order])._replace(present=present[order])
    return batch, Dropout(hyperparameters.dropout, dropout_salt)


def train_step(
    config: StaticConfig, state: TrainState, replica: Replica, batch: Batch, dropout: Dropout
) -> tuple[TrainState, Array]:
    """Takes one AdamW step on a batch from `draw_batch`. Returns the new state and the loss."""
    params = state.variables["params"]

    def compute_params_loss(params: Variables) -> tuple[Array, Variables]:
        return compute_loss(config, state.variables | {"params": params}, replica, batch, dropout)

    def compute_gradients() -> Any:
        with jax.default_matmul_precision(config.precision):
            return jax.value_and_grad(compute_params_loss, has_aux=True)(params)

    if config.use_sparse_projection:
        result = run_with_sparse_projection(config.head, batch.present, compute_gradients)
    else:
        result = compute_gradients()
    (loss, collections), gradients = result

    optimizer = _create_optimizer(replica.hyperparameters)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, params)
    # A fold's last batch can be all padding, which must not update batch statistics.
    previous_collections = {name: state.variables[name] for name in collections}
    collections = optax.tree.where(batch.present.any(), collections, previous_collections)
    variables = {**collections, "params": optax.apply_updates(params, updates)}
    return state._replace(variables=variables, optimizer_state=optimizer_state), loss


def compute_loss(
    config: StaticConfig, variables: Variables, replica: Replica, batch: Batch, dropout: Dropout
) -> tuple[Array, Variables]:
    """Computes `head.loss + sum(weight * term)` over the head's loss terms.

    Returns:
        The scalar loss, and the updated Flax collections other than `params`.
    """
    head = config.head
    (logits, extras), collections = head.apply(
        variables,
        batch.image,
        batch.text,
        batch.present,
        dropout,
        rngs={"dropout": dropout.key},
        mutable=[name for name in variables if name != "params"],
    )
    targets = replica.objective.build_targets(batch.labels, batch.present)
    terms = head.loss_terms(extras, targets)
    weights = replica.hyperparameters.loss_weights
    if terms.keys() != weights.keys():
        raise ValueError(f"loss_terms has {[*terms]}, but loss_weights has {[*weights]}.")
    loss = head.loss(logits, targets)
    for name, term in terms.items():
        loss += weights[name] * term
    return loss, collections


def compute_logits(config: StaticConfig, variables: Variables, batch: Batch) -> Array:
    """Applies the head without dropout. Returns logits (B,), or (B, classes) for a category."""
    logits, _ = config.head.apply(variables, batch.image, batch.text, batch.present)
    return logits


def evaluate_logits(
    config: StaticConfig, replica: Replica, logits: Array, labels: Array, present: Array
) -> tuple[Array, Array]:
    """Returns the cross-entropy and the AUROC, over rows that have a modality."""
    targets = replica.objective.build_validation_targets(labels, present)
    return targets.cross_entropy(logits), replica.objective.compute_auroc(logits, targets)


def update_best_variables(config: StaticConfig, state: TrainState, is_best: Array) -> TrainState:
    """Copies the current variables to `best_variables` if the scalar `is_best` is true."""
    best_variables = optax.tree.where(is_best, state.variables, state.best_variables)
    return state._replace(best_variables=best_variables)


def _create_optimizer(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
    return optax.adamw(hyperparameters.learning_rate, weight_decay=hyperparameters.weight_decay)


def _derive_key(seed: Array, epoch: Array | int) -> Array:
    """Epoch 0 is initialisation. Keys depend on nothing else, so resuming needs no saved key."""
    return jax.random.fold_in(jax.random.key(seed, impl=_PRNG_IMPLEMENTATION), epoch)
