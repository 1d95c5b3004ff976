"""Selects the splits to label, and the sampler that proposes their posts."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.labelling.active_sampler import ActiveSampler
from unisafe_jax.labelling.candidate import Candidate, CandidateSampler
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.records import Record
from unisafe_jax.store.annotations import CHECKED_ONCE_LABELLED, Annotation, read_annotations
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.label_overrides import apply_annotations
from unisafe_jax.store.post_index import PostIdIndex
from unisafe_jax.store.store import Store

if TYPE_CHECKING:
    from unisafe_jax.runs.run import Run


class CandidatePool:
    """The posts of a store that are open for labelling, with consecutive row indices.

    Args:
        store: The store.
        labels_path: The label file, which need not exist.
        split_names: The value of --splits. Empty selects the default splits.
        random_share: The fraction of candidates to draw at random. Unused with `run`.
        run: A run whose disagreements with existing labels are to be reviewed. Without it, the
            candidates are unlabelled posts.

    Attributes:
        index: Resolves the rows of the label file to posts.
        dataset: The posts of the selected splits.
        sampler: Proposes rows of `dataset`.
    """

    def __init__(
        self,
        store: Store,
        labels_path: Path,
        split_names: Sequence[str],
        random_share: float,
        run: Run | None = None,
    ) -> None:
        self.labels_path = labels_path
        self.index = PostIdIndex(store)
        if run and not run.main_task:
            raise UserError(
                f"--run={run.path} has only categories, but label reviews the main label. Choose "
                "a run that was trained on it."
            )
        if run:
            store = apply_annotations(store, read_annotations(labels_path, self.index), labels_path)
        self.dataset = _open_dataset(store, split_names or _select_default_splits(store, run))
        self.sampler = _create_sampler(store, self.dataset, random_share, run)

    def read_annotations(self) -> dict[int, Annotation]:
        """Reads the label file again, and returns its annotations by row of `dataset`."""
        offsets = {
            split.name: int(self.dataset.offsets[index])
            for index, split in enumerate(self.dataset.splits)
        }
        annotations = read_annotations(self.labels_path, self.index)
        return {
            offsets[split_name] + row: annotation
            for (split_name, row), annotation in annotations.items()
            if split_name in offsets
        }

    def sample_records(self, count: int) -> list[Record]:
        """Returns up to `count` candidates as rows of next.csv."""
        annotations = self.read_annotations()
        candidates = self.sampler.sample_candidates(annotations, (), count)
        return [
            self._create_record(candidate, candidate.row in annotations) for candidate in candidates
        ]

    def _create_record(self, candidate: Candidate, is_annotated: bool) -> Record:
        split, row = self.dataset.locate_row(candidate.row)
        record = split.read_record(row)
        review_reason = candidate.review_reason
        if candidate.duplicate_row is not None:
            review_reason += f" It is {self.dataset.read_id(candidate.duplicate_row)}."
        is_review = is_annotated or not candidate.chosen_by
        return {
            "id": record["id"],
            "label": None,
            "split": split.name,
            "chosen": candidate.chosen_by,
            "checked": CHECKED_ONCE_LABELLED if is_review else "",
            "text": record["text"],
            "image": ", ".join(str(path.resolve()) for path in split.read_image_paths(row)),
            "remark": review_reason,
            "content_hash": self.index.get_content_hash((split.name, row)),
            "random_rank": candidate.random_rank,
        }


def count_annotations(annotations: Collection[Annotation]) -> Record:
    """Counts the labels by class, both overall and among the posts that were drawn at random."""
    labels = [annotation.label for annotation in annotations]
    random_labels = [
        annotation.label for annotation in annotations if annotation.chosen_by == "random"
    ]
    return {
        "hateful_count": labels.count(1),
        "benign_count": labels.count(0),
        "skipped_count": labels.count(None),
        "random_count": len(random_labels) - random_labels.count(None),
        "random_hateful_count": random_labels.count(1),
    }


def _select_default_splits(store: Store, run: Run | None) -> Sequence[str]:
    """Returns the run's splits, or else those that are not held out, or else all."""
    if run:
        run_names = [
            split.name for split in run.first_store_splits if split.name in store.split_names
        ]
        if run_names:
            return run_names
    # Model-selected labels in a held-out split would inflate the model's metrics.
    names = [name for name in store.split_names if infer_split_name(name) in (None, "train")]
    return names or store.split_names


def _open_dataset(store: Store, split_names: Sequence[str]) -> ConcatDataset:
    """Concatenates splits. One without labels gets UNLABELLED for every post."""
    splits = []
    for name in split_names:
        split = store.open_split(name, "splits")
        if split.labels is None:
            split = split.with_labels(np.full(len(split), UNLABELLED, np.int8))
        splits.append(split)
    return ConcatDataset(splits, np.max([split.widths for split in splits], 0).tolist())


def _create_sampler(
    store: Store, dataset: ConcatDataset, random_share: float, run: Run | None
) -> CandidateSampler:
    if run:
        from unisafe_jax.labelling.label_issues import LabelIssueSampler  # It imports JAX.

        return LabelIssueSampler(run, store, dataset)
    if UNLABELLED not in dataset.labels:
        raise UserError(
            f"Every post of {format_list(split.name for split in dataset.splits)} in {store.path} "
            "has a label. Name other --splits, or review these labels with --run."
        )
    return ActiveSampler(store, dataset, random_share)
