"""The decisions (allow, review or flag) on a split in each regime, and their rates.

The decisions are those of `predict --split`. The rates are measured against the main label.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.records import Record
from unisafe_jax.runs.decision_rules import MAIN_RULE_INDEX, DecisionRule
from unisafe_jax.runs.decisions import (
    EncodedBatch,
    PostMetadata,
    compute_regime_logits,
    decide_batch,
)
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.metrics import compute_wilson_interval, sigmoid
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.stored_posts import SegmentEncoder, read_stored_batch
from unisafe_jax.runs.task import Task
from unisafe_jax.runs.thresholds import DECISIONS
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.split import Split, create_row_blocks
from unisafe_jax.store.store import Store

log = logging.getLogger(__name__)
# Decision codes, which are indices into DECISIONS.
ALLOW, REVIEW, FLAG = range(len(DECISIONS))
# The code of a post that lacks the modality of a single-modality regime.
NO_DECISION = -1
BENIGN, HATEFUL = range(2)


@dataclass(frozen=True)
class SplitDecisions:
    """The served ensemble's decisions on N posts.

    The first regime covers the whole posts, including those without any input. Each further
    regime covers one modality.

    Attributes:
        name: The name of the split, or `cross-validation`.
        variant: The served variant.
        posts: The posts, with their main labels.
        rule: The main label's decision rule.
        present: The modalities (N, 2) that the model read.
        issues: For each post, the reasons that part of it was not read.
        logits: By regime, the calibrated logits (N,). They are NaN for a post without input.
        codes: By regime, the decision codes (N,).
        checks_segments: Whether sentences, frames and other segments were scored too.
    """

    name: str
    variant: str
    posts: ConcatDataset
    rule: DecisionRule
    present: np.ndarray
    issues: list[list[InputIssue]]
    logits: dict[str, np.ndarray]
    codes: dict[str, np.ndarray]
    checks_segments: bool

    @property
    def labels(self) -> np.ndarray:
        """The labels (N,): BENIGN, HATEFUL or UNLABELLED."""
        return self.posts.labels

    @property
    def primary_regime(self) -> str:
        """The regime that covers the whole posts."""
        return next(iter(self.codes))

    def describe_unchecked_segments(self) -> str:
        """Returns how these decisions can differ from those on the raw posts; empty if not."""
        if not self.checks_segments:
            return (
                "Out-of-fold decisions cover whole posts and single modalities only. predict and "
                "serve also check segments, such as sentences and frames, so they allow fewer."
            )
        causes: Counter[InputIssue] = Counter()
        for post_issues in self.issues:
            unavailable = [issue for issue in post_issues if issue.kind == "unavailable"]
            if unavailable:
                causes[unavailable[0]] += 1
        if not causes:
            return ""
        ((cause, _),) = causes.most_common(1)
        return (
            f"{causes.total():,} posts of {self.name} count as review because a check could not "
            f"run. The most frequent cause: {cause}"
        )

    def compute_error_rates(self, regime: str, rows: np.ndarray | slice = slice(None)) -> Record:
        """Returns `benign_not_allowed` and `hateful_allowed` among `rows`.

        Each rate has the bounds of its 95% Wilson interval in `NAME_low` and `NAME_high`.
        """
        codes = self.codes[regime][rows]
        labels = self.labels[rows]
        is_decided = codes != NO_DECISION
        errors = {
            "benign_not_allowed": codes[is_decided & (labels == BENIGN)] != ALLOW,
            "hateful_allowed": codes[is_decided & (labels == HATEFUL)] == ALLOW,
        }
        rates: Record = {}
        for name, is_error in errors.items():
            rate, low, high = compute_wilson_interval(int(is_error.sum()), len(is_error))
            rates |= {name: rate, f"{name}_low": low, f"{name}_high": high}
        return rates

    def compute_joint_rates(self, regime: str, base_rate: float) -> np.ndarray:
        """Returns the fraction (2, 3) of all traffic with each label and decision.

        The classes are reweighted so that `base_rate` of the traffic is hateful. The row of a
        class without posts is NaN.
        """
        codes = self.codes[regime]
        is_decided = codes != NO_DECISION
        counts = np.array(
            [
                np.bincount(codes[is_decided & (self.labels == label)], minlength=len(DECISIONS))
                for label in (BENIGN, HATEFUL)
            ]
        )
        class_sizes = counts.sum(1, keepdims=True)
        return counts / np.where(class_sizes, class_sizes, np.nan) * [[1 - base_rate], [base_rate]]

    def compute_base_rate(self, regime: str) -> float:
        """Returns the fraction of the regime's labelled posts that are hateful."""
        is_included = (self.codes[regime] != NO_DECISION) & (self.labels != UNLABELLED)
        return float(self.labels[is_included].mean())

    def compute_decision_rates(self, regime: str, base_rate: float | None) -> Record:
        """Returns the decision fields of an ensemble's record.

        Args:
            regime: The regime.
            base_rate: The assumed fraction of hateful posts. None uses that of these posts.
        """
        base_rate = base_rate or self.compute_base_rate(regime)
        joint_rates = self.compute_joint_rates(regime, base_rate)
        allowed, reviewed, flagged = joint_rates.sum(0).tolist()
        benign_mean = self._compute_mean_probability(regime, BENIGN)
        hateful_mean = self._compute_mean_probability(regime, HATEFUL)
        return {
            "base_rate": base_rate,
            "allowed": allowed,
            "reviewed": reviewed,
            "flagged": flagged,
            "flag_precision": float(joint_rates[HATEFUL, FLAG]) / (flagged or np.nan),
            "mean_probability": float(benign_mean + base_rate * (hateful_mean - benign_mean)),
            **self.compute_error_rates(regime),
        }

    def _compute_mean_probability(self, regime: str, label: int) -> float:
        logits = self.logits[regime][self.labels == label]
        logits = logits[~np.isnan(logits)]
        return sigmoid(logits).mean() if len(logits) else np.nan


