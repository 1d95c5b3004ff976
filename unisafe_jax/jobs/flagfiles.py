"""Expands --flagfile and --preset. Unlike absl, it reports a malformed line as an error."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.files.text import expand_user_path, read_text

PRESET_DIRECTORY = Path(__file__).parents[2] / "launch" / "flags"
INCLUDE_FLAGS = ("flagfile", "preset")
# --name, then optionally a quoted or unquoted value after = or a space, then optionally a comment.
_LINE_PATTERN = re.compile(
    r"""--?(?P<name>\w[\w-]*)
    (?: (?:\s*=|\s+(?![\s\#])) \s*? (?: \s*"(?P<double>[^"]*)" | \s*'(?P<single>[^']*)'
      | \s*“(?P<curly>[^”]*)” | (?P<unquoted>.*?) ) )?
    (?:\s+\#.*)?""",
    re.VERBOSE,
)


class FlagAssignment(NamedTuple):
    """One use of a flag, on the command line, in a flagfile or as a keyword argument.

    Attributes:
        name: The flag's name, without dashes.
        value: Text, or any Python value from a keyword argument. None if no value was written.
        location: The prefix of error messages, as in `a.flags, line 2: `. Empty outside flagfiles.
    """

    name: str
    value: Any
    location: str = ""

    @property
    def is_from_preset(self) -> bool:
        return self.location.startswith(str(PRESET_DIRECTORY))


def list_preset_names() -> list[str]:
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.flags"))


def expand_flagfiles(
    assignments: Sequence[FlagAssignment], parent_files: tuple[Path, ...] = ()
) -> list[FlagAssignment]:
    """Recursively replaces each --flagfile and --preset with the assignments in its file.

    Args:
        assignments: The assignments of a command line, a call or a flagfile.
        parent_files: The chain of flagfiles that `assignments` came from, outermost first.

    Returns:
        The assignments in order of rising precedence: the included ones, then the direct ones.
    """
    included = []
    direct = []
    for assignment in assignments:
        if assignment.name in INCLUDE_FLAGS:
            path = locate_flagfile(assignment, parent_files)
            file_assignments = list(_read_flagfile(path))
            included += expand_flagfiles(file_assignments, (*parent_files, path.resolve()))
        else:
            direct.append(assignment)
    return included + direct


def locate_flagfile(assignment: FlagAssignment, parent_files: tuple[Path, ...] = ()) -> Path:
    """Returns the file that a --flagfile or --preset assignment names.

    A relative path is looked up beside the including flagfile, and then in the working directory.

    Raises:
        UserError: If the file does not exist, or is one of `parent_files`.
    """
    name, value, location = assignment
    if name == "preset":
        preset_names = list_preset_names()
        if value not in preset_names:
            choices = format_list(preset_names, 30)
            raise UserError(f"{location}--preset={value} is unknown. Choose from: {choices}.")
        return PRESET_DIRECTORY / f"{value}.flags"
    path = expand_user_path(value or "")
    if parent_files and (parent_files[-1].parent / path).is_file():
        path = parent_files[-1].parent / path
    if not path.is_file():
        raise UserError(f"{location}--flagfile={value}: there is no such file.")
    if path.resolve() in parent_files:
        raise UserError(f"{location}--flagfile={value} includes itself. Remove this line.")
    return path


def _read_flagfile(path: Path) -> Iterator[FlagAssignment]:
    line_numbers: dict[str, int] = {}
    for line_number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if not line or line.startswith(("#", "//")):
            continue
        assignment = _parse_line(line, location=f"{path}, line {line_number}: ")
        name = assignment.name
        if name in line_numbers and name not in INCLUDE_FLAGS:
            raise UserError(
                f"{assignment.location}--{name} is already set on line {line_numbers[name]}. "
                "Remove one of the two lines."
            )
        line_numbers[name] = line_number
        yield assignment


def _parse_line(line: str, location: str) -> FlagAssignment:
    match = _LINE_PATTERN.fullmatch(line)
    # An unquoted value that contains ` --name` is a second flag on the same line.
    if not match or re.search(r"\s--\w", match["unquoted"] or ""):
        raise UserError(f"{location}expected one --name=value, but found {quote_truncated(line)}.")
    name = match["name"].replace("-", "_").lower()
    for quoted_value in match.group("double", "single", "curly"):
        if quoted_value is not None:
            return FlagAssignment(name, quoted_value, location)
    value = match["unquoted"]
    return FlagAssignment(name, None if value is None else value.strip(), location)


def format_flagfile_line(name: str, value: str) -> str:
    """Returns a flagfile line that parses back to exactly `value`."""
    needs_quotes = value != value.strip() or re.search(r"""^["'“]|\s(#|--)""", value)
    if not needs_quotes:
        return f"--{name}={value}"
    quote = "'" if '"' in value else '"'
    return f"--{name}={quote}{value}{quote}"
