"""The scorer that the Python API, the command line and the service all use."""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import cast

import numpy as np

from unisafe_jax.isolation import create_control_image, map_isolated
from unisafe_jax.posts.item import MODALITIES, ImageSource, Item
from unisafe_jax.runs.decision_rules import MAIN_RULE_INDEX, build_decision_rules, log_thresholds
from unisafe_jax.runs.decisions import (
    BatchDecisions,
    EncodedBatch,
    compute_regime_logits,
    decide_batch,
    select_post_logits,
)
from unisafe_jax.runs.metrics import sigmoid
from unisafe_jax.runs.policy import Policy
from unisafe_jax.runs.prevalence import BaseRateEstimate, PrevalenceEstimator
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.stored_posts import SegmentEncoder, read_stored_batch
from unisafe_jax.runs.task import Task
from unisafe_jax.runs.thresholds import DECISIONS
from unisafe_jax.serving.explain import NeighbourSearch, compute_word_effects
from unisafe_jax.serving.preprocessing import (
    Embedder,
    buffer_image_files,
    create_batch_from_embeddings,
    encode_items,
)
from unisafe_jax.serving.results import CategoryProbability, Decision, Explanation, Score
from unisafe_jax.store.features import Features
from unisafe_jax.store.input_coverage import InputCoverage
from unisafe_jax.store.split import Split, create_row_blocks
from unisafe_jax.store.store import Store

log = logging.getLogger(__name__)
_BATCH_SIZE = 256


