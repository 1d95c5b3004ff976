"""Builds the intermediate results of training, for tests of a single stage."""

import jax
import numpy as np

from unisafe_jax.models.head import Hints
from unisafe_jax.models.registry import load_variants
from unisafe_jax.runs.objectives import BinaryObjective
from unisafe_jax.store.store import open_store
from unisafe_jax.training import loop
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.dataset import build_datasets
from unisafe_jax.training.task_selection import select_tasks


def load_datasets(*store_paths, **flags):
    """Returns the TaskDataset of each task."""
    config = TrainConfig(**flags)
    selection = select_tasks([open_store(path) for path in store_paths], config, load_variants())
    return build_datasets(selection, config, load_variants())


def load_fold_ids(store_path, **flags):
    return load_datasets(store_path, **flags)[0].rows.fold_ids


def create_replica(hyperparameters, seed=0):
    return loop.Replica(seed, 0, hyperparameters, BinaryObjective())


def initialize_state(config, replica, batch, train_rows=None, prompts=None):
    """Returns the initial TrainState for a single fold, which by default trains on all rows."""
    rows = np.arange(len(batch.labels))
    train_rows = rows if train_rows is None else np.array(train_rows)
    encoder_ids = (np.zeros(vectors.shape[1], np.int32) for vectors in batch[:2])
    sample = loop.InitializationSample(batch, rows, Hints(*encoder_ids, prompts))
    folds = loop.FoldIndices(train_rows[None], rows[None])
    return loop.create_train_state(config, replica, *jax.device_put((sample, folds)))
