"""Locates a stored post's raw source: its table row, and its images if they are unchanged."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from encode.content_index import (
    ABSENT_KEY,
    compute_caption_key,
    compute_content_key,
    compute_image_list_key,
)
from encode.images import UnreadableImageError, read_image_bytes
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import DataSource
from unisafe_jax.posts.post import Post
from unisafe_jax.posts.reader import read_splits
from unisafe_jax.store.content_hash import get_typed_caption
from unisafe_jax.store.split import Split

# Returns the images of the post in a row of a split.
type ImageFinder = Callable[[Split, int], Sequence[Path | bytes]]


def read_exported_images(split: Split, row: int, sources: Sequence[Path | bytes]) -> list[bytes]:
    """Returns the readable files among `sources`, or none if the post's content key differs."""
    contents, key = _read_images(sources)
    if split.keys is None or key != split.keys[row, 0].tobytes():
        return []
    return contents


def _read_images(sources: Sequence[Path | bytes]) -> tuple[list[bytes], bytes]:
    """Returns the readable files among `sources`, and the post's image key."""
    contents = []
    keys = []
    for source in sources:
        try:
            content = read_image_bytes(source)
        except UnreadableImageError:
            keys.append(ABSENT_KEY)
            continue
        contents.append(content)
        keys.append(compute_content_key("image", content))
    if not contents:
        return [], ABSENT_KEY
    return contents, compute_image_list_key(keys)


def create_post_finder(
    data: DataSource, tables: TableOptions
) -> Callable[[Split, int], Post | None]:
    """Returns a lookup of stored posts in the table that they were exported from.

    It matches by id, or by content if the table has no ids, as stored ids need not be row numbers.
    """
    splits = read_splits(data, tables)
    candidate_rows: dict[tuple[str, str | bytes], list[int]] = defaultdict(list)
    for name, posts in splits.items():
        for row, post in enumerate(posts):
            lookup_value = (post.text or "") if posts.numbered_table else post.id
            candidate_rows[name, lookup_value].append(row)
            if posts.numbered_table and post.text:
                candidate_rows[name, compute_caption_key(post.normalized_text)].append(row)

    @cache
    def compute_image_key(name: str, row: int) -> bytes:
        _, key = _read_images(splits[name][row].image_sources)
        return key

    def find_post(split: Split, row: int) -> Post | None:
        if split.name not in splits:
            return None
        posts = splits[split.name]
        record = split.read_record(row)
        lookup_value = get_typed_caption(record) if posts.numbered_table else record["id"]
        candidates = candidate_rows.get((split.name, lookup_value), [])
        if not lookup_value and split.keys is not None:
            # The store of a fine-tuned run has the key of each caption, but not its text.
            candidates = candidate_rows.get((split.name, split.keys[row, 1].tobytes()), candidates)
        if len(candidates) == 1:
            return posts[candidates[0]]
        if split.keys is None:
            return None
        # Nearest rows first, because many posts may share a caption and each test reads an image.
        stored_row = int(split.get_file_indices(row))
        for candidate in sorted(candidates, key=lambda candidate: abs(candidate - stored_row)):
            if compute_image_key(split.name, candidate) == split.keys[row, 0].tobytes():
                return posts[candidate]
        return None

    return find_post


def create_image_finder(data: Path, tables: TableOptions) -> ImageFinder:
    """Returns a lookup of stored posts' images, in the table that they were exported from."""
    find_post = create_post_finder(data, tables)

    def find_images(split: Split, row: int) -> Sequence[Path | bytes]:
        post = find_post(split, row)
        return post.image_sources if post else []

    return find_images
