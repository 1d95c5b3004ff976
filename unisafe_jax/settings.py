"""Declares each flag once, as a dataclass field, for both the Python API and the command line."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import Field
from typing import Any, Self

from unisafe_jax.errors import UserError, format_list


def define_flag[T](
    default: T,
    help: str,
    *,
    choices: Sequence[str] = (),
    low: float = -math.inf,
    high: float = math.inf,
) -> T:
    """Returns a field of a `Settings` dataclass that is also a flag.

    For a tuple, `choices`, `low` and `high` apply to each element.

    Args:
        default: The default value.
        help: The text that --help shows.
        choices: The valid strings. If it is empty, any string is valid.
        low: The inclusive minimum of a number.
        high: The inclusive maximum of a number.
    """
    metadata = {"help": help, "choices": tuple(choices), "low": low, "high": high}
    return dataclasses.field(default=default, metadata=metadata)


def define_required_flag(help: str) -> Any:
    """Returns a field like that of `define_flag`, without a default."""
    return define_flag(dataclasses.MISSING, help)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base class of a group of flags. It validates them, and converts lists to tuples."""

    @classmethod
    def get_flags(cls) -> dict[str, Field[Any]]:
        """Returns the fields that are flags, by name."""
        return {field.name: field for field in dataclasses.fields(cls) if field.metadata}

    @classmethod
    def find_flag(cls, flag: str) -> Field[Any] | None:
        """Returns the field that is named `flag`, or None if this class does not define it."""
        return cls.get_flags().get(flag)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Creates an instance from `values`, ignoring the keys that are not flags of this class."""
        return cls(**{name: values[name] for name in cls.get_flags() if name in values})

    def __post_init__(self) -> None:
        for name, field in self.get_flags().items():
            value = getattr(self, name)
            if isinstance(value, list):
                value = tuple(value)
                object.__setattr__(self, name, value)
            validate_flag_value(name, field, value)


def validate_flag_value(name: str, field: Field[Any], value: Any) -> None:
    """Validates a flag's value.

    Args:
        name: The flag's name, without dashes.
        field: Its field, from `define_flag`.
        value: One value, or a tuple of values.

    Raises:
        UserError: A value is missing, repeated, not among the choices, or out of range.
    """
    values = value if isinstance(value, tuple) else (value,)
    if not values and field.default:
        raise UserError(f"--{name} needs at least one value.")
    if len(set(values)) < len(values) and not isinstance(values[0], os.PathLike):
        raise UserError(f"--{name} repeats a value: {format_list(values)}. List each value once.")
    choices = field.metadata["choices"]
    for element in values:
        if choices and element not in choices:
            raise UserError(f"--{name}={element} is unknown. Choose from: {', '.join(choices)}.")
        if isinstance(element, int | float):
            _check_range(name, element, field.metadata["low"], field.metadata["high"])


def _check_range(name: str, number: float, low: float, high: float) -> None:
    if math.isfinite(number) and low <= number <= high:
        return
    valid_range = f"at least {low}" if high == math.inf else f"between {low} and {high}"
    raise UserError(f"--{name}={number} is out of range: it must be finite and {valid_range}.")
