"""The trained heads of a run: how they are stored, restored and described."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.files.checksums import hash_json
from unisafe_jax.files.manifest import MANIFEST_FILE
from unisafe_jax.models.head import Variant
from unisafe_jax.models.registry import (
    FALLBACK_VARIANT,
    VariantRegistry,
    load_variants,
    wrap_user_code_errors,
)
from unisafe_jax.records import Record
from unisafe_jax.runs.detector import REGIMES, Detector, LearningCurves
from unisafe_jax.runs.head_detector import HeadDetector, TrainedVariant
from unisafe_jax.runs.result_table import ResultTable
from unisafe_jax.runs.task import Task
from unisafe_jax.store.features import create_features
from unisafe_jax.training.history import collect_setting_names, read_history
from unisafe_jax.training.variant_selection import FALLBACK_COMPONENTS


@dataclass
class HeadCollection:
    """The model collection of a run from `train`.

    Attributes:
        path: The run's directory.
        trained_variants: The trained variants of all tasks, by name.
        widths: The image and text embedding widths of the training posts.
    """

    path: Path
    trained_variants: dict[str, TrainedVariant]
    widths: Sequence[int]
    takes_embeddings = True

    @classmethod
    def from_checkpoint(
        cls,
        path: Path,
        manifest: dict[str, Any],
        arrays: dict[str, Any],
        tasks: Sequence[Task],
        heads_file: Path | None,
    ) -> HeadCollection:
        """Restores the heads of a stored run.

        Args:
            path: The run's directory.
            manifest: The run's manifest.
            arrays: The checkpoint's arrays.
            tasks: The run's tasks, which define their variants.
            heads_file: The user's --heads. A run records that file's name, but never executes it.

        Raises:
            UserError: A variant is undefined, or no longer matches its stored weights.
        """
        registry = load_variants(heads_file)
        task_by_variant = {name: task for task in tasks for name in task.variants}
        models = {}
        for name, entry in manifest["models"].items():
            models[name] = TrainedVariant(
                definition=_define_stored_variant(
                    name, entry, task_by_variant[name], registry, path
                ),
                settings=entry["settings"],
                seeds=entry["seeds"],
                best_epochs=entry["best_epochs"],
                variables=arrays["params"][_get_checkpoint_key(name)],
            )
            _check_variable_shapes(name, models[name], manifest["widths"], path)
            if "probe" in entry:
                logits = _compute_reference_logits(models[name], manifest["widths"])
                if not np.allclose(logits, entry["probe"], rtol=1e-3, atol=1e-3):
                    raise UserError(
                        f"{name} in {heads_file} is no longer the head that {path} trained: it "
                        "gives other logits. Restore the file, or train again."
                    )
        return cls(path, models, manifest["widths"])

    def to_checkpoint(self) -> tuple[dict[str, Any], dict[str, Any]]:
        entries: dict[str, Any] = {}
        params = {}
        for name, model in self.trained_variants.items():
            entries[name] = {
                "settings": model.settings,
                "seeds": model.seeds,
                "best_epochs": model.best_epochs,
            }
            if model.definition.file:
                entries[name]["file"] = model.definition.file
                entries[name]["probe"] = _compute_reference_logits(model, self.widths)
            params[_get_checkpoint_key(name)] = model.variables
        return {"models": entries}, {"params": params}

    def create_detector(self, variant: str) -> Detector:
        if variant == FALLBACK_VARIANT:
            components = [self.trained_variants[name] for name in FALLBACK_COMPONENTS]
            return HeadDetector("Fusion with fallback", components, self.widths)
        model = self.trained_variants[variant]
        return HeadDetector(model.definition.title, [model], self.widths)

    def get_summary_fields(self) -> dict[str, str]:
        first_model = next(iter(self.trained_variants.values()))
        return {"Seeds": str(len(first_model.seeds))}

    def build_training_tables(self) -> dict[str, ResultTable]:
        names = collect_setting_names(model.settings for model in self.trained_variants.values())
        rows = [
            [
                model.definition.title,
                *(f"{model.settings.get(name, 0):g}" for name in names),
                f"{min(model.best_epochs)} to {max(model.best_epochs)}",
            ]
            for model in self.trained_variants.values()
        ]
        header = ["Method", *(name.replace("_", " ") for name in names), "best epochs"]
        return {"settings": ResultTable(header, rows, "Settings of the saved models")}

    def load_learning_curves(self) -> list[LearningCurves]:
        return [
            LearningCurves(
                history.variant, {name: values.T for name, values in history.columns.items()}
            )
            for history in read_history(self.path)
            if history.settings == self.trained_variants[history.variant].settings
        ]

    def build_result_tables(self, lines: Sequence[Record]) -> dict[str, ResultTable]:
        return {}


def _define_stored_variant(
    name: str, entry: dict[str, Any], task: Task, registry: VariantRegistry, path: Path
) -> Variant:
    try:
        return task.define_variant(name, registry, len(task.classes))
    except KeyError:
        remedy = f"--heads={entry['file']}" if "file" in entry else "its file as --heads"
        raise UserError(
            f"{path} has the variant {name}, which is not built in. Pass {remedy}."
        ) from None


def _get_checkpoint_key(variant: str) -> str:
    """Orbax turns keys into paths, and a category's name can contain any character."""
    return variant if variant.isidentifier() else hash_json(variant)


def _compute_reference_logits(model: TrainedVariant, widths: Sequence[int]) -> list[float]:
    """Scores fixed synthetic posts, to detect an edit of the user's file that changed the head."""
    image, text = (np.sin(np.arange(3 * max(width, 1))).reshape(3, -1) for width in widths)
    posts = create_features(image, text, np.array(list(REGIMES.values())))
    return np.nan_to_num(HeadDetector("", [model], widths).compute_logits(posts)[0]).tolist()


def _check_variable_shapes(
    name: str, model: TrainedVariant, widths: Sequence[int], path: Path
) -> None:
    """Orbax restores arrays of any shape without an error."""
    with wrap_user_code_errors(model.definition.file, f"{name} does not work"):
        shapes = model.head.compute_variable_shapes(widths)
    expected = jax.tree.map(lambda leaf: (len(model.best_epochs), *leaf.shape), shapes)
    actual = jax.tree.map(np.shape, model.variables)
    if actual != expected:
        raise UserError(
            f"The weights of {name} in {path} have the shapes {actual}, but its head and "
            f"{MANIFEST_FILE} describe {expected}. Train again."
        )
