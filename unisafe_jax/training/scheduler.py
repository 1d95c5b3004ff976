"""Fits replicas to the hardware: vmapped chunks on a GPU, and one replica per core on a CPU."""

import logging
import math
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.training.early_stopping import EarlyStopping
from unisafe_jax.training.executors import (
    STREAMING_BLOCK_ROWS,
    Executor,
    OnDeviceExecutor,
    ReplicaSharding,
    StreamingExecutor,
    TrainingData,
)
from unisafe_jax.training.loop import Replica, StaticConfig
from unisafe_jax.training.resume_checkpoints import ResumeCheckpoint
from unisafe_jax.training.runner import ReplicaResult, Runner

log = logging.getLogger(__name__)

# The weights, both Adam moments, the best weights and the gradients, plus temporaries.
_WEIGHT_COPIES = 8
_ACTIVATION_COPIES = 12
_MAX_RESIDENT_BYTES_ON_CPU = 2**30
# Host memory for streamed blocks, of which each replica has its own.
_MAX_STREAMING_BYTES = 2**29
# One chunk computes while the other's results are copied to the host.
_CONCURRENT_GPU_CHUNKS = 2
# A chunk of this size saturates a GPU, and a larger one would only delay the first results.
_MAX_CHUNK_BYTES = 2**32


@dataclass(frozen=True)
class TrainingProgram:
    """What one compiled program trains.

    Attributes:
        name: Distinguishes its resume checkpoints from those of a head with the same class name.
        config: The head, batch size and precision.
        data: The rows and folds.
        epoch_count: The maximum number of epochs.
        early_stopping: The epoch selection policy.
        vmap_width: Replicas per device in a chunk. 0 is automatic.
        max_resident_bytes: Larger data streams from disk. 0 is automatic.
    """

    name: str
    config: StaticConfig
    data: TrainingData
    epoch_count: int
    early_stopping: EarlyStopping = EarlyStopping()
    vmap_width: int = 0
    max_resident_bytes: float = 0


class _MemoryPlan(NamedTuple):
    """The choices that set device memory use. None changes a result beyond rounding."""

    is_streaming: bool
    replicas_per_device: int
    concurrent_gpu_chunks: int = _CONCURRENT_GPU_CHUNKS


def train_replicas(
    program: TrainingProgram,
    replicas: Sequence[Replica],
    checkpoint_directory: Path | None = None,
    report_progress: Callable[[int], Any] = lambda epoch_count: None,
) -> Generator[ReplicaResult]:
    """Trains `replicas` in chunks of equal size, so that one compilation serves them all.

    Other processes can hold much of a device, so after an out-of-memory error the remaining
    replicas are retried with smaller chunks, and finally with streamed data.

    Args:
        program: The model, data and schedule.
        replicas: Whole early-stopping groups.
        checkpoint_directory: Where to keep resume checkpoints. None keeps none.
        report_progress: Receives the number of replica epochs that were completed or skipped.

    Yields:
        The result of each replica, in order.

    Raises:
        OSError: Not even one replica fits in device memory.
    """
    is_streaming = program.data.nbytes > (program.max_resident_bytes or _get_resident_limit())
    plan = _MemoryPlan(is_streaming, _choose_replicas_per_device(program, is_streaming))
    finished_count = 0
    while remaining := replicas[finished_count:]:
        if plan.is_streaming:
            gigabytes = program.data.nbytes / 1e9
            log.info("The embeddings take %.1f GB, so they stream from disk.", gigabytes)
        work_units, sharding = _partition_replicas(remaining, program.early_stopping, plan)
        results = _train_work_units(
            program, work_units, sharding, plan, checkpoint_directory, report_progress
        )
        try:
            with closing(results):
                for result in results:
                    finished_count += 1
                    yield result
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            plan = _reduce_memory_use(program, plan, sharding)
            log.info(
                "Out of device memory. Retrying with --vmap_width=%d.", plan.replicas_per_device
            )


