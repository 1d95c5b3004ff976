"""Opens and validates the files in one split's directory. All views of a split share them."""

import itertools
import json
import mmap
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.store.migration import convert_format1_record

RECORDS_FILE = "posts.jsonl"
LABELS_FILE = "labels.npy"
PRESENT_FILE = "present.npy"
IMAGE_PATHS_FILE = "image_paths.txt"
REEXPORT_HINT = "Export again with --overwrite."
# What a store's rows hold: the unit vectors that `export` wrote, arrays that a user wrote, or the
# class probabilities of a fine-tuned run's members.
ContentKind = Literal["exported", "bare", "probabilities"]
_RECORDS_PER_BLOCK = 256


class SplitFiles:
    """The memory-mapped arrays and the records of a split of N posts.

    Args:
        directory: The split's directory, which has image.npy, text.npy or both.
        content_kind: What the rows of those arrays hold.
        is_format1: Whether the records have format 1, and are converted as they are read.

    Attributes:
        vectors: The image array (N, Di) and the text array (N, Dt). None if a file is absent.
        row_count: N.
        present: The mask (N, 2) in present.npy, or all true if there is no such file.

    Raises:
        UserError: If an array is damaged, or the shapes of the arrays disagree.
    """

    def __init__(
        self, directory: Path, content_kind: ContentKind = "bare", is_format1: bool = False
    ) -> None:
        self.directory = directory
        self.content_kind = content_kind
        self.is_format1 = is_format1
        self.vectors = [map_array(directory / f"{modality}.npy") for modality in MODALITIES]
        self.row_count = next(len(array) for array in self.vectors if array is not None)
        for modality, array in zip(MODALITIES, self.vectors, strict=True):
            if array is not None and (array.ndim != 2 or len(array) != self.row_count):
                expected_shape = f"({self.row_count}, width)"
                raise self._create_shape_error(f"{modality}.npy", array, expected_shape)
        self.present = self._load_present()

    def _load_present(self) -> np.ndarray:
        present = map_array(self.directory / PRESENT_FILE)
        if present is None:
            return np.ones((self.row_count, 2), bool)
        if present.shape != (self.row_count, 2):
            raise self._create_shape_error(PRESENT_FILE, present, f"({self.row_count}, 2)")
        return np.array(present, bool)

    def load_labels(self) -> np.ndarray | None:
        """Returns the validated int8 labels (N,), or None if the split has no labels.npy."""
        labels = map_array(self.directory / LABELS_FILE)
        if labels is None:
            return None
        if labels.shape not in ((self.row_count,), (self.row_count, 1)):
            raise self._create_shape_error(LABELS_FILE, labels, f"({self.row_count},)")
        invalid_values = np.setdiff1d(labels, (0, 1, UNLABELLED))
        if len(invalid_values):
            raise UserError(
                f"{self.directory / LABELS_FILE} must hold 0, 1 and -1 (unlabelled), but has "
                f"{format_list(invalid_values)}."
            )
        return np.array(labels, np.int8).ravel()

    def _create_shape_error(self, filename: str, array: np.ndarray, expected: str) -> UserError:
        return UserError(f"{self.directory / filename} has shape {array.shape}, not {expected}.")

    @cached_property
    def _record_lines(self) -> tuple[mmap.mmap, np.ndarray] | None:
        """The bytes of posts.jsonl and the offsets (N + 1,) of its lines, if the file exists.

        The file is memory-mapped, so it still matches the arrays after an export replaces it.
        """
        path = self.directory / RECORDS_FILE
        if not path.exists():
            return None
        with path.open("rb") as file:
            line_lengths = np.fromiter(map(len, file), np.int64)
            if len(line_lengths) != self.row_count:
                raise UserError(
                    f"{path} has {len(line_lengths)} posts, not {self.row_count} as the split's "
                    f"arrays do. {REEXPORT_HINT}"
                )
            file_bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return file_bytes, np.r_[0, line_lengths.cumsum()]

    def read_record(self, row: int) -> dict[str, Any]:
        """Returns a line of posts.jsonl in the current format.

        Without that file, a post's id is its row index, and it has no caption.
        """
        if self._record_lines is None:
            return {"id": str(row), "text": None, "columns": {}}
        file_bytes, offsets = self._record_lines
        try:
            record = json.loads(file_bytes[offsets[row] : offsets[row + 1]])
        except ValueError as error:
            raise UserError(
                f"{self.directory / RECORDS_FILE} is damaged at line {row + 1} ({error}). "
                f"{REEXPORT_HINT}"
            ) from None
        if self.is_format1:
            return convert_format1_record(record, self.present[row])
        return record

    def iter_records(self, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """Yields `read_record` of each of `rows` (R,), but several times faster."""
        for block in split_into_chunks(rows, _RECORDS_PER_BLOCK):
            yield from self._parse_record_block(block) or map(self.read_record, block.tolist())

    def _parse_record_block(self, rows: np.ndarray) -> list[dict[str, Any]] | None:
        """Parses lines as one JSON array. None if they need conversion or an error message."""
        if self._record_lines is None or self.is_format1:
            return None
        file_bytes, offsets = self._record_lines
        bounds = zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
        lines = [file_bytes[start:end] for start, end in bounds]
        try:
            records = json.loads(b"[%b]" % b",".join(lines))
        except ValueError:
            return None
        return records if len(records) == len(rows) else None

    def read_image_paths(self, row: int) -> list[Path]:
        """Returns the paths that a post's image files had at export. Inline images have none."""
        with suppress(FileNotFoundError), (self.directory / IMAGE_PATHS_FILE).open("rb") as file:
            line = next(itertools.islice(file, row, None), b"[]")
            return [self.directory.parent.resolve() / path for path in json.loads(line)]
        return []


def map_array(path: Path) -> np.ndarray | None:
    """Memory-maps a .npy file for reading. It never unpickles.

    Returns:
        The array, or None if the file does not exist.

    Raises:
        UserError: If the file is damaged, or its array is empty or not numeric.
    """
    if not path.exists():
        return None
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise UserError(f"{path} is damaged or not a plain array ({error}).") from None
    if array.dtype.kind not in "biuf" or not array.size or not array.ndim:
        raise UserError(f"{path} must hold numbers, but is {array.dtype} of shape {array.shape}.")
    return np.asarray(array)
