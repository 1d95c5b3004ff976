"""Finds the tables in a data directory, groups their shards, and infers the split of each."""

import fnmatch
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.manifest import MANIFEST_FILE, is_output
from unisafe_jax.posts.formats import get_format_readers
from unisafe_jax.posts.split_names import infer_split_name, match_split_alias
from unisafe_jax.posts.table_io import FileName, parse_file_name

log = logging.getLogger(__name__)
_DEFAULT_SEARCH_DEPTH = 4
# In each alternative, the group is the prefix that all shards of a table share.
_SHARD_NAME = re.compile(
    r"""(.*?) [-_.]? \d{4,}-of-\d{4,} .*           # The Hugging Face Hub.
      | () part-\d{5} .*                           # Spark.
      | () (?:part[-.]\d+|0\d{3,}) \.parquet       # Numbered Parquet files.
      | (.*?) [-_.]? \d+ \.tar                     # WebDataset.""",
    re.VERBOSE,
)
_LABEL_STUDIO_EXPORT_NAME = re.compile(r"project-\d+-at-")
# Beside other tables, such files are more often documentation or the downloaded archive than posts.
_LOW_PRIORITY_SUFFIXES = (".xlsx", ".xlsm", ".tar")


class TableFiles(NamedTuple):
    """The files of one table.

    Attributes:
        paths: One file, or the shards in numeric order.
        directory: Their directory. For shards, it is above any `key=value` partition directories.
        split: The split of the rows if the table has no split column.
        is_sharded: Whether the files are named as shards.
    """

    paths: list[Path]
    directory: Path
    split: str
    is_sharded: bool = False


class _TableKey(NamedTuple):
    """What the files of one table have in common. For shards, the stem is their shared prefix."""

    directory: Path
    name: FileName
    is_sharded: bool


def walk_directory(
    root: Path, max_depth: int = _DEFAULT_SEARCH_DEPTH
) -> Iterator[tuple[Path, list[str]]]:
    """Yields each directory and its file names in sorted order, following symbolic links.

    Hidden entries, Office lock files, and this program's stores and runs are excluded.

    Args:
        root: The directory to start from.
        max_depth: The maximum number of directory levels below `root`.
    """
    for path, subdirectories, file_names in os.walk(root, followlinks=True):
        directory = Path(path)
        if MANIFEST_FILE in file_names and is_output(directory):
            subdirectories.clear()
            continue
        if len(directory.relative_to(root).parts) >= max_depth:
            subdirectories.clear()
        # os.walk descends into the entries that remain in this list.
        subdirectories[:] = sorted(
            name for name in subdirectories if not name.startswith((".", "__"))
        )
        yield directory, sorted(name for name in file_names if not name.startswith((".", "~$")))


def is_skipped(file_name: str, skip_patterns: Sequence[str]) -> bool:
    """Returns whether `file_name` matches the last component of a --skip_tables pattern."""
    return any(fnmatch.fnmatch(file_name, Path(pattern).name) for pattern in skip_patterns)


def find_tables(root: Path, skip_patterns: Sequence[str] = ()) -> list[TableFiles]:
    """Finds the tables of posts or labels below `root`, and logs the files that it ignores.

    Args:
        root: The data directory.
        skip_patterns: The value of --skip_tables.

    Raises:
        UserError: If a table has a different number of shards than its file names state.
    """
    paths_by_key = _group_files_by_table(root, skip_patterns)
    name_counts = Counter(key.name for key in paths_by_key)
    candidates = {}
    ignored_paths = []
    for key, paths in paths_by_key.items():
        if _is_metadata_json(key):
            ignored_paths += paths
            continue
        split = _infer_table_split(root, key, is_name_unique=name_counts[key.name] == 1)
        sorted_paths = sorted(paths, key=_get_natural_sort_key)
        candidates[key] = TableFiles(sorted_paths, key.directory, split, key.is_sharded)

    preferred_splits = {table.split for key, table in candidates.items() if _is_preferred(key.name)}
    tables = []
    for key, table in candidates.items():
        if _is_superseded(table, key.name, preferred_splits):
            ignored_paths += table.paths
        else:
            _check_shard_count(table.paths)
            tables.append(table)
    if tables:
        _log_ignored_paths(root, tables, ignored_paths)
    return tables


