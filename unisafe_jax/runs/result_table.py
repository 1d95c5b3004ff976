"""Formats a small table of results as plain text, Markdown, LaTeX or CSV."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unisafe_jax.errors import escape_control_characters
from unisafe_jax.records import Record

_LATEX_ESCAPES = str.maketrans(
    {
        **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "[": "{[}",
        "]": "{]}",
    }
)
_MARKDOWN_SYMBOL = re.compile(r"[\\`*_\[\]<>|&!~$]")
# A number, with an optional deviation or interval. Markdown shows it correctly without escapes.
_NUMERIC_CELL = re.compile(r"\[?[-+]?\d[\d.,%±\[\] +-]*")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_DECIMAL_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def format_mean(mean: float | None, std: float | None = None) -> str:
    """Returns `0.1234` or `0.1234 ± 0.0056`, or `n/a` if `mean` is None or NaN."""
    if mean is None or math.isnan(mean):
        return "n/a"
    if std is None:
        return f"{mean:.4f}"
    return f"{mean:.4f} ± {std:.4f}"


def format_mean_and_std(values: Iterable[float | None]) -> str:
    """Formats the mean of `values`, with their sample standard deviation if there are several."""
    array = np.array(list(values), float)
    return format_mean(array.mean(), array.std(ddof=1) if len(array) > 1 else None)


def escape_csv_formula(value: Any) -> Any:
    """Prefixes an apostrophe to a string that a spreadsheet would evaluate as a formula.

    Control characters are escaped too. A value that is not a string is returned unchanged.
    """
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    if text.lstrip().startswith(_FORMULA_PREFIXES) and not _DECIMAL_NUMBER.fullmatch(text):
        return f"'{text}"
    return text


@dataclass
class ResultTable:
    """A table of formatted cells.

    Cells can come from users' tables, so each text is reduced to one line without control
    characters.

    Attributes:
        header: The column headings.
        rows: The cells of each row.
        title: The caption above the table.
        note: The text below the table.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    note: str = ""

    def __post_init__(self) -> None:
        self.header = [_flatten_text(heading) for heading in self.header]
        self.rows = [[_flatten_text(cell) for cell in row] for row in self.rows]
        self.title = _flatten_text(self.title)
        self.note = _flatten_text(self.note)

    @classmethod
    def from_records(
        cls, records: Iterable[Record], columns: dict[str, str], title: str = "", note: str = ""
    ) -> ResultTable:
        """Returns a table with one row per record.

        Args:
            records: A float gets four decimals, None is `n/a`, True is `yes` and False is empty.
            columns: The heading of each record key to show, in order.
            title: The caption above the table.
            note: The text below the table.
        """
        rows = [[_format_cell(record[key]) for key in columns] for record in records]
        return cls(list(columns.values()), rows, title, note)

    def to_text(self) -> str:
        """Returns the title, the aligned columns and the note, without a final newline."""
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
        return "\n".join(line for line in (self.title, *lines, self.note) if line)

    def to_markdown(self) -> str:
        """Returns a Markdown table, followed by the note."""
        separator = ["---"] * len(self.header)
        lines = [_format_markdown_row(row) for row in (self.header, separator, *self.rows)]
        if self.note:
            lines += ["", self.note]
        return "\n".join(lines) + "\n"

    def to_latex(self) -> str:
        """Returns a booktabs `tabular`, with the title and note in a comment."""
        alignments = "l" + "c" * (len(self.header) - 1)
        lines = [
            f"% {self.title}. {self.note}",
            rf"\begin{{tabular}}{{{alignments}}}",
            r"\toprule",
            _format_latex_row(self.header),
            r"\midrule",
            *map(_format_latex_row, self.rows),
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"

    def to_csv(self) -> str:
        """Returns the header and rows as CSV, with formulas escaped."""
        buffer = io.StringIO()
        writer = csv.writer(buffer)
        for row in (self.header, *self.rows):
            writer.writerow(map(escape_csv_formula, row))
        return buffer.getvalue()


def _flatten_text(text: str) -> str:
    return re.sub(r"[\t\n]", " ", escape_control_characters(text))


def _format_cell(value: Any) -> str:
    if value is None or isinstance(value, float):
        return format_mean(value)
    if isinstance(value, bool):
        return "yes" if value else ""
    return str(value)


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _escape_markdown(cell: str) -> str:
    cell = " ".join(cell.split())
    if _NUMERIC_CELL.fullmatch(cell):
        return cell
    return _MARKDOWN_SYMBOL.sub(r"\\\g<0>", cell)


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cell.translate(_LATEX_ESCAPES) for cell in cells) + r" \\"
