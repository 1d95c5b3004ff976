"""Selects the training and dev splits. A test split is selected only if a flag names it."""

from collections.abc import Collection

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.split_names import infer_split_name


def select_train_and_dev_splits(
    source: object,
    names: Collection[str],
    labelled_names: Collection[str],
    train_flag: str,
    dev_flag: str,
) -> tuple[str, str | None]:
    """Resolves --train_split and --dev_split.

    Args:
        source: The store or table, for error messages.
        names: The names of its splits.
        labelled_names: Those of `names` that have labels.
        train_flag: The value of --train_split. An empty string selects the default.
        dev_flag: The value of --dev_split, likewise. `none` selects no dev split.

    Returns:
        The name of the training split, and that of the dev split or None.

    Raises:
        UserError: If a flag names no split, there is no training split, or both are the same.
    """

    def require_split(flag: str, name: str) -> str:
        if name not in names:
            raise UserError(
                f"{source} has no split {name}. Choose --{flag} from: {format_list(names)}."
            )
        return name

    if train_flag:
        train_name: str | None = require_split("train_split", train_flag)
    else:
        train_name = _find_default_training_split(names, labelled_names)

    if dev_flag == "none":
        dev_name = None
    elif dev_flag:
        dev_name = require_split("dev_split", dev_flag)
    else:
        dev_name = _find_split_for_role(labelled_names, "dev")

    if not train_name:
        raise UserError(
            f"{source} has no train split. Choose --train_split from: {format_list(names)}."
        )
    if train_name == dev_name:
        raise UserError(f"--dev_split={dev_name} is also the training split. Choose another.")
    return train_name, dev_name


def _find_default_training_split(
    names: Collection[str], labelled_names: Collection[str]
) -> str | None:
    """Returns the train split, or else the only labelled split whose name implies no role."""
    if train_name := _find_split_for_role(names, "train"):
        return train_name
    candidates = [name for name in labelled_names if infer_split_name(name) is None]
    return candidates[0] if len(candidates) == 1 else None


def _find_split_for_role(names: Collection[str], role: str) -> str | None:
    """Returns the split with the role's standard name, or the only one whose name implies it."""
    for standard_name in (role, f"{role}_seen", f"{role}_unseen"):
        matches = [name for name in names if infer_split_name(name) == standard_name]
        if standard_name in matches:
            return standard_name
        if len(matches) == 1:
            return matches[0]
    return None


def require_both_classes(labels: np.ndarray, split_description: str, content: str) -> None:
    """Raises UserError unless `labels` (N,) include both 0 and 1.

    Args:
        labels: The labels of the usable posts.
        split_description: The subject of the message, as in `The split train`.
        content: What makes a post usable, as in `readable image`.
    """
    positive_count = int(labels.sum())
    negative_count = len(labels) - positive_count
    if positive_count <= 0 or negative_count <= 0:
        raise UserError(
            f"{split_description} needs posts of both classes, but those with {content} are "
            f"{positive_count} positive and {negative_count} negative. Check the labels and "
            "--positive_labels."
        )
