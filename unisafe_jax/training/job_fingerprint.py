"""Describes everything that determines a run, so that a repeated command resumes or does nothing.

The keys below are hashed into the manifest's `job`. Changing one makes every finished run count as
the result of another command.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unisafe_jax.files.checksums import hash_file, hash_json
from unisafe_jax.files.job_state import JobFingerprint, fingerprint_flags
from unisafe_jax.store.migration import hash_encoder_settings
from unisafe_jax.store.near_duplicates import find_reference_encoder
from unisafe_jax.store.store import Store
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.groups import compute_group_ids
from unisafe_jax.training.task_selection import LabelledSplit, TaskGroup, TaskSelection

# A device with less memory may finish the job.
_HARDWARE_FLAGS = ("--vmap_width", "--resident_mb")
# What these flags select is fingerprinted, and not how the user spelled it.
_SELECTION_FLAGS = ("--encoders", "--group_by", "--categories", "--harmful")


def compute_job_fingerprint(
    first_store: Store, selection: TaskSelection, config: TrainConfig, heads_file: Path | None
) -> JobFingerprint:
    """Returns the flags and the digests of the data that a training job depends on.

    Args:
        first_store: The first store, with all its encoders.
        selection: The result of `select_tasks`.
        config: The flags.
        heads_file: The user's --heads.
    """
    job = fingerprint_flags(config)
    for flag in (*_HARDWARE_FLAGS, *_SELECTION_FLAGS):
        del job[flag]
    if not (config.patience and config.folds):
        del job["--patience"]
    job |= {f"--{name}": list(values) for name, values in config.loss_weights.items()}
    if heads_file:
        job["the heads"] = hash_file(heads_file)

    prompts = selection.store.load_prompt_directions()
    job["the prompts"] = hash_json(None if prompts is None else prompts.tolist())
    job["the store's encoder"] = hash_encoder_settings(selection.store.encoder)
    reference_encoder = find_reference_encoder([first_store])
    has_added_stores = bool(selection.groups[0].added_splits)
    if has_added_stores and reference_encoder != find_reference_encoder([selection.store]):
        # The split digests cover only --encoders, but this encoder selects the added rows.
        job["the store's first encoder"] = str(reference_encoder)

    for group in selection.groups:
        entries = _fingerprint_group(group, config.group_by)
        if group.categories:
            definitions = [category.to_json() for category in group.categories]
            job["the categories"] = hash_json([definitions, entries])
        else:
            job |= entries
    return job


def _fingerprint_group(group: TaskGroup, group_by: str) -> JobFingerprint:
    labelled_splits = [posts.drop_unlabelled() for posts in group.splits if posts.is_labelled.any()]
    splits = [posts.split for posts in labelled_splits]
    names = (f"the split {split.name}" for split in splits)
    entries: JobFingerprint = dict(zip(names, _fingerprint_splits(labelled_splits), strict=True))
    if group.added_splits:
        entries["the added stores"] = hash_json(_fingerprint_splits(group.added_splits))
    model_selected_rows = [np.flatnonzero(split.is_model_selected).tolist() for split in splits]
    if any(model_selected_rows):
        entries["the posts that were sought out"] = hash_json(model_selected_rows)
    if group_by:
        entries["the groups"] = hash_json(compute_group_ids(splits, group_by).tolist())
    if group_by and group.added_splits:
        cells = [list(posts.split.read_cells(group_by)) for posts in group.added_splits]
        entries["the added groups"] = hash_json(cells)
    return entries


def _fingerprint_splits(splits: Sequence[LabelledSplit]) -> list[str]:
    return [posts.split.compute_fingerprint(posts.labels) for posts in splits]
