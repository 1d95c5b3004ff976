"""Reads WebDataset: a tar archive in which a post's files share their name up to the first dot."""

import itertools
import json
import tarfile
from collections.abc import Iterable, Iterator
from operator import attrgetter
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.posts.columns import IMAGE_SUFFIX
from unisafe_jax.posts.labels import is_label_word
from unisafe_jax.posts.limits import MAX_FILE_BYTES
from unisafe_jax.posts.parse_errors import wrap_parser_errors
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.posts.table import Rows, Source, is_binary

SUFFIXES = (".tar",)
_COLUMN_BY_EXTENSION = {"txt": "text", "cls": "label"}
_TABLE_EXTENSIONS = ("csv", "tsv", "jsonl", "parquet", "xlsx")


class _Member(NamedTuple):
    """A file of the archive: `a/7.left.jpg` has the key `a/7` and the extension `left.jpg`."""

    key: str
    extension: str
    content: bytes


def read(file: IO[bytes], source: Source) -> Rows:
    """Yields a row for each run of consecutive files with the same key."""
    with (
        wrap_parser_errors(source.path, "a WebDataset"),
        tarfile.TarFile(fileobj=file, stream=True) as archive,
    ):
        for key, members in itertools.groupby(_read_members(archive, source), attrgetter("key")):
            yield f"sample {quote_truncated(key)}", _build_record(key, members, source)
        # tarfile treats a corrupt or missing header as the end, so the end marker is verified.
        file.seek(archive.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it is truncated or corrupt")


def _build_record(key: str, members: Iterable[_Member], source: Source) -> dict[str, Any]:
    record: dict[str, Any] = {"id": key, "image": []}
    # Class or split directories, and dots in an image's stem, suggest an ordinary archive.
    *directory_names, _ = key.split("/")
    has_ordinary_path = any(
        is_label_word(name) or infer_split_name(name) for name in directory_names
    )
    for _, extension, content in members:
        if IMAGE_SUFFIX.search(f".{extension}"):
            record["image"].append({"bytes": content, "path": None})
            has_ordinary_path |= "." in extension
        elif extension == "json":
            metadata = json.loads(content)
            fields = metadata if isinstance(metadata, dict) else {extension: metadata}
            # The sample's other files take precedence over its metadata.
            record = fields | record
        elif extension in _COLUMN_BY_EXTENSION or not is_binary(content):
            record[_COLUMN_BY_EXTENSION.get(extension, extension)] = content.decode()
        elif extension != "npy":
            record["image"].append(content)
    if has_ordinary_path and record.keys() == {"id", "image"}:
        raise UserError(f"{source.path} is an archived directory, not a WebDataset. Extract it.")
    return record


def _read_members(archive: tarfile.TarFile, source: Source) -> Iterator[_Member]:
    """Validates each file and reads it into memory. Nothing is extracted to disk."""
    for member in archive:
        path = PurePosixPath(member.name)
        origin = f"{source.path}, {quote_truncated(member.name)}"
        if path.is_absolute() or ".." in path.parts or not (member.isfile() or member.isdir()):
            raise UserError(
                f"{origin} is a link, or leads outside the archive. Create the archive from "
                "regular files with relative paths."
            )
        if member.size > MAX_FILE_BYTES:
            raise UserError(
                f"{origin} has {member.size:,} bytes, past the limit of {MAX_FILE_BYTES:,} bytes. "
                "Reduce its size, or remove its sample from the archive."
            )
        if member.issparse():
            raise UserError(
                f"{origin} is a sparse file, which is not supported. Create the archive again "
                "without tar's --sparse option."
            )
        stem, _, extension = path.name.partition(".")
        extension = extension.lower()
        if extension in _TABLE_EXTENSIONS:
            raise UserError(f"{origin} is a table, so the archive is not a WebDataset. Extract it.")
        if stem and extension and (member_file := archive.extractfile(member)):
            yield _Member(str(path.with_name(stem)), extension, member_file.read())
