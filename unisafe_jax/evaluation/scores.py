"""The logits of a task's variants on one split, from which every metric is computed.

Shapes: S seeds, N posts, and K classes. A detector's logits are (S, N) for the main label and
(S, N, K) for a category. They are NaN for a post that has no input in the regime.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.records import Record
from unisafe_jax.runs.detector import REGIMES, Detector
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import Task
from unisafe_jax.store.split import Split, create_row_blocks

log = logging.getLogger(__name__)
# The fields that follow the split's fields in an ensemble's record.
_TRAILING_FIELDS = ("ece", "ece_uncalibrated")


class EnsembleLogits(NamedTuple):
    """The served ensemble's log-odds of a binary task's positive class, in one regime.

    Attributes:
        is_scored: A mask (N,) of the M posts that have an input in the regime.
        raw: The mean over seeds (M,), before calibration.
        calibrated: The same (M,), after calibration.
    """

    is_scored: np.ndarray
    raw: np.ndarray
    calibrated: np.ndarray


@dataclass(frozen=True)
class SplitLogits:
    """A task's logits on the N posts of a split that have its label.

    Attributes:
        task: The task.
        split: Those posts, with the task's labels.
        role: `train` or `dev` if most of them had that role in training, or else None.
        overlap: How many of them had each role.
        labels: Their class indices (N,).
        present: The modalities (N, 2) that they have and that the run was trained on.
        detectors: The detector of each variant.
        logits: By variant and then by regime. A regime without posts is omitted, and so is a
            variant without regimes.
    """

    task: Task
    split: Split
    role: str | None
    overlap: dict[str, int]
    labels: np.ndarray
    present: np.ndarray
    detectors: dict[str, Detector]
    logits: dict[str, dict[str, np.ndarray]]

    @property
    def served(self) -> str:
        """The variant that predict and serve use."""
        return self.task.variant

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.detectors[self.served].seeds

    @property
    def caveat(self) -> str:
        """A warning if training used some of these posts, or else an empty string."""
        return describe_overlap(sum(self.overlap.values()), self.overlap.get("train", 0))

    @cached_property
    def ensemble(self) -> dict[str, EnsembleLogits]:
        """The served ensemble's logits by regime. It is defined for a binary task only."""
        ensemble = {}
        for regime, logits in self.logits.get(self.served, {}).items():
            is_scored = find_scored_posts(logits)
            present = self.present[is_scored] & REGIMES[regime]
            raw = self.task.compute_positive_logits(logits[:, is_scored]).mean(0)
            calibrated = self.task.compute_calibrated_logits(logits[:, is_scored], present)
            ensemble[regime] = EnsembleLogits(is_scored, raw, calibrated[:, -1])
        return ensemble

    @cached_property
    def seed_records(self) -> list[Record]:
        """The metrics of each variant, regime and seed."""
        records = []
        for variant, logits_by_regime in self.logits.items():
            for regime, logits in logits_by_regime.items():
                is_scored = find_scored_posts(logits)
                labels = self.labels[is_scored]
                for seed, seed_logits in zip(self.seeds, logits, strict=True):
                    metrics = self.task.compute_seed_metrics(seed_logits[is_scored], labels)
                    records.append(self.create_record(variant, seed, regime, metrics, len(labels)))
        return records

    def compute_ensemble_records(self) -> list[Record]:
        """Returns the metrics of the served, calibrated ensemble in each regime."""
        records = []
        for regime, logits in self.logits.get(self.served, {}).items():
            is_scored = find_scored_posts(logits)
            labels = self.labels[is_scored]
            present = self.present[is_scored] & REGIMES[regime]
            metrics = self.task.compute_ensemble_metrics(logits[:, is_scored], present, labels)
            trailing = {name: metrics.pop(name) for name in _TRAILING_FIELDS if name in metrics}
            record = self.create_record(self.served, None, regime, metrics, len(labels))
            records.append(record | trailing)
        return records

    def create_record(
        self, variant: str, seed: int | None, regime: str, metrics: Record, post_count: int
    ) -> Record:
        """Returns a record of `evaluate`. A `seed` of None denotes the ensemble."""
        return {
            "variant": variant,
            "category": self.task.category,
            "seed": seed,
            "regime": regime,
            **metrics,
            "posts": post_count,
            "split": self.split.name,
            "split_role": self.role,
            "seen_posts": sum(self.overlap.values()),
            "trained_posts": self.overlap.get("train", 0),
        }

    def get_title(self, variant: str) -> str:
        """Returns the name of `variant` in tables and figures."""
        return self.detectors[variant].title

    def get_primary_regime(self, variant: str) -> str:
        """Returns the regime in which `variant` reads the most modalities."""
        return next(iter(self.logits[variant]))

    def get_primary_regime_logits(self, variant: str) -> np.ndarray:
        """Returns the logits of `variant` in its primary regime."""
        return self.logits[variant][self.get_primary_regime(variant)]

    def has_constant_predictions(self, variant: str, regime: str) -> bool:
        """Returns whether any seed of `variant` predicts one class for all posts in `regime`."""
        logits = self.logits[variant][regime]
        return has_constant_predictions(self.task, logits[:, find_scored_posts(logits)])


