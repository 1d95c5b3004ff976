"""Reconstructs the list of written paths of a format 1 output, whose manifest has no such list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_REPORT_FILE_STEM = (
    r"(table[234]|figure[34]|differences|roc|confusion|shared_space|learning|ensemble|reliability"
    r"|review_load|duplicates|duplicate_pairs|errors|out_of_fold|settings|weights|members|audit\d+)"
)
_TABLE_SUFFIXES = (".md", ".tex", ".csv")
_FIGURE_SUFFIXES = (".png", ".pdf")
_MEMBER_FILE = r"config\.json|model\.safetensors|member\.record|tokenizer(_config)?\.json"


def list_format1_paths(directory: Path) -> set[str]:
    """Returns the files that format 1 wrote and their parents, as relative POSIX paths."""
    pattern = re.compile("|".join(_iter_patterns(directory)))
    written_paths = set()
    for path in directory.rglob("*"):
        relative_path = path.relative_to(directory)
        if pattern.fullmatch(relative_path.as_posix()):
            written_paths.add(relative_path.as_posix())
            written_paths.update(parent.as_posix() for parent in relative_path.parents[:-1])
    return written_paths


def _iter_patterns(directory: Path) -> Iterator[str]:
    """Yields regular expressions for the written files. Yields none without a valid manifest."""
    try:
        manifest = json.loads((directory / "manifest.json").read_bytes())
    except OSError, ValueError:
        return
    yield r"manifest\.json"
    if manifest["kind"] == "report":
        yield from _iter_report_patterns(directory, manifest)
    elif manifest["kind"] == "store":
        yield from _iter_store_patterns(manifest)
    else:
        yield from _iter_run_patterns(directory, manifest)


def _iter_report_patterns(directory: Path, manifest: dict[str, Any]) -> Iterator[str]:
    yield r"report\.html"
    split_prefixes = "|".join(re.escape(f"{name}/") for name in manifest["splits"])
    stem_pattern = re.compile(f"({split_prefixes}|){_REPORT_FILE_STEM}")
    # Each table and figure was written with all its suffixes. That distinguishes it from a user's
    # file with the same stem.
    for suffixes in (_TABLE_SUFFIXES, _FIGURE_SUFFIXES):
        for path in directory.rglob(f"*{suffixes[0]}"):
            stem = path.relative_to(directory).with_suffix("").as_posix()
            if not stem_pattern.fullmatch(stem):
                continue
            if all(path.with_suffix(suffix).exists() for suffix in suffixes):
                yield from (re.escape(stem + suffix) for suffix in suffixes)


def _iter_store_patterns(manifest: dict[str, Any]) -> Iterator[str]:
    yield r"prompts\.npy|problems\.jsonl"
    for split_name, entry in manifest.get("splits", {}).items():
        yield from (re.escape(f"{split_name}/{file_name}") for file_name in entry["files"])


def _iter_run_patterns(directory: Path, manifest: dict[str, Any]) -> Iterator[str]:
    yield r"(train|finetune)\.flags|history\.csv|problems\.jsonl"
    yield r"tensorboard/[^/]+/seed=[^/]+/events\.out\.tfevents\.0"
    yield from map(re.escape, manifest.get("files", ()))
    split_names = [path.parent.name for path in directory.glob("outputs/*/present.npy")]
    member_file = rf"{_MEMBER_FILE}|({'|'.join(map(re.escape, split_names))})\.npy"
    for member in (manifest["fusion"] or {}).get("members", ()):
        yield f"members/{re.escape(member['name'])}/({member_file})"
    for nested_output in ("outputs", "members/joined_run"):
        for pattern in _iter_patterns(directory / nested_output):
            yield f"{nested_output}/({pattern})"
