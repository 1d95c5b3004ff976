"""Identifies a job and saves its progress, so that the same command can resume it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unisafe_jax.files.atomic_file import write_file_atomically
from unisafe_jax.settings import Settings

log = logging.getLogger(__name__)
# Everything that determines a job's result. A key is either `--FLAG`, with the flag's value, or a
# description of some data, with its checksum.
JobFingerprint = dict[str, Any]
# Keys are hashed into stored digests and cannot change, so messages show these names instead.
_DISPLAY_NAMES = {
    "the heads": "the --heads file",
    "the prompts": "the prompt embeddings",
    "the store's encoder": "the store's encoder settings",
    "the store's first encoder": "the reference encoder",
    "the categories": "the category definitions or data",
    "the added stores": "the data of the added stores",
    "the posts that were sought out": "the set of model-selected posts",
    "the groups": "the --group_by values",
    "the added groups": "the --group_by values of the added stores",
    "the joined run": "the --join run",
}


def fingerprint_flags(*settings_groups: Settings) -> JobFingerprint:
    """Returns the value of every flag under the key `--FLAG`. A tuple is joined with commas."""
    fingerprint = {}
    for settings in settings_groups:
        for name in settings.get_flags():
            value = getattr(settings, name)
            if isinstance(value, tuple):
                value = ",".join(map(str, value))
            fingerprint[f"--{name}"] = value
    return fingerprint


def describe_differences(old_job: JobFingerprint, new_job: JobFingerprint) -> list[str]:
    """Returns a phrase for each key whose value differs between the two jobs."""
    phrases = []
    for key in new_job | old_job:
        old_value = old_job.get(key)
        new_value = new_job.get(key)
        if old_value == new_value:
            continue
        if key.startswith("--"):
            phrases.append(f"{key} was {old_value!r}, and is now {new_value!r}")
        else:
            phrases.append(f"{_DISPLAY_NAMES.get(key, key)} changed")
    return phrases


def save_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes `arrays` atomically as an .npz file."""
    with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def load_arrays(path: Path) -> dict[str, np.ndarray] | None:
    """Reads an .npz file. Returns None if it is missing or damaged, so that it is recomputed."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except FileNotFoundError:
        return None
    except Exception:  # NumPy's header parser and zipfile raise many types for a damaged file.
        log.warning("%s is damaged, so that part of the job is computed again.", path)
        return None
