"""Finds the settings field that a flag sets, and converts values to and from that field's type."""

import csv
import difflib
import io
import itertools
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, get_args, get_origin

from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.jobs.flagfiles import FlagAssignment
from unisafe_jax.posts.in_memory import InMemoryTable
from unisafe_jax.settings import Settings

# The settings classes whose fields are the flags of one command.
type SettingsClasses = Sequence[type[Settings]]

_MAX_LIST_ITEMS = 100_000
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
}


def collect_flags(settings_classes: SettingsClasses) -> dict[str, Field[Any]]:
    """Returns the fields that the classes declare as flags, by name."""
    flags = {}
    for settings_class in settings_classes:
        flags.update(settings_class.get_flags())
    return flags


def match_flag(
    settings_classes: SettingsClasses, assignment: FlagAssignment
) -> tuple[FlagAssignment, Field[Any]]:
    """Finds the field that an assignment sets, without converting its value.

    Returns:
        The assignment and the field. A boolean --NAME or --noNAME without a value is returned as
        NAME with the value `true` or `false`.

    Raises:
        UserError: If the flag is unknown, or is not boolean and has no value.
    """
    name, value, location = assignment
    if value is None:
        for boolean_name, text in ((name, "true"), (name.removeprefix("no"), "false")):
            field = _find_field(settings_classes, boolean_name)
            if field and _get_item_type(field) is bool:
                return FlagAssignment(boolean_name, text, location), field
    field = _find_field(settings_classes, name)
    if not field:
        hint = _format_unknown_flag_hint(settings_classes, assignment)
        raise UserError(f"{location}--{name} is not a flag of this command. {hint}")
    if value is None:
        raise UserError(f"{location}--{name} needs a value, as in --{name}=VALUE.")
    return assignment, field


def _find_field(settings_classes: SettingsClasses, name: str) -> Field[Any] | None:
    for settings_class in settings_classes:
        if field := settings_class.find_flag(name):
            return field
    return None


def _format_unknown_flag_hint(settings_classes: SettingsClasses, assignment: FlagAssignment) -> str:
    if assignment.is_from_preset:
        return "That preset is for another command."
    similar_names = difflib.get_close_matches(assignment.name, collect_flags(settings_classes), 1)
    return f"Did you mean --{similar_names[0]}?" if similar_names else "See --help."


def convert_value(assignment: FlagAssignment, field: Field[Any]) -> Any:
    """Converts an assignment's text or Python value to the type of `field`.

    Raises:
        UserError: If the value is not of that type, or is a list that is too long.
    """
    name, value, location = assignment
    if InMemoryTable in get_args(field.type) and not isinstance(value, str | os.PathLike):
        return InMemoryTable(value)
    item_type = _get_item_type(field)
    try:
        if get_origin(field.type) is not tuple:
            return _convert_item(value, item_type)
        items = itertools.islice(_iter_items(value, item_type), _MAX_LIST_ITEMS + 1)
        converted_items = tuple(_convert_item(item, item_type) for item in items)
    except ValueError, TypeError, KeyError:
        expected = _TYPE_NAMES[item_type]
        message = f"{location}--{name} takes {expected}, not {quote_truncated(value)}."
        if assignment.is_from_preset:
            message += " That preset is for another command."
        raise UserError(message) from None
    if len(converted_items) > _MAX_LIST_ITEMS:
        raise UserError(f"{location}--{name} takes at most {_MAX_LIST_ITEMS} values.")
    return converted_items


def _get_item_type(field: Field[Any]) -> Any:
    """Returns X for a field of the type X, `X | None` or `tuple[X, ...]`."""
    type_arguments = get_args(field.type)
    return type_arguments[0] if type_arguments else field.type


def _iter_items(value: Any, item_type: type) -> Iterator[Any]:
    """Text is a comma-separated list. In a list of integers, `0-9` is an inclusive range."""
    if not isinstance(value, str):
        yield from value if isinstance(value, Iterable) else [value]
        return
    cells = next(csv.reader([value], skipinitialspace=True), [])
    for text in filter(None, map(str.strip, cells)):
        bounds = re.fullmatch(r"(\d+)-(\d+)", text) if item_type is int else None
        if bounds and int(bounds[1]) <= int(bounds[2]):
            yield from range(int(bounds[1]), int(bounds[2]) + 1)
        else:
            yield text


def _convert_item(value: Any, item_type: type) -> Any:
    if item_type is Path:
        return expand_user_path(value) if os.fspath(value) else None
    if item_type is bool:
        return _BOOLEANS[str(value).lower()]
    if item_type is str:
        return str(value) if isinstance(value, numbers.Number) else str(os.fspath(value))
    if item_type is int and not isinstance(value, str):
        return operator.index(value)  # int() would silently truncate 2.5.
    return item_type(value)


def format_value(value: Any) -> str:
    """Returns the text that `convert_value` converts back to `value`."""
    if isinstance(value, tuple):
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="").writerow(value)
        return buffer.getvalue()
    return str(value).lower() if isinstance(value, bool) else str(value)


def map_paths(function: Callable[[Path], Path], value: Any) -> Any:
    """Applies `function` to a path, or to each path in a tuple. Other values are unchanged."""
    if isinstance(value, tuple):
        return tuple(map_paths(function, item) for item in value)
    return function(value) if isinstance(value, Path) else value