def format_rate(record: Record, name: str, has_too_few_posts: bool = False) -> str:
    """Formats the error rate `name` of `record` with its interval, as `12.5% [8%, 19%]`."""
    rate = record[name]
    if rate is None or np.isnan(rate):
        return "n/a"
    text = f"{rate:.1%} [{record[f'{name}_low']:.0%}, {record[f'{name}_high']:.0%}]"
    return f"{text} too few" if has_too_few_posts else text


def decide_split(
    run: Run, rules: Sequence[DecisionRule], store: Store, split: Split, encoder: SegmentEncoder
) -> SplitDecisions:
    """Decides all posts of a split, labelled or not.

    Args:
        run: A run that has a main label.
        rules: Its decision rules, the main label's first.
        store: The store of `split`, from which a run of format 1 takes its scripts.
        split: The posts.
        encoder: Encodes the segments of the posts that would otherwise be allowed.
    """
    task = run.main_task
    assert task, "Decision rates need a main label."
    coverage = run.find_input_coverage(store)
    batches = (
        read_stored_batch(split, rows, task.detector, coverage, encoder)
        for rows in create_row_blocks(len(split))
    )
    scored_batches = ((batch, compute_regime_logits(rules, batch.features)) for batch in batches)
    posts = ConcatDataset([split.with_labels(task.read_labels(split))], run.widths)
    decisions = _decide_regimes(
        split.name, posts, task, rules, scored_batches, checks_segments=True
    )
    if message := decisions.describe_unchecked_segments():
        log.warning("%s", message)
    return decisions


def decide_out_of_fold(run: Run, rule: DecisionRule, store: Store) -> SplitDecisions | None:
    """Decides the training posts, each with the logit of the fold that held it out.

    Args:
        run: A run that has a main label and folds.
        rule: The main label's decision rule.
        store: The store that holds the training posts.

    Returns:
        The decisions on those posts that calibration used. None if `store` lacks a class of them.
    """
    task = run.main_task
    assert task, "Decision rates need a main label."
    splits, calibration_rows = _select_calibration_posts(run, rule, store)
    if len(np.unique(rule.calibration.labels[calibration_rows])) < 2:
        return None
    coverage = run.find_input_coverage(store)
    metadata = [
        PostMetadata(coverage.find_stored_post_issues(record, present))
        for split in splits
        for record, present in zip(split.iter_records(), split.present.tolist(), strict=True)
    ]
    posts = ConcatDataset(splits, run.widths)
    features = posts.features._replace(present=posts.features.present & task.detector.reads)
    logits = rule.calibration.logits[None, :, calibration_rows]
    # The run's ensemble was trained on these posts, so it cannot score their segments out of fold.
    scored_batches = [(EncodedBatch(features, metadata), logits)]
    return _decide_regimes(
        "cross-validation", posts, task, [rule], scored_batches, checks_segments=False
    )


def _select_calibration_posts(
    run: Run, rule: DecisionRule, store: Store
) -> tuple[list[Split], np.ndarray]:
    """Returns the posts of `store` that fitted the rule's calibration, and their rows in it."""
    splits, calibration_rows = run.find_held_out_posts(store)
    is_random_sample = np.ones(len(calibration_rows), bool)
    if rule.calibration.is_calibration_row is not None:
        is_random_sample = rule.calibration.is_calibration_row[calibration_rows]
    split_masks = np.split(is_random_sample, np.cumsum([len(split) for split in splits]))[:-1]
    selected_splits = [
        split.select_rows(np.flatnonzero(mask))
        for split, mask in zip(splits, split_masks, strict=True)
        if mask.any()
    ]
    return selected_splits, calibration_rows[is_random_sample]


def _decide_regimes(
    name: str,
    posts: ConcatDataset,
    task: Task,
    rules: Sequence[DecisionRule],
    scored_batches: Iterable[tuple[EncodedBatch, np.ndarray]],
    checks_segments: bool,
) -> SplitDecisions:
    """`scored_batches` has `posts` in order, each batch with its logits (rules, 3, batch size)."""
    present = np.concatenate([split.present for split in posts.splits]) & task.detector.reads
    regimes = [
        regime for regime in task.detector.regimes if (present.any(0) >= REGIMES[regime]).all()
    ]
    primary_regime, *single_modality_regimes = regimes or ["both"]
    logits: dict[str, list[np.ndarray]] = defaultdict(list)
    codes: dict[str, list[np.ndarray]] = defaultdict(list)
    issues = []
    for batch, regime_logits in scored_batches:
        result = decide_batch(rules, batch, regime_logits)
        logits[primary_regime].append(result.logits[MAIN_RULE_INDEX])
        codes[primary_regime].append(result.decisions)
        issues += result.issues
        for regime in single_modality_regimes:
            masked_batch = batch.select_modality(regime)
            result = decide_batch(rules, masked_batch, regime_logits)
            has_modality = masked_batch.features.present.any(1)
            logits[regime].append(result.logits[MAIN_RULE_INDEX])
            codes[regime].append(np.where(has_modality, result.decisions, NO_DECISION))
    return SplitDecisions(
        name=name,
        variant=task.variant,
        posts=posts,
        rule=rules[MAIN_RULE_INDEX],
        present=present,
        issues=issues,
        logits={regime: np.concatenate(arrays) for regime, arrays in logits.items()},
        codes={regime: np.concatenate(arrays) for regime, arrays in codes.items()},
        checks_segments=checks_segments,
    )
