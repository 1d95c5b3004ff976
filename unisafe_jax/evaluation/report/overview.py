"""The report's first section: a summary for a reader who is not an ML engineer."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from unisafe_jax.evaluation.audit import MIN_POSTS_PER_CLASS, compute_audit_records, format_group
from unisafe_jax.evaluation.bootstrap import compute_bootstrap_aurocs
from unisafe_jax.evaluation.decision_metrics import (
    ALLOW,
    BENIGN,
    FLAG,
    HATEFUL,
    REVIEW,
    SplitDecisions,
    format_rate,
)
from unisafe_jax.evaluation.report.options import ReportOptions
from unisafe_jax.evaluation.report.page import Section
from unisafe_jax.posts.post import CLASS_NAMES, UNLABELLED
from unisafe_jax.records import Record
from unisafe_jax.runs.decision_rules import BIASED_CALIBRATION_WARNING
from unisafe_jax.runs.detector import get_regime_indices
from unisafe_jax.runs.metrics import sigmoid
from unisafe_jax.runs.policy import Policy
from unisafe_jax.runs.prevalence import PrevalenceEstimator
from unisafe_jax.runs.result_table import ResultTable

_PROJECTED_POST_COUNT = 10_000
_DEFAULT_BASE_RATES = (0.1, 0.02, 0.005)
# Beyond each of these limits, the overview recommends a remedy.
_MAX_BENIGN_NOT_ALLOWED_RATE = 0.2
_MAX_HATEFUL_ALLOWED_RATE = 0.1
_MAX_UNREAD_RATE = 0.02
_MIN_HATEFUL_POSTS = 100


class _ErrorKind(NamedTuple):
    """An error rate of the audit records: its fields, and its wording on the page."""

    rate_field: str
    too_few_field: str
    class_name: str
    outcome: str


_ERROR_KINDS = (
    _ErrorKind(
        "benign_not_allowed", "too_few_benign", CLASS_NAMES[BENIGN], "are sent to review or flagged"
    ),
    _ErrorKind("hateful_allowed", "too_few_hateful", CLASS_NAMES[HATEFUL], "are allowed"),
)


def add_overview(
    section: Section,
    decisions: SplitDecisions,
    traffic: Sequence[SplitDecisions],
    options: ReportOptions,
) -> None:
    """Adds the model's quality, the projected review load, the audited groups and recommendations.

    Args:
        section: The section to add to.
        decisions: The decisions on the labelled posts that the figures come from.
        traffic: The decisions on each split that has unlabelled posts.
        options: The report's flags.
    """
    error_rates = decisions.compute_error_rates(decisions.primary_regime)
    section.add_text("How good is the model?", *_describe_quality(decisions, error_rates))
    section.table("per_10000", _build_projection_table(decisions, options.policy.base_rate))
    add_traffic_estimates(section, traffic)

    audit_records = [
        record
        for column in options.by
        for record in compute_audit_records(decisions, column)
        if record["regime"] == decisions.primary_regime
    ]
    section.add_text(
        "Which groups have more errors?", *_describe_groups(audit_records, error_rates)
    )

    recommendations = list(_list_recommendations(decisions, error_rates, options.policy))
    if not recommendations:
        recommendations = ["No problem was found. Keep labelling a random sample of your traffic."]
    section.add_text("Recommendations", *recommendations)


def add_traffic_estimates(section: Section, traffic: Sequence[SplitDecisions]) -> None:
    """Adds the review load and the estimated base rate of each split's unlabelled posts."""
    for decisions in traffic:
        is_unlabelled = decisions.labels == UNLABELLED
        codes = decisions.codes[decisions.primary_regime][is_unlabelled]
        probabilities = sigmoid(decisions.logits[decisions.primary_regime][is_unlabelled])
        regime_indices = get_regime_indices(decisions.present[is_unlabelled])
        estimator = PrevalenceEstimator(decisions.rule)
        estimate = estimator.estimate_base_rate(
            estimator.compute_bin_indices(probabilities, regime_indices)
        )
        section.add_text(
            f"Traffic estimate for the split '{decisions.name}'",
            f"This estimate uses the scores of {len(codes):,} posts, and none of their labels. "
            f"{(codes != ALLOW).mean():.1%} of them go to review or are flagged. {estimate or ''}",
        )


def _describe_quality(decisions: SplitDecisions, error_rates: Record) -> Iterator[str]:
    is_labelled = decisions.labels != UNLABELLED
    labels = decisions.labels[is_labelled]
    logits = decisions.logits[decisions.primary_regime][is_labelled]
    hateful_count = int((labels == HATEFUL).sum())
    yield (
        f"Measured on {decisions.name}: {len(labels):,} posts, of which {hateful_count:,} are "
        "hateful. Ranges are 95% intervals."
    )

    auroc = compute_bootstrap_aurocs({"ensemble": logits[None]}, labels)["ensemble"]
    interval = ""
    if np.bincount(labels).min() >= MIN_POSTS_PER_CLASS:
        low, high = auroc.interval
        interval = f" ({low:.0%} to {high:.0%})"
    yield (
        "Given a hateful and a benign post, the model gives the hateful one the higher score "
        f"{auroc.value:.0%} of the time{interval}. Guessing would give 50%."
    )
    if hateful_count < _MIN_HATEFUL_POSTS:
        yield f"With only {hateful_count} hateful posts, every figure here is imprecise."
    yield (
        f"It allows {format_rate(error_rates, 'hateful_allowed')} of the hateful posts, and sends "
        f"{format_rate(error_rates, 'benign_not_allowed')} of the benign ones to review or flags "
        "them."
    )
    if caveat := decisions.describe_unchecked_segments():
        yield caveat


