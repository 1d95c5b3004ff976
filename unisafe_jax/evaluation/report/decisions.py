"""The report's tables of the decisions on one set of posts."""

import numpy as np

from unisafe_jax.evaluation.audit import build_audit_table, compute_audit_records
from unisafe_jax.evaluation.console_tables import (
    build_decision_rates_table,
    build_errors_table,
    find_worst_errors,
)
from unisafe_jax.evaluation.decision_metrics import BENIGN, HATEFUL, SplitDecisions
from unisafe_jax.evaluation.report.options import ReportOptions
from unisafe_jax.evaluation.report.page import Section
from unisafe_jax.evaluation.report.paper_tables import REGIME_TITLES
from unisafe_jax.posts.post import CLASS_NAMES, UNLABELLED
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.result_table import ResultTable
from unisafe_jax.runs.thresholds import DECISIONS

_LABELS_BY_ROW_NAME = {
    CLASS_NAMES[BENIGN]: [BENIGN],
    CLASS_NAMES[HATEFUL]: [HATEFUL],
    "unlabelled": [UNLABELLED],
    "all": [BENIGN, HATEFUL, UNLABELLED],
}


def add_decision_tables(
    section: Section, decisions: SplitDecisions, options: ReportOptions
) -> None:
    """Adds the decision counts and rates, the thresholds, the audits and the worst errors."""
    section.table("decisions", _build_counts_table(decisions))
    rate_records = [
        {"regime": regime} | decisions.compute_decision_rates(regime, options.policy.base_rate)
        for regime in decisions.codes
    ]
    rates_table = build_decision_rates_table(rate_records, "Review load in each regime")
    section.table("review_load", rates_table)
    section.table("thresholds", _build_thresholds_table(decisions))
    for number, column in enumerate(options.by, 1):
        if audit_records := list(compute_audit_records(decisions, column)):
            section.table(f"audit{number}", build_audit_table(audit_records))

    error_rows = find_worst_errors(decisions)
    thumbnails = []
    for row in error_rows:
        split, split_row = decisions.posts.locate_row(row)
        thumbnails.append(options.load_thumbnails(split, split_row)[:1])
    errors_table = build_errors_table(decisions, error_rows)
    section.table("errors", errors_table, folded=True, pictures=thumbnails)


def _build_counts_table(decisions: SplitDecisions) -> ResultTable:
    rows = []
    for name, labels in _LABELS_BY_ROW_NAME.items():
        codes = decisions.codes[decisions.primary_regime][np.isin(decisions.labels, labels)]
        if len(codes):
            counts = np.bincount(codes, minlength=len(DECISIONS))
            rows.append([name, *map(str, counts)])
    note = decisions.describe_unchecked_segments()
    return ResultTable(["Posts", *DECISIONS], rows, "Decisions on these posts", note)


def _build_thresholds_table(decisions: SplitDecisions) -> ResultTable:
    thresholds = decisions.rule.thresholds
    rows = []
    for index, regime in enumerate(REGIMES):
        if regime in decisions.codes:
            flag_at = thresholds.flag_at[index]
            flag_cell = "never" if np.isinf(flag_at) else f"{flag_at:.4f}"
            rows.append([REGIME_TITLES[regime], f"{thresholds.review_at[index]:.4f}", flag_cell])
    sentences = [
        f"The probabilities assume that {decisions.rule.base_rate:.1%} of posts are hateful.",
        *thresholds.warnings,
        *thresholds.notes,
    ]
    return ResultTable(["Input", "Review at", "Flag at"], rows, "Thresholds", " ".join(sentences))
