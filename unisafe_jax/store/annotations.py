"""Resolves the rows of a label file to one annotation for each post."""

import logging
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.formats import read_rows
from unisafe_jax.posts.labels import POSITIVE_WORDS, LabelParser
from unisafe_jax.posts.spool import Spool
from unisafe_jax.posts.table import Source, Table, normalize_column_name
from unisafe_jax.store.annotation_file import COLUMNS, SAMPLERS, is_csv, read_csv_file
from unisafe_jax.store.post_index import PostIdIndex, PostReference, RowKey, normalize_id

log = logging.getLogger(__name__)
# A value of the column `checked` in next.csv. The row counts as checked once it has a label.
CHECKED_ONCE_LABELLED = "once labelled"
# Random ranks are below this limit, since a spreadsheet preserves an integer of nine digits.
RANK_LIMIT = 10**9
_parse_label = lru_cache(LabelParser(("y", *POSITIVE_WORDS), ("n",)).parse_label)


class Annotation(NamedTuple):
    """What a label file says about one post.

    Attributes:
        label: 1 or 0, or None if the post was skipped.
        chosen_by: One of SAMPLERS. Any other value marks a label from an external source.
        is_checked: Whether the label was reviewed a second time.
        random_rank: The post's random rank when it was chosen, if the file records it.
    """

    label: int | None
    chosen_by: str = ""
    is_checked: bool = False
    random_rank: int | None = None


class ResolvedRow(NamedTuple):
    """A row of a label file. `key` is None if the store no longer has the post's content."""

    reference: PostReference
    key: RowKey | None
    annotation: Annotation


def read_annotations(path: Path, index: PostIdIndex) -> dict[RowKey, Annotation]:
    """Reads a label file, and logs the rows whose post has changed.

    Args:
        path: A table of any format. A CSV file that is absent or empty has no rows.
        index: The store's posts.

    Returns:
        The annotation of each post that the file refers to.

    Raises:
        UserError: If a row is invalid or ambiguous, or contradicts another.
    """
    rows = resolve_rows(_read_rows(path), index)
    _log_changed_posts(rows, index)
    return merge_annotations(rows)


def _read_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    if is_csv(path):
        return [(row.origin, row.to_dict()) for row in read_csv_file(path).rows]
    table = Table(str(path), path.parent, COLUMNS, Spool())
    table.extend(path, read_rows(Source(path, COLUMNS)))
    if not {"id", "label"} <= table.columns.keys():
        raise UserError(
            f"{path} needs the columns id and label, but has: {format_list(table.columns)}."
        )
    return list(table)


def resolve_rows(
    rows: Iterable[tuple[str, dict[str, Any]]], index: PostIdIndex
) -> list[ResolvedRow]:
    """Parses (origin, cells) pairs and finds their posts. Skips rows with neither id nor label."""
    parsed_rows = []
    for origin, row in rows:
        cells = {name: str(row.get(name, "")).strip() for name in COLUMNS}
        if cells["id"] or cells["label"]:
            reference = PostReference(origin, cells["id"], cells["split"], cells["content_hash"])
            parsed_rows.append((reference, _parse_annotation(origin, cells)))
    file_ids = {reference.id for reference, _ in parsed_rows}
    return [
        ResolvedRow(reference, index.find_post(reference, file_ids), annotation)
        for reference, annotation in parsed_rows
    ]


def _parse_annotation(origin: str, cells: dict[str, str]) -> Annotation:
    try:
        label, _ = _parse_label(cells["label"])
    except KeyError:
        raise UserError(
            f"{origin}: write 1, 0 or nothing for the label {quote_truncated(cells['label'])}."
        ) from None
    is_checked = bool(cells["checked"])
    if cells["checked"] == CHECKED_ONCE_LABELLED and label is None:
        is_checked = False
    # pandas writes the integers of a column that has empty cells as floats.
    rank_text = cells["random_rank"].removesuffix(".0")
    if not re.fullmatch(r"\d{0,9}", rank_text):
        raise UserError(
            f"{origin}: the random_rank {quote_truncated(rank_text)} is not an integer below "
            f"{RANK_LIMIT}. Restore it, or look for a missing line break."
        )
    return Annotation(
        label=label,
        chosen_by=normalize_column_name(cells["chosen"]),
        is_checked=is_checked,
        random_rank=int(rank_text) if rank_text else None,
    )


def merge_annotations(rows: Iterable[ResolvedRow]) -> dict[RowKey, Annotation]:
    """Combines the rows of each post.

    The last label applies, and the first sampler that chose the post is kept with its rank.

    Raises:
        UserError: If a row that is not checked contradicts an earlier label.
    """
    annotations: dict[RowKey, Annotation] = {}
    for reference, key, annotation in rows:
        if key is None:
            continue
        previous = annotations.get(key, Annotation(None))
        if {annotation.label, previous.label} == {0, 1} and not annotation.is_checked:
            raise UserError(
                f"{reference.origin}: {quote_truncated(reference.id)} has another label in an "
                "earlier row. Delete one of the two rows."
            )
        keeps_sampler = previous.chosen_by in SAMPLERS or not annotation.chosen_by
        first_choice = previous if keeps_sampler else annotation
        annotations[key] = first_choice._replace(
            label=previous.label if annotation.label is None else annotation.label,
            is_checked=previous.is_checked or annotation.is_checked,
        )
    return annotations


def _log_changed_posts(rows: list[ResolvedRow], index: PostIdIndex) -> None:
    missing_posts = []
    renamed_posts = []
    for reference, key, annotation in rows:
        if annotation.label is None:
            continue
        description = f"{reference.origin}: {quote_truncated(reference.id)}"
        if key is None:
            missing_posts.append(description)
        elif normalize_id(index.get_id(key)) != normalize_id(reference.id):
            renamed_posts.append(f"{description} is now {quote_truncated(index.get_id(key))}")
    if renamed_posts:
        log.warning(
            "The ids of %d labelled posts have changed. Their labels follow their content:\n  %s",
            len(renamed_posts),
            format_list(renamed_posts, 3, "\n  "),
        )
    if missing_posts:
        log.warning(
            "%d labels are ignored, because their post was removed or its content has changed. "
            "To apply one to its id's current content, write v%d in its column `content_hash`:"
            "\n  %s",
            len(missing_posts),
            index.version,
            format_list(missing_posts, 3, "\n  "),
        )
