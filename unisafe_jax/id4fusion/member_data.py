"""Selects the posts that a member can read, and turns them into a data set."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from encode.content_index import ContentIndex
from encode.work_items import KINDS, WorkItemIndex
from unisafe_jax.batching import split_into_chunks
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.id4fusion.datasets import CaptionDataset, Dataset, ImageDataset
from unisafe_jax.id4fusion.image_preprocessing import FRAME_SHAPE, decode_frames
from unisafe_jax.id4fusion.text_preprocessing import is_supported_caption
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.progress import create_progress_bar
from unisafe_jax.store.encoding_metadata import EncodingMetadata

_POSTS_PER_DECODING_BATCH = 256


class _FrameCache(NamedTuple):
    """All F decoded frames, their weights (F,), and the frame indices of each image content key."""

    frames: np.ndarray
    weights: np.ndarray
    ranges_by_key: dict[bytes, range]


class MemberData:
    """The posts of one fine-tuning job. Images are decoded on first use, once for all members.

    Args:
        content_index: The posts. Decoding problems are recorded in it.
        max_tokens: Longer captions are truncated.
        scratch_directory: Where to create the temporary file of decoded frames.
    """

    def __init__(
        self, content_index: ContentIndex, max_tokens: int, scratch_directory: Path
    ) -> None:
        self._content_index = content_index
        self._max_tokens = max_tokens
        self._scratch_directory = scratch_directory

    def find_readable_rows(self, split_name: str, modality: str) -> np.ndarray:
        """Returns the rows that have a decodable image, or a supported caption."""
        if modality == "image":
            ranges_by_key = self._frame_cache.ranges_by_key
            image_keys = self._content_index.keys[split_name][:, 0]
            return np.flatnonzero([key.tobytes() in ranges_by_key for key in image_keys])
        posts = self._content_index.splits[split_name]
        return np.flatnonzero([is_supported_caption(post.normalized_text or "") for post in posts])

    def select_labelled_rows(
        self, split_name: str, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns those of `rows` that have a label, and their labels."""
        labels = np.array(self._content_index.splits[split_name].labels, int)[rows]
        is_labelled = labels != UNLABELLED
        return rows[is_labelled], labels[is_labelled]

    def create_dataset(
        self, classifier: MemberClassifier, split_name: str, rows: np.ndarray
    ) -> Dataset:
        """Returns the classifier's modality of `rows`. For an image model, all must be readable."""
        if classifier.modality == "text":
            posts = self._content_index.splits[split_name]
            captions = [posts[row].normalized_text for row in rows]
            return CaptionDataset(captions, classifier.tokenizer, self._max_tokens)
        cache = self._frame_cache
        image_keys = self._content_index.keys[split_name][rows, 0]
        frame_ranges = [cache.ranges_by_key[key.tobytes()] for key in image_keys]
        return ImageDataset(cache.frames, frame_ranges, cache.weights)

    @cached_property
    def _frame_cache(self) -> _FrameCache:
        self._scratch_directory.mkdir(parents=True, exist_ok=True)
        return _decode_all_images(self._content_index, self._scratch_directory)


def _decode_all_images(content_index: ContentIndex, scratch_directory: Path) -> _FrameCache:
    """Decodes each distinct image into a temporary file, and returns a memory map of that file."""
    tasks = WorkItemIndex(content_index, ocr=False)
    image_tasks = tasks.select_in_table_order(tasks.kinds == KINDS.index("image"))
    ranges_by_key = {}
    with (
        tempfile.TemporaryFile(dir=scratch_directory) as file,
        ThreadPoolExecutor(torch.get_num_threads()) as executor,
        create_progress_bar(len(image_tasks), "images decoded") as bar,
    ):
        # Frame 0 is a placeholder, because an empty file cannot be memory-mapped.
        file.write(np.zeros(FRAME_SHAPE, np.uint8).data)
        weights = [0.0]
        for batch in split_into_chunks(image_tasks, _POSTS_PER_DECODING_BATCH):
            decoded_batch = executor.map(decode_frames, list(map(tasks.read_source, batch)))
            for task, decoded in zip(batch, decoded_batch, strict=True):
                frame_count = len(decoded.frames)
                metadata = EncodingMetadata(decoded.issues, has_segments=frame_count > 1)
                content_index.add_metadata(
                    list(tasks.iter_row_keys(task)), "image", metadata, frame_count > 0
                )
                if frame_count:
                    file.write(np.array(decoded.frames).data)
                    ranges_by_key[tasks.get_key(task)] = range(
                        len(weights), len(weights) + frame_count
                    )
                    weights += decoded.weights
            content_index.image_errors.check_limits()
            bar.update(len(batch))
        file.flush()
        frames = np.memmap(file, np.uint8, "r", shape=(len(weights), *FRAME_SHAPE))
    return _FrameCache(frames, np.array(weights), ranges_by_key)
