"""UniSafe, its loss and its optimiser against a plain PyTorch version of the paper."""

from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training_helpers import create_replica, initialize_state

from unisafe_jax.models.heads.unisafe import UniSafe
from unisafe_jax.models.layers import Dropout
from unisafe_jax.training import loop
from unisafe_jax.training.loop import Batch, Hyperparameters, StaticConfig
from unisafe_jax.training.sparse_projection import has_margins

HYPERPARAMETERS = Hyperparameters(1e-3, 0.01, 0.1, 0.3, {"align": 0.1})
REPLICA = create_replica(HYPERPARAMETERS)
HIDDEN, SHARED = 64, 32


class Reference(nn.Module):
    def __init__(self, params):
        super().__init__()
        self.layers = nn.ModuleDict()
        for name, layer in get_linear_layers(params).items():
            self.layers[name] = nn.Linear(*layer["weight"].shape[::-1])
            self.layers[name].load_state_dict({k: to_tensor(v) for k, v in layer.items()})

    def forward(self, image, text, present, keep):
        z = [
            self.layers[f"{name}_second"](F.gelu(self.layers[f"{name}_first"](x)) * kept / 0.9)
            for name, x, kept in zip(("image", "text"), (image, text), keep, strict=True)
        ]
        centroid = (z[0] * present[:, :1] + z[1] * present[:, 1:]) / present.sum(1, keepdim=True)
        return self.layers["classifier"](centroid)[:, 0], (z[0] - z[1]).square()


def to_tensor(array):
    return torch.tensor(np.array(array))


def get_linear_layers(params):
    tree = params["params"]
    towers = {f"{m}_{n}": tree[m][n] for m in ("image", "text") for n in ("first", "second")}
    return towers | {"classifier": tree["classifier"]}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("use_sparse_projection", [False, True])
def test_logits_loss_gradients_and_step_match_pytorch(reduction, use_sparse_projection):
    rng = np.random.default_rng(0)
    image, text = (rng.normal(size=(600, width)).astype(np.float32) for width in (48, 40))
    train = Batch(
        image, text, np.ones((600, 2), bool), rng.integers(0, 2, (600, 1)).astype(np.float32)
    )
    train = jax.device_put(train)
    config = StaticConfig(
        UniSafe(HIDDEN, SHARED, reduction), 512, "row", "highest", use_sparse_projection
    )
    state = initialize_state(config, REPLICA, train)
    rows = np.r_[np.arange(480), np.full(32, -1)]
    batch, dropout = loop.draw_batch(
        config, train, jax.numpy.array(rows), jax.random.key(0), HYPERPARAMETERS
    )
    assert has_margins(batch.present, 96)
    with jax.default_matmul_precision("highest"):
        logits, _ = config.head.apply(state.variables, *batch[:3], dropout)
        grads, _ = jax.grad(loop.compute_loss, 1, has_aux=True)(
            config, state.variables, REPLICA, batch, dropout
        )
        stepped, loss = loop.train_step(config, state, REPLICA, batch, dropout)

    is_post = np.array(batch.present.any(1))
    model = Reference(state.variables)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    image, text, present, labels = (to_tensor(array)[is_post] for array in batch)
    keep = [to_tensor(dropout.compute_keep_mask(HIDDEN, layer).T)[is_post] for layer in (0, 1)]
    expected_logits, squares = model(image, text, present, keep)
    alignment = getattr(squares[present.all(1)], reduction)(1).mean()
    expected_loss = (
        F.binary_cross_entropy_with_logits(expected_logits, labels[:, 0]) + 0.1 * alignment
    )
    expected_loss.backward()
    optimizer.step()

    assert is_post.sum() == 480
    np.testing.assert_allclose(logits[is_post], expected_logits.detach(), atol=1e-6)
    np.testing.assert_allclose(loss, expected_loss.item(), rtol=1e-5)
    for name, layer in model.layers.items():
        for kind, parameter in layer.named_parameters():
            np.testing.assert_allclose(
                get_linear_layers(grads)[name][kind], parameter.grad, atol=1e-6
            )
            # Adam's first moment shows the gradient that the step itself used.
            moment = get_linear_layers({"params": stepped.optimizer_state[0].mu})[name][kind]
            np.testing.assert_allclose(moment, 0.1 * parameter.grad, atol=1e-7)
            after = get_linear_layers(stepped.variables)[name][kind]
            np.testing.assert_allclose(after, parameter.detach(), atol=2e-5)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_bfloat16_gradients_are_within_one_percent_of_float32(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    image, text = rng.normal(size=(2, 300, 96)).astype(np.float32)
    batch = Batch(image, text, np.ones((300, 2), bool), (image[:, :1] > 0).astype(np.float32))
    dropout = Dropout(0.1, np.arange(300, dtype=np.uint32))
    moments = []
    for precision in ("float32", "bfloat16"):
        config = StaticConfig(UniSafe(128, 64), 300, precision=precision)
        state = initialize_state(config, REPLICA, batch)
        stepped, _ = jax.jit(partial(loop.train_step, config))(state, REPLICA, batch, dropout)
        moments.append(jax.tree.leaves(stepped.optimizer_state[0].mu))
    errors = [np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in zip(*moments, strict=True)]
    assert 1e-5 < max(errors) < 1e-2
