"""The versioned manifest that marks a directory as an output: a store, a run or a report."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unisafe_jax.errors import UserError
from unisafe_jax.files.format1 import list_format1_paths

MANIFEST_FILE = "manifest.json"
# Holds an unfinished job's progress, inside its staging directory.
WORK_DIRECTORY = Path(".unisafe-work")
# Commands that read a store create this file in it, so the store's manifest does not list it.
SEGMENT_CACHE_FILE = "segment_cache.sqlite"
# SQLite's journal and write-ahead log also contain cached text.
_SQLITE_SUFFIXES = ("", "-journal", "-wal", "-shm")
# The version that is written, by kind of output.
FORMAT_VERSIONS = {"store": 3, "run": 2, "report": 2}


def write_manifest(directory: Path, kind: str, entries: dict[str, Any]) -> None:
    """Writes the manifest, which must be the last file that a job writes.

    It lists every path now in `directory`, so that a later job can tell them from the user's files.

    Args:
        directory: The staging directory of the output.
        kind: `store`, `run` or `report`.
        entries: The entries that are specific to this kind.
    """
    paths = [path.relative_to(directory) for path in directory.rglob("*")]
    written_paths = [path.as_posix() for path in paths if not path.is_relative_to(WORK_DIRECTORY)]
    manifest = {
        "kind": kind,
        "format_version": FORMAT_VERSIONS[kind],
        **entries,
        "written": sorted(written_paths),
    }
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")


def read_manifest(directory: Path, kind: str) -> dict[str, Any]:
    """Returns the manifest of an output of this `kind`.

    Raises:
        UserError: The manifest is missing, damaged, of another kind, or of a newer format.
    """
    path = directory / MANIFEST_FILE
    if not path.is_file():
        message = f"{directory} is not a finished {kind}: it has no {MANIFEST_FILE}."
        if is_unfinished(directory):
            message += " Its job is unfinished: run that command again to resume it."
        elif not directory.exists():
            message = f"The {kind} {directory} does not exist."
        raise UserError(message)
    try:
        manifest = json.loads(path.read_bytes())
        actual_kind = manifest["kind"]
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error!r}). Create the {kind} again.") from None
    if actual_kind != kind:
        raise UserError(f"{directory} is a {actual_kind}, but a {kind} is expected.")
    if version > FORMAT_VERSIONS[kind]:
        raise UserError(
            f"{directory} has format version {version}, and this installation reads versions up "
            f"to {FORMAT_VERSIONS[kind]}. Upgrade unisafe-jax to open it."
        )
    return dict(manifest)


def is_output(directory: Path, kinds: Sequence[str] = tuple(FORMAT_VERSIONS)) -> bool:
    """Returns whether `directory` has a readable manifest of one of `kinds`."""
    try:
        return json.loads((directory / MANIFEST_FILE).read_bytes())["kind"] in kinds
    except OSError, ValueError, KeyError, TypeError:
        return False


def list_written_paths(directory: Path) -> set[str]:
    """Returns the files and directories that a job wrote in `directory`, as relative POSIX paths.

    These include a store's segment cache, whose OCR text must not outlive the store's posts. The
    set is empty if no job wrote `directory`.
    """
    if not is_output(directory):
        return set()
    manifest = json.loads((directory / MANIFEST_FILE).read_bytes())
    if manifest["kind"] == "store" and "content" not in manifest:
        return set()  # A user wrote this manifest to describe bare embeddings.
    if manifest["format_version"] == 1:
        written_paths = list_format1_paths(directory)
    else:
        written_paths = {MANIFEST_FILE, *manifest.get("written", ())}
    if manifest["kind"] == "store":
        cache_files = (SEGMENT_CACHE_FILE + suffix for suffix in _SQLITE_SUFFIXES)
        written_paths |= {name for name in cache_files if (directory / name).is_file()}
    return written_paths


def get_sibling_path(output_path: Path, suffix: str) -> Path:
    """Returns the hidden path `.NAME.SUFFIX` in the directory that contains `output_path`."""
    return output_path.with_name(f".{output_path.name}.{suffix}")


def is_unfinished(output_directory: Path) -> bool:
    """Returns whether a staging directory exists for `output_directory`."""
    output_directory = output_directory.resolve()
    if not output_directory.name:  # A root directory has no sibling.
        return False
    return get_sibling_path(output_directory, "partial").exists()