class SplitEvaluation(NamedTuple):
    """The result of `evaluate_tasks`.

    Attributes:
        records: By task name, the records of its seeds and then of its ensemble.
        retained_scores: The logits of `retained_task`, if it was evaluated.
    """

    records: dict[str, list[Record]]
    retained_scores: SplitLogits | None


def evaluate_tasks(
    run: Run, split: Split, retained_task: Task | None, skip_single_class: bool = False
) -> SplitEvaluation:
    """Evaluates each task of `run` for which `split` has labels.

    Args:
        run: The run.
        split: The posts, labelled or not.
        retained_task: The task whose logits are returned. The others' are freed to save memory.
        skip_single_class: Whether to skip a task that needs a missing class, instead of raising.

    Raises:
        UserError: If a task needs a missing class, or if no labelled post can be scored.
    """
    records = {}
    retained_scores = None
    for task in run.tasks:
        labelled_split = select_labelled_posts(task, split)
        if labelled_split is None:
            continue
        if skip_single_class and not task.can_evaluate(labelled_split.require_labels()):
            log.warning(
                "Skipping %s on %s: AUROC needs both classes.", task.description, split.name
            )
            continue
        scores = _score_task(run, task, labelled_split)
        records[task.name] = [*scores.seed_records, *scores.compute_ensemble_records()]
        if not scores.logits:
            log.warning(
                "Skipping %s: no labelled post of %s has a modality that its models read.",
                task.description,
                split.name,
            )
        elif task is retained_task:
            retained_scores = scores
    if records and not any(records.values()):
        raise _create_modality_error(run, split)
    return SplitEvaluation(records, retained_scores)


def score_split(run: Run, split: Split) -> SplitLogits:
    """Returns the main label's logits on the labelled posts of `split`.

    Raises:
        UserError: If the run or the split has no main label, the split has only one class, or no
            labelled post can be scored.
    """
    if run.main_task is None:
        raise UserError(f"{run.path} has only categories, and this needs a main label.")
    labelled_split = select_labelled_posts(run.main_task, split)
    if labelled_split is None:
        raise create_missing_labels_error([run.main_task], split)
    scores = _score_task(run, run.main_task, labelled_split)
    if not scores.logits:
        raise _create_modality_error(run, split)
    return scores


def select_labelled_posts(task: Task, split: Split) -> Split | None:
    """Returns the posts of `split` that have a label of `task`, with that label; None if none."""
    labels = task.read_labels(split)
    unlabelled_count = int((labels == UNLABELLED).sum())
    if unlabelled_count == len(split):
        log.info(
            "%s stores no labels for %s, so it is not evaluated as a separate split. A report's "
            "cross-validation section, if any, still uses the labels that trained the run.",
            split.directory,
            task.description,
        )
        return None
    if unlabelled_count:
        log.info(
            "%s: %d posts have no label, and are excluded from the metrics of %s.",
            split.name,
            unlabelled_count,
            task.description,
        )
    return split.with_labels(labels).drop_unlabelled()


