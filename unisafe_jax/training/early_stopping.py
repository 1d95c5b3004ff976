"""Selects each replica's best epoch by validation AUROC, and decides when training stops."""

from typing import NamedTuple, Self

import numpy as np


class EpochSelection(NamedTuple):
    """Epoch numbers (replicas,), counted from 1.

    Attributes:
        best_epochs: The epoch with the highest AUROC; the first of those that tie.
        last_epochs: The epoch after which training stops. It exceeds the number of completed
            epochs while training should continue.
    """

    best_epochs: np.ndarray
    last_epochs: np.ndarray


class EarlyStopping(NamedTuple):
    """The epoch selection policy of consecutive replicas.

    With a dev split, each seed selects its own epoch (`group_size=1`). Under cross-validation, all
    seeds and folds of a grid point select one epoch by their mean AUROC, because a single fold's
    best epoch is mostly noise, and selecting it would inflate that fold's score.

    Attributes:
        group_size: The number of consecutive replicas that share an epoch.
        patience: A group stops after this many epochs without a new best. 0 never stops early.
    """

    group_size: int = 1
    patience: int = 0

    @classmethod
    def for_grid_point(cls, replica_count: int, fold_count: int, patience: int = 0) -> Self:
        """Returns the policy for grid points that each have `replica_count` seeds and folds."""
        if fold_count == 1:
            return cls()
        return cls(replica_count, patience)

    def select_epochs(self, aurocs: np.ndarray) -> EpochSelection:
        """Applies the policy to the validation `aurocs` (replicas, completed epochs)."""
        epoch_count = aurocs.shape[1]
        means = aurocs.reshape(-1, self.group_size, epoch_count).mean(1)
        # A diverged epoch has a NaN AUROC, and is never a new best.
        running_max = np.maximum.accumulate(np.nan_to_num(means, nan=-1), axis=1)
        is_new_best = np.diff(running_max, axis=1, prepend=-np.inf) > 0
        epochs = np.arange(1, epoch_count + 1)
        best_so_far = np.maximum.accumulate(np.where(is_new_best, epochs, 0), axis=1)

        # A group that has stopped can be trained further beside others. Those epochs are ignored.
        patience = self.patience or epoch_count
        is_final = epochs - best_so_far >= patience
        is_final[:, -1] = True
        best_epochs = best_so_far[np.arange(len(means)), is_final.argmax(1)]
        best_epochs = best_epochs.repeat(self.group_size)
        return EpochSelection(best_epochs, best_epochs + patience)
