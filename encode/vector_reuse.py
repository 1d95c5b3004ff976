"""Reads the vectors of a previous store that an export does not have to encode again."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from encode import images
from encode.chunks import EncodedItem
from encode.options import Hardware
from encode.work_items import WorkItemIndex
from unisafe_jax.errors import UserError
from unisafe_jax.files.checksums import hash_json
from unisafe_jax.posts.item import MODALITIES, ImageSource
from unisafe_jax.store.encoder_settings import HUB_PREFIX, Backbone, EncoderSettings
from unisafe_jax.store.encoding_metadata import EncodingMetadata, get_encoding_metadata
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store

# Increment this when the same settings start to give other vectors, so that none are reused.
_ENCODING_VERSION = 1
_NORM_TOLERANCE = 0.01


def compute_method_digest(settings_json: Mapping[str, Any], hardware: Hardware) -> str:
    """Returns a hash that is equal for exports that give the same vector for the same content.

    Args:
        settings_json: The encoder settings, or a part of them. `ocr` is ignored, as it only
            supplies captions.
        hardware: Only its precision counts.
    """
    return hash_json([_ENCODING_VERSION, {**settings_json, "ocr": False}, hardware.precision])


def has_reusable_vectors(store: Store, settings: EncoderSettings, hardware: Hardware) -> bool:
    """Returns whether `store` has the export's preprocessing, precision and encoding version."""
    if (
        store.encoder is None
        or store.encoder.get_preprocessing_flags() != settings.get_preprocessing_flags()
    ):
        return False
    return store.method_hash == compute_method_digest(store.encoder_json or {}, hardware)


def read_reusable_directions(store: Store, settings: EncoderSettings) -> dict[Backbone, np.ndarray]:
    """Returns the undamaged prompt directions (K, D) of the image backbones that `store` has."""
    try:
        stored_directions = store.load_prompt_directions()
    except UserError:  # The file is damaged.
        return {}
    if stored_directions is None:
        return {}
    columns = _find_stored_columns(store, settings.get_backbones_for_modality(0))
    return _select_valid_vectors(stored_directions, columns)


def read_reusable_items(
    store: Store, work_items: WorkItemIndex, settings: EncoderSettings
) -> Iterator[EncodedItem]:
    """Yields the undamaged stored vectors of work items. Items that had an issue are omitted."""
    columns = _find_stored_columns(store, settings.backbones)
    for name in store.split_names:
        with suppress(UserError):  # The rest of a damaged split is encoded again.
            yield from _read_split_items(store.open_split(name), work_items, columns)


def _find_stored_columns(store: Store, backbones: Sequence[Backbone]) -> dict[Backbone, slice]:
    """Returns the columns in `store` of each of `backbones` whose vectors it has."""
    columns = {}
    for backbone in backbones:
        stored_backbone = store.encoder.find_matching_backbone(backbone) if store.encoder else None
        if stored_backbone is None:
            continue
        # Format 1 did not pin a hub model, so its weights may have changed since.
        if stored_backbone.checksum or not stored_backbone.name.startswith(HUB_PREFIX):
            columns[backbone] = store.get_columns(stored_backbone)
    return columns


def _read_split_items(
    split: Split, work_items: WorkItemIndex, columns: dict[Backbone, slice]
) -> Iterator[EncodedItem]:
    if split.keys is None:
        return
    for row, record in enumerate(split.iter_records()):
        for modality_index, array in enumerate((split.image, split.text)):
            if array is None:
                continue
            metadata = get_encoding_metadata(record, MODALITIES[modality_index])
            key = split.keys[row, modality_index].tobytes()
            item = work_items.find_item(key)
            if metadata.issues or item is None:
                continue
            vectors = _select_valid_vectors(array[row], columns)
            if not vectors:
                continue
            if split.has_segment_metadata:
                yield EncodedItem(key, vectors, metadata)
            elif _is_unchanged_since_format1(work_items, item, metadata):
                yield EncodedItem(key, vectors, EncodingMetadata())


def _select_valid_vectors(
    stored: np.ndarray, columns: dict[Backbone, slice]
) -> dict[Backbone, np.ndarray]:
    """Splits `stored` (..., total width) by backbone, and omits absent and damaged vectors."""
    valid_vectors = {}
    for backbone, backbone_columns in columns.items():
        vectors = stored[..., backbone_columns]
        if vectors.shape[-1] == backbone.width and _is_unit_norm(vectors):
            valid_vectors[backbone] = vectors
    return valid_vectors


def _is_unit_norm(vectors: np.ndarray) -> bool:
    norms = np.linalg.norm(vectors.astype(np.float32), axis=-1)
    return bool((abs(norms - 1) < _NORM_TOLERANCE).all())


def _is_unchanged_since_format1(
    work_items: WorkItemIndex, item: int, metadata: EncodingMetadata
) -> bool:
    """Returns whether the item gets the vector that format 1 gave it, and has no metadata."""
    kind = work_items.get_kind(item)
    if kind == "image":
        return _is_single_opaque_frame(work_items.read_source(item)[0])
    return kind == "text" and not metadata.has_segments


def _is_single_opaque_frame(source: ImageSource) -> bool:
    try:
        with images.open_image(source) as (image, frame_count):
            if frame_count != 1:
                return False
            if not image.has_transparency_data:
                return True
            min_alpha, _ = image.convert("LA").getchannel("A").getextrema()
            return min_alpha == 255
    except images.UnreadableImageError:
        return False
