"""Finds the header of a delimited file or a worksheet, which may be below a title."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.table import Source, normalize_column_name

log = logging.getLogger(__name__)
HEADER_SEARCH_ROWS = 30
# A row above the header with fewer non-empty cells is always treated as a title.
_MIN_DATA_ROW_CELLS = 3


class HeaderCandidate(NamedTuple):
    """One of a table's first rows, split into cells.

    Attributes:
        number: The row's number, starting at 1.
        location: The row's name in messages, such as `line 3`.
        cells: The row's cells.
        delimiter: The character that the row was split on. Empty for a worksheet.
    """

    number: int
    location: str
    cells: list[str]
    delimiter: str = ""


def find_header(source: Source, candidates: Iterable[HeaderCandidate]) -> HeaderCandidate | None:
    """Selects the first candidate with the most cells in `source.header_names`.

    Args:
        source: The file.
        candidates: Its first rows in order, each once for every possible delimiter.

    Returns:
        The header with normalized column names, or None if no candidate has a known name.

    Raises:
        UserError: If the header repeats a name, or a row above it may be a post or a header.
    """
    rows = [row._replace(cells=list(map(normalize_column_name, row.cells))) for row in candidates]
    known_name_counts = [_count_known_names(row, source) for row in rows]
    if not any(known_name_counts):
        return None
    header_index = known_name_counts.index(max(known_name_counts))
    header = rows[header_index]
    repeated_names = [name for name, count in Counter(header.cells).items() if name and count > 1]
    if repeated_names:
        raise UserError(
            f"{source.path}, {header.location}: the header repeats {format_list(repeated_names)}. "
            "Give each column a distinct name."
        )
    for row in rows[:header_index]:
        _check_skipped_row(row, header, source)
    return header


def create_missing_header_error(source: Source, first_row: str) -> UserError:
    """Returns the error for a table in which `find_header` found no header."""
    return UserError(
        f"{source.path} has no header with a known column; it starts with "
        f"{quote_truncated(first_row)}. Add a header such as id,img,text,label, or name the "
        "columns with --text_column and --image_column."
    )


def _count_known_names(row: HeaderCandidate, source: Source) -> int:
    return len(set(row.cells).intersection(source.header_names))


def _count_filled_cells(row: HeaderCandidate) -> int:
    return sum(map(bool, row.cells))


def _check_skipped_row(row: HeaderCandidate, header: HeaderCandidate, source: Source) -> None:
    """Raises unless `row`, which precedes `header`, can be skipped without losing a post."""
    has_same_delimiter = row.delimiter == header.delimiter
    if has_same_delimiter:
        min_cell_count = max(_MIN_DATA_ROW_CELLS, _count_filled_cells(header))
        is_ambiguous = _count_filled_cells(row) >= min_cell_count
    else:
        is_ambiguous = _count_known_names(row, source) > 1
    if is_ambiguous:
        raise UserError(
            f"{source.path}, {row.location} looks like a post or a header, but {header.location} "
            "has more known column names. Move the header to the top, or quote the caption in "
            f"{header.location}."
        )
    if has_same_delimiter and any(row.cells):
        log.info("%s, %s: skipped as a title above the header.", source.path, row.location)
