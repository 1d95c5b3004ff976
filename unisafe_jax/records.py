"""The records that jobs return: flat dictionaries of JSON values."""

from collections.abc import Iterable
from typing import Any

Record = dict[str, Any]


def replace_nan_with_none(records: Iterable[Record]) -> list[Record]:
    """Returns copies of `records` in which each NaN value is None, since JSON has no NaN."""
    # Only NaN differs from itself. Unlike math.isnan, the comparison accepts values of any type.
    return [
        {key: value if value == value else None for key, value in record.items()}
        for record in records
    ]
