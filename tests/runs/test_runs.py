"""Trains, stores and restores runs through the commands."""

import json
import shutil
from functools import partial

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pandas as pd
import pytest
from helpers import write_bare_store

from unisafe_jax.jobs.loading import load_run
from unisafe_jax.store.store import open_store


@pytest.fixture
def train(train):
    """The shared fixture, with a learning rate that converges in its few epochs."""
    return partial(train, "--learning_rate=0.03")


@pytest.fixture
def evaluate(cli, tmp_path):
    """Returns the per-seed records of the trained run, or with `fails`, the error message."""

    def evaluate_run(*flags, fails=False):
        result = cli("evaluate", f"--run={tmp_path / 'run'}", "--format=jsonl", *flags, fails=fails)
        if fails:
            return result
        return [record for record in result.lines if record["seed"] is not None]

    return evaluate_run


def transform_array_file(path, transform):
    np.save(path, transform(np.load(path)))


def test_evaluate_restores_the_best_epoch_of_each_seed(train, evaluate, cli):
    run_directory = train().path
    records = evaluate("--split=dev")
    assert {(record["variant"], record["seed"], record["regime"]) for record in records} == {
        ("unisafe", seed, regime) for seed in range(3) for regime in ("both", "image", "text")
    }
    best_aurocs = pd.read_csv(run_directory / "history.csv").groupby("seed").dev_auroc.max()
    aurocs = [record["auroc"] for record in records if record["regime"] == "both"]
    assert aurocs == pytest.approx(best_aurocs.tolist())
    assert min(record["auroc"] for record in evaluate()) > 0.75
    assert "optimistic" in cli("evaluate", f"--run={run_directory}", "--split=dev").out
    test_table = cli("evaluate", f"--run={run_directory}").out
    assert "±" in test_table
    assert "optimistic" not in test_table


def test_saved_flagfile_reproduces_the_run(train, cli, tmp_path):
    original = train("--seeds=3,4", "--dropout=0.2", "--mask_per=batch").path
    reproduced = tmp_path / "reproduced"
    cli("train", f"--flagfile={original / 'train.flags'}", f"--out={reproduced}")
    assert (reproduced / "history.csv").read_text() == (original / "history.csv").read_text()


def test_run_and_store_can_be_moved_separately(train, evaluate, store, tmp_path):
    run_directory = train().path
    expected = evaluate()
    new_parent = tmp_path / "other/parent"
    new_parent.mkdir(parents=True)
    shutil.move(run_directory, new_parent)
    write_bare_store(new_parent / "store", seed=9)  # A different store at the relative path.
    run_flag = f"--run={new_parent / 'run'}"
    assert evaluate(run_flag) == expected
    shutil.move(store, tmp_path / "renamed")
    assert "--embeddings" in evaluate(run_flag, fails=True)
    assert evaluate(run_flag, f"--embeddings={tmp_path / 'renamed'}") == expected


def test_repeated_and_failed_jobs_leave_a_finished_run_unchanged(train, evaluate):
    train()
    expected = evaluate()
    assert "up to date" in train().err
    assert "--overwrite" in train("--seeds=7", fails=True)
    train("--overwrite", "--learning_rate=1e30", fails=True)
    assert evaluate() == expected


def test_vectors_of_absent_modalities_are_ignored(train, evaluate, store):
    results = []
    for fill_value in (0.5, np.nan):
        for split in ("train", "dev", "test"):
            rows = np.arange(len(np.load(store / split / "labels.npy")))
            present = np.c_[rows % 5 != 0, rows % 3 != 0]
            np.save(store / split / "present.npy", present)
            for modality, is_present in zip(("image", "text"), present.T, strict=True):
                path = store / split / f"{modality}.npy"
                np.save(path, np.where(is_present[:, None], np.load(path), fill_value))
        assert "train: 7 posts have neither" in train("--overwrite").err
        results.append(evaluate())
    assert results[0] == results[1]
    post_counts = {record["regime"]: record["posts"] for record in results[0]}
    assert post_counts == {"both": 56, "image": 48, "text": 40}


@pytest.mark.parametrize(
    ("file_name", "transform", "message"),
    [
        (
            "train/text.npy",
            lambda array: np.where(np.arange(100)[:, None] == 7, np.nan, array),
            "rows 7",
        ),
        ("train/labels.npy", np.ones_like, "0 'benign', 100 'hateful'"),
        ("dev/labels.npy", np.zeros_like, "40 'benign', 0 'hateful'"),
        ("train/labels.npy", lambda array: array * 2, "must hold 0, 1 and -1"),
        ("train/labels.npy", lambda array: array[:-1], "(99,), not (100,)"),
        ("train/text.npy", lambda array: array[:-1], "(99, 10), not (100, width)"),
        ("dev/text.npy", lambda array: array[:, :-1], "have 9 values"),
        ("train/image.npy", lambda array: array.astype(object), "not a plain array"),
    ],
)
def test_invalid_array_is_reported(train, store, file_name, transform, message):
    transform_array_file(store / file_name, transform)
    assert message in train(fails=True)


def test_missing_dev_split_does_not_fall_back_to_the_test_split(train, store):
    shutil.rmtree(store / "dev")
    assert "--dev_split" in train(fails=True)


