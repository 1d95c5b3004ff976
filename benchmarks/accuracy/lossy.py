"""Measure how a lossy export changes the cross-validated AUROC of `best`. Test is not read.

python -m benchmarks.accuracy.lossy --exact=STORE --lossy=STORE
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.fold_metrics import create_fold_masks, estimate_mean_fold_auroc, format_difference
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag, define_required_flag
from unisafe_jax.store.store import open_store
from unisafe_jax.training.config import TrainConfig

if TYPE_CHECKING:
    from unisafe_jax.training.dataset import TaskDataset


@dataclass(frozen=True)
class Options(Settings):
    exact: Path = define_required_flag("A store from the default export.")
    lossy: Path = define_required_flag("The same posts, exported with --int8 or --preset=fast.")
    group_by: str = define_flag("", "A column. Posts with the same value in it stay in one fold.")


command = Command(__doc__, Options)


def _compute_held_out_logits(
    store_path: Path, dataset: TaskDataset, config: TrainConfig
) -> np.ndarray:
    """Trains on the folds of `dataset`, and returns the held-out logits (3, N) by regime."""
    from benchmarks.training_stages import train_datasets
    from unisafe_jax.training.pipeline import calibrate_tasks

    trials = train_datasets([dataset], config)
    # The run is never saved, so its path is not used.
    run = calibrate_tasks(trials, open_store(store_path), Path(), recorded_config={})
    return run.tasks[0].positive_calibration.logits


def main(**flags: Any) -> None:
    from benchmarks.training_stages import create_config, load_datasets

    options = ResolvedFlags([Options], flags)[Options]
    config = create_config(preset="best", group_by=options.group_by)
    (exact_dataset,) = load_datasets(options.exact, config)
    (lossy_dataset,) = load_datasets(options.lossy, config)
    # Folds depend on the embeddings, and other folds would change the AUROC more than the export.
    fold_ids = exact_dataset.rows.fold_ids
    lossy_dataset = replace(lossy_dataset, rows=replace(lossy_dataset.rows, fold_ids=fold_ids))

    exact_features = exact_dataset.rows.features
    has_both = exact_features.present.all(1)
    cosines = (exact_features.image[:] * lossy_dataset.rows.features.image[:]).sum(1)[has_both]
    print(
        f"Image cosine, {len(cosines)} posts: minimum {cosines.min():.4f}, "
        f"mean {cosines.mean():.4f}"
    )

    labels = exact_dataset.labels.astype(int)
    fold_masks = create_fold_masks(fold_ids, has_both)
    exact_logits = _compute_held_out_logits(options.exact, exact_dataset, config)
    lossy_logits = _compute_held_out_logits(options.lossy, lossy_dataset, config)
    for regime_index, regime in enumerate(("both", "image")):
        exact_auroc = estimate_mean_fold_auroc(exact_logits[regime_index], labels, fold_masks)
        lossy_auroc = estimate_mean_fold_auroc(lossy_logits[regime_index], labels, fold_masks)
        print(
            f"AUROC, {regime}: {exact_auroc.value:.4f} exact, {lossy_auroc.value:.4f} lossy, "
            f"{format_difference(lossy_auroc - exact_auroc)}"
        )


if __name__ == "__main__":
    sys.exit(command.run(main))
