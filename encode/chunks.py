"""The values that pass from an export's reader to its mapper, and from there to its writer."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unisafe_jax.store.encoder_settings import Backbone
from unisafe_jax.store.encoding_metadata import EncodingMetadata


class Chunk(NamedTuple):
    """N work items of one kind, which one call of the mapper encodes.

    Attributes:
        kind: `image`, `ocr` or `text`.
        sources: Each item's caption for `text`, and otherwise its list of images.
        backbones: The backbones that must encode the items.
        keys: Each item's content key. Empty for the prompts, which belong to no post.
    """

    kind: str
    sources: list[Any]
    backbones: tuple[Backbone, ...]
    keys: Sequence[bytes] = ()


class EncodedItem(NamedTuple):
    """A work item's content key, its vector (D,) from some backbones, and its metadata."""

    key: bytes
    vectors: dict[Backbone, np.ndarray]
    metadata: EncodingMetadata


class EncodedChunk(NamedTuple):
    """The mapper's result for a chunk of N work items.

    Attributes:
        keys: The chunk's keys.
        vectors: By backbone, float16 (N, D). The row of an item that failed is zeros.
        metadata: Each item's encoding metadata.
    """

    keys: Sequence[bytes]
    vectors: dict[Backbone, np.ndarray]
    metadata: Sequence[EncodingMetadata]

    def iter_items(self) -> Iterator[EncodedItem]:
        for row, (key, metadata) in enumerate(zip(self.keys, self.metadata, strict=True)):
            vectors = {backbone: array[row] for backbone, array in self.vectors.items()}
            yield EncodedItem(key, vectors, metadata)
