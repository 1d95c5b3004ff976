"""Converts the rows of one table to posts. This code runs for each of millions of rows."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from unisafe_jax.errors import UserError
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.posts.columns import IMAGE_LIST_COLUMN, PostTable, TableOptions
from unisafe_jax.posts.duplicate_ids import find_duplicate_hashes
from unisafe_jax.posts.image_paths import ImagePathResolver
from unisafe_jax.posts.in_memory import DataSource
from unisafe_jax.posts.labels import LabelParser
from unisafe_jax.posts.post import Post
from unisafe_jax.posts.split_names import infer_split_name, normalize_split_name
from unisafe_jax.posts.spool import InlineImage
from unisafe_jax.posts.table import Cell, ImageReference, Row, parse_list_cell
from unisafe_jax.posts.unicode_normalization import as_caption

log = logging.getLogger(__name__)
# Image names are resolved for this many rows at once.
_BATCH_ROWS = 50_000


class RowConverter:
    """Converts the rows of one table to posts.

    Args:
        post_table: The table.
        data: The --data that it was read from.
        options: The flags.
    """

    def __init__(self, post_table: PostTable, data: DataSource, options: TableOptions) -> None:
        self._post_table = post_table
        self._table = post_table.table
        self._roles = post_table.roles
        self._data = data
        self._options = options
        self._uses_image_ids = "id" not in self._roles and self._has_unique_image_names()

    @property
    def uses_row_number_ids(self) -> bool:
        """Whether the ids are row numbers, as there is no id column and no unique image name."""
        return "id" not in self._roles and not self._uses_image_ids

    def iter_posts(self) -> Iterator[tuple[str, Post]]:
        """Yields each post's split name and the post, in table order.

        Raises:
            UserError: If a cell is invalid. Labels are validated only after the last post.
        """
        column_flags = (
            f"--{role}_column={' or '.join(columns)}" for role, columns in self._roles.items()
        )
        log.info("%s: using %s.", self._table.name, ", ".join(column_flags))
        label_parser = LabelParser(self._options.positive_labels, self._options.negative_labels)
        has_labels = "label" in self._roles
        consumed_columns = self._get_consumed_columns()

        for row_number, (origin, row, references, images) in enumerate(self._resolve_images(), 1):
            post_id = self._get_text_cell(row, "id", origin).strip()
            if self._uses_image_ids:
                post_id = _get_single_image_name(references)
            text = self._get_text_cell(row, "text", origin)
            label = self._get_text_cell(row, "label", origin)
            split = self._get_text_cell(row, "split", origin)
            post = Post(
                id=post_id or str(row_number),
                images=images,
                text=as_caption(text),
                label=label_parser.record_cell(label, origin) if has_labels else None,
                origin=origin,
                columns={
                    column: _format_cell(cell)
                    for column, cell in row.items()
                    if column not in consumed_columns
                },
            )
            yield normalize_split_name(split) or self._post_table.default_split, post

        if has_labels:
            label_parser.validate_column(f"{self._table.name}: column {self._roles['label'][0]}")
            log.info("%s: %s", self._table.name, label_parser.format_summary())

    def _get_consumed_columns(self) -> set[str]:
        """Returns the columns that `Post.columns` omits."""
        columns = set(itertools.chain.from_iterable(self._roles.values()))
        if self._options.positive_labels or self._options.negative_labels:
            # The label column is kept, as its original values may be a category's classes.
            columns.difference_update(self._roles.get("label", ()))
        return columns

    def _resolve_images(
        self,
    ) -> Iterator[tuple[str, Row, list[ImageReference], tuple[Path | InlineImage, ...]]]:
        """Yields each post's origin, row, image references, and the images that they resolve to."""
        resolver = self._create_path_resolver()
        inline_images = self._table.images
        for batch in itertools.batched(self._merge_annotation_rows(), _BATCH_ROWS, strict=False):
            references_by_row = [self._get_image_references(row) for _, row in batch]
            paths = iter(resolver.resolve_paths(list(_select_file_names(references_by_row))))
            for (origin, row), references in zip(batch, references_by_row, strict=True):
                images = [
                    next(paths) if isinstance(image, str) else InlineImage(inline_images, *image)
                    for image in references
                ]
                yield origin, row, references, tuple(images)

    def _create_path_resolver(self) -> ImagePathResolver:
        base_directory = self._table.base_directory
        search_root = base_directory
        if isinstance(self._data, Path) and self._data.is_dir():
            search_root = self._data
        if self._options.image_dir:
            search_root = _resolve_image_directory(self._options.image_dir, search_root)
            base_directory = search_root
        rows = self._table if "image" in self._roles else ()
        return ImagePathResolver(
            names=_select_file_names(self._get_image_references(row) for _, row in rows),
            base_directory=base_directory,
            search_root=search_root,
            split=infer_split_name(self._post_table.default_split),
            is_explicit_root=bool(self._options.image_dir),
        )

    def _merge_annotation_rows(self) -> Iterator[tuple[str, Row]]:
        """Yields each post's origin and row.

        Label Studio's CSV has one row per annotation. The consecutive rows of one task are merged
        into a row whose label is the list of their votes.
        """
        if "annotation_id" not in self._table.columns or "id" not in self._roles:
            yield from self._table
            return
        get_cell = self._post_table.get_cell

        def get_task_key(entry: tuple[str, Row]) -> list[Cell]:
            _, row = entry
            return [get_cell(row, role) for role in ("id", "text", "image", "split")]

        for _, group in itertools.groupby(self._table, get_task_key):
            annotations = list(group)
            origin, merged_row = annotations[0]
            if len(annotations) > 1 and "label" in self._roles:
                votes = [get_cell(row, "label") for _, row in annotations]
                merged_row[self._roles["label"][0]] = json.dumps(votes)
            yield origin, merged_row

    def _get_text_cell(self, row: Row, role: str, origin: str) -> str:
        """Returns the row's cell for a role other than the image; "" if the table has no column."""
        if role not in self._roles:
            return ""
        cell = self._post_table.get_cell(row, role)
        if isinstance(cell, tuple):
            # A single Path value is text. Anything else in a tuple is binary data or a list.
            if len(cell) > 1 or not isinstance(cell[0], str):
                raise UserError(f"{origin}: the {role} is not UTF-8 text. Check --{role}_column.")
            return cell[0]
        if not cell and role in ("id", "split"):
            raise UserError(f"{origin}: the {role} is empty. Fill it in.")
        return cell

    def _get_image_references(self, row: Row) -> list[ImageReference]:
        """Returns the images of the row's first filled image column, then the rest of `images`."""
        if "image" not in self._roles:
            return []
        references = _parse_image_cell(self._post_table.get_cell(row, "image"))
        if IMAGE_LIST_COLUMN in self._roles["image"][1:]:
            listed_references = _parse_image_cell(row.get(IMAGE_LIST_COLUMN))
            references += [image for image in listed_references if image not in references]
        return references

    def _has_unique_image_names(self) -> bool:
        """Returns whether every row has exactly one image, whose name no other row has."""
        if "image" not in self._roles:
            return False
        names = (_get_single_image_name(self._get_image_references(row)) for _, row in self._table)
        # The extra "" duplicates the name of any row that does not have exactly one named image.
        return not find_duplicate_hashes(itertools.chain(names, [""]))