def _group_files_by_table(root: Path, skip_patterns: Sequence[str]) -> dict[_TableKey, list[Path]]:
    table_suffixes = get_format_readers().keys()
    paths_by_key = defaultdict(list)
    for directory, file_names in walk_directory(root):
        if "_temporary" in directory.parts:  # Spark's uncommitted output.
            continue
        for file_name in file_names:
            name = parse_file_name(file_name)
            if name.suffix not in table_suffixes or is_skipped(file_name, skip_patterns):
                continue
            if not _is_archive_sidecar(directory, name):
                paths_by_key[_get_table_key(root, directory, name)].append(directory / file_name)
    return paths_by_key


def _is_archive_sidecar(directory: Path, name: FileName) -> bool:
    """Returns whether this is the metadata table that img2dataset writes beside each archive."""
    if not name.stem.isdigit() or name.suffix == ".tar":
        return False
    return (directory / f"{name.stem}.tar").exists()


def _get_table_key(root: Path, directory: Path, name: FileName) -> _TableKey:
    partition_root = directory
    while "=" in partition_root.name and partition_root != root:
        partition_root = partition_root.parent
    is_partition = partition_root != directory and name.suffix == ".parquet"
    shard_match = _SHARD_NAME.fullmatch(name.stem + name.suffix)
    prefix = "".join(shard_match.groups("")) if shard_match else ""
    # Files such as part-00002-test.csv stay separate, as the shared prefix would lose their split.
    if (shard_match or is_partition) and infer_split_name(prefix) == infer_split_name(name.stem):
        return _TableKey(partition_root, name._replace(stem=prefix), is_sharded=True)
    return _TableKey(directory, name, is_sharded=False)


def _is_metadata_json(key: _TableKey) -> bool:
    """Returns whether this is a .json file whose name gives no sign that it is a table."""
    if key.name.suffix != ".json" or key.is_sharded:
        return False
    return not (infer_split_name(key.name.stem) or _LABEL_STUDIO_EXPORT_NAME.match(key.name.stem))


def _infer_table_split(root: Path, key: _TableKey, is_name_unique: bool) -> str:
    """Infers the split from the file name, or for a generic name from the nearest directory."""
    stem = key.name.stem
    if split := infer_split_name(stem):
        return split
    if key.is_sharded or stem.lower() == "metadata" or not is_name_unique:
        for directory_name in reversed(key.directory.relative_to(root).parts):
            if split := infer_split_name(directory_name):
                return split
        if split := match_split_alias(root.resolve().name):
            return split
    return stem or parse_file_name(key.directory.resolve().name).stem


def _is_preferred(name: FileName) -> bool:
    return name.suffix not in _LOW_PRIORITY_SUFFIXES and not name.compression_suffix


def _is_superseded(table: TableFiles, name: FileName, preferred_splits: set[str]) -> bool:
    """Returns whether a compressed or low-priority file is ignored in favour of other tables."""
    if _is_preferred(name) or not preferred_splits:
        return False
    if table.split in preferred_splits:
        return True
    if name.suffix not in _LOW_PRIORITY_SUFFIXES:
        return False
    # A workbook that is named for a split which no other table has is still read.
    return ".tar" in table.paths[0].suffixes or not infer_split_name(table.split)


def _get_natural_sort_key(path: Path) -> list[str]:
    tokens = re.split(r"(\d+)", str(path))
    return [token.zfill(20) if token.isdigit() else token for token in tokens]


def _check_shard_count(paths: list[Path]) -> None:
    stated_counts = {
        int(count) for path in paths for count in re.findall(r"\d-of-(\d{4,})", path.name)
    }
    if stated_counts - {len(paths)}:
        raise UserError(
            f"{paths[0]} is one of {max(stated_counts)} shards, but {len(paths)} were found. "
            "Finish the download, or point --data at one shard."
        )


def _log_ignored_paths(root: Path, tables: list[TableFiles], ignored_paths: list[Path]) -> None:
    """Logs `ignored_paths`, and any dev or test directory for whose split there is no table."""
    missing_splits = {"dev", "test"} - {infer_split_name(table.split) for table in tables}
    split_directories = [
        path
        for path in root.iterdir()
        if path.is_dir() and match_split_alias(path.name) in missing_splits
    ]
    if paths := ignored_paths + split_directories:
        log.info("Not read as tables: %s. To read one, point --data at it.", format_list(paths))
