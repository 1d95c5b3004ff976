"""Writes label files: a table of candidates to fill in, or one annotation at a time."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from unisafe_jax.errors import UserError, escape_control_characters
from unisafe_jax.files.atomic_output import write_output_file
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.records import Record
from unisafe_jax.runs.result_table import escape_csv_formula
from unisafe_jax.store.annotation_file import COLUMNS, CsvRow, is_csv, read_csv_file
from unisafe_jax.store.annotations import Annotation, merge_annotations, resolve_rows
from unisafe_jax.store.post_index import PostIdIndex, RowKey

_LOCK_TIMEOUT_SECONDS = 30
_MONTH_PATTERN = (
    "(?:january|february|march|april|june|july|august|september|october|november|december"
    "|jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec)"
)
# What a spreadsheet may parse as a number, date, time or boolean, and so save in another form.
_PARSED_VALUE_PATTERN = re.compile(
    rf"(?=.*\d)(?:{_MONTH_PATTERN}|[\d\s.,:/%$€£¥()+-]|(?<=[\d\s])(?:[ap]m|[etz]))++"
    r"|true|false|'.*",
    re.IGNORECASE,
)


class WriteConflictError(Exception):
    """Another writer has changed the post's annotation."""


class AnnotationWriter:
    """Edits one annotation at a time in a CSV label file, and preserves its other content.

    Each change reads the file again, since other processes and people may edit it.

    Args:
        path: The label file, which need not exist.
        index: The store's posts.
    """

    def __init__(self, path: Path, index: PostIdIndex) -> None:
        if not is_csv(path):
            raise UserError(f"--labels={path}: the page writes only CSV. Save the file as .csv.")
        self._path = path
        self._index = index

    def replace_annotation(
        self, key: RowKey, expected: Annotation | None, replacement: Annotation | None
    ) -> None:
        """Atomically replaces the annotation of the post at `key`. None stands for no annotation.

        Raises:
            WriteConflictError: If the file's annotation is not `expected`.
            UserError: If another writer holds the lock for longer than the timeout.
        """
        with write_output_file(self._path, True, [], _LOCK_TIMEOUT_SECONDS) as file:
            delimiter, rows = read_csv_file(self._path)
            resolved_rows = resolve_rows(((row.origin, row.to_dict()) for row in rows), self._index)
            matches = [row for row in resolved_rows if row.key == key]
            if merge_annotations(matches).get(key) != expected:
                raise WriteConflictError
            post_origins = {match.reference.origin for match in matches}
            post_rows = [row for row in rows if row.origin in post_origins]
            output_rows = [row for row in rows if row.origin not in post_origins]
            if replacement and post_rows:
                merged_row = self._format_row(key, replacement, post_rows)
                output_rows.insert(rows.index(post_rows[0]), merged_row)
            elif replacement:
                output_rows.append(self._format_row(key, replacement, [_create_blank_row(rows)]))
            text = _format_csv(map(_pad_cells, output_rows), delimiter)
            # Without its byte-order mark, Excel would decode the file in a legacy code page.
            has_bom = self._path.exists() and self._path.read_bytes().startswith(codecs.BOM_UTF8)
            file.write(text.encode("utf-8-sig" if has_bom else "utf-8"))

    def _format_row(
        self, key: RowKey, annotation: Annotation, previous_rows: Sequence[CsvRow]
    ) -> CsvRow:
        """Returns a post's row, with the first of `previous_rows`' columns and the user's cells."""
        split_name, _ = key
        cell_by_name: dict[str, Any] = {}
        for row in previous_rows:
            cell_by_name |= row.to_dict()
        cell_by_name |= {
            "id": format_id_cell(self._index.get_id(key)),
            "label": annotation.label,
            "split": split_name,
            "chosen": annotation.chosen_by,
            "checked": "yes" if annotation.is_checked else "",
            "content_hash": self._index.get_content_hash(key),
            "random_rank": annotation.random_rank,
        }
        first_row = previous_rows[0]
        named_cells = [cell_by_name.get(name) for name in first_row.column_names]
        unnamed_cells = first_row.cells[len(named_cells) :]
        return first_row._replace(cells=named_cells + unnamed_cells)


def _create_blank_row(rows: Sequence[CsvRow]) -> CsvRow:
    """Returns a row without cells, under the last header of `rows`."""
    header = next(row for row in reversed(rows) if not row.column_names)
    return CsvRow("", [], list(map(normalize_column_name, header.cells)))


def _pad_cells(row: CsvRow) -> list[Any]:
    return row.cells + [""] * (len(row.column_names) - len(row.cells))


def _format_csv(rows: Iterable[Sequence[Any]], delimiter: str = ",") -> str:
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue()


def format_candidate_table(records: Iterable[Record]) -> bytes:
    """Returns the records of `label --next` as UTF-8 CSV that is safe to open in a spreadsheet."""
    rows: list[Sequence[Any]] = [COLUMNS]
    for record in records:
        other_cells = [escape_csv_formula(record[name]) for name in COLUMNS[1:]]
        rows.append([format_id_cell(record["id"]), *other_cells])
    return _format_csv(rows).encode()


def format_id_cell(post_id: object) -> str:
    """Returns an id as a CSV cell, after an apostrophe if a spreadsheet would alter it.

    A number of up to 11 digits stays as it is for programs that read the file. It can lose only
    its leading zeros, which PostIdIndex restores.
    """
    text = str(post_id)
    if _PARSED_VALUE_PATTERN.fullmatch(text) and not re.fullmatch(r"[0-9]{1,11}", text):
        return f"'{escape_control_characters(text)}"
    return escape_csv_formula(text)
