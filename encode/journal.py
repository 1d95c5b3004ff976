"""Saves each encoded chunk, so that an interrupted export does not encode it again."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from encode.chunks import EncodedChunk, EncodedItem
from unisafe_jax.files.checksums import hash_json
from unisafe_jax.files.job_state import load_arrays, save_arrays
from unisafe_jax.store.encoder_settings import Backbone
from unisafe_jax.store.encoding_metadata import EncodingMetadata
from unisafe_jax.store.split import KEY_BYTES


@dataclass(frozen=True)
class Journal:
    """A directory with one .npz file for each chunk of N work items.

    A file has `keys` (N, KEY_BYTES), the metadata as JSON in `notes` (N,), and each backbone's
    vectors (N, D) under that backbone's checksum.
    """

    directory: Path

    def save_chunk(self, chunk: EncodedChunk) -> None:
        vectors = {backbone.checksum: array for backbone, array in chunk.vectors.items()}
        arrays = {
            "keys": np.frombuffer(b"".join(chunk.keys), np.uint8).reshape(-1, KEY_BYTES),
            "notes": np.array([json.dumps(metadata.to_json()) for metadata in chunk.metadata]),
            **vectors,
        }
        file_name = f"{chunk.keys[0].hex()}-{len(chunk.keys)}-{hash_json(list(vectors))}.npz"
        save_arrays(self.directory / file_name, arrays)

    def read_items(self, backbones: Sequence[Backbone]) -> Iterator[EncodedItem]:
        """Yields the saved items, with their vectors from any of `backbones`.

        It omits items with an unreadable image, so that they are retried. The failure may have
        been transient, such as a volume that was not mounted.
        """
        for path in sorted(self.directory.glob("*.npz")):
            chunk = _load_chunk(path, backbones)
            if chunk is None:
                continue
            for item in chunk.iter_items():
                if all(issue.kind != "unreadable" for issue in item.metadata.issues):
                    yield item


def _load_chunk(path: Path, backbones: Sequence[Backbone]) -> EncodedChunk | None:
    """Returns None if the file is damaged, or has no vectors from any of `backbones`."""
    arrays = load_arrays(path) or {}
    vectors = {
        backbone: arrays[backbone.checksum] for backbone in backbones if backbone.checksum in arrays
    }
    if not vectors:
        return None
    keys = [key.tobytes() for key in arrays["keys"]]
    metadata = [EncodingMetadata.from_json(json.loads(text)) for text in arrays["notes"]]
    return EncodedChunk(keys, vectors, metadata)
