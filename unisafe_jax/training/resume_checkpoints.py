"""Saves the state of unfinished training, so that the same command can resume it."""

import hashlib
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unisafe_jax.files.job_state import load_arrays, save_arrays

MIN_INTERVAL_SECONDS = 1.0
# The minimum ratio of training time to saving time. A GPU trains faster than most disks write.
_STATE_TIME_RATIO = 50
_RESULT_TIME_RATIO = 10
_DEFAULT_DISK_BYTES_PER_SECOND = 3e8


class ResumeCheckpoint:
    """One file that holds the latest state, or the final result, of a list of replicas.

    Args:
        directory: Where the file is kept. With None, nothing is saved.
        description: The static settings that determine the file's content.
        replicas: A pytree of the traced settings. With `description`, it names the file.
    """

    def __init__(self, directory: Path | None, description: str, replicas: Any) -> None:
        digest = hashlib.sha256(description.encode())
        for leaf in jax.tree.leaves(replicas):
            digest.update(np.asarray(leaf).tobytes())
        self._path = directory and directory / f"{digest.hexdigest()[:16]}.npz"
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time
        self._last_save_seconds = 0.0

    def load_tree(self, template: Any) -> Any:
        """Returns the saved pytree if it has as many leaves as `template`, and otherwise None."""
        arrays = self._path and load_arrays(self._path)
        structure = jax.tree.structure(template)
        if not arrays or len(arrays) != len(jax.tree.leaves(template)):
            return None
        return jax.tree.unflatten(structure, arrays.values())

    def save_state_if_due(self, state: Any) -> None:
        """Saves `state` if enough training time has passed since the last save."""
        save_seconds = self._last_save_seconds or _estimate_save_seconds(state)
        interval = MIN_INTERVAL_SECONDS * max(1, _STATE_TIME_RATIO * save_seconds)
        if time.monotonic() - self._last_save_time >= interval:
            self._save_tree(state)

    def save_result_if_due(self, result: Any) -> None:
        """Saves `result`, unless training it again would take little longer than saving it."""
        training_seconds = time.monotonic() - self._start_time
        if training_seconds >= _RESULT_TIME_RATIO * _estimate_save_seconds(result):
            self._save_tree(result)

    def _save_tree(self, tree: Any) -> None:
        start_time = time.monotonic()
        if self._path:
            leaves = jax.tree.leaves(jax.device_get(tree))
            save_arrays(self._path, {str(index): leaf for index, leaf in enumerate(leaves)})
        self._last_save_time = time.monotonic()
        self._last_save_seconds = self._last_save_time - start_time


def _estimate_save_seconds(tree: Any) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree)) / _DEFAULT_DISK_BYTES_PER_SECOND
