"""Joins labels that a dataset keeps in a separate file to the posts of their split."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.columns import ColumnsByRole, PostTable
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.posts.table import Row, Table
from unisafe_jax.posts.table_discovery import walk_directory
from unisafe_jax.posts.table_io import open_decompressed, read_text_lines

log = logging.getLogger(__name__)


def read_headerless_labels(
    root: Path, post_tables: Sequence[PostTable], encoding: str
) -> list[PostTable]:
    """Reads files such as MAMI's `test_labels.txt`, for the splits whose table has no labels.

    Such a file has no header. Two columns are the post's id or image name, and its label. More
    columns are those of the first labelled table, without its text column.

    Args:
        root: The data directory.
        post_tables: The tables that were found there.
        encoding: The value of --encoding.

    Returns:
        A table of labels for each such file, for `join_label_tables`.
    """
    labelled_table = next(
        (posts for posts in post_tables if "label" in posts.roles and posts.has_posts), None
    )
    unlabelled_by_split = {
        posts.default_split: posts for posts in post_tables if "label" not in posts.roles
    }
    label_tables = []
    for path in _find_label_text_files(root):
        posts = unlabelled_by_split.pop(infer_split_name(path.stem) or "", None)
        if posts and (labels := _read_label_file(path, posts, labelled_table, encoding)):
            label_tables.append(labels)
    return label_tables


def _find_label_text_files(root: Path) -> Iterator[Path]:
    for directory, file_names in walk_directory(root):
        for name in file_names:
            if name.lower().endswith(".txt") and "label" in name.lower():
                yield directory / name


def _read_label_file(
    path: Path, posts: PostTable, labelled_table: PostTable | None, encoding: str
) -> PostTable | None:
    """Returns the labels of `posts`, or warns and returns None if the columns are unknown."""
    with open_decompressed(path) as file:
        rows = [re.split("[\t,;]", line.strip()) for line in read_text_lines(file, path, encoding)]
    key_role = "id" if "id" in posts.roles else "image"
    roles: ColumnsByRole
    if labelled_table and rows and len(rows[0]) > 2:
        text_columns = labelled_table.roles.get("text", ())
        columns = [name for name in labelled_table.table.columns if name not in text_columns]
        roles = {role: names for role, names in labelled_table.roles.items() if role != "text"}
    else:
        columns = ["post", "label"]
        roles = {key_role: ["post"], "label": ["label"]}
    if key_role not in roles or any(len(cells) != len(columns) for cells in rows if any(cells)):
        log.warning("%s is ignored: it has no header, and its columns cannot be inferred.", path)
        return None

    records = (
        (f"line {line_number}", dict(zip(columns, cells, strict=True)))
        for line_number, cells in enumerate(rows, 1)
        if any(cells) and cells != columns
    )
    table = Table(str(path), path.parent, (), posts.table.images)
    table.extend(path, records)
    return PostTable(table, roles, posts.default_split)


def join_label_tables(post_tables: Sequence[PostTable]) -> list[PostTable]:
    """Joins each unlabelled table with its split's only table that has labels and no captions.

    The join key is the id, or else the image name.

    Returns:
        `post_tables` with the joined labels, and without the label tables that were joined.

    Raises:
        UserError: If a label table repeats a key, or its keys differ from those of the posts.
    """
    label_tables = [
        labels for labels in post_tables if "label" in labels.roles and "text" not in labels.roles
    ]
    results = []
    joined_label_tables = set()
    for posts in post_tables:
        matches = [labels for labels in label_tables if labels.default_split == posts.default_split]
        if "label" not in posts.roles and len(matches) == 1:
            (labels,) = matches
            if key_role := _find_join_role(posts, labels):
                posts = _join_labels(posts, labels, key_role)
                joined_label_tables.add(labels)
        results.append(posts)
    return [posts for posts in results if posts not in joined_label_tables]


def _find_join_role(posts: PostTable, labels: PostTable) -> str | None:
    for role in ("id", "image"):
        if role in posts.roles and role in labels.roles:
            return role
    return None


def _join_labels(posts: PostTable, labels: PostTable, key_role: str) -> PostTable:
    cells_by_key: dict[str, Row] = {}
    key_columns = labels.roles[key_role]
    for origin, row in labels.table:
        key = str(labels.get_cell(row, key_role)).strip()
        if key in cells_by_key:
            raise UserError(f"Ids repeat:\n  {origin}: {quote_truncated(key)}\nMake them unique.")
        cells_by_key[key] = {name: cell for name, cell in row.items() if name not in key_columns}
    post_keys = [str(posts.get_cell(row, key_role)).strip() for _, row in posts.table]
    if unmatched_keys := sorted(cells_by_key.keys() ^ set(post_keys)):
        raise UserError(
            f"{posts.table.name} and its labels in {labels.table.name} must have the same ids, but "
            f"these are in only one: {format_list(map(quote_truncated, unmatched_keys))}."
        )
    table = posts.table.with_extra_cells(cells_by_key[key] for key in post_keys)
    return PostTable(table, labels.roles | posts.roles, posts.default_split)
