"""A run: its models, its calibrated tasks, and a record of the posts that trained it."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.runs.detector import ModelCollection
from unisafe_jax.runs.provenance import SplitReference, TrainingProvenance
from unisafe_jax.runs.task import CategoryTask, MainTask, Task
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.input_coverage import InputCoverage
from unisafe_jax.store.split import Split, find_exact_duplicates
from unisafe_jax.store.store import Store


@dataclass(frozen=True, kw_only=True)
class Run:
    """The result of `train` or `finetune`.

    Attributes:
        path: The run's directory.
        models: The trained variants of all tasks.
        tasks: The main label's task first, if the run has one, and then those of the categories.
        config: The flags that trained it, by name.
        widths: The widths of the image and text features; 0 if no training post had the modality.
        encoder: The frozen encoders. None for bare embeddings and for a fine-tuned run.
        store_paths: The first store's paths, as from `compute_store_paths`.
        splits: The splits that training used.
        content_hashes: By role (`train` or `dev`), the image and caption hashes (N, 2) of the
            posts that training used.
        scripts: The scripts of the training captions. None if they were not recorded.
        format1_keys: By role, the keys (N,) that format 1 recorded instead of `content_hashes`.
    """

    path: Path
    models: ModelCollection
    tasks: list[Task]
    config: dict[str, Any]
    widths: tuple[int, ...]
    encoder: EncoderSettings | None
    store_paths: list[str]
    splits: list[SplitReference]
    content_hashes: dict[str, np.ndarray]
    scripts: list[str] | None
    format1_keys: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def main_task(self) -> Task | None:
        """The task of the main label. None if the run has only categories."""
        return self.tasks[0] if isinstance(self.tasks[0], MainTask) else None

    @property
    def category_tasks(self) -> list[CategoryTask]:
        """The tasks of the categories."""
        return [task for task in self.tasks if isinstance(task, CategoryTask)]

    def with_variant(self, variant: str) -> Self:
        """Returns the run with its tasks as served by `variant`, or by default if that is empty.

        Raises:
            UserError: The run has no such variant.
        """
        variants = self.main_task.variants if self.main_task else ()
        if variant and variant not in variants:
            available = format_list(variants) or "categories"
            raise UserError(f"{self.path} has no variant {variant}, only {available}.")
        return replace(self, tasks=[task.with_variant(variant) for task in self.tasks])

    @property
    def variant(self) -> str:
        """The variant that predicts the main label. Empty if the run has only categories."""
        return self.main_task.variant if self.main_task else ""

    def compute_model_name(self) -> str:
        """Returns `VARIANT@DIGEST`, or `categories@DIGEST` if the run has only categories.

        The digest is of the held-out logits, which change whenever the weights do.
        """
        digest = hashlib.sha256()
        for task in self.tasks:
            for calibrations in task.calibrations.values():
                digest.update(calibrations[0].logits.tobytes())
        return f"{self.variant or 'categories'}@{digest.hexdigest()[:12]}"

    def require_embeddings(self) -> None:
        """Raises UserError if the run cannot score exported embeddings."""
        if not self.models.takes_embeddings:
            raise UserError(
                f"The fine-tuned run {self.path} reads raw posts, not embeddings. To score new "
                "posts, use predict --data. To evaluate on them, add them to finetune's --data "
                "and run finetune again with --overwrite."
            )

    def open_store(self, path: Path | None = None) -> Store:
        """Opens the store at `path`, or by default the store that trained the run.

        Raises:
            UserError: The store is missing, or its embeddings are not those of the run's encoders.
        """
        if path:
            self.require_embeddings()
        else:
            path = self._provenance.find_store_path()
        return self._provenance.open_compatible_store(path)

    @property
    def first_store_splits(self) -> list[SplitReference]:
        """The entries of `splits` that are not from an added store."""
        return self._provenance.first_store_splits

    def find_trained_scripts(self, store: Store | None = None) -> list[str]:
        """Returns `scripts`. If none were recorded, reads `store` or the run's store for them."""
        if self.scripts is None:
            return self._provenance.find_scripts(store)
        return self.scripts

    def find_input_coverage(self, store: Store | None = None) -> InputCoverage:
        """Returns the inputs that the run reads. `store` is as for `find_trained_scripts`."""
        # The first task's detector determines which modalities are read, for all tasks.
        modalities = self.tasks[0].detector.reads.tolist()
        return InputCoverage(modalities, self.find_trained_scripts(store))

    def find_seen_rows(self, split: Split) -> dict[str, np.ndarray]:
        """Returns, by role, a mask (N,) of the posts of `split` that training used in that role."""
        return self._provenance.find_seen_rows(split)

    def count_seen_posts(self, split: Split) -> dict[str, int]:
        """Counts the posts of `split` that training used, by role. Zero counts are omitted.

        A post that had both roles counts as `train`.
        """
        masks = self.find_seen_rows(split)
        counts = {"train": int(masks["train"].sum())}
        if "dev" in masks:
            counts["dev"] = int((masks["dev"] & ~masks["train"]).sum())
        return {role: count for role, count in counts.items() if count}

    def infer_split_role(self, split: Split) -> str | None:
        """Returns the role that over half of the posts of `split` had in training, or None.

        If both roles qualify, the role that is recorded for the split's name comes first.
        """
        fractions = {role: mask.mean() for role, mask in self.find_seen_rows(split).items()}
        recorded_roles = [
            reference.role for reference in self.first_store_splits if reference.name == split.name
        ]
        for role in (*recorded_roles, "train", "dev"):
            if fractions.get(role, 0) > 0.5:
                return role
        return None

    def load_training_posts(self, store: Store | None = None) -> ConcatDataset | None:
        """Returns the embeddings and main labels that trained the run.

        Args:
            store: A store to try before the recorded paths.

        Returns:
            None if the run is fine-tuned or has no main label, or if no store has the posts.
        """
        if not (self.models.takes_embeddings and self.main_task):
            return None
        held_out_labels = self.main_task.positive_calibration.labels
        return self._provenance.load_training_posts(held_out_labels, store)

    def find_held_out_posts(self, store: Store) -> tuple[list[Split], np.ndarray]:
        """Finds the posts of `store` that have held-out logits for the main label.

        Returns:
            Splits of those M posts, with the labels that they had in training, and the index (M,)
            of each post in the main label's calibrations.
        """
        assert self.main_task, "The run has no main label."
        held_out_labels = self.main_task.positive_calibration.labels
        return self._provenance.find_held_out_posts(store, held_out_labels)

    @cached_property
    def _provenance(self) -> TrainingProvenance:
        return TrainingProvenance(
            run_path=self.path,
            is_cross_validated=bool(self.config.get("folds")),
            widths=self.widths,
            encoder=self.encoder,
            store_paths=self.store_paths,
            splits=self.splits,
            content_hashes=self.content_hashes,
            format1_keys=self.format1_keys,
        )


