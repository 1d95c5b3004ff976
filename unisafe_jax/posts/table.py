"""A table whose rows are converted to text cells and spooled to disk, and the format contract."""

import ast
import copy
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from unicodedata import normalize

from unisafe_jax.errors import quote_truncated
from unisafe_jax.posts.parse_errors import ParseErrorCollector
from unisafe_jax.posts.spool import Spool

# What a format yields: each row's location, such as "line 3", and its values by column name.
Rows = Iterator[tuple[str, Any]]
# A file name, or the index in `Table.images` and the name of an image that the table contains.
ImageReference = str | tuple[int, str]
# A string, or a tuple of ImageReference.
Cell = Any
Row = dict[str, Cell]

_MAX_SAMPLE_CELLS = 200
# The end of a cell is sampled, as a file name's suffix is there.
_MAX_SAMPLE_CHARACTERS = 300
_BINARY_PROBE_BYTES = 1000


class Source(NamedTuple):
    """The file that a format reads.

    Attributes:
        path: The file's path, for messages. The format receives its decompressed content.
        header_names: The known column names, which distinguish a header from a title above it.
        encoding: The value of --encoding. Empty means Unicode.
    """

    path: Path
    header_names: Collection[str]
    encoding: str = ""


class Table:
    """The rows of one or more files, as cells by normalized column name.

    A row has only the columns of its record, and a null is an empty string. Iteration yields each
    row's origin, such as `train.csv, line 3`, and its cells.

    Attributes:
        name: The table's name in messages.
        base_directory: The directory that image names are relative to.
        images: The bytes of the images that the table contains.
        columns: The column names in order of first appearance, as an ordered set.
        samples: The first non-blank cells of each column, in whichever rows they occur.
        filled_column_sets: Each distinct set of `header_names` that are non-blank in one row.
    """

    def __init__(
        self, name: str, base_directory: Path, header_names: Collection[str], images: Spool
    ) -> None:
        self.name = name
        self.base_directory = base_directory
        self.images = images
        self.columns: dict[str, None] = {}
        self.samples: dict[str, list[Cell]] = defaultdict(list)
        self.filled_column_sets: set[frozenset[str]] = set()
        self._header_names = frozenset(header_names)
        self._rows = Spool()

    def extend(self, file: object, rows: Rows) -> None:
        """Appends the rows of one file.

        Args:
            file: The file's path or name, which starts each row's origin.
            rows: What the file's format yields.

        Raises:
            UserError: If a record is not a dictionary, or two of its keys normalize to one name.
        """
        errors = ParseErrorCollector(file, "Each row must be an object with one key per column.")
        for location, record in rows:
            if not isinstance(record, dict):
                errors.add_error(f"{location}: {quote_truncated(record)}")
                continue
            row = {
                normalize_column_name(str(key)): self._convert_to_cell(value)
                for key, value in record.items()
            }
            if len(row) < len(record):
                errors.add_error(f"{location}: two keys differ only in case or spacing")
            self._update_column_statistics(row)
            self._rows.append((f"{file}, {location}", row))
        errors.raise_if_errors()

    def with_extra_cells(self, extra_cells: Iterable[Row]) -> Table:
        """Returns a copy with one of `extra_cells` merged into each row. Existing cells win."""
        table = copy.copy(self)
        table.columns = self.columns.copy()
        table._rows = Spool()
        for (origin, row), cells in zip(self, extra_cells, strict=True):
            table.columns |= dict.fromkeys(cells)
            table._rows.append((origin, cells | row))
        return table

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        return iter(self._rows)

    def _update_column_statistics(self, row: Row) -> None:
        filled_columns = [name for name, cell in row.items() if is_filled(cell)]
        for name in filled_columns:
            sample = self.samples[name]
            if len(sample) < _MAX_SAMPLE_CELLS:
                sample.append(row[name][-_MAX_SAMPLE_CHARACTERS:])
        self.columns |= dict.fromkeys(row)
        self.filled_column_sets.add(self._header_names.intersection(filled_columns))

    def _convert_to_cell(self, value: Any) -> Cell:
        if isinstance(value, str):
            return str(value)  # `marshal` rejects subclasses of str.
        is_nan = isinstance(value, float) and value != value
        if value is None or is_nan:
            return ""
        if isinstance(value, bytes) and not is_binary(value):
            with suppress(UnicodeDecodeError):
                return value.decode()
        items = value if isinstance(value, list | tuple) else [value]
        if any(map(_is_image_value, items)):
            return tuple(filter(None, map(self._store_image, items)))
        if isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        return str(value)

    def _store_image(self, value: Any) -> ImageReference:
        """Spools an image's bytes and returns the reference. An image with no bytes is a name."""
        if isinstance(value, dict):
            # Hugging Face writes an image as `bytes` and `path`, and either may be null.
            content = value["bytes"]
            name = value["path"]
        else:
            content = value
            name = ""
        if isinstance(content, bytes) and (content or not name):
            return self.images.append(content), name or ""
        return str(name or content or "")


def _is_image_value(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"bytes", "path"}
    return isinstance(value, bytes | PurePath)


def is_filled(cell: Cell) -> bool:
    """Returns whether a cell has an image, or any character other than whitespace."""
    return bool(cell) and not (isinstance(cell, str) and cell.isspace())


def is_binary(content: bytes) -> bool:
    """Returns whether there is a null byte near the start, as there is in every image file."""
    return b"\0" in content[:_BINARY_PROBE_BYTES]


def get_row_location(origin: str) -> str:
    """Returns a row's origin without the file name: `line 3` for `train.csv, line 3`."""
    return origin.rpartition(", ")[2]


@lru_cache(100_000)
def normalize_column_name(name: str) -> str:
    """Returns a column name or label in snake case: `image_name` for ` Image-Name`."""
    folded = normalize("NFKC", name).strip().casefold()
    return "_".join(re.split(r"(?:[\s_]|(?<=\w)-)+", folded))


def parse_list_cell(cell: str) -> list[Any]:
    """Parses a list in JSON, Python or NumPy notation. Any other cell is returned as `[cell]`."""
    text = cell.strip()
    if text.startswith("[") and text.endswith("]"):
        if re.fullmatch(r"[\d\s.-]*", text[1:-1]):
            return text[1:-1].split()
        for parse_literal in (json.loads, _parse_python_literal):
            with suppress(ValueError, SyntaxError, RecursionError, TypeError, MemoryError):
                if isinstance(items := parse_literal(text), list):
                    return items
    return [cell]


def _parse_python_literal(text: str) -> Any:
    # NumPy writes no commas between strings, and Python would concatenate them.
    text = re.sub(r"""(?<=['"])\s+(?=['"])""", ",", text)
    # An invalid escape sequence, as in a Windows path, emits a SyntaxWarning.
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
