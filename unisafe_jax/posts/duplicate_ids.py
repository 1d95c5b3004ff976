"""Detects duplicate post ids in little memory."""

from collections.abc import Iterable

import numpy as np

from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.posts.post import SpooledPosts
from unisafe_jax.posts.table import get_row_location

_MAX_DUPLICATE_HASHES = 1000
_MAX_LISTED_DUPLICATES = 8


def find_duplicate_hashes(ids: Iterable[str]) -> set[int]:
    """Returns up to 1,000 of the values of `hash` that occur more than once among `ids`.

    This takes 8 bytes per id, whereas a set of millions of strings would take a gigabyte.
    """
    hashes = np.sort(np.fromiter(map(hash, ids), np.int64))
    duplicates = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
    return set(duplicates[:_MAX_DUPLICATE_HASHES].tolist())


def check_unique_ids(posts: SpooledPosts) -> None:
    """Raises a UserError that lists the first posts whose id an earlier post has."""
    duplicate_hashes = find_duplicate_hashes(post.id for post in posts)
    if not duplicate_hashes:
        return
    # Equal hashes can be a collision, so a second pass compares the ids themselves.
    first_locations: dict[str, str] = {}
    descriptions = []
    for post in posts:
        if hash(post.id) not in duplicate_hashes:
            continue
        if post.id not in first_locations:
            first_locations[post.id] = get_row_location(post.origin)
            continue
        descriptions.append(
            f"{post.origin}: {quote_truncated(post.id)}, first at {first_locations[post.id]}"
        )
        if len(descriptions) == _MAX_LISTED_DUPLICATES:
            break
    if descriptions:
        details = "\n  ".join(descriptions)
        raise UserError(
            f"Ids repeat:\n  {details}\nMake them unique, or choose another --id_column."
        )
