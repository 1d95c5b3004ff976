"""Probes of training."""

from functools import partial
from pathlib import Path

from benchmarks.probes import time_call


def time_sweep(store_path: str, seed_count: str) -> float:
    """Returns the seconds to train the paper's configuration, excluding compilation.

    The time ends when the weights are in host memory.
    """
    from benchmarks.training_stages import create_config, load_datasets, train_datasets

    config = create_config(seeds=range(int(seed_count)))
    train = partial(train_datasets, load_datasets(Path(store_path), config), config)
    train()
    return time_call(train)


def time_fold_assignment(store_path: str) -> float:
    """Returns the seconds to find the near-duplicates in train and dev, and assign five folds."""
    from benchmarks.training_stages import create_config, load_datasets

    return time_call(partial(load_datasets, Path(store_path), create_config(folds=5)))


def train_on_arbitrary_labels(store_path: str, run_path: str) -> int:
    """Writes alternating labels to an unlabelled store, and trains `best` on it for one epoch.

    Returns:
        The number of grid points.
    """
    import numpy as np

    import unisafe_jax

    split_directory = Path(store_path, "posts")
    post_count = len(np.load(split_directory / "present.npy"))
    np.save(split_directory / "labels.npy", np.arange(post_count) % 2)
    return len(unisafe_jax.train(store_path, run_path, preset="best", epochs=1, overwrite=True))
