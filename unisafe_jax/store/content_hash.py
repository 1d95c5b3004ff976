"""Identifies a post by its image bytes and its caption, whatever its id, row or encoder."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from unisafe_jax.store.encoding_metadata import get_encoding_metadata
from unisafe_jax.store.split import Split

_PART_BYTES = 6
# The leading letter stops a spreadsheet from parsing the hash as a number.
CONTENT_HASH_PATTERN = re.compile(r"h[0-9a-f]{12}-[0-9a-f]{12}")
_NO_IMAGE = "h" + bytes(_PART_BYTES).hex()


def get_typed_caption(record: dict[str, Any]) -> str:
    """Returns the caption that a record's table had, which excludes text that OCR found."""
    if get_encoding_metadata(record, "text").ocr_text:
        return ""
    return record.get("text") or ""


def compute_content_hash(record: dict[str, Any], keys: np.ndarray | None) -> str:
    """Hashes a post's content.

    The caption's key is not used, because it changes with `--ocr` and with text normalization.

    Args:
        record: The post's line of posts.jsonl.
        keys: Its content keys (2, KEY_BYTES), or None in a bare store. A bare store does not
            identify images, so the id is hashed with the caption.

    Returns:
        A string that matches CONTENT_HASH_PATTERN: the image's hash, then the caption's.
    """
    text = get_typed_caption(record)
    if keys is None:
        image_hash = _NO_IMAGE
        text = f"{record['id']}\0{text}"
    else:
        image_hash = "h" + keys[0, :_PART_BYTES].tobytes().hex()
    text_hash = hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:_PART_BYTES]
    return f"{image_hash}-{text_hash.hex()}"


def compute_row_hash(split: Split, row: int) -> str:
    """Returns the content hash of one row of `split`."""
    keys = None if split.keys is None else split.keys[row]
    return compute_content_hash(split.read_record(row), keys)


def compute_row_hashes(split: Split, rows: np.ndarray) -> Iterator[str]:
    """Yields `compute_row_hash` of each of `rows` (R,), but faster."""
    keys = [None] * len(rows) if split.keys is None else split.keys[rows]
    return map(compute_content_hash, split.iter_records(rows), keys, strict=True)


def is_same_content(first_hash: str, second_hash: str) -> bool:
    """Compares two content hashes of one id. An image that was unreadable is not a change."""
    first_image, first_text = first_hash.split("-")
    second_image, second_text = second_hash.split("-")
    if first_text != second_text:
        return False
    return first_image == second_image or _NO_IMAGE in (first_image, second_image)
