"""Finds a run's training data again, and recognises its posts in other splits.

A run holds no caption or embedding, only store paths, fingerprints and content hashes. Since
training, a store may have moved, grown or been relabelled.

A role is `train` for posts that fitted the weights, or `dev` for posts that selected the epoch.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.manifest import MANIFEST_FILE
from unisafe_jax.runs.format1 import match_format1_keys
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.split import Split, find_exact_duplicates, find_trained_scripts
from unisafe_jax.store.store import Store, open_store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SplitReference:
    """Identifies a split that training used.

    Attributes:
        name: The split's name in its store.
        role: `train` or `dev`.
        fingerprint: The digest of the vectors and labels of the posts that were used.
        store_paths: The paths of its store, if that is an added store. Empty for the first store.
        post_count: The number of its posts that were used.
    """

    name: str
    role: str
    fingerprint: str
    store_paths: Sequence[str]
    post_count: int

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        """Returns the reference that `to_json` stored as `entry`."""
        return cls(
            name=entry["name"],
            role=entry["role"],
            fingerprint=entry["fingerprint"],
            store_paths=entry["store_paths"],
            post_count=entry["posts"],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the manifest entry, whose keys must not change."""
        return {
            "name": self.name,
            "role": self.role,
            "fingerprint": self.fingerprint,
            "store_paths": list(self.store_paths),
            "posts": self.post_count,
        }


