"""Converts raw posts or precomputed embeddings to an EncodedBatch, and records unread inputs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from unisafe_jax.errors import UserError
from unisafe_jax.posts.embedding_result import EmbeddingResult, InputIssue, OcrResult
from unisafe_jax.posts.item import MODALITIES, ImageSource, Item
from unisafe_jax.posts.limits import MAX_CAPTION_CHARACTERS, MAX_FILE_BYTES
from unisafe_jax.posts.obfuscation import rejoin_letters
from unisafe_jax.posts.ocr_text import is_watermark
from unisafe_jax.posts.unicode_normalization import find_script_issues, is_blank, normalize_text
from unisafe_jax.runs.decisions import EncodedBatch, PostMetadata, SegmentLoader
from unisafe_jax.runs.segments import (
    Segment,
    encode_caption_segments,
    encode_ocr_segments,
    get_embedder_segments,
)
from unisafe_jax.store.features import Features, create_features
from unisafe_jax.store.input_coverage import InputCoverage


class Embedder(Protocol):
    """The scorer's interface to the PyTorch models that encode raw posts."""

    # Whether the detector expects these vectors to be normalized to unit length.
    is_unit_norm: bool

    @property
    def widths(self) -> tuple[int, ...]:
        """The dimensions of the image and text vectors."""

    def embed_images(self, posts: Sequence[Sequence[ImageSource]]) -> Iterator[EmbeddingResult]:
        """Yields one result for each post's list of images."""

    def embed_texts(self, captions: Sequence[str]) -> Iterator[EmbeddingResult]:
        """Yields one result for each caption."""

    def read_words(self, sources: Sequence[ImageSource]) -> OcrResult:
        """Runs OCR on the images of one post."""

    def measure_image(self, image: bytes) -> tuple[int, int]:
        """Returns an image file's frame count and its pixels per frame."""

    def count_tokens(self, caption: str) -> int:
        """Returns the number of tokens in `caption`."""


def buffer_image_files(items: Sequence[Item]) -> list[Item]:
    """Returns the items with each open file replaced by its content, which a retry can read."""
    contents: dict[int, bytes] = {}

    def buffer_source(source: Any) -> ImageSource:
        if not hasattr(source, "read"):
            return source
        if id(source) not in contents:
            contents[id(source)] = _read_from_start(source)
        return contents[id(source)]

    return [replace(item, image=list(map(buffer_source, item.images))) for item in items]


def _read_from_start(file: Any) -> bytes:
    """A file that raises reads as empty, which the decoder reports as an unreadable image."""
    with suppress(Exception):
        file.seek(0)
    with suppress(Exception):
        return bytes(file.read(MAX_FILE_BYTES + 1))
    return b""


def encode_items(
    items: Sequence[Item], embedder: Embedder, coverage: InputCoverage, ocr: bool | None
) -> EncodedBatch:
    """Encodes whole posts, and prepares to encode their segments.

    Args:
        items: The posts, from `buffer_image_files`.
        embedder: The run's embedder.
        coverage: The modalities and scripts that the model reads.
        ocr: True runs OCR on all images now, and False on none. None runs it now for posts
            without a caption, and leaves the others to the batch's `ocr_loader`.

    Returns:
        The batch, with one row for each item.
    """
    reads_images, reads_text = coverage.modalities
    posts = list(map(_parse_caption, items))
    ocr_reader = _OcrReader(items, posts, embedder, is_enabled=reads_text and ocr is not False)
    for row, (item, post) in enumerate(zip(items, posts, strict=True)):
        post.issues += coverage.find_modality_issues((bool(item.images), bool(post.caption)))
        if not reads_text:
            post.caption = None
        if ocr or not post.caption:
            ocr_result = ocr_reader.read_words(row)
            post.issues += ocr_result.issues
            # As a caption, a watermark would change the image's probability. It stays a segment.
            if ocr_result.text and not post.caption and (ocr or not is_watermark(ocr_result.text)):
                post.caption = normalize_text(ocr_result.text).strip()

    images = _embed_images([item.images if reads_images else [] for item in items], embedder)
    texts = _embed_captions([post.caption for post in posts], embedder)
    for post, image, text in zip(posts, images, texts, strict=True):
        post.issues += [*image.issues, *text.issues]
        if post.caption and text.vector is not None:
            post.issues += find_script_issues(post.caption, coverage.scripts)

    def load_frames(rows: Sequence[int]) -> list[list[Segment | InputIssue]]:
        return [get_embedder_segments("image", images[row]) for row in rows]

    def load_caption_segments(rows: Sequence[int]) -> list[list[Segment | InputIssue]]:
        captions = [posts[row].caption for row in rows]
        segment_lists = encode_caption_segments(captions, embedder.embed_texts)
        return [
            get_embedder_segments("text", texts[row]) + segments
            for row, segments in zip(rows, segment_lists, strict=True)
        ]

    def load_ocr_segments(rows: Sequence[int]) -> list[list[Segment | InputIssue]]:
        ocr_results = list(map(ocr_reader.read_words, rows))
        captions = [posts[row].caption for row in rows]
        return encode_ocr_segments(ocr_results, captions, coverage.scripts, embedder.embed_texts)

    features = _stack_features(images, texts, embedder)
    loaders: dict[str, SegmentLoader] = {"image": load_frames, "text": load_caption_segments}
    return EncodedBatch(features, posts, loaders, load_ocr_segments, embedder.is_unit_norm)


