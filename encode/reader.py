"""An export's reader: groups the pending work items into chunks, and loads their sources."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from encode.chunks import Chunk
from encode.work_items import KINDS, WorkItemIndex
from unisafe_jax.batching import split_into_chunks
from unisafe_jax.store.encoder_settings import Backbone

# The number of work items of each kind that take about as long to encode as one image.
_ITEMS_PER_IMAGE = {"image": 1, "ocr": 1 / 8, "text": 8}


class ChunkReader:
    """Reads the work items that still need a vector.

    Args:
        work_items: All W work items of the export.
        backbones: All B backbones of the export.
        pending_mask: bool (W, B), true where a backbone has yet to encode an item.

    Attributes:
        image_count: The number of pending items of kind `image`.
        caption_count: The number of other pending items.
        pending_backbones: The backbones that have at least one pending item.
    """

    def __init__(
        self, work_items: WorkItemIndex, backbones: tuple[Backbone, ...], pending_mask: np.ndarray
    ) -> None:
        self._work_items = work_items
        self._backbones = backbones
        self._pending_mask = pending_mask
        is_pending = pending_mask.any(1)
        self.image_count = int((is_pending & (work_items.kinds == KINDS.index("image"))).sum())
        self.caption_count = int(is_pending.sum()) - self.image_count
        self.pending_backbones = tuple(itertools.compress(backbones, pending_mask.any(0)))

    def read_chunks(self, images_per_chunk: int) -> Iterator[Chunk]:
        """Yields chunks that each take about as long to encode as `images_per_chunk` images.

        The journal saves whole chunks, so a resumed job gets the same chunk boundaries, and thus
        the same batches and rounding.
        """
        for kind, backbones, items in self._group_pending_items():
            chunk_size = math.ceil(_ITEMS_PER_IMAGE[kind] * images_per_chunk)
            for chunk_items in split_into_chunks(items, chunk_size):
                sources = [self._work_items.read_source(item) for item in chunk_items]
                keys = [self._work_items.get_key(item) for item in chunk_items]
                yield Chunk(kind, sources, backbones, keys)

    def _group_pending_items(self) -> Iterator[tuple[str, tuple[Backbone, ...], np.ndarray]]:
        """Yields each combination of a kind and pending backbones, with its items' indices."""
        backbone_bits = self._pending_mask @ (1 << np.arange(len(self._backbones)))
        for kind_index, kind in enumerate(KINDS):
            is_pending = (self._work_items.kinds == kind_index) & (backbone_bits > 0)
            for bits in np.unique(backbone_bits[is_pending]):
                items = self._work_items.select_in_table_order(is_pending & (backbone_bits == bits))
                backbones = itertools.compress(self._backbones, self._pending_mask[items[0]])
                yield kind, tuple(backbones), items
