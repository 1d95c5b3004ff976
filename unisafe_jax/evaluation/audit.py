"""Breaks the served ensemble's error rates down by the values of a column, for --by."""

from collections.abc import Iterator, Sequence

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.evaluation.decision_metrics import NO_DECISION, SplitDecisions, format_rate
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.records import Record
from unisafe_jax.runs.metrics import compute_binary_metrics, compute_confusion_matrix
from unisafe_jax.runs.result_table import ResultTable, format_mean

# With fewer posts of a class, the interval of a rate can be over 35 percentage points wide.
MIN_POSTS_PER_CLASS = 30
_MAX_GROUPS = 1000
_MAX_GROUP_NAME_LENGTH = 200


def compute_audit_records(decisions: SplitDecisions, column: str) -> Iterator[Record]:
    """Yields a record for each regime and each value of `column`.

    A rate is NaN if the group has no post of the class that it is defined on.

    Raises:
        UserError: If the posts lack the column, or it has too many distinct values.
    """
    ids_by_group, group_ids = _compute_group_ids(decisions, column)
    for regime, logits in decisions.logits.items():
        is_included = (decisions.codes[regime] != NO_DECISION) & (decisions.labels != UNLABELLED)
        for group, group_id in sorted(ids_by_group.items()):
            rows = np.flatnonzero(is_included & (group_ids == group_id))
            if not len(rows):
                continue
            labels = decisions.labels[rows]
            benign_count, hateful_count = np.bincount(labels, minlength=2).tolist()
            yield {
                "variant": decisions.variant,
                "category": None,
                "seed": None,
                "regime": regime,
                "column": normalize_column_name(column),
                "group": group,
                "posts": len(rows),
                "positives": hateful_count,
                **decisions.compute_error_rates(regime, rows),
                "too_few_benign": benign_count < MIN_POSTS_PER_CLASS,
                "too_few_hateful": hateful_count < MIN_POSTS_PER_CLASS,
                **_compute_default_threshold_metrics(logits[rows], labels),
            }


def build_audit_table(records: Sequence[Record]) -> ResultTable:
    """Returns the table of one column's audit records."""
    header = [
        "group",
        "regime",
        "posts",
        "hateful",
        "benign not allowed",
        "hateful allowed",
        "AUROC",
    ]
    rows = [
        [
            format_group(record),
            record["regime"],
            str(record["posts"]),
            str(record["positives"]),
            format_rate(record, "benign_not_allowed", record["too_few_benign"]),
            format_rate(record, "hateful_allowed", record["too_few_hateful"]),
            format_mean(record["auroc"]),
        ]
        for record in records
    ]
    note = (
        f"The decisions of {records[0]['variant']}, with 95% intervals. A rate is marked "
        f"'too few' if the group has under {MIN_POSTS_PER_CLASS} posts of that class."
    )
    return ResultTable(header, rows, f"By {records[0]['column']}", note)


def format_group(record: Record) -> str:
    """Returns the name of an audit record's group, which can be an empty cell."""
    return record["group"] or "(empty)"


def _compute_group_ids(decisions: SplitDecisions, column: str) -> tuple[dict[str, int], np.ndarray]:
    """Returns the id of each distinct value of `column`, and the id (N,) of each post's value."""
    groups = (
        cell[:_MAX_GROUP_NAME_LENGTH]
        for split in decisions.posts.splits
        for cell in split.read_required_cells(column, "by")
    )
    ids_by_group: dict[str, int] = {}
    group_ids = np.fromiter(
        (ids_by_group.setdefault(group, len(ids_by_group)) for group in groups), int
    )
    if len(ids_by_group) > _MAX_GROUPS:
        raise UserError(
            f"--by={column} has {len(ids_by_group)} values, past the limit of {_MAX_GROUPS}. "
            "Choose a column with fewer distinct values."
        )
    return ids_by_group, group_ids


def _compute_default_threshold_metrics(logits: np.ndarray, labels: np.ndarray) -> Record:
    """Returns the metrics at a probability of 0.5. Posts with a NaN logit are ignored."""
    is_scored = ~np.isnan(logits)
    logits = logits[is_scored]
    labels = labels[is_scored]
    counts = compute_confusion_matrix(logits, labels)
    class_sizes = counts.sum(1)
    positive_rates = counts[:, 1] / np.where(class_sizes > 0, class_sizes, np.nan)
    false_positive_rate, recall = positive_rates.tolist()
    metrics = compute_binary_metrics(logits, labels) if len(labels) else {"auroc": np.nan}
    return metrics | {"false_positive_rate": false_positive_rate, "recall": recall}
