"""The epoch loop: trains replicas, applies early stopping, and checkpoints for resumption."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.models.head import Variables
from unisafe_jax.training.early_stopping import EarlyStopping
from unisafe_jax.training.executors import Executor
from unisafe_jax.training.loop import EpochMetrics, Replica, TrainState
from unisafe_jax.training.resume_checkpoints import ResumeCheckpoint


class ReplicaResult(NamedTuple):
    """A replica's host variables at its `best_epoch`, and its metrics (epochs,)."""

    variables: Variables
    best_epoch: int
    metrics: EpochMetrics


@dataclass(frozen=True)
class Runner:
    """Trains a list of replicas epoch by epoch, so that early stopping can compare them.

    Attributes:
        executor: Runs one epoch of one chunk.
        epoch_count: The maximum number of epochs.
        early_stopping: The epoch selection policy.
        map_chunks: Like `map`. It may run the chunks of an epoch concurrently.
        check_cancelled: Raises CancelledError once the sweep has been cancelled.
        report_progress: Receives the number of replica epochs that were completed or skipped.
        offload_to_host: Whether each TrainState moves to host memory between epochs.
    """

    executor: Executor
    epoch_count: int
    early_stopping: EarlyStopping
    map_chunks: Callable[..., Iterator[Any]]
    check_cancelled: Callable[[], None]
    report_progress: Callable[[int], Any]
    offload_to_host: bool

    def train_replicas(
        self, replicas: Sequence[Replica], checkpoint: ResumeCheckpoint
    ) -> list[ReplicaResult]:
        """Trains `replicas`, which are whole early-stopping groups, from `checkpoint` onward."""
        sharding = self.executor.sharding
        replica_chunks = [
            sharding.transfer_to_device(sharding.stack_chunk(chunk))
            for chunk in split_into_chunks(replicas, sharding.chunk_size)
        ]
        states = [
            self._offload_state(self.executor.create_train_state(chunk)) for chunk in replica_chunks
        ]
        history = EpochMetrics(*np.zeros((3, len(replicas), 0), np.float32))

        if result := checkpoint.load_tree(([state.variables for state in states], history)):
            self.report_progress(len(replicas) * self.epoch_count)
            return self._unstack_results(*result)
        if saved := checkpoint.load_tree((states, history)):
            host_states, history = saved
            states = [self._offload_state(sharding.transfer_to_device(s)) for s in host_states]

        epoch = history.train_loss.shape[1]
        self.report_progress(len(replicas) * epoch)
        while epoch < self.epoch_count:
            epoch += 1
            states, history = self._train_epoch(states, replica_chunks, history, epoch)
            self.report_progress(len(replicas))
            selection = self.early_stopping.select_epochs(history.validation_auroc)
            is_best = split_into_chunks(selection.best_epochs == epoch, sharding.chunk_size)
            states = list(map(self._update_best_variables, states, is_best, strict=True))
            if selection.last_epochs.max() <= epoch:
                break
            checkpoint.save_state_if_due((states, history))
        self.report_progress(len(replicas) * (self.epoch_count - epoch))

        result = jax.device_get(([state.best_variables for state in states], history))
        checkpoint.save_result_if_due(result)
        return self._unstack_results(*result)

    def _train_epoch(
        self,
        states: list[TrainState],
        replica_chunks: list[Replica],
        history: EpochMetrics,
        epoch: int,
    ) -> tuple[list[TrainState], EpochMetrics]:
        """Trains each chunk for one epoch, and appends a column to `history`."""
        results = list(self.map_chunks(partial(self._train_chunk, epoch), states, replica_chunks))

        def append_column(previous: np.ndarray, *chunk_values: np.ndarray) -> np.ndarray:
            # The last chunk can end in padding replicas.
            return np.column_stack([previous, np.hstack(chunk_values)[: len(previous)]])

        history = jax.tree.map(append_column, history, *(metrics for _, metrics in results))
        return [state for state, _ in results], history

    def _train_chunk(
        self, epoch: int, state: TrainState, replicas: Replica
    ) -> tuple[TrainState, EpochMetrics]:
        if self.offload_to_host:
            state = self.executor.sharding.transfer_to_device(state)
        state, metrics = self.executor.train_epoch(state, replicas, epoch, self.check_cancelled)
        return self._offload_state(state), jax.device_get(metrics)

    def _update_best_variables(self, state: TrainState, is_best: np.ndarray) -> TrainState:
        if not is_best.any():
            return state
        return self._offload_state(self.executor.update_best_variables(state, is_best))

    def _offload_state(self, state: TrainState) -> TrainState:
        return jax.device_get(state) if self.offload_to_host else state

    def _unstack_results(
        self, variable_chunks: list[Variables], history: EpochMetrics
    ) -> list[ReplicaResult]:
        """A replica's metrics end at its own last epoch, even if others trained for longer."""
        sharding = self.executor.sharding
        selection = self.early_stopping.select_epochs(history.validation_auroc)
        results = []
        for index, (best_epoch, last_epoch) in enumerate(zip(*selection, strict=True)):
            chunk_index, position = divmod(index, sharding.chunk_size)
            variables = sharding.select_replica(variable_chunks[chunk_index], position)
            metrics = EpochMetrics(*(values[index, :last_epoch] for values in history))
            results.append(ReplicaResult(variables, int(best_epoch), metrics))
        return results
