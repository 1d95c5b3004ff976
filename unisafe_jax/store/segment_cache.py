"""A content-addressed cache of segment vectors and OCR results, kept in a store's directory."""

import hashlib
import json
import logging
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unisafe_jax.files.manifest import MANIFEST_FILE, SEGMENT_CACHE_FILE
from unisafe_jax.files.user_files import copy_permissions

log = logging.getLogger(__name__)
_SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, value BLOB)"


class CacheEntry(NamedTuple):
    """JSON metadata, and float32 vectors (V, D)."""

    metadata: dict[str, Any]
    vectors: np.ndarray = np.empty((0, 0), np.float32)


class SegmentCache:
    """A cache in SQLite. A missing, damaged or read-only file never changes a result.

    Args:
        directory: The store's directory, or None to keep the entries in memory.
        namespace: Identifies what determines an entry besides its key, such as the encoders.
    """

    def __init__(self, directory: Path | None, namespace: str) -> None:
        self._path = directory / SEGMENT_CACHE_FILE if directory else None
        self._namespace = namespace
        self._is_writable = directory is not None
        self._unsaved: dict[bytes, bytes] = {}

    def get_entries(self, keys: Sequence[bytes]) -> dict[bytes, CacheEntry]:
        """Returns the intact entries that the cache has for `keys`."""
        values = {}
        if self._path and self._path.exists():
            with suppress(sqlite3.Error), _open_transaction(self._path) as connection:
                for key in keys:
                    query = "SELECT value FROM entries WHERE key = ?"
                    for (value,) in connection.execute(query, [self._hash_key(key)]):
                        values[key] = value
        values |= {key: self._unsaved[key] for key in keys if key in self._unsaved}
        entries = {}
        for key, value in values.items():
            with suppress(zlib.error, TypeError):
                entries[key] = _deserialize_entry(value)
        return entries

    def put_entries(self, entries: Mapping[bytes, CacheEntry]) -> None:
        """Adds the entries in one transaction, or keeps them in memory if that fails."""
        values = {key: _serialize_entry(entry) for key, entry in entries.items()}
        if values and self._path and self._is_writable:
            try:
                self._write_values(self._path, values)
            except (sqlite3.Error, OSError) as error:
                self._is_writable = False
                log.warning(
                    "Cannot write %s (%s), so the next command encodes these segments again. "
                    "The file is safe to delete.",
                    self._path,
                    error,
                )
        if not self._is_writable:
            self._unsaved |= values

    def _write_values(self, path: Path, values: Mapping[bytes, bytes]) -> None:
        if not path.exists():
            path.touch()
            # OCR text is as private as the store's captions.
            copy_permissions(path, path.with_name(MANIFEST_FILE))
        rows = [(self._hash_key(key), value) for key, value in values.items()]
        with _open_transaction(path) as connection:
            connection.execute(_SCHEMA)
            connection.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)

    def _hash_key(self, key: bytes) -> bytes:
        return hashlib.sha256(self._namespace.encode() + b"\0" + key).digest()


@contextmanager
def _open_transaction(path: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as connection, connection:
        yield connection


def _serialize_entry(entry: CacheEntry) -> bytes:
    header = json.dumps([entry.metadata, entry.vectors.shape]).encode()
    # Vectors hardly compress. zlib is here for its checksum, which SQLite lacks.
    return zlib.compress(header + b"\0" + entry.vectors.astype("<f4").tobytes(), level=0)


def _deserialize_entry(value: bytes) -> CacheEntry:
    header, _, vector_bytes = zlib.decompress(value).partition(b"\0")
    metadata, shape = json.loads(header)
    return CacheEntry(metadata, np.frombuffer(vector_bytes, "<f4").reshape(shape))