class _OcrReader:
    """Runs OCR at most once for each list of images in a batch, and sets the posts' `ocr_text`."""

    def __init__(
        self, items: Sequence[Item], posts: list[PostMetadata], embedder: Embedder, is_enabled: bool
    ) -> None:
        self._sources = [item.images if is_enabled and item.ocr else [] for item in items]
        self._posts = posts
        self._embedder = embedder
        self._results: dict[tuple[int, ...], OcrResult] = {(): OcrResult()}

    def read_words(self, row: int) -> OcrResult:
        key = tuple(map(id, self._sources[row]))
        if key not in self._results:
            self._results[key] = self._embedder.read_words(self._sources[row])
        self._posts[row].ocr_text = self._results[key].text
        return self._results[key]


def _parse_caption(item: Item) -> PostMetadata:
    """Normalizes the item's text. Text of the wrong type or length becomes an input issue."""
    if item.text is not None and not isinstance(item.text, str):
        reason = f"expected a string, not {type(item.text).__name__}"
        return PostMetadata([InputIssue("text", reason)])
    text = item.text or ""
    if len(text) > MAX_CAPTION_CHARACTERS:
        reason = f"{len(text):,} characters, past the limit of {MAX_CAPTION_CHARACTERS:,}"
        return PostMetadata([InputIssue("text", reason)])
    caption = normalize_text(text).strip()
    if is_blank(caption):
        return PostMetadata()
    return PostMetadata(caption=caption, is_obfuscated=rejoin_letters(caption) != caption)


def _embed_images(
    image_lists: list[list[ImageSource]], embedder: Embedder
) -> list[EmbeddingResult]:
    # Each list is read once: two threads that load one PIL image would corrupt its pixels.
    keys = [tuple(map(id, sources)) for sources in image_lists]
    distinct = {key: sources for key, sources in zip(keys, image_lists, strict=True) if key}
    results = dict(zip(distinct, embedder.embed_images(list(distinct.values())), strict=True))
    return [results.get(key, EmbeddingResult()) for key in keys]


def _embed_captions(captions: list[str | None], embedder: Embedder) -> list[EmbeddingResult]:
    distinct = list(dict.fromkeys(filter(None, captions)))
    results = dict(zip(distinct, embedder.embed_texts(distinct), strict=True))
    return [results[caption] if caption else EmbeddingResult() for caption in captions]


def _stack_features(
    images: list[EmbeddingResult], texts: list[EmbeddingResult], embedder: Embedder
) -> Features:
    """Stacks the vectors of N posts. A row of zeros marks an absent modality."""
    matrices = []
    for results, width in zip((images, texts), embedder.widths, strict=True):
        # A store holds unit vectors as float16. Rounding alike gives raw posts the same scores.
        stored_dtype = np.float16 if embedder.is_unit_norm else np.float32
        matrix = np.zeros((len(results), max(width, 1)), stored_dtype)
        for row, result in enumerate(results):
            if result.vector is not None:
                matrix[row] = result.vector
        matrices.append(matrix.astype(np.float32, copy=False))
    return create_features(matrices[0], matrices[1], normalize=embedder.is_unit_norm)


def create_batch_from_embeddings(
    image: np.ndarray | None, text: np.ndarray | None, coverage: InputCoverage
) -> EncodedBatch:
    """Wraps precomputed embeddings as a batch without segments.

    A row of zeros is an absent modality. A row with NaN or infinity becomes an input issue.

    Args:
        image: The image embeddings, (D,) or (N, D), or None.
        text: The text embeddings, (D,) or (N, D), or None.
        coverage: The modalities that the model reads.

    Raises:
        UserError: If both arrays are None, or their shapes do not describe the same N posts.
    """
    matrices = [
        None if array is None else np.array(array, np.float32, ndmin=2) for array in (image, text)
    ]
    shapes = [matrix.shape for matrix in matrices if matrix is not None]
    row_counts = {shape[0] for shape in shapes}
    if len(row_counts) != 1 or any(len(shape) != 2 for shape in shapes):
        raise UserError(
            "Pass image, text or both as arrays of shape (N, width) with the same N. "
            f"Got the shapes {shapes}."
        )
    posts = [PostMetadata() for _ in range(row_counts.pop())]
    for modality, matrix in zip(MODALITIES, matrices, strict=True):
        if matrix is None:
            continue
        squared_norms = np.einsum("nd,nd->n", matrix, matrix)
        for row in np.flatnonzero(~np.isfinite(squared_norms)).tolist():
            posts[row].issues.append(
                InputIssue(modality, "the embedding has NaN or infinite values")
            )
            matrix[row] = 0
    features = create_features(matrices[0], matrices[1])
    for post, present in zip(posts, features.present.tolist(), strict=True):
        post.issues += coverage.find_modality_issues(present)
    return EncodedBatch(features, posts)
