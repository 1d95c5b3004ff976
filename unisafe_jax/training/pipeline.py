"""Training from top to bottom: from stores and flags to a saved run."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from unisafe_jax.files.atomic_output import is_result_of, write_directory_atomically
from unisafe_jax.files.manifest import WORK_DIRECTORY
from unisafe_jax.models.registry import load_variants
from unisafe_jax.runs.checkpoint import save_run
from unisafe_jax.runs.run import Run, compute_store_paths, record_splits
from unisafe_jax.store.split import find_trained_scripts
from unisafe_jax.store.store import Store
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.dataset import build_datasets
from unisafe_jax.training.grid import expand_grid
from unisafe_jax.training.head_collection import HeadCollection
from unisafe_jax.training.history import write_history
from unisafe_jax.training.job_fingerprint import compute_job_fingerprint
from unisafe_jax.training.sweep import Trial, run_sweep
from unisafe_jax.training.task_selection import select_tasks

log = logging.getLogger(__name__)
_FLAGFILE = "train.flags"


def train_run(
    stores: Sequence[Store],
    config: TrainConfig,
    output_directory: Path,
    *,
    heads_file: Path | None = None,
    overwrite: bool = False,
    flagfile_text: str = "",
) -> None:
    """Trains, calibrates and saves a run, unless `output_directory` already holds that run.

    Args:
        stores: The store to train and validate on, followed by any that add training posts.
        config: The flags.
        output_directory: Where the run appears once it is complete.
        heads_file: A Python file that defines further variants.
        overwrite: Whether to replace a run that is already there.
        flagfile_text: The resolved flags, which are saved so that the run can be reproduced.
    """
    registry = load_variants(heads_file)
    selection = select_tasks(stores, config, registry)
    job = compute_job_fingerprint(stores[0], selection, config, heads_file)
    if not overwrite and is_result_of(job, output_directory, "run"):
        log.info("%s is up to date. --overwrite trains it again.", output_directory)
        return

    input_paths = [store.path for store in stores]
    with write_directory_atomically(
        output_directory, "run", overwrite, input_paths, job
    ) as staging_directory:
        datasets = build_datasets(selection, config, registry)
        groups = expand_grid(config, datasets, registry)
        trials = run_sweep(groups, checkpoint_directory=staging_directory / WORK_DIRECTORY)
        # The run stores the config's field names, so a renamed field needs a migration.
        run = calibrate_tasks(trials, selection.store, output_directory, asdict(config))

        write_history(staging_directory, [trial.history for trial in trials])
        (staging_directory / _FLAGFILE).write_text(flagfile_text, encoding="utf-8")
        save_run(run, staging_directory, job)
    log.info("Saved the run in %s.", output_directory)


def calibrate_tasks(
    trials: Sequence[Trial],
    store: Store,
    output_directory: Path,
    recorded_config: dict[str, object],
) -> Run:
    """Calibrates each task's best models on its validation rows, and assembles the run.

    Args:
        trials: The result of `run_sweep`.
        store: The first store, restricted to the encoders that the heads read.
        output_directory: The run's final location.
        recorded_config: The flags, as the manifest records them.
    """
    datasets = list(
        {trial.point.dataset.task.name: trial.point.dataset for trial in trials}.values()
    )
    best_models = {trial.point.variant: trial.model for trial in trials if trial.model}
    models = HeadCollection(
        output_directory,
        {name: best_models[name] for dataset in datasets for name in dataset.definitions},
        datasets[0].widths,
    )
    tasks = []
    for dataset in datasets:
        is_validation = dataset.rows.is_validation
        calibrated_task = dataset.task.calibrate_models(
            models,
            posts=dataset.rows.select_features(is_validation),
            labels=dataset.labels[is_validation],
            fold_ids=dataset.rows.fold_ids[is_validation],
            is_random_sample=dataset.is_random_sample[is_validation],
        )
        tasks.append(calibrated_task)

    split_lists = [rows.splits for rows in dict.fromkeys(dataset.rows for dataset in datasets)]
    return Run(
        path=output_directory,
        models=models,
        tasks=tasks,
        config=recorded_config,
        widths=datasets[0].widths,
        encoder=store.encoder,
        store_paths=compute_store_paths(store.path, output_directory),
        scripts=find_trained_scripts([split for split, role in split_lists[0] if role == "train"]),
        **record_splits(output_directory, *split_lists),
    )
