import json

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import write_bare_store
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from training_helpers import load_fold_ids

import unisafe_jax
from unisafe_jax.errors import UserError
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.store import neighbours
from unisafe_jax.store.features import create_features
from unisafe_jax.store.near_duplicates import find_duplicate_groups
from unisafe_jax.training import folds, runner


def evaluate_ensemble(cli, run, *flags):
    records = cli("evaluate", f"--run={run}", "--format=jsonl", *flags).lines
    return [record for record in records if record["seed"] is None]


@given(st.integers(0, 99), st.integers(2, 5))
def test_folds_are_stratified_and_keep_near_duplicates_together(seed, count):
    rng = np.random.default_rng(seed)
    image, text = rng.normal(size=(2, 200, 64))
    image[100:130], text[120:150] = image[:30] + 0.01, text[30:60] + 0.01
    labels = (rng.random(200) < 0.3).astype(int)
    fold_ids = folds.assign_folds(create_features(image, text), labels[:, None], count)
    np.testing.assert_array_equal(fold_ids[100:130], fold_ids[:30])
    np.testing.assert_array_equal(fold_ids[120:150], fold_ids[30:60])
    for label in (0, 1):
        assert np.ptp(np.bincount(fold_ids[labels == label], minlength=count)) <= 3


def test_duplicate_groups_are_transitive_across_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_ROWS", 2)
    eye = np.eye(6)
    posts = create_features(eye[[0, 1, 2, 3, 0, 5]], eye[[0, 1, 2, 3, 2, 1]])
    groups = find_duplicate_groups(posts, match_both=False)
    assert groups[0] == groups[4] == groups[2] != groups[1] == groups[5] != groups[3]


def test_folds_stay_balanced_when_all_images_are_duplicates():
    posts = create_features(np.ones((60, 4)), np.random.default_rng(0).normal(size=(60, 64)))
    assert (
        np.bincount(folds.assign_folds(posts, np.arange(60)[:, None] % 2, 3)).tolist() == [20] * 3
    )


def test_saved_models_reproduce_the_selected_validation_auroc(train, store):
    grid = ("--folds=3", "--learning_rate=0.003,0.1", "--seeds=0", "--epochs=8")
    path = train(*grid).path
    run, history = load_run(path), pd.read_csv(path / "history.csv")
    means = history.groupby(["learning_rate", "epoch"]).dev_auroc.mean()
    model = run.models.trained_variants["unisafe"]
    assert (model.settings["learning_rate"], model.best_epochs[0]) == means.idxmax()
    fold_ids = load_fold_ids(store, folds=3)
    _, logits, labels, _ = run.main_task.calibrations["unisafe"][0]
    assert len(labels) == 140
    aurocs = [roc_auc_score(labels[fold_ids == k], logits[0, fold_ids == k]) for k in range(3)]
    assert np.mean(aurocs) == pytest.approx(means.max(), abs=1e-3)

    vmapped = train(*grid, "--vmap_width=6", name="vmapped").path
    np.testing.assert_allclose(
        load_run(vmapped).main_task.calibrations["unisafe"][0].logits, logits, atol=0.02
    )


def test_folds_never_train_on_validation_rows_or_open_test(train, store):
    for split in ("train", "dev"):
        labels = np.load(store / split / "labels.npy")
        np.save(store / split / "labels.npy", np.random.default_rng(1).permutation(labels))
    (store / "test/image.npy").write_bytes(b"never opened")
    flags = ("--folds=3", "--learning_rate=0.03", "--epochs=60", "--modality_dropout=0")
    last = pd.read_csv(train(*flags).path / "history.csv").query("epoch == 60")
    assert last.train_loss.mean() < 0.25
    assert last.dev_auroc.mean() < 0.65


def test_cross_validation_needs_no_dev_split(cli, tmp_path):
    store = write_bare_store(tmp_path / "store", {"posts": 140})
    flags = (f"--embeddings={store}", f"--out={tmp_path / 'run'}")
    assert "--preset=best" in cli("train", *flags, fails=True)
    run = tmp_path / "run"
    cli("train", *flags, "--preset=best", "--seeds=0", "--epochs=3")
    assert unisafe_jax.load(run).score_embeddings(text=np.ones(10))[0].modalities == ["text"]
    assert "cross-validated" in cli("evaluate", f"--run={run}", fails=True)
    cli("report", f"--run={run}")
    assert "Text alone" in (run.with_name("run-report") / "out_of_fold.md").read_text()


def test_only_the_interaction_head_learns_an_xor_label(cli, tmp_path):
    rng, store = np.random.default_rng(0), tmp_path / "store"
    directions = rng.normal(size=(2, 32))
    for split, count in {"train": 1000, "dev": 200, "test": 1000}.items():
        (store / split).mkdir(parents=True)
        signs = rng.choice([-1, 1], (2, count))
        np.save(store / split / "labels.npy", signs[0] == signs[1])
        for name, sign, direction in zip(("image", "text"), signs, directions, strict=True):
            np.save(
                store / split / f"{name}.npy",
                np.outer(sign, direction) + rng.normal(size=(count, 32)),
            )
    for preset in ("paper", "best"):
        unisafe_jax.train(store, tmp_path / preset, preset=preset, seeds=0)
    additive = evaluate_ensemble(cli, tmp_path / "paper")
    paired = evaluate_ensemble(cli, tmp_path / "best")
    assert [(record["variant"], record["regime"]) for record in paired] == [
        ("interaction", regime) for regime in ("both", "image", "text")
    ]
    assert additive[0]["auroc"] == pytest.approx(0.5, abs=0.06)
    assert paired[0]["auroc"] > 0.95


