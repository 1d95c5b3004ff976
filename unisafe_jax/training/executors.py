"""Compiles `loop.py` for a chunk of replicas, and feeds it from device memory or from disk."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.models.head import Hints
from unisafe_jax.training import loop
from unisafe_jax.training.loop import (
    PADDING_ROW,
    Batch,
    EpochMetrics,
    FoldIndices,
    InitializationSample,
    Replica,
    StaticConfig,
    TrainState,
)

# Rows per replica that a streaming executor reads and transfers at a time.
STREAMING_BLOCK_ROWS = 8192
_TRANSFER_BLOCK_ROWS = 2**18
_MAX_INITIALIZATION_ROWS = 16_384

# vmap's in_axes for an argument that each replica has its own value of, and for a shared one.
_MAPPED = 0
_SHARED = None
_IN_AXES: dict[Callable[..., Any], tuple[int | None, ...]] = {
    loop.create_train_state: (_MAPPED, _SHARED, _SHARED),
    loop.train_epoch: (_MAPPED, _MAPPED, _SHARED, _SHARED, _SHARED),
    loop.shuffle_into_batches: (_MAPPED, _SHARED, _SHARED),
    loop.train_steps: (_MAPPED,) * 5,
    loop.compute_logits: (_MAPPED,) * 2,
    loop.evaluate_logits: (_MAPPED,) * 4,
    loop.update_best_variables: (_MAPPED,) * 2,
}
_STATE_UPDATES = (loop.train_epoch, loop.train_steps, loop.update_best_variables)
_PARTITION_SPECS = {_MAPPED: PartitionSpec("replicas"), _SHARED: PartitionSpec()}


class TrainingData(NamedTuple):
    """What the replicas of one compiled program train on.

    Attributes:
        rows: All rows. The embeddings are read from disk when they are indexed.
        folds: Each fold's indices into `rows`.
        hints: What the store knows about its embeddings, for `Head.adapt`.
    """

    rows: Batch
    folds: FoldIndices
    hints: Hints

    @property
    def widths(self) -> tuple[int, int]:
        """The number of values in an image and in a text embedding."""
        return self.rows.image.shape[1], self.rows.text.shape[1]

    @property
    def nbytes(self) -> int:
        """The size of `rows` in memory."""
        return sum(array.nbytes for array in self.rows)

    def sample_train_rows(self, max_rows: int) -> InitializationSample:
        """Returns at most `max_rows` evenly spaced rows of those that any fold trains on."""
        indices = np.setdiff1d(self.folds.train_rows, [PADDING_ROW])
        indices = indices[:: math.ceil(len(indices) / max_rows)]
        return InitializationSample(self.rows.select_rows(indices), indices, self.hints)


class ReplicaSharding(NamedTuple):
    """A chunk of `chunk_size` replicas, divided equally among the first `device_count` devices.

    A chunk of one replica is not vmapped, so its arrays have no replica axis.
    """

    chunk_size: int
    device_count: int = 1

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(jax.local_devices()[: self.device_count]), ("replicas",))

    def stack_chunk(self, trees: Sequence[Any]) -> Any:
        """Stacks up to `chunk_size` pytrees on the host, padded with copies of the last."""
        if self.chunk_size == 1:
            return jax.tree.map(np.array, trees[0])
        padding = [trees[-1]] * (self.chunk_size - len(trees))
        return jax.tree.map(lambda *leaves: np.array(leaves), *trees, *padding)

    def select_replica(self, chunk: Any, index: int) -> Any:
        """Returns the pytree of one replica in a stacked `chunk`."""
        if self.chunk_size == 1:
            return chunk
        return jax.tree.map(lambda leaf: leaf[index], chunk)

    def transfer_to_device(self, tree: Any, in_axis: int | None = _MAPPED) -> Any:
        """Shards `tree` along its replica axis, or replicates it if `in_axis` is None."""
        if self.device_count == 1:
            return jax.device_put(tree)
        return jax.device_put(tree, NamedSharding(self.mesh, _PARTITION_SPECS[in_axis]))


@functools.cache
def _jit_for_chunk(
    function: Callable[..., Any], config: StaticConfig, sharding: ReplicaSharding
) -> Any:
    """Jits a one-replica function of `loop.py`, mapped over `sharding.chunk_size` replicas."""
    in_axes = _IN_AXES[function]
    mapped: Any = functools.partial(function, config)
    if sharding.chunk_size > 1:
        mapped = jax.vmap(mapped, in_axes)
    if sharding.device_count > 1:
        mapped = jax.shard_map(
            mapped,
            mesh=sharding.mesh,
            in_specs=tuple(_PARTITION_SPECS[axis] for axis in in_axes),
            out_specs=_PARTITION_SPECS[_MAPPED],
            check_vma=False,
        )
    return jax.jit(mapped, donate_argnums=(0,) if function in _STATE_UPDATES else ())


class Executor(ABC):
    """Runs single epochs. `replicas` and `state` each stack `sharding.chunk_size` replicas."""

    def __init__(self, config: StaticConfig, sharding: ReplicaSharding, data: TrainingData) -> None:
        self.config = config
        self.sharding = sharding
        self._data = data
        self._folds = sharding.transfer_to_device(data.folds, _SHARED)
        sample = data.sample_train_rows(_MAX_INITIALIZATION_ROWS)
        self._sample = sharding.transfer_to_device(sample, _SHARED)

    def create_train_state(self, replicas: Replica) -> TrainState:
        """Initialises the training state of `replicas` on the device."""
        return self._jit_function(loop.create_train_state)(replicas, self._sample, self._folds)

    @abstractmethod
    def train_epoch(
        self, state: TrainState, replicas: Replica, epoch: int, check_cancelled: Callable[[], None]
    ) -> tuple[TrainState, EpochMetrics]:
        """As `loop.train_epoch`. It donates `state`, and calls `check_cancelled` between blocks."""

    def update_best_variables(self, state: TrainState, is_best: np.ndarray) -> TrainState:
        """Records the variables of the replicas where `is_best` (replicas,) is true."""
        mask = self.sharding.stack_chunk(list(is_best))
        return self._jit_function(loop.update_best_variables)(state, mask)

    def _jit_function(self, function: Callable[..., Any]) -> Any:
        return _jit_for_chunk(function, self.config, self.sharding)


class OnDeviceExecutor(Executor):
    """Keeps all rows in device memory, so that an epoch is one compiled call.

    The constructor compiles for chunks like `example_replicas`. Otherwise every thread that trains
    a chunk would start the same compilation.
    """

    def __init__(
        self,
        config: StaticConfig,
        sharding: ReplicaSharding,
        data: TrainingData,
        example_replicas: Replica,
    ) -> None:
        super().__init__(config, sharding, data)
        self._rows = self._transfer_rows()
        initializer = self._jit_function(loop.create_train_state).lower(
            example_replicas, self._sample, self._folds
        )
        with ThreadPoolExecutor(1) as pool:
            compiled_initializer = pool.submit(initializer.compile)
            epoch_program = self._jit_function(loop.train_epoch).lower(
                initializer.out_info, example_replicas, self._rows, self._folds, np.int32(1)
            )
            self._compiled_epoch = epoch_program.compile()
            self._compiled_initializer = compiled_initializer.result()

    def create_train_state(self, replicas: Replica) -> TrainState:
        return self._compiled_initializer(replicas, self._sample, self._folds)

    def train_epoch(
        self, state: TrainState, replicas: Replica, epoch: int, check_cancelled: Callable[[], None]
    ) -> tuple[TrainState, EpochMetrics]:
        check_cancelled()
        return self._compiled_epoch(state, replicas, self._rows, self._folds, np.int32(epoch))

    def _transfer_rows(self) -> Batch:
        """Transfers block by block, since a GPU can have more memory than its host."""
        rows = self._data.rows
        blocks = [
            self.sharding.transfer_to_device(rows.select_rows(indices), _SHARED)
            for indices in split_into_chunks(np.arange(len(rows.labels)), _TRANSFER_BLOCK_ROWS)
        ]
        if len(blocks) == 1:
            return blocks[0]
        return jax.tree.map(lambda *arrays: jax.numpy.concatenate(arrays), *blocks)


class StreamingExecutor(Executor):
    """Reads each block of batches from disk when it is needed. The results are the same."""

    def train_epoch(
        self, state: TrainState, replicas: Replica, epoch: int, check_cancelled: Callable[[], None]
    ) -> tuple[TrainState, EpochMetrics]:
        shuffle = self._jit_function(loop.shuffle_into_batches)
        batch_rows, step_keys = jax.device_get(shuffle(replicas, self._folds, np.int32(epoch)))
        step_count, batch_size = batch_rows.shape[-2:]
        steps_per_block = max(1, STREAMING_BLOCK_ROWS // batch_size)
        loss_sums = []
        for start in range(0, step_count, steps_per_block):
            check_cancelled()
            steps = np.s_[..., start : start + steps_per_block, :]
            block, block_rows = self._read_block(batch_rows[steps])
            # Dispatch is asynchronous, so blocks would otherwise accumulate in host memory.
            jax.block_until_ready(state)
            state, loss_sum = self._jit_function(loop.train_steps)(
                state, replicas, block, block_rows, step_keys[steps]
            )
            loss_sums.append(loss_sum)
        row_counts = (batch_rows != PADDING_ROW).sum((-2, -1))
        train_loss = np.float32(np.sum(jax.device_get(loss_sums), 0) / row_counts)
        return state, EpochMetrics(
            train_loss, *self._run_validation(state, replicas, check_cancelled)
        )

    def _read_block(self, batch_rows: np.ndarray) -> tuple[Batch, np.ndarray]:
        """Reads `batch_rows` (..., steps, B). Returns them flattened, and indices into that."""
        *replica_shape, step_count, batch_size = batch_rows.shape
        block = self._data.rows.select_rows(batch_rows.reshape(*replica_shape, -1))
        positions = np.arange(step_count * batch_size, dtype=np.int32).reshape(-1, batch_size)
        return block, np.where(batch_rows == PADDING_ROW, PADDING_ROW, positions)

    def _run_validation(
        self, state: TrainState, replicas: Replica, check_cancelled: Callable[[], None]
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each replica's validation loss and AUROC."""
        rows = self._data.folds.validation_rows[np.asarray(replicas.fold_id)]
        blocks = []
        for start in range(0, rows.shape[-1], STREAMING_BLOCK_ROWS):
            check_cancelled()
            batch = self._data.rows.select_rows(rows[..., start : start + STREAMING_BLOCK_ROWS])
            logits = self._jit_function(loop.compute_logits)(state.variables, batch)
            blocks.append((np.asarray(logits), batch.labels, batch.present))
        row_axis = rows.ndim - 1
        logits, labels, present = (
            np.concatenate(arrays, row_axis) for arrays in zip(*blocks, strict=True)
        )
        return self._jit_function(loop.evaluate_logits)(replicas, logits, labels, present)
