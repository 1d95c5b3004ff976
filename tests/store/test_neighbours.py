"""Exact nearest-neighbour search for few posts, and approximate search for many."""

import random

import numpy as np
import pytest

from unisafe_jax.store import neighbours
from unisafe_jax.store.features import create_features
from unisafe_jax.store.near_duplicates import find_duplicate_groups
from unisafe_jax.store.store import open_store


def count_compared_pairs(index):
    return sum(len(first) * len(second) for first, second in index.iter_candidate_pairs())


def test_exact_search_matches_brute_force_across_blocks(store, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_ROWS", 16)
    present = np.array([[random.Random(seed).random() > 0.3] * 2 for seed in range(100)])
    np.save(store / "train/present.npy", present)
    corpus, queries = (
        open_store(store).open_split(name).read_features() for name in ("train", "dev")
    )
    index = neighbours.CosineIndex(corpus.text, corpus.present[:, 1])
    rows, _ = index.find_nearest(queries.text, np.arange(len(queries.text)), 3)
    cosines = np.where(corpus.present[:, 1], queries.text @ corpus.text.T, -9)
    np.testing.assert_array_equal(rows, np.argsort(-cosines)[:, :3])


@pytest.fixture
def posts(monkeypatch):
    """8,000 vectors that, like CLIP's, have a common direction and a few dominant axes.

    The last 500 are near-duplicates of the first 500. The index is set to use its trees.
    """
    monkeypatch.setattr(neighbours, "MAX_EXACT_ROWS", 100)
    monkeypatch.setattr(neighbours, "_LEAF_ROWS", 64)
    rng = np.random.default_rng(0)
    vectors = 0.4 + rng.normal(size=(8000, 128)) / np.arange(1, 129) ** 0.3
    vectors[-500:] = vectors[:500] + 0.08 * rng.normal(size=(500, 128))
    return create_features(vectors, None)


def test_trees_find_near_duplicates_among_a_fraction_of_the_pairs(posts):
    index = neighbours.CosineIndex(posts.image, np.arange(8000) < 7500)
    assert count_compared_pairs(index) < 8000**2 / 10
    neighbour_rows, cosines = index.find_nearest(posts.image, np.arange(7500, 8000), 3)
    assert np.mean(neighbour_rows[:, 0] == np.arange(500)) > 0.97
    assert all(len(set(rows)) == 3 for rows in neighbour_rows)
    expected_cosines = np.einsum("qd,qkd->qk", posts.image[7500:], posts.image[neighbour_rows])
    np.testing.assert_allclose(cosines, expected_cosines, atol=1e-5)
    groups = find_duplicate_groups(posts, match_both=False)
    assert np.mean(groups[:500] == groups[-500:]) > 0.97
    assert len(set(groups)) >= 7500


def test_many_identical_posts_form_one_group_without_comparing_all_pairs(posts, monkeypatch):
    monkeypatch.setattr(neighbours, "_BLOCK_ROWS", 128)
    posts.image[1000:7000] = posts.image[1000]
    index = neighbours.CosineIndex(posts.image, posts.present[:, 0])
    assert count_compared_pairs(index) < 6000**2 / 4
    assert len(set(find_duplicate_groups(posts, match_both=False)[1000:7000])) == 1
