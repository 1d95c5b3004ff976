"""Measure the gain from adding a public store to a small labelled sample of the target data.

python -m benchmarks.accuracy.pooling --target=STORE --public=STORE

Each draw samples training posts of --target, and trains `best` without and with --public.
Both runs are evaluated on the other training posts of --target. The output has the sample size,
the two mean AUROCs, and the gain with its 95% interval.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

import unisafe_jax
from benchmarks.inputs import write_store_manifest
from benchmarks.output import print_row
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag, define_required_flag
from unisafe_jax.store.store import open_store


@dataclass(frozen=True)
class Options(Settings):
    target: Path = define_required_flag("The store of the target data, which is sampled.")
    public: Path = define_required_flag("The store to add.")
    labels: int = define_flag(200, "Labelled posts in each sample.", low=20)
    draws: int = define_flag(5, "The number of samples. The interval is over them.", low=2)


command = Command(__doc__, Options)


def _write_sample_store(options: Options, directory: Path, seed: int) -> None:
    """Writes a store whose train split is the sample, and whose test split is the remainder."""
    store = open_store(options.target)
    split = store.open_split("train").drop_unlabelled()
    shuffled_rows = np.random.default_rng(seed).permutation(len(split))
    train_rows, test_rows = np.split(shuffled_rows, [options.labels])
    for split_name, rows in {"train": train_rows, "test": test_rows}.items():
        split_directory = directory / split_name
        split_directory.mkdir(parents=True)
        np.save(split_directory / "image.npy", split.read_stored_vectors(0, rows))
        np.save(split_directory / "text.npy", split.read_stored_vectors(1, rows))
        np.save(split_directory / "labels.npy", split.require_labels()[rows])
    write_store_manifest(directory, store.encoder_json)


def _compare_on_sample(options: Options, seed: int) -> tuple[float, float]:
    """Returns the AUROC of training on one sample without, and with, the public store."""
    with tempfile.TemporaryDirectory() as directory:
        sample_store = Path(directory, "sample")
        baseline_run = Path(directory, "baseline_run")
        pooled_run = Path(directory, "pooled_run")
        _write_sample_store(options, sample_store, seed)
        unisafe_jax.train([sample_store], baseline_run, preset="best", seeds=seed)
        unisafe_jax.train([sample_store, options.public], pooled_run, preset="best", seeds=seed)
        record = unisafe_jax.compare([baseline_run, pooled_run])[0]
    return record["baseline_auroc"], record["auroc"]


def main(**flags: Any) -> None:
    options = ResolvedFlags([Options], flags)[Options]
    auroc_pairs = [_compare_on_sample(options, seed) for seed in range(options.draws)]
    baseline_aurocs, pooled_aurocs = np.transpose(auroc_pairs)
    low, high = stats.ttest_rel(pooled_aurocs, baseline_aurocs).confidence_interval()
    print_row(
        options.labels,
        f"{baseline_aurocs.mean():.4f}",
        f"{pooled_aurocs.mean():.4f}",
        f"{(pooled_aurocs - baseline_aurocs).mean():+.4f} [{low:+.4f}, {high:+.4f}]",
    )


if __name__ == "__main__":
    sys.exit(command.run(main))
