"""ID4Fusion's late fusion: a weighted mean of the probabilities of three branches.

The branches are the mean of the image members, the mean of the text members, and the joined run.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from unisafe_jax.id4fusion import tables
from unisafe_jax.id4fusion.members import (
    JOINED_RUN,
    MEMBERS_DIRECTORY,
    MemberRecord,
    group_names_by_modality,
)
from unisafe_jax.records import Record
from unisafe_jax.runs.detector import Detector, LearningCurves
from unisafe_jax.runs.metrics import compute_binary_metrics, logit, sigmoid
from unisafe_jax.runs.result_table import ResultTable
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import Task
from unisafe_jax.store.features import Features, create_features

FUSION_VARIANT = "fusion"
# Weights are clipped to this, so that a branch of weight 0 scores a post that has no other branch.
_MIN_WEIGHT = 1e-12
# Keeps the logit of a fused probability finite.
_MIN_PROBABILITY = 1e-9


@dataclass(frozen=True)
class FusionEnsemble:
    """The ModelCollection of a fine-tuned run.

    A modality's features are the probability from each of its members, followed by the embedding
    that the joined run reads, if there is a joined run.

    Attributes:
        members: The fine-tuned classifiers.
        joined_run: The run of --join, or None.
        widths: The number of image features and of text features.
        seed: The seed that the members trained with.
        text_weight: The weight of the text branch. The image branch has 1 - text_weight.
        joined_weight: The weight of the joined run. The other two branches share the remainder.
        weight_grid: The dev metrics of each pair of weights that was evaluated.
    """

    members: list[MemberRecord]
    joined_run: Run | None
    widths: Sequence[int]
    seed: int
    text_weight: float = 0
    joined_weight: float = 0
    weight_grid: Sequence[Record] = ()
    takes_embeddings = False

    @classmethod
    def from_manifest(
        cls, path: Path, manifest: dict[str, Any], load_run: Callable[[Path], Run]
    ) -> Self:
        """Restores the ensemble of a saved run.

        Args:
            path: The run's directory.
            manifest: The run's manifest.
            load_run: Loads the copy of the joined run.
        """
        stored = manifest["fusion"]
        return cls(
            members=[MemberRecord.from_json(member) for member in stored["members"]],
            joined_run=load_run(path / MEMBERS_DIRECTORY / JOINED_RUN)
            if stored["joined"]
            else None,
            widths=manifest["widths"],
            seed=manifest["recipe"]["seed"],
            text_weight=stored["text_weight"],
            joined_weight=stored["joined_weight"],
            weight_grid=stored["grid"],
        )

    def to_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the manifest's `fusion` entry, and no arrays: members have separate files."""
        stored = {
            "members": [member.to_json() for member in self.members],
            "joined": self.joined_run is not None,
            "text_weight": self.text_weight,
            "joined_weight": self.joined_weight,
            "grid": self.weight_grid,
        }
        return {"fusion": stored}, {}

    @property
    def variants(self) -> list[str]:
        """The names of the members, ensembles and fusion, in the order of the paper's Table 2."""
        names_by_modality = group_names_by_modality(self.members)
        variants = []
        for modality in ("text", "image"):
            variants += names_by_modality[modality]
            if len(names_by_modality[modality]) > 1:
                variants.append(f"{modality}_ensemble")
        if self.joined_run:
            variants.append(JOINED_RUN)
        return [*variants, FUSION_VARIANT]

    def create_detector(self, variant: str) -> FusionDetector:
        """Returns the detector of one of `variants`."""
        return FusionDetector(self, variant)

    def get_summary_fields(self) -> dict[str, str]:
        """Returns the pretrained models, for the report's summary."""
        return {"Members": ", ".join(member.model for member in self.members)}

    def build_training_tables(self) -> dict[str, ResultTable]:
        """Returns the tables of fusion weights, members and epochs, by their name in the report."""
        selected_weights = {"text_weight": self.text_weight}
        if self.joined_run:
            selected_weights["joined_weight"] = self.joined_weight
        return {
            "weights": tables.build_weight_table(self.weight_grid, selected_weights),
            "members": tables.build_member_table(self.members),
            "learning": tables.build_epoch_table(self.members),
        }

    def load_learning_curves(self) -> list[LearningCurves]:
        """Returns no curves, because the table of epochs has these metrics."""
        return []

    def build_result_tables(self, records: Sequence[Record]) -> dict[str, ResultTable]:
        """Replaces the report's Table 2 with ID4Fusion's, and removes UniSafe's Table 4."""
        return {"table2": tables.build_variant_table(records), "table4": ResultTable([], [])}


