"""Training on several stores."""

import json

import numpy as np
import pytest
from helpers import write_bare_store
from training_helpers import load_datasets, load_fold_ids

import unisafe_jax
from unisafe_jax import UserError
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.training.dataset import build_training_data

SMALL = {"epochs": 10, "batch_size": 32, "hidden_width": 16, "shared_width": 8, "seeds": 0}


def write_store_with_manifest(directory, sizes, seed, **encoder):
    write_bare_store(directory, sizes, (40, 40), seed)
    manifest = {"kind": "store", "format_version": 1, "encoder": {"encoder": "a", **encoder}}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    return directory


@pytest.fixture
def stores(tmp_path):
    """The first ten public images are those of the first store's dev split."""
    first = write_store_with_manifest(tmp_path / "own", {"train": 12, "dev": 10, "test": 300}, 0)
    public = write_store_with_manifest(
        tmp_path / "public", {"train": 400, "dev": 20, "test": 20}, 1
    )
    images = np.load(public / "train/image.npy")
    images[:10] = 2 * np.load(first / "dev/image.npy")
    np.save(public / "train/image.npy", images)
    return first, public


@pytest.mark.parametrize("folds", [0, 3])
def test_training_rows_exclude_near_duplicates_of_validation_rows(stores, folds):
    datasets = load_datasets(*stores, folds=folds)
    assert datasets[0].rows.is_train.sum() == (20 * 22 + 420 if folds else 35 * 12 + 410)
    data = build_training_data(datasets, reads=(True, True))
    unpooled_fold_ids = load_fold_ids(stores[0], folds=folds)
    for fold_id, padded_rows in enumerate(zip(*data.folds, strict=True)):
        train_rows, validation_rows = (rows[rows >= 0] for rows in padded_rows)
        assert (data.rows.image[train_rows] @ data.rows.image[validation_rows].T).max() < 0.97
        if folds:
            assert validation_rows.tolist() == np.flatnonzero(unpooled_fold_ids == fold_id).tolist()


def test_added_store_improves_auroc_and_does_not_calibrate(stores, tmp_path):
    runs = tmp_path / "alone", tmp_path / "pooled"
    for store, run in zip((stores[0], stores), runs, strict=True):
        unisafe_jax.train(store, run, folds=2, learning_rate=0.01, **SMALL)
    assert unisafe_jax.compare(runs)[0]["low"] > 0
    run = load_run(runs[1])
    assert len(run.main_task.calibrations["unisafe"][0].labels) == 22
    assert len(run.load_training_posts().labels) == 442
    seen = (unisafe_jax.evaluate(runs[1], embeddings=stores[1], split=s) for s in ("dev", "test"))
    assert [lines[0]["trained_posts"] for lines in seen] == [20, 0]
    unisafe_jax.train(flagfile=runs[1] / "train.flags", out=tmp_path / "again")
    assert unisafe_jax.logits(tmp_path / "again") == unisafe_jax.logits(runs[1])


def test_incompatible_stores_raise_user_error(stores, tmp_path):
    others = {
        "--resize=crop, not --resize=squash": write_store_with_manifest(
            tmp_path / "cropped", None, 2, resize="crop"
        ),
        "encoder b:openai, not a:openai": write_store_with_manifest(
            tmp_path / "b", None, 2, encoder="b"
        ),
        "does not record its encoder": write_bare_store(tmp_path / "bare"),
        "twice": stores[0] / ".." / "own",
    }
    for message, other in others.items():
        with pytest.raises(UserError, match=message):
            unisafe_jax.train([stores[0], other], tmp_path / "run", **SMALL)


def test_training_posts_exclude_removed_near_duplicates(stores, tmp_path):
    unisafe_jax.train(stores, tmp_path / "run", **SMALL)
    assert len(load_run(tmp_path / "run").load_training_posts().labels) == 12 + 410
