import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import create_replica, load_datasets

import unisafe_jax
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.models.heads.unisafe import UniSafe
from unisafe_jax.runs import head_detector
from unisafe_jax.training import executors, loop, resume_checkpoints, runner, scheduler
from unisafe_jax.training.dataset import build_training_data
from unisafe_jax.training.loop import FoldIndices, Hyperparameters, StaticConfig
from unisafe_jax.training.scheduler import TrainingProgram

HYPERPARAMETERS = Hyperparameters(1e-2, 0.01, 0.1, 0.3, {"align": 0.1})
CONFIG = StaticConfig(UniSafe(16, 8), 32)
REPLICAS = [create_replica(HYPERPARAMETERS, seed) for seed in range(5)]
GRID = ("--learning_rate=0.001,0.01,0.03", "--modality_dropout=0,0.3", "--weight_decay=0,0.1")


@pytest.fixture
def data(store):
    """Rows 0 to 99 train, and rows 100 to 139 validate."""
    data = build_training_data(load_datasets(store), reads=(True, True))
    return data._replace(rows=data.rows.select_rows(np.arange(140)))


def train_replicas(data, replicas=REPLICAS, vmap_width=0, config=CONFIG, epoch_count=4):
    program = TrainingProgram("test", config, data, epoch_count, vmap_width=vmap_width)
    return list(scheduler.train_replicas(program, replicas))


def assert_same(a, b):
    tolerance = 1e-5 if jax.default_backend() == "cpu" else 5e-3
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=tolerance), a, b)


@pytest.mark.parametrize("width", [0, 2, 5])
def test_replica_result_is_independent_of_chunk_size(data, width):
    results = train_replicas(data, vmap_width=width)
    assert len(results) == 5
    for seed in (1, 4):
        (single,) = train_replicas(data, [REPLICAS[seed]])
        assert_same(single, results[seed])
    assert results[0].metrics.train_loss[0] != results[1].metrics.train_loss[0]


@pytest.mark.parametrize("rate", [0.0, 0.25, 0.5])
def test_sparse_projection_matches_dense_projection(data, rate):
    train_rows = np.tile(data.folds.train_rows, 7)
    data = data._replace(folds=data.folds._replace(train_rows=np.sort(train_rows)))
    replicas = [
        create_replica(HYPERPARAMETERS._replace(modality_dropout=rate), seed) for seed in (0, 1)
    ]
    config = StaticConfig(UniSafe(16, 8), 256)
    assert_same(*(train_replicas(data, replicas, width, config, 2) for width in (1, 2)))


def test_sweep_larger_than_device_memory_is_chunked(data, monkeypatch):
    class SmallDevice:
        def memory_stats(self):
            return {"bytes_limit": 500_000, "bytes_in_use": 0}

    expected = train_replicas(data, vmap_width=5)
    monkeypatch.setattr(scheduler, "_get_device", lambda: SmallDevice())
    monkeypatch.setattr(SmallDevice, "platform", "gpu", raising=False)
    program = TrainingProgram("test", CONFIG, data, 4)
    assert 1 < scheduler._choose_replicas_per_device(program, is_streaming=False) < 5
    assert_same(train_replicas(data), expected)


@pytest.mark.parametrize("capacity", [2, 1, 0.5, 0])
def test_out_of_memory_retries_with_smaller_chunks(data, monkeypatch, capacity):
    """`capacity` is in replicas beside resident data. At 0.5, only streaming fits."""
    expected = train_replicas(data)
    train = runner.Runner.train_replicas

    def train_with_limited_memory(self, replicas, checkpoint):
        required = (
            self.executor.sharding.chunk_size
            if isinstance(self.executor, executors.OnDeviceExecutor)
            else 0.5
        )
        if required > capacity and replicas[-1].seed > 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return train(self, replicas, checkpoint)

    monkeypatch.setattr(runner.Runner, "train_replicas", train_with_limited_memory)
    if capacity:
        assert_same(train_replicas(data, vmap_width=5), expected)
    else:
        with pytest.raises(OSError, match="Out of device memory with one replica"):
            train_replicas(data, vmap_width=5)


def test_sharded_variables_give_the_same_logits(train, tmp_path, monkeypatch):
    train("--seeds=0-4")
    expected = unisafe_jax.logits(tmp_path / "run")
    monkeypatch.setattr(head_detector, "_MAX_SHARD_BYTES", 5000)
    assert len(load_run(tmp_path / "run").models.create_detector("unisafe")._routes[0][-1]) == 3
    assert_same(
        *([n["logit"] for n in ns] for ns in (unisafe_jax.logits(tmp_path / "run"), expected))
    )


