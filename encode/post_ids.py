"""Carries ids and random ranks over from the store that an export replaces.

Label files refer to posts by id, so a row number must not pass to other content, and any other
change of an id's content must be recorded.
"""

import json
import logging
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from encode.content_index import ContentIndex
from encode.image_errors import RowKey
from unisafe_jax.errors import format_list, quote_truncated
from unisafe_jax.files.manifest import is_output, read_manifest
from unisafe_jax.store.content_hash import compute_content_hash, is_same_content
from unisafe_jax.store.id_history import (
    RetiredId,
    get_current_version,
    read_id_history,
    write_id_history,
)
from unisafe_jax.store.random_draw import LEGACY_RANKS_FILE, NO_RANK, load_legacy_ranks
from unisafe_jax.store.split import KEY_BYTES, KEYS_FILE
from unisafe_jax.store.split_files import RECORDS_FILE, map_array
from unisafe_jax.store.store import is_legacy_export

log = logging.getLogger(__name__)


class _Identity(NamedTuple):
    split: str
    id: str
    content_hash: str
    rank: int = NO_RANK


def _read_identities(directory: Path, is_legacy: bool) -> Iterator[_Identity]:
    """Reads a split without its vectors and labels, whose damage an export may be repairing."""
    try:
        keys = map_array(directory / KEYS_FILE)
        if keys is None or keys.shape[1:] != (2, KEY_BYTES):
            raise ValueError(f"{KEYS_FILE} is missing or has the wrong shape")
        ranks = load_legacy_ranks(directory, len(keys), is_legacy)
        with (directory / RECORDS_FILE).open("rb") as file:
            for record, row_keys, rank in zip(map(json.loads, file), keys, ranks, strict=True):
                content_hash = compute_content_hash(record, row_keys)
                yield _Identity(directory.name, str(record["id"]), content_hash, int(rank))
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        log.warning(
            "The ids of %s cannot all be read (%s), so they are assigned again. Check the rows of "
            "your label files that have no content_hash.",
            directory,
            error,
        )