class Scorer:
    """Scores posts with the calibrated mean of a variant's seeds. `unisafe_jax.load` creates one.

    Attributes:
        run: The run, whose tasks serve the selected variant.
        variant: The variant that predicts the main label. Empty if the run has only categories.
        decision_rules: The rules of the main label and of each harmful category.
        model: The value of each score's `model` field.
    """

    def __init__(
        self,
        run: Run,
        create_embedder: Callable[[], Embedder],
        variant: str = "",
        policy: Policy = Policy(),
        store: Store | None = None,
        ocr: bool | None = None,
    ) -> None:
        """See `unisafe_jax.load`. `create_embedder` is called when the first raw post is scored."""
        self.run = run.with_variant(variant)
        self.variant = self.run.variant
        self.decision_rules = build_decision_rules(self.run, policy)
        self.model = self.run.compute_model_name()
        self._create_embedder = create_embedder
        self._store = store
        self._ocr = ocr
        self._detector = self.run.tasks[0].detector
        log_thresholds(self.decision_rules)

    @cached_property
    def embedder(self) -> Embedder:
        """Loaded on first use, so that scoring precomputed embeddings never imports PyTorch."""
        return self._create_embedder()

    @cached_property
    def prevalence_estimator(self) -> PrevalenceEstimator | None:
        """The estimator of base rate and score drift. None if the run has no main label."""
        return (
            PrevalenceEstimator(self.decision_rules[MAIN_RULE_INDEX])
            if self.run.main_task
            else None
        )

    @cached_property
    def _coverage(self) -> InputCoverage:
        return self.run.find_input_coverage(self._store)

    @cached_property
    def _neighbour_search(self) -> NeighbourSearch | None:
        training_posts = self.run.load_training_posts(self._store)
        if training_posts is None and self.run.models.takes_embeddings:
            log.warning(
                "The run's training store was not found, so explanations have no neighbours. "
                "Pass its directory as --embeddings."
            )
        return NeighbourSearch(training_posts) if training_posts else None

    def score(
        self,
        image: ImageSource | Sequence[ImageSource] | None = None,
        text: str | None = None,
        *,
        explain: bool = False,
    ) -> Score:
        """Scores one post.

        Args:
            image: A path, bytes, a binary file, a PIL image or an array, or a list of these.
            text: The caption.
            explain: Whether to add an `explanation` to the score.
        """
        return next(self.score_many([Item(image, text)], explain=explain))

    def score_many(self, items: Iterable[Item], *, explain: bool = False) -> Iterator[Score]:
        """Scores posts in batches. A post that fails gets a `problem` and affects no other post.

        Args:
            items: The posts. They are consumed one batch at a time.
            explain: Whether to add an `explanation` to each score.

        Yields:
            One score for each item, in order.
        """
        for batch in itertools.batched(items, _BATCH_SIZE, strict=False):
            # The embedder loads outside `map_isolated`, since no post causes a missing model.
            score_items = partial(self._score_items, self.embedder, explain)
            run_control = partial(_score_control_items, score_items, batch)
            buffered = buffer_image_files(batch)
            yield from map_isolated(score_items, buffered, self._create_failed_score, run_control)

    def score_embeddings(
        self,
        image: np.ndarray | None = None,
        text: np.ndarray | None = None,
        *,
        explain: bool = False,
    ) -> list[Score]:
        """Scores embeddings that the run's encoder computed. A row of zeros is an absent modality.

        Args:
            image: The image embeddings, (D,) or (N, D).
            text: The text embeddings, (D,) or (N, D).
            explain: Whether to add an `explanation` to each score. It has no word effects.

        Returns:
            N scores.

        Raises:
            UserError: If the run is fine-tuned, or the shapes do not match the run or each other.
        """
        self.run.require_embeddings()
        batch = create_batch_from_embeddings(image, text, self._coverage)
        return self._score_batch(batch, [None] * len(batch.posts), explain)

    def score_split(
        self, split: Split, encoder: SegmentEncoder, *, explain: bool = False
    ) -> Iterator[Score]:
        """Scores a stored split in order. `encoder` supplies the segments that a store lacks."""
        for rows in create_row_blocks(len(split)):
            batch = read_stored_batch(split, rows, self._detector, self._coverage, encoder)
            post_ids = [split.read_record(row)["id"] for row in rows.tolist()]
            yield from self._score_batch(batch, post_ids, explain)

    def estimate_base_rate(self, scores: Iterable[Score]) -> BaseRateEstimate | None:
        """Estimates the fraction of the scored posts that are hateful, without labels.

        Returns:
            The estimate, or None for fewer than 100 probabilities or a run without a main label.
        """
        if not self.prevalence_estimator:
            return None
        return self.prevalence_estimator.estimate_base_rate(self.compute_histogram_bins(scores))

    def compute_histogram_bins(self, scores: Iterable[Score]) -> np.ndarray:
        """Returns the bin in `prevalence_estimator` of each score that has a probability."""
        if not self.prevalence_estimator:
            return np.zeros(0, int)
        pairs = [(score.probability, score.regime) for score in scores]
        probabilities, regimes = np.array(pairs, float).reshape(-1, 2).T
        return self.prevalence_estimator.compute_bin_indices(probabilities, regimes.astype(int))

    def warm_up(self) -> None:
        """Loads every model and compiles every batch shape that a later call can need."""
        image = create_control_image()
        items = [Item(image, "warming up"), Item(image), Item(text="up")]
        self._score_items(self.embedder, True, items)
        features = encode_items(items, self.embedder, self._coverage, ocr=False).features
        large_batch = features.select_rows(np.arange(len(items)).repeat(_BATCH_SIZE))
        for task in self.run.tasks:
            task.detector.compute_logits(large_batch)

    def _score_items(self, embedder: Embedder, explain: bool, items: Sequence[Item]) -> list[Score]:
        batch = encode_items(items, embedder, self._coverage, self._ocr)
        return self._score_batch(batch, [item.id for item in items], explain)

    def _create_failed_score(self, item: Item, reason: str) -> Score:
        """Returns the score of an empty post, with the reason as its `problem`."""
        (score,) = self._score_items(self.embedder, False, [Item(id=item.id)])
        has_modality = (bool(item.images), isinstance(item.text, str) and bool(item.text))
        unread = list(itertools.compress(MODALITIES, has_modality))
        return replace(score, problem=reason, unread=unread or None)

    def _score_batch(
        self, batch: EncodedBatch, post_ids: Sequence[str | None], explain: bool
    ) -> list[Score]:
        features = self._detector.mask_modalities(batch.features)
        batch = batch._replace(features=features)
        regime_logits = compute_regime_logits(self.decision_rules, features)
        result = decide_batch(self.decision_rules, batch, regime_logits)
        categories = {
            task.name: _compute_class_probabilities(task, features)
            for task in self.run.category_tasks
        }

        probabilities = np.full(len(post_ids), np.nan)
        fused_probabilities = np.full(len(post_ids), np.nan)
        explanations: Sequence[Explanation | None] = [None] * len(post_ids)
        if main_task := self.run.main_task:
            probabilities = sigmoid(result.logits[MAIN_RULE_INDEX])
            if main_task.detector.gives_probabilities:
                logits = select_post_logits(regime_logits[MAIN_RULE_INDEX], features.present)
                fused_probabilities = sigmoid(logits)
            if explain:
                explanations = self._compute_explanations(batch, result)

        scores = []
        for row, decision in enumerate(result.decisions.tolist()):
            modalities = list(itertools.compress(MODALITIES, features.present[row].tolist()))
            score = Score(
                id=post_ids[row],
                probability=_convert_nan_to_none(probabilities[row]),
                decision=cast(Decision, DECISIONS[decision]),
                modalities=modalities,
                problem=_format_problem(result, row, modalities),
                ocr_text=batch.posts[row].ocr_text,
                explanation=explanations[row],
                fused=_convert_nan_to_none(fused_probabilities[row]),
                unread=sorted({issue.modality for issue in result.issues[row]}) or None,
                categories={name: values[row] for name, values in categories.items()} or None,
                decisions=self._get_rule_decisions(result, row) if categories else None,
                model=self.model,
            )
            scores.append(score)
        return scores

    def _get_rule_decisions(self, result: BatchDecisions, row: int) -> dict[str, str]:
        return {
            rule.name: DECISIONS[result.rule_decisions[index, row]]
            for index, rule in enumerate(self.decision_rules)
        }

    def _compute_explanations(
        self, batch: EncodedBatch, result: BatchDecisions
    ) -> list[Explanation]:
        """Explains each post's probability for the main label."""
        search = self._neighbour_search
        neighbours = search.find_neighbours(batch.features) if search else None
        rule = self.decision_rules[MAIN_RULE_INDEX]
        explanations = []
        for row, post in enumerate(batch.posts):
            features = batch.features.select_rows(slice(row, row + 1))
            word_effects = []
            if post.caption and features.present[0, MODALITIES.index("text")]:
                word_effects = compute_word_effects(
                    post.caption, features, self.embedder, rule.compute_probabilities
                )
            image_alone, text_alone = result.single_modality_probabilities[MAIN_RULE_INDEX, row]
            explanation = Explanation(
                image_alone=_convert_nan_to_none(image_alone),
                text_alone=_convert_nan_to_none(text_alone),
                words=word_effects,
                neighbours=neighbours[row] if neighbours else None,
            )
            explanations.append(explanation)
        return explanations