def test_balanced_class_weights_improve_accuracy_with_rare_positives(train, cli, store):
    keep = (np.arange(100) % 2 == 0) | (np.arange(100) < 10)
    for path in (store / "train").iterdir():
        np.save(path, np.load(path)[keep])

    def compute_accuracy(weights):
        flags = ("--learning_rate=0.01", "--epochs=10", f"--class_weights={weights}")
        run = train(*flags, name=weights).path
        records = cli("evaluate", f"--run={run}", "--format=jsonl").lines
        return np.mean(
            [n["accuracy"] for n in records if n["regime"] == "both" and n["seed"] is not None]
        )

    assert compute_accuracy("balanced") > compute_accuracy("none") + 0.1


def test_audit_groups_metrics_by_any_column(cli, meme_run, memes, tiny_clip, evaluated, tmp_path):
    rows = [json.loads(record) for record in (memes / "test.jsonl").read_text().splitlines()]
    for number, row in enumerate(rows):
        row["Target Group"] = "=benign" if number in (0, 2) else f"group {number // 30}"
    (tmp_path / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = (f"--data={tmp_path / 'test.jsonl'}", "--image_column=none", f"--encoder={tiny_clip}")
    cli("export", *source, f"--out={tmp_path / 'store'}")
    flags = (f"--embeddings={tmp_path / 'store'}", "--by=Target Group")
    groups = {
        record["group"]: record
        for record in evaluate_ensemble(cli, meme_run, *flags)
        if "group" in record
    }
    probabilities, labels = evaluated["text"][30:], np.arange(30) % 2
    assert groups["group 1"]["auroc"] == pytest.approx(
        roc_auc_score(labels, probabilities), abs=0.01
    )
    assert groups["group 1"]["false_positive_rate"] == (probabilities[labels == 0] > 0.5).mean()
    assert (groups["=benign"]["auroc"], groups["=benign"]["recall"]) == (None, None)
    cli("report", f"--run={meme_run}", *flags, f"--out={tmp_path / 'report'}")
    assert "'=benign" in (tmp_path / "report/test/audit1.csv").read_text(encoding="utf-8")
    assert "Available columns: img, target_group" in cli(
        "evaluate", f"--run={meme_run}", flags[0], "--by=x", fails=True
    )


@given(st.integers(0, 1000), st.integers(1, 40), st.booleans())
def test_groups_stay_in_one_fold_and_each_fold_has_both_classes(seed, groups, are_duplicates):
    rng = np.random.default_rng(seed)
    names, labels = rng.integers(groups, size=80), rng.integers(2, size=80)
    group_ids = np.array([list(names).index(name) for name in names])
    posts = create_features(rng.normal(size=(80, 24)) + 100 * are_duplicates, None)
    try:
        fold_ids = folds.assign_folds(posts, labels[:, None], 3, group_ids)
    except UserError:
        assert groups < 6
        return
    assert (fold_ids == fold_ids[group_ids]).all()
    assert len(set(zip(fold_ids, labels, strict=True))) == 6


def test_group_by_prevents_author_leakage(cli, tmp_path):
    rng, authors, store = np.random.default_rng(0), np.arange(400) // 8, tmp_path / "store"
    (store / "train").mkdir(parents=True)
    np.save(
        store / "train/text.npy", rng.normal(size=(50, 64))[authors] + rng.normal(size=(400, 64))
    )
    np.save(store / "train/labels.npy", authors % 2)
    records = ({"id": "", "text": "", "columns": {"author": str(n), "none": ""}} for n in authors)
    (store / "train/posts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    flags = {"folds": 4, "seeds": 0, "epochs": 20, "hidden_width": 64, "learning_rate": 0.01}
    plain, grouped = (
        unisafe_jax.train(store, tmp_path / f"by{column}", group_by=column, **flags)[0]["auroc"]
        for column in ("none", "Author")
    )
    assert plain > 0.8 > 0.65 > grouped
    job = ("train", f"--embeddings={store}", f"--out={tmp_path / 'run'}", "--group_by=thread")
    assert "Available columns: author, none" in cli(*job, "--folds=2", fails=True)
    assert "Add --folds" in cli(*job, fails=True)


def test_early_stopping_selects_the_same_model_as_full_training(train, store, monkeypatch):
    flags = ("--folds=2", "--seeds=0,1", "--epochs=40", "--batch_size=8")
    flags += ("--learning_rate=0.0001,0.03",)
    expected = (
        load_run(train(*flags, name="whole").path).main_task.calibrations["unisafe"][0].logits
    )
    train_replicas = runner.Runner.train_replicas

    def train_with_limited_memory(self, *arguments):
        if not self.offload_to_host:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return train_replicas(self, *arguments)

    for name, width in {"lone": 1, "both points together": 8, "on a full device": 8}.items():
        if name == "on a full device":
            monkeypatch.setattr(runner.Runner, "train_replicas", train_with_limited_memory)
        path = train(*flags, "--patience=10", f"--vmap_width={width}", name=name).path
        run, history = load_run(path), pd.read_csv(path / "history.csv")
        best = run.models.trained_variants["unisafe"].best_epochs[0]
        assert history.groupby("learning_rate").epoch.max().tolist() == [40, best + 10]
        np.testing.assert_allclose(
            run.main_task.calibrations["unisafe"][0].logits, expected, atol=0.02
        )
