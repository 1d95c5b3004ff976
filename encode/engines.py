"""Applies one mapper to many chunks, in this process or on Ray Data (the `ray` extra)."""

import logging
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from encode.attribute_override import override_attribute
from encode.options import EngineOptions
from unisafe_jax.errors import UserError, require_extra

log = logging.getLogger(__name__)
IMAGES_PER_CHUNK = 128
_GPU_CHUNK_MULTIPLIER = 32
_MEMORY_BYTES_PER_WORKER = 4e9
_MAX_RETRIES = 5  # By default Ray Data retries without limit.
_LOCAL_ADDRESS = re.compile(r"|local|(localhost|127\.[\d.]+|\[::1\]):\d+")

type Mapper = Callable[[Any], Any]
# Each worker calls this once, as creating a mapper loads a model.
type MapperFactory = Callable[[], Mapper]


class Engine(NamedTuple):
    """An executor of chunks.

    Attributes:
        map: Takes a mapper factory and chunks, and yields each chunk's result in order.
        uses_gpu: Whether the mappers run on GPUs.
    """

    map: Callable[[MapperFactory, Iterable[Any]], Iterator[Any]]
    uses_gpu: bool

    @property
    def images_per_chunk(self) -> int:
        """A few seconds of work, which keeps a worker busy and is cheap to repeat."""
        return IMAGES_PER_CHUNK * _GPU_CHUNK_MULTIPLIER if self.uses_gpu else IMAGES_PER_CHUNK


class _WorkerPool(NamedTuple):
    """The number of Ray workers, and the resources of each."""

    size: int
    cpus_per_worker: int
    gpus_per_worker: int


@contextmanager
def open_engine(options: EngineOptions, device: str) -> Iterator[Engine]:
    """Yields the engine that `options` selects, and disconnects from Ray afterwards.

    Args:
        options: The engine flags.
        device: `auto`, `cpu` or `cuda`.

    Raises:
        UserError: Ray cannot be started or joined, or the device is unavailable.
        OSError: A Ray worker failed in every retry.
    """
    if options.engine == "local":
        from encode.linear_kernels import choose_device  # It imports PyTorch.

        yield Engine(_map_locally, uses_gpu=choose_device(device).type == "cuda")
        return
    ray = _start_ray(options.ray_address)
    try:
        pool = _choose_worker_pool(ray, options.ray_workers, device)
        yield Engine(partial(_map_on_ray, pool), uses_gpu=pool.gpus_per_worker > 0)
    except ray.exceptions.RayError as error:
        last_line = [line for line in str(error).splitlines() if line.strip()][-1]
        raise OSError(
            f"A Ray worker failed repeatedly: {last_line[:300]} Try a lower --ray_workers."
        ) from None
    finally:
        ray.shutdown()


def _map_locally(create_mapper: MapperFactory, chunks: Iterable[Any]) -> Iterator[Any]:
    return map(create_mapper(), chunks)