class PostIds:
    """The ids of an export's posts.

    A post without an id in its table keeps the id that its content had, or gets an unused number.

    Args:
        content_index: The posts, after encoding.
        keys: Each split's content keys (N, 2, KEY_BYTES), as they will be stored.
        previous_store: The path that the export replaces. It need not exist.
    """

    def __init__(
        self, content_index: ContentIndex, keys: dict[str, np.ndarray], previous_store: Path
    ) -> None:
        self._content_index = content_index
        self._splits = content_index.splits
        self._keys = keys
        self._assigned_ids: dict[str, dict[int, str]] = {name: {} for name in self._splits}
        self._ranks = {name: np.full(len(posts), NO_RANK) for name, posts in self._splits.items()}
        self._max_numbers: dict[str, int] = defaultdict(int)
        self._history: list[RetiredId] = []
        if is_output(previous_store, ["store"]):
            self._match_previous_store(previous_store)

    def get_id(self, split: str, row: int) -> str:
        """Returns the id under which a post is stored."""
        return self._assigned_ids[split].get(row) or self._splits[split][row].id

    def write_history(self, store_directory: Path) -> None:
        """Writes the id history and the format 2 ranks, where there are any."""
        write_id_history(store_directory, self._history)
        for name, ranks in self._ranks.items():
            if (ranks != NO_RANK).any():
                np.save(store_directory / name / LEGACY_RANKS_FILE, ranks)

    def _match_previous_store(self, previous_store: Path) -> None:
        manifest = read_manifest(previous_store, "store")
        self._history = read_id_history(previous_store)
        for retired in self._history:
            self._update_max_number(retired.split, retired.id)
        # Rows before the first change are matched as they are read, so appending needs no index.
        previous: list[_Identity] = []
        prefix_lengths = dict.fromkeys(self._splits, 0)
        for name in manifest.get("splits", ()):
            identities = _read_identities(previous_store / name, is_legacy_export(manifest))
            for row, identity in enumerate(identities):
                self._update_max_number(name, identity.id)
                if prefix_lengths.get(name) == row and self._is_unchanged(identity, row):
                    self._copy_identity(name, row, identity)
                    prefix_lengths[name] += 1
                else:
                    previous.append(identity)
        pending = {
            (name, row): self._get_identity(name, row)
            for name, posts in self._splits.items()
            for row in range(prefix_lengths[name], len(posts))
        }
        self._match_by_content(pending, previous)
        self._record_retired_ids(pending, previous)
        self._log_renumbered_posts()

    def _update_max_number(self, split: str, post_id: str) -> None:
        number = int(post_id) if re.fullmatch(r"[0-9]{1,30}", post_id) else 0
        self._max_numbers[split] = max(self._max_numbers[split], number)

    def _get_identity(self, split: str, row: int) -> _Identity:
        post = self._splits[split][row]
        record = {"text": post.text} | self._content_index.get_record_fields((split, row))
        return _Identity(split, post.id, compute_content_hash(record, self._keys[split][row]))

    def _is_unchanged(self, previous: _Identity, row: int) -> bool:
        posts = self._splits[previous.split]
        if row >= len(posts):
            return False
        current = self._get_identity(previous.split, row)
        if posts.numbered_table:
            return current.content_hash == previous.content_hash
        if current.id != previous.id:
            return False
        return is_same_content(current.content_hash, previous.content_hash)

    def _copy_identity(self, split: str, row: int, previous: _Identity) -> None:
        self._ranks[split][row] = previous.rank
        if self._splits[split].numbered_table:
            self._assigned_ids[split][row] = previous.id

    def _list_related_splits(self, split: str) -> list[str]:
        """Returns the previous splits whose ids share one sequence with those of `split`."""
        table = self._splits[split].numbered_table
        return [
            name
            for name in self._max_numbers
            if name not in self._splits or self._splits[name].numbered_table == table
        ]

    def _match_by_content(
        self, pending: dict[RowKey, _Identity], previous: list[_Identity]
    ) -> None:
        """Gives each `pending` post the id and rank of its content, or else a new number."""
        restorable = (
            _Identity(retired.split, retired.id, retired.content_hash, retired.legacy_rank)
            for retired in reversed(self._history)
        )
        candidates: dict[tuple[str, str], deque[_Identity]] = defaultdict(deque)
        for identity in (*previous, *restorable):
            candidates[identity.split, identity.content_hash].append(identity)
        used_ids = {name: set(ids.values()) for name, ids in self._assigned_ids.items()}

        def match_post(split: str, row: int, previous_split: str) -> bool:
            queue = candidates.get((previous_split, pending[split, row].content_hash))
            while queue:
                identity = queue.popleft()
                if identity.id not in used_ids[split]:
                    used_ids[split].add(identity.id)
                    self._copy_identity(split, row, identity)
                    return True
            return False

        related_splits = {name: self._list_related_splits(name) for name in self._splits}
        unmatched = [(split, row) for split, row in pending if not match_post(split, row, split)]
        unmatched = [
            (split, row)
            for split, row in unmatched
            if not any(match_post(split, row, name) for name in related_splits[split])
            and self._splits[split].numbered_table
        ]
        last_numbers = {
            self._splits[split].numbered_table: max(
                (self._max_numbers[name] for name in names), default=0
            )
            for split, names in related_splits.items()
        }
        for split, row in sorted(unmatched, key=lambda key: int(pending[key].id)):
            table = self._splits[split].numbered_table
            last_numbers[table] += 1
            self._assigned_ids[split][row] = str(last_numbers[table])

    def _record_retired_ids(
        self, pending: dict[RowKey, _Identity], previous: list[_Identity]
    ) -> None:
        version = get_current_version(self._history)
        current_hashes = {
            (split, self.get_id(split, row)): identity.content_hash
            for (split, row), identity in pending.items()
        }
        changed_ids = []
        for split, post_id, content_hash, rank in previous:
            current_hash = current_hashes.get((split, post_id))
            if current_hash and is_same_content(current_hash, content_hash):
                continue
            self._history.append(RetiredId(split, post_id, content_hash, version, rank))
            if current_hash:
                changed_ids.append(quote_truncated(post_id))
        if changed_ids:
            log.warning(
                "The content of %d ids has changed: %s. Their labels in a label file do not pass "
                "to the new content. This is version %d of the store.",
                len(changed_ids),
                format_list(changed_ids, 5),
                version + 1,
            )

    def _log_renumbered_posts(self) -> None:
        for name, ids in self._assigned_ids.items():
            count = sum(post_id != self._splits[name][row].id for row, post_id in ids.items())
            if count:
                log.warning(
                    "%s has no id column, so its posts keep the ids of the previous export. %d "
                    "ids of the split %s now differ from their row numbers.",
                    self._splits[name].numbered_table,
                    count,
                    name,
                )
