import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from unisafe_jax.training.early_stopping import EarlyStopping


def find_best_epoch(aurocs, patience):
    best_index = 0
    for index, auroc in enumerate(aurocs):
        if patience and index > best_index + patience:
            break
        if auroc > aurocs[best_index]:
            best_index = index
    return best_index + 1


@given(st.integers(0, 999), st.integers(1, 12), st.sampled_from([1, 2, 4]), st.integers(0, 4))
def test_best_epoch_matches_a_sequential_search(seed, epoch_count, group_size, patience):
    aurocs = np.random.default_rng(seed).integers(0, 5, (4, epoch_count)) / 4
    selection = EarlyStopping(group_size, patience).select_epochs(aurocs)
    means = aurocs.reshape(-1, group_size, epoch_count).mean(1).repeat(group_size, 0)
    expected = [find_best_epoch(row, patience) for row in means]
    assert selection.best_epochs.tolist() == expected
    if patience:
        assert (selection.last_epochs == selection.best_epochs + patience).all()
    else:
        assert (selection.last_epochs > epoch_count).all()


def test_epoch_is_selected_per_seed_without_folds_and_shared_with_folds():
    aurocs = np.array([[0.9, 0.8, 0.5], [0.5, 0.8, 0.9]])
    per_seed = EarlyStopping.for_grid_point(2, fold_count=1, patience=1)
    per_point = EarlyStopping.for_grid_point(2, fold_count=2)
    assert per_seed.select_epochs(aurocs).best_epochs.tolist() == [1, 3]
    assert per_point.select_epochs(aurocs).best_epochs.tolist() == [2, 2]


def test_nan_auroc_is_never_the_best():
    aurocs = np.array([[0.6, np.nan, 0.5], [np.nan, 0.4, np.nan]])
    assert EarlyStopping().select_epochs(aurocs).best_epochs.tolist() == [1, 2]
