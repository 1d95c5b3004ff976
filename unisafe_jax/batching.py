"""Splits sequences into chunks."""

from typing import Any


def split_into_chunks[Rows: Any](rows: Rows, size: int) -> list[Rows]:
    """Returns consecutive slices of a list or array. All have `size` rows, except the last."""
    return [rows[start : start + size] for start in range(0, len(rows), size)]
