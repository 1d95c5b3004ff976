"""Assigns a table's columns to the roles id, image, text, label and split."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.labels import is_label_word, normalize_label
from unisafe_jax.posts.table import (
    Cell,
    Row,
    Table,
    is_filled,
    normalize_column_name,
    parse_list_cell,
)
from unisafe_jax.settings import Settings, define_flag

# The column names that each role has by default. The first takes precedence over the others.
DEFAULT_COLUMN_NAMES = {
    "id": ("id", "post_id", "meme_id", "index"),
    "image": (
        "img",
        "image",
        "images",
        "image_name",
        "image_path",
        "img_path",
        "file_name",
        "filename",
    ),
    "text": ("text", "caption", "sentence", "text_transcription"),
    "label": ("label", "labels"),
    "split": ("split",),
}
# This column lists further images, so it can be filled together with another image column.
IMAGE_LIST_COLUMN = "images"
# Matches the end of an image file name, or of a quoted list of them.
IMAGE_SUFFIX = re.compile(r"""\.(jpe?g|png|webp|avif|gif|bmp|tiff?|hei[cf])(["']])?\s*$""", re.I)
# Matches two words, or four characters of a script that is written without spaces.
_PROSE = re.compile(r"[^\W\d]\S* +[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{4}")

# The columns of each role that the table has. A row's value is its first non-blank cell in them.
ColumnsByRole = dict[str, list[str]]


@dataclass(frozen=True)
class TableOptions(Settings):
    """The flags that control how tables of posts are read."""

    id_column: str = define_flag("", "Column of post ids. Default: id, else the image's name.")
    image_column: str = define_flag(
        "", "Column of image paths, or none. Default: img, image or a similar name."
    )
    text_column: str = define_flag(
        "", "Column of captions, or none. Default: text, caption or a similar name."
    )
    label_column: str = define_flag("", "Column of labels, or none. Default: label or labels.")
    split_column: str = define_flag("", "Column of split names, or none. Default: split.")
    image_dir: str = define_flag(
        "", "Directory of the images, relative to the data's directory or the working directory."
    )
    positive_labels: tuple[str, ...] = define_flag(
        (), "Label values that mean hateful, in addition to 1 and true."
    )
    negative_labels: tuple[str, ...] = define_flag(
        (), "Label values that mean benign, in addition to 0 and false."
    )
    encoding: str = define_flag("", "Text encoding of tables that are not Unicode, such as cp1252.")
    skip_tables: tuple[str, ...] = define_flag(
        (), "Name patterns of files in the data directory to ignore, such as all_*.csv."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        positive_words = set(map(normalize_label, self.positive_labels))
        if shared_words := positive_words.intersection(map(normalize_label, self.negative_labels)):
            raise UserError(
                f"{format_list(shared_words)} is in --positive_labels and --negative_labels. "
                "Remove it from one of them."
            )

    def get_column_flag(self, role: str) -> str:
        """Returns the normalized value of --ROLE_column: a column name, `none`, or empty."""
        return normalize_column_name(getattr(self, f"{role}_column"))

    def get_requested_column(self, role: str) -> str | None:
        """Returns the column that --ROLE_column names, or None if the flag is empty or `none`."""
        name = self.get_column_flag(role)
        return None if name in ("", "none") else name

    def get_header_names(self) -> set[str]:
        """Returns every column name that has a role, by default or through a flag."""
        default_names = {name for names in DEFAULT_COLUMN_NAMES.values() for name in names}
        requested_names = map(self.get_requested_column, DEFAULT_COLUMN_NAMES)
        return default_names.union(filter(None, requested_names))


@dataclass(frozen=True, eq=False)
class PostTable:
    """A table whose columns have been assigned to roles.

    Attributes:
        table: The rows.
        roles: The columns of each role that the table has.
        default_split: The split of its rows if it has no split column.
    """

    table: Table
    roles: ColumnsByRole
    default_split: str

    @property
    def has_posts(self) -> bool:
        """Whether it has an image or a text column. A table of only labels has neither."""
        return "image" in self.roles or "text" in self.roles

    def get_cell(self, row: Row, role: str) -> Cell:
        """Returns the row's first non-blank cell among the columns of `role`, or else ""."""
        for column in self.roles.get(role, ()):
            cell = row.get(column)
            if is_filled(cell):
                return cell
        return ""


def assign_column_roles(table: Table, options: TableOptions) -> ColumnsByRole:
    """Finds each role's columns by their names, and an unnamed image column by its content.

    Raises:
        UserError: If a role's column is ambiguous, or no column is named as the text although one
            contains prose.
    """
    roles: ColumnsByRole = {}
    for role in DEFAULT_COLUMN_NAMES:
        if columns := _find_columns_by_name(table, role, options.get_column_flag(role)):
            roles[role] = columns
    if "image" not in roles and not options.get_column_flag("image"):
        image_columns = [name for name in table.columns if _has_majority(table, name, _is_image)]
        if len(image_columns) > 1:
            raise UserError(
                f"{table.name} has several columns of images. Choose --image_column from "
                f"{format_list(image_columns)}."
            )
        if image_columns:
            roles["image"] = image_columns
    if "text" not in roles and not options.get_column_flag("text"):
        _check_no_unassigned_prose(table, roles)
    return roles


def get_unassigned_columns(table: Table, roles: ColumnsByRole) -> list[str]:
    """Returns the table's columns that have no role."""
    assigned_columns = {column for columns in roles.values() for column in columns}
    return [column for column in table.columns if column not in assigned_columns]


def find_label_like_column(table: Table) -> str | None:
    """Returns the first column whose sampled cells are mostly labels or lists of labels."""
    return next((name for name in table.columns if _has_majority(table, name, _is_label)), None)


def _find_columns_by_name(table: Table, role: str, flag_value: str) -> list[str]:
    """Returns a role's columns. Concatenated files can use different names in different rows."""
    if flag_value == "none":
        return []
    default_names = DEFAULT_COLUMN_NAMES[role]
    names = (flag_value,) if flag_value else default_names
    columns = [name for name in names if name in table.columns]
    # Beside another image column, `images` can be something else, such as a count.
    has_image_lists = _has_majority(table, IMAGE_LIST_COLUMN, _is_image_or_list)
    if IMAGE_LIST_COLUMN in columns[1:] and not has_image_lists:
        columns.remove(IMAGE_LIST_COLUMN)

    exclusive_columns = set(columns) - {IMAGE_LIST_COLUMN}
    if all(len(filled & exclusive_columns) <= 1 for filled in table.filled_column_sets):
        return columns
    # Some row fills two of the columns, so only precedence can decide.
    primary_column, *other_columns = columns
    if primary_column != default_names[0]:
        raise UserError(
            f"{table.name}: the {role} could be in the column {' or '.join(columns)}. "
            f"Choose one with --{role}_column."
        )
    if role != "image":
        return [primary_column]
    return [primary_column, *(name for name in other_columns if _has_further_images(table, name))]


def _has_further_images(table: Table, column: str) -> bool:
    """Returns whether `column` has images that would be lost if only `img` were read."""
    if column == IMAGE_LIST_COLUMN:
        return True
    is_filled_without_img = any(
        column in filled and "img" not in filled for filled in table.filled_column_sets
    )
    return is_filled_without_img and _has_majority(table, column, _is_image)


def _check_no_unassigned_prose(table: Table, roles: ColumnsByRole) -> None:
    """Raises if a column without a role seems to hold captions, which would otherwise be lost."""
    excluded_names = (*DEFAULT_COLUMN_NAMES["label"], *DEFAULT_COLUMN_NAMES["split"])
    prose_columns = [
        column
        for column in get_unassigned_columns(table, roles)
        if column not in excluded_names and _has_majority(table, column, _is_prose)
    ]
    if prose_columns:
        raise UserError(
            f"{table.name} has no column named text, but {format_list(prose_columns)} seems to "
            f"contain captions. Pass --text_column={prose_columns[0]}, or --text_column=none."
        )


def _has_majority(table: Table, column: str, predicate: Callable[[Cell], bool]) -> bool:
    """Returns whether more than half of the column's sampled cells satisfy `predicate`."""
    sample = table.samples.get(column, ())
    return 2 * sum(map(predicate, sample)) > len(sample)


def _is_image(cell: Cell) -> bool:
    return isinstance(cell, tuple) or bool(IMAGE_SUFFIX.search(cell))


def _is_image_or_list(cell: Cell) -> bool:
    return _is_image(cell) or cell.rstrip().endswith("]")


def _is_label(cell: Cell) -> bool:
    return isinstance(cell, str) and all(is_label_word(str(item)) for item in parse_list_cell(cell))


def _is_prose(cell: Cell) -> bool:
    return isinstance(cell, str) and bool(_PROSE.search(cell))
