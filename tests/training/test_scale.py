"""The code paths for large inputs give the same results as those for small inputs."""

import os
import subprocess

import numpy as np
import pytest
from helpers import SMALL_MODEL_FLAGS, build_command_line

from unisafe_jax.evaluation import bootstrap
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.store import split
from unisafe_jax.training import executors


def assert_same_scores(first, second):
    a, b = load_run(first), load_run(second)
    for name, model in a.models.trained_variants.items():
        assert model.best_epochs == b.models.trained_variants[name].best_epochs
        np.testing.assert_allclose(
            a.main_task.calibrations[name][0].logits,
            b.main_task.calibrations[name][0].logits,
            atol=2e-3,
        )


@pytest.mark.parametrize(
    "flags",
    [("--variants=unisafe,text_only",), ("--variants=interaction", "--folds=2", "--vmap_width=2")],
)
def test_streaming_executor_matches_on_device_executor(cli, store, tmp_path, monkeypatch, flags):
    np.save(store / "train/present.npy", np.random.default_rng(0).random((100, 2)) < 0.8)
    common = (
        f"--embeddings={store}",
        *SMALL_MODEL_FLAGS,
        "--learning_rate=0.01",
        "--seeds=0,1",
        *flags,
    )
    cli("train", *common, f"--out={tmp_path / 'resident'}")
    monkeypatch.setattr(executors, "STREAMING_BLOCK_ROWS", 64)
    monkeypatch.setattr(split, "ROWS_IN_MEMORY", 33)
    log = cli("train", *common, f"--out={tmp_path / 'streamed'}", "--resident_mb=0.001").err
    assert "stream from disk" in log
    assert_same_scores(tmp_path / "resident", tmp_path / "streamed")


@pytest.mark.parametrize("flags", [(), ("--resident_mb=0.001", "--vmap_width=2")])
def test_uneven_sharding_matches_a_single_device(cli, store, tmp_path, flags):
    common = (f"--embeddings={store}", *SMALL_MODEL_FLAGS, "--learning_rate=0.01", "--seeds=0-4")
    cli("train", *common, f"--out={tmp_path / 'one'}")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    command = build_command_line("train", *common, *flags, f"--out={tmp_path / 'three'}")
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "on 3 devices" in result.stderr
    assert_same_scores(tmp_path / "one", tmp_path / "three")


def test_blockwise_predict_matches_evaluate(cli, meme_run, evaluated, monkeypatch):
    monkeypatch.setattr(split, "ROWS_IN_MEMORY", 7)
    lines = cli("predict", f"--run={meme_run}", "--split=test").lines
    assert [line["id"] for line in lines] == [f"{n:05}" for n in range(141, 201)]
    np.testing.assert_allclose([n["probability"] for n in lines], evaluated["both"], atol=1e-5)


def test_analytic_intervals_match_bootstrap_intervals(monkeypatch):
    rng = np.random.default_rng(0)
    labels = (rng.random(3000) < 0.2).astype(int)
    first = (labels + rng.normal(size=3000) + 0.3 * rng.normal(size=(2, 3000))).round(1)
    second = np.where(np.arange(3000) % 9, first + 0.5 * rng.normal(size=3000), np.nan)
    intervals = []
    for limit in (3000, 0):
        monkeypatch.setattr(bootstrap, "MAX_RESAMPLED_POSTS", limit)
        estimates = bootstrap.compute_bootstrap_aurocs({"a": first, "b": second}, labels)
        intervals.append(
            [e.interval for e in (estimates["a"], estimates["b"], estimates["a"] - estimates["b"])]
        )
    np.testing.assert_allclose(*intervals, atol=0.003)