class FusionDetector(Detector):
    """Scores one variant of an ensemble: a member, a modality's mean, the joined run, or fusion."""

    gives_probabilities = True

    def __init__(self, ensemble: FusionEnsemble, variant: str) -> None:
        self._ensemble = ensemble
        # For each modality, the number of members, and the feature columns that `variant` averages.
        self._member_counts = []
        self._member_columns = []
        for modality, names in group_names_by_modality(ensemble.members).items():
            uses_all = variant in (f"{modality}_ensemble", FUSION_VARIANT)
            self._member_counts.append(len(names))
            self._member_columns.append(
                [column for column, name in enumerate(names) if uses_all or name == variant]
            )
        self._joined_task: Task | None = None
        if ensemble.joined_run and variant in (JOINED_RUN, FUSION_VARIANT):
            self._joined_task = ensemble.joined_run.main_task

        reads = np.array([bool(columns) for columns in self._member_columns])
        if self._joined_task:
            reads |= self._joined_task.detector.reads
        title = tables.format_title(variant)
        super().__init__(title, [ensemble.seed], reads.tolist(), ensemble.widths)

    def compute_branch_probabilities(self, posts: Features) -> np.ndarray:
        """Returns the probabilities (3, N) of the image, text and joined branches.

        Args:
            posts: The result of `mask_modalities`.

        Returns:
            NaN where the variant does not use a branch, or the post has no input for it.
        """
        probabilities = np.full((3, len(posts.present)), np.nan)
        for modality, columns in enumerate(self._member_columns):
            if columns:
                is_present = posts.present[:, modality]
                member_probabilities = posts[modality][is_present][:, columns]
                probabilities[modality, is_present] = member_probabilities.mean(1, dtype=float)
        if self._joined_task and posts.present.any():
            probabilities[2] = self._predict_joined_branch(self._joined_task, posts)
        return probabilities

    def compute_fold_logits(self, posts: Features, regimes: Sequence[str]) -> list[np.ndarray]:
        """Returns fused logits (1, 1, N) for each regime. There is one seed, and one fold."""
        regime_logits = []
        for regime in regimes:
            branches = self.compute_branch_probabilities(self.mask_modalities(posts, regime))
            fused = fuse_branches(
                branches, self._ensemble.text_weight, self._ensemble.joined_weight
            )
            regime_logits.append(logit(fused)[None, None])
        return regime_logits

    def _predict_joined_branch(self, task: Task, posts: Features) -> np.ndarray:
        """Returns the joined run's calibrated probabilities (N,)."""
        image, text = (
            posts[modality][:, member_count:] if posts.present[:, modality].any() else None
            for modality, member_count in enumerate(self._member_counts)
        )
        embeddings = create_features(image, text, posts.present & task.detector.reads)
        logits = task.detector.compute_logits(embeddings)
        return sigmoid(task.compute_calibrated_logits(logits, embeddings.present)[:, 0])


def fuse_branches(
    probabilities: np.ndarray, text_weight: float, joined_weight: float
) -> np.ndarray:
    """Averages the branches that each post has, with their weights renormalised to sum to 1.

    Args:
        probabilities: (3, N) for the image, text and joined branches, with NaN where absent.
        text_weight: The weight of text relative to image.
        joined_weight: The weight of the joined run relative to the other two branches.

    Returns:
        Probabilities (N,), with NaN for a post that has no branch.
    """
    member_weights = (1 - joined_weight) * np.array([1 - text_weight, text_weight])
    branch_weights = np.append(member_weights, joined_weight).clip(_MIN_WEIGHT)
    weights = branch_weights[:, None] * ~np.isnan(probabilities)
    weight_sums = np.where(weights.any(0), weights.sum(0), np.nan)
    fused = (weights * np.nan_to_num(probabilities)).sum(0) / weight_sums
    return fused.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


def select_fusion_weights(
    ensemble: FusionEnsemble,
    dev_posts: Features,
    dev_labels: np.ndarray,
    text_weights: Sequence[float],
    joined_weights: Sequence[float],
) -> FusionEnsemble:
    """Selects the pair of weights with the best dev macro-F1. AUROC breaks ties.

    Args:
        ensemble: The ensemble, whose current weights are ignored.
        dev_posts: The features of the N dev posts.
        dev_labels: Their labels (N,).
        text_weights: The values of --text_weight.
        joined_weights: The values of --join_weight.

    Returns:
        The ensemble with `text_weight`, `joined_weight` and `weight_grid` set.
    """
    modalities = {member.modality for member in ensemble.members}
    if len(modalities) == 1:
        text_weights = [1.0 if "text" in modalities else 0.0]
        # Only the joined run can read the other modality, so it must not get a weight of 0.
        joined_weights = [weight for weight in joined_weights if weight] or joined_weights
    if not ensemble.joined_run:
        joined_weights = [0.0]

    detector = ensemble.create_detector(FUSION_VARIANT)
    branches = detector.compute_branch_probabilities(detector.mask_modalities(dev_posts))
    is_scored = ~np.isnan(branches).all(0)
    weight_grid = []
    for text_weight, joined_weight in itertools.product(text_weights, joined_weights):
        fused = fuse_branches(branches[:, is_scored], text_weight, joined_weight)
        metrics = compute_binary_metrics(logit(fused), dev_labels[is_scored])
        weight_grid.append({"text_weight": text_weight, "joined_weight": joined_weight} | metrics)
    best = max(weight_grid, key=lambda record: (record["macro_f1"], record["auroc"]))
    return replace(
        ensemble,
        text_weight=best["text_weight"],
        joined_weight=best["joined_weight"],
        weight_grid=weight_grid,
    )
