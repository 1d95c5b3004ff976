"""Chooses the thresholds that turn probabilities into allow, review and flag.

An axis of length 3 has the regimes, in the order of REGIMES.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.runs.calibration import Calibration
from unisafe_jax.runs.confidence_bounds import compute_lower_bound, find_precision_threshold
from unisafe_jax.runs.detector import REGIMES, get_regime_indices
from unisafe_jax.runs.metrics import compute_operating_points, sigmoid
from unisafe_jax.runs.policy import Policy
from unisafe_jax.runs.review_load import describe_review_load, find_budget_threshold

# In order of increasing strictness.
DECISIONS = ("allow", "review", "flag")
_ALLOW, _REVIEW, _FLAG = range(len(DECISIONS))

_DEFAULT_FLAG_AT = 0.8
_DEFAULT_REVIEW_AT = 0.2
_DEFAULT_RECALL = 0.9
# segment_threshold = flag_at - _SEGMENT_MARGIN * (flag_at - review_at). Segment boundaries seldom
# match the hateful text exactly, so a segment can score lower than that text. On HarMeme's training
# captions, the loss was up to a fifth.
_SEGMENT_MARGIN = 1 / 3


@dataclass(frozen=True)
class Thresholds:
    """Probability thresholds (3,), and the messages that explain them.

    Attributes:
        review_at: A post at or above it is not allowed.
        flag_at: A post at or above it is flagged. Infinity flags no post.
        single_modality_threshold: A post goes to review if its image or caption alone reaches it.
        segment_threshold: A post goes to review if one of its segments reaches it.
        warnings: A message for each part of the policy that could not be met.
        notes: Messages that state the expected recall and review load.
        ignore_unreadable: Whether a post with an unreadable modality can be allowed.
    """

    review_at: np.ndarray
    flag_at: np.ndarray
    single_modality_threshold: np.ndarray
    segment_threshold: np.ndarray
    warnings: list[str]
    notes: list[str]
    ignore_unreadable: bool = False

    def exceeds_single_modality_threshold(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns a mask (N, 2), for the probabilities (N, 2) of each image and caption alone."""
        return probabilities >= self.single_modality_threshold[1:]

    def exceeds_segment_threshold(
        self, probabilities: np.ndarray, present: np.ndarray
    ) -> np.ndarray:
        """Returns a mask (N,), for the probabilities (N,) and modalities (N, 2) of segments."""
        return probabilities >= self.segment_threshold[get_regime_indices(present)]

    def decide_posts(
        self,
        probabilities: np.ndarray,
        present: np.ndarray,
        issues: Sequence[Sequence[InputIssue]],
        needs_review: np.ndarray | bool = False,
    ) -> np.ndarray:
        """Decides each post. A post is allowed only if all of it was read.

        Args:
            probabilities: (N,). NaN fails every comparison, and so goes to review.
            present: The modalities (N, 2) that were read, which select each post's regime.
            issues: For each post, the inputs that were not read correctly.
            needs_review: A mask (N,) of the posts in which a single modality or a segment reached
                its threshold.

        Returns:
            Indices (N,) into DECISIONS.
        """
        issue_kinds = [{issue.kind for issue in post_issues} for post_issues in issues]
        ignored_kinds = {"unreadable"} if self.ignore_unreadable else set()
        is_fully_read = np.array([kinds <= ignored_kinds for kinds in issue_kinds], bool)
        is_misread = np.array(["misread" in kinds for kinds in issue_kinds], bool)

        regimes = get_regime_indices(present)
        is_flagged = (probabilities >= self.flag_at[regimes]) & ~is_misread
        is_below_review = probabilities < self.review_at[regimes]
        is_allowed = is_below_review & is_fully_read & np.logical_not(needs_review)
        return np.select([is_flagged, is_allowed], [_FLAG, _ALLOW], _REVIEW)


class _HeldOutCurve(NamedTuple):
    """The operating points (T,) of one regime's held-out posts, highest threshold first.

    Attributes:
        thresholds: The distinct probabilities, corrected to the policy's base rate.
        true_positives: The positives at or above each threshold.
        false_positives: The negatives at or above each threshold.
        prior_shift: The log-odds that the base rate correction added.
    """

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray
    prior_shift: float

    @property
    def positive_count(self) -> int:
        return int(self.true_positives[-1])

    @property
    def post_counts(self) -> np.ndarray:
        """All posts (T,) at or above each threshold."""
        return self.true_positives + self.false_positives


