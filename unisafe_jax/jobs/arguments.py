"""Turns a job's keyword arguments, presets and flagfiles into its settings objects."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING
from pathlib import Path
from typing import Any

from unisafe_jax.errors import UserError
from unisafe_jax.jobs.flag_values import (
    SettingsClasses,
    collect_flags,
    convert_value,
    format_value,
    map_paths,
    match_flag,
)
from unisafe_jax.jobs.flagfiles import (
    INCLUDE_FLAGS,
    FlagAssignment,
    expand_flagfiles,
    format_flagfile_line,
)
from unisafe_jax.posts.in_memory import InMemoryTable
from unisafe_jax.settings import Settings, validate_flag_value

# A path argument of a job. None leaves it to a flagfile or to the default.
PathArgument = str | os.PathLike[str] | None
_OUTPUT_FLAGS = ("out", "overwrite")


class ResolvedFlags:
    """The settings of one job. `flags[TrainConfig]` returns the instance of that class.

    Each value is converted here, once, and is validated by the settings class that declares it.

    Args:
        settings_classes: The classes whose fields are the job's flags.
        values: Python values or their text, by flag name, including `preset` and `flagfile`. None
            means that the flag is not set.
        **named_values: More values, such as the job's positional arguments.

    Raises:
        UserError: If a flag is unknown, a value is invalid, or a required flag is not set.
    """

    def __init__(
        self, settings_classes: SettingsClasses, values: Mapping[str, Any], **named_values: Any
    ) -> None:
        self._fields = collect_flags(settings_classes)
        self._assignments: dict[str, FlagAssignment] = {}
        self._values: dict[str, Any] = {}
        for assignment in expand_flagfiles(list(_iter_assignments({**values, **named_values}))):
            assignment, field = match_flag(settings_classes, assignment)
            value = convert_value(assignment, field)
            if assignment.name not in self._fields:
                # No class declares a flag such as --NAME_weight, so none would validate it.
                validate_flag_value(assignment.name, field, value)
            self._assignments[assignment.name] = assignment
            self._values[assignment.name] = value
        for name, field in self._fields.items():
            if field.default is MISSING and not self._values.get(name):
                raise UserError(f"--{name} is required. {field.metadata['help']}")
        # All classes are built now, so that an invalid value fails before the job starts.
        self._settings: dict[type[Settings], Any] = {
            settings_class: settings_class.from_values(self._values)
            for settings_class in settings_classes
        }

    def __getitem__[S: Settings](self, settings_class: type[S]) -> S:
        if settings_class not in self._settings:
            self._settings[settings_class] = settings_class.from_values(self._values)
        return self._settings[settings_class]

    def is_set_by_user(self, name: str) -> bool:
        """Returns whether the flag's value comes from neither its default nor a preset."""
        return name in self._assignments and not self._assignments[name].is_from_preset

    def set_value(self, name: str, value: Any) -> None:
        """Overrides a flag. `value` must already have the flag's type."""
        self._values[name] = value
        self._settings.clear()

    def as_flagfile(self, command: str) -> str:
        """Returns a flagfile that repeats the job: all flags but the output, with absolute paths.

        Args:
            command: The command's name, for the usage comment on the first line.
        """
        defaults = {name: field.default for name, field in self._fields.items()}
        lines = [f"# unisafe {command} --flagfile=THIS_FILE --out=NEW_RUN"]
        for name, value in (defaults | self._values).items():
            if value is None or name in _OUTPUT_FLAGS or isinstance(value, InMemoryTable):
                continue
            lines.append(format_flagfile_line(name, format_value(map_paths(Path.resolve, value))))
        return "\n".join(lines) + "\n"


def _iter_assignments(values: Mapping[str, Any]) -> Iterator[FlagAssignment]:
    """Yields one assignment for each value that is set. `flagfile` and `preset` can be lists."""
    for name, value in values.items():
        is_file_list = name in INCLUDE_FLAGS and isinstance(value, list | tuple)
        for item in value if is_file_list else [value]:
            if item is not None:
                yield FlagAssignment(name, item)


def document_flags[Job: Callable[..., Any]](
    settings_classes: SettingsClasses,
) -> Callable[[Job], Job]:
    """Returns a decorator that appends the flags and their help to a job's docstring."""

    def extend_docstring(job: Job) -> Job:
        lines = [job.__doc__ or "", "Keyword arguments, in addition to `preset` and `flagfile`:"]
        for name, field in collect_flags(settings_classes).items():
            lines.append(f"    {name}: {field.metadata['help']}")
        job.__doc__ = "\n".join(lines)
        return job

    return extend_docstring
