"""Converts a stored run of format 1 to the current format, on loading.

Format 1 recorded neither its scripts nor the content hashes of its training posts. Only the store
can supply those, and opening it is slow, so `TrainingProvenance` finds them on first use.
"""

import hashlib
from typing import Any

import numpy as np

from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.store.split import Split

# Where a migrated array tree holds the format 1 keys (N,) of the training posts, by role.
FORMAT1_KEYS = "format1_keys"


def migrate_run(manifest: dict[str, Any], arrays: dict[str, Any]) -> None:
    """Converts a run's manifest and checkpoint arrays in place, if they are of format 1."""
    if manifest["format_version"] != 1:
        return
    manifest.update(scripts=None, is_biased=False, base_rate=None, categories=[])

    keys_by_role = arrays["seen"]
    arrays[FORMAT1_KEYS] = keys_by_role
    arrays["seen"] = {role: np.empty((0, 2), np.uint64) for role in keys_by_role}
    for entry in manifest["splits"]:
        # Format 1 has no count for a split, so this is the count for its role.
        entry.update(store_paths=[], posts=len(keys_by_role[entry["role"]]))

    for calibration in arrays["calibration"].values():
        calibration["counted"] = np.ones(len(calibration["labels"]), bool)
    _expand_interaction_gains(arrays)


def match_format1_keys(split: Split, keys: np.ndarray) -> np.ndarray:
    """Returns a mask (N,) of the non-empty posts of `split` whose format 1 key is in `keys`."""
    split_keys = (
        _compute_format1_key(record, split, row) for row, record in enumerate(split.iter_records())
    )
    return np.isin(np.fromiter(split_keys, np.uint64), keys) & split.present.any(1)


def _expand_interaction_gains(arrays: dict[str, Any]) -> None:
    """Format 1 has one gain per modality in the interaction head, not one per input dimension."""
    inputs = arrays.get("params", {}).get("interaction", {}).get("inputs")
    if not inputs:
        return
    for modality in MODALITIES:
        gains = inputs[f"{modality}_gain"]
        centres = inputs[f"{modality}_centre"]
        inputs[f"{modality}_gain"] = np.ones_like(centres) * gains[:, None, None]


def _compute_format1_key(record: dict[str, Any], split: Split, row: int) -> int:
    """Hashes a post's id and caption, or its vectors if it has no caption."""
    if "key" in record:  # A fine-tuned run's store has this instead of the caption.
        content = record["key"].encode()
    elif record["text"]:
        content = ascii((record["id"], record["text"])).encode()
    else:
        vectors = [
            split.read_stored_vectors(modality, row)
            for modality in (0, 1)
            if split.widths[modality]
        ]
        content = b"".join(vector.tobytes() for vector in vectors)
    return int.from_bytes(hashlib.sha256(content).digest()[:8])
