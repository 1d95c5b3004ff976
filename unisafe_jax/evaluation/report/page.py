"""Collects tables, text and figures into one HTML page, and writes them as separate files too."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from unisafe_jax.errors import escape_control_characters
from unisafe_jax.runs.result_table import ResultTable

_PNG_DPI = 130
_CSS_PIXELS_PER_INCH = 90


@dataclass
class Section:
    """A section of the page. `table`, `add_text` and `add_figure` each append one item.

    Attributes:
        heading: The section's heading.
        directory: Where the files of its tables and figures are written.
        caveat: A warning that is shown below the heading, and in the files of later tables.
        items: The values that page.html renders.
    """

    heading: str
    directory: Path
    caveat: str = ""
    items: list[dict[str, Any]] = field(default_factory=list)

    def table(
        self,
        name: str,
        table: ResultTable,
        folded: bool = False,
        pictures: Sequence[list[str]] = (),
    ) -> None:
        """Appends a table, and writes it as Markdown, LaTeX and CSV. An empty table is skipped.

        Args:
            name: The stem of its file names.
            table: The table.
            folded: Whether the page shows it collapsed.
            pictures: For each row, the data URLs of its thumbnails. Only the page shows them.
        """
        if not table.rows:
            return
        thumbnails = pictures if any(pictures) else ()
        self.items.append({"table": table, "is_collapsed": folded, "thumbnails": thumbnails})
        table_with_caveat = table
        if self.caveat not in table.note:
            table_with_caveat = replace(table, note=f"{table.note} {self.caveat}".strip())
        self._prepare_path(f"{name}.md").write_bytes(table_with_caveat.to_markdown().encode())
        self._prepare_path(f"{name}.tex").write_bytes(table_with_caveat.to_latex().encode())
        self._prepare_path(f"{name}.csv").write_bytes(table.to_csv().encode())

    def add_text(self, title: str, *paragraphs: str) -> None:
        """Appends paragraphs of plain text under a title."""
        self.items.append({"title": title, "paragraphs": paragraphs})

    def add_figure(self, name: str, figure: Figure | None, title: str, note: str) -> None:
        """Appends a figure, and writes it as `name`.png and `name`.pdf. None is skipped."""
        if figure is None:
            return
        png_path = self._prepare_path(f"{name}.png")
        figure.savefig(png_path, dpi=_PNG_DPI)
        figure.savefig(self._prepare_path(f"{name}.pdf"))
        png_base64 = base64.b64encode(png_path.read_bytes()).decode()
        width = round(_CSS_PIXELS_PER_INCH * figure.get_figwidth())
        self.items.append({"png_base64": png_base64, "width": width, "title": title, "note": note})

    def _prepare_path(self, file_name: str) -> Path:
        self.directory.mkdir(parents=True, exist_ok=True)
        return self.directory / file_name


def write_page(
    path: Path, run_name: str, run_details: dict[str, str], sections: Sequence[Section]
) -> None:
    """Writes the self-contained HTML page.

    Args:
        path: The file to write.
        run_name: The page's title.
        run_details: The entries of the last section, which must include `Model` and `Store`.
        sections: The other sections, in order.
    """
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True)
    html = template.render(run_name=run_name, run_details=run_details, sections=sections)
    path.write_bytes(escape_control_characters(html).encode())
