"""Paired AUROC differences between runs or variants, on the posts that their splits share.

Shapes: S seeds, N posts, K classes, and L logits per post, as in runs/task.py.
"""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.evaluation.bootstrap import BootstrapEstimate, compute_bootstrap_aurocs
from unisafe_jax.evaluation.scores import (
    compute_split_logits,
    find_scored_posts,
    has_constant_predictions,
    select_labelled_posts,
)
from unisafe_jax.records import Record
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.result_table import ResultTable
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import Task
from unisafe_jax.store.split import Split

log = logging.getLogger(__name__)


class ComparisonEntry(NamedTuple):
    """One value of --runs: a run, its tasks as served by the named variant, and its split."""

    run: Run
    tasks: list[Task]
    split: Split


class _ComparedModel(NamedTuple):
    """One task of an entry, and the posts that have its label."""

    run: Run
    task: Task
    split: Split


def compute_comparison_records(entries: Sequence[ComparisonEntry]) -> Iterator[Record]:
    """Yields a record for each task of the first entry, each other entry that has it, and regime.

    Raises:
        UserError: If the splits share no id, or disagree about the post or label of an id.
    """
    warned_runs = set()
    for task in entries[0].tasks:
        models = _select_models(task, entries)
        if len(models) < 2 or models[0].task is not task:
            continue
        for model in models:
            if (model.run.path, model.split.directory) not in warned_runs:
                warned_runs.add((model.run.path, model.split.directory))
                _warn_about_overlap(model)
        yield from _compare_models(models)


def build_comparison_table(records: Sequence[Record]) -> ResultTable:
    """Returns the table of the records of `compare`."""
    columns = {
        "run": "run",
        "variant": "variant",
        "regime": "regime",
        "posts": "posts",
        "auroc": "AUROC",
        "baseline_auroc": "baseline AUROC",
        "gain": "gain",
        "low": "CI low",
        "high": "CI high",
    }
    title = "Against {baseline_variant} of {baseline_run}, on {split}".format(**records[0])
    note = "CI is the gain's 95% confidence interval, from resamples of the posts and seeds."
    if any(record["one_class"] for record in records):
        columns["one_class"] = "constant prediction"
        note += (
            " A constant prediction means that a seed of either model predicts the same class for "
            "every post, so the gain is not meaningful."
        )
    return ResultTable.from_records(records, columns, title, note)


def _select_models(baseline_task: Task, entries: Sequence[ComparisonEntry]) -> list[_ComparedModel]:
    """Returns the entries' tasks that have the name and classes of `baseline_task`, and labels."""
    if not baseline_task.has_selectable_variants:
        first_entries: dict[Path, ComparisonEntry] = {}
        for entry in entries:
            first_entries.setdefault(entry.run.path, entry)
        entries = list(first_entries.values())
    matches = [
        (entry, task)
        for entry in entries
        for task in entry.tasks
        if task.name == baseline_task.name and task.classes == baseline_task.classes
    ]
    models = []
    if len(matches) > 1:
        for entry, task in matches:
            task.check_comparable(entry.split)
            if labelled_split := select_labelled_posts(task, entry.split):
                models.append(_ComparedModel(entry.run, task, labelled_split))
    if len(entries) > max(len(models), 1):
        log.info(
            "Comparing %s skips the runs that lack it, have other classes, or have no labels.",
            baseline_task.description,
        )
    return models


def _warn_about_overlap(model: _ComparedModel) -> None:
    if seen_count := sum(model.run.count_seen_posts(model.split).values()):
        log.warning(
            "%s used %d posts of %s for training or validation, so its AUROC is optimistic.",
            model.run.path,
            seen_count,
            model.split.name,
        )


def _compare_models(models: Sequence[_ComparedModel]) -> Iterator[Record]:
    """Compares each other model of one task with the first."""
    baseline = models[0]
    shared_rows = find_shared_rows([model.split for model in models])
    labels = baseline.split.require_labels()[shared_rows[0]]
    baseline_logits = _compute_regime_logits(baseline, shared_rows[0])
    for model, rows in zip(models[1:], shared_rows[1:], strict=True):
        logits = _compute_regime_logits(model, rows)
        for regime in _select_regimes(baseline.task.detector.regimes, model.task.detector.regimes):
            pair = [logits[regime], baseline_logits[regime]]
            is_scored = find_scored_posts(pair[0]) & find_scored_posts(pair[1])
            if not is_scored.any():
                continue
            pair = [model_logits[:, is_scored] for model_logits in pair]
            auroc, baseline_auroc = _estimate_mean_aurocs(model.task, pair, labels[is_scored])
            gain = auroc - baseline_auroc
            low, high = gain.interval
            yield {
                "run": str(model.run.path),
                "variant": model.task.variant,
                "category": model.task.category,
                "baseline_run": str(baseline.run.path),
                "baseline_variant": baseline.task.variant,
                "split": model.split.name,
                "regime": regime,
                "posts": int(is_scored.sum()),
                "auroc": auroc.value,
                "baseline_auroc": baseline_auroc.value,
                "gain": gain.value,
                "low": low,
                "high": high,
                "one_class": any(
                    has_constant_predictions(model.task, model_logits) for model_logits in pair
                ),
            }


