"""What all commands share: argument parsing, --help, logging, error messages and exit statuses."""

import atexit
import gc
import io
import json
import logging
import os
import sys
import textwrap
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field
from typing import Any, NoReturn

from absl import flags

from launch.jax_setup import prepare_jax
from launch.lazy_imports import defer_unused_imports
from unisafe_jax.errors import (
    UserError,
    escape_control_characters,
    is_out_of_memory,
    quote_truncated,
)
from unisafe_jax.jobs.flag_values import collect_flags, convert_value, format_value, match_flag
from unisafe_jax.jobs.flagfiles import (
    INCLUDE_FLAGS,
    FlagAssignment,
    list_preset_names,
    locate_flagfile,
)
from unisafe_jax.records import Record
from unisafe_jax.settings import Settings

_HELP_ARGUMENTS = {"--help", "-h", "--helpfull"}
_EXIT_ERROR = 1
# The statuses that a shell reports for a process that SIGINT or SIGPIPE terminated.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141


class Command:
    """A command with its own absl flags, so that its --help lists no other command's flags.

    Args:
        description: The text at the top of --help. Its first line is the command's summary.
        *settings_classes: The classes whose fields are the command's flags.
    """

    def __init__(self, description: str | None, *settings_classes: type[Settings]) -> None:
        self.description = description or ""
        self.settings_classes = settings_classes

    def run(self, main: Callable[..., None], argv: Sequence[str] | None = None) -> int:
        """Calls `main`, and prints a user's mistake as one message without a traceback.

        Args:
            main: Takes the flags that are in `argv` as keyword arguments. Their values are still
                text, which `ResolvedFlags` converts.
            argv: The arguments after the command's name. The default is `sys.argv[1:]`.

        Returns:
            The exit status.
        """
        argv = sys.argv[1:] if argv is None else argv
        _configure_process()
        try:
            if _HELP_ARGUMENTS.intersection(argv):
                print(self._format_help())
            else:
                prepare_jax()
                main(**self._parse_arguments(argv))
            sys.stdout.flush()
        except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
            # Otherwise, the flush at exit would raise the same error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _EXIT_BROKEN_PIPE
        except (UserError, OSError) as error:
            _print_error("\n".join([str(error), *getattr(error, "__notes__", ())]))
            return _EXIT_ERROR
        except MemoryError:
            _print_error("out of memory. Split the input into smaller tables, or free some memory.")
            return _EXIT_ERROR
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            _print_error(
                "the device is out of memory. Stop other jobs that use it, or set "
                "CUDA_VISIBLE_DEVICES=-1 to run on the CPU."
            )
            return _EXIT_ERROR
        except KeyboardInterrupt as interrupt:
            print("Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
            return _EXIT_INTERRUPTED
        return 0

    def run_and_exit(self, main: Callable[..., None]) -> NoReturn:
        """Runs `main` with the process's arguments, and exits with its status."""
        run_with_fast_exit(lambda: self.run(main))

    def _create_flag_values(self) -> flags.FlagValues:
        """Defines every flag as a string, since the Python API shares the conversion of values."""
        flag_values = flags.FlagValues()
        for name, field in collect_flags(self.settings_classes).items():
            has_default = field.default is not MISSING and field.default is not None
            default = format_value(field.default) if has_default else None
            flags.DEFINE_string(name, default, _format_flag_help(field), flag_values)
        return flag_values

    def _parse_arguments(self, argv: Sequence[str]) -> dict[str, Any]:
        """Returns the text of each flag in `argv`, and all flagfiles and presets as `flagfile`.

        absl's own parser would keep the last of two values, and ignore a malformed flagfile line.
        """
        flag_values = self._create_flag_values()
        flagfile_paths = []
        for assignment in _split_arguments(argv):
            if assignment.name in INCLUDE_FLAGS:
                flagfile_paths.append(locate_flagfile(assignment))
                continue
            assignment, field = match_flag(self.settings_classes, assignment)
            if assignment.name not in flag_values:  # The --NAME_weight of a custom loss term.
                flags.DEFINE_string(assignment.name, None, "", flag_values)
            flag = flag_values[assignment.name]
            if flag.present:
                _check_repeated_flag(assignment, flag.value, field)
            flag.parse(assignment.value)
        texts = {name: flag_values[name].value for name in flag_values if flag_values[name].present}
        return texts | {"flagfile": flagfile_paths}

    def _format_help(self) -> str:
        flag_values = self._create_flag_values()
        presets = ", ".join(list_preset_names())
        flags.DEFINE_string("flagfile", None, "A file with one flag per line.", flag_values)
        flags.DEFINE_string("preset", None, f"A built-in flagfile: {presets}.", flag_values)
        lines = [self.description.strip(), "", "Flags:"]
        for name in flag_values:
            flag = flag_values[name]
            lines.append(f"  --{name}={flag.default}" if flag.default else f"  --{name}")
            lines.append(textwrap.indent(textwrap.fill(flag.help or "", 90), " " * 6))
        return "\n".join(lines)


def _format_flag_help(field: Field[Any]) -> str:
    sentences = [field.metadata["help"]]
    if choices := field.metadata["choices"]:
        sentences.append(f"Choices: {', '.join(choices)}.")
    if field.default is MISSING:
        sentences.append("Required.")
    return " ".join(sentences)


def _split_arguments(argv: Sequence[str]) -> Iterator[FlagAssignment]:
    """Accepts `--name=value`, `--name value` and `--name`."""
    remaining = deque(argv)
    while remaining:
        argument = remaining.popleft()
        if not argument.startswith("-"):
            raise UserError(
                f"Expected --name=value, not {argument!r}. Put a value with spaces in quotes."
            )
        name, equals_sign, value = argument.lstrip("-").partition("=")
        name = name.replace("-", "_")
        if equals_sign:
            yield FlagAssignment(name, value)
        elif remaining and not remaining[0].startswith("--"):
            yield FlagAssignment(name, remaining.popleft())
        else:
            yield FlagAssignment(name, None)


def _check_repeated_flag(assignment: FlagAssignment, previous_text: Any, field: Field[Any]) -> None:
    """A flag can be repeated only with an equal value, such as `0-1` and `0,1`."""
    previous_value = convert_value(assignment._replace(value=previous_text), field)
    if convert_value(assignment, field) != previous_value:
        raise UserError(
            f"--{assignment.name} is given twice, as {quote_truncated(previous_text)} and "
            f"{quote_truncated(assignment.value)}. Remove one. To pass a list, use commas."
        )


def run_with_fast_exit(get_exit_status: Callable[[], int]) -> NoReturn:
    """Calls `get_exit_status` and exits, without the interpreter's teardown of loaded modules.

    That teardown takes about a second for JAX and PyTorch. Threads are still joined, and the exit
    handlers that are registered during the call still run.
    """
    status: int | None = None

    # Exit handlers run in reverse order of registration, so this one runs after those.
    @atexit.register
    def exit_immediately() -> None:
        if status is None:  # An exception escaped, so Python exits as usual.
            return
        with suppress(OSError, ValueError):
            sys.stderr.flush()
            sys.stdout.flush()
        os._exit(status)

    status = get_exit_status()
    sys.exit(status)


def print_json_lines(records: Iterable[Record]) -> None:
    """Prints the records to standard output as JSON Lines."""
    for record in records:
        print(json.dumps(record))


def _print_error(message: str) -> None:
    print(escape_control_characters(f"error: {message}"), file=sys.stderr)


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, which a user's text could otherwise send to the terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


def _configure_process() -> None:
    """Applies the process-wide settings that a command can choose, but a library must not."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    for package in ("unisafe_jax", "encode"):
        logger = logging.getLogger(package)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):  # The console's encoding can lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The default threshold makes the garbage collector rescan JAX and PyTorch as they are imported.
    gc.set_threshold(100_000)
    defer_unused_imports()