def _parse_image_cell(cell: Cell) -> list[ImageReference]:
    if not cell:
        return []
    if isinstance(cell, tuple):
        return list(cell)
    return [name for item in parse_list_cell(cell) if item and (name := str(item).strip())]


def _select_file_names(references_by_row: Iterable[list[ImageReference]]) -> Iterator[str]:
    """Yields the references that are file names, as opposed to inline images."""
    for references in references_by_row:
        for reference in references:
            if isinstance(reference, str):
                yield reference


def _get_image_name(reference: ImageReference) -> str:
    if isinstance(reference, str):
        return reference
    _, name = reference
    return name


def _get_single_image_name(references: list[ImageReference]) -> str:
    """Returns the name of a row's only image, or "" if it has none or several."""
    return _get_image_name(references[0]) if len(references) == 1 else ""


def _format_cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell.strip()
    return ", ".join(_get_image_name(reference) or "<bytes>" for reference in cell)


def _resolve_image_directory(flag_value: str, data_directory: Path) -> Path:
    directory = expand_user_path(flag_value)
    for candidate in (data_directory / directory, directory):
        if candidate.is_dir():
            return candidate
    raise UserError(
        f"--image_dir={flag_value} is not a directory, relative to either {data_directory} or the "
        "working directory."
    )
