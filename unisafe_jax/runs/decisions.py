"""The one function that turns logits into decisions, for raw and stored posts alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.runs.decision_rules import DecisionRule
from unisafe_jax.runs.detector import REGIMES, get_regime_indices
from unisafe_jax.runs.metrics import sigmoid
from unisafe_jax.runs.segments import Segment
from unisafe_jax.runs.thresholds import DECISIONS
from unisafe_jax.store.features import Features, create_features

# One caption can have over a thousand segments, so these bound the memory.
_POSTS_PER_CHUNK = 32
_SEGMENTS_PER_CHUNK = 512

# Returns, for each row, its segments and the issues that arose while they were encoded.
type SegmentLoader = Callable[[Sequence[int]], Sequence[Sequence[Segment | InputIssue]]]


@dataclass
class PostMetadata:
    """What was read of a post, apart from its vectors.

    Attributes:
        issues: The inputs that were not read correctly.
        caption: The normalised caption.
        ocr_text: The text that OCR read in the images.
        is_obfuscated: If set, the segments are checked even if the post already goes to review, so
            that the reviewer is shown the decoded words.
    """

    issues: list[InputIssue] = field(default_factory=list)
    caption: str | None = None
    ocr_text: str | None = None
    is_obfuscated: bool = False


class EncodedBatch(NamedTuple):
    """N whole posts, and loaders that encode their segments on demand.

    Attributes:
        features: The vectors of the whole posts.
        posts: The metadata of each post.
        segment_loaders: By modality, the loader of frames or of caption segments.
        ocr_loader: The loader of the words in the images, unless OCR is off.
        is_unit_norm: Whether the detector takes vectors at unit length.
    """

    features: Features
    posts: list[PostMetadata]
    segment_loaders: dict[str, SegmentLoader] = {}  # noqa: RUF012
    ocr_loader: SegmentLoader | None = None
    is_unit_norm: bool = True

    def select_modality(self, modality: str) -> EncodedBatch:
        """Returns the batch as if its posts had only this modality."""
        features = self.features._replace(present=self.features.present & REGIMES[modality])
        posts = [
            PostMetadata([issue for issue in post.issues if issue.modality == modality])
            for post in self.posts
        ]
        loaders = {name: load for name, load in self.segment_loaders.items() if name == modality}
        return EncodedBatch(features, posts, loaders, None, self.is_unit_norm)


class BatchDecisions(NamedTuple):
    """The decisions of R rules on N posts.

    Attributes:
        logits: (R, N), calibrated. NaN for a post of which nothing was read.
        single_modality_probabilities: (R, N, 2), of the image alone and the caption alone.
        rule_decisions: (R, N) indices into DECISIONS.
        issues: Each post's input issues, including those of its segments.
        reasons: For each post, the modalities and segments that reached a threshold.
    """

    logits: np.ndarray
    single_modality_probabilities: np.ndarray
    rule_decisions: np.ndarray
    issues: list[list[InputIssue]]
    reasons: list[list[str]]

    @property
    def decisions(self) -> np.ndarray:
        """The strictest decision (N,). A run without a rule has no basis to allow a post."""
        if not len(self.rule_decisions):
            return np.full(len(self.issues), DECISIONS.index("review"))
        return self.rule_decisions.max(0)


def compute_regime_logits(rules: Sequence[DecisionRule], features: Features) -> np.ndarray:
    """Returns the uncalibrated mean logits (R, 3, N), by rule and regime; NaN where absent."""
    logits = np.empty((len(rules), len(REGIMES), len(features.present)))
    for index, rule in enumerate(rules):
        regime_logits = rule.compute_regime_logits(features, list(REGIMES))
        logits[index] = [seed_logits.mean(0) for seed_logits in regime_logits]
    return logits


def select_post_logits(regime_logits: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Selects, from logits (..., 3, N), the regime of each post's modalities `present` (N, 2).

    Returns:
        Logits (..., N). NaN for a post without a modality.
    """
    selected = regime_logits[..., get_regime_indices(present), np.arange(len(present))]
    return np.where(present.any(1), selected, np.nan)