def _compute_class_probabilities(task: Task, features: Features) -> list[CategoryProbability]:
    """Returns each post's entry for `task` in `Score.categories`."""
    logits = task.detector.compute_logits(features)
    calibrated_logits = task.compute_calibrated_logits(logits, features.present)
    rows = task.compute_probabilities(calibrated_logits).tolist()
    if task.is_binary:
        return [_convert_nan_to_none(positive) for _, positive in rows]
    return [dict(zip(task.classes, map(_convert_nan_to_none, row), strict=True)) for row in rows]


def _format_problem(result: BatchDecisions, row: int, modalities: list[str]) -> str | None:
    """Joins a post's distinct input issues and its reasons for review."""
    problems = [*map(str, dict.fromkeys(result.issues[row])), *result.reasons[row]]
    if problems:
        return "; ".join(problems)
    return None if modalities else "no image or text"


def _score_control_items(
    score_items: Callable[[Sequence[Item]], list[Score]], batch: Sequence[Item]
) -> None:
    """Scores valid posts that need the same models as the batch."""
    items = [Item(text="control")]
    if any(item.images for item in batch):
        items.append(Item(create_control_image(), ocr=any(item.ocr for item in batch)))
    score_items(items)


def _convert_nan_to_none(probability: float) -> float | None:
    return None if math.isnan(probability) else float(probability)
