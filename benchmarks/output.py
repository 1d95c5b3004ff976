"""Prints results as Markdown."""


def print_row(*cells: object) -> None:
    """Prints a table row. It is flushed, because the next row can take minutes."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*headings: str) -> None:
    """Prints a table's heading row and its delimiter row."""
    print_row(*headings)
    print_row(*["---"] * len(headings))
