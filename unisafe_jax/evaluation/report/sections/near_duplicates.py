"""The posts of a split that are near-duplicates of training posts."""

from typing import NamedTuple

import numpy as np

from unisafe_jax.evaluation.bootstrap import compute_seed_aurocs
from unisafe_jax.evaluation.console_tables import MAX_LISTED_POSTS, truncate_caption
from unisafe_jax.evaluation.report.page import Section
from unisafe_jax.evaluation.report.sections import SectionContext
from unisafe_jax.evaluation.scores import SplitLogits
from unisafe_jax.runs.result_table import ResultTable, format_mean_and_std
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.near_duplicates import (
    NEAR_DUPLICATE_COSINE,
    create_reference_pools,
    find_near_duplicates,
)

ORDER = 3
_MAX_LISTED_CONFLICTS = 100
_MODALITY_TITLES = ("Image", "Caption")


class _DuplicatePairs(NamedTuple):
    """The D posts that have a near-duplicate in one modality among the training posts.

    Attributes:
        modality_title: The modality that was compared.
        compared_count: The number of the split's posts that have this modality.
        rows: The posts' rows (D,) in the split.
        training_rows: The row (D,) of each one's nearest training post.
        cosines: The cosine similarity (D,) of each pair.
        is_conflict: A mask (D,) of the pairs whose labels differ.
    """

    modality_title: str
    compared_count: int
    rows: np.ndarray
    training_rows: np.ndarray
    cosines: np.ndarray
    is_conflict: np.ndarray


def add(section: Section, subject: SectionContext) -> None:
    """Adds nothing if the training posts were not found, or if they are this split."""
    scores = subject.scores
    if subject.train is None or scores.role == "train":
        return
    duplicates = _find_duplicate_pairs(scores, subject.train)
    section.table("duplicates", _build_counts_table(duplicates, scores))
    pairs_table = _build_pairs_table(duplicates, scores, subject.train)
    section.table("duplicate_pairs", pairs_table, folded=True)


def _find_duplicate_pairs(
    scores: SplitLogits, training_posts: ConcatDataset
) -> list[_DuplicatePairs]:
    """Returns the pairs for each modality that both the split and the training posts have."""
    corpus_pool, query_pool = create_reference_pools(training_posts.splits, [scores.split])
    corpus = corpus_pool.features
    queries = query_pool.features
    duplicates = []
    for modality, title in enumerate(_MODALITY_TITLES):
        has_modality = queries.present[:, modality]
        if not has_modality.any() or not corpus.present[:, modality].any():
            continue
        matches = find_near_duplicates(queries, corpus, modality)
        rows = np.flatnonzero(has_modality & (matches.rows[:, 0] >= 0))
        training_rows = matches.rows[rows, 0]
        pairs = _DuplicatePairs(
            modality_title=title,
            compared_count=int(has_modality.sum()),
            rows=rows,
            training_rows=training_rows,
            cosines=matches.cosines[rows, 0],
            is_conflict=scores.labels[rows] != training_posts.labels[training_rows],
        )
        duplicates.append(pairs)
    return duplicates


def _build_counts_table(duplicates: list[_DuplicatePairs], scores: SplitLogits) -> ResultTable:
    logits = scores.get_primary_regime_logits(scores.served)
    rows = []
    for pairs in duplicates:
        weights = np.ones(len(scores.labels))
        weights[pairs.rows] = 0
        remaining_auroc = compute_seed_aurocs(logits, scores.labels, weights).mean()
        row = [
            pairs.modality_title,
            f"{len(pairs.rows)} of {pairs.compared_count}",
            f"{len(pairs.rows) / pairs.compared_count:.1%}",
            str(pairs.is_conflict.sum()),
            format_mean_and_std([remaining_auroc]),
        ]
        rows.append(row)
    auroc_title = f"AUROC of {scores.get_title(scores.served)} without them"
    header = ["Compared by", "Posts", "Share", "With the other label", auroc_title]
    note = (
        f"Posts whose cosine similarity to a training post is above {NEAR_DUPLICATE_COSINE}. "
        "A model can score these correctly by memorising its training data."
    )
    return ResultTable(header, rows, "Near-duplicates of training posts", note)


def _build_pairs_table(
    duplicates: list[_DuplicatePairs], scores: SplitLogits, training_posts: ConcatDataset
) -> ResultTable:
    rows = []
    for pairs in duplicates:
        # Conflicting pairs come first. Within each kind, the most similar come first.
        order = np.lexsort((-pairs.cosines, ~pairs.is_conflict))
        listed_count = MAX_LISTED_POSTS + min(pairs.is_conflict.sum(), _MAX_LISTED_CONFLICTS)
        for index in order[:listed_count]:
            post = scores.split.read_record(pairs.rows[index])
            training_post = training_posts.read_record(pairs.training_rows[index])
            row = [
                pairs.modality_title,
                str(post["id"]),
                str(scores.labels[pairs.rows[index]]),
                f"{training_post['id']} ({training_post['split']})",
                str(training_posts.labels[pairs.training_rows[index]]),
                f"{pairs.cosines[index]:.3f}",
                truncate_caption(post),
            ]
            rows.append(row)
    header = ["Compared by", "Post", "Label", "Training post", "Its label", "Cosine", "Caption"]
    return ResultTable(header, rows, "Pairs with different labels, then the most similar pairs")
