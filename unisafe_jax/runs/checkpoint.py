"""Saves and loads a run, as an Orbax checkpoint and a JSON manifest.

The string keys in this file are the stored format, and must not change.
"""

import importlib.metadata
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unisafe_jax import __version__
from unisafe_jax.errors import UserError
from unisafe_jax.files.checksums import hash_files, hash_json
from unisafe_jax.files.job_state import JobFingerprint
from unisafe_jax.files.manifest import MANIFEST_FILE, read_manifest, write_manifest
from unisafe_jax.runs.array_tree import load_array_tree, save_array_tree
from unisafe_jax.runs.calibration import Calibration
from unisafe_jax.runs.detector import ModelCollection
from unisafe_jax.runs.format1 import FORMAT1_KEYS, migrate_run
from unisafe_jax.runs.provenance import SplitReference
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import CategoryTask, MainTask, Task
from unisafe_jax.store.categories import Category
from unisafe_jax.store.encoder_settings import EncoderSettings

CHECKPOINT_DIRECTORY = "checkpoint"
_RECORDED_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "numpy")

# Restores a run's models from its manifest, its checkpoint's arrays and its tasks.
type ModelLoader = Callable[[dict[str, Any], dict[str, Any], list[Task]], ModelCollection]


def save_run(run: Run, directory: Path, job: JobFingerprint) -> None:
    """Writes the checkpoint, and then the manifest.

    Args:
        run: The calibrated run.
        directory: An existing directory that already holds the run's other files.
        job: The fingerprint by which the same command recognises the run as up to date.
    """
    model_entries, model_arrays = run.models.to_checkpoint()
    task_entries, task_arrays = _serialize_tasks(run)
    arrays = model_arrays | task_arrays | {"seen": run.content_hashes}
    save_array_tree(directory.resolve() / CHECKPOINT_DIRECTORY, arrays)

    checkpoint_files = [
        path for path in (directory / CHECKPOINT_DIRECTORY).rglob("*") if path.is_file()
    ]
    checksums = hash_files(directory, checkpoint_files)
    library_versions = {name: importlib.metadata.version(name) for name in _RECORDED_LIBRARIES}
    entries = {
        **model_entries,
        "job": hash_json(job),
        "checksum": hash_json(checksums),
        "files": checksums,
        **task_entries,
        "widths": run.widths,
        "encoder": run.encoder.to_json() if run.encoder else None,
        "store_paths": run.store_paths,
        "splits": [reference.to_json() for reference in run.splits],
        "recipe": run.config,
        "scripts": run.scripts,
        "versions": {"unisafe-jax": __version__, **library_versions},
    }
    write_manifest(directory, "run", entries)


def read_run(path: Path, load_models: ModelLoader) -> Run:
    """Loads a run of any supported format.

    Args:
        path: The run's directory.
        load_models: Restores the models. The caller supplies it, as this package imports neither
            kind of model.

    Raises:
        UserError: `path` is not a finished run, or its files are damaged or inconsistent.
    """
    manifest = read_manifest(path, "run")
    arrays = _load_verified_arrays(path, manifest)
    try:
        migrate_run(manifest, arrays)
        tasks = _deserialize_tasks(manifest, arrays)
        models = load_models(manifest, arrays, tasks)
        return Run(
            path=path,
            models=models,
            tasks=[replace(task, models=models) for task in tasks],
            config=manifest["recipe"],
            widths=tuple(manifest["widths"]),
            encoder=EncoderSettings.from_json(manifest["encoder"]) if manifest["encoder"] else None,
            store_paths=manifest["store_paths"],
            splits=[SplitReference.from_json(entry) for entry in manifest["splits"]],
            content_hashes=arrays["seen"],
            scripts=manifest["scripts"],
            format1_keys=arrays.get(FORMAT1_KEYS, {}),
        )
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path / MANIFEST_FILE} does not match its checkpoint ({error!r}). Restore the "
            "file, or train the run again."
        ) from None


def _load_verified_arrays(path: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    try:
        # Checksums come first: if one read fails, Orbax prints a traceback for each pending read.
        _verify_checksums(path, manifest.get("files", {}))
        return load_array_tree(path.resolve() / CHECKPOINT_DIRECTORY)
    except Exception as error:  # Orbax and TensorStore share no error type.
        reason = str(error).partition("\n")[0][:200]
        raise UserError(
            f"The checkpoint in {path} is damaged ({reason}). Train the run again."
        ) from None


def _verify_checksums(directory: Path, expected_checksums: dict[str, str]) -> None:
    paths = [directory / name for name in expected_checksums]
    actual_checksums = hash_files(directory, filter(Path.exists, paths))
    for name, expected in expected_checksums.items():
        if actual_checksums.get(name) != expected:
            raise ValueError(f"{name} is missing or has the wrong checksum")


def _serialize_tasks(run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the manifest entries and the checkpoint arrays of the run's tasks."""
    # A run with only categories stores the entries of a main label that has no variants.
    main_task = run.main_task or MainTask(variants=())
    entries = {
        "variants": list(main_task.variants),
        "default_variant": main_task.variant,
        "is_biased": main_task.is_biased,
        "base_rate": main_task.base_rate,
        "categories": [task.definition.to_json() for task in run.category_tasks],
    }
    arrays: dict[str, Any] = {
        "calibration": {
            variant: calibration.to_arrays()
            for variant, (calibration,) in main_task.calibrations.items()
        }
    }
    for index, task in enumerate(run.category_tasks):
        arrays[f"category{index}"] = _stack_calibrations(task.calibrations[task.variant])
    return entries, arrays


def _deserialize_tasks(manifest: dict[str, Any], arrays: dict[str, Any]) -> list[Task]:
    """Inverts `_serialize_tasks`. The tasks have no `models` yet."""
    tasks: list[Task] = []
    if manifest["default_variant"]:
        main_task = MainTask(
            variants=tuple(manifest["variants"]),
            variant=manifest["default_variant"],
            calibrations={
                variant: [Calibration.from_arrays(calibration_arrays)]
                for variant, calibration_arrays in arrays["calibration"].items()
            },
            is_biased=manifest["is_biased"],
            base_rate=manifest["base_rate"],
        )
        tasks.append(main_task)
    for index, entry in enumerate(manifest["categories"]):
        task = CategoryTask.from_category(Category.from_json(entry))
        calibrations = _unstack_calibrations(arrays[f"category{index}"])
        tasks.append(replace(task, calibrations={task.variant: calibrations}))
    return tasks


def _stack_calibrations(calibrations: Sequence[Calibration]) -> dict[str, np.ndarray]:
    """Stacks the arrays of a category's K calibrations on a new first axis."""
    class_arrays = [calibration.to_arrays() for calibration in calibrations]
    return {key: np.stack([arrays[key] for arrays in class_arrays]) for key in class_arrays[0]}


def _unstack_calibrations(stacked: dict[str, np.ndarray]) -> list[Calibration]:
    return [
        Calibration.from_arrays({key: array[index] for key, array in stacked.items()})
        for index in range(len(stacked["labels"]))
    ]
