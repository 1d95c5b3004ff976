"""Reads stored posts as batches to decide, with segments that are encoded on demand."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from unisafe_jax.isolation import map_isolated
from unisafe_jax.posts.embedding_result import EmbeddingResult, InputIssue, OcrResult
from unisafe_jax.posts.unicode_normalization import normalize_text
from unisafe_jax.runs.decisions import EncodedBatch, PostMetadata, SegmentLoader
from unisafe_jax.runs.detector import Detector
from unisafe_jax.runs.segments import (
    Segment,
    encode_caption_segments,
    encode_ocr_segments,
    get_embedder_segments,
)
from unisafe_jax.store.encoding_metadata import get_encoding_metadata
from unisafe_jax.store.input_coverage import InputCoverage
from unisafe_jax.store.split import Split

_CAPTION_UNAVAILABLE = InputIssue(
    "text",
    "its segments were not checked, as the run stores no captions and its --data was not found",
    "unavailable",
)
_OCR_CAPTION_NOT_STORED = InputIssue(
    "text", "the words in the image are not in the store; export it with --ocr", "unavailable"
)


class SegmentEncoder(Protocol):
    """Encodes what a store does not hold. A missing input gives an issue of kind `unavailable`."""

    # Whether the words in images are read.
    ocr: bool
    # Whether a detector takes its vectors at unit length.
    is_unit_norm: bool
    # Whether the store omits captions, so that `get_caption` must find them in the source table.
    needs_source_captions: bool

    def get_caption(self, split: Split, row: int) -> str | None: ...
    def embed_texts(self, texts: Sequence[str]) -> list[EmbeddingResult]: ...
    def embed_frames(self, split: Split, row: int) -> EmbeddingResult: ...
    def read_words(self, split: Split, row: int) -> OcrResult: ...
    def run_control(self) -> None: ...


def read_stored_batch(
    split: Split,
    rows: np.ndarray,
    detector: Detector,
    coverage: InputCoverage,
    encoder: SegmentEncoder,
) -> EncodedBatch:
    """Reads stored posts so that they are decided as the raw posts would be.

    Args:
        split: The split that holds the posts.
        rows: Their rows (N,) in it.
        detector: The detector that is to score them.
        coverage: The modalities and scripts that it reads.
        encoder: Encodes the posts' segments.
    """
    features = split.read_features(rows)
    records = [split.read_record(row) for row in rows.tolist()]
    posts = []
    for index, record in enumerate(records):
        if not encoder.ocr and get_encoding_metadata(record, "text").ocr_text is not None:
            # Without OCR, the raw post would have no caption.
            features.present[index, 1] = False
            record |= {
                "text": None,
                "notes": {"image": get_encoding_metadata(record, "image").to_json()},
            }
        issues = coverage.find_stored_post_issues(record, features.present[index].tolist())
        posts.append(
            PostMetadata(issues, ocr_text=get_encoding_metadata(record, "text").ocr_text or None)
        )
    loader = _StoredSegmentLoader(split, rows, records, posts, coverage, encoder)
    has_image = features.present[:, 0].copy()
    features = detector.mask_modalities(
        features.match_input_widths(detector.widths, str(split.directory))
    )

    def create_loader(load: SegmentLoader, modality: str, has_input: np.ndarray) -> SegmentLoader:
        return partial(_load_isolated, load, modality, has_input, encoder)

    segment_loaders = {
        "image": create_loader(loader.load_frames, "image", features.present[:, 0]),
        "text": create_loader(loader.load_caption_segments, "text", features.present[:, 1]),
    }
    ocr_loader = None
    if encoder.ocr and coverage.modalities[1]:
        ocr_loader = create_loader(loader.load_ocr_segments, "text", has_image)
    return EncodedBatch(features, posts, segment_loaders, ocr_loader, encoder.is_unit_norm)


def _load_isolated(
    load: SegmentLoader,
    modality: str,
    has_input: np.ndarray,
    encoder: SegmentEncoder,
    indices: Sequence[int],
) -> list[Sequence[Segment | InputIssue]]:
    """Calls `load` for those `indices` that are in the mask `has_input` (N,)."""
    selected = [index for index in indices if has_input[index]]
    results = map_isolated(
        load, selected, lambda _, reason: [InputIssue(modality, reason)], encoder.run_control
    )
    results_by_index = dict(zip(selected, results, strict=True))
    return [results_by_index.get(index, ()) for index in indices]


class _StoredSegmentLoader:
    """Its methods are SegmentLoaders, whose indices count from the start of the batch."""

    def __init__(
        self,
        split: Split,
        rows: np.ndarray,
        records: list[dict[str, Any]],
        posts: list[PostMetadata],
        coverage: InputCoverage,
        encoder: SegmentEncoder,
    ) -> None:
        self._split = split
        self._rows = rows.tolist()
        self._records = records
        self._posts = posts
        self._coverage = coverage
        self._encoder = encoder

    def load_frames(self, indices: Sequence[int]) -> list[list[Segment | InputIssue]]:
        results = []
        for index in indices:
            embedded = EmbeddingResult()
            if get_encoding_metadata(self._records[index], "image").has_segments:
                embedded = self._encoder.embed_frames(self._split, self._rows[index])
            results.append([*get_embedder_segments("image", embedded), *embedded.issues])
        return results

    def load_caption_segments(self, indices: Sequence[int]) -> list[list[Segment | InputIssue]]:
        captions = list(map(self._get_caption, indices))
        results = encode_caption_segments(captions, self._encoder.embed_texts)
        if not self._encoder.needs_source_captions:
            return results
        for index, caption, post_results in zip(indices, captions, results, strict=True):
            if not caption:
                post_results.append(_CAPTION_UNAVAILABLE)
            elif get_encoding_metadata(self._records[index], "text").has_segments:
                # A fine-tuned run's embedder produces further segments.
                (embedded,) = self._encoder.embed_texts([caption])
                post_results += get_embedder_segments("text", embedded)
        return results

    def load_ocr_segments(self, indices: Sequence[int]) -> list[list[Segment | InputIssue]]:
        captions = list(map(self._get_caption, indices))
        ocr_results = []
        for index, caption in zip(indices, captions, strict=True):
            ocr_result = OcrResult()
            if get_encoding_metadata(self._records[index], "text").ocr_text is None:
                ocr_result = self._encoder.read_words(self._split, self._rows[index])
                self._posts[index].ocr_text = ocr_result.text
            if ocr_result.text and not caption:
                ocr_result = OcrResult(issues=[_OCR_CAPTION_NOT_STORED])
            ocr_results.append(ocr_result)
        scripts = self._coverage.scripts
        return encode_ocr_segments(ocr_results, captions, scripts, self._encoder.embed_texts)

    def _get_caption(self, index: int) -> str | None:
        caption = self._encoder.get_caption(self._split, self._rows[index])
        return normalize_text(caption).strip() if caption else None
