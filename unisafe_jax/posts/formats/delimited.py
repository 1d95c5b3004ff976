"""Reads CSV and TSV. The delimiter, the quoting and the header's line are detected."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.posts.columns import IMAGE_SUFFIX
from unisafe_jax.posts.header import (
    HEADER_SEARCH_ROWS,
    HeaderCandidate,
    create_missing_header_error,
    find_header,
)
from unisafe_jax.posts.labels import is_label_word
from unisafe_jax.posts.limits import MAX_LINE_CHARACTERS
from unisafe_jax.posts.parse_errors import ParseErrorCollector
from unisafe_jax.posts.table import Rows, Source
from unisafe_jax.posts.table_io import read_text_lines

SUFFIXES = (".csv", ".tsv")
_DELIMITERS = ",\t;|"
_MAX_HEADER_CHARACTERS = 100_000
# A single token with a digit in it, such as `p17`.
_ID_LIKE = re.compile(r"\s*[^\s\d]*\d\S*\s*")

# Keyword arguments of `csv.reader`.
_Dialect = dict[str, Any]


def read(file: IO[bytes], source: Source) -> Rows:
    """Returns the rows below the header. Blank lines are skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header = _read_header(file, source)
    dialect = _detect_dialect(file, source, header)
    return _parse_rows(file, source, header, dialect)


def _read_header(file: IO[bytes], source: Source) -> HeaderCandidate:
    lines = read_text_lines(file, source.path, source.encoding)
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_ROWS))
    candidates = (
        HeaderCandidate(line_number, f"line {line_number}", cells, delimiter)
        for line_number, line in enumerate(first_lines, 1)
        for delimiter in _DELIMITERS
        for cells in csv.reader(
            [line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True
        )
    )
    header = find_header(source, candidates)
    if header is None:
        first_text = next(filter(str.strip, first_lines), "").strip()
        raise create_missing_header_error(source, first_text)
    return header


def _detect_dialect(file: IO[bytes], source: Source, header: HeaderCandidate) -> _Dialect:
    """Returns the first plausible dialect that parses the whole file, or else standard CSV."""
    standard_dialect: _Dialect = {}
    alternatives: list[_Dialect] = []
    if header.delimiter == "\t":
        # Most TSV writers never quote, so a quotation mark may belong to a caption.
        alternatives.append({"quotechar": None})
    if source.path.name.startswith("part-"):
        # Spark escapes a quotation mark with a backslash.
        alternatives.append({"escapechar": "\\"})
    if alternatives:
        for dialect in (standard_dialect, *alternatives):
            if _is_parseable(_parse_rows(file, source, header, dialect)):
                return dialect
    return standard_dialect


def _is_parseable(rows: Rows) -> bool:
    try:
        for _ in rows:
            pass
    except UserError:
        return False
    return True


def _parse_rows(
    file: IO[bytes], source: Source, header: HeaderCandidate, dialect: _Dialect
) -> Rows:
    columns = header.cells
    errors = ParseErrorCollector(
        source.path,
        f"The header has {len(columns)} fields. Put a field that contains {header.delimiter!r}, a "
        "quotation mark or a line break in double quotes, and double the quotes inside it.",
    )
    # The lines of the current record. A quoted line break makes it span several.
    record_lines: list[str] = []

    def iter_body_lines() -> Iterator[str]:
        lines = read_text_lines(file, source.path, source.encoding)
        for line in itertools.islice(lines, header.number, None):
            record_lines.append(line)
            yield line

    reader = csv.reader(
        iter_body_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True, **dialect
    )
    while True:
        line_number = header.number + reader.line_num + 1
        record_lines.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            errors.add_error(_describe_error(line_number, _explain_csv_error(error), record_lines))
            continue
        if cells is None:
            break
        if len(record_lines) == 1 and not "".join(cells).strip():
            continue
        if len(cells) < len(columns):
            errors.add_error(_describe_error(line_number, "missing columns", record_lines))
        elif "".join(cells[len(columns) :]).strip():
            errors.add_error(_describe_error(line_number, "too many columns", record_lines))
        elif len(record_lines) > 1 and _is_merged_record(record_lines, cells, header.delimiter):
            raise UserError(
                f"{source.path}, lines {line_number} to {line_number + len(record_lines) - 1} each "
                "look like a row, but quotation marks make them one. Double any literal quotation "
                "mark. If they are one post, remove the line break or use JSON Lines."
            )
        else:
            record = {column: cell for column, cell in zip(columns, cells, strict=False) if column}
            yield f"line {line_number}", record
    errors.raise_if_errors()


def _explain_csv_error(error: csv.Error) -> str:
    # The csv module has one exception type and no error codes.
    if "expected after" in str(error):
        return "text follows a closing quote"
    return "a quote is never closed"


def _describe_error(line_number: int, reason: str, record_lines: list[str]) -> str:
    first_line = record_lines[0].rstrip("\n")
    return f"line {line_number}: {reason} in {quote_truncated(first_line)}"


def _is_merged_record(record_lines: list[str], cells: list[str], delimiter: str) -> bool:
    """Returns whether unescaped quotation marks seem to have merged several rows into `cells`.

    That is so if every line has all fields, and some single-line field is an id, an image name or
    a label in every line.
    """
    rows = [line.split(delimiter) for line in record_lines if line.strip()]
    if len(rows) < 2 or any(len(row) != len(cells) for row in rows):
        return False
    return any(
        "\n" not in cell and all(_is_structured_value(row[index]) for row in rows)
        for index, cell in enumerate(cells)
    )


def _is_structured_value(value: str) -> bool:
    return bool(_ID_LIKE.fullmatch(value) or IMAGE_SUFFIX.search(value) or is_label_word(value))
