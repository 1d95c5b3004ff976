"""Batches N captions or images for a classifier: shuffled for training, or ordered for scoring."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unisafe_jax.batching import split_into_chunks
from unisafe_jax.id4fusion.classifier import MemberClassifier, ModelInputs
from unisafe_jax.id4fusion.image_preprocessing import augment_pixels, crop_centre, normalize_pixels
from unisafe_jax.id4fusion.text_preprocessing import clean_caption

# The rows (B,) of each batch, and its inputs.
Batches = Iterator[tuple[np.ndarray, ModelInputs]]
_BATCHES_PER_LENGTH_BUCKET = 50
_TOKENS_PER_SCORING_BATCH = 2048
_FRAMES_PER_SCORING_BATCH = 16


class CaptionDataset:
    """Cleaned and tokenized captions. A special token, such as [SEP], is read as ordinary text.

    Args:
        captions: N captions. None is replaced by a placeholder.
        tokenizer: The classifier's tokenizer.
        max_tokens: Longer captions are truncated.
    """

    def __init__(self, captions: Sequence[str | None], tokenizer: Any, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._token_ids = tokenizer(
            list(map(clean_caption, captions)),
            truncation=True,
            max_length=max_tokens,
            split_special_tokens=True,
        )["input_ids"]
        self._lengths = np.array([len(token_ids) for token_ids in self._token_ids])

    def iter_training_batches(
        self, batch_size: int, rng: np.random.Generator, device: torch.device
    ) -> Batches:
        """Yields one shuffled epoch. Captions of similar length share a batch, to limit padding."""
        shuffled_rows = rng.permutation(len(self._token_ids))
        batches = []
        for bucket in split_into_chunks(shuffled_rows, batch_size * _BATCHES_PER_LENGTH_BUCKET):
            sorted_rows = bucket[np.argsort(self._lengths[bucket], kind="stable")]
            batches += split_into_chunks(sorted_rows, batch_size)
        for index in rng.permutation(len(batches)):
            yield batches[index], self._pad_batch(batches[index])

    def predict_probabilities(self, classifier: MemberClassifier) -> np.ndarray:
        """Returns the probabilities (N,) of the positive class.

        Only captions of equal length share a batch. Padding changes the rounding, which would make
        a caption's score depend on the other captions.
        """
        probabilities = np.zeros(len(self._token_ids), np.float32)
        for length in np.unique(self._lengths).tolist():
            batch_size = max(1, _TOKENS_PER_SCORING_BATCH // length)
            for rows in split_into_chunks(np.flatnonzero(self._lengths == length), batch_size):
                probabilities[rows] = classifier.predict_probabilities(self._pad_batch(rows))
        return probabilities

    def _pad_batch(self, rows: np.ndarray) -> ModelInputs:
        token_ids = [self._token_ids[row] for row in rows]
        return dict(self._tokenizer.pad({"input_ids": token_ids}, return_tensors="pt"))


class ImageDataset:
    """The decoded images of N posts. A post with an animation or several images has several frames.

    Args:
        frames: F uint8 frames of FRAME_SHAPE, which may be memory-mapped.
        frame_ranges: Each post's indices in `frames`. By default, each frame is one post.
        frame_weights: The weight (F,) of each frame within its post. By default they are equal.
    """

    def __init__(
        self,
        frames: np.ndarray,
        frame_ranges: Sequence[range] | None = None,
        frame_weights: np.ndarray | None = None,
    ) -> None:
        if frame_ranges is None:
            frame_ranges = [range(index, index + 1) for index in range(len(frames))]
        self._frames = frames
        self._frame_ranges = frame_ranges
        self._frame_weights = np.ones(len(frames)) if frame_weights is None else frame_weights

    def iter_training_batches(
        self, batch_size: int, rng: np.random.Generator, device: torch.device
    ) -> Batches:
        """Yields one shuffled epoch, with one random frame of each post, augmented."""
        for rows in split_into_chunks(rng.permutation(len(self._frame_ranges)), batch_size):
            frame_indices = np.array([rng.choice(self._frame_ranges[row]) for row in rows.tolist()])
            pixels = augment_pixels(self._load_pixels(frame_indices, device), rng)
            yield rows, {"pixel_values": normalize_pixels(pixels)}

    def predict_probabilities(self, classifier: MemberClassifier) -> np.ndarray:
        """Returns each post's probability (N,): the weighted mean over its frames' centre crops."""
        frame_indices = np.fromiter(itertools.chain(*self._frame_ranges), int)
        batch_probabilities = []
        for batch_indices in split_into_chunks(frame_indices, _FRAMES_PER_SCORING_BATCH):
            pixels = crop_centre(self._load_pixels(batch_indices, classifier.device))
            inputs = {"pixel_values": normalize_pixels(pixels)}
            batch_probabilities.append(classifier.predict_probabilities(inputs))
        frame_counts = np.array([len(frame_range) for frame_range in self._frame_ranges])
        post_offsets = frame_counts.cumsum() - frame_counts
        weights = self._frame_weights[frame_indices]
        weighted_sums = np.add.reduceat(np.concatenate(batch_probabilities) * weights, post_offsets)
        return (weighted_sums / np.add.reduceat(weights, post_offsets)).astype(np.float32)

    def _load_pixels(self, frame_indices: np.ndarray, device: torch.device) -> Tensor:
        return torch.from_numpy(self._frames[frame_indices]).to(device).permute(0, 3, 1, 2) / 255


Dataset = CaptionDataset | ImageDataset
