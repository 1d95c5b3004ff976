"""Reads text files and paths that users supply."""

import json
import os
from pathlib import Path

from unisafe_jax.errors import UserError


def read_text(path: Path) -> str:
    """Returns a file's text, with Unix line endings and without a byte-order mark.

    UTF-16 and UTF-32 are detected from the first bytes. Any other file is decoded as UTF-8.

    Raises:
        UserError: The file is not valid in that encoding.
    """
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise UserError(
            f"{path}, line {line_number}: not {error.encoding} text. Save it as UTF-8."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expands a leading `~`. Unlike `Path.expanduser`, it does not raise for an unknown `~name`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
