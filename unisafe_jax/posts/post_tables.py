"""Loads --data, whichever form it has, as tables whose columns are assigned to roles."""

from pathlib import Path
from urllib.parse import unquote

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.columns import (
    DEFAULT_COLUMN_NAMES,
    PostTable,
    TableOptions,
    assign_column_roles,
)
from unisafe_jax.posts.formats import get_format_readers, read_rows
from unisafe_jax.posts.image_directory import read_directory_rows
from unisafe_jax.posts.in_memory import DataSource, InMemoryTable
from unisafe_jax.posts.label_files import join_label_tables, read_headerless_labels
from unisafe_jax.posts.split_names import match_split_alias
from unisafe_jax.posts.spool import Spool
from unisafe_jax.posts.table import Source, Table
from unisafe_jax.posts.table_discovery import TableFiles, find_tables
from unisafe_jax.posts.table_io import parse_file_name

_SPARK_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MAX_LISTED_COLUMNS = 30
_MAX_LISTED_SUFFIXES = 20


def read_post_tables(data: DataSource, options: TableOptions) -> list[PostTable]:
    """Reads every table of `data`, and joins separate label files to their posts.

    Args:
        data: A table file, a directory of tables, a directory of images, or an in-memory table.
        options: The flags.

    Returns:
        Tables that each have an image or a text column.

    Raises:
        UserError: If a table is missing, empty or malformed, or lacks a column that a flag names.
    """
    post_tables = _load_tables(data, options)
    _check_dataset_columns(data, post_tables, options)
    post_tables = join_label_tables(post_tables)
    for post_table in post_tables:
        _check_table_columns(post_table, options)
    return post_tables


def _load_tables(data: DataSource, options: TableOptions) -> list[PostTable]:
    inline_images = Spool()
    if isinstance(data, InMemoryTable):
        table = Table(str(data), Path(), options.get_header_names(), inline_images)
        table.extend(data, data.read_rows())
        return [_create_post_table(table, options, split=None)]
    if not data.exists():
        raise UserError(f"--data={data} does not exist.")
    if not data.is_dir():
        files = TableFiles([data], data.parent, split=parse_file_name(data.name).stem)
        return [_load_table_files(files, options, inline_images)]

    table_files = find_tables(data, options.skip_tables)
    if not table_files:
        return [_load_image_directory(data, options, inline_images)]
    post_tables = [_load_table_files(files, options, inline_images) for files in table_files]
    if options.get_column_flag("label") != "none":
        post_tables += read_headerless_labels(data, post_tables, options.encoding)
    return post_tables


def _load_table_files(files: TableFiles, options: TableOptions, inline_images: Spool) -> PostTable:
    first_path, *other_paths = files.paths
    name = f"{first_path} and {len(other_paths)} more" if other_paths else str(first_path)
    header_names = options.get_header_names()
    table = Table(name, files.directory, header_names, inline_images)
    for path in files.paths:
        if other_paths and path.stat().st_size == 0:  # Spark writes empty shards.
            continue
        rows = read_rows(Source(path, header_names, options.encoding))
        if partition_cells := _parse_partition_cells(path.parent.relative_to(files.directory)):
            rows = ((location, partition_cells | record) for location, record in rows)
        table.extend(path, rows)
    return _create_post_table(table, options, files.split)


def _parse_partition_cells(relative_directory: Path) -> dict[str, str]:
    """Returns the column values that Spark encodes in directory names such as `split=train`."""
    cells = {}
    for directory_name in relative_directory.parts:
        column, _, value = directory_name.partition("=")
        cells[column] = unquote(value).replace(_SPARK_NULL_PARTITION, "")
    return cells


def _load_image_directory(root: Path, options: TableOptions, inline_images: Spool) -> PostTable:
    table = Table(str(root), root, options.get_header_names(), inline_images)
    table.extend(root, read_directory_rows(root, options))
    if len(table) == 0:
        raise UserError(
            f"{root} contains no image, and no table with one of the suffixes "
            f"{format_list(get_format_readers(), _MAX_LISTED_SUFFIXES)}."
        )
    return _create_post_table(table, options, match_split_alias(root.resolve().name))


def _create_post_table(table: Table, options: TableOptions, split: str | None) -> PostTable:
    """Assigns the column roles. Without a `split`, labelled rows are `train` and others `posts`."""
    if len(table) == 0:
        raise UserError(f"{table.name} has no rows.")
    roles = assign_column_roles(table, options)
    if split is None:
        split = "train" if "label" in roles else "posts"
    return PostTable(table, roles, split)


def _check_dataset_columns(
    data: DataSource, post_tables: list[PostTable], options: TableOptions
) -> None:
    """Raises unless each requested column, and an image or text column, is in some table."""
    columns = dict.fromkeys(name for posts in post_tables for name in posts.table.columns)
    column_list = format_list(columns, _MAX_LISTED_COLUMNS)
    for role in DEFAULT_COLUMN_NAMES:
        name = options.get_requested_column(role)
        if name and not any(role in posts.roles for posts in post_tables):
            raise UserError(f"--{role}_column={name}: {data} has only the columns {column_list}.")
    if not any(posts.has_posts for posts in post_tables):
        raise UserError(
            f"{data} has no image or text column among {column_list}. "
            "Name them with --image_column and --text_column."
        )


def _check_table_columns(post_table: PostTable, options: TableOptions) -> None:
    """Raises unless the table has an image or a text column, and those that the flags request."""
    table_name = post_table.table.name
    column_list = format_list(post_table.table.columns, _MAX_LISTED_COLUMNS)
    if not post_table.has_posts:
        raise UserError(
            f"{table_name} has no image or text column, only {column_list}. Exclude it with "
            "--skip_tables, or move it out of the data directory."
        )
    for role in ("image", "text"):
        name = options.get_requested_column(role)
        if name and role not in post_table.roles:
            raise UserError(
                f"--{role}_column={name}: {table_name} has only the columns {column_list}."
            )
