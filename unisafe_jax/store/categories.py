"""Categories: labels besides the main one, which come from the extra columns of a store's table."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.labels import HARM_WORDS, UNLABELLED_WORDS, LabelParser, normalize_label
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.table import normalize_column_name, parse_list_cell
from unisafe_jax.store.split import Split

log = logging.getLogger(__name__)
MAX_CLASSES = 50
MAX_CATEGORIES = 100
# The main label's name, where it is listed with categories.
MAIN_LABEL_NAME = "main"
_MAX_NAME_LENGTH = 60
_BINARY_CLASSES = ("no", "yes")


@dataclass(frozen=True)
class Category:
    """A label that is read from a column.

    Attributes:
        name: Its name in flags and results.
        column: The normalized column name. `COLUMN.2` is item 2 of a column of lists.
        classes: The class names. A label is an index into them.
        is_binary: Whether the classes are no and yes.
        is_harmful: Whether yes sends a post to review by default. It requires `is_binary`.
    """

    name: str
    column: str
    classes: tuple[str, ...]
    is_binary: bool
    is_harmful: bool = False

    @staticmethod
    def from_json(entry: dict[str, Any]) -> Category:
        """Returns the category that `to_json` stored as `entry`."""
        return Category(
            name=entry["name"],
            column=entry["column"],
            classes=tuple(entry["classes"]),
            is_binary=entry["is_binary"],
            is_harmful=entry.get("is_harmful", False),
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form. Job fingerprints hash it, so its keys must not change."""
        return {
            "name": self.name,
            "column": self.column,
            "classes": self.classes,
            "is_binary": self.is_binary,
            "is_harmful": self.is_harmful,
        }

    @property
    def variant(self) -> str:
        """The name of its model in a run."""
        return f"category:{self.name}"

    def read_labels(self, split: Split) -> np.ndarray:
        """Reads the int8 class index (N,) of each post of `split`.

        An empty cell is UNLABELLED. So is a value outside `classes`, which logs a warning.
        """
        cells = _read_cells(split, self.column) or [""] * len(split)
        distinct_cells = set(cells)
        label_by_cell = _parse_binary_cells(self.column, distinct_cells) if self.is_binary else {}
        label_by_word = {normalize_label(name): index for index, name in enumerate(self.classes)}
        for cell in distinct_cells:
            word = normalize_label(cell)
            if word in label_by_word:
                label_by_cell[cell] = label_by_word[word]
        unknown_counts = Counter(cell for cell in cells if cell and cell not in label_by_cell)
        if unknown_counts:
            log.warning(
                "%s: %d posts are left out of the category %s, which has no class %s.",
                split.directory,
                unknown_counts.total(),
                self.name,
                format_list(map(quote_truncated, unknown_counts)),
            )
        return np.array([label_by_cell.get(cell, UNLABELLED) for cell in cells], np.int8)


def parse_category_name(variant: str) -> str | None:
    """Returns the category name in a `Category.variant`, or None for a main label's variant."""
    return variant.partition(":")[2] or None


def resolve_categories(
    specifications: Sequence[str], harmful: Sequence[str], splits: Sequence[Split]
) -> list[Category]:
    """Resolves --categories and --harmful.

    Args:
        specifications: The values of --categories, each COLUMN or NAME=COLUMN.
        harmful: The values of --harmful, which are category names.
        splits: The splits whose cells define the classes. The first must have every column.

    Raises:
        UserError: If a name is invalid, or a column cannot be learned.
    """
    if len(specifications) > MAX_CATEGORIES:
        raise UserError(
            f"--categories takes at most {MAX_CATEGORIES} columns, but has {len(specifications)}."
        )
    names = [normalize_column_name(text.partition("=")[0]) for text in specifications]
    columns = [text.split("=", 1)[-1] for text in specifications]
    for name, column in zip(names, columns, strict=True):
        if name in ("", MAIN_LABEL_NAME) or names.count(name) > 1 or len(name) > _MAX_NAME_LENGTH:
            raise UserError(
                f"--categories: give {quote_truncated(column)} another name, as NAME=COLUMN. A "
                f"name must be unique, have 1 to {_MAX_NAME_LENGTH} characters, and not be "
                f"{MAIN_LABEL_NAME}."
            )
    harmful_names = set(map(normalize_column_name, harmful))
    if unknown_names := harmful_names.difference(names):
        name = min(unknown_names)
        message = f"--harmful={name} is not among --categories, whose names are "
        message += f"{format_list(names)}."
        if ":" in name:
            message += " Pass thresholds to predict or serve, not to train."
        raise UserError(message)
    return [
        _build_category(name, normalize_column_name(column), name in harmful_names, splits)
        for name, column in zip(names, columns, strict=True)
    ]


