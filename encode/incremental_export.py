"""Compares an export with the store that it replaces, to find what would be lost or changed."""

import json
import logging
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from encode.content_index import ContentIndex
from encode.frames import read_frames
from encode.work_items import WorkItemIndex
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.post import Post, SpooledPosts
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.encoding_metadata import get_encoding_metadata
from unisafe_jax.store.split import KEY_BYTES, Split
from unisafe_jax.store.store import PROBLEMS_FILE, Store

log = logging.getLogger(__name__)
# An update must keep this fraction of the stored images, of the captions and of the labels.
_MIN_KEPT_FRACTION = 0.5


def needs_reencoding(store: Store, content_index: ContentIndex) -> bool:
    """Returns whether repeating the job that wrote `store` would give a more complete store.

    That is so if the store lacks encoding metadata, as format 1 does, or if an image failed for a
    transient reason, such as a volume that was not mounted.
    """
    if store.is_format1:
        return True
    splits: dict[str, Split] = {}
    for line in (store.path / PROBLEMS_FILE).read_bytes().splitlines():
        problem = json.loads(line)
        name = problem["split"]
        row = problem["row"]
        if name not in splits:
            splits[name] = store.open_split(name)
        if _has_decoding_changed(splits[name], row, content_index.splits[name][row]):
            return True
    return False


def _has_decoding_changed(split: Split, row: int, post: Post) -> bool:
    """Decodes a post's images, and compares the presence and the issue kinds with those stored."""
    decoded = read_frames(post.image_sources, lambda frame: None)
    has_stored_vector = split.keys is not None and split.keys[row, 0].any()
    if bool(decoded.frames) != has_stored_vector:
        return True
    stored_issues = get_encoding_metadata(split.read_record(row), "image").issues
    # The stored issues have no duplicates.
    current_kinds = [issue.kind for issue in dict.fromkeys(decoded.issues)]
    return current_kinds != [issue.kind for issue in stored_issues]


def require_same_preprocessing(
    stored_settings: EncoderSettings, settings: EncoderSettings, store_path: Path
) -> None:
    """Raises UserError if a flag such as --resize differs from the value that the store has."""
    stored_flags = [flag for flag, _ in settings.find_differing_flags(stored_settings)]
    if stored_flags:
        raise UserError(
            f"{store_path} was exported with {' '.join(stored_flags)}. Pass the same flags to "
            "update it, or choose another --out. With --overwrite it is encoded again, and runs "
            "that were trained on it can no longer use it."
        )


def is_extended_by(
    store: Store, content_index: ContentIndex, work_items: WorkItemIndex, settings: EncoderSettings
) -> bool:
    """Returns whether an export is an update of `store`, and not a different dataset.

    It must keep every backbone, split and id. Ids may be only row numbers, so it must also keep
    at least half of the images, of the captions and of each split's labels.
    """
    if not store.encoder or store.encoder.describe_differences(settings):
        return False
    # Cross-validation folds depend on the vectors of the first backbone.
    if not store.encoder.backbones[0].is_same_as(settings.backbones[0]):
        return False
    kept_counts = np.zeros(len(MODALITIES))
    stored_counts = np.zeros(len(MODALITIES))
    for name in store.split_names:
        split = store.open_split(name)
        posts = content_index.splits.get(name)
        if split.keys is None or not posts or not _has_enough_labels(split, posts):
            return False
        ids, captions = _hash_pairs((post.id, post.text) for post in posts)
        stored_ids, stored_captions = _hash_pairs(
            (record["id"], record["text"]) for record in split.iter_records()
        )
        if posts.numbered_table:  # Its posts inherit the stored ids.
            keeps_ids = len(posts) >= len(split)
        else:
            keeps_ids = bool(np.isin(stored_ids, ids).all())
        if not keeps_ids:
            return False
        is_stored = split.keys.any(-1)
        is_kept = work_items.contains_keys(split.keys)
        # Format 1 computed a caption's key before normalisation, so the text is compared too.
        is_kept[:, 1] |= is_stored[:, 1] & np.isin(stored_captions, captions)
        kept_counts += is_kept.sum(0)
        stored_counts += is_stored.sum(0)
    return bool((kept_counts >= _MIN_KEPT_FRACTION * stored_counts).all())


