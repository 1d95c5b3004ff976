"""Resolves the id, split and content hash of a row of a label file to a post of a store."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.split_names import normalize_split_name
from unisafe_jax.store.content_hash import CONTENT_HASH_PATTERN, compute_row_hash, is_same_content
from unisafe_jax.store.id_history import RetiredId, get_current_version, read_id_history
from unisafe_jax.store.store import Store

# A split's name, and a row index in it.
RowKey = tuple[str, int]


class PostReference(NamedTuple):
    """The cells that name a post, and the file and line that they come from."""

    origin: str
    id: str
    split: str = ""
    content_hash: str = ""

    def allows_split(self, name: str) -> bool:
        """Returns whether the post may be in the split `name`."""
        return not self.split or normalize_split_name(self.split) == normalize_split_name(name)


def normalize_id(post_id: str) -> str:
    """Removes what a spreadsheet adds to or drops from an id: `'`, `.0` and leading zeros."""
    return post_id.lstrip("'").removesuffix(".0").lstrip("0")


class PostIdIndex:
    """Finds the content that a label was given to, though its id or row may have changed.

    Attributes:
        version: The store's current version, as `RetiredId` defines it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._splits = {name: store.open_split(name) for name in store.split_names}
        self._history: dict[str, list[RetiredId]] = defaultdict(list)
        history = read_id_history(store.path)
        self.version = get_current_version(history)
        for retired in history:
            self._history[normalize_id(retired.id)].append(retired)

    @cached_property
    def _posts_by_id(self) -> dict[str, list[tuple[str, RowKey]]]:
        """Each post's id and key, by normalized id."""
        posts = defaultdict(list)
        for name, split in self._splits.items():
            for row, record in enumerate(split.iter_records()):
                post_id = str(record["id"])
                posts[normalize_id(post_id)].append((post_id, (name, row)))
        return posts

    @cached_property
    def _rows_by_hash(self) -> dict[str, dict[str, int]]:
        """By split, the first row that has each content hash."""
        return {
            name: {compute_row_hash(split, row): row for row in reversed(range(len(split)))}
            for name, split in self._splits.items()
        }

    def get_id(self, key: RowKey) -> str:
        """Returns the id of the post at `key`."""
        split_name, row = key
        return str(self._splits[split_name].read_record(row)["id"])

    def get_content_hash(self, key: RowKey) -> str:
        """Returns the content hash of the post at `key`."""
        split_name, row = key
        return compute_row_hash(self._splits[split_name], row)

    def find_post(self, reference: PostReference, file_ids: Collection[str] = ()) -> RowKey | None:
        """Finds the post that a row of a label file refers to.

        Args:
            reference: The row's cells.
            file_ids: The id cells of the whole file.

        Returns:
            The post's key, or None if the store no longer has the content that was labelled.

        Raises:
            UserError: If the id is blank, unknown or ambiguous.
        """
        if not reference.id:
            raise UserError(f"{reference.origin}: the id is empty. Fill it in, or delete the row.")
        normalized_id = normalize_id(reference.id)
        posts = self._posts_by_id.get(normalized_id, [])
        posts = [(post_id, key) for post_id, key in posts if reference.allows_split(key[0])]
        if CONTENT_HASH_PATTERN.fullmatch(reference.content_hash):
            # Of duplicates, prefer the one with exactly this id.
            posts.sort(key=lambda post: post[0] != reference.id.removeprefix("'"))
            for _, key in posts:
                if is_same_content(self.get_content_hash(key), reference.content_hash):
                    return key
            return self._find_content(reference.content_hash, reference)
        history = self._history.get(normalized_id, [])
        history = [retired for retired in history if reference.allows_split(retired.split)]
        candidate_ids = {post_id for post_id, _ in posts} | {retired.id for retired in history}
        exact_id = self._select_id(reference, candidate_ids, file_ids)
        keys = [key for post_id, key in posts if post_id == exact_id]
        if len(keys) > 1:
            raise UserError(
                f"{reference.origin}: the id {quote_truncated(reference.id)} matches posts of "
                f"{format_list(name for name, _ in keys)}. Name its split in a column `split`."
            )
        history = [retired for retired in history if retired.id == exact_id]
        return self._follow_history(reference, keys[0] if keys else None, history)

    def _select_id(
        self, reference: PostReference, candidate_ids: set[str], file_ids: Collection[str]
    ) -> str:
        """Chooses among the ids that normalize to the same value as `reference.id`."""
        if not candidate_ids:
            message = f"{reference.origin}: the id {quote_truncated(reference.id)} is not in "
            if reference.split:
                message += f"the split {quote_truncated(reference.split)} of "
            message += f"{self._store.path}."
            if re.fullmatch(r"\d{12,}|[\d.,]+E\+\d+", reference.id):
                message += " A spreadsheet rounds long numbers, unless their column is text."
            raise UserError(message)
        if len(candidate_ids) == 1:
            return next(iter(candidate_ids))
        if reference.id in candidate_ids:
            # A spreadsheet that shortened an id would have left no longer spelling in the file.
            longer_ids = (post_id for post_id in candidate_ids if len(post_id) > len(reference.id))
            if all(post_id in file_ids for post_id in longer_ids):
                return reference.id
        elif reference.id.removeprefix("'") in candidate_ids:
            return reference.id.removeprefix("'")
        raise UserError(
            f"{reference.origin}: the id {quote_truncated(reference.id)} may be any of "
            f"{format_list(map(quote_truncated, sorted(candidate_ids)))}, since a spreadsheet "
            "drops leading zeros. Write the exact id after an apostrophe, as in "
            f"'{min(candidate_ids)}."
        )

    def _follow_history(
        self, reference: PostReference, key: RowKey | None, history: list[RetiredId]
    ) -> RowKey | None:
        """Resolves a row without a hash, whose id is now at `key` and had the given `history`."""
        if reference.content_hash:
            version = _parse_version(reference)
            for retired in history:
                if retired.version >= version:
                    return self._find_content(retired.content_hash, reference)
            return key
        hashes = [retired.content_hash for retired in history]
        if key and history:
            hashes.append(self.get_content_hash(key))
        if all(is_same_content(hashes[0], content_hash) for content_hash in hashes):
            return key or self._find_content(hashes[-1], reference)
        for retired in history:
            moved_key = self._find_content(retired.content_hash, reference)
            if moved_key and moved_key != key:
                raise UserError(
                    f"{reference.origin}: the content of the id {quote_truncated(reference.id)} "
                    f"has changed. The post that had this id in version {retired.version} of "
                    f"{self._store.path} now has the id {quote_truncated(self.get_id(moved_key))}. "
                    "In this file's `content_hash` column (add it if it is missing), "
                    f"write v{retired.version} in the rows that were "
                    f"labelled before that change, and v{retired.version + 1} in those after it."
                )
        return None

    def _find_content(self, content_hash: str, reference: PostReference) -> RowKey | None:
        """Finds a post by `content_hash`, searching the split that `reference` names first."""
        for name in sorted(self._splits, key=lambda name: not reference.allows_split(name)):
            if content_hash in self._rows_by_hash[name]:
                return name, self._rows_by_hash[name][content_hash]
        return None


def _parse_version(reference: PostReference) -> int:
    if not re.fullmatch(r"v[1-9]\d{0,8}", reference.content_hash):
        raise UserError(
            f"{reference.origin}: the content_hash {quote_truncated(reference.content_hash)} is "
            "neither a hash that `label` wrote nor a version such as v1. Restore it, or clear the "
            "cell."
        )
    return int(reference.content_hash[1:])
