import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unisafe_jax.models.registry import load_variants
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.head_detector import HeadDetector, TrainedVariant
from unisafe_jax.store.features import create_features

WIDTHS = (6, 5)


@pytest.fixture(scope="module", params=["unisafe", "interaction", "imputed_fusion", "text_only"])
def model(request):
    definition = load_variants()[request.param]
    settings = {"hidden_width": 8, "shared_width": 4}
    rng = np.random.default_rng(0)
    shapes = definition.create_head(settings).compute_variable_shapes(WIDTHS)
    variables = jax.tree.map(lambda leaf: np.float32(rng.normal(size=(2, *leaf.shape))), shapes)
    return TrainedVariant(definition, settings, [0, 1], [1, 1], variables)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), max_size=5))
def test_regime_logits_match_direct_head_calls(model, present):
    rng = np.random.default_rng(1)
    vectors = (rng.normal(size=(len(present), width)) for width in WIDTHS)
    posts = create_features(*vectors, np.reshape(present, (-1, 2)))
    detector = HeadDetector("", [model], WIDTHS)
    second = jax.tree.map(lambda stack: stack[1], model.variables)
    for regime, logits in zip(
        REGIMES, detector.compute_fold_logits(posts, [*REGIMES]), strict=True
    ):
        seen = detector.mask_modalities(posts, regime)
        with jax.default_matmul_precision("highest"):
            plain = model.head.apply(second, *seen)[0]
        expected = np.where(seen.present.any(1), plain, np.nan)
        np.testing.assert_allclose(logits[1, 0], expected, rtol=1e-4, atol=1e-4)
