"""The tables that `evaluate` and `finetune` print. The report shows some of them too."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from unisafe_jax.evaluation.audit import build_audit_table
from unisafe_jax.evaluation.category_tables import build_category_tables
from unisafe_jax.evaluation.decision_metrics import (
    ALLOW,
    BENIGN,
    FLAG,
    HATEFUL,
    SplitDecisions,
    format_rate,
)
from unisafe_jax.evaluation.scores import SplitLogits, describe_overlap, find_scored_posts
from unisafe_jax.posts.post import CLASS_NAMES
from unisafe_jax.records import Record
from unisafe_jax.runs.metrics import compute_confusion_matrix, sigmoid
from unisafe_jax.runs.result_table import ResultTable, format_mean_and_std
from unisafe_jax.runs.thresholds import DECISIONS

METRIC_TITLES = {"accuracy": "accuracy", "auroc": "AUROC", "macro_f1": "macro-F1"}
MAX_LISTED_POSTS = 10
_MAX_CAPTION_LENGTH = 160
_DECISION_RATE_TITLES = {
    "base_rate": "base rate",
    "allowed": "allowed",
    "reviewed": "reviewed",
    "flagged": "flagged",
    "flag_precision": "flag precision",
}
_ERROR_RATE_TITLES = {
    "benign_not_allowed": "benign not allowed",
    "hateful_allowed": "hateful allowed",
}


def build_evaluation_tables(records: Sequence[Record]) -> Iterator[ResultTable]:
    """Yields the tables of the records of `evaluate`. A record's fields determine its table."""
    audit_records = [record for record in records if "column" in record]
    binary_records = [
        record for record in records if "column" not in record and "classes" not in record
    ]
    decision_records = [record for record in records if "allowed" in record]
    if binary_records:
        yield _build_metrics_table(binary_records)
    if decision_records:
        yield build_decision_rates_table(decision_records)
    for _, column_records in itertools.groupby(audit_records, lambda record: record["column"]):
        yield build_audit_table(list(column_records))
    yield from build_category_tables(records).values()


def build_decision_rates_table(records: Sequence[Record], title: str = "Decisions") -> ResultTable:
    """Returns the table of records that have a `regime` and its decision rates."""
    header = ["regime", *_DECISION_RATE_TITLES.values(), *_ERROR_RATE_TITLES.values()]
    rows = [
        [
            record["regime"],
            *(_format_percentage(record[name]) for name in _DECISION_RATE_TITLES),
            *(format_rate(record, name) for name in _ERROR_RATE_TITLES),
        ]
        for record in records
    ]
    note = "Brackets are 95% intervals."
    if len(rows) > 1:
        note = f"The first row covers whole posts, and each other row one modality. {note}"
    return ResultTable(header, rows, title, note)


def build_confusion_table(scores: SplitLogits, variant: str) -> ResultTable:
    """Returns the confusion matrix of the mean logit of `variant`, in its primary regime."""
    logits = scores.get_primary_regime_logits(variant)
    is_scored = find_scored_posts(logits)
    counts = compute_confusion_matrix(logits.mean(0)[is_scored], scores.labels[is_scored])
    header = ["Label", "Predicted benign", "Predicted hateful"]
    rows = [[name, *map(str, row)] for name, row in zip(CLASS_NAMES, counts, strict=True)]
    return ResultTable(header, rows, f"Confusion matrix of {scores.get_title(variant)}")


def find_worst_errors(decisions: SplitDecisions) -> list[int]:
    """Returns the rows of the most confident errors of each class.

    These are the hateful posts with the lowest scores that are not flagged, followed by the benign
    posts with the highest scores that are not allowed.
    """
    logits = decisions.logits[decisions.primary_regime]
    codes = decisions.codes[decisions.primary_regime]
    rows = []
    for label, expected_code, sort_keys in ((HATEFUL, FLAG, logits), (BENIGN, ALLOW, -logits)):
        is_error = (decisions.labels == label) & (codes != expected_code) & ~np.isnan(logits)
        error_rows = np.flatnonzero(is_error)
        order = np.argsort(sort_keys[error_rows], kind="stable")
        rows += error_rows[order[: MAX_LISTED_POSTS // 2]].tolist()
    return rows


def build_errors_table(decisions: SplitDecisions, error_rows: Sequence[int]) -> ResultTable:
    """Returns the table of the posts that `find_worst_errors` selected."""
    logits = decisions.logits[decisions.primary_regime]
    codes = decisions.codes[decisions.primary_regime]
    rows = []
    for row in error_rows:
        post = decisions.posts.read_record(row)
        label = CLASS_NAMES[decisions.labels[row]]
        decision = DECISIONS[codes[row]]
        probability = f"{sigmoid(logits[row]):.3f}"
        caption = truncate_caption(post)
        rows.append([str(post["id"]), post["split"], label, decision, probability, caption])
    header = ["Post", "Split", "Label", "Decision", "Probability", "Caption"]
    return ResultTable(header, rows, "The served model's most confident errors")


def truncate_caption(post: Record) -> str:
    """Returns the caption of a stored post as one short line."""
    caption = " ".join((post["text"] or "").split())
    if len(caption) > _MAX_CAPTION_LENGTH:
        return caption[:_MAX_CAPTION_LENGTH] + "..."
    return caption


def _build_metrics_table(records: Sequence[Record]) -> ResultTable:
    """Returns a row for each variant and regime, with the mean and deviation over its seeds."""
    rows = []
    for leading_cells, group in itertools.groupby(records, _format_leading_cells):
        seed_records = list(group)
        metric_cells = [
            format_mean_and_std(record[metric] for record in seed_records)
            for metric in METRIC_TITLES
        ]
        rows.append([*leading_cells, *metric_cells])
    title = records[0]["split"]
    seed_count = len({record["seed"] for record in records} - {None})
    if seed_count > 1:
        title += f": mean ± std over {seed_count} seeds"
    note = describe_overlap(records[0]["seen_posts"], records[0]["trained_posts"])
    return ResultTable(["variant", "regime", "posts", *METRIC_TITLES.values()], rows, title, note)


def _format_leading_cells(record: Record) -> list[str]:
    """Returns the cells that identify a record's row: variant, regime and post count."""
    variant = record["variant"]
    if record["seed"] is None:
        variant += ", calibrated ensemble"
    regime = record["regime"]
    if "missing" in record:
        regime = f"{record['missing_rate']:.0%} lack {record['missing']}"
    return [variant, regime, str(record["posts"])]


def _format_percentage(rate: float | None) -> str:
    if rate is None or np.isnan(rate):
        return "n/a"
    return f"{rate:.1%}"