@contextmanager
def isolate_ray(allow_network: bool = False) -> Iterator[Any]:
    """Yields the `ray` module. Nodes that start inside the block contact no outside service.

    Args:
        allow_network: Whether Ray may use other interfaces than loopback, to join a cluster.
    """
    require_extra("ray", "ray")
    os.environ |= {
        # Despite its name, this applies on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(allow_network)),
        "RAY_USAGE_STATS_ENABLED": "0",
        # Under `uv run`, Ray would upload the working directory.
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    import ray
    from ray._private import node, ray_constants
    from ray._private.accelerators import tpu

    with (
        override_attribute(ray_constants, "ENABLE_RAY_CLUSTER", allow_network),
        # These two query cloud metadata addresses, even with the dashboard and usage stats off.
        override_attribute(node.Node, "start_api_server", _skip_call),
        override_attribute(tpu, "_get_tpu_metadata", _skip_call),
    ):
        yield ray


def _skip_call(*args: Any, **kwargs: Any) -> None:
    """Replaces a function of Ray's that must not run."""


def _start_ray(address: str) -> Any:
    """Joins the cluster at `address`, or starts a local one, and returns the `ray` module."""
    with isolate_ray(allow_network=not _LOCAL_ADDRESS.fullmatch(address)) as ray:
        try:
            ray.init(
                address or "local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
        except Exception as error:  # Ray has no common exception type for this.
            reason = str(error).partition("\n")[0]
            raise UserError(
                f"Could not join or start Ray at {address or 'local'}: {reason}"
            ) from None
    return ray


def _choose_worker_pool(ray: Any, requested_size: int, device: str) -> _WorkerPool:
    """By default there is one worker per GPU, or else one per CPU as far as memory allows."""
    resources = ray.cluster_resources()
    cpu_count = int(resources.get("CPU", 0))
    gpu_count = 0 if device == "cpu" else int(resources.get("GPU", 0))
    if not cpu_count or (device == "cuda" and not gpu_count):
        raise UserError(
            f"The Ray cluster has {cpu_count} CPUs and {gpu_count} GPUs. Encoding needs at least "
            "one CPU, and with --device=cuda at least one GPU."
        )
    if not gpu_count:
        memory_limit = max(1, int(resources.get("memory", 0) // _MEMORY_BYTES_PER_WORKER))
        size = requested_size or min(cpu_count, memory_limit)
        return _WorkerPool(size, cpus_per_worker=1, gpus_per_worker=0)
    # A GPU's worker decodes images on its fraction of the node's CPUs.
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cpus_per_gpu = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU")]
    cpus_per_worker = max(1, min(cpus_per_gpu, default=1))
    return _WorkerPool(requested_size or gpu_count, cpus_per_worker, gpus_per_worker=1)


class _RayWorker:
    """A Ray Data actor that maps a row with a pickled chunk to a row with a pickled result."""

    def __init__(self, create_mapper: MapperFactory, cpu_count: int) -> None:
        os.environ["LOKY_MAX_CPU_COUNT"] = str(cpu_count)
        # JAX would preallocate most of the GPU's memory, and leave too little for the encoder.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._create_mapper = create_mapper
        self._mapper: Mapper | None = None

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            if self._mapper is None:
                self._mapper = self._create_mapper()
            result = self._mapper(pickle.loads(row["chunk"]))
        except UserError as error:  # If it were raised here, Ray would wrap it in tracebacks.
            result = error
        return {"index": row["index"], "result": pickle.dumps(result)}


def _map_on_ray(
    pool: _WorkerPool, create_mapper: MapperFactory, chunks: Iterable[Any]
) -> Iterator[Any]:
    """Yields the results in order. Ray restarts a worker that dies, and resubmits its chunks."""
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    rows = [{"index": index, "chunk": pickle.dumps(chunk)} for index, chunk in enumerate(chunks)]
    worker_count = min(pool.size, len(rows))
    log.info(
        "Ray runs %d workers, each with %d CPUs and %d GPUs.",
        worker_count,
        pool.cpus_per_worker,
        pool.gpus_per_worker,
    )
    results = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
        _RayWorker,
        fn_constructor_args=(create_mapper, pool.cpus_per_worker),
        compute=ray.data.ActorPoolStrategy(size=worker_count, max_tasks_in_flight_per_actor=1),
        max_restarts=_MAX_RETRIES,
        max_task_retries=_MAX_RETRIES,
        num_cpus=pool.cpus_per_worker,
        num_gpus=pool.gpus_per_worker,
    )
    batches = results.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow")
    yield from _unpack_in_order(batches)


def _unpack_in_order(batches: Iterable[Any]) -> Iterator[Any]:
    """Yields the results in the workers' Arrow tables by index, and raises any UserError."""
    buffered: dict[int, bytes] = {}
    next_index = 0
    for batch in batches:
        buffered.update(zip(batch["index"].to_pylist(), batch["result"].to_pylist(), strict=True))
        while next_index in buffered:
            result = pickle.loads(buffered.pop(next_index))
            if isinstance(result, UserError):
                raise result
            yield result
            next_index += 1
