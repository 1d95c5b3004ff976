"""Reads the column of --group_by, so that equal values match however a table spells them."""

import re
from collections.abc import Sequence
from decimal import Context, Decimal

import numpy as np

from unisafe_jax.store.split import Split

_MAX_NUMBER_LENGTH = 100
# The exponent needs its sign, as spreadsheets and pandas write it: 12e345 may be a hash.
_NUMBER = re.compile(r"[+-]?([0-9]+|[0-9]{1,3}(,[0-9]{3})+)(\.[0-9]*)?([eE][+-][0-9]{1,3})?")
_DATE_AT_MIDNIGHT = re.compile(r"([0-9]{4}-[0-9]{2}-[0-9]{2})[ T]00:00:00(\.0+)?")
_LARGE_SCIENTIFIC_NUMBER = re.compile(r"[0-9](\.[0-9]+)?[eE]\+[1-9][0-9]")


def normalize_group(cell: str) -> str:
    """Maps the spellings that a spreadsheet or pandas gives a value to one key.

    Args:
        cell: A cell of the column, such as `7`, `7.0`, `007`, `TRUE` or `2024-05-01 00:00:00`.

    Returns:
        The group's key. It is empty for a blank cell, which joins no group.
    """
    cell = cell.strip()
    if len(cell) <= _MAX_NUMBER_LENGTH and _NUMBER.fullmatch(cell):
        # A float would merge distinct ids of over 15 digits.
        number = Decimal(cell.replace(",", "")).normalize(Context(prec=_MAX_NUMBER_LENGTH))
        return format(number, "f")
    if date := _DATE_AT_MIDNIGHT.fullmatch(cell):
        return date[1]
    if cell.lower() in ("true", "false"):
        return cell.lower()
    return cell


def is_rounded_id(cell: str) -> bool:
    """Returns whether `cell` is a long integer that has lost digits, such as `1.23457E+11`."""
    cell = cell.strip()
    return bool(_LARGE_SCIENTIFIC_NUMBER.fullmatch(cell)) and (
        int(Decimal(cell).as_tuple().exponent) > 0
    )


def read_groups(splits: Sequence[Split], column: str) -> list[str]:
    """Reads the group key of each post.

    Args:
        splits: N posts in all. Each split must have the column.
        column: The value of --group_by.

    Returns:
        N keys, as `normalize_group` gives them.
    """
    return [
        normalize_group(cell)
        for split in splits
        for cell in split.read_required_cells(column, "group_by")
    ]


def compute_group_ids(splits: Sequence[Split], column: str) -> np.ndarray:
    """Numbers the groups.

    Args:
        splits: N posts in all. Each split must have the column.
        column: The value of --group_by.

    Returns:
        For each post (N,), the first row of its group, or its own row if its cell is blank.
    """
    first_rows: dict[str, int] = {}
    keys = enumerate(read_groups(splits, column))
    return np.array([first_rows.setdefault(key, row) if key else row for row, key in keys])
