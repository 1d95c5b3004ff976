"""Interrupted training resumes, and gives the same run as uninterrupted training."""

import errno
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import jax
import numpy as np
import pytest
from helpers import SMALL_MODEL_FLAGS, build_command_line

from unisafe_jax.jobs.loading import load_run
from unisafe_jax.training import executors, resume_checkpoints


@pytest.fixture
def train_resumably(train, monkeypatch):
    """The `train` fixture, with a resume checkpoint after every epoch."""
    monkeypatch.setattr(resume_checkpoints, "MIN_INTERVAL_SECONDS", 0)
    return partial(train, "--batch_size=8", "--seeds=0")


def assert_same_run(actual_path, expected_path):
    actual = load_run(actual_path).models.trained_variants["unisafe"].variables
    expected = load_run(expected_path).models.trained_variants["unisafe"].variables
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
    assert (actual_path / "history.csv").read_text() == (expected_path / "history.csv").read_text()


@pytest.mark.parametrize(
    ("executor", "flags", "failing_call"),
    [
        (executors.OnDeviceExecutor, ["--seeds=0,1", "--vmap_width=2"], 3),
        (executors.OnDeviceExecutor, ["--variants=image_only,unisafe"], 7),
        (executors.StreamingExecutor, ["--resident_mb=0.001"], 3),
    ],
)
def test_training_resumes_with_its_optimizer_state(
    train_resumably, interrupt, tmp_path, executor, flags, failing_call
):
    calls = interrupt(executor, "train_epoch", 0)
    train_resumably(*flags, name="reference")
    epoch_count = len(calls)
    interrupt(
        executor, "train_epoch", failing_call, OSError(errno.ENOSPC, "No space left on device")
    )
    assert "The same command resumes" in train_resumably(*flags, fails=True)
    train_resumably(*flags)
    assert len(calls) == 2 * epoch_count
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_unfinished_run_reports_changed_flags_and_data(
    train_resumably, cli, store, interrupt, tmp_path
):
    interrupt(executors.OnDeviceExecutor, "train_epoch", 2)
    train_resumably(fails=True)
    assert "unfinished" in cli("evaluate", f"--run={tmp_path / 'run'}", fails=True)
    assert "--dropout was '0.1', and is now '0.2'" in train_resumably("--dropout=0.2", fails=True)
    np.save(store / "train/labels.npy", np.load(store / "train/labels.npy")[::-1])
    assert "the split train changed" in train_resumably(fails=True)
    train_resumably("--overwrite")
    train_resumably(name="reference")
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_training_resumes_after_sigint_sigkill_and_write_failure(cli, store, tmp_path, monkeypatch):
    # With many seeds for each CPU, training continues after its first checkpoint on any machine.
    seeds = f"--seeds=0-{8 * os.cpu_count()}"
    flags = (f"--embeddings={store}", *SMALL_MODEL_FLAGS, "--epochs=400", "--batch_size=8", seeds)
    cli("train", *flags, f"--out={tmp_path / 'reference'}")
    command = build_command_line("train", *flags, f"--out={tmp_path / 'run'}")
    # These processes are killed, so they may read the shared compilation cache but not write it.
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "1e9")
    # If pytest runs in the background, SIGINT is ignored, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for signal_number, expected_status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        start_time = time.time()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while not any(
                path.stat().st_mtime > start_time
                for path in tmp_path.glob(".run.*/.unisafe-work/*.npz")
            ):
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(signal_number)
        assert process.returncode == expected_status
        assert not (tmp_path / "run").exists()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        log = process.stderr.read()
    assert "The same command resumes" in log
    assert "Traceback" not in log
    cli("train", *flags, f"--out={tmp_path / 'run'}")
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_truncated_compilation_cache_entry_is_replaced(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    program = "import launch.jax_setup as s; s.prepare_jax(); import jax; {}; jax.jit(abs)(1)"

    def run_and_get_stderr(statement):
        command = [sys.executable, "-c", program.format(statement)]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stderr

    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (100, 100))"
    assert b"Error writing persistent compilation cache" in run_and_get_stderr(limit)
    (entry,) = tmp_path.glob("unisafe-jax/*-cache")
    assert entry.stat().st_size == 100
    assert b"compilation cache" not in run_and_get_stderr("pass")
    assert entry.stat().st_size > 100
