"""Cross-validate `best` with several subsets of a store's encoders, on the same folds.

python -m benchmarks.accuracy.encoders --embeddings=STORE --choices=A,A+B [--by=language]

Each row has a subset, its AUROC, its gain over the first subset, and the AUROC of each subgroup.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import unisafe_jax
from benchmarks.fold_metrics import (
    FOLD_COUNT,
    create_fold_masks,
    estimate_mean_fold_auroc,
    format_difference,
)
from benchmarks.output import print_row
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.runs.detector import Detector
from unisafe_jax.runs.metrics import compute_binary_metrics
from unisafe_jax.settings import Settings, define_flag, define_required_flag
from unisafe_jax.store.split import Split


@dataclass(frozen=True)
class Options(Settings):
    embeddings: Path = define_required_flag("A store that has all of the encoders.")
    choices: tuple[str, ...] = define_required_flag("Subsets of encoder names, each joined by +.")
    group_by: str = define_flag("", "A column. Posts with the same value in it stay in one fold.")
    by: str = define_flag("", "A column. The AUROC is also reported for each of its values.")
    dev_split: str = define_flag("", "none excludes the dev split from the folds.")
    transfer_from: str = define_flag(
        "",
        "Train on this split only, and score each post of every split with the fold that held out "
        "its --group_by group.",
    )


command = Command(__doc__, Options)


def _read_column(splits: Sequence[Split], name: str, flag: str) -> np.ndarray:
    return np.array([cell for split in splits for cell in split.read_required_cells(name, flag)])


def _compute_transfer_auroc(detector: Detector, split: Split, fold_ids: np.ndarray) -> float:
    """Returns the mean AUROC over folds, each on the posts that `fold_ids` (N,) assigns to it."""
    (seed_logits,) = detector.compute_fold_logits(split.read_features(), ["both"])
    labels = split.require_labels()
    aurocs = []
    for fold_id, logits in enumerate(seed_logits.mean(0)):
        is_held_out = fold_ids == fold_id
        aurocs.append(compute_binary_metrics(logits[is_held_out], labels[is_held_out])["auroc"])
    return float(np.mean(aurocs))


def main(**flags: Any) -> None:
    from benchmarks.training_stages import create_config, load_datasets
    from unisafe_jax.jobs.loading import load_run

    options = ResolvedFlags([Options], flags)[Options]
    train_flags: dict[str, Any] = {
        "preset": "best",
        "folds": FOLD_COUNT,
        "group_by": options.group_by,
        "dev_split": options.dev_split,
    }
    if options.transfer_from:
        train_flags |= {"train_split": options.transfer_from, "dev_split": "none"}
    (dataset,) = load_datasets(options.embeddings, create_config(**train_flags))
    rows = dataset.rows
    labels = dataset.labels.astype(int)
    fold_masks = create_fold_masks(rows.fold_ids, rows.features.present.any(1))

    aurocs = []
    for choice in options.choices:
        with tempfile.TemporaryDirectory() as run_path:
            unisafe_jax.train(
                options.embeddings, run_path, encoders=choice.split("+"), **train_flags
            )
            run = load_run(Path(run_path))
        task = run.tasks[0]
        logits = task.positive_calibration.logits[0]
        aurocs.append(estimate_mean_fold_auroc(logits, labels, fold_masks))

        subgroup_aurocs = {}
        if options.by:
            cells = _read_column(rows.validation_splits, options.by, "by")
            for value in np.unique(cells):
                masks = [mask & (cells == value) for mask in fold_masks]
                subgroup_aurocs[value] = estimate_mean_fold_auroc(logits, labels, masks).value
        if options.transfer_from:
            groups = _read_column(rows.validation_splits, options.group_by, "group_by")
            fold_id_by_group = dict(zip(groups, rows.fold_ids, strict=True))
            store = run.open_store(options.embeddings)
            for split in map(store.open_split, store.split_names):
                groups = _read_column([split], options.group_by, "group_by")
                fold_ids = np.array([fold_id_by_group[group] for group in groups])
                subgroup_aurocs[split.name] = _compute_transfer_auroc(
                    task.detector, split, fold_ids
                )
        print_row(
            choice,
            f"{aurocs[-1].value:.4f}",
            format_difference(aurocs[-1] - aurocs[0]),
            ", ".join(f"{name} {auroc:.3f}" for name, auroc in subgroup_aurocs.items()),
        )


if __name__ == "__main__":
    sys.exit(command.run(main))