def choose_thresholds(
    calibration: Calibration, policy: Policy, served_regimes: Sequence[str]
) -> Thresholds:
    """Chooses thresholds that meet `policy` on the held-out posts.

    If a target cannot be met, the posts that it would have decided go to review.

    Args:
        calibration: The calibration as it was fitted.
        policy: The requested thresholds and targets.
        served_regimes: The regimes that get a warning if they are not calibrated.

    Returns:
        Thresholds on the probabilities of `calibration.with_base_rate(policy.base_rate)`.
    """
    corrected = calibration.with_base_rate(policy.base_rate)
    is_calibrated = np.array([calibration.is_calibrated(index) for index in range(len(REGIMES))])
    review_at, flag_at, warnings = _choose_post_thresholds(calibration, policy, served_regimes)

    single_modality_threshold = flag_at
    segment_threshold = None
    if policy.base_rate:
        # A low base rate lowers all probabilities. These two thresholds are shifted by the same
        # log-odds, so that their recall is unchanged.
        targets_only = replace(
            policy, base_rate=None, review_budget=None, review_at=None, flag_at=None
        )
        uncorrected = choose_thresholds(calibration, targets_only, served_regimes)
        shifts = calibration.compute_prior_shifts(policy.base_rate)
        shifted = _shift_log_odds(uncorrected.single_modality_threshold, shifts)
        single_modality_threshold = np.minimum(shifted, flag_at)
        segment_threshold = _shift_log_odds(uncorrected.segment_threshold, shifts)

    if policy.review_budget:
        budget_threshold = find_budget_threshold(
            corrected, single_modality_threshold, is_calibrated, policy
        )
        review_at = np.where(is_calibrated, budget_threshold, 0)
        if policy.flag_at is None:
            flag_at = np.maximum(flag_at, review_at)
        elif (review_at > flag_at).any():
            warnings.append(
                f"--review_budget={policy.review_budget} is exceeded: --flag_at={policy.flag_at} "
                "already flags more posts than that. Raise --flag_at or --review_budget."
            )
        review_at = np.minimum(review_at, flag_at)

    single_modality_threshold = single_modality_threshold.clip(review_at, flag_at)
    if segment_threshold is None:
        finite_flag_at = flag_at.clip(max=1)
        segment_threshold = finite_flag_at - _SEGMENT_MARGIN * (finite_flag_at - review_at)
    else:
        segment_threshold = segment_threshold.clip(review_at, single_modality_threshold)

    # These flags determine the recall without stating it, so a note reports it.
    is_recall_implicit = policy.review_budget or (policy.base_rate and policy.review_at is not None)
    notes = []
    if is_recall_implicit and is_calibrated.any():
        notes.append(describe_review_load(corrected, review_at, single_modality_threshold, policy))
    return Thresholds(
        review_at,
        flag_at,
        single_modality_threshold,
        segment_threshold,
        warnings,
        notes,
        ignore_unreadable=policy.unread == "score",
    )


