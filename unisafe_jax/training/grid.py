"""Expands the config into grid points, and groups those that can share a compiled program."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.models.head import Head, Variant
from unisafe_jax.models.registry import VariantRegistry
from unisafe_jax.runs.objectives import Objective
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.dataset import TaskDataset, build_training_data
from unisafe_jax.training.early_stopping import EarlyStopping
from unisafe_jax.training.loop import Hyperparameters, Replica, StaticConfig
from unisafe_jax.training.scheduler import TrainingProgram

_TRACED_SETTINGS = ("learning_rate", "weight_decay", "dropout", "modality_dropout")
# Each combination of these needs its own compilation.
_STATIC_SETTINGS = ("batch_size", "hidden_width", "shared_width")
# Over fewer optimiser steps, a change in AUROC is noise, however many epochs those steps make.
_MIN_EARLY_STOPPING_STEPS = 100
_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True)
class GridPoint:
    """One variant of a task, with one value for each setting that can be swept."""

    dataset: TaskDataset
    variant: str
    definition: Variant
    settings: dict[str, float]
    objective: Objective

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The settings that are traced."""
        terms = self.definition.head.loss_weights
        return Hyperparameters(
            **{name: float(self.settings[name]) for name in _TRACED_SETTINGS},
            loss_weights={term: float(self.settings[f"{term}_weight"]) for term in terms},
        )


@dataclass(frozen=True)
class ReplicaGroup:
    """Grid points that one compiled program trains, with a replica for each seed and fold."""

    program: TrainingProgram
    points: list[GridPoint]
    seeds: tuple[int, ...]

    @property
    def replica_ids(self) -> list[tuple[int, int]]:
        """The (seed, fold) of each replica of one grid point."""
        fold_count = len(self.program.data.folds.train_rows)
        return list(itertools.product(self.seeds, range(fold_count)))

    @property
    def replicas(self) -> list[Replica]:
        """All replicas, by grid point, then seed, then fold."""
        return [
            Replica(seed, fold_id, point.hyperparameters, point.objective)
            for point in self.points
            for seed, fold_id in self.replica_ids
        ]


def expand_grid(
    config: TrainConfig, datasets: Sequence[TaskDataset], registry: VariantRegistry
) -> list[ReplicaGroup]:
    """Builds every combination of variant and swept settings. Later stages never read `config`.

    Args:
        config: The flags.
        datasets: One for each task. Those that share their rows are adjacent.
        registry: The variants by name, including the user's.

    Returns:
        One group for each distinct set of rows, head and batch size.
    """
    groups = []
    for _, group in itertools.groupby(datasets, lambda dataset: dataset.rows):
        shared_datasets = list(group)
        points_by_config = defaultdict(list)
        for static_config, point in _expand_datasets(config, shared_datasets, registry):
            points_by_config[static_config].append(point)
        for static_config, points in points_by_config.items():
            program = _create_program(config, static_config, points[0].variant, shared_datasets)
            groups.append(ReplicaGroup(program, points, config.seeds))
    return groups


def _expand_datasets(
    config: TrainConfig, datasets: Sequence[TaskDataset], registry: VariantRegistry
) -> Iterator[tuple[StaticConfig, GridPoint]]:
    """Yields the grid points of tasks that share their rows, each with its static config."""
    # Heads are padded to one class count, so that these tasks can share a program.
    padded_class_count = max(len(dataset.task.classes) for dataset in datasets)
    precision = _choose_precision() if config.precision == "auto" else config.precision
    for label_column, dataset in enumerate(datasets):
        task = dataset.task
        class_weights = _compute_class_weights(config, dataset, padded_class_count)
        objective = task.create_objective(label_column, class_weights)
        for name, definition in dataset.definitions.items():
            padded_definition = task.define_variant(name, registry, padded_class_count)
            for settings in _expand_settings(config, name, definition):
                head = _configure_head(config, padded_definition.create_head(settings))
                batch_size = int(settings["batch_size"])
                yield (
                    StaticConfig(head, batch_size, config.mask_per, precision),
                    GridPoint(dataset, name, definition, settings, objective),
                )


def _expand_settings(config: TrainConfig, name: str, variant: Variant) -> list[dict[str, float]]:
    """Returns the Cartesian product of the flags' values, apart from those the variant fixes."""
    _check_loss_terms(name, variant)
    weight_defaults = {
        f"{term}_weight": (weight,) for term, weight in variant.head.loss_weights.items()
    }
    setting_names = (*_TRACED_SETTINGS, *weight_defaults, *_STATIC_SETTINGS)
    if unknown_names := variant.fixed.keys() - {*setting_names, "align_weight"}:
        raise UserError(
            f"The variant {name} fixes {format_list(unknown_names)}, but has only the settings "
            f"{format_list(setting_names, 20)}."
        )
    fixed_values = {setting: (value,) for setting, value in variant.fixed.items()}
    values = weight_defaults | vars(config) | config.loss_weights | fixed_values
    return [
        dict(zip(setting_names, combination, strict=True))
        for combination in itertools.product(*(values[setting] for setting in setting_names))
    ]


def _check_loss_terms(name: str, variant: Variant) -> None:
    """Each loss term must be able to have the flag --TERM_weight, with the head's default."""
    for term, weight in variant.head.loss_weights.items():
        if not re.fullmatch("[a-z][a-z0-9_]*", term):
            raise UserError(f"{name}: the loss term {term} needs a lower-case name, for its flag.")
        (flag_default,) = getattr(TrainConfig, f"{term}_weight", (weight,))
        if flag_default != weight:
            raise UserError(
                f"{name}: --{term}_weight has the default {flag_default}, but the head declares "
                f"{weight}. Rename the term."
            )


def _configure_head(config: TrainConfig, head: Head) -> Head:
    if hasattr(head, "align_reduction"):
        return head.clone(align_reduction=config.align_reduction)
    return head


def _compute_class_weights(
    config: TrainConfig, dataset: TaskDataset, padded_class_count: int
) -> np.ndarray:
    """Returns loss weights (padded_class_count,), which are 0 for the padding classes."""
    counts = dataset.count_classes(dataset.rows.is_train)
    weights = counts.mean() / counts if config.class_weights == "balanced" else np.ones(len(counts))
    return np.pad(weights, (0, padded_class_count - len(counts))).astype(np.float32)


def _create_program(
    config: TrainConfig, static_config: StaticConfig, name: str, datasets: Sequence[TaskDataset]
) -> TrainingProgram:
    data = build_training_data(datasets, static_config.head.reads)
    fold_count = len(data.folds.train_rows)
    patience = config.patience
    if patience:
        min_rows = _MIN_EARLY_STOPPING_STEPS * static_config.batch_size
        patience = max(patience, math.ceil(min_rows / len(data.rows.labels)))
    return TrainingProgram(
        name=name,
        config=static_config,
        data=data,
        epoch_count=config.epochs,
        early_stopping=EarlyStopping.for_grid_point(
            len(config.seeds) * fold_count, fold_count, patience
        ),
        vmap_width=config.vmap_width,
        max_resident_bytes=1e6 * config.resident_mb,
    )


def _choose_precision() -> str | None:
    """Returns bfloat16 if the hardware supports it, and otherwise None for the default."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        has_bfloat16 = _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
    else:
        # NVIDIA GPUs support it from compute capability 8 (Ampere).
        has_bfloat16 = not str(getattr(device, "compute_capability", "")).startswith(("6.", "7."))
    return "bfloat16" if has_bfloat16 else None
