"""Checks that run before a sweep, so that a mistake does not cost any training time."""

from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array

from unisafe_jax.errors import UserError
from unisafe_jax.models.inference import compute_pattern_logits
from unisafe_jax.models.registry import wrap_user_code_errors
from unisafe_jax.training import loop
from unisafe_jax.training.grid import GridPoint, ReplicaGroup
from unisafe_jax.training.loop import FoldIndices, InitializationSample, Replica
from unisafe_jax.training.scheduler import TrainingProgram


def check_custom_heads(groups: Sequence[ReplicaGroup]) -> None:
    """Runs one training step and one scoring call for each variant from the user's --heads.

    Raises:
        UserError: The head raises, or its logit for a post depends on the rest of the batch.
    """
    custom_points = {
        point.variant: (group.program, point)
        for group in groups
        for point in group.points
        if point.definition.file
    }
    for name, (program, point) in custom_points.items():
        with wrap_user_code_errors(point.definition.file, f"{name} does not work"):
            _check_custom_head(program, point)


def _check_custom_head(program: TrainingProgram, point: GridPoint) -> None:
    config = program.config
    rows = np.arange(3) % len(program.data.rows.labels)
    batch = program.data.rows.select_rows(rows)._replace(present=np.ones((len(rows), 2), bool))

    def compute_both_logits(sample: InitializationSample, replica: Replica) -> tuple[Array, Array]:
        batch_rows = sample.rows[None]
        state = loop.create_train_state(
            config, replica, sample, FoldIndices(batch_rows, batch_rows)
        )
        step_keys = jnp.zeros((1, 2), np.uint32)
        loop.train_steps(config, state, replica, sample.batch, batch_rows, step_keys)
        stacked_variables = jax.tree.map(lambda leaf: leaf[None], state.variables)
        single_logits = compute_pattern_logits(
            config.head, ((True, True),), stacked_variables, sample.batch.image, sample.batch.text
        )
        with jax.default_matmul_precision("highest"):
            batch_logits = loop.compute_logits(config, state.variables, sample.batch)
        return batch_logits, single_logits[0, :, 0]

    batch_logits, single_logits = jax.jit(compute_both_logits)(
        InitializationSample(batch, np.arange(len(rows)), program.data.hints),
        Replica(0, 0, point.hyperparameters, point.objective),
    )
    if not np.allclose(batch_logits, single_logits, rtol=1e-3, atol=1e-3, equal_nan=True):
        raise ValueError("When dropout is None, a post's logit must not depend on another post.")


def check_host_memory(groups: Sequence[ReplicaGroup]) -> None:
    """Raises UserError if the weights of all seeds and folds cannot fit in host memory."""
    bytes_by_variant: dict[str, int] = defaultdict(int)
    for group in groups:
        model_bytes = 4 * group.program.config.head.count_variables(group.program.data.widths)
        for point in group.points:
            bytes_by_variant[point.variant] = max(bytes_by_variant[point.variant], model_bytes)
    # The peak holds 2 more copies of one variant (queued results, and the best grid point so far),
    # or 9 with folds, whose optimiser states are all live at once.
    extra_copies = 2 if len(groups[0].program.data.folds.train_rows) == 1 else 9
    replica_bytes = sum(bytes_by_variant.values()) + extra_copies * max(bytes_by_variant.values())
    replica_count = len(groups[0].replica_ids)
    required_bytes = replica_count * replica_bytes
    total_bytes = psutil.virtual_memory().total
    if required_bytes > total_bytes:
        raise UserError(
            f"{replica_count:,} models need {required_bytes / 1e9:,.0f} GB of memory, and this "
            f"machine has {total_bytes / 1e9:.0f} GB. Reduce --seeds, --folds or --hidden_width."
        )
