"""Compare `best` with baselines by cross-validation on the same folds. The test split is not read.

python -m benchmarks.accuracy.cross_validation --embeddings=STORE

Each baseline selects its epoch or regularization on the folds that evaluate it, as `best` does.
"""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.fold_metrics import (
    FOLD_COUNT,
    create_fold_masks,
    estimate_mean_fold_auroc,
    format_difference,
)
from benchmarks.output import print_header, print_row
from benchmarks.timing import TimedCommand, build_launch_arguments, run_command
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_required_flag

_INVERSE_L2_PENALTIES = (0.3, 1, 3, 10, 30)


@dataclass(frozen=True)
class Options(Settings):
    embeddings: Path = define_required_flag("The store to compare on.")


command = Command(__doc__, Options)


def train_preset(store_path: Path, preset: str, *flags: str) -> dict[str, np.ndarray]:
    """Trains a run, and prints the seconds that it took.

    Returns:
        By variant, the held-out logits (3, N) in the regimes both, image and text.
    """
    from unisafe_jax.jobs.loading import load_run

    with tempfile.TemporaryDirectory() as run_path:
        arguments = build_launch_arguments(
            "train", f"--preset={preset}", *flags, f"--embeddings={store_path}", f"--out={run_path}"
        )
        print(f"--preset={preset}: {run_command(TimedCommand('train', arguments)).seconds:.0f} s")
        task = load_run(Path(run_path)).main_task
    assert task
    return {variant: calibration.logits for variant, (calibration,) in task.calibrations.items()}


def compute_regression_logits(
    embeddings: np.ndarray, labels: np.ndarray, fold_masks: Sequence[np.ndarray], l2_penalty: float
) -> np.ndarray:
    """Returns the out-of-fold logits (N,) of a logistic regression on `embeddings` (N, D)."""
    from sklearn.linear_model import LogisticRegression

    is_included = np.any(fold_masks, 0)
    logits = np.zeros(len(labels))
    for is_held_out in fold_masks:
        is_train = is_included & ~is_held_out
        model = LogisticRegression(alpha=l2_penalty, max_iter=500)
        model.fit(embeddings[is_train], labels[is_train])
        logits[is_held_out] = model.decision_function(embeddings[is_held_out])
    return logits


def main(**flags: Any) -> None:
    from benchmarks.training_stages import create_config, load_datasets

    store_path = ResolvedFlags([Options], flags)[Options].embeddings.resolve()
    (dataset,) = load_datasets(store_path, create_config(folds=FOLD_COUNT))
    features = dataset.rows.features
    labels = dataset.labels.astype(int)
    fold_masks = create_fold_masks(dataset.rows.fold_ids, features.present.all(1))
    estimate_auroc = partial(estimate_mean_fold_auroc, labels=labels, fold_masks=fold_masks)

    best_logits = train_preset(store_path, "best")["interaction"]
    paper_logits = train_preset(
        store_path, "paper", f"--folds={FOLD_COUNT}", "--variants=unisafe,image_only,text_only"
    )
    embeddings = np.hstack([features.image[:], features.text[:]])
    regression_aurocs = [
        estimate_auroc(compute_regression_logits(embeddings, labels, fold_masks, 1 / inverse))
        for inverse in _INVERSE_L2_PENALTIES
    ]

    regimes = ("both", "image", "text")
    best_aurocs = dict(zip(regimes, map(estimate_auroc, best_logits), strict=True))
    baselines = [
        ("both", "paper", estimate_auroc(paper_logits["unisafe"][0])),
        ("both", "logistic regression", max(regression_aurocs, key=lambda auroc: auroc.value)),
        ("image", "image_only", estimate_auroc(paper_logits["image_only"][1])),
        ("text", "text_only", estimate_auroc(paper_logits["text_only"][2])),
    ]
    print_header("Input", "Baseline", "AUROC of best", "AUROC of baseline", "Gain [95% interval]")
    for regime, name, baseline_auroc in baselines:
        best_auroc = best_aurocs[regime]
        gain = format_difference(best_auroc - baseline_auroc)
        print_row(regime, name, f"{best_auroc.value:.4f}", f"{baseline_auroc.value:.4f}", gain)


if __name__ == "__main__":
    sys.exit(command.run(main))
