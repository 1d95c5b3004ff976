"""Saves and loads a tree of NumPy arrays with Orbax."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint.experimental.v1 as ocp

_DATA_FILE_BYTES = 2**25
# An upper bound for Orbax's metadata and the run's manifest.
_METADATA_BYTES = 2**20


def save_array_tree(path: Path, tree: dict[str, Any]) -> None:
    """Writes a checkpoint.

    Args:
        path: The absolute path of a new directory, whose parent exists.
        tree: Nested dicts of NumPy arrays.

    Raises:
        OSError: The disk is full, or a write failed.
    """
    _check_disk_space(path.parent, sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
    try:
        with _suppress_orbax_tracebacks():
            _run_in_thread(_write_checkpoint, path, tree)
    except ValueError as error:  # TensorStore reports a failed write as a ValueError.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        reason = os.strerror(int(code[1])) if code else str(error)[:200]
        raise OSError(f"Could not write the checkpoint in {path.parent}: {reason}.") from None


def load_array_tree(path: Path) -> dict[str, Any]:
    """Returns the tree that `save_array_tree` wrote to the absolute `path`."""
    return dict(_run_in_thread(ocp.load, path))


def _check_disk_space(directory: Path, array_bytes: int) -> None:
    """After one failed write, TensorStore prints a traceback for each pending write."""
    required_bytes = array_bytes + _METADATA_BYTES
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise OSError(
            errno.ENOSPC,
            f"The checkpoint needs {required_bytes / 1e6:,.1f} MB, and {directory} has "
            f"{free_bytes / 1e6:,.1f} MB free. Free some disk space.",
        )


@contextmanager
def _suppress_orbax_tracebacks() -> Iterator[None]:
    """Each of Orbax's threads logs the traceback of an error that is also raised to the caller."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    logger = logging.getLogger("absl")
    logger.addFilter(has_no_traceback)
    try:
        yield
    finally:
        logger.removeFilter(has_no_traceback)


def _write_checkpoint(path: Path, tree: dict[str, Any]) -> None:
    context = ocp.Context()
    # Weights hardly compress, and files of this size are written and hashed in parallel.
    context.array.saving.use_compression = False
    context.array.saving.storage_options.chunk_byte_size = _DATA_FILE_BYTES
    context.array.saving.ocdbt_target_data_file_size = _DATA_FILE_BYTES
    context.memory.deepcopy_host_arrays = False
    with context:
        ocp.save(path, tree)


def _run_in_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Orbax starts an event loop, and a notebook's main thread already runs one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()
