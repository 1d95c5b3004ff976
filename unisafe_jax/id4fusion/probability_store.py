"""Writes the members' probabilities as a store, so that evaluation reads them like embeddings."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from encode.content_index import ContentIndex
from unisafe_jax.errors import format_list
from unisafe_jax.id4fusion.members import (
    MEMBERS_DIRECTORY,
    PROBABILITY_STORE,
    MemberRecord,
    group_names_by_modality,
)
from unisafe_jax.id4fusion.text_preprocessing import is_supported_caption
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.post import SpooledPosts
from unisafe_jax.posts.unicode_normalization import find_script_issues
from unisafe_jax.store.encoding_metadata import EncodingMetadata, get_encoding_metadata
from unisafe_jax.store.input_coverage import InputCoverage
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store, open_store, write_split, write_store_manifest

log = logging.getLogger(__name__)


def write_probability_store(
    run_directory: Path,
    content_index: ContentIndex,
    members: Sequence[MemberRecord],
    joined_store: Store | None,
    scripts: Sequence[str],
) -> Store:
    """Writes the ensemble's features for every post. Captions are omitted, as users share runs.

    Args:
        run_directory: The run that is being written, which already has the members' directories.
        content_index: The posts.
        members: The members, in the order of the feature columns.
        joined_store: The same posts, exported with the joined run's encoders, or None.
        scripts: The writing systems that the ensemble was trained on.

    Returns:
        The new store.
    """
    store_path = run_directory / PROBABILITY_STORE
    names_by_modality = group_names_by_modality(members)
    reads = [bool(names_by_modality[modality] or joined_store) for modality in MODALITIES]
    coverage = InputCoverage(reads, scripts)
    for split_name, posts in content_index.splits.items():
        split_directory = store_path / split_name
        split_directory.mkdir(parents=True)
        joined_split = joined_store.open_split(split_name) if joined_store else None
        if names_by_modality["text"]:
            _warn_of_unsupported_captions(split_name, posts)

        present = np.zeros((len(posts), 2), bool)
        for modality_index, modality in enumerate(MODALITIES):
            columns = [
                np.load(run_directory / MEMBERS_DIRECTORY / member_name / f"{split_name}.npy")
                for member_name in names_by_modality[modality]
            ]
            if joined_split:
                columns.append(getattr(joined_split, modality))
            if columns:
                features_path = split_directory / f"{modality}.npy"
                present[:, modality_index] = _write_features(features_path, columns)

        _record_input_issues(content_index, split_name, present, coverage, joined_split)
        keys = content_index.keys[split_name] * present[..., None]
        record_fields = (
            content_index.get_record_fields((split_name, row)) | {"text": None}
            for row in range(len(posts))
        )
        write_split(split_directory, posts, keys, record_fields)
    write_store_manifest(store_path, content_index.splits, "probabilities", None)
    return open_store(store_path)


def _write_features(path: Path, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Stacks `columns`, each (N,) or (N, D), and returns a mask (N,) of the posts that have them.

    An absent modality is NaN in a member's column and zeros in an embedding. It is saved as zeros.
    """
    features = np.column_stack(columns).astype(np.float32)
    is_present = ~np.isnan(features).any(1) & features.any(1)
    np.save(path, np.where(is_present[:, None], features, 0))
    return is_present


def _warn_of_unsupported_captions(split_name: str, posts: SpooledPosts) -> None:
    post_ids = [
        post.id
        for post in posts
        if post.normalized_text and not is_supported_caption(post.normalized_text)
    ]
    if post_ids:
        log.warning(
            "%s: %d captions have too few ASCII letters, and are treated as absent. Their ids: %s.",
            split_name,
            len(post_ids),
            format_list(post_ids, 5),
        )


def _record_input_issues(
    content_index: ContentIndex,
    split_name: str,
    present: np.ndarray,
    coverage: InputCoverage,
    joined_split: Split | None,
) -> None:
    """Records the issues that scoring derives from a stored caption, since this store has none.

    It also records unread modalities, and copies the metadata of the joined run's encoders.
    """
    for row, post in enumerate(content_index.splits[split_name]):
        issues = coverage.find_modality_issues((bool(post.images), bool(post.text)))
        if present[row, 1] and (caption := post.normalized_text):
            issues += find_script_issues(caption, coverage.scripts)
        joined_record = joined_split.read_record(row) if joined_split else {}
        for modality in MODALITIES:
            metadata = EncodingMetadata([issue for issue in issues if issue.modality == modality])
            metadata |= get_encoding_metadata(joined_record, modality)
            content_index.add_metadata([(split_name, row)], modality, metadata, is_read=True)