def test_resume_checkpoint_is_saved_only_when_training_time_exceeds_save_time(
    tmp_path, monkeypatch
):
    clock = [0.0]
    monkeypatch.setattr(resume_checkpoints.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(resume_checkpoints, "_DEFAULT_DISK_BYTES_PER_SECOND", 8)
    checkpoint, state = resume_checkpoints.ResumeCheckpoint(tmp_path, "", []), [np.zeros(1)]
    for save, early_time in (
        (checkpoint.save_result_if_due, 9),
        (checkpoint.save_state_if_due, 60),
    ):
        for clock[0], is_saved in ((early_time, False), (early_time + 2, True)):
            save(state)
            assert bool(checkpoint.load_tree(state)) == is_saved
        next(tmp_path.iterdir()).unlink()


def test_each_epoch_uses_every_row_once(data):
    """At a learning rate of 0, the epoch's loss is the loss of all 100 posts, the last 4 too."""
    replica = create_replica(Hyperparameters(0.0, 0.0, 0.0, 0.0, {"align": 0.0}))
    folds = FoldIndices(train_rows=data.folds.train_rows, validation_rows=data.folds.train_rows)
    (result,) = train_replicas(data._replace(folds=folds), [replica])
    np.testing.assert_allclose(result.metrics.train_loss, result.metrics.validation_loss, rtol=1e-5)


@pytest.mark.parametrize("mask_per", ["row", "batch"])
def test_modality_masks_vary_by_key_and_never_add_a_modality(data, mask_per):
    rows = data.rows.select_rows(np.arange(100))
    train = jax.device_put(rows._replace(present=np.c_[np.arange(100) > 9, np.ones(100, bool)]))
    train = train._replace(labels=jax.numpy.arange(100))
    program, counts = StaticConfig(UniSafe(), 100, mask_per), []
    for key in jax.random.split(jax.random.key(0), 12):
        batch, _ = loop.draw_batch(program, train, jax.numpy.arange(100), key, HYPERPARAMETERS)
        assert (batch.present[batch.labels < 10] == np.array([[False, True]])).all()
        counts.append(
            len(np.unique(batch.present[batch.labels >= 10], axis=0))
            + int(batch.present.sum()) * 10
        )
    assert {count % 10 for count in counts} == {3 if mask_per == "row" else 1}
    assert len(set(counts)) > 1


@pytest.mark.parametrize("width", [0, 36])
def test_grid_compiles_once_and_best_point_matches_a_single_run(train, tmp_path, caplog, width):
    executors._jit_for_chunk.cache_clear()
    with jax.log_compiles():
        ranking = train(*GRID, f"--vmap_width={width}", name="grid").out.splitlines()
    assert sum(m.startswith("Compiling jit(train_epoch)") for m in caplog.messages) == 1
    scores = [float(line.split()[5]) for line in ranking[1:13]]
    assert scores == sorted(scores, reverse=True)

    best = load_run(tmp_path / "grid").models.trained_variants["unisafe"]
    train(*(f"--{name}={value}" for name, value in best.settings.items()), name="alone")
    assert_same(
        load_run(tmp_path / "alone").models.trained_variants["unisafe"].variables, best.variables
    )
    history = pd.read_csv(tmp_path / "grid/history.csv")
    assert len(history) == 12 * 3 * 4
    settings = ["learning_rate", "modality_dropout", "weight_decay"]
    means = history.groupby([*settings, "seed"]).dev_auroc.max().groupby(settings).mean()
    assert means[tuple(best.settings[name] for name in settings)] == means.max()


def test_tensorboard_events_match_history_for_each_hidden_width(train, tmp_path):
    train("--hidden_width=16,8", "--seeds=5")
    history = pd.read_csv(tmp_path / "run/history.csv")
    for width in (16, 8):
        events = EventAccumulator(
            str(tmp_path / f"run/tensorboard/unisafe,hidden_width={width}/seed=5")
        )
        values = [event.value for event in events.Reload().Scalars("dev_auroc")]
        assert values == pytest.approx(history[history.hidden_width == width].dev_auroc.tolist())


def test_diverged_point_ranks_last_or_raises_if_it_is_the_only_one(train, tmp_path):
    assert "diverged" in train("--learning_rate=1e30,0.01", name="grid").out.splitlines()[2]
    assert "NaN or infinite" in train("--learning_rate=1e30", fails=True, name="alone")
    assert not (tmp_path / "alone").exists()


@pytest.mark.gpu
def test_gpu_run_gives_the_same_metrics_on_a_cpu(train, cli, tmp_path, monkeypatch):
    if jax.default_backend() != "gpu":
        pytest.skip("no GPU")
    train()
    on_gpu = cli("evaluate", f"--run={tmp_path / 'run'}").out
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "launch.evaluate", f"--run={tmp_path / 'run'}"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == on_gpu
