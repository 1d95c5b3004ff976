"""A task is one label that a run predicts: the main label, or a category.

Everything that differs between the two kinds is a method here, so other code loops over tasks.

Shapes: S seeds, N posts, K classes, and L logits per post. The main label has one logit, so its
detector's logits are (S, N). A category has one per class, (S, N, K).
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from unisafe_jax.models.category_head import create_category_variant
from unisafe_jax.models.head import Variant
from unisafe_jax.posts.post import CLASS_NAMES, UNLABELLED
from unisafe_jax.records import Record
from unisafe_jax.runs.calibration import (
    Calibration,
    compute_calibration_error,
    compute_held_out_logits,
    fit_calibration,
)
from unisafe_jax.runs.detector import Detector, ModelCollection
from unisafe_jax.runs.metrics import (
    compute_auroc,
    compute_binary_metrics,
    compute_multiclass_metrics,
    sigmoid,
)
from unisafe_jax.runs.multiclass import compute_one_vs_rest_logits, softmax
from unisafe_jax.runs.objectives import BinaryObjective, MulticlassObjective, Objective
from unisafe_jax.runs.policy import Policy
from unisafe_jax.store.categories import MAIN_LABEL_NAME, Category
from unisafe_jax.store.features import Features
from unisafe_jax.store.split import Split


class ReportedLogit(NamedTuple):
    """A column of the L logits, the class that it scores, and the records' `class` field."""

    column: int
    class_index: int
    class_name: str | None


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A label, and once it is trained, its models and their calibrations.

    Attributes:
        name: `main`, or the category's name.
        classes: The class names. A label is an index into them.
        is_binary: Whether the classes are no and yes, in that order.
        is_harmful: Whether the positive class sends a post to review by default.
        variants: The names of the models that predict this label.
        variant: The one of `variants` that is served. Empty before calibration.
        models: The run's models, which include `variants`. None before calibration.
        calibrations: By variant, one calibration for each of the L logits.
        is_biased: Whether model-selected posts had to be used for calibration.
        base_rate: If so, the positive rate among the randomly sampled posts, when it is known.
    """

    name: str
    classes: tuple[str, ...]
    is_binary: bool
    is_harmful: bool
    variants: tuple[str, ...]
    variant: str = ""
    models: ModelCollection | None = None
    calibrations: Mapping[str, Sequence[Calibration]] = field(default_factory=dict)
    is_biased: bool = False
    base_rate: float | None = None

    # Whether fold assignment must give every fold every class. A category can have rare classes.
    needs_every_class_per_fold: ClassVar[bool]
    # What a user can do about a class with too few posts.
    rare_class_remedy: ClassVar[str]
    # Whether `with_variant` selects a model. If not, every variant of a run has the same one.
    has_selectable_variants: ClassVar[bool]

    @property
    @abstractmethod
    def category(self) -> str | None:
        """The `category` field of this task's records: its name, or None for the main label."""

    @property
    @abstractmethod
    def description(self) -> str:
        """How messages refer to it, as in `the category target`."""

    @property
    @abstractmethod
    def logit_classes(self) -> Sequence[int]:
        """For each of the L logits, the index of the class that it scores."""

    @property
    @abstractmethod
    def reported_logits(self) -> list[ReportedLogit]:
        """The logits that records list and that a mean AUROC averages over."""

    @cached_property
    def detector(self) -> Detector:
        """The detector of the served variant."""
        return self.create_detector(self.variant)

    @property
    def positive_calibration(self) -> Calibration:
        """The served variant's calibration for the positive class of a binary task."""
        return self.calibrations[self.variant][-1]

    def create_detector(self, variant: str) -> Detector:
        """Returns the detector of one of `variants`."""
        assert self.models, "The task is not trained."
        return self.models.create_detector(variant)

    @abstractmethod
    def with_variant(self, variant: str) -> Self:
        """Returns the task as served by the user's --variant, which can be empty."""

    # Labels.

    @abstractmethod
    def read_labels(self, split: Split) -> np.ndarray:
        """Returns the class index (N,) of each post of `split`, or UNLABELLED."""

    @abstractmethod
    def read_training_labels(self, split: Split) -> np.ndarray:
        """As `read_labels`, for a split that was chosen for training or validation."""

    @abstractmethod
    def find_model_selected(self, split: Split) -> np.ndarray:
        """Returns a mask (N,) of the posts that have this label because a model selected them."""

    # Training.

    @abstractmethod
    def define_variant(
        self, name: str, registry: Mapping[str, Variant], class_count: int
    ) -> Variant:
        """Returns the definition of one of `variants`, with outputs for `class_count` classes."""

    @abstractmethod
    def create_objective(self, label_column: int, class_weights: np.ndarray) -> Objective:
        """Returns the loss for `class_weights` (K,), of the batch's labels in `label_column`."""

    def calibrate_models(
        self,
        models: ModelCollection,
        posts: Features,
        labels: np.ndarray,
        fold_ids: np.ndarray | None = None,
        is_random_sample: np.ndarray | None = None,
    ) -> Self:
        """Fits Platt scaling to the held-out logits of each variant, and serves the best variant.

        Args:
            models: The trained models.
            posts: The N validation posts.
            labels: Their labels (N,). UNLABELLED posts are ignored.
            fold_ids: The fold (N,) that held each post out. None is a single fold.
            is_random_sample: A mask (N,) of the posts that calibration may use. None uses all.

        Returns:
            The task with `models`, `calibrations` and `variant` set.
        """
        is_labelled = labels != UNLABELLED
        labels = labels[is_labelled]
        if is_random_sample is not None:
            is_random_sample = is_random_sample[is_labelled]
        calibrations = {}
        selection_scores = {}
        for variant in self.variants:
            detector = models.create_detector(variant)
            logits = compute_held_out_logits(detector, posts, fold_ids)[:, is_labelled]
            class_logits = self.compute_class_logits(logits)
            calibrations[variant] = [
                fit_calibration(class_logits[..., column], labels == class_index, is_random_sample)
                for column, class_index in enumerate(self.logit_classes)
            ]
            # Serving must survive a missing modality, so the number of regimes comes first.
            mean_auroc = _compute_mean_regime_auroc(calibrations[variant][-1])
            selection_scores[variant] = (len(detector.regimes), mean_auroc)
        best_variant = max(selection_scores, key=selection_scores.__getitem__)
        return replace(self, models=models, calibrations=calibrations, variant=best_variant)

    # Decisions.

    @abstractmethod
    def resolve_policy(self, policy: Policy) -> Policy | None:
        """Returns the part of `policy` that applies to this task; None if it decides nothing."""

    @abstractmethod
    def format_probability(self, probability: float) -> str:
        """Returns the phrase for a positive-class probability in a score's `problem`."""

    # Scoring.

    def compute_held_out_probabilities(self, regime: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the probabilities (N, K) and labels (N,) of a regime's calibration posts."""
        columns = [
            fitted.calibrate_held_out_logits(regime) for fitted in self.calibrations[self.variant]
        ]
        logits = np.stack([column_logits for column_logits, _ in columns], -1)
        is_class = np.stack([column_labels for _, column_labels in columns], -1)
        return self.compute_probabilities(logits), is_class @ np.array(self.logit_classes)

    @abstractmethod
    def compute_class_logits(self, logits: np.ndarray) -> np.ndarray:
        """Converts a detector's logits to one-vs-rest log-odds (..., L)."""

    @abstractmethod
    def compute_positive_logits(self, logits: np.ndarray) -> np.ndarray:
        """Converts a binary task's logits to the log-odds (...) of the positive class."""

    def compute_calibrated_logits(self, logits: np.ndarray, present: np.ndarray) -> np.ndarray:
        """Returns the served ensemble's calibrated one-vs-rest log-odds (N, L).

        Args:
            logits: The served detector's logits for each seed.
            present: The modalities (N, 2) that it read, which select the calibration's regime.
        """
        class_logits = self.compute_class_logits(logits.mean(0))
        columns = [
            calibration.calibrate_logits(class_logits[None, :, column], present)
            for column, calibration in enumerate(self.calibrations[self.variant])
        ]
        return np.stack(columns, -1)

    @abstractmethod
    def compute_probabilities(self, calibrated_logits: np.ndarray) -> np.ndarray:
        """Converts calibrated log-odds (N, L) to class probabilities (N, K) that sum to 1."""

    @abstractmethod
    def compute_seed_metrics(self, logits: np.ndarray, labels: np.ndarray) -> Record:
        """Returns the documented metric fields for one seed's logits and the labels (N,)."""

    @abstractmethod
    def compute_ensemble_metrics(
        self, logits: np.ndarray, present: np.ndarray, labels: np.ndarray
    ) -> Record:
        """Returns the documented metric fields of the served, calibrated ensemble."""

    # Evaluation.

    @abstractmethod
    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        """Converts a detector's logits to the index (S, N) of the most probable class."""

    @abstractmethod
    def can_evaluate(self, labels: np.ndarray) -> bool:
        """Returns whether `labels` (N,) have enough classes for this task to be evaluated."""

    @abstractmethod
    def check_comparable(self, split: Split) -> None:
        """Raises a UserError if `split` lacks labels that a comparison of runs may not skip."""


@dataclass(frozen=True, kw_only=True)
class MainTask(Task):
    """Hateful or benign. Several variants can predict it, each with one logit."""

    name: str = MAIN_LABEL_NAME
    classes: tuple[str, ...] = CLASS_NAMES
    is_binary: bool = True
    is_harmful: bool = True

    needs_every_class_per_fold = True
    rare_class_remedy = "Check the labels and --positive_labels."
    has_selectable_variants = True

    @property
    def category(self) -> None:
        return None

    @property
    def description(self) -> str:
        return "the main label"

    @property
    def logit_classes(self) -> Sequence[int]:
        return (1,)

    @property
    def reported_logits(self) -> list[ReportedLogit]:
        return [ReportedLogit(column=0, class_index=1, class_name=None)]

    def resolve_policy(self, policy: Policy) -> Policy:
        return replace(policy, base_rate=policy.base_rate or self.base_rate)

    def format_probability(self, probability: float) -> str:
        return f"scores {probability:.2f}"

    def with_variant(self, variant: str) -> Self:
        return replace(self, variant=variant) if variant else self

    def read_labels(self, split: Split) -> np.ndarray:
        if split.labels is None:
            return np.full(len(split), UNLABELLED, np.int8)
        return split.labels

    def read_training_labels(self, split: Split) -> np.ndarray:
        split.drop_unlabelled().require_labels()  # Raises if no post has a label.
        return self.read_labels(split)

    def find_model_selected(self, split: Split) -> np.ndarray:
        return split.is_model_selected

    def define_variant(
        self, name: str, registry: Mapping[str, Variant], class_count: int
    ) -> Variant:
        return registry[name]

    def create_objective(self, label_column: int, class_weights: np.ndarray) -> Objective:
        return BinaryObjective(label_column, class_weights)

    def compute_class_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits[..., None]

    def compute_positive_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def compute_probabilities(self, calibrated_logits: np.ndarray) -> np.ndarray:
        return sigmoid(np.hstack([-calibrated_logits, calibrated_logits]))

    def compute_seed_metrics(self, logits: np.ndarray, labels: np.ndarray) -> Record:
        return compute_binary_metrics(logits, labels)

    def compute_ensemble_metrics(
        self, logits: np.ndarray, present: np.ndarray, labels: np.ndarray
    ) -> Record:
        calibrated = self.compute_calibrated_logits(logits, present)[:, 0]
        return compute_binary_metrics(calibrated, labels) | {
            "ece": compute_calibration_error(sigmoid(calibrated), labels),
            "ece_uncalibrated": compute_calibration_error(sigmoid(logits.mean(0)), labels),
        }

    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        return (logits > 0).astype(np.int8)

    def can_evaluate(self, labels: np.ndarray) -> bool:
        return len(np.unique(labels)) == len(self.classes)

    def check_comparable(self, split: Split) -> None:
        split.drop_unlabelled().require_labels()


@dataclass(frozen=True, kw_only=True)
class CategoryTask(Task):
    """A further column of the table. One variant predicts it, with a logit for each class."""

    definition: Category

    needs_every_class_per_fold = False
    rare_class_remedy = "Label more posts, merge the class with another, or leave its cells empty."
    has_selectable_variants = False

    @classmethod
    def from_category(cls, category: Category) -> Self:
        """Returns the untrained task of `category`."""
        return cls(
            name=category.name,
            classes=tuple(category.classes),
            is_binary=category.is_binary,
            is_harmful=category.is_harmful,
            variants=(category.variant,),
            variant=category.variant,
            definition=category,
        )

    @property
    def category(self) -> str:
        return self.name

    @property
    def description(self) -> str:
        return f"the category {self.name}"

    @property
    def logit_classes(self) -> Sequence[int]:
        return range(len(self.classes))

    @property
    def reported_logits(self) -> list[ReportedLogit]:
        logits = [ReportedLogit(index, index, name) for index, name in enumerate(self.classes)]
        # The logit of `no` only mirrors that of `yes`.
        return logits[1:] if self.is_binary else logits

    def resolve_policy(self, policy: Policy) -> Policy | None:
        default_policy = policy.default_category_policy if self.is_harmful else None
        return policy.parse_harmful_policies().get(self.name, default_policy)

    def format_probability(self, probability: float) -> str:
        return f"scores {probability:.2f} for {self.name}"

    def with_variant(self, variant: str) -> Self:
        return self  # --variant chooses among the main label's models.

    def read_labels(self, split: Split) -> np.ndarray:
        return self.definition.read_labels(split)

    def read_training_labels(self, split: Split) -> np.ndarray:
        return self.read_labels(split)  # With --folds, the dev split can lack the column.

    def find_model_selected(self, split: Split) -> np.ndarray:
        return np.zeros(len(split), bool)  # An annotation file holds only main labels.

    def define_variant(
        self, name: str, registry: Mapping[str, Variant], class_count: int
    ) -> Variant:
        return create_category_variant(self.name, class_count)

    def create_objective(self, label_column: int, class_weights: np.ndarray) -> Objective:
        return MulticlassObjective(label_column, class_weights)

    def compute_class_logits(self, logits: np.ndarray) -> np.ndarray:
        return compute_one_vs_rest_logits(logits)

    def compute_positive_logits(self, logits: np.ndarray) -> np.ndarray:
        return logits[..., 1] - logits[..., 0]

    def compute_probabilities(self, calibrated_logits: np.ndarray) -> np.ndarray:
        one_vs_rest = sigmoid(calibrated_logits)
        return one_vs_rest / one_vs_rest.sum(1, keepdims=True)

    def compute_seed_metrics(self, logits: np.ndarray, labels: np.ndarray) -> Record:
        return compute_multiclass_metrics(softmax(logits), labels) | {"classes": list(self.classes)}

    def compute_ensemble_metrics(
        self, logits: np.ndarray, present: np.ndarray, labels: np.ndarray
    ) -> Record:
        probabilities = self.compute_probabilities(self.compute_calibrated_logits(logits, present))
        return compute_multiclass_metrics(probabilities, labels) | {"classes": list(self.classes)}

    def predict_classes(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(-1)

    def can_evaluate(self, labels: np.ndarray) -> bool:
        return True  # A rare class can be absent. Its AUROC is then None.

    def check_comparable(self, split: Split) -> None:
        pass  # A store can lack the column, and the other tasks are still compared.


def _compute_mean_regime_auroc(calibration: Calibration) -> float:
    """Averages the held-out AUROC over the regimes that have posts. Undefined counts as 0.5."""
    aurocs = []
    for logits in calibration.logits:
        is_scored = ~np.isnan(logits)
        if is_scored.any():
            weights = np.ones(is_scored.sum())
            aurocs.append(compute_auroc(logits[is_scored], calibration.labels[is_scored], weights))
    return float(np.nan_to_num(aurocs, nan=0.5).mean())
