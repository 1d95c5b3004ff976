"""Finds the existing labels that are most likely to be wrong."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.evaluation.scores import compute_split_logits
from unisafe_jax.labelling.candidate import Candidate
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.runs.detector import get_regime_indices
from unisafe_jax.runs.metrics import logit, sigmoid
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import Task
from unisafe_jax.store.annotations import Annotation
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.near_duplicates import create_reference_pools, find_near_duplicates
from unisafe_jax.store.post_index import RowKey
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store

_ISSUE_SCORE_THRESHOLD = 0.5


class LabelIssueSampler:
    """A CandidateSampler of labels that a run disagrees with, or a near-duplicate contradicts.

    A post's issue score is the run's class-balanced probability of the opposite label, plus 0.5 if
    a near-duplicate has that label. Posts above 0.5 are candidates, highest first.

    Args:
        run: A run that has a main task.
        store: The store that `dataset` comes from.
        dataset: The posts. Unlabelled ones are ignored.
    """

    def __init__(self, run: Run, store: Store, dataset: ConcatDataset) -> None:
        task = run.main_task
        assert task, "The run has no main label."
        rows = np.flatnonzero(dataset.labels != UNLABELLED)
        if not len(rows):
            raise UserError(
                f"--run reviews existing labels, but the selected splits of {store.path} have "
                "none. Label some posts without --run first."
            )
        splits = [
            split.drop_unlabelled()
            for split in dataset.splits
            if (split.require_labels() != UNLABELLED).any()
        ]
        labels = dataset.labels[rows]
        calibration_indices = _get_calibration_indices(run, store)
        logits = np.concatenate(
            [_compute_calibrated_logits(task, split, calibration_indices) for split in splits]
        )
        duplicate_indices = find_conflicting_duplicates(splits)
        has_duplicate = duplicate_indices >= 0

        base_rate = task.positive_calibration.positive_rate
        # Without removing the prior, every positive of a rare class would look mislabelled.
        balanced_logits = logits - logit(np.array(base_rate))
        error_probabilities = sigmoid(np.where(labels == 1, -balanced_logits, balanced_logits))
        scores = np.nan_to_num(error_probabilities) + _ISSUE_SCORE_THRESHOLD * has_duplicate

        issue_count = (scores > _ISSUE_SCORE_THRESHOLD).sum()
        self._candidates = []
        for index in np.argsort(-scores, kind="stable")[:issue_count]:
            review_reason = (
                f"Labelled {task.classes[labels[index]]}. The predicted probability that it is "
                f"hateful is {sigmoid(logits[index]):.0%}, and the base rate is {base_rate:.0%}."
            )
            duplicate_row = None
            if has_duplicate[index]:
                review_reason += " A near-duplicate has the other label."
                duplicate_row = int(rows[duplicate_indices[index]])
            self._candidates.append(Candidate(int(rows[index]), "", review_reason, duplicate_row))

    def sample_candidates(
        self, annotations: Mapping[int, Annotation], excluded_rows: Collection[int], count: int
    ) -> list[Candidate]:
        """Implements CandidateSampler. It omits the labels that are already checked."""
        omitted_rows = {row for row, annotation in annotations.items() if annotation.is_checked}
        omitted_rows.update(excluded_rows)
        candidates = [
            candidate for candidate in self._candidates if candidate.row not in omitted_rows
        ]
        return candidates[:count]


def _get_row_keys(split: Split) -> list[RowKey]:
    file_indices = split.get_file_indices(np.arange(len(split)))
    return [(split.name, file_index) for file_index in file_indices.tolist()]


def _get_calibration_indices(run: Run, store: Store) -> dict[RowKey, int]:
    """Maps each post of `store` that has held-out logits to its index in the run's calibration."""
    splits, calibration_indices = run.find_held_out_posts(store)
    keys = [key for split in splits for key in _get_row_keys(split)]
    return dict(zip(keys, calibration_indices.tolist(), strict=True))


def _compute_calibrated_logits(
    task: Task, split: Split, calibration_indices: Mapping[RowKey, int]
) -> np.ndarray:
    """Returns the calibrated logit (N,) of each post of `split`.

    A model memorizes its training labels, so a post's held-out logit is used if it has one.
    """
    calibration = task.positive_calibration
    ((seed_logits,),) = compute_split_logits(split, [(task.detector, ["both"])])
    logits = seed_logits.mean(0)
    present = split.present & task.detector.reads
    regime_indices = get_regime_indices(present)
    for row, key in enumerate(_get_row_keys(split)):
        if key in calibration_indices:
            logits[row] = calibration.logits[regime_indices[row], calibration_indices[key]]
    return calibration.calibrate_logits(logits[None], present)


def find_conflicting_duplicates(splits: Sequence[Split]) -> np.ndarray:
    """Returns for each post (N,) the row of a near-duplicate with the other label, or -1.

    A match in either modality counts, and an image match takes precedence.
    """
    (pool,) = create_reference_pools(splits)
    negatives, positives = (
        pool.features._replace(present=pool.features.present & (pool.labels == label)[:, None])
        for label in (0, 1)
    )
    duplicate_rows = np.full(len(pool.labels), -1)
    for modality in (1, 0):
        for queries, corpus in ((negatives, positives), (positives, negatives)):
            rows = find_near_duplicates(queries, corpus, modality).rows[:, 0]
            duplicate_rows = np.where(rows >= 0, rows, duplicate_rows)
    return duplicate_rows
