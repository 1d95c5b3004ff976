"""Chooses the next posts to label: most by a linear model's ranking, and a fraction at random."""

import heapq
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.labelling.candidate import Candidate
from unisafe_jax.labelling.ranker import RidgeRanker
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.store.annotation_file import SAMPLERS
from unisafe_jax.store.annotations import Annotation
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.label_overrides import find_external_rows
from unisafe_jax.store.near_duplicates import compare_posts, create_reference_pools
from unisafe_jax.store.random_draw import RandomDraw
from unisafe_jax.store.store import Store

_MAX_RESERVED_POSTS = 5000
_MAX_COMPARED_POSTS = 20_000
_COMPARISON_BLOCK_ROWS = 128


class ActiveSampler:
    """A CandidateSampler of unlabelled posts. It omits empty posts and near-duplicates.

    Args:
        store: The store that `dataset` comes from.
        dataset: The N posts to choose from. It must have all rows of each split.
        random_share: The fraction of candidates to take from the random draw.
    """

    def __init__(self, store: Store, dataset: ConcatDataset, random_share: float) -> None:
        self._dataset = dataset
        self._random_share = random_share
        (self._reference_pool,) = create_reference_pools(dataset.splits)
        self._draws = [RandomDraw(store, split) for split in dataset.splits]
        self._random_ranks = np.concatenate(
            [
                draw.get_ranks(np.arange(len(split)))
                for split, draw in zip(dataset.splits, self._draws, strict=True)
            ]
        )
        self._random_order = np.argsort(self._random_ranks, kind="stable")
        # The model ranks the first posts of the draw last, so that the draw need not skip them.
        reserved_count = min(int(random_share * len(self._random_order)), _MAX_RESERVED_POSTS)
        self._reserved_rows = self._random_order[:reserved_count]
        self._ranker = RidgeRanker(
            dataset,
            self._random_order,
            _get_encoder_widths(store, dataset),
            store.load_prompt_directions(),
        )

    def sample_candidates(
        self, annotations: Mapping[int, Annotation], excluded_rows: Collection[int], count: int
    ) -> list[Candidate]:
        """Implements CandidateSampler. It refits the model on each call."""
        labels = self._dataset.labels.copy()
        for row, annotation in annotations.items():
            if annotation.label is not None:
                labels[row] = annotation.label
        is_available = labels == UNLABELLED
        is_available[[*annotations, *excluded_rows]] = False
        is_below_cutoff, external_rows = self._get_draw_state(annotations)

        order = self._random_order
        unavailable_rows = order[~is_available[order]][:_MAX_COMPARED_POSTS]
        duplicate_filter = _DuplicateFilter(self._reference_pool, unavailable_rows)
        # A post that was added below the draw's cutoff would count as random whichever sampler
        # chose it, so only the draw may choose it.
        model_rows = duplicate_filter.filter_rows(
            self._rank_rows(labels, is_available & ~is_below_cutoff)
        )
        # The draw includes posts with an external label. Skipping the posts that users reported
        # would bias the random sample toward benign ones.
        get_rank = self._random_ranks.__getitem__
        random_rows = heapq.merge(
            duplicate_filter.filter_rows(order[is_available[order]]),
            sorted(set(external_rows) - set(excluded_rows), key=get_rank),
            key=get_rank,
        )
        return self._interleave_rows(model_rows, iter(random_rows), annotations, count)

    def _rank_rows(self, labels: np.ndarray, is_eligible: np.ndarray) -> np.ndarray:
        """Returns the rows that `is_eligible` (N,) selects, by descending score."""
        if self._random_share < 1:
            scores = self._ranker.compute_scores(labels)
        else:
            scores = np.zeros(len(labels))
        scores[self._reserved_rows] = -np.inf
        order = np.argsort(-scores, kind="stable")
        return order[is_eligible[order]]

    def _interleave_rows(
        self,
        model_rows: Iterator[int],
        random_rows: Iterator[int],
        annotations: Mapping[int, Annotation],
        count: int,
    ) -> list[Candidate]:
        """Takes `count` rows so that the fraction of random posts approaches `random_share`."""
        history = [annotation.chosen_by for annotation in annotations.values()]
        sampled_count = sum(chosen_by in SAMPLERS for chosen_by in history)
        random_count = history.count("random")
        candidates: list[Candidate] = []
        while len(candidates) < count:
            sampled_count += 1
            needs_random = random_count + 0.5 <= self._random_share * sampled_count
            if self._random_share <= 0.5 and candidates and candidates[-1].chosen_by == "random":
                # If the file has too few random posts, at most every other candidate corrects that.
                needs_random = False
            chosen_by = "model"
            row = None if needs_random or self._random_share == 1 else next(model_rows, None)
            if row is None:
                chosen_by = "random"
                row = next(random_rows, None)
                random_count += 1
            if row is None:
                break
            candidates.append(Candidate(row, chosen_by, random_rank=int(self._random_ranks[row])))
        return candidates

    def _get_draw_state(
        self, annotations: Mapping[int, Annotation]
    ) -> tuple[np.ndarray, list[int]]:
        """Returns a mask (N,) of the posts below the cutoff, and the externally labelled rows."""
        masks = []
        external_rows: list[int] = []
        bounds = itertools.pairwise(self._dataset.offsets.tolist())
        for split, draw, (start, end) in zip(
            self._dataset.splits, self._draws, bounds, strict=True
        ):
            split_annotations = {
                row - start: annotation
                for row, annotation in annotations.items()
                if start <= row < end
            }
            masks.append(draw.is_below_cutoff(split_annotations, np.arange(len(split))))
            external_rows += (start + row for row in find_external_rows(split, split_annotations))
        return np.concatenate(masks), external_rows