def _build_projection_table(decisions: SplitDecisions, base_rate: float | None) -> ResultTable:
    """Returns the expected decision counts, with a column for each assumed base rate."""
    if base_rate:
        base_rates = [base_rate]
        note = ""
    else:
        observed_rate = decisions.compute_base_rate(decisions.primary_regime)
        lower_rates = [rate for rate in _DEFAULT_BASE_RATES if rate < 0.9 * observed_rate]
        base_rates = [observed_rate, *lower_rates]
        note = (
            "The base rate is the fraction of posts that are hateful. The first is that of the "
            "measured posts, and most traffic has a lower one."
        )
    header = ["Base rate", *(f"{rate:.1%}" for rate in base_rates)]
    columns = [_format_projection(decisions, rate) for rate in base_rates]
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return ResultTable(header, rows, f"What happens to {_PROJECTED_POST_COUNT:,} posts", note)


def _format_projection(decisions: SplitDecisions, base_rate: float) -> dict[str, str]:
    """Returns one column of the projection table, by row name."""
    joint_rates = decisions.compute_joint_rates(decisions.primary_regime, base_rate)
    counts = _PROJECTED_POST_COUNT * joint_rates
    totals = counts.sum(0)
    flag_precision = f"{counts[HATEFUL, FLAG] / totals[FLAG]:.0%}" if totals[FLAG] else "n/a"
    return {
        "Allowed": f"{totals[ALLOW]:,.0f}",
        "To review": f"{totals[REVIEW]:,.0f}",
        "Flagged": f"{totals[FLAG]:,.0f}",
        "Hateful, allowed": f"{counts[HATEFUL, ALLOW]:,.0f}",
        "Flag precision": flag_precision,
    }


def _describe_groups(records: Sequence[Record], overall_rates: Record) -> Iterator[str]:
    """Names each audited group whose error rate's interval lies above the overall rate."""
    if not records:
        yield "No group was audited. Name a column of the table with --by, such as the target."
        return
    has_worse_group = False
    for kind in _ERROR_KINDS:
        overall_rate = overall_rates[kind.rate_field]
        worse_groups = [
            record
            for record in records
            if not record[kind.too_few_field] and record[f"{kind.rate_field}_low"] > overall_rate
        ]
        for record in sorted(worse_groups, key=itemgetter(kind.rate_field), reverse=True):
            has_worse_group = True
            yield (
                f"{format_group(record)}, in {record['column']}: "
                f"{format_rate(record, kind.rate_field)} of its {kind.class_name} posts "
                f"{kind.outcome}, against {overall_rate:.1%} overall."
            )
    for kind in _ERROR_KINDS:
        if small_group_count := sum(record[kind.too_few_field] for record in records):
            yield (
                f"{small_group_count} of the {len(records)} groups have under "
                f"{MIN_POSTS_PER_CLASS} {kind.class_name} posts, which is too few to estimate "
                "the error rate on such posts."
            )
    if not has_worse_group:
        yield "No group with enough posts has an error rate that is clearly above the overall rate."


def _list_recommendations(
    decisions: SplitDecisions, error_rates: Record, policy: Policy
) -> Iterator[str]:
    # The section's caveat already shows the warning about biased calibration.
    yield from (
        warning
        for warning in decisions.rule.thresholds.warnings
        if warning != BIASED_CALIBRATION_WARNING
    )
    if not policy.base_rate:
        yield (
            f"The probabilities assume that {decisions.rule.base_rate:.1%} of posts are hateful. "
            "Pass your traffic's base rate as --base_rate, to the report and to the service."
        )
    has_review_target = policy.review_budget or policy.target_recall
    if error_rates["benign_not_allowed"] > _MAX_BENIGN_NOT_ALLOWED_RATE and not has_review_target:
        yield (
            f"Over {_MAX_BENIGN_NOT_ALLOWED_RATE:.0%} of the benign posts are sent to review or "
            "flagged. Limit that load with --review_budget; the report then shows how many "
            "hateful posts are allowed as a result."
        )
    if error_rates["hateful_allowed_low"] > _MAX_HATEFUL_ALLOWED_RATE:
        flag = "--review_budget" if policy.review_budget else "--target_recall"
        yield (
            f"Over {_MAX_HATEFUL_ALLOWED_RATE:.0%} of the hateful posts are allowed. Raise {flag}, "
            "or train on posts that are more similar to these."
        )
    if description := _describe_unread_posts(decisions):
        yield description
    hateful_count = (decisions.labels == HATEFUL).sum()
    if hateful_count < _MIN_HATEFUL_POSTS:
        yield (
            f"Only {hateful_count} evaluated posts are hateful; at least {_MIN_HATEFUL_POSTS} are "
            "recommended. Label more posts at random, with `unisafe label --random_share=1`."
        )


def _describe_unread_posts(decisions: SplitDecisions) -> str:
    """Returns how many posts were not read in full, and why; empty if few were."""
    causes_by_post = [
        {str(issue) for issue in issues if issue.kind != "unavailable"}
        for issues in decisions.issues
    ]
    unread_rate = np.mean([bool(causes) for causes in causes_by_post])
    if unread_rate <= _MAX_UNREAD_RATE:
        return ""
    cause_counts = Counter(cause for causes in causes_by_post for cause in causes)
    ((cause, _),) = cause_counts.most_common(1)
    return (
        f"{unread_rate:.0%} of the posts were not read in full. The most frequent cause: {cause}."
    )
