"""An export's mapper: encodes one chunk, in this process or in a Ray worker."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from encode.chunks import Chunk, EncodedChunk
from encode.encoder import Encoder
from encode.options import Hardware
from unisafe_jax.errors import format_list
from unisafe_jax.isolation import create_control_image, map_isolated
from unisafe_jax.posts.embedding_result import EmbeddingResult, InputIssue
from unisafe_jax.posts.item import ImageSource
from unisafe_jax.posts.unicode_normalization import normalize_text
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.encoding_metadata import EncodingMetadata

log = logging.getLogger(__name__)
type _EncodedSource = tuple[np.ndarray | None, EncodingMetadata]


class ChunkMapper:
    """Loads the backbones of `settings` once, and encodes a chunk at each call."""

    def __init__(self, settings: EncoderSettings, hardware: Hardware) -> None:
        self._settings = settings
        self._encoder = Encoder(settings, hardware)
        backbone_names = format_list(settings.backbones)
        log.info("Encoding with %s on the %s.", backbone_names, self._encoder.device)

    def __call__(self, chunk: Chunk) -> EncodedChunk:
        encoder = self._encoder.select_backbones(chunk.backbones)
        vectors, metadata = zip(*_encode_isolated(encoder, chunk), strict=True)
        zeros = np.zeros(sum(backbone.width for backbone in chunk.backbones))
        matrix = np.array([zeros if vector is None else vector for vector in vectors], np.float16)
        chunk_settings = replace(self._settings, backbones=chunk.backbones)
        vectors_by_backbone = {
            backbone: matrix[:, chunk_settings.get_columns(backbone)]
            for backbone in chunk.backbones
        }
        return EncodedChunk(chunk.keys, vectors_by_backbone, metadata)


def _encode_isolated(encoder: Encoder, chunk: Chunk) -> list[_EncodedSource]:
    """Encodes each source. One that raises gets no vector, and an issue in its metadata."""
    modality = "image" if chunk.kind == "image" else "text"

    def create_fallback(source: Any, reason: str) -> _EncodedSource:
        return None, EncodingMetadata([InputIssue(modality, reason)])

    def run_control() -> None:
        source = "control" if chunk.kind == "text" else [create_control_image()]
        list(_encode_sources(encoder, chunk.kind, [source]))

    encode_batch = partial(_encode_sources, encoder, chunk.kind)
    return map_isolated(encode_batch, chunk.sources, create_fallback, run_control)


def _encode_sources(
    encoder: Encoder, kind: str, sources: Sequence[Any]
) -> Iterator[_EncodedSource]:
    if kind == "ocr":
        return _encode_ocr_text(encoder, sources)
    results = encoder.embed_images(sources) if kind == "image" else encoder.embed_texts(sources)
    return (
        (result.vector, EncodingMetadata(result.issues, result.has_segments)) for result in results
    )


def _encode_ocr_text(
    encoder: Encoder, image_lists: Sequence[Sequence[ImageSource]]
) -> Iterator[_EncodedSource]:
    """Runs OCR on each post's images, and encodes the recognized text as its caption."""
    ocr_results = [encoder.read_words(images) for images in image_lists]
    text_results = encoder.embed_texts([normalize_text(text) for text, _ in ocr_results if text])
    for text, ocr_issues in ocr_results:
        result = next(text_results) if text else EmbeddingResult()
        issues = [*ocr_issues, *result.issues]
        yield result.vector, EncodingMetadata(issues, result.has_segments, text or "")
