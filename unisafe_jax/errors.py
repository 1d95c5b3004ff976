"""The exception for invalid user input, and helpers that format error messages."""

import importlib.util
import re
import sys
from collections.abc import Iterable

# The libraries of these extras have no build for Python 3.15.
_PYTHON_3_14_EXTRAS = ("ocr", "ray")
_OUT_OF_MEMORY = re.compile(
    "RESOURCE_EXHAUSTED|OutOfMemoryError|out of memory|can't allocate memory"
)
# Control codes other than tab and newline, line separators, bidirectional controls and surrogates.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


class UserError(ValueError):
    """Invalid input or flags. The message names the file, row or flag, its value and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether Python, JAX, PyTorch or CUDA failed to allocate memory."""
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(repr(error)))


def format_list(items: Iterable[object], limit: int = 8, separator: str = ", ") -> str:
    """Joins the first `limit` items, followed by `and N more` if there are others."""
    texts = [str(item) for item in items]
    if len(texts) > limit:
        texts = [*texts[:limit], f"and {len(texts) - limit} more"]
    return separator.join(texts)


def quote_truncated(value: object, limit: int = 60) -> str:
    """Quotes a user's value, truncated to `limit` characters, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= limit else text[:limit] + "...")


def escape_control_characters(text: str) -> str:
    """Replaces the characters that a terminal or typesetter interprets with escape sequences.

    Tabs and newlines are preserved.
    """
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def require_extra(extra: str, *modules: str) -> None:
    """Checks that an optional dependency is installed, without importing it.

    Args:
        extra: The name of the extra in pyproject.toml.
        modules: The top-level modules that it provides.

    Raises:
        UserError: A module is missing. The message has the command that installs it.
    """
    missing_modules = [name for name in modules if importlib.util.find_spec(name) is None]
    if not missing_modules:
        return
    if extra in _PYTHON_3_14_EXTRAS and sys.version_info >= (3, 15):
        raise UserError(
            f"The {extra} extra needs Python 3.14, because its libraries have no build for later "
            f'versions. In a Python 3.14 environment, run: pip install -e ".[{extra}]"'
        )
    raise UserError(
        f"This needs the {extra} extra ({missing_modules[0]} is not installed). "
        f'In the project\'s directory, run: pip install -e ".[{extra}]"'
    )
