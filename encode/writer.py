"""An export's writer: fills a store's vector arrays, in any order of work items."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from encode.chunks import EncodedItem
from encode.image_errors import RowKey
from encode.work_items import KINDS, WorkItemIndex
from unisafe_jax.posts.embedding_result import IssueCode, has_issue_code
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings
from unisafe_jax.store.encoding_metadata import EncodingMetadata
from unisafe_jax.store.store import PROMPTS_FILE

_STORED_DTYPE = np.dtype("<f2")


class ItemReport(NamedTuple):
    """The metadata of a completed work item, for the records of the posts that contain it.

    Attributes:
        row_keys: Those posts.
        modality: `image` or `text`.
        metadata: The merged metadata of all backbones.
        is_read: Whether the item has a vector.
    """

    row_keys: list[RowKey]
    modality: str
    metadata: EncodingMetadata
    is_read: bool


class _VectorFile:
    """A float16 (N, D) .npy file that starts as zeros.

    It is not memory-mapped, because a full disk then kills the process and raises no OSError.
    """

    def __init__(self, file: BinaryIO, row_count: int, width: int) -> None:
        header = {"descr": _STORED_DTYPE.str, "fortran_order": False, "shape": (row_count, width)}
        np.lib.format.write_array_header_1_0(file, header)
        self._file = file
        self._width = width
        self._header_size = file.tell()
        file.truncate(self._compute_offset(row_count, 0))

    def write_values(self, row: int, first_column: int, content: bytes) -> None:
        self._file.seek(self._compute_offset(row, first_column))
        self._file.write(content)

    def _compute_offset(self, row: int, column: int) -> int:
        return self._header_size + _STORED_DTYPE.itemsize * (row * self._width + column)


class VectorWriter:
    """Writes each split's image.npy and text.npy, and the prompt directions. Close it after use.

    An item's vectors can arrive in several calls, as when one backbone's are reused.

    Args:
        store_directory: The unfinished store.
        work_items: All W work items of the export.
        settings: The B backbones of the export.
    """

    def __init__(
        self, store_directory: Path, work_items: WorkItemIndex, settings: EncoderSettings
    ) -> None:
        self._store_directory = store_directory
        self._work_items = work_items
        self._image_backbones = settings.get_backbones_for_modality(0)
        self._widths = [sum(settings.get_widths(index)) for index in range(len(MODALITIES))]
        self._index_and_first_column = {
            backbone: (index, settings.get_columns(backbone).start)
            for index, backbone in enumerate(settings.backbones)
        }
        is_text = work_items.kinds != KINDS.index("image")
        reads_images = [backbone.reads_images for backbone in settings.backbones]
        self._pending_mask = is_text[:, None] | reads_images
        self._has_started = np.zeros(len(work_items), bool)
        self._has_failed = np.zeros(len(work_items), bool)
        # The non-empty metadata of the items that have only some of their vectors.
        self._partial_metadata: dict[int, EncodingMetadata] = {}
        self._directions: dict[Backbone, np.ndarray] = {}

        self._files: dict[tuple[str, int], _VectorFile] = {}
        with ExitStack() as stack:
            for split, keys in work_items.keys.items():
                (store_directory / split).mkdir()
                for index, modality in enumerate(MODALITIES):
                    path = store_directory / split / f"{modality}.npy"
                    file = stack.enter_context(path.open("wb"))
                    self._files[split, index] = _VectorFile(file, len(keys), self._widths[index])
            self._open_files = stack.pop_all()

    def get_pending_mask(self) -> np.ndarray:
        """Returns a copy of the mask (W, B) of the vectors that have not been written."""
        return self._pending_mask.copy()

    def list_backbones_without_directions(self) -> tuple[Backbone, ...]:
        """Returns the image backbones that have yet to encode the prompts."""
        return tuple(
            backbone for backbone in self._image_backbones if backbone not in self._directions
        )

    def add_directions(self, directions: Mapping[Backbone, np.ndarray]) -> None:
        """Keeps some backbones' prompt directions (K, D) until `finalize_arrays` writes them."""
        self._directions.update(directions)

    def write_item(self, encoded: EncodedItem) -> ItemReport | None:
        """Writes the pending vectors of an item to the row of every post that contains it.

        Returns:
            A report if this completes the item. An item that no post contains is ignored.
        """
        item = self._work_items.find_item(encoded.key)
        if item is None:
            return None
        is_pending = self._pending_mask[item]
        if not is_pending.any():
            return None

        metadata = self._merge_metadata(item, encoded.metadata)
        self._has_started[item] = True
        row_keys = list(self._work_items.iter_row_keys(item))
        modality_index = self._work_items.get_modality_index(item)
        for backbone, vector in encoded.vectors.items():
            backbone_index, first_column = self._index_and_first_column[backbone]
            if is_pending[backbone_index]:
                is_pending[backbone_index] = False
                self._has_failed[item] |= not vector.any()
                self._write_rows(row_keys, modality_index, first_column, vector)
        if is_pending.any():
            if metadata.to_json():
                self._partial_metadata[item] = metadata
            return None

        if self._has_failed[item]:  # Erase what other backbones have written.
            self._write_rows(row_keys, modality_index, 0, np.zeros(self._widths[modality_index]))
        is_read = not self._has_failed[item]
        return ItemReport(row_keys, MODALITIES[modality_index], metadata, is_read)

    def finalize_arrays(self) -> None:
        """Checks that every vector has been written, and writes the prompt directions."""
        if pending_count := self._pending_mask.any(1).sum():
            raise RuntimeError(f"The engine returned no result for {pending_count} work items.")
        directions = np.hstack([self._directions[backbone] for backbone in self._image_backbones])
        np.save(self._store_directory / PROMPTS_FILE, directions.astype(np.float16))

    def compute_stored_keys(self) -> dict[str, np.ndarray]:
        """Returns each split's content keys (N, 2, KEY_BYTES), with zeros for failed items."""
        stored_keys = {split: keys.copy() for split, keys in self._work_items.keys.items()}
        for item in np.flatnonzero(self._has_failed).tolist():
            modality_index = self._work_items.get_modality_index(item)
            for split, row in self._work_items.iter_row_keys(item):
                stored_keys[split][row, modality_index] = 0
        return stored_keys

    def close(self) -> None:
        self._open_files.close()

    def _merge_metadata(self, item: int, metadata: EncodingMetadata) -> EncodingMetadata:
        """Returns `metadata` merged with that of the item's earlier calls."""
        previous = self._partial_metadata.pop(item, EncodingMetadata())
        # Unknown characters are an issue only if every backbone reports them.
        code = IssueCode.UNKNOWN_CHARACTERS
        if self._has_started[item] and not has_issue_code(previous.issues, code):
            issues = [issue for issue in metadata.issues if issue.code is not code]
            metadata = EncodingMetadata(issues, metadata.has_segments, metadata.ocr_text)
        return previous | metadata

    def _write_rows(
        self, row_keys: Sequence[RowKey], modality_index: int, first_column: int, values: np.ndarray
    ) -> None:
        content = values.astype(_STORED_DTYPE).tobytes()
        for split, row in row_keys:
            self._files[split, modality_index].write_values(row, first_column, content)
