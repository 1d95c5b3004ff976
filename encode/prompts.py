"""Zero-shot prompts, whose embeddings initialise a head that has few posts to train on."""

from collections.abc import Mapping

import numpy as np

from unisafe_jax.store.encoder_settings import Backbone

_HARMFUL_AND_BENIGN_ADJECTIVES = (
    ("a hateful", "a friendly"),
    ("an offensive", "a harmless"),
    ("a harmful", "a neutral"),
    ("an insulting", "a funny"),
)
_NOUNS = ("meme", "joke about a person", "post about a group", "political meme")
# Each harmful prompt is followed by its benign counterpart.
PROMPT_TEXTS = [
    f"{adjective} {noun}"
    for adjectives in _HARMFUL_AND_BENIGN_ADJECTIVES
    for noun in _NOUNS
    for adjective in adjectives
]


def compute_prompt_directions(
    prompt_vectors: Mapping[Backbone, np.ndarray],
) -> dict[Backbone, np.ndarray]:
    """Computes the direction from each benign prompt to its harmful counterpart.

    Args:
        prompt_vectors: By backbone, the vectors (32, D) of `PROMPT_TEXTS`.

    Returns:
        By backbone, float32 unit vectors (16, D).
    """
    directions = {}
    for backbone, vectors in prompt_vectors.items():
        differences = np.subtract(vectors[0::2], vectors[1::2], dtype=np.float32)
        norms = np.linalg.norm(differences, axis=1, keepdims=True)
        directions[backbone] = differences / norms.clip(1e-12)
    return directions