def _partition_replicas(
    replicas: Sequence[Replica], early_stopping: EarlyStopping, plan: _MemoryPlan
) -> tuple[list[Sequence[Replica]], ReplicaSharding]:
    """Cuts `replicas` into work units: whole early-stopping groups, in one or more chunks."""
    if early_stopping.group_size == 1:
        sharding = _choose_sharding(len(replicas), plan.replicas_per_device)
        return split_into_chunks(replicas, sharding.chunk_size), sharding
    max_chunk_size = plan.replicas_per_device * jax.local_device_count()
    unit_size = early_stopping.group_size * max(1, max_chunk_size // early_stopping.group_size)
    sharding = _choose_sharding(min(len(replicas), unit_size), plan.replicas_per_device)
    return split_into_chunks(replicas, unit_size), sharding


def _choose_sharding(replica_count: int, max_replicas_per_device: int) -> ReplicaSharding:
    """Minimises the number of chunks, and then the padding."""
    device_count = min(jax.local_device_count(), replica_count)
    chunk_count = math.ceil(replica_count / (device_count * max_replicas_per_device))
    replicas_per_device = math.ceil(replica_count / chunk_count / device_count)
    return ReplicaSharding(device_count * replicas_per_device, device_count)


def _train_work_units(
    program: TrainingProgram,
    work_units: Sequence[Sequence[Replica]],
    sharding: ReplicaSharding,
    plan: _MemoryPlan,
    checkpoint_directory: Path | None,
    report_progress: Callable[[int], Any],
) -> Generator[ReplicaResult]:
    """Trains the work units on a thread pool, and yields their results in order."""
    if sharding.device_count > 1:
        log.info(
            "Training %d models at a time on %d devices.",
            sharding.chunk_size,
            sharding.device_count,
        )
    executor = _create_executor(program, sharding, plan, work_units[0][: sharding.chunk_size])
    chunks_per_unit = math.ceil(len(work_units[0]) / sharding.chunk_size)
    chunk_threads = _count_chunk_threads(chunks_per_unit * len(work_units), sharding, plan)
    unit_threads = _count_unit_threads(chunk_threads, chunks_per_unit)
    description = repr(
        (
            program.name,
            executor.config,
            program.epoch_count,
            program.early_stopping,
            plan.is_streaming,
            sharding.chunk_size,
        )
    )
    cancelled = threading.Event()

    def check_cancelled() -> None:
        if cancelled.is_set():
            raise CancelledError

    def train_unit(replicas: Sequence[Replica]) -> list[ReplicaResult]:
        checkpoint = ResumeCheckpoint(checkpoint_directory, description, replicas)
        return runner.train_replicas(replicas, checkpoint)

    with (
        ThreadPoolExecutor(chunk_threads) as chunk_pool,
        ThreadPoolExecutor(unit_threads) as unit_pool,
    ):
        map_chunks: Any = chunk_pool.map if chunks_per_unit > 1 else map
        runner = Runner(
            executor=executor,
            epoch_count=program.epoch_count,
            early_stopping=program.early_stopping,
            map_chunks=map_chunks,
            check_cancelled=check_cancelled,
            report_progress=report_progress,
            offload_to_host=chunks_per_unit > 1 and plan.concurrent_gpu_chunks == 1,
        )
        try:
            for results in unit_pool.map(train_unit, work_units):
                yield from results
        finally:
            cancelled.set()
            unit_pool.shutdown(cancel_futures=True)


def _create_executor(
    program: TrainingProgram,
    sharding: ReplicaSharding,
    plan: _MemoryPlan,
    first_chunk: Sequence[Replica],
) -> Executor:
    config = replace(program.config, use_sparse_projection=sharding.chunk_size == 1)
    if plan.is_streaming:
        return StreamingExecutor(config, sharding, program.data)
    example_replicas = sharding.transfer_to_device(sharding.stack_chunk(first_chunk))
    return OnDeviceExecutor(config, sharding, program.data, example_replicas)


def _count_chunk_threads(chunk_count: int, sharding: ReplicaSharding, plan: _MemoryPlan) -> int:
    """Returns how many chunks compute at once."""
    if sharding.device_count > 1:
        return 1
    if _get_device().platform != "cpu":
        return plan.concurrent_gpu_chunks
    core_count = os.process_cpu_count() or 1
    # Queuing 3 chunks on 2 cores would leave a core idle at the end, so a few chunks all run.
    return chunk_count if chunk_count < 2 * core_count else core_count


def _count_unit_threads(chunk_threads: int, chunks_per_unit: int) -> int:
    """Returns how many work units are in progress at once."""
    unit_count = math.ceil(chunk_threads / chunks_per_unit)
    if 1 < chunks_per_unit <= 8 * chunk_threads:
        # A further unit uses the cores that wait for the last chunk of an epoch.
        unit_count += 1
    return min(chunk_threads, unit_count)


def _reduce_memory_use(
    program: TrainingProgram, plan: _MemoryPlan, sharding: ReplicaSharding
) -> _MemoryPlan:
    """Returns the plan to try after `plan` has run out of device memory."""
    replicas_per_device = sharding.chunk_size // sharding.device_count
    if replicas_per_device > 1 or plan.concurrent_gpu_chunks > 1:
        return _MemoryPlan(plan.is_streaming, math.ceil(replicas_per_device / 4), 1)
    if not plan.is_streaming:
        return _MemoryPlan(True, _choose_replicas_per_device(program, is_streaming=True), 1)
    # A UserError would discard the resume checkpoints.
    raise OSError(
        f"Out of device memory with one replica (--batch_size={program.config.batch_size}, "
        f"--hidden_width={program.config.head.hidden_width}). Lower either value, or stop other "
        "jobs on the device."
    ) from None


def _choose_replicas_per_device(program: TrainingProgram, is_streaming: bool) -> int:
    if program.vmap_width:
        return program.vmap_width
    if _get_device().platform == "cpu":
        return 1
    if is_streaming:
        block_bytes = 4 * STREAMING_BLOCK_ROWS * sum(program.data.widths)
        return max(1, _MAX_STREAMING_BYTES // block_bytes // jax.local_device_count())
    free_bytes = _get_free_device_bytes() - program.data.nbytes
    chunk_bytes = min(int(0.8 * free_bytes) // _CONCURRENT_GPU_CHUNKS, _MAX_CHUNK_BYTES)
    return max(1, chunk_bytes // _estimate_replica_bytes(program))


def _estimate_replica_bytes(program: TrainingProgram) -> int:
    head = program.config.head
    weight_count = head.count_variables(program.data.widths)
    train_row_count = program.data.folds.train_rows.shape[1]
    validation_row_count = program.data.folds.validation_rows.shape[1]
    row_count = max(min(program.config.batch_size, train_row_count), validation_row_count)
    activation_count = row_count * max(head.hidden_width, head.shared_width, *program.data.widths)
    # Shuffling sorts random keys beside the row indices.
    shuffle_count = 4 * train_row_count
    return 4 * (
        _WEIGHT_COPIES * weight_count + _ACTIVATION_COPIES * activation_count + shuffle_count
    )


def _get_resident_limit() -> int:
    """Returns the size in bytes above which the data streams from disk."""
    if _get_device().platform == "cpu":
        return _MAX_RESIDENT_BYTES_ON_CPU // jax.local_device_count()
    # Concatenating the transferred blocks takes a second copy.
    return _get_free_device_bytes() // 3


def _get_free_device_bytes() -> int:
    statistics = _get_device().memory_stats() or {}
    return int(statistics.get("bytes_limit", 2**32) - statistics.get("bytes_in_use", 0))


def _get_device() -> Any:
    return jax.local_devices()[0]