def _has_enough_labels(split: Split, posts: SpooledPosts) -> bool:
    stored_count = 0 if split.labels is None else len(split.drop_unlabelled())
    return posts.labelled_count >= _MIN_KEPT_FRACTION * stored_count


def _hash_pairs(pairs: Iterable[tuple[Hashable, Hashable]]) -> np.ndarray:
    """Returns the int64 hashes (2, N) of N pairs, which take far less memory than the values."""
    return np.fromiter(((hash(first), hash(second)) for first, second in pairs), (np.int64, 2)).T


def check_stored_images_are_readable(store: Store, content_index: ContentIndex) -> None:
    """Raises UserError if `store` has a vector for an image that is now unreadable.

    An export that adds a backbone calls this, as its user does not intend to change the posts.
    """
    lost_ids = []
    for name in store.split_names:
        posts = content_index.splits[name]
        split = store.open_split(name)
        unreadable_rows = {
            row
            for split_name, row in content_index.image_errors.unreadable_rows
            if split_name == name
        }
        if not unreadable_rows:
            continue
        unreadable_ids = {posts[row].id for row in unreadable_rows}
        for row in np.flatnonzero(split.present[:, 0]).tolist():
            post_id = split.read_record(row)["id"]
            # For a table without ids, the stored ids can differ from the row numbers.
            is_lost = row in unreadable_rows if posts.numbered_table else post_id in unreadable_ids
            if is_lost:
                lost_ids.append(post_id)
    if lost_ids:
        raise UserError(
            f"The images of the posts {format_list(lost_ids)} can no longer be read, and "
            f"{store.path} has vectors for them. Restore the image files, or pass --overwrite to "
            "delete those vectors."
        )


def warn_about_changed_labels(store: Store, content_index: ContentIndex) -> None:
    """Logs, for each split, the posts whose label differs from that in `store`."""
    for name in sorted(content_index.splits.keys() & store.list_labelled_splits()):
        with suppress(UserError):  # Damaged labels cannot be compared.
            post_ids = _find_relabelled_posts(store.open_split(name), content_index)
            if post_ids:
                examples = format_list(post_ids, 5)
                log.warning("%s: %d labels changed, for the ids %s.", name, len(post_ids), examples)


def _find_relabelled_posts(split: Split, content_index: ContentIndex) -> list[str]:
    """Matches posts by id, or by content if the ids are row numbers, and returns changed ids."""
    posts = content_index.splits[split.name]
    if not posts.labelled_count:
        return []
    matches_by_content = all(post.id == str(number) for number, post in enumerate(posts, 1))

    def iter_stored_labels() -> Iterator[tuple[Hashable, int]]:
        labelled = split.drop_unlabelled()
        keys = labelled.keys
        if keys is None:
            keys = np.zeros((len(labelled), 2, KEY_BYTES), np.uint8)
        rows = zip(labelled.iter_records(), keys[:, 0], labelled.require_labels(), strict=True)
        for record, image_key, label in rows:
            caption = None if get_encoding_metadata(record, "text").ocr_text else record["text"]
            identity = (image_key.tobytes(), caption) if matches_by_content else record["id"]
            yield identity, int(label)

    def iter_current_labels() -> Iterator[tuple[Hashable, int]]:
        image_keys = content_index.keys[split.name][:, 0]
        for post, image_key, label in zip(posts, image_keys, posts.labels, strict=True):
            identity = (image_key.tobytes(), post.text) if matches_by_content else post.id
            yield identity, label

    stored_posts, stored_labels = _hash_labelled_posts(iter_stored_labels())
    current_posts, current_labels = _hash_labelled_posts(iter_current_labels())
    is_changed = np.isin(current_posts, stored_posts) & ~np.isin(current_labels, stored_labels)
    return [posts[row].id for row in np.flatnonzero(is_changed).tolist()]


def _hash_labelled_posts(labels: Iterable[tuple[Hashable, int]]) -> np.ndarray:
    """Returns (2, N): the hash of each identity, and of each (identity, label) pair."""
    return _hash_pairs((identity, (identity, label)) for identity, label in labels)
