import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn
from training_helpers import create_replica, initialize_state

from unisafe_jax.models.heads.unisafe import UniSafe
from unisafe_jax.models.layers import Dropout
from unisafe_jax.models.modality_dropout import drop_modalities
from unisafe_jax.models.registry import load_variants
from unisafe_jax.runs.metrics import compute_auroc, compute_binary_metrics
from unisafe_jax.store.features import create_features
from unisafe_jax.training.loop import Batch, Hyperparameters, StaticConfig, train_step


def test_unisafe_has_the_papers_parameter_count_and_pytorch_initialization():
    embeddings = np.zeros((1, 512), np.float32)
    leaves = jax.tree.leaves(
        UniSafe().init(jax.random.key(0), embeddings, embeddings, np.ones((1, 2), bool))
    )
    assert sum(leaf.size for leaf in leaves) == 2 * (513 * 512 + 513 * 256) + 257
    first_weight = next(leaf for leaf in leaves if leaf.shape == (512, 512))
    assert float(abs(first_weight).max()) == pytest.approx(512**-0.5, rel=1e-3)


@pytest.mark.parametrize("name", load_variants())
@pytest.mark.parametrize("fill_value", [np.nan, np.inf, 7.0])
def test_absent_embedding_affects_neither_logits_nor_gradients(name, fill_value):
    head = load_variants()[name].head(16, 8)
    image, text = np.random.default_rng(0).normal(size=(2, 3, 6)).astype(np.float32)
    present = np.array([[True, True], [True, False], [False, True]])
    variables = head.init(jax.random.key(0), image, text, present)

    def compute_logits(variables):
        logits, _ = head.apply(variables, image, text, present)
        return logits

    def compute_logits_and_gradients():
        logits, pullback = jax.vjp(compute_logits, variables)
        return jax.tree.leaves((logits, pullback(np.ones(3, np.float32))))

    expected_arrays = compute_logits_and_gradients()
    image[2] = fill_value
    text[1] = fill_value
    for expected, actual in zip(expected_arrays, compute_logits_and_gradients(), strict=True):
        np.testing.assert_array_equal(expected, actual)
        assert np.isfinite(expected).all()


@given(st.floats(0, 1))
def test_modality_dropout_follows_the_closed_form(rate):
    draws = (np.arange(10_000) + 0.5) / 10_000
    kept = drop_modalities(np.ones((10_000, 2), bool), draws, rate)
    assert kept.any(1).all()
    assert kept.all(1).mean() == pytest.approx((1 - rate) / (1 + rate), abs=1e-3)
    assert (~kept).mean(0) == pytest.approx(rate / (1 + rate), abs=1e-3)


@given(st.floats(0, 1), st.floats(0, 1, exclude_max=True))
def test_modality_dropout_keeps_the_only_modality_of_a_post(rate, draw):
    present = np.array([[True, False], [False, True], [False, False]])
    np.testing.assert_array_equal(drop_modalities(present, np.full(3, draw), rate), present)


@pytest.mark.parametrize("rate", [0.0, 0.1, 0.5])
def test_dropout_masks_are_uniform_and_independent(rate):
    dropout = Dropout(jax.numpy.float32(rate), jax.random.bits(jax.random.key(0), (2000,)))
    mask, next_layer_mask = (np.array(dropout.compute_keep_mask(512, layer)) for layer in (0, 1))
    assert mask.mean(1) == pytest.approx(1 - rate, abs=0.05)
    assert mask.mean(0).std() == pytest.approx((rate * (1 - rate) / 512) ** 0.5, rel=0.1)
    adjacent_units = mask[1:] & mask[:-1]
    adjacent_posts = mask[:, 1:] & mask[:, :-1]
    adjacent_layers = mask & next_layer_mask
    for both_kept in (adjacent_units, adjacent_posts, adjacent_layers):
        assert both_kept.mean() == pytest.approx((1 - rate) ** 2, abs=0.003)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(1, 3)), max_size=30))
def test_metrics_match_scikit_learn_with_ties(rows):
    logits, labels, weights = np.array([*rows, (0, 0, 1), (1, 1, 1)], float).T
    metrics = compute_binary_metrics(logits, labels)
    assert {key: metrics[key] for key in ("auroc", "accuracy", "macro_f1")} == pytest.approx(
        {
            "auroc": sklearn.roc_auc_score(labels, logits),
            "accuracy": sklearn.accuracy_score(labels, logits > 0),
            "macro_f1": sklearn.f1_score(labels, logits > 0, average="macro"),
        }
    )
    weighted = sklearn.roc_auc_score(labels, logits, sample_weight=weights)
    assert compute_auroc(logits, labels, weights) == pytest.approx(weighted)


def test_jitted_auroc_equals_numpy_auroc():
    rng = np.random.default_rng(0)
    arrays = rng.integers(0, 9, 500).astype(float), rng.integers(0, 2, 500), np.ones(500)
    assert float(jax.jit(compute_auroc)(*arrays)) == pytest.approx(compute_auroc(*arrays), abs=1e-6)


def test_interaction_head_is_initialized_from_prompts_and_training_row_mean():
    rng = np.random.default_rng(0)
    image, text, prompts = (rng.normal(size=(count, 6)).astype(np.float32) for count in (5, 5, 2))
    batch = jax.device_put(Batch(*create_features(image, text), np.zeros((5, 1))))
    replica = create_replica(Hyperparameters(0.1, 0.5, 0.1, 0, {"alone": 1.0}))
    config = StaticConfig(load_variants()["interaction"].head(8, 4), 5)
    state = initialize_state(config, replica, batch, [0, 2, 4], prompts)
    np.testing.assert_array_equal(state.variables["params"]["text_hidden"]["weight"][:2], prompts)
    centre = state.variables["inputs"]["image_centre"]
    np.testing.assert_allclose(centre[0], batch.image[::2].mean(0), atol=1e-3)
    updated_state, _ = train_step(
        config, state, replica, batch, Dropout(0.1, np.arange(5, dtype=np.uint32))
    )
    np.testing.assert_array_equal(updated_state.variables["inputs"]["image_centre"], centre)