def _build_category(name: str, column: str, is_harmful: bool, splits: Sequence[Split]) -> Category:
    cell_counts = _count_cells(column, splits)
    class_by_word = _choose_class_names(cell_counts)
    binary_labels = _parse_binary_cells(column, cell_counts)
    # Two kinds of harm, such as hateful and offensive, are classes and not spellings of yes.
    has_several_harms = len(class_by_word.keys() & set(HARM_WORDS)) > 1
    is_binary = len(binary_labels) == len(cell_counts) and not has_several_harms
    if is_binary:
        classes: tuple[str, ...] = _BINARY_CLASSES
        observed_class_count = len(set(binary_labels.values()))
    else:
        _validate_multiclass_cells(column, cell_counts, class_by_word)
        classes = tuple(class_by_word[word] for word in sorted(class_by_word, key=_get_sort_key))
        observed_class_count = len(classes)

    if observed_class_count < 2:
        observed = "no labels"
        if cell_counts:
            observed = f"only the class {quote_truncated(min(cell_counts))}"
        raise UserError(
            f"--categories: {column} has {observed} in the training posts, and needs two classes. "
            "An empty cell is unlabelled, so write 0 for no."
        )
    if is_harmful and not is_binary:
        raise UserError(
            f"--harmful={name} needs a column of yes and no, not of "
            f"{format_list(class_by_word.values())}. Leave unlabelled cells empty."
        )
    return Category(name, column, classes, is_binary, is_harmful)


def _count_cells(column: str, splits: Sequence[Split]) -> Counter[str]:
    """Counts the non-empty cells of `column`. Raises UserError if the first split lacks it."""
    cells_by_split = [_read_cells(split, column) for split in splits]
    if cells_by_split[0] is None:
        try:
            splits[0].read_required_cells(
                column, "categories"
            )  # Its error lists the available columns.
        except UserError as error:
            error.add_note("An export keeps its label column only with --positive_labels.")
            raise
    return Counter(cell for cells in cells_by_split for cell in cells or () if cell)


def _choose_class_names(cell_counts: Counter[str]) -> dict[str, str]:
    """Maps each normalized value to its most common spelling. A number keeps its normal form."""
    class_by_word: dict[str, str] = {}
    for cell, _ in cell_counts.most_common():
        word = normalize_label(cell)
        class_by_word.setdefault(word, word if _is_number(word) else cell)
    return class_by_word


def _validate_multiclass_cells(column: str, cells: Collection[str], words: Collection[str]) -> None:
    """Raises UserError unless each cell has one class, and there are few enough classes."""
    if any(parse_list_cell(cell) != [cell] for cell in cells):
        raise UserError(
            f"--categories: {column} holds lists. Name one item, as in {column}.0 for the first."
        )
    for cell in cells:
        if _has_several_classes(cell, words):
            raise UserError(
                f"--categories: {column} has several classes in a cell, as in "
                f"{quote_truncated(cell)}. Give each class a column of yes and no."
            )
    if len(words) > MAX_CLASSES:
        raise UserError(
            f"--categories: {column} has {len(words):,} classes, past the limit of {MAX_CLASSES}. "
            "Merge rare classes in the table and export again, which reuses the vectors."
        )


def _read_cells(split: Split, column: str) -> list[str] | None:
    """Returns each post's stripped cell, empty if unlabelled. None if no post has `column`."""
    cells = _read_raw_cells(split, column)
    distinct_cells = {cell for cell in cells if cell is not None}
    if not distinct_cells:
        return None
    unlabelled_words = {*UNLABELLED_WORDS, "#n/a", "-"}
    # In a post that has a main label, -1 is a class, as in a stance from -1 to 1.
    minus_one_cells = {cell for cell in distinct_cells if normalize_label(cell) == "-1"}
    minus_one_rows = [row for row, cell in enumerate(cells) if cell in minus_one_cells]
    if split.labels is None or (split.labels[minus_one_rows] != UNLABELLED).any():
        unlabelled_words.discard("-1")
    stripped_cells: dict[str | None, str] = {
        cell: cell.strip()
        for cell in distinct_cells
        if normalize_label(cell) not in unlabelled_words
    }
    return [stripped_cells.get(cell, "") for cell in cells]


def _read_raw_cells(split: Split, column: str) -> list[str | None]:
    """Returns each post's cell of `column`, or list item for `COLUMN.INDEX`. None if absent."""
    item_reference = re.fullmatch(r"(?P<column>.+)\.(?P<index>\d+)", column)
    cells = []
    for record in split.iter_records():
        cell = record["columns"].get(column)
        if cell is None and item_reference:
            list_cell = record["columns"].get(item_reference["column"])
            if list_cell is not None:
                cell = _get_list_item(list_cell, int(item_reference["index"]))
        cells.append(cell)
    return cells


def _get_list_item(cell: str, index: int) -> str:
    items = parse_list_cell(cell)
    if index >= len(items) or items[index] is None:
        return ""
    return str(items[index])


def _parse_binary_cells(column: str, cells: Collection[str]) -> dict[str, int]:
    """Maps the cells that mean yes or no to 1 or 0, and omits the others.

    A cell can use the main label's words, or the column's name, as in `spam` and `not spam`.
    """
    parser = LabelParser((), [f"{negation}_{column}" for negation in ("no", "not", "non")])
    parser.label_by_word = {column: 1, "y": 1, "n": 0} | parser.label_by_word
    label_by_cell = {}
    for cell in cells:
        with suppress(KeyError):
            label, _ = parser.parse_label(cell)
            if label is not None:
                label_by_cell[cell] = label
    return label_by_cell


def _has_several_classes(cell: str, words: Collection[str]) -> bool:
    items = re.split("[,;|]", cell)
    if len(items) == 1 or _is_number(normalize_label(cell)):  # 1,5 has a decimal comma.
        return False
    return all(normalize_label(item) in words for item in items)


def _get_sort_key(word: str) -> tuple[bool, float, str]:
    """Sorts numbers by value, ahead of other words in alphabetical order."""
    return (False, float(word), word) if _is_number(word) else (True, 0, word)


def _is_number(word: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d+)?", word))
