"""Metrics when modalities are removed at random: the paper's Figure 4, and --missing_rate.

A post's logit depends only on its regime, so these functions index the logits of the three regimes
and run no model. Shapes: S seeds and N posts.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.evaluation.scores import SplitLogits
from unisafe_jax.models.modality_dropout import drop_modalities
from unisafe_jax.records import Record
from unisafe_jax.runs.detector import REGIMES, get_regime_indices
from unisafe_jax.runs.metrics import compute_auroc

CURVE_MISSING_RATES = np.linspace(0, 1, 11)
# For each value of `missing`, the fraction of the affected posts that lose the image.
_IMAGE_FRACTIONS = {"image": 1, "text": 0, "either": 0.5}
_IMAGE_REGIME_INDEX = list(REGIMES).index("image")
_TEXT_REGIME_INDEX = list(REGIMES).index("text")
_MAX_DRAWS = 20
_TARGET_DRAWN_POSTS = 200_000


class _ModelLogits(NamedTuple):
    """The logits (3, N) in each regime of one seed, or of the ensemble if `seed` is None."""

    variant: str
    seed: int | None
    logits: np.ndarray


def compute_draw_count(post_count: int) -> int:
    """Returns how many random masks to average. Their variance falls as `post_count` grows."""
    return min(_MAX_DRAWS, math.ceil(_TARGET_DRAWN_POSTS / post_count))


def compute_missing_rate_curves(scores: SplitLogits) -> dict[str, np.ndarray]:
    """Returns the AUROC (rates, S) at CURVE_MISSING_RATES, for each variant with all regimes."""
    rows = np.flatnonzero(scores.present.any(1))
    labels = scores.labels[rows]
    weights = np.ones(len(rows))
    stacked_logits = _stack_regime_logits(scores)
    shape = (len(CURVE_MISSING_RATES), len(scores.seeds))
    auroc_sums = {variant: np.zeros(shape) for variant in stacked_logits}
    rng = np.random.default_rng(0)
    draw_count = compute_draw_count(len(scores.labels))
    for _ in range(draw_count):
        # All rates and variants share these numbers, so the curves are paired.
        uniforms = rng.random(len(rows))
        for rate_index, rate in enumerate(CURVE_MISSING_RATES):
            present = drop_modalities(scores.present[rows], uniforms, rate)
            regime_indices = get_regime_indices(present)
            for variant, logits in stacked_logits.items():
                auroc_sums[variant][rate_index] += [
                    compute_auroc(seed_logits[regime_indices, rows], labels, weights)
                    for seed_logits in logits
                ]
    return {variant: auroc_sum / draw_count for variant, auroc_sum in auroc_sums.items()}


def compute_missing_rate_records(scores: SplitLogits, rates: Sequence[float]) -> Iterator[Record]:
    """Yields the metrics when an exact fraction of the posts with both modalities lose one.

    Args:
        scores: The main label's logits.
        rates: The fractions. For each, the posts lose the `image`, the `text`, or `either`, which
            is half of each.

    Yields:
        A record for each rate, missing modality, variant and seed. Its metrics are means over
        random masks that all variants share.

    Raises:
        UserError: If no post has both modalities, or no variant supports all regimes.
    """
    models = _list_model_logits(scores)
    rows = np.flatnonzero(scores.present.any(1))
    labels = scores.labels[rows]
    if not models or not scores.present.all(1).any():
        raise UserError(
            "--missing_rate needs posts with both modalities, and a variant that can score either "
            "modality alone, such as unisafe."
        )
    for rate, missing in itertools.product(rates, _IMAGE_FRACTIONS):
        draws = _sample_regime_indices(scores.present[rows], rate, _IMAGE_FRACTIONS[missing])
        for variant, seed, logits in models:
            draw_metrics = [
                scores.task.compute_seed_metrics(logits[regime_indices, rows], labels)
                for regime_indices in draws
            ]
            mean_metrics = {
                name: float(np.mean([metrics[name] for metrics in draw_metrics]))
                for name in draw_metrics[0]
            }
            record = scores.create_record(variant, seed, "both", mean_metrics, len(labels))
            yield record | {"missing_rate": rate, "missing": missing}


def _stack_regime_logits(scores: SplitLogits) -> dict[str, np.ndarray]:
    """Returns the logits (S, 3, N) of each variant that has all regimes."""
    return {
        variant: np.stack([logits_by_regime[regime] for regime in REGIMES], 1)
        for variant, logits_by_regime in scores.logits.items()
        if len(logits_by_regime) == len(REGIMES)
    }


def _list_model_logits(scores: SplitLogits) -> list[_ModelLogits]:
    """Returns each seed of each variant that has all regimes, and then the served ensemble."""
    stacked_logits = _stack_regime_logits(scores)
    models = [
        _ModelLogits(variant, seed, seed_logits)
        for variant, logits in stacked_logits.items()
        for seed, seed_logits in zip(scores.seeds, logits, strict=True)
    ]
    if scores.served in stacked_logits:
        ensemble_logits = np.full((len(REGIMES), len(scores.labels)), np.nan)
        for regime_index, regime in enumerate(REGIMES):
            ensemble = scores.ensemble[regime]
            ensemble_logits[regime_index, ensemble.is_scored] = ensemble.calibrated
        models.append(_ModelLogits(scores.served, None, ensemble_logits))
    return models


def _sample_regime_indices(present: np.ndarray, rate: float, image_fraction: float) -> np.ndarray:
    """Returns each post's regime index (draws, N) after random removals from `present` (N, 2)."""
    complete_rows = np.flatnonzero(present.all(1))
    affected_count = round(rate * len(complete_rows))
    missing_image_count = int(affected_count * image_fraction)
    draws = np.tile(get_regime_indices(present), (compute_draw_count(len(present)), 1))
    rng = np.random.default_rng(0)
    for regime_indices in draws:
        affected_rows = rng.permutation(complete_rows)[:affected_count]
        regime_indices[affected_rows[:missing_image_count]] = _TEXT_REGIME_INDEX
        regime_indices[affected_rows[missing_image_count:]] = _IMAGE_REGIME_INDEX
    return draws
