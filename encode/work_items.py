"""Deduplicates the images and captions of an export into work items.

A work item is one distinct input of the encoder: a post's list of images, a caption, or the text
that OCR reads in a list of images. There can be millions, so they are kept in arrays.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from encode.content_index import ContentIndex, compute_content_key
from encode.image_errors import RowKey
from unisafe_jax.store.split import KEY_BYTES

KINDS = ("image", "ocr", "text")
# Viewing a key as one byte string lets NumPy sort and search keys.
_KEY_DTYPE = f"S{KEY_BYTES}"


class WorkItemIndex:
    """An immutable index of W work items, sorted by content key, and the posts that contain them.

    Args:
        content_index: The posts and their content keys.
        ocr: Whether a post with an image and no caption gets an item of kind `ocr`.

    Attributes:
        keys: By split, the content keys (N, 2, KEY_BYTES), including those of `ocr` items.
        kinds: int8 (W,), each item's index in `KINDS`.
    """

    def __init__(self, content_index: ContentIndex, ocr: bool) -> None:
        self._splits = content_index.splits
        self._split_names = list(self._splits)
        self._split_offsets = np.cumsum([0, *map(len, self._splits.values())])

        keys = np.concatenate(list(content_index.keys.values()))
        has_image, has_text = keys.any(-1).T
        needs_ocr = has_image & ~has_text & ocr
        for row in np.flatnonzero(needs_ocr).tolist():
            ocr_key = compute_content_key("ocr", keys[row, 0].tobytes())
            keys[row, 1] = np.frombuffer(ocr_key, np.uint8)
        split_keys = np.split(keys, self._split_offsets[1:-1])
        self.keys = dict(zip(self._split_names, split_keys, strict=True))

        # A cell is one modality of one post: 2 * row + modality index, with rows counted across
        # splits. The cells of item i are _cells[_cell_offsets[i] : _cell_offsets[i + 1]].
        cell_keys = keys.view(_KEY_DTYPE).ravel()
        cells = np.flatnonzero(keys.any(-1))
        self._cells = cells[np.argsort(cell_keys[cells], kind="stable")]
        sorted_keys = cell_keys[self._cells]
        is_first_cell = np.ones(len(sorted_keys), bool)
        is_first_cell[1:] = sorted_keys[1:] != sorted_keys[:-1]
        self._item_keys = sorted_keys[is_first_cell]
        self._cell_offsets = np.append(np.flatnonzero(is_first_cell), len(sorted_keys))

        rows, modality_indices = np.divmod(self._cells[is_first_cell], 2)
        self.kinds = np.full(len(rows), KINDS.index("text"), np.int8)
        self.kinds[needs_ocr[rows]] = KINDS.index("ocr")
        self.kinds[modality_indices == 0] = KINDS.index("image")

    def __len__(self) -> int:
        return len(self.kinds)

    def get_key(self, item: int) -> bytes:
        """Returns the content key of an item."""
        # Indexing a single element would strip the key's trailing zero bytes.
        return self._item_keys[item : item + 1].tobytes()

    def get_kind(self, item: int) -> str:
        """Returns `image`, `ocr` or `text`."""
        return KINDS[self.kinds[item]]

    def get_modality_index(self, item: int) -> int:
        """Returns 0 if the item's vector is an image vector, and 1 if it is a text vector."""
        return 0 if self.get_kind(item) == "image" else 1

    def find_item(self, key: bytes) -> int | None:
        """Returns the index of the item with this content key, if there is one."""
        item = int(self._item_keys.searchsorted(key))
        return item if self.get_key(item) == key else None

    def contains_keys(self, keys: np.ndarray) -> np.ndarray:
        """Returns a mask (...) of the `keys` (..., KEY_BYTES) that belong to an item."""
        queries = np.ascontiguousarray(keys).view(_KEY_DTYPE)[..., 0]
        if not len(self):
            return np.zeros(queries.shape, bool)
        items = self._item_keys.searchsorted(queries).clip(max=len(self) - 1)
        return self._item_keys[items] == queries

    def select_in_table_order(self, mask: np.ndarray) -> np.ndarray:
        """Returns the indices of the items in `mask` (W,), in order of first occurrence."""
        items = np.flatnonzero(mask)
        return items[np.argsort(self._cells[self._cell_offsets[items]])]

    def iter_row_keys(self, item: int) -> Iterator[RowKey]:
        """Yields the split and row of each post that contains the item."""
        for cell in self._cells[self._cell_offsets[item] : self._cell_offsets[item + 1]]:
            row = cell // 2
            split_index = int(self._split_offsets.searchsorted(row, "right")) - 1
            yield self._split_names[split_index], int(row - self._split_offsets[split_index])

    def read_source(self, item: int) -> Any:
        """Returns the normalised caption of a `text` item, and otherwise its list of images."""
        split, row = next(self.iter_row_keys(item))
        post = self._splits[split][row]
        return post.normalized_text if self.get_kind(item) == "text" else post.image_sources
