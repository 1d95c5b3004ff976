"""Table formats, one per module. A new module is discovered automatically.

Each module defines:
    SUFFIXES: The file name suffixes that it reads, in lower case.
    read(file, source): Takes the decompressed, seekable binary file and its `Source`. Yields each
        row as (location, record), such as ("line 3", {"text": "hello"}), or raises a UserError.
"""

from collections.abc import Callable
from typing import IO

from unisafe_jax.errors import UserError
from unisafe_jax.plugins import import_submodules
from unisafe_jax.posts.table import Rows, Source
from unisafe_jax.posts.table_io import open_decompressed, parse_file_name

_UNSUPPORTED_SPREADSHEET_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")


def get_format_readers() -> dict[str, Callable[[IO[bytes], Source], Rows]]:
    """Returns the `read` function of each supported suffix."""
    return {
        suffix: module.read for module in import_submodules(__name__) for suffix in module.SUFFIXES
    }


def read_rows(source: Source) -> Rows:
    """Yields every row of a file. An uncompressed file with an unknown suffix is read as CSV.

    Raises:
        UserError: If the format is not supported, or a row is malformed.
    """
    readers = get_format_readers()
    _, suffix, compression_suffix = parse_file_name(source.path.name)
    if suffix not in readers:
        problem = f"{source.path}: {suffix}{compression_suffix} files are not supported."
        if compression_suffix:
            raise UserError(f"{problem} Extract it.")
        if suffix in _UNSUPPORTED_SPREADSHEET_SUFFIXES:
            raise UserError(f"{problem} Save it as .xlsx or CSV.")
        suffix = ".csv"
    with open_decompressed(source.path) as file:
        yield from readers[suffix](file, source)
