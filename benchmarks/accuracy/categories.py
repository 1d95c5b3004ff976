"""Compare each task of a run with a logistic regression and a shared trunk, on the run's folds.

python -m benchmarks.accuracy.categories --embeddings=STORE --categories=target,stance,humour

Each cell is the out-of-fold AUROC, followed by the macro-F1. The baselines select their settings
on the posts that evaluate them.
"""

import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import unisafe_jax
from benchmarks.fold_metrics import FOLD_COUNT
from benchmarks.output import print_header, print_row
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.runs.metrics import compute_multiclass_metrics
from unisafe_jax.settings import Settings, define_required_flag

_L2_PENALTIES = np.logspace(4, 1, 7)
# The shared trunk has the settings of --preset=best.
_LEARNING_RATES = (3e-4, 2e-3)
_EPOCH_COUNT = 25
_SEED_COUNT = 3
_BATCH_SIZE = 128
_HIDDEN_WIDTH = 256
_DROPOUT_RATE = 0.4


@dataclass(frozen=True)
class Options(Settings):
    embeddings: Path = define_required_flag("A store whose training posts all have a main label.")
    categories: tuple[str, ...] = define_required_flag("The --categories to pass to train.")


command = Command(__doc__, Options)


def _compute_metrics(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    is_labelled = labels >= 0
    return compute_multiclass_metrics(probabilities[is_labelled], labels[is_labelled])


def _select_best(candidates: Iterable[np.ndarray], labels: np.ndarray) -> np.ndarray:
    """Returns the probabilities (N, K), among `candidates`, with the highest AUROC."""
    return max(candidates, key=lambda candidate: _compute_metrics(candidate, labels)["auroc"])


def predict_with_regression(
    embeddings: np.ndarray, labels: np.ndarray, fold_ids: np.ndarray
) -> np.ndarray:
    """Cross-validates a logistic regression.

    Args:
        embeddings: Standardized embeddings (N, D).
        labels: Class indices (N,), or -1.
        fold_ids: The fold (N,) that holds each post out.

    Returns:
        The out-of-fold probabilities (N, K) of the best L2 penalty.
    """
    from sklearn.linear_model import LogisticRegression

    probabilities = np.zeros((len(_L2_PENALTIES), len(labels), labels.max() + 1))
    for fold_id in range(FOLD_COUNT):
        is_held_out = fold_ids == fold_id
        is_train = ~is_held_out & (labels >= 0)
        model = LogisticRegression(max_iter=500, warm_start=True)
        for index, penalty in enumerate(_L2_PENALTIES):
            model.set_params(alpha=penalty).fit(embeddings[is_train], labels[is_train])
            probabilities[index, is_held_out] = model.predict_proba(embeddings[is_held_out])
    return _select_best(probabilities, labels)


def predict_with_shared_trunk(
    embeddings: np.ndarray, labels: np.ndarray, fold_ids: np.ndarray
) -> list[np.ndarray]:
    """Cross-validates a multi-task network with one shared hidden layer, as a mean of seeds.

    Args:
        embeddings: Standardized embeddings (N, D).
        labels: Class indices (N, T) of T tasks, or -1.
        fold_ids: The fold (N,) that holds each post out.

    Returns:
        For each task, the out-of-fold probabilities (N, K) of its best learning rate and epoch.
    """
    import torch
    from torch import nn

    class_counts = (labels.max(0) + 1).tolist()
    inputs = torch.tensor(embeddings / 2)
    targets = torch.tensor(labels)

    def compute_loss(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
        task_logits = model(inputs[rows]).split(class_counts, 1)
        losses = [
            nn.functional.cross_entropy(logits, task_targets, ignore_index=-1)
            for logits, task_targets in zip(task_logits, targets[rows].T, strict=True)
        ]
        return torch.stack(losses).nansum()  # A task with no label in the batch gives NaN.

    mean_logits = torch.zeros(len(_LEARNING_RATES), _EPOCH_COUNT, len(inputs), sum(class_counts))
    for rate_index, fold_id, seed in np.ndindex(len(_LEARNING_RATES), FOLD_COUNT, _SEED_COUNT):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Dropout(_DROPOUT_RATE),
            nn.Linear(inputs.shape[1], _HIDDEN_WIDTH),
            nn.GELU(),
            nn.Dropout(_DROPOUT_RATE),
            nn.Linear(_HIDDEN_WIDTH, sum(class_counts)),
        )
        optimizer = torch.optim.AdamW(
            model.parameters(), _LEARNING_RATES[rate_index], weight_decay=0.1, fused=True
        )
        is_held_out = torch.tensor(fold_ids == fold_id)
        train_rows = (~is_held_out).nonzero()[:, 0]
        for epoch in range(_EPOCH_COUNT):
            model.train()
            for rows in train_rows[torch.randperm(len(train_rows))].split(_BATCH_SIZE):
                optimizer.zero_grad()
                compute_loss(model, rows).backward()
                optimizer.step()
            held_out_logits = model.eval()(inputs[is_held_out]).detach()
            mean_logits[rate_index, epoch, is_held_out] += held_out_logits / _SEED_COUNT

    candidate_logits = mean_logits.flatten(0, 1).split(class_counts, -1)
    return [
        _select_best(logits.softmax(-1).numpy(), task_labels)
        for logits, task_labels in zip(candidate_logits, labels.T, strict=True)
    ]


def _format_metrics(probabilities: np.ndarray, labels: np.ndarray) -> str:
    metrics = _compute_metrics(probabilities, labels)
    return f"{metrics['auroc']:.4f} ({metrics['macro_f1']:.3f})"


def main(**flags: Any) -> None:
    from benchmarks.training_stages import create_config, load_datasets
    from unisafe_jax.jobs.loading import load_run
    from unisafe_jax.runs.detector import get_regime_indices

    options = ResolvedFlags([Options], flags)[Options]
    train_flags: dict[str, Any] = {"preset": "best", "categories": options.categories}
    with tempfile.TemporaryDirectory() as run_path:
        unisafe_jax.train(options.embeddings, run_path, **train_flags)
        run = load_run(Path(run_path))

    main_dataset, category_dataset, *_ = load_datasets(
        options.embeddings, create_config(**train_flags)
    )
    rows = main_dataset.rows
    embeddings = np.hstack([rows.features.image[:], rows.features.text[:]])
    embeddings = (embeddings - embeddings.mean(0)) / embeddings.std(0).clip(1e-6)
    label_columns = [
        np.concatenate([task.read_labels(split) for split in rows.validation_splits])
        for task in run.tasks
    ]
    labels = np.stack(label_columns, 1).astype(int)

    # The categories have separate folds, over the posts that have a label for any category.
    category_fold_ids = np.zeros(len(labels), int)
    category_fold_ids[(labels[:, 1:] >= 0).any(1)] = category_dataset.rows.fold_ids
    trunk_probabilities = predict_with_shared_trunk(embeddings, labels, rows.fold_ids)[:1]
    trunk_probabilities += predict_with_shared_trunk(embeddings, labels, category_fold_ids)[1:]

    regime = int(get_regime_indices(np.array(main_dataset.widths) > 0))
    print_header("Label", "Ours", "Logistic regression", "Shared trunk")
    for column, task in enumerate(run.tasks):
        task_labels = labels[:, column]
        fold_ids = category_fold_ids if task.category else rows.fold_ids
        regression_probabilities = predict_with_regression(embeddings, task_labels, fold_ids)
        print_row(
            task.name,
            _format_metrics(*task.compute_held_out_probabilities(regime)),
            _format_metrics(regression_probabilities, task_labels),
            _format_metrics(trunk_probabilities[column], task_labels),
        )


if __name__ == "__main__":
    sys.exit(command.run(main))
