"""Implements Detector for trained Flax heads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.models.head import Head, Variables, Variant
from unisafe_jax.models.inference import compute_pattern_logits
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.runs.detector import REGIMES, Detector, get_regime_indices
from unisafe_jax.store.features import Features

# Posts are padded to one of two batch sizes, so that two compilations serve any number of posts.
_SMALL_BATCH_SIZE = 8
_LARGE_BATCH_SIZE = 256
# Larger stacks of variables stay on the host, and are transferred in shards of this size.
_MAX_SHARD_BYTES = 2**30


@dataclass(frozen=True)
class TrainedVariant:
    """A variant's best grid point, with one model for each seed and fold.

    Attributes:
        definition: The variant's head class and title.
        settings: The grid point's hyperparameters, by flag name.
        seeds: The S seeds.
        best_epochs: The selected epoch of each of the S * F models.
        variables: Host arrays with a first axis of S * F models, by seed and then by fold.
    """

    definition: Variant
    settings: Mapping[str, float]
    seeds: Sequence[int]
    best_epochs: list[int]
    variables: Variables

    @property
    def head(self) -> Head:
        return self.definition.create_head(self.settings)


class _Route(NamedTuple):
    """A head, the modality patterns that it scores, and its variables in shards."""

    head: Head
    patterns: tuple[tuple[bool, bool], ...]
    variable_shards: list[Variables]


class HeadDetector(Detector):
    """Scores posts with the ensemble of a trained variant.

    Args:
        title: The name that tables show.
        models: One variant for all modality patterns, or one for each entry of REGIMES.
        widths: The image and text embedding widths of the training posts.
    """

    def __init__(self, title: str, models: Sequence[TrainedVariant], widths: Sequence[int]) -> None:
        super().__init__(title, models[0].seeds, models[0].head.reads, widths)
        self.logit_shape = models[0].head.logit_shape
        self._model_count = len(models[0].best_epochs)
        pattern_groups = split_into_chunks(tuple(REGIMES.values()), len(REGIMES) // len(models))
        self._routes = [
            _Route(model.head, patterns, _shard_variables(model.variables))
            for model, patterns in zip(models, pattern_groups, strict=True)
        ]

    def compute_fold_logits(self, posts: Features, regimes: Sequence[str]) -> list[np.ndarray]:
        pattern_logits = self._compute_pattern_logits(self.mask_modalities(posts))
        regime_logits = []
        for regime in regimes:
            patterns = get_regime_indices(self.mask_modalities(posts, regime).present)
            logits = pattern_logits[:, np.arange(len(patterns)), patterns].astype(float)
            logits[:, patterns < 0] = np.nan
            regime_logits.append(np.stack(np.split(logits, len(self.seeds))))
        return regime_logits

    def compute_projections(self, posts: Features) -> np.ndarray | None:
        """Uses the first model, if its extras `image` and `text` both have the shape (D, N)."""
        route = self._routes[0]
        variables = jax.tree.map(lambda stack: stack[0], route.variable_shards[0])
        _, extras = jax.jit(route.head.apply)(variables, *posts)
        shapes = {np.shape(extras.get(name)) for name in MODALITIES}
        if len(shapes) > 1 or shapes.pop()[1:] != (len(posts.present),):
            return None
        return np.stack([np.asarray(extras[name]).T for name in MODALITIES], 1)

    def _compute_pattern_logits(self, posts: Features) -> np.ndarray:
        """Returns logits (models, N, 3), for each modality pattern in the order of REGIMES."""
        if not len(posts.present):
            return np.empty((self._model_count, 0, len(REGIMES), *self.logit_shape))
        route_logits = [
            np.vstack([_score_shard(route, shard, posts) for shard in route.variable_shards])
            for route in self._routes
        ]
        return np.concatenate(route_logits, 2)


def _score_shard(route: _Route, variables: Variables, posts: Features) -> np.ndarray:
    """Returns logits (models in the shard, N, patterns of the route)."""
    post_count = len(posts.present)
    batch_size = _LARGE_BATCH_SIZE if post_count > 4 * _SMALL_BATCH_SIZE else _SMALL_BATCH_SIZE
    variables = jax.device_put(variables)
    batch_logits = []
    for rows in split_into_chunks(np.arange(post_count), batch_size):
        image, text, _ = posts.select_rows(np.resize(rows, batch_size))
        logits = compute_pattern_logits(route.head, route.patterns, variables, image, text)
        batch_logits.append(np.asarray(logits))
    return np.hstack(batch_logits)[:, :post_count]


def _shard_variables(variables: Variables) -> list[Variables]:
    """Returns the whole stack on the device, or if it is too large, host slices of it."""
    leaves = jax.tree.leaves(variables)
    shard_count = math.ceil(sum(leaf.nbytes for leaf in leaves) / _MAX_SHARD_BYTES)
    if shard_count <= 1:
        return [jax.device_put(variables)]
    shard_size = math.ceil(len(leaves[0]) / shard_count)
    structure = jax.tree.structure(variables)
    shards = zip(*(split_into_chunks(leaf, shard_size) for leaf in leaves), strict=True)
    return [jax.tree.unflatten(structure, shard) for shard in shards]