def decide_batch(
    rules: Sequence[DecisionRule], batch: EncodedBatch, regime_logits: np.ndarray
) -> BatchDecisions:
    """Decides each post from its whole, its single modalities, its segments and its OCR text.

    Each check after the first can only turn allow into review. So a check runs only for the posts
    that are still allowed, and the most expensive one runs last.

    Args:
        rules: The main label's rule and those of the harmful categories.
        batch: The posts. `features.present` marks the modalities that the model reads.
        regime_logits: (R, 3, N), as from `compute_regime_logits`.

    Returns:
        Each rule's decisions, and the reasons for them.
    """
    present = batch.features.present
    calibrated = np.empty_like(regime_logits)
    for index, rule in enumerate(rules):
        calibrated[index] = rule.calibration.calibrate_regimes(regime_logits[index])
    logits = select_post_logits(calibrated, present)
    single_modality = np.where(present, sigmoid(calibrated[:, 1:].swapaxes(1, 2)), np.nan)

    state = _DecisionState(rules, batch, sigmoid(logits))
    state.check_single_modalities(single_modality)
    is_obfuscated = np.array([[post.is_obfuscated for post in batch.posts]], bool)
    for load_segments in batch.segment_loaders.values():
        needs_reason = state.find_posts("review") & is_obfuscated
        state.check_segments(load_segments, state.find_posts("allow") | needs_reason)
    if batch.ocr_loader:
        is_allowed = state.find_posts("allow")
        state.check_segments(batch.ocr_loader, is_allowed & is_allowed.all(0))
    reasons = [list(filter(None, post_reasons)) for post_reasons in state.reasons.T]
    return BatchDecisions(logits, single_modality, state.decide_posts(), state.issues, reasons)


class _DecisionState:
    """The `issues` and the `reasons` (R, N) for review that the checks have found so far."""

    def __init__(
        self, rules: Sequence[DecisionRule], batch: EncodedBatch, probabilities: np.ndarray
    ) -> None:
        self._rules = rules
        self._batch = batch
        self._probabilities = probabilities
        self.issues = [list(post.issues) for post in batch.posts]
        self.reasons = np.full(probabilities.shape, "", object)

    def decide_posts(self) -> np.ndarray:
        """Returns indices (R, N) into DECISIONS."""
        indices = np.empty(self._probabilities.shape, int)
        present = self._batch.features.present
        for index, rule in enumerate(self._rules):
            has_reason = self.reasons[index] != ""
            indices[index] = rule.thresholds.decide_posts(
                self._probabilities[index], present, self.issues, has_reason
            )
        return indices

    def find_posts(self, decision: str) -> np.ndarray:
        """Returns a mask (R, N) of the posts that currently have this decision."""
        return self.decide_posts() == DECISIONS.index(decision)

    def check_single_modalities(self, probabilities: np.ndarray) -> None:
        """Checks the probabilities (R, N, 2) of each post's image alone and caption alone."""
        is_candidate = self.find_posts("allow") & self._batch.features.present.all(1)
        for index, rule in enumerate(self._rules):
            is_exceeded = rule.thresholds.exceeds_single_modality_threshold(probabilities[index])
            for row, column in np.argwhere(is_exceeded & is_candidate[index, :, None]):
                description = rule.task.format_probability(probabilities[index, row, column])
                self.reasons[index, row] = f"{MODALITIES[column]}: alone it {description}"

    def check_segments(self, load_segments: SegmentLoader, is_selected: np.ndarray) -> None:
        """Loads and scores the segments of the posts in the mask `is_selected` (R, N)."""
        selected_rows = np.flatnonzero(is_selected.any(0)).tolist()
        for rows in split_into_chunks(selected_rows, _POSTS_PER_CHUNK):
            segments = []
            for row, results in zip(rows, load_segments(rows), strict=True):
                self.issues[row] += [result for result in results if isinstance(result, InputIssue)]
                segments += [(row, result) for result in results if isinstance(result, Segment)]
            for index, rule in enumerate(self._rules):
                candidates = [
                    (row, segment) for row, segment in segments if is_selected[index, row]
                ]
                for row, reason in _describe_top_segments(rule, self._batch, candidates).items():
                    self.reasons[index, row] = reason


def _describe_top_segments(
    rule: DecisionRule, batch: EncodedBatch, segments: list[tuple[int, Segment]]
) -> dict[int, str]:
    """Describes, by row, the highest-scoring segment that reaches the segment threshold."""
    matches = []
    for chunk in split_into_chunks(segments, _SEGMENTS_PER_CHUNK):
        features = _build_segment_features(batch, chunk)
        probabilities = rule.compute_probabilities(features)
        is_exceeded = rule.thresholds.exceeds_segment_threshold(probabilities, features.present)
        for index in np.flatnonzero(is_exceeded):
            row, segment = chunk[index // 2]  # Each segment has two rows of features.
            matches.append((probabilities[index], row, segment))
    reasons: dict[int, str] = {}
    for probability, row, segment in sorted(matches, key=itemgetter(0), reverse=True):
        description = rule.task.format_probability(probability)
        reasons.setdefault(row, f"{segment.modality}: {segment.name} {description}")
    return reasons


def _build_segment_features(batch: EncodedBatch, segments: list[tuple[int, Segment]]) -> Features:
    """Returns two rows for each segment: alone, and with its post's other modality."""
    features = batch.features.select_rows(np.repeat([row for row, _ in segments], 2))
    features.present[::2] = False
    for index, (_, segment) in enumerate(segments):
        column = MODALITIES.index(segment.modality)
        pair = slice(2 * index, 2 * index + 2)
        features[column][pair] = segment.vector
        features.present[pair, column] = True
    return create_features(*features, batch.is_unit_norm)
