"""Reports a table's syntax errors, and its parser's exceptions, as a UserError."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from unisafe_jax.errors import UserError

_MAX_LISTED_ERRORS = 8
_MAX_REASON_CHARACTERS = 200


class ParseErrorCollector:
    """Collects the errors of one file, so that a single message lists the first several.

    Args:
        file: The file's path or name.
        remedy: The sentence that ends the message.
    """

    def __init__(self, file: object, remedy: str) -> None:
        self._file = file
        self._remedy = remedy
        self._descriptions: list[str] = []

    def add_error(self, description: str) -> None:
        """Records an error. The eighth raises at once, so the rest of the file is not parsed."""
        self._descriptions.append(description)
        if len(self._descriptions) == _MAX_LISTED_ERRORS:
            self.raise_if_errors()

    def raise_if_errors(self) -> None:
        """Raises a UserError that lists the recorded errors, if there are any."""
        if self._descriptions:
            details = "\n  ".join(self._descriptions)
            raise UserError(f"{self._file} has malformed rows:\n  {details}\n{self._remedy}")


@contextmanager
def wrap_parser_errors(path: Path, format_name: str) -> Iterator[None]:
    """Converts a library's exception on a corrupt file to a UserError.

    Args:
        path: The file that is being read.
        format_name: Completes `cannot be read as`, as in `an Excel workbook`.
    """
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:  # Each library has different exception types for a corrupt file.
        is_system_error = isinstance(error, OSError) and error.errno
        if is_system_error:
            raise
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:_MAX_REASON_CHARACTERS]
        raise UserError(f"{path} cannot be read as {format_name}: {reason}.") from None
