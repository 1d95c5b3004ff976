"""The definition of a near-duplicate, for folds, added stores, the report and labelling.

Two images, or two captions, are near-duplicates if their cosine exceeds NEAR_DUPLICATE_COSINE under
the reference encoder. That is the store's first encoder, whichever encoders a run reads: a text
model can give unrelated captions a high cosine, and folds must not depend on --encoders.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.connected_components import find_components, find_first_members
from unisafe_jax.store.encoder_settings import Backbone
from unisafe_jax.store.features import Features
from unisafe_jax.store.neighbours import CosineIndex
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store, open_store

NEAR_DUPLICATE_COSINE = 0.97


class Matches(NamedTuple):
    """The corpus rows (Q, K) that duplicate each query, closest first, and their cosines (Q, K).

    `rows` is padded with -1.
    """

    rows: np.ndarray
    cosines: np.ndarray


def find_reference_encoder(stores: Sequence[Store]) -> Backbone | None:
    """Finds the encoder that defines near-duplicates across stores.

    Args:
        stores: The stores to compare, each with its selected encoders.

    Returns:
        The first encoder of `stores[0]` that every other store has too, or None if the stores do
        not record their encoders.
    """
    encoders = [store.encoder for store in stores if store.encoder]
    for backbone in encoders[0].backbones if encoders else ():
        if all(encoder.find_matching_backbone(backbone) for encoder in encoders):
            return backbone
    return None


def create_reference_pools(*split_lists: Sequence[Split]) -> list[ConcatDataset]:
    """Creates views of splits that read only the reference encoder, and so can be compared.

    Args:
        split_lists: Splits with any choice of encoders and rows. The store of the very first split
            determines the reference encoder.

    Returns:
        A pool for each list, with the same rows and labels. All have the same widths.
    """
    paths = dict.fromkeys(split.directory.parent for splits in split_lists for split in splits)
    stores: dict[Path, Store] = {path: open_store(path) for path in paths}
    reference = find_reference_encoder(list(stores.values()))
    views = [
        [_select_encoder(split, stores[split.directory.parent], reference) for split in splits]
        for splits in split_lists
    ]
    widths = np.max([split.widths for splits in views for split in splits], 0).tolist()
    if reference and not reference.reads_images:
        widths[0] = 0
    return [ConcatDataset(splits, widths) for splits in views]


def _select_encoder(split: Split, store: Store, reference: Backbone | None) -> Split:
    if not (reference and store.encoder):
        return split
    return split.select_columns(
        store.get_columns(store.encoder.find_matching_backbone(reference) or reference)
    )


def compare_vectors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares all pairs of one modality's vectors.

    Args:
        first: Unit vectors (A, D) of a reference pool, with zeros where the modality is absent.
        second: Likewise, (B, D).

    Returns:
        A mask (A, B) of the pairs that are near-duplicates.
    """
    return first @ second.T > NEAR_DUPLICATE_COSINE


def compare_posts(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    """Compares all pairs of posts in both modalities. Posts that both lack a modality match in it.

    Args:
        first: The image vectors (A, Di) and text vectors (A, Dt) of a reference pool.
        second: Likewise, (B, Di) and (B, Dt).

    Returns:
        A mask (A, B) of the pairs whose images match and whose captions match.
    """
    image_matches, text_matches = map(_compare_optional_vectors, first, second, strict=True)
    return image_matches & text_matches


def _compare_optional_vectors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """As `compare_vectors`, except that two absent vectors match."""
    is_match = compare_vectors(first, second)
    is_absent = ~first.any(1)
    if is_absent.any():
        is_match[is_absent] = ~second.any(1)
    return is_match


def find_near_duplicates(
    queries: Features, corpus: Features, modality: int, max_count: int = 1
) -> Matches:
    """Searches a corpus for near-duplicates of each query in one modality.

    Args:
        queries: Q posts of a reference pool. Those whose `present` is false match nothing.
        corpus: Posts of a reference pool. Those whose `present` is false are not searched.
        modality: 0 for images, 1 for captions.
        max_count: The maximum number K of matches for each query.

    Returns:
        The matches of every query.
    """
    shape = (len(queries.present), max_count)
    rows = np.full(shape, -1)
    cosines = np.full(shape, -np.inf, np.float32)
    query_rows = np.flatnonzero(queries.present[:, modality])
    if len(query_rows) and corpus.present[:, modality].any():
        index = CosineIndex(corpus[modality], corpus.present[:, modality])
        rows[query_rows], cosines[query_rows] = index.find_nearest(
            queries[modality], query_rows, max_count
        )
    return Matches(np.where(cosines > NEAR_DUPLICATE_COSINE, rows, -1), cosines)


def find_duplicate_groups(posts: Features, match_both: bool) -> np.ndarray:
    """Returns the connected component (N,) of each post in the graph of near-duplicates.

    Args:
        posts: N posts, with the reference encoder's embeddings.
        match_both: Whether an edge needs a match in both modalities, or in either one.
    """
    edges = [np.zeros((2, 0), int)]
    for modality in (0, 1):
        index = CosineIndex(posts[modality], posts.present[:, modality])
        for left_rows, right_rows in index.iter_candidate_pairs():
            modalities = (0, 1) if match_both else (modality,)
            is_same_block = left_rows is right_rows
            left = [posts[column][left_rows] for column in modalities]
            right = left if is_same_block else [posts[column][right_rows] for column in modalities]
            is_match = compare_posts(left, right) if match_both else compare_vectors(*left, *right)
            self_match_count = len(left_rows) if is_same_block else 0
            if np.count_nonzero(is_match) > self_match_count:
                edges.append(_compute_spanning_edges(left_rows, right_rows, is_match))
    sources, targets = np.concatenate(edges, 1)
    return find_components(sources, targets, len(posts.present))


def _compute_spanning_edges(
    left_rows: np.ndarray, right_rows: np.ndarray, is_match: np.ndarray
) -> np.ndarray:
    """Returns edges (2, E) with the connectivity of `is_match`, and at most one per post."""
    rows = np.r_[left_rows, right_rows]
    left_indices, right_indices = np.nonzero(is_match)
    component_ids = find_components(left_indices, len(left_rows) + right_indices, len(rows))
    root_rows = rows[find_first_members(component_ids)]
    return np.array([rows, root_rows])[:, rows != root_rows]