@dataclass(frozen=True, kw_only=True)
class TrainingProvenance:
    """What a run records of its training data. `Run` documents the attributes of the same names.

    Attributes:
        run_path: The run's directory, against which relative store paths are resolved.
        is_cross_validated: Whether the held-out posts are the training posts, by way of --folds.
    """

    run_path: Path
    is_cross_validated: bool
    widths: tuple[int, ...]
    encoder: EncoderSettings | None
    store_paths: Sequence[str]
    splits: Sequence[SplitReference]
    content_hashes: Mapping[str, np.ndarray]
    format1_keys: Mapping[str, np.ndarray]

    @property
    def first_store_splits(self) -> list[SplitReference]:
        """The splits that are not from an added store."""
        return [reference for reference in self.splits if not reference.store_paths]

    # Recognising posts.

    def find_seen_rows(self, split: Split) -> dict[str, np.ndarray]:
        """Returns, by role, a mask (N,) of the posts of `split` that training used in that role."""
        masks = {role: self._match_rows(split, role) for role in self.content_hashes}
        for role, hashes in self._format1_content_hashes:
            masks[role] |= self._match_content(split, hashes)
        return masks

    def _match_rows(self, split: Split, role: str) -> np.ndarray:
        """Returns a mask (N,) from the run's records alone, without opening a store."""
        if self.format1_keys:
            return match_format1_keys(split, self.format1_keys[role])
        return self._match_content(split, self.content_hashes[role])

    def _match_content(self, split: Split, hashes: np.ndarray) -> np.ndarray:
        """Compares only the modalities that the run reads."""
        is_modality_read = np.array(self.widths) > 0
        return find_exact_duplicates(split.content_hashes * is_modality_read, hashes)

    @cached_property
    def _format1_content_hashes(self) -> list[tuple[str, np.ndarray]]:
        """For a run of format 1, the role and content hashes of each split that still exists."""
        if not self.format1_keys:
            return []
        recovered = []
        for reference in self.splits:
            if split := self._find_split(reference):
                is_seen = self._match_rows(split, reference.role)
                recovered.append((reference.role, split.content_hashes[is_seen]))
        return recovered

    # Finding stores and splits.

    def find_store_path(self) -> Path:
        """Returns the directory of the first store.

        Raises:
            UserError: No recorded path has a store with the run's encoders and training posts.
        """
        if split := self._find_split(self.splits[0]):
            return split.directory.parent
        raise UserError(
            f"The store that trained {self.run_path} is no longer at {self.store_paths[-1]}, or "
            "its posts or encoders have changed. Pass a store with --embeddings, or train the run "
            "again."
        )

    def open_compatible_store(self, path: Path) -> Store:
        """Opens the store at `path`, restricted to the run's encoders.

        Raises:
            UserError: Its embeddings are not comparable with those that trained the run.
        """
        store = open_store(path)
        if bool(self.encoder) != bool(store.encoder):
            raise UserError(
                f"The store {path} and the run {self.run_path} cannot be compared: only one "
                f"records its encoder. Add a {MANIFEST_FILE} to the store of bare embeddings, as "
                "docs/data.md shows, before you use it."
            )
        return self._select_encoders(store)

    def find_scripts(self, store: Store | None = None) -> list[str]:
        """Returns the scripts of the training captions, from `store` or a recorded store path."""
        split = self._find_split(self.splits[0], store)
        if split is None:
            log.warning(
                "%s does not record its scripts, and its store was not found, so only Latin "
                "captions can be allowed. Pass --embeddings, or train with --overwrite.",
                self.run_path,
            )
            return find_trained_scripts([])
        return find_trained_scripts([split])

    def load_training_posts(
        self, held_out_labels: np.ndarray, store: Store | None = None
    ) -> ConcatDataset | None:
        """Returns the labelled posts that fitted the weights, or None if some are unavailable.

        Args:
            held_out_labels: The labels (N,) of the main label's calibration.
            store: A store to try before the recorded paths.
        """
        splits = [
            self._search_stores(reference, store, self._select_seen_posts)
            for reference in self.splits
            if reference.role == "train"
        ]
        labelled_splits = [split for split in splits if split and split.labels is not None]
        if len(labelled_splits) == len(splits):
            return ConcatDataset(labelled_splits, self.widths)
        # Labels from an annotation file are not in the store. With --folds, every training post
        # is also a held-out post, so the calibration has them all.
        if self.is_cross_validated and (first_split := self._find_split(self.splits[0], store)):
            first_store = self.open_compatible_store(first_split.directory.parent)
            held_out_splits, indices = self.find_held_out_posts(first_store, held_out_labels)
            if len(indices) == len(held_out_labels):
                return ConcatDataset(held_out_splits, self.widths)
        return None

    def find_held_out_posts(
        self, store: Store, held_out_labels: np.ndarray
    ) -> tuple[list[Split], np.ndarray]:
        """Finds the posts of `store` that a calibration has held-out logits for.

        Args:
            store: The first store, in its current state.
            held_out_labels: The labels (N,) of the calibration.

        Returns:
            Splits of those M posts, with the labels that they had in training, and the index (M,)
            of each post in the calibration.
        """
        role = "train" if self.is_cross_validated else "dev"
        references = [
            reference
            for reference in self.first_store_splits
            if reference.role == role and reference.name in store.split_names
        ]
        splits = [store.open_split(reference.name) for reference in references]
        labelled_splits = [split.drop_unlabelled() for split in splits]
        is_unchanged = all(
            split.fingerprint == reference.fingerprint
            for split, reference in zip(labelled_splits, references, strict=True)
        )
        post_count = len(held_out_labels)
        if is_unchanged and sum(map(len, labelled_splits)) == post_count:
            return labelled_splits, np.arange(post_count)
        return _match_held_out_posts(
            splits, self.content_hashes[role][:post_count], held_out_labels
        )

    def _select_encoders(self, store: Store) -> Store:
        if not (self.encoder and store.encoder):
            return store
        if differences := self.encoder.describe_differences(store.encoder):
            raise UserError(
                f"{store.path} was exported with {format_list(differences, separator='; ')} as "
                f"the run {self.run_path} requires. Export it again with the run's settings."
            )
        return store.select_backbones(self.encoder.backbones)

    def _find_split(self, reference: SplitReference, store: Store | None = None) -> Split | None:
        """Finds a split that training used, even if it has been relabelled or has grown."""
        return self._search_stores(reference, store, self._accept_if_mostly_seen)

    def _search_stores(
        self,
        reference: SplitReference,
        store: Store | None,
        accept_changed: Callable[[SplitReference, Split], Split | None],
    ) -> Split | None:
        """Returns the split with the recorded fingerprint, or else the first acceptable one.

        Args:
            reference: The split to find.
            store: A store to try first, unless `reference` is from an added store.
            accept_changed: Returns the usable part of a split whose fingerprint differs, or None.
        """
        recorded_paths = reference.store_paths or self.store_paths
        paths = [(self.run_path / path).resolve() for path in recorded_paths]
        if store and not reference.store_paths:
            paths.insert(0, store.path)
        changed_splits = []
        for path in dict.fromkeys(paths):
            try:
                candidate_store = self._select_encoders(open_store(path))
                split = candidate_store.open_split(reference.name).drop_unlabelled()
                if split.fingerprint == reference.fingerprint:
                    return split
            except UserError:
                continue
            changed_splits.append(split)
        for split in changed_splits:
            if (accepted := accept_changed(reference, split)) is not None:
                return accepted
        return None

    def _accept_if_mostly_seen(self, reference: SplitReference, split: Split) -> Split | None:
        seen_count = self._match_rows(split, reference.role).sum()
        return split if 2 * seen_count > min(len(split), reference.post_count) else None

    def _select_seen_posts(self, reference: SplitReference, split: Split) -> Split | None:
        """Returns `split` without any post that training did not use, or None."""
        is_seen = self._match_rows(split, reference.role)
        is_empty = ~split.present.any(1)
        if (is_seen | is_empty).all():
            return split
        # Training excludes an added store's near-duplicates of held-out posts.
        if reference.store_paths and is_seen.sum() >= reference.post_count:
            return split.select_rows(np.flatnonzero(is_seen))
        return None


def _match_held_out_posts(
    splits: Sequence[Split], held_out_hashes: np.ndarray, held_out_labels: np.ndarray
) -> tuple[list[Split], np.ndarray]:
    """Pairs posts with calibration rows by content. Duplicates are paired in order, once each."""
    unpaired_indices: dict[int, deque[int]] = defaultdict(deque)
    for index, key in enumerate(_combine_hashes(held_out_hashes).tolist()):
        unpaired_indices[key].append(index)
    held_out_keys = np.array(list(unpaired_indices), np.uint64)

    matched_splits = []
    matched_indices = []
    for split in splits:
        keys = _combine_hashes(split.content_hashes)
        rows = []
        indices = []
        for row in np.flatnonzero(np.isin(keys, held_out_keys)).tolist():
            if candidates := unpaired_indices[int(keys[row])]:
                rows.append(row)
                indices.append(candidates.popleft())
        if rows:
            matched_split = split.select_rows(np.array(rows))
            matched_splits.append(matched_split.with_labels(held_out_labels[indices]))
            matched_indices.extend(indices)
    return matched_splits, np.array(matched_indices, int)


def _combine_hashes(content_hashes: np.ndarray) -> np.ndarray:
    """Returns one key (N,) per post, from the hashes (N, 2) of its image and caption."""
    return content_hashes[:, 0] ^ content_hashes[:, 1]
