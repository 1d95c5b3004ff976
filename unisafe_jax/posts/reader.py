"""The entry points that read --data as validated posts.

`read_post_tables` loads the tables and assigns their columns to roles, and `RowConverter` converts
each row to a `Post`. This module collects the posts, and validates them as a whole.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.columns import (
    IMAGE_SUFFIX,
    PostTable,
    TableOptions,
    find_label_like_column,
    get_unassigned_columns,
)
from unisafe_jax.posts.duplicate_ids import check_unique_ids
from unisafe_jax.posts.in_memory import DataSource
from unisafe_jax.posts.post import SpooledPosts
from unisafe_jax.posts.post_tables import read_post_tables
from unisafe_jax.posts.row_conversion import RowConverter
from unisafe_jax.posts.spool import InlineImage
from unisafe_jax.posts.table_discovery import find_tables, walk_directory

log = logging.getLogger(__name__)
# Fewer missing images may be broken links, not a wrong directory, and must not stop scoring.
_MIN_MISSING_IMAGES = 20
_MAX_SPLITS = 200
_MAX_SPLIT_NAME_CHARACTERS = 100
# A split's name becomes a directory in a store, where it must not be hidden or shadow a file.
_INVALID_SPLIT_NAME = re.compile(r"^\.|[/\\]|\.(jsonl?|npy)$")
# In a directory of images to score, these files are archives or documentation, not posts.
_IGNORED_BESIDE_IMAGES = ("*.tar", "*.tar.*", "*.tgz", "*.xls?")


def read_splits(data: DataSource, options: TableOptions) -> dict[str, SpooledPosts]:
    """Reads every post of a dataset, with its label and split.

    Args:
        data: A table file, a directory of tables, a directory of images, or an in-memory table.
        options: The flags.

    Returns:
        The posts of each split, in table order.

    Raises:
        UserError: If any row is invalid or ambiguous. No row is skipped.
    """
    splits: dict[str, SpooledPosts] = {}
    table_by_split: dict[str, PostTable] = {}
    for post_table in read_post_tables(data, options):
        table = post_table.table
        converter = RowConverter(post_table, data, options)
        numbered_table = table.name if converter.uses_row_number_ids else None
        for split, post in converter.iter_posts():
            if split not in splits:
                _check_new_split(split, post.origin, split_count=len(splits))
                splits[split] = SpooledPosts(table.images, numbered_table)
                table_by_split[split] = post_table
            elif table_by_split[split] is not post_table:
                raise UserError(
                    f"{table_by_split[split].table.name} and {table.name} both hold the split "
                    f"{split}. Exclude one with --skip_tables, or point --data at one table."
                )
            splits[split].append(post)

    for posts in splits.values():
        check_unique_ids(posts)
    if not options.get_column_flag("label"):
        _check_unlabelled_tables(table_by_split)
    return splits


def read_posts(
    data: DataSource, options: TableOptions, may_lack_images: bool = False
) -> SpooledPosts:
    """Reads posts to score. Labels and splits are ignored, and ids may repeat.

    Args:
        data: One table, which may be a directory of shards, or a directory of images.
        options: The flags.
        may_lack_images: Whether to accept a table none of whose many images exists.

    Returns:
        The posts in table order.

    Raises:
        UserError: If `data` is a directory of tables, or a row is invalid.
    """
    if isinstance(data, Path):
        if _contains_images(data):
            skip_patterns = {*options.skip_tables, *_IGNORED_BESIDE_IMAGES}
            options = replace(options, skip_tables=tuple(skip_patterns))
        _check_single_table(data, options)
    options = replace(options, label_column="none", split_column="none")
    (post_table,) = read_post_tables(data, options)
    posts = SpooledPosts(post_table.table.images)
    for _, post in RowConverter(post_table, data, options).iter_posts():
        posts.append(post)
    if not may_lack_images:
        _check_any_image_exists(posts, data)
    return posts


def _check_new_split(split: str, origin: str, split_count: int) -> None:
    """Validates the name of a split that follows `split_count` others."""
    is_too_long = len(split) > _MAX_SPLIT_NAME_CHARACTERS
    if is_too_long or _INVALID_SPLIT_NAME.search(split) or not split.isprintable():
        raise UserError(
            f"{origin}: {quote_truncated(split)} cannot name a split's directory. Use a short name "
            "without slashes or dots, such as train."
        )
    if split_count == _MAX_SPLITS:
        raise UserError(f"{origin}: past the limit of {_MAX_SPLITS} splits. Check --split_column.")


def _check_unlabelled_tables(table_by_split: dict[str, PostTable]) -> None:
    """Looks for labels under an unknown column name: an error for `train`, else a warning."""
    train_table = table_by_split.get("train")
    if train_table and "label" not in train_table.roles:
        columns = get_unassigned_columns(train_table.table, train_table.roles)
        if columns:
            raise UserError(
                f"{train_table.table.name} has no labels for the split train. Choose "
                f"--label_column from {format_list(columns)}, or pass --label_column=none."
            )
    for post_table in dict.fromkeys(table_by_split.values()):
        if "label" in post_table.roles:
            continue
        column = find_label_like_column(post_table.table)
        if column is not None:
            log.warning(
                "%s is read as unlabelled. If %s has its labels, pass it as --label_column.",
                post_table.table.name,
                column,
            )


def _contains_images(directory: Path) -> bool:
    return any(
        IMAGE_SUFFIX.search(name)
        for _, file_names in walk_directory(directory)
        for name in file_names
    )


def _check_single_table(path: Path, options: TableOptions) -> None:
    """Raises if `path` is a directory with any table files other than the shards of one table."""
    tables = find_tables(path, options.skip_tables)
    if len(tables) > 1 or not all(table.is_sharded for table in tables):
        raise UserError(
            f"{path} holds tables, such as {tables[0].paths[0]}. Point --data at one table, or at "
            "a directory that has only images."
        )


def _check_any_image_exists(posts: SpooledPosts, data: DataSource) -> None:
    if posts.image_post_count < _MIN_MISSING_IMAGES:
        return
    images = (image for post in posts for image in post.images)
    if any(isinstance(image, InlineImage) or image.is_file() for image in images):
        return
    example = next(post.images[0] for post in posts if post.images)
    raise UserError(
        f"None of the {posts.image_post_count} images of {data} exists, such as {example}. Pass "
        "their directory as --image_dir. To score only captions, pass --image_column=none, or if "
        "the images are temporarily unavailable, --unread=score."
    )
