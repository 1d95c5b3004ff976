"""Trains every grid point, and keeps the weights of each variant's best one."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.models.head import Variables
from unisafe_jax.progress import create_progress_bar
from unisafe_jax.runs.head_detector import TrainedVariant
from unisafe_jax.training.grid import GridPoint, ReplicaGroup
from unisafe_jax.training.history import TrialHistory
from unisafe_jax.training.preflight import check_custom_heads, check_host_memory
from unisafe_jax.training.scheduler import train_replicas

# XLA on a CPU uses a NumPy array without a copy only if it is aligned to this many bytes.
_ALIGNMENT_BYTES = 64


@dataclass
class Trial:
    """A trained grid point. Only the best trial of each variant keeps its `model`."""

    point: GridPoint
    history: TrialHistory
    model: TrainedVariant | None


def run_sweep(
    groups: Sequence[ReplicaGroup], checkpoint_directory: Path | None = None
) -> list[Trial]:
    """Trains all groups, one after the other.

    Args:
        groups: The result of `expand_grid`.
        checkpoint_directory: Where to keep resume checkpoints. None keeps none.

    Returns:
        A trial for each grid point, in training order.

    Raises:
        UserError: A check before training failed, or every grid point of a variant diverged.
    """
    check_custom_heads(groups)
    check_host_memory(groups)
    trials = []
    best_trials: dict[str, Trial] = {}
    total_epochs = sum(len(group.replicas) * group.program.epoch_count for group in groups)
    with create_progress_bar(total_epochs, "epochs") as bar:
        for group in groups:
            for trial in _train_group(group, checkpoint_directory, bar.update):
                trials.append(trial)
                _keep_best_model(best_trials, trial)
    for trial in trials:
        if trial.point.variant not in best_trials:
            raise _create_divergence_error(trial.point)
    return trials


def _train_group(
    group: ReplicaGroup, checkpoint_directory: Path | None, report_progress: Callable[[int], Any]
) -> Iterator[Trial]:
    results = train_replicas(group.program, group.replicas, checkpoint_directory, report_progress)
    with closing(results):
        for point in group.points:
            variables, best_epochs, metrics = _stack_next(results, len(group.replica_ids))
            history = TrialHistory(
                point.variant, point.settings, group.replica_ids, metrics, best_epochs
            )
            model = TrainedVariant(
                definition=point.definition,
                settings=point.settings,
                seeds=group.seeds,
                best_epochs=best_epochs.tolist(),
                variables=_trim_padding_classes(variables, point, group),
            )
            yield Trial(point, history, model)


def _keep_best_model(best_trials: dict[str, Trial], trial: Trial) -> None:
    """Updates `best_trials`, and frees the weights of the worse trial. The first wins a tie."""
    best = best_trials.get(trial.point.variant)
    if trial.history.has_diverged:
        trial.model = None
    elif best is None:
        best_trials[trial.point.variant] = trial
    elif trial.history.best_aurocs.mean() > best.history.best_aurocs.mean():
        best.model = None
        best_trials[trial.point.variant] = trial
    else:
        trial.model = None


def _create_divergence_error(point: GridPoint) -> UserError:
    message = (
        f"The loss of {point.variant} became NaN or infinite. Lower --learning_rate, "
        "--weight_decay or the weight of a loss term."
    )
    if point.definition.file:
        message += " Check that the head accepts rows of zeros, which stand for absent modalities."
    return UserError(message)


def _trim_padding_classes(variables: Variables, point: GridPoint, group: ReplicaGroup) -> Variables:
    """Slices stacked variables to the shapes of the task's own, unpadded head."""
    head = point.definition.create_head(point.settings)
    if head.logit_shape == group.program.config.head.logit_shape:
        return variables
    return jax.tree.map(
        lambda stack, leaf: np.ascontiguousarray(stack[:, *map(slice, leaf.shape)]),
        variables,
        head.compute_variable_shapes(group.program.data.widths),
    )


def _stack_next(trees: Iterator[Any], count: int) -> Any:
    """Stacks the next `count` pytrees. Each is copied on arrival, while the device computes."""
    first_tree = next(trees)
    stacks = jax.tree.map(lambda leaf: _allocate_stack(np.asarray(leaf), count), first_tree)
    for index, tree in enumerate(itertools.chain([first_tree], itertools.islice(trees, count - 1))):
        for stack, leaf in zip(jax.tree.leaves(stacks), jax.tree.leaves(tree), strict=True):
            stack[index] = leaf
    return stacks


def _allocate_stack(example: np.ndarray, count: int) -> np.ndarray:
    """Returns an uninitialised, aligned array for `count` arrays like `example`."""
    shape = (count, *example.shape)
    byte_count = math.prod(shape) * example.itemsize
    buffer = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _ALIGNMENT_BYTES
    return buffer[offset : offset + byte_count].view(example.dtype).reshape(shape)
