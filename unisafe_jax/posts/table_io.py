"""Opens a table file, decompresses it and decodes its lines, within the size limits."""

import bz2
import gzip
import io
import json
import lzma
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from unisafe_jax.errors import UserError
from unisafe_jax.posts.limits import MAX_EXPANSION, MAX_LINE_CHARACTERS, SAFE_EXPANDED_BYTES
from unisafe_jax.posts.parse_errors import wrap_parser_errors

_BLOCK_BYTES = 2**20
# The `surrogateescape` error handler decodes an invalid byte to one of these.
_UNDECODABLE_BYTE = re.compile("[\udc80-\udcff]")


def _open_single_zip_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    members = [
        member
        for member in archive.infolist()
        if not (member.is_dir() or member.filename.startswith("__"))  # macOS adds __MACOSX/.
    ]
    if len(members) != 1:
        raise ValueError(f"it holds {len(members):,} files, not one table; extract it")
    return archive.open(members[0])


_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_single_zip_member,
}


class FileName(NamedTuple):
    """The components of a name such as `Test.csv.gz`: `Test`, `.csv` and `.gz`.

    Both suffixes are in lower case, and either may be empty.
    """

    stem: str
    suffix: str
    compression_suffix: str


def parse_file_name(name: str) -> FileName:
    """Splits a file name into its stem and suffixes. `.tgz` is parsed as `.tar.gz`."""
    path = Path(re.sub(r"(?i)\.tgz$", ".tar.gz", name))
    compression_suffix = ""
    if path.suffix.lower() in _DECOMPRESSORS:
        compression_suffix = path.suffix.lower()
        path = Path(path.stem)
    return FileName(path.stem, path.suffix.lower(), compression_suffix)


def check_expansion(path: Path, expanded_bytes: int, compressed_bytes: int) -> None:
    """Raises a UserError if the file's compression ratio is that of a decompression bomb."""
    if expanded_bytes > SAFE_EXPANDED_BYTES + MAX_EXPANSION * compressed_bytes:
        raise UserError(
            f"{path} expands past the limit of {MAX_EXPANSION} times its size. If you trust it, "
            "decompress it, or save it without compression."
        )


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file's decompressed content as a seekable binary file.

    A compressed file or a pipe is first copied to a temporary file.

    Raises:
        UserError: If a compressed file is corrupt, or expands past the limit.
    """
    decompressor = _DECOMPRESSORS.get(parse_file_name(path.name).compression_suffix)
    with path.open("rb") as file:
        if not decompressor and file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            if decompressor:
                with wrap_parser_errors(path, "a compressed table"), decompressor(file) as content:
                    while block := content.read(_BLOCK_BYTES):
                        copy.write(block)
                        check_expansion(path, copy.tell(), file.tell())
            else:
                shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def read_text_lines(
    file: IO[bytes], path: Path, encoding: str, max_line_length: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    """Yields the lines of a file from its start, with line endings converted to `\\n`.

    Args:
        file: A seekable file. It stays open, so that it can be read again.
        path: The file's path, for messages.
        encoding: The value of --encoding, or empty for UTF-8. A byte-order mark overrides it.
        max_line_length: The maximum number of characters in a line.

    Raises:
        UserError: If `encoding` is unknown, or a line is too long or cannot be decoded.
    """
    file.seek(0)
    detected_encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    codec = encoding if encoding and detected_encoding == "utf-8" else detected_encoding
    try:
        text_file = io.TextIOWrapper(_NonClosingReader(file), codec, "surrogateescape")
    except LookupError:
        raise UserError(f"--encoding={encoding} is unknown. Try cp1252 or utf-8.") from None
    lines = iter(partial(text_file.readline, max_line_length + 1), "")
    with text_file, wrap_parser_errors(path, f"{codec} text"):
        for line_number, line in enumerate(lines, 1):
            if len(line) > max_line_length and not line.endswith("\n"):
                raise UserError(
                    f"{path}, line {line_number}: past the limit of {max_line_length:,} "
                    "characters. Write one post per line, and refer to images by their paths."
                )
            if not line.isascii() and _UNDECODABLE_BYTE.search(line):
                raise UserError(
                    f"{path}, line {line_number}: not {codec} text. Save the file as UTF-8, or "
                    "pass its encoding, such as --encoding=cp1252."
                )
            yield line.removeprefix("\ufeff") if line_number == 1 else line


class _NonClosingReader(io.BufferedReader):
    """Shares a file's descriptor without owning it, as `TextIOWrapper` closes what it wraps."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(io.FileIO(file.fileno(), closefd=False))
        self.seek(0)