def _choose_post_thresholds(
    calibration: Calibration, policy: Policy, served_regimes: Sequence[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns `review_at` (3,), `flag_at` (3,) and warnings. It ignores --review_budget."""
    corrected = calibration.with_base_rate(policy.base_rate)
    shifts = calibration.compute_prior_shifts(policy.base_rate)
    review_at = np.empty(len(REGIMES))
    flag_at = np.empty(len(REGIMES))
    warnings = []
    for index, regime in enumerate(REGIMES):
        if calibration.is_calibrated(index):
            logits, labels = corrected.calibrate_held_out_logits(index)
            thresholds, true_positives, false_positives = compute_operating_points(
                sigmoid(logits), labels
            )
            curve = _HeldOutCurve(thresholds, true_positives, false_positives, shifts[index])
            review_at[index], flag_at[index], regime_warnings = _choose_regime_thresholds(
                curve, policy, regime
            )
            warnings.extend(regime_warnings)
            continue
        review_at[index] = min(policy.review_at or 0, policy.flag_at or 1)
        flag_at[index] = np.inf if policy.flag_at is None else policy.flag_at
        if regime in served_regimes:
            warnings.append(
                f"The regime {regime} is not calibrated, because its held-out posts do not include "
                "both classes. All its posts go to review, unless you set --review_at and "
                "--flag_at."
            )
    return review_at, flag_at, warnings


def _choose_regime_thresholds(
    curve: _HeldOutCurve, policy: Policy, regime: str
) -> tuple[float, float, list[str]]:
    """Returns a calibrated regime's `review_at` and `flag_at`, and a warning per unmet target."""
    review_at = policy.review_at
    if review_at is None:
        review_at = _choose_default_review_threshold(curve)
    flag_at = policy.flag_at
    if flag_at is None:
        flag_at = max(_DEFAULT_FLAG_AT, review_at)

    post_count = curve.post_counts[-1]
    warnings = []
    if policy.target_recall is not None:
        # The bound and the true recall both rise as the threshold falls, so this is one test of
        # one order statistic, and needs no correction for the number of thresholds.
        recall_bounds = compute_lower_bound(curve.true_positives, curve.positive_count)
        review_at = curve.thresholds[recall_bounds >= policy.target_recall].max(initial=0)
        if recall_bounds.max() < policy.target_recall:
            warnings.append(
                f"--target_recall={policy.target_recall} cannot be met in the regime {regime}: its "
                f"{post_count} held-out posts support a recall of at most "
                f"{recall_bounds.max():.3f}. Every post in this regime goes to review or is "
                "flagged. Lower the target, or train with more held-out posts."
            )
    if policy.target_precision is not None:
        flag_at = _find_flag_threshold(curve, policy.target_precision)
        if flag_at == np.inf:
            max_precision = _find_max_precision(curve, policy.target_precision)
            base_rate = policy.base_rate or curve.positive_count / post_count
            warnings.append(
                f"--target_precision={policy.target_precision} cannot be met in the regime "
                f"{regime}: its {post_count} held-out posts support a precision of at most "
                f"{max_precision:.3f}, at a base rate of {base_rate:.1%}. No post in this regime "
                "is flagged; posts with high scores go to review instead. Lower the target, or "
                "train with more held-out posts."
            )
    return min(review_at, flag_at), flag_at, warnings


def _choose_default_review_threshold(curve: _HeldOutCurve) -> float:
    """Lowers the default to reach _DEFAULT_RECALL: rare positives score below any fixed value."""
    fixed_threshold = float(_shift_log_odds(_DEFAULT_REVIEW_AT, curve.prior_shift))
    has_recall = curve.true_positives >= _DEFAULT_RECALL * curve.positive_count
    return min(fixed_threshold, curve.thresholds[has_recall].max())


def _find_flag_threshold(curve: _HeldOutCurve, target_precision: float) -> float:
    """Returns the lowest threshold that supports `target_precision`, or infinity if none does."""
    held_out_target = float(_shift_log_odds(target_precision, -curve.prior_shift))
    index = find_precision_threshold(curve.true_positives, curve.post_counts, held_out_target)
    return np.inf if index is None else curve.thresholds[index]


def _find_max_precision(curve: _HeldOutCurve, unmet_target: float) -> float:
    """Returns the highest precision target, in steps of 0.001, that some threshold supports."""
    # No target can pass above the best bound without a multiple-testing correction.
    best_bound = compute_lower_bound(curve.true_positives, curve.post_counts).max()
    upper_limit = min(unmet_target, _shift_log_odds(best_bound, curve.prior_shift))
    for thousandths in range(int(1000 * upper_limit), 0, -1):
        if _find_flag_threshold(curve, thousandths / 1000) != np.inf:
            return thousandths / 1000
    return 0


def _shift_log_odds(probabilities: Any, shifts: Any) -> Any:
    """Returns sigmoid(logit(probabilities) + shifts). Infinity is preserved."""
    finite = np.minimum(probabilities, 1)
    shifted = finite * np.exp(shifts) / (1 + finite * np.expm1(shifts))
    return np.where(np.isinf(probabilities), np.inf, shifted)
