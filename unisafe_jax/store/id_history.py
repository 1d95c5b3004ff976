"""Records the content that ids had before a store was exported again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from unisafe_jax.errors import UserError

ID_HISTORY_FILE = "id_history.jsonl"


class RetiredId(NamedTuple):
    """An id that an export removed or gave to other content.

    `version` is the last version of the store in which the id had this content. Versions start at
    1, and each export that retires an id starts the next one. `legacy_rank` is the post's random
    rank from format 2, which it gets back if its content is exported again.
    """

    split: str
    id: str
    content_hash: str
    version: int
    legacy_rank: int


def get_current_version(history: Sequence[RetiredId]) -> int:
    """Returns the version of the store that has this history."""
    return max((retired.version for retired in history), default=0) + 1


def read_id_history(store_directory: Path) -> list[RetiredId]:
    """Returns a store's retired ids, oldest first."""
    path = store_directory / ID_HISTORY_FILE
    if not path.exists():
        return []
    try:
        return [
            RetiredId(
                record["split"],
                record["id"],
                record["content_hash"],
                record["version"],
                record["legacy_rank"],
            )
            for record in map(json.loads, path.read_bytes().splitlines())
        ]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{path} is damaged ({error!r}). Restore it, or export to a new --out."
        ) from None


def write_id_history(store_directory: Path, history: Sequence[RetiredId]) -> None:
    """Writes a store's retired ids, if it has any."""
    if not history:
        return
    with (store_directory / ID_HISTORY_FILE).open("w", encoding="utf-8", newline="\n") as file:
        for retired in history:
            record = {
                "split": retired.split,
                "id": retired.id,
                "content_hash": retired.content_hash,
                "version": retired.version,
                "legacy_rank": retired.legacy_rank,
            }
            print(json.dumps(record), file=file)