def compute_store_paths(store_directory: Path, run_directory: Path) -> list[str]:
    """Returns the paths under which a run records a store.

    The first is relative to the run, for when both move together. It is omitted if they are on
    different drives. The last is absolute, for when only the run moves.
    """
    store_directory = store_directory.resolve()
    run_directory = run_directory.resolve()
    if store_directory.drive != run_directory.drive:
        return [str(store_directory)]
    return [os.path.relpath(store_directory, run_directory), str(store_directory)]


def record_splits(run_directory: Path, *split_lists: Sequence[tuple[Split, str]]) -> dict[str, Any]:
    """Returns the arguments `splits` and `content_hashes` of `Run`.

    Args:
        run_directory: The run's final location.
        split_lists: For each group of tasks with the same rows, its splits and their roles. The
            first list gives `splits`, and starts with a split of the first store.
    """
    return {
        "splits": _create_split_references(run_directory, split_lists[0]),
        "content_hashes": _collect_content_hashes(split_lists),
    }


def _create_split_references(
    run_directory: Path, splits: Sequence[tuple[Split, str]]
) -> list[SplitReference]:
    first_split, _ = splits[0]
    references = []
    for split, role in splits:
        store_directory = split.directory.parent
        is_added_store = store_directory != first_split.directory.parent
        paths = compute_store_paths(store_directory, run_directory) if is_added_store else []
        references.append(SplitReference(split.name, role, split.fingerprint, paths, len(split)))
    return references


def _collect_content_hashes(
    split_lists: Sequence[Sequence[tuple[Split, str]]],
) -> dict[str, np.ndarray]:
    """Returns by role all hashes of the first list, in order, then the new ones of later lists."""
    hashes_by_role: dict[str, np.ndarray] = {}
    for splits in split_lists:
        for role in dict.fromkeys(role for _, role in splits):
            hashes = np.concatenate(
                [split.content_hashes for split, split_role in splits if split_role == role]
            )
            earlier_hashes = hashes_by_role.get(role, hashes[:0])
            is_new = ~find_exact_duplicates(hashes, earlier_hashes)
            hashes_by_role[role] = np.concatenate([earlier_hashes, hashes[is_new]])
    return hashes_by_role
