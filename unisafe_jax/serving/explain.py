"""Computes the parts of an explanation: word effects and nearest training posts."""

import itertools
from collections.abc import Callable

import numpy as np

from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.serving.preprocessing import Embedder
from unisafe_jax.serving.results import Neighbour, WordEffect
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.features import Features, create_features
from unisafe_jax.store.neighbours import CosineIndex

_MAX_WORD_EFFECTS = 5
_NEIGHBOURS_PER_MODALITY = 3
# Each removal encodes the rest of the caption again. To stay near this total, a long caption is
# divided into phrases instead of single words.
_MAX_ENCODED_CHARACTERS = 12_000
_MAX_PHRASE_CHARACTERS = 80


def compute_word_effects(
    caption: str,
    features: Features,
    embedder: Embedder,
    compute_probabilities: Callable[[Features], np.ndarray],
) -> list[WordEffect]:
    """Removes each word or phrase of a caption in turn, and measures the change in probability.

    Args:
        caption: The post's normalized caption.
        features: The features of that post only (1 row).
        embedder: Encodes the shortened captions.
        compute_probabilities: Returns the calibrated probabilities (N,) of N rows of features.

    Returns:
        The largest effects by absolute value, in descending order. Empty for a single word.
    """
    words = caption.split()
    if len(words) < 2:
        return []
    span_count = min(len(words), max(2, _MAX_ENCODED_CHARACTERS // len(caption)))
    boundaries = [len(words) * index // span_count for index in range(span_count + 1)]
    spans = list(itertools.pairwise(boundaries))
    phrases = [" ".join(words[start:end]) for start, end in spans]
    shortened_captions = [" ".join(words[:start] + words[end:]) for start, end in spans]

    zero_vector = np.zeros_like(features.text[0])
    text_vectors = [
        zero_vector if result.vector is None else result.vector
        for result in embedder.embed_texts(shortened_captions)
    ]
    copies = features.select_rows(np.zeros(span_count, int))
    ablated = create_features(
        copies.image, np.stack(text_vectors), copies.present, embedder.is_unit_norm
    )
    effects = compute_probabilities(features) - compute_probabilities(ablated)

    top_indices = np.argsort(-np.abs(effects), kind="stable")[:_MAX_WORD_EFFECTS]
    return [
        WordEffect(phrases[index][:_MAX_PHRASE_CHARACTERS], float(effects[index]))
        for index in top_indices
        if np.isfinite(effects[index])
    ]


class NeighbourSearch:
    """A nearest-neighbour search over a run's training posts, with one index per modality."""

    def __init__(self, training_posts: ConcatDataset) -> None:
        self._training_posts = training_posts
        features = training_posts.features
        self._indexes = [
            CosineIndex(features[column], features.present[:, column])
            for column in range(len(MODALITIES))
        ]

    def find_neighbours(self, features: Features) -> list[list[Neighbour]]:
        """Returns each post's nearest training posts by image, followed by those by text."""
        neighbours: list[list[Neighbour]] = [[] for _ in features.present]
        for column, modality in enumerate(MODALITIES):
            query_rows = np.flatnonzero(features.present[:, column])
            training_rows, cosines = self._indexes[column].find_nearest(
                features[column], query_rows, _NEIGHBOURS_PER_MODALITY
            )
            for (query, rank), training_row in np.ndenumerate(training_rows):
                cosine = float(cosines[query, rank])
                if np.isfinite(cosine):
                    post_id = self._training_posts.read_id(training_row)
                    label = int(self._training_posts.labels[training_row])
                    neighbour = Neighbour(post_id, modality, cosine, label)
                    neighbours[query_rows[query]].append(neighbour)
        return neighbours