def compute_split_logits(
    split: Split, requests: Sequence[tuple[Detector, Sequence[str]]]
) -> list[list[np.ndarray]]:
    """Scores a split with several detectors, reading its vectors once.

    Args:
        split: The N posts.
        requests: Each detector, with the regimes to score it in. All must be of one run.

    Returns:
        For each request and each of its regimes, the logits (S, N) or (S, N, K).
    """
    outputs = []
    for detector, regimes in requests:
        shape = (len(detector.seeds), len(split), *detector.logit_shape)
        outputs.append([np.empty(shape) for _ in regimes])
    first_detector, _ = requests[0]
    for rows in create_row_blocks(len(split)):
        posts = split.read_features(rows)
        posts = posts.match_input_widths(first_detector.widths, str(split.directory))
        for (detector, regimes), regime_outputs in zip(requests, outputs, strict=True):
            block_logits = detector.compute_regime_logits(posts, regimes)
            for output, logits in zip(regime_outputs, block_logits, strict=True):
                output[:, rows] = logits
    return outputs


def find_scored_posts(logits: np.ndarray) -> np.ndarray:
    """Returns a mask (N,) of the posts whose `logits` (S, N) or (S, N, K) are not NaN."""
    class_axes = tuple(range(1, logits.ndim - 1))
    return ~np.isnan(logits[0]).any(class_axes)


def has_constant_predictions(task: Task, logits: np.ndarray) -> bool:
    """Returns whether any seed predicts one class for all posts, so that its AUROC may be noise."""
    predictions = task.predict_classes(logits)
    return bool((predictions == predictions[:, :1]).all(1).any())


def describe_overlap(seen_count: int, trained_count: int) -> str:
    """Returns a warning that training used some evaluated posts; empty if `seen_count` is 0.

    Args:
        seen_count: The number of posts that were used for training or validation.
        trained_count: How many of those were used for training.
    """
    clauses = []
    if trained_count:
        clauses.append(f"{trained_count} trained the model")
    if validation_count := seen_count - trained_count:
        clauses.append(f"{validation_count} were used to select the epoch and to calibrate")
    if not clauses:
        return ""
    return f"Of these posts, {' and '.join(clauses)}, so the metrics are optimistic."


def create_missing_labels_error(tasks: Sequence[Task], split: Split) -> UserError:
    """Returns the error for a split that has no label of any of `tasks`."""
    descriptions = format_list(task.description for task in tasks)
    return UserError(
        f"{split.directory} has no labels for {descriptions}. Name a labelled split with --split."
    )


def _create_modality_error(run: Run, split: Split) -> UserError:
    return UserError(
        f"No post of {split.directory} has a modality that {run.path} was trained on. "
        "Choose another split or run."
    )


def _score_task(run: Run, task: Task, labelled_split: Split) -> SplitLogits:
    labels = labelled_split.require_labels()
    if not task.can_evaluate(labels):
        raise UserError(
            f"All {len(labels)} posts of {labelled_split.directory} have the label {labels[0]}, "
            "and AUROC needs both classes. Check the labels and --positive_labels."
        )
    detectors = {variant: task.create_detector(variant) for variant in task.variants}
    requests = [(detector, detector.regimes) for detector in detectors.values()]
    outputs = compute_split_logits(labelled_split, requests)
    present = labelled_split.present & (np.array(run.widths) > 0)
    logits: dict[str, dict[str, np.ndarray]] = {}
    for (variant, detector), regime_outputs in zip(detectors.items(), outputs, strict=True):
        for regime, output in zip(detector.regimes, regime_outputs, strict=True):
            has_modalities = (present.any(0) >= REGIMES[regime]).all()
            if has_modalities and find_scored_posts(output).any():
                logits.setdefault(variant, {})[regime] = output
    return SplitLogits(
        task=task,
        split=labelled_split,
        role=run.infer_split_role(labelled_split),
        overlap=run.count_seen_posts(labelled_split),
        labels=labels,
        present=present,
        detectors=detectors,
        logits=logits,
    )
