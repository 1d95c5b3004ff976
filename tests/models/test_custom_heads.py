"""Custom heads and losses from a --heads file."""

import sys

import jax
import numpy as np
import pandas as pd
import pytest
from training_helpers import create_replica, initialize_state

import unisafe_jax
from unisafe_jax.errors import UserError
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.models.layers import Dropout
from unisafe_jax.models.registry import load_variants
from unisafe_jax.training import loop

HEADS_SOURCE = """
import flax.linen as nn
import jax.numpy as jnp
from unisafe_jax.models.head import Head, Variant

class Mine(Head):
    loss_weights = {"small": 0.0}

    def forward(self, image, text, present, dropout):
        scale = self.variable("constants", "scale", jnp.ones, ()).value
        x = nn.BatchNorm(use_running_average=dropout is None, momentum=0.5)(present[:, None] * 1.0)
        x = jnp.concatenate([image * scale, text, 0 * x[:, 0]], 1)
        x = nn.Dropout(0.1, deterministic=dropout is None)(x)
        logits = nn.Dense(1)(x)[:, 0]
        return logits, {"logits": logits}

    def loss_terms(self, extras, targets):
        return {"small": targets.mean(extras["logits"] ** 2)}

VARIANTS = {"mine": Variant("Mine, at $1 or $2", Mine, {"modality_dropout": 0})}
"""


@pytest.fixture
def train_custom(train, tmp_path):
    """Writes `source` to mine.py, and trains a run with it as --heads."""

    def train_run(source, *flags, fails=False):
        heads_file = tmp_path / "mine.py"
        heads_file.write_text(source)
        default_flags = (f"--heads={heads_file}", "--learning_rate=0.1", "--seeds=0,1")
        return train(*default_flags, *flags, fails=fails)

    return train_run


@pytest.mark.parametrize("flags", [(), ("--folds=2", "--vmap_width=4", "--resident_mb=0.001")])
def test_flax_layers_train_and_optimizer_updates_only_params(train_custom, tmp_path, flags):
    train_custom(HEADS_SOURCE, "--preset=paper", "--weight_decay=0.5", *flags)
    variables = (
        load_run(tmp_path / "run", tmp_path / "mine.py").models.trained_variants["mine"].variables
    )
    np.testing.assert_array_equal(variables["constants"]["scale"], 1)
    # Every post has both modalities, so only padding could keep this mean far from 1.
    assert variables["batch_stats"]["BatchNorm_0"]["mean"].min() > 0.85
    assert unisafe_jax.evaluate(tmp_path / "run", heads=tmp_path / "mine.py")[0]["auroc"] > 0.75


def test_custom_loss_weight_is_swept_and_saved(train_custom, cli, tmp_path):
    assert (
        "small_weight"
        in train_custom(HEADS_SOURCE, "--small_weight=0,100", "--variants=mine,unisafe").out
    )
    history = pd.read_csv(tmp_path / "run/history.csv").query("variant == 'mine'")
    losses = history.groupby("small_weight").train_loss.mean()
    assert losses[100] > losses[0] + 0.1
    assert "--small_weight=0.0,100.0" in (tmp_path / "run/train.flags").read_text()
    cli("report", f"--run={tmp_path / 'run'}", f"--heads={tmp_path / 'mine.py'}", "--splits=test")
    assert "Mine, at" in (tmp_path / "run-report/test/table2.csv").read_text()
    assert "--overwrite" in train_custom(
        HEADS_SOURCE, "--small_weight=1", "--variants=mine,unisafe", fails=True
    )


def test_head_can_override_the_main_loss(train_custom, tmp_path):
    reversed_loss = (
        "    def loss(self, logits, targets):\n        return targets.cross_entropy(-logits)\n"
    )
    train_custom(HEADS_SOURCE.replace("    def loss_terms", f"{reversed_loss}    def loss_terms"))
    assert pd.read_csv(tmp_path / "run/history.csv").dev_auroc.iloc[-1] < 0.3