def _compute_regime_logits(model: _ComparedModel, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the model's logits at `rows` of its split, in every regime."""
    (outputs,) = compute_split_logits(model.split, [(model.task.detector, list(REGIMES))])
    return {regime: logits[:, rows] for regime, logits in zip(REGIMES, outputs, strict=True)}


def _select_regimes(baseline_regimes: Sequence[str], regimes: Sequence[str]) -> list[str]:
    """Returns the regimes in which to compare two detectors."""
    if regimes == baseline_regimes:
        return list(regimes)
    # A detector of one modality also scores a post that has both, so `both` always applies.
    shared_regimes = [regime for regime in regimes if regime in baseline_regimes]
    return list(dict.fromkeys(["both", *shared_regimes]))


def _estimate_mean_aurocs(
    task: Task, model_logits: Sequence[np.ndarray], labels: np.ndarray
) -> list[BootstrapEstimate]:
    """Returns each model's one-vs-rest AUROC, averaged over the classes in `labels` (N,)."""
    if len(task.classes) > 2:
        reported_logits = [logit for logit in task.reported_logits if logit.class_index in labels]
    else:
        reported_logits = task.reported_logits[-1:]  # Two classes have the same AUROC.
    class_logits = [task.compute_class_logits(logits) for logits in model_logits]
    class_estimates = []
    for column, class_index, _ in reported_logits:
        column_logits = {index: logits[..., column] for index, logits in enumerate(class_logits)}
        class_estimates.append(compute_bootstrap_aurocs(column_logits, labels == class_index))
    mean_estimates = []
    for index in range(len(model_logits)):
        value = np.mean([estimates[index].value for estimates in class_estimates])
        resampled = np.mean([estimates[index].resampled for estimates in class_estimates], 0)
        mean_estimates.append(BootstrapEstimate(float(value), resampled))
    return mean_estimates


def find_shared_rows(splits: Sequence[Split]) -> list[np.ndarray]:
    """Returns each split's rows (N,) of the ids that all splits have, in the first one's order.

    Raises:
        UserError: If there is no such id, or if one has different posts or labels.
    """
    first_split = splits[0]
    row_maps = [_map_ids_to_rows(first_split)]
    for split in splits[1:]:
        # Two exports of one table without ids differ in ids if only one replaced an earlier store.
        has_same_posts = split.keys is not None and np.array_equal(
            split.content_hashes, first_split.content_hashes
        )
        row_maps.append(row_maps[0] if has_same_posts else _map_ids_to_rows(split))

    shared_ids = [
        post_id for post_id in row_maps[0] if all(post_id in row_map for row_map in row_maps)
    ]
    if not shared_ids:
        directories = format_list(split.directory for split in splits)
        raise UserError(f"No id is in all of: {directories}. Export the stores from one table.")
    if excluded_count := len(set().union(*row_maps)) - len(shared_ids):
        log.warning("%d posts are not labelled in every store, and are excluded.", excluded_count)

    shared_rows = [np.array([row_map[post_id] for post_id in shared_ids]) for row_map in row_maps]
    for split, rows in zip(splits[1:], shared_rows[1:], strict=True):
        is_mismatch = _find_mismatches(first_split, shared_rows[0], split, rows)
        if is_mismatch.any():
            mismatched_ids = format_list(itertools.compress(shared_ids, is_mismatch))
            raise UserError(
                f"{first_split.directory} and {split.directory} have different posts or labels "
                f"under the ids {mismatched_ids}. Export both from one table."
            )
    return shared_rows


def _map_ids_to_rows(split: Split) -> dict[str, int]:
    return {record["id"]: row for row, record in enumerate(split.iter_records())}


def _find_mismatches(
    split: Split, rows: np.ndarray, other_split: Split, other_rows: np.ndarray
) -> np.ndarray:
    """Returns a mask (N,) of the row pairs whose labels differ, or that share no content."""
    is_mismatch = split.require_labels()[rows] != other_split.require_labels()[other_rows]
    # Ids can be row numbers, so equal ids do not imply equal posts.
    if split.keys is not None and other_split.keys is not None:
        hashes = split.content_hashes[rows]
        other_hashes = other_split.content_hashes[other_rows]
        is_in_both = (hashes != 0) & (other_hashes != 0)
        is_equal = is_in_both & (hashes == other_hashes)
        is_mismatch |= is_in_both.any(1) & ~is_equal.any(1)
    return is_mismatch
