"""Reads Excel workbooks: the only sheet with a header, or several that are named for splits."""

import io
import itertools
import logging
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.header import (
    HEADER_SEARCH_ROWS,
    HeaderCandidate,
    create_missing_header_error,
    find_header,
)
from unisafe_jax.posts.parse_errors import wrap_parser_errors
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.posts.table import Rows, Source
from unisafe_jax.posts.table_io import check_expansion

log = logging.getLogger(__name__)
SUFFIXES = (".xlsx", ".xlsm")
# openpyxl warns about styles and extensions that it would lose on saving, which never happens here.
warnings.filterwarnings("ignore", module=r"openpyxl\.")


class _Workbook:
    """Reads a workbook's cell values, and the formulas of the cells that have none.

    A caption that starts with `=` may be saved as a formula without a value. openpyxl loads either
    values or formulas, so the file is opened twice.
    """

    def __init__(self, file: IO[bytes]) -> None:
        import openpyxl  # A top-level import would slow the start of every command.

        self._values = openpyxl.load_workbook(file, read_only=True, data_only=True)
        self._formulas = openpyxl.load_workbook(file, read_only=True, data_only=False)
        self.sheet_titles: list[str] = [sheet.title for sheet in self._values.worksheets]

    def iter_rows(self, title: str) -> Iterator[list[Any]]:
        """Yields the values of each row of the sheet `title`."""
        from openpyxl.utils.escape import unescape

        value_sheet = self._values[title]
        formula_sheet = self._formulas[title]
        # Some writers state too few rows in the sheet's dimensions.
        value_sheet.reset_dimensions()
        formula_sheet.reset_dimensions()
        for cells, formulas in zip(value_sheet.rows, formula_sheet.values, strict=True):
            values = (
                formula if cell.value is None and cell.data_type == "n" else cell.value
                for cell, formula in zip(cells, formulas, strict=True)
            )
            yield [unescape(value) if isinstance(value, str) else value for value in values]


def read(file: IO[bytes], source: Source) -> Rows:
    """Yields the non-blank rows below each sheet's header."""
    with wrap_parser_errors(source.path, "an Excel workbook"):
        expanded_bytes = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        check_expansion(source.path, expanded_bytes, file.seek(0, io.SEEK_END))
        workbook = _Workbook(file)
        headers = _find_sheet_headers(workbook, source)
        if len(headers) > 1 and not all(map(infer_split_name, headers)):
            raise UserError(
                f"{source.path} has posts on the sheets {format_list(headers)}. Keep one, or name "
                "them train, dev and test."
            )
        # With a single sheet, a split in the file name takes precedence over the sheet's title.
        uses_sheet_splits = len(headers) > 1 or not infer_split_name(source.path.stem)
        for title, header in headers.items():
            split = infer_split_name(title) if uses_sheet_splits else None
            yield from _read_sheet(workbook, title, header, split)


def _find_sheet_headers(workbook: _Workbook, source: Source) -> dict[str, HeaderCandidate]:
    """Returns the headers by sheet title. Raises if a split's sheet, or every sheet, lacks one."""
    headers = {}
    for title in workbook.sheet_titles:
        first_rows = list(itertools.islice(workbook.iter_rows(title), HEADER_SEARCH_ROWS))
        candidates = (
            HeaderCandidate(row_number, f"row {row_number}", [str(value or "") for value in row])
            for row_number, row in enumerate(first_rows, 1)
        )
        if header := find_header(source, candidates):
            headers[title] = header
        elif infer_split_name(title) or (not headers and title == workbook.sheet_titles[-1]):
            raise create_missing_header_error(source, f"{title}: {first_rows[:1]}")
        elif first_rows:
            log.info("%s, sheet %s: ignored, as it has no header.", source.path, title)
    return headers


def _read_sheet(
    workbook: _Workbook, title: str, header: HeaderCandidate, split: str | None
) -> Rows:
    default_cells = {"split": split} if split else {}
    rows = itertools.islice(workbook.iter_rows(title), header.number, None)
    for row_number, row in enumerate(rows, header.number + 1):
        record = {name: value for name, value in itertools.zip_longest(header.cells, row) if name}
        if any(str(value).strip() for value in record.values() if value is not None):
            yield f"sheet {title} row {row_number}", default_cells | record
