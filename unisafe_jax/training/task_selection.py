"""Decides which tasks to train, and on which splits. It reads labels, and builds no folds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.models.registry import VariantRegistry
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.runs.task import CategoryTask, MainTask, Task
from unisafe_jax.store.categories import Category, resolve_categories
from unisafe_jax.store.split import Split
from unisafe_jax.store.split_selection import select_train_and_dev_splits
from unisafe_jax.store.store import Store
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.leakage import exclude_held_out_posts
from unisafe_jax.training.variant_selection import resolve_variant_names


class LabelledSplit(NamedTuple):
    """N posts of a split, and their labels (N, T) for T tasks. A missing label is UNLABELLED."""

    split: Split
    labels: np.ndarray

    @property
    def is_labelled(self) -> np.ndarray:
        """A mask (N,) of the posts that have a label for any task."""
        return (self.labels != UNLABELLED).any(1)

    def select_rows(self, mask: np.ndarray) -> LabelledSplit:
        """Returns a view of the posts where `mask` (N,) is true."""
        if mask.all():
            return self
        return LabelledSplit(self.split.select_rows(np.flatnonzero(mask)), self.labels[mask])

    def drop_unlabelled(self) -> LabelledSplit:
        """Returns a view of the posts that have a label for any task."""
        return self.select_rows(self.is_labelled)


@dataclass(frozen=True)
class TaskGroup:
    """Tasks that train on the same rows and folds: the main label, or all the categories.

    The main label has a group of its own, so that adding categories never changes its result.

    Attributes:
        tasks: The T untrained tasks.
        splits: The first store's training splits, followed by its dev split if there is one.
        added_splits: Splits of the other stores, without duplicates of held-out posts.
        categories: The categories that define `tasks`, for the job fingerprint.
    """

    tasks: list[Task]
    splits: list[LabelledSplit]
    added_splits: list[LabelledSplit]
    categories: Sequence[Category] = ()


class TaskSelection(NamedTuple):
    """The first store, restricted to --encoders, and the tasks to train on it."""

    store: Store
    groups: list[TaskGroup]


def select_tasks(
    stores: Sequence[Store], config: TrainConfig, registry: VariantRegistry
) -> TaskSelection:
    """Finds the main label and the categories, and the splits that train them.

    Args:
        stores: The stores of --embeddings. Only the first supplies validation posts.
        config: The flags.
        registry: The variants by name, including the user's.
    """
    store = _select_encoders(stores[0], config)
    splits = _select_splits(store, config)
    categories = resolve_categories(config.categories, config.harmful, splits)
    task_lists: list[tuple[list[Task], list[Category]]] = []
    if config.variants != ("none",) and (splits[0].labels is not None or not categories):
        task_lists.append(([MainTask(variants=resolve_variant_names(config, registry))], []))
    if categories:
        task_lists.append(([CategoryTask.from_category(c) for c in categories], categories))

    added_splits = _select_added_splits(store, stores[1:])
    for split in added_splits:
        _check_has_labels(split, [task for tasks, _ in task_lists for task in tasks])
    training_splits = splits if config.folds else splits[:-1]
    added_splits = exclude_held_out_posts(stores[0], training_splits, added_splits, config.group_by)

    groups = []
    for tasks, group_categories in task_lists:
        labelled_splits = [
            LabelledSplit(split, np.stack([task.read_training_labels(split) for task in tasks], 1))
            for split in splits
        ]
        labelled_added_splits = [
            LabelledSplit(split, np.stack([task.read_labels(split) for task in tasks], 1))
            for split in added_splits
        ]
        groups.append(TaskGroup(tasks, labelled_splits, labelled_added_splits, group_categories))
    return TaskSelection(store, groups)


def _select_encoders(store: Store, config: TrainConfig) -> Store:
    if not config.encoders:
        return store
    if not store.encoder:
        raise UserError(f"--encoders needs an exported store, and {store.path} names no encoder.")
    return store.select_backbones(store.encoder.find_backbones_by_name(config.encoders))


def _select_splits(store: Store, config: TrainConfig) -> list[Split]:
    """Returns the training splits, followed by the dev split, which --folds makes optional."""
    if store.content_kind == "probabilities":
        raise UserError(f"{store.path} holds a fine-tuned run's outputs, not embeddings.")
    labelled_names = store.list_labelled_splits()
    if not labelled_names and config.categories:
        labelled_names = list(store.split_names)
    train_name, dev_name = select_train_and_dev_splits(
        store.path, store.split_names, labelled_names, config.train_split, config.dev_split
    )
    if config.dev_split == "none" and not config.folds:
        raise UserError(
            "--dev_split=none leaves no held-out posts to choose the epoch. Add --folds=5 or "
            "--preset=best to cross-validate, or remove --dev_split=none."
        )
    if not dev_name and not config.folds:
        raise UserError(
            f"{store.path} has no labelled dev split to choose the epoch, only: "
            f"{format_list(store.split_names)}. Cross-validate with --preset=best or --folds=5, or "
            "pass --dev_split=NAME."
        )
    # The posts in --labels train, whichever split they are in, unless that is a held-out split.
    annotated_names = [
        name
        for name in sorted(store.label_overrides)
        if name != dev_name and infer_split_name(name) in (None, "train")
    ]
    names = [name for name in annotated_names if name != train_name]
    if train_name in labelled_names or not annotated_names:
        names.insert(0, train_name)
    if dev_name:
        names.append(dev_name)
    return [store.open_split(name) for name in names]


def _select_added_splits(first_store: Store, added_stores: Sequence[Store]) -> list[Split]:
    """Returns the train and dev splits of each added store, with the first store's encoders."""
    paths = [store.path.resolve() for store in (first_store, *added_stores)]
    if len(set(paths)) < len(paths):
        raise UserError(f"--embeddings names a store twice: {format_list(paths)}.")
    splits = []
    for store in added_stores:
        if not (first_store.encoder and store.encoder):
            bare_store = store if first_store.encoder else first_store
            raise UserError(
                f"{bare_store.path} does not record its encoder, so it cannot be combined with "
                "another store. Give it a manifest.json, as docs/data.md shows."
            )
        if differences := first_store.encoder.describe_differences(store.encoder):
            remedy = "Export both with the same flags"
            if not first_store.encoder.find_differing_flags(store.encoder):
                remedy += ", or name the --encoders that they share"
            raise UserError(
                f"{store.path} was made with {format_list(differences, separator='; ')} as "
                f"{first_store.path} was. {remedy}."
            )
        labelled_names = store.list_labelled_splits() or store.split_names
        names = select_train_and_dev_splits(store.path, store.split_names, labelled_names, "", "")
        view = store.select_backbones(first_store.encoder.backbones)
        splits += [view.open_split(name) for name in names if name]
    return splits


def _check_has_labels(split: Split, tasks: Sequence[Task]) -> None:
    if all((task.read_labels(split) == UNLABELLED).all() for task in tasks):
        raise UserError(
            f"{split.directory} has none of the run's labels. Remove its store from --embeddings."
        )
