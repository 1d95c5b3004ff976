"""Checksums of values, files and models: the first 16 hexadecimal digits of a SHA-256."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_CHECKSUM_LENGTH = 16
_SHA256_LENGTH = 64
_MODEL_PATTERNS = ("*.json", "*.txt", "*.model", "*.safetensors", "*.bin", "*.pth", "*.pt")


def hash_json(value: Any) -> str:
    """Returns the checksum of a JSON-serialisable value. The order of dict keys is ignored."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_CHECKSUM_LENGTH]


def hash_file(path: Path) -> str:
    """Returns the checksum of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_CHECKSUM_LENGTH]


def hash_files(directory: Path, paths: Iterable[Path]) -> dict[str, str]:
    """Hashes files in parallel, and returns the checksums by POSIX path relative to `directory`."""
    paths = sorted(paths)
    with ThreadPoolExecutor() as pool:
        checksums = list(pool.map(hash_file, paths))
    return {
        path.relative_to(directory).as_posix(): checksum
        for path, checksum in zip(paths, checksums, strict=True)
    }


def list_model_files(directory: Path, patterns: Sequence[str] = _MODEL_PATTERNS) -> list[Path]:
    """Returns the sorted paths of a model's weights, configuration and tokenizer."""
    return [path for path in sorted(directory.iterdir()) if any(map(path.match, patterns))]


def hash_model(directory: Path, patterns: Sequence[str] = _MODEL_PATTERNS) -> str:
    """Returns one checksum for the files of `directory` that match the glob `patterns`."""
    return hash_json([_hash_model_file(path) for path in list_model_files(directory, patterns)])


def _hash_model_file(path: Path) -> str:
    # The Hugging Face cache names each large file by its SHA-256, which saves reading gigabytes.
    target = path.readlink() if path.is_symlink() else path
    if target.parent.name == "blobs" and len(target.name) == _SHA256_LENGTH:
        return target.name[:_CHECKSUM_LENGTH]
    return hash_file(path)
