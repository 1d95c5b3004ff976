"""Calls single stages of training, for benchmarks that need more than a saved run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.models.registry import load_variants
from unisafe_jax.store.store import open_store
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.dataset import TaskDataset, build_datasets
from unisafe_jax.training.grid import expand_grid
from unisafe_jax.training.sweep import Trial, run_sweep
from unisafe_jax.training.task_selection import select_tasks


def create_config(**flags: Any) -> TrainConfig:
    """Resolves flags of `train`, which may include `preset`."""
    return ResolvedFlags([TrainConfig], flags)[TrainConfig]


def load_datasets(store_path: Path, config: TrainConfig) -> list[TaskDataset]:
    """Returns each task's data set, with the rows and folds that `train` would use."""
    registry = load_variants()
    selection = select_tasks([open_store(store_path)], config, registry)
    return build_datasets(selection, config, registry)


def train_datasets(datasets: Sequence[TaskDataset], config: TrainConfig) -> list[Trial]:
    """Trains every grid point of `config`, and writes nothing."""
    return run_sweep(expand_grid(config, datasets, load_variants()))
