"""Applies a label file to a store, so that new labels need no new export."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.store.annotation_file import SAMPLERS
from unisafe_jax.store.annotations import Annotation, read_annotations
from unisafe_jax.store.post_index import PostIdIndex, RowKey
from unisafe_jax.store.random_draw import RandomDraw
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import LabelOverrides, Store

log = logging.getLogger(__name__)


def apply_label_file(store: Store, path: Path | None, random_sample_only: bool = False) -> Store:
    """Applies a label file to a store.

    Args:
        store: The store.
        path: The label file, or None.
        random_sample_only: Whether to omit model-selected labels, which would bias metrics.

    Returns:
        A view of `store` in which the file's labels override the stored ones.
    """
    if not path:
        return store
    if not path.is_file():
        raise UserError(f"--labels={path}: there is no such file.")
    labelled_store = apply_annotations(store, read_annotations(path, PostIdIndex(store)), path)
    if random_sample_only:
        return _drop_model_selected_labels(labelled_store, path)
    return labelled_store


def _drop_model_selected_labels(store: Store, path: Path) -> Store:
    random_samples = {}
    dropped_count = 0
    for name, (labels, is_model_selected) in store.label_overrides.items():
        dropped_count += int((labels[is_model_selected] != UNLABELLED).sum())
        sampled_labels = np.where(is_model_selected, UNLABELLED, labels)
        if (sampled_labels != UNLABELLED).any():
            random_samples[name] = LabelOverrides(sampled_labels, np.zeros(len(labels), bool))
    if dropped_count:
        log.warning(
            "%d posts of %s were not drawn at random, so the metrics exclude their labels.",
            dropped_count,
            path,
        )
    return replace(store, label_overrides=random_samples)


def apply_annotations(store: Store, annotations: Mapping[RowKey, Annotation], path: Path) -> Store:
    """Returns a view of `store` with the labels of `annotations`, which were read from `path`."""
    annotations_by_split: dict[str, dict[int, Annotation]] = {}
    for (name, row), annotation in annotations.items():
        annotations_by_split.setdefault(name, {})[row] = annotation
    file_records_choice = any(annotation.chosen_by for annotation in annotations.values())

    overrides = {}
    for name, split_annotations in sorted(annotations_by_split.items()):
        label_by_row = {
            row: annotation.label
            for row, annotation in split_annotations.items()
            if annotation.label is not None
        }
        if not label_by_row:
            continue
        split = store.open_split(name)
        labels = np.full(len(split), UNLABELLED, np.int8)
        labels[list(label_by_row)] = list(label_by_row.values())

        draw = RandomDraw(store, split)
        _warn_of_unverified_rows(split, split_annotations, draw, path)
        is_model_selected = np.zeros(len(split), bool)
        is_model_selected[_find_model_selected_rows(split_annotations, draw)] = True
        external_rows = _find_biased_external_rows(
            split, split_annotations, file_records_choice, path
        )
        is_model_selected[external_rows] = True
        overrides[name] = LabelOverrides(labels, is_model_selected)
    return replace(store, label_overrides=overrides)


def _find_model_selected_rows(
    annotations: Mapping[int, Annotation], draw: RandomDraw
) -> np.ndarray:
    """Returns the rows that the model chose and that the random draw has not reached.

    The draw skips a post that the model chose first. Such a post counts as randomly sampled, since
    excluding it would bias the base rate downward.
    """
    rows = np.array(
        [row for row, annotation in annotations.items() if annotation.chosen_by == "model"], int
    )
    return rows[~draw.is_below_cutoff(annotations, rows)]


def _find_biased_external_rows(
    split: Split, annotations: Mapping[int, Annotation], file_records_choice: bool, path: Path
) -> list[int]:
    """Returns the rows with an external label that do not count as a random sample, and logs why.

    Args:
        split: The split.
        annotations: Its annotations, by row.
        file_records_choice: Whether any row of the file has a value in `chosen`.
        path: The label file, for messages.
    """
    external_rows = find_external_rows(split, annotations)
    if not external_rows:
        return []
    records_choice = file_records_choice
    if infer_split_name(split.name) not in (None, "train"):
        # A held-out split is labelled separately, so the file's other rows say nothing about it.
        records_choice = any(annotation.chosen_by for annotation in annotations.values())
    if records_choice:
        log.info(
            "%s: labels of the split %s from other sources, such as user reports (`chosen` is not "
            "random or model): %d. They can be used for training, but are not in the random "
            "sample.",
            path,
            split.name,
            len(external_rows),
        )
        return external_rows
    log.warning(
        "%s does not say how its posts of %s were chosen, so they count as a random sample. If "
        "label --next chose them, keep its column `chosen`. If users reported them, write "
        "`reported` there.",
        path,
        split.name,
    )
    return []


def _warn_of_unverified_rows(
    split: Split, annotations: Mapping[int, Annotation], draw: RandomDraw, path: Path
) -> None:
    """Reports rows that `label` may have written for another store, whose row numbers differ."""
    rows = [
        row
        for row, annotation in annotations.items()
        if annotation.chosen_by in SAMPLERS
        and annotation.random_rank is None
        and not draw.has_legacy_rank(row)
    ]
    if rows and all(split.read_record(row)["id"] == str(row + 1) for row in rows):
        log.warning(
            "%d rows of %s name their post by row number alone. If they were labelled in a store "
            "other than %s and the table has changed since, they are on the wrong posts: export "
            "the table over that store instead. Keep the columns content_hash and random_rank.",
            len(rows),
            path,
            split.directory.parent,
        )


def find_external_rows(split: Split, annotations: Mapping[int, Annotation]) -> list[int]:
    """Returns the annotated rows that no sampler chose and that have no label in `split`."""
    return [
        row
        for row, annotation in annotations.items()
        if annotation.label is not None
        and annotation.chosen_by not in SAMPLERS
        and (split.labels is None or split.labels[row] == UNLABELLED)
    ]