def _get_encoder_widths(store: Store, dataset: ConcatDataset) -> list[int]:
    """Returns each encoder's width, for images and then captions. Unknown encoders count as one."""
    widths = []
    for modality, total_width in enumerate(dataset.widths):
        encoder_widths = store.encoder.get_widths(modality) if store.encoder else []
        if total_width and sum(encoder_widths) == total_width:
            widths += encoder_widths
        else:
            widths.append(max(total_width, 1))
    return widths


class _DuplicateFilter:
    """Rejects the posts that match a known post, or an accepted one, in both modalities.

    Args:
        reference_pool: The posts, from `create_reference_pools`.
        known_rows: The rows that are annotated or being labelled.
    """

    def __init__(self, reference_pool: ConcatDataset, known_rows: np.ndarray) -> None:
        self._reference_pool = reference_pool
        self._known_posts = self._read_posts(known_rows)
        self._accepted_posts: list[tuple[np.ndarray, np.ndarray]] = []

    def _read_posts(self, rows: np.ndarray) -> Sequence[np.ndarray]:
        return [self._reference_pool.read_vectors(modality, rows) for modality in (0, 1)]

    def filter_rows(self, rows: np.ndarray) -> Iterator[int]:
        """Lazily yields the `rows` that are neither empty nor duplicates.

        A post is accepted when it is yielded. All iterators of one filter share the accepted posts.
        """
        for block in split_into_chunks(rows, _COMPARISON_BLOCK_ROWS):
            posts = self._read_posts(block)
            image, text = posts
            is_new = image.any(1) | text.any(1)
            is_new &= ~compare_posts(posts, self._known_posts).any(1)
            compared_count = 0
            for index, row in enumerate(block.tolist()):
                if recent_posts := self._accepted_posts[compared_count:]:
                    stacked_posts = list(map(np.stack, zip(*recent_posts, strict=True)))
                    is_new &= ~compare_posts(posts, stacked_posts).any(1)
                    compared_count += len(recent_posts)
                if is_new[index]:
                    self._accepted_posts.append((image[index], text[index]))
                    yield row