def test_loading_requires_heads_flag_and_detects_changed_head(train_custom, cli, tmp_path):
    train_custom(HEADS_SOURCE)
    assert "up to date" in train_custom(HEADS_SOURCE).err
    assert "--overwrite" in train_custom(HEADS_SOURCE.replace("0.1", "0.2"), fails=True)
    (tmp_path / "mine.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{HEADS_SOURCE}"
    )
    for command in ("evaluate", "report", "logits"):
        assert "Pass --heads=mine.py" in cli(command, f"--run={tmp_path / 'run'}", fails=True)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "mine.py").write_text(HEADS_SOURCE.replace("Dense(1)", "Dense(2)"))
    flags = (f"--run={tmp_path / 'run'}", f"--heads={tmp_path / 'mine.py'}")
    assert "have the shapes" in cli("evaluate", *flags, fails=True)
    (tmp_path / "mine.py").write_text(HEADS_SOURCE.replace("image * scale", "-image * scale"))
    assert "no longer the head" in cli("evaluate", *flags, fails=True)
    (tmp_path / "mine.py").write_text(f"{HEADS_SOURCE}# A harmless edit.")
    assert cli("evaluate", *flags, "--format=jsonl").lines


def test_heads_file_can_import_sibling_modules(train_custom, tmp_path):
    (tmp_path / "my_constants.py").write_text("RATE = 0.1")
    assert (
        "mine"
        in train_custom("from my_constants import RATE" + HEADS_SOURCE.replace("0.1", "RATE")).out
    )


def test_sys_path_is_restored_when_heads_file_raises(tmp_path):
    (tmp_path / "mine.py").write_text("import sys\nsys.path.append('added')\nraise ValueError")
    expected = sys.path.copy()
    with pytest.raises(UserError, match="line 3"):
        load_variants(tmp_path / "mine.py")
    assert sys.path == expected


def test_heads_with_the_same_class_name_are_trained_separately(train_custom, tmp_path):
    first = HEADS_SOURCE.replace('VARIANTS = {"mine"', 'FIRST = {"first"')
    train_custom(
        first + HEADS_SOURCE.replace("image * scale", "-image * scale") + "VARIANTS |= FIRST"
    )
    losses = pd.read_csv(tmp_path / "run/history.csv").groupby("variant").train_loss.mean()
    assert losses["first"] != losses["mine"]


def test_batch_of_only_padding_does_not_change_variables(tmp_path):
    (tmp_path / "mine.py").write_text(HEADS_SOURCE)
    config = loop.StaticConfig(load_variants(tmp_path / "mine.py")["mine"].head(), 4)
    batch = loop.Batch(*np.ones((2, 4, 3), np.float32), np.zeros((4, 2), bool), np.zeros((4, 1)))
    replica = create_replica(loop.Hyperparameters(0.1, 0.0, 0.1, 0.0, {"small": 0.0}))
    state = initialize_state(config, replica, batch)
    updated_state, _ = loop.train_step(
        config, state, replica, batch, Dropout(0.1, np.arange(4, dtype=np.uint32))
    )
    jax.tree.map(np.testing.assert_array_equal, updated_state.variables, state.variables)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("deterministic=dropout is None", "deterministic=False", "deterministic=dropout is None"),
        ("average=dropout is None", "average=False", "line 11: mine does not work"),
        ("(x)[:, 0]", "(x)", "one logit per post"),
        ("(x)[:, 0]", "(x - x.mean(0)[None])[:, 0]", "must not depend on another post"),
        ('return {"small"', 'return {"other"', "loss_terms has ['other']"),
        ("import flax.linen", "import flux.linen", "mine.py, line 2: it could not be run"),
        ("modality_dropout", "modality_droput", "mine fixes modality_droput"),
        ('"small"', '"align"', "Rename the term"),
        (', {"logits": logits}', "", "return logits, {}"),
        ("VARIANTS", "OTHERS", "must define VARIANTS"),
        ('{"mine"', '{"unisafe"', "Rename them"),
    ],
)
def test_invalid_heads_file_raises_user_error(train_custom, old, new, message):
    assert message in train_custom(HEADS_SOURCE.replace(old, new), fails=True)
