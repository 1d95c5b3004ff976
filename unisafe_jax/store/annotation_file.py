"""Parses a label file in CSV format.

Users extend such a file by appending other files, with or without their headers, and by editing it
in a spreadsheet. It can therefore have title lines, several headers and several delimiters.
"""

import csv
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

from unisafe_jax.errors import UserError
from unisafe_jax.files.text import read_text
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.store.content_hash import CONTENT_HASH_PATTERN

# The columns of next.csv and labels.csv. A new column goes last, since users append rows without
# their header.
COLUMNS = (
    "id",
    "label",
    "split",
    "chosen",
    "checked",
    "text",
    "image",
    "remark",
    "content_hash",
    "random_rank",
)
# The values that `label` writes in the column `chosen`.
SAMPLERS = ("model", "random")
_CHOSEN_INDEX = COLUMNS.index("chosen")
_HASH_INDEX = COLUMNS.index("content_hash")
_DELIMITERS = ",;\t|"
# The start of a row whose second cell is 0 or 1, and of a row whose fourth cell is a sampler.
_LABELLED_ROW_PATTERN = r'[^,;\t|\n]+[,;\t|]"?[01]"?(?:[,;\t|]|$)'
_SAMPLED_ROW_PATTERN = r"(?:[^,;\t|\n]*[,;\t|]){3}(?:model|random)[,;\t|]"


class CsvRow(NamedTuple):
    """A record of a CSV file, which can span several lines.

    Attributes:
        origin: The file and line number, for messages. Empty for a header or a title.
        cells: The record's cells.
        column_names: The normalized names of those cells. Empty for a header or a title.
    """

    origin: str
    cells: list[Any]
    column_names: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Returns the cells by column name. Empty for a header or a title."""
        return dict(zip(self.column_names, self.cells, strict=False))


class CsvFile(NamedTuple):
    """The delimiter of a file's first header, and all its records, including headers and titles."""

    delimiter: str
    rows: list[CsvRow]


def is_csv(path: Path) -> bool:
    """Returns whether the suffix of `path` is one for delimited text."""
    return path.suffix.lower() in (".csv", ".tsv", ".txt", "")


def read_csv_file(path: Path) -> CsvFile:
    """Reads a label file. A file that is absent or blank has only a header.

    Each header sets the delimiter of the rows below it, and is extended with any COLUMNS it lacks.

    Raises:
        UserError: If the file has no header, or parsing it could lose a label.
    """
    text = read_text(path).replace("\ufeff", "") if path.exists() else ""
    lines = io.StringIO(text if text.strip() else "id,label").readlines()
    line_index, first_delimiter = _find_first_header(path, lines)
    rows = _parse_title_lines(path, lines[:line_index], first_delimiter)
    delimiter = first_delimiter
    header_names: list[str] = []
    # Parse one record at a time, so that a line inside a quoted caption is never taken as a header.
    while line_index < len(lines):
        origin = f"{path}, line {line_index + 1}"
        header_delimiter = _detect_header_delimiter(lines[line_index])
        delimiter = header_delimiter or delimiter
        cells, line_count = _parse_record(lines, line_index, delimiter, origin)
        line_index += line_count
        if header_delimiter:
            header_names = list(map(normalize_column_name, cells))
            missing_names = [name for name in COLUMNS if name not in header_names]
            header_names += missing_names
            rows.append(CsvRow("", cells + missing_names, []))
        else:
            rows.append(CsvRow(origin, cells, _select_column_names(cells, header_names)))
    return CsvFile(first_delimiter, rows)


def _find_first_header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Returns the first header's line index and delimiter."""
    for line_index, line in enumerate(lines):
        if delimiter := _detect_header_delimiter(line):
            return line_index, delimiter
    raise UserError(f"{path} needs the columns id and label. Add a header line that names them.")


def _detect_header_delimiter(line: str) -> str | None:
    """Returns the delimiter with which `line` names the columns id and label, if there is one."""
    if "label" not in line.lower():
        return None
    for delimiter in _DELIMITERS:
        names = {normalize_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)}
        if {"id", "label"} <= names:
            return delimiter
    return None


def _parse_title_lines(path: Path, lines: list[str], delimiter: str) -> list[CsvRow]:
    """Parses the lines above the first header, which must not hold a label."""
    rows = []
    for line_number, line in enumerate(lines, 1):
        if re.match(_LABELLED_ROW_PATTERN, line):
            raise UserError(
                f"{path}, line {line_number} has a label above the header. Move it below."
            )
        rows.append(CsvRow("", next(csv.reader([line], delimiter=delimiter)), []))
    return rows


def _parse_record(
    lines: list[str], start_index: int, delimiter: str, origin: str
) -> tuple[list[str], int]:
    """Returns the cells of the record that starts at `start_index`, and its number of lines."""
    remaining_lines = map(lines.__getitem__, range(start_index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        cells = None
    if cells is None or _contains_another_row(cells):
        raise UserError(
            f"{origin} runs into the next row. Look for an unmatched quotation mark, or a missing "
            "line break."
        )
    return cells, reader.line_num


def _contains_another_row(cells: list[str]) -> bool:
    """Detects two rows that were parsed as one. A quoted line break alone is part of a caption."""
    sampler_indices = [index for index, cell in enumerate(cells) if index and cell in SAMPLERS]
    if len(sampler_indices) > 1:
        # The column before `chosen` is `split`, which two joined rows usually share.
        first_split, second_split = (cells[index - 1] for index in sampler_indices[:2])
        if first_split == second_split:
            return True
    multiline_cells = [cell for cell in cells if "\n" in cell]
    if any(map(CONTENT_HASH_PATTERN.fullmatch, cells)):
        return any(map(CONTENT_HASH_PATTERN.search, multiline_cells))
    is_format2_row = sampler_indices[:1] == [_CHOSEN_INDEX] and len(cells) >= _HASH_INDEX
    pattern = _SAMPLED_ROW_PATTERN if is_format2_row else _LABELLED_ROW_PATTERN
    return any(re.search(rf"(?m)\n{pattern}", cell) for cell in multiline_cells)


def _select_column_names(cells: list[str], header_names: list[str]) -> list[str]:
    """Returns the column names of the row `cells`, which are normally `header_names`.

    A row that was appended from next.csv has the layout of COLUMNS, even if the header differs.
    It is recognised by its content hash or its sampler name.
    """
    has_hash = len(cells) > _HASH_INDEX and CONTENT_HASH_PATTERN.fullmatch(cells[_HASH_INDEX])
    if has_hash and header_names[_HASH_INDEX] != "content_hash":
        return list(COLUMNS)
    has_sampler = len(cells) > _CHOSEN_INDEX and cells[_CHOSEN_INDEX] in SAMPLERS
    if (
        has_sampler
        and header_names[:2] == ["id", "label"]
        and header_names[_CHOSEN_INDEX] != "chosen"
    ):
        return list(COLUMNS)
    return header_names
