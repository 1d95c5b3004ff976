"""Encodes the segments of stored posts on demand. Only a cache miss loads PyTorch."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from encode.content_index import compute_caption_key
from encode.embedder import BaseEmbedder
from encode.post_finder import read_exported_images
from unisafe_jax.errors import UserError
from unisafe_jax.posts.embedding_result import (
    EmbeddingResult,
    InputIssue,
    OcrResult,
    parse_stored_issue,
)
from unisafe_jax.posts.post import Post
from unisafe_jax.store.segment_cache import CacheEntry, SegmentCache
from unisafe_jax.store.split import Split

_IMAGE_UNAVAILABLE = (
    "its {} not checked, as the image file has moved or changed, or the store has no path for it; "
    "export again, or use predict --data"
)


class CachingSegmentEncoder:
    """Encodes through a cache. A missing encoder or image gives an issue of kind `unavailable`.

    Args:
        create_embedder: Loads the run's embedder.
        cache: The results of that embedder.
        ocr: Whether the words in images are read.
        is_unit_norm: Whether a detector takes the embedder's vectors at unit length.
        find_post: Finds a post in its table, for a store that has no captions or image paths.
            None for a store that has them.
    """

    def __init__(
        self,
        create_embedder: Callable[[], Any],
        cache: SegmentCache,
        ocr: bool,
        is_unit_norm: bool,
        find_post: Callable[[Split, int], Post | None] | None = None,
    ) -> None:
        self.ocr = ocr
        self.is_unit_norm = is_unit_norm
        self._create_embedder = create_embedder
        self._cache = cache
        self.needs_source_captions = find_post is not None
        self._find_post = find_post or (lambda split, row: None)
        self._ocr_reader = BaseEmbedder()
        self._load_failure = ""

    @cached_property
    def _embedder(self) -> Any:
        """The embedder, or None if it cannot be loaded."""
        try:
            return self._create_embedder()
        except (UserError, ImportError) as error:
            self._load_failure = (
                f"its segments were not checked, as the encoder is unavailable: {error}"
            )
            return None

    def get_caption(self, split: Split, row: int) -> str | None:
        """Returns the stored caption, or else the table's, if its content key still matches."""
        if caption := split.read_record(row)["text"]:
            return caption
        post = self._find_post(split, row)
        if not (post and post.normalized_text) or split.keys is None:
            return None
        key = compute_caption_key(post.normalized_text)
        return post.text if key == split.keys[row, 1].tobytes() else None

    def embed_texts(self, texts: Sequence[str]) -> list[EmbeddingResult]:
        """Returns the embedding of each normalised text."""
        keys = {text: b"text:" + text.encode(errors="surrogatepass") for text in texts}
        entries = self._cache.get_entries(list(keys.values()))
        missing = [text for text, key in keys.items() if key not in entries]
        if missing and self._embedder:
            pairs = zip(missing, self._embedder.embed_texts(missing), strict=True)
            new_entries = {keys[text]: _convert_to_entry(result) for text, result in pairs}
            self._cache.put_entries(new_entries)
            entries |= new_entries
        unavailable = EmbeddingResult(
            issues=[InputIssue("text", self._load_failure, "unavailable")]
        )
        return [
            _convert_to_result(entries[keys[text]]) if keys[text] in entries else unavailable
            for text in texts
        ]

    def embed_frames(self, split: Split, row: int) -> EmbeddingResult:
        """Returns the embedding of a post's images, with each frame's vector."""
        key = _create_image_key(b"frames:", split, row)
        if entry := self._cache.get_entries([key]).get(key):
            return _convert_to_result(entry)
        images = read_exported_images(split, row, self._find_images(split, row))
        if not images:
            reason = _IMAGE_UNAVAILABLE.format("frames were")
            return EmbeddingResult(issues=[InputIssue("image", reason, "unavailable")])
        if not self._embedder:
            return EmbeddingResult(issues=[InputIssue("image", self._load_failure, "unavailable")])
        result: EmbeddingResult
        (result,) = self._embedder.embed_images([images])
        # The store already records the unreadable images, under their original numbers.
        issues = [issue for issue in result.issues if issue.kind != "unreadable"]
        result = EmbeddingResult(issues=issues, segments=result.segments)
        self._cache.put_entries({key: _convert_to_entry(result)})
        return result

    def read_words(self, split: Split, row: int) -> OcrResult:
        """Returns what OCR reads in a post's images."""
        key = _create_image_key(b"ocr:", split, row)
        if entry := self._cache.get_entries([key]).get(key):
            return OcrResult(entry.metadata["text"], _parse_issues(entry.metadata["issues"]))
        images = read_exported_images(split, row, self._find_images(split, row))
        if not images:
            reason = _IMAGE_UNAVAILABLE.format("words were")
            return OcrResult(issues=[InputIssue("image", reason, "unavailable")])
        result = self._ocr_reader.read_words(images)
        if all(issue.kind != "unavailable" for issue in result.issues):
            metadata = {"text": result.text, "issues": _serialize_issues(result.issues)}
            self._cache.put_entries({key: CacheEntry(metadata)})
        return result

    def run_control(self) -> None:
        """Raises if the embedder fails for a valid input."""
        if self._embedder:
            list(self._embedder.embed_texts(["control"]))

    def _find_images(self, split: Split, row: int) -> Sequence[Path | bytes]:
        post = self._find_post(split, row)
        return post.image_sources if post else split.read_image_paths(row)


def _create_image_key(prefix: bytes, split: Split, row: int) -> bytes:
    """Nothing is cached for a store without content keys, as its images cannot be verified."""
    return prefix if split.keys is None else prefix + split.keys[row, 0].tobytes()


def _serialize_issues(issues: Sequence[InputIssue]) -> list[list[str]]:
    return [[issue.modality, issue.reason, issue.kind] for issue in issues]


def _parse_issues(stored_issues: Sequence[Sequence[Any]]) -> list[InputIssue]:
    return [parse_stored_issue(modality, reason, kind) for modality, reason, kind in stored_issues]


def _convert_to_entry(result: EmbeddingResult) -> CacheEntry:
    """The entry has each named frame's vector, followed by the whole input's if there is one."""
    vectors = list(result.segments.values())
    if result.vector is not None:
        vectors.append(result.vector)
    metadata = {"names": list(result.segments), "issues": _serialize_issues(result.issues)}
    return CacheEntry(metadata, np.array(vectors, np.float32))


def _convert_to_result(entry: CacheEntry) -> EmbeddingResult:
    names = entry.metadata["names"]
    vector = entry.vectors[-1] if len(entry.vectors) > len(names) else None
    issues = _parse_issues(entry.metadata["issues"])
    return EmbeddingResult(vector, issues, segments=dict(zip(names, entry.vectors, strict=False)))