def test_text_only_store_skips_the_variants_that_need_images(train, evaluate, tmp_path):
    text_store = write_bare_store(tmp_path / "captions", widths=(0, 10))
    log = train("--preset=paper_tables", store=text_store).err
    assert "no images, so these variants do not apply: no_align, no_moddrop, image_only" in log
    assert {(record["variant"], record["regime"]) for record in evaluate()} == {
        ("unisafe", "text"),
        ("text_only", "text"),
    }


def test_store_with_different_preprocessing_is_rejected(
    cli, meme_run, memes, tiny_clip, store, tmp_path
):
    export = partial(cli, "export", f"--data={memes / 'test.jsonl'}", f"--encoder={tiny_clip}")
    export(f"--out={tmp_path / 'same'}")
    export(f"--out={tmp_path / 'cropped'}", "--resize=crop")
    evaluate = partial(cli, "evaluate", f"--run={meme_run}")
    assert evaluate(f"--embeddings={tmp_path / 'same'}").out == evaluate().out
    error = evaluate(f"--embeddings={tmp_path / 'cropped'}", fails=True)
    assert "--resize=crop, not --resize=squash" in error
    assert "only one records its encoder" in evaluate(f"--embeddings={store}", fails=True)


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda manifest: manifest.update(format_version=99), "Upgrade"),
        (
            lambda manifest: manifest["models"]["unisafe"]["settings"].update(hidden_width=17),
            "shapes",
        ),
        (lambda manifest: manifest.pop("models"), "does not match"),
    ],
)
def test_incompatible_manifest_is_rejected(evaluate, meme_run, tmp_path, edit_manifest, message):
    path = shutil.copytree(meme_run, tmp_path / "run") / "manifest.json"
    manifest = json.loads(path.read_text())
    edit_manifest(manifest)
    path.write_text(json.dumps(manifest))
    assert message in evaluate(fails=True)


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[::-1]),
        lambda path: path.unlink(),
    ],
    ids=["truncated", "modified", "deleted"],
)
def test_damaged_checkpoint_file_is_reported_before_orbax_loads(
    evaluate, meme_run, interrupt, tmp_path, damage_file
):
    load_calls = interrupt(ocp, "load", 0)
    checkpoint = shutil.copytree(meme_run, tmp_path / "run") / "checkpoint"
    paths = [path for path in checkpoint.rglob("*") if path.is_file() and path.stat().st_size]
    for path in paths:
        original_content = path.read_bytes()
        damage_file(path)
        message = evaluate(fails=True)
        assert "damaged" in message
        assert path.relative_to(checkpoint).as_posix() in message
        path.write_bytes(original_content)
    assert not load_calls
    (checkpoint / "state/.DS_Store").write_bytes(b"from a file manager")
    assert evaluate()
    assert load_calls


@pytest.mark.parametrize("run_fixture", ["meme_run", "finetuned_run"])
def test_training_posts_are_recognised_by_content(
    request, run_fixture, cli, memes, tiny_clip, tmp_path
):
    rows = {
        name: [json.loads(line) for line in (memes / f"{name}.jsonl").read_text().splitlines()]
        for name in ("train", "dev", "test")
    }
    mixed_rows = [*rows["train"][:4], *rows["dev"][:30], *rows["test"][:6], {"label": 0}][::-1]
    table = tmp_path / "mixed.csv"
    pd.DataFrame(mixed_rows).drop(columns="id").to_csv(table, index=False)
    store = tmp_path / "store"
    input_flags = (f"--data={table}", f"--image_dir={memes}", f"--encoder={tiny_clip}")
    cli("export", *input_flags, f"--out={store}")
    run = load_run(request.getfixturevalue(run_fixture))
    split = open_store(store).open_split("mixed")
    assert run.count_seen_posts(split) == {"train": 4, "dev": 30}
    assert run.infer_split_role(split) == "dev"
    if run_fixture == "meme_run":
        flags = (f"--run={run.path}", f"--embeddings={store}", "--split=mixed")
        assert cli("evaluate", *flags, "--format=jsonl").lines[0]["seen_posts"] == 34
        assert "4 trained the model" in cli("evaluate", *flags).out


def test_empty_posts_do_not_match_empty_training_posts(train, evaluate, store):
    for split in ("train", "test"):
        for modality in ("image", "text"):
            path = store / split / f"{modality}.npy"
            vectors = np.load(path)
            vectors[:4] = 0
            np.save(path, vectors)
    train()
    assert {record["seen_posts"] for record in evaluate()} == {0}


def test_sweep_that_exceeds_memory_or_the_seed_limit_is_rejected(train):
    error = train("--seeds=0-99999", "--hidden_width=16384", "--shared_width=1024", fails=True)
    assert "GB of memory" in error
    assert "at most 100000" in train("--seeds=0-60000,70000-130000", fails=True)


def test_variant_without_validation_posts_is_skipped(train, evaluate, store):
    np.save(store / "dev/present.npy", np.array([[False, True]] * 40))
    assert "do not apply: image_only" in train("--variants=unisafe,image_only").err
    assert {record["variant"] for record in evaluate()} == {"unisafe"}
