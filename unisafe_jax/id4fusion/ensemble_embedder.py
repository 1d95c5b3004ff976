"""Runs a fine-tuned run's members on raw posts, through the same interface as a frozen encoder."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from encode.embedder import BaseEmbedder
from encode.options import Hardware
from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.files.checksums import hash_model
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.id4fusion.datasets import CaptionDataset, ImageDataset
from unisafe_jax.id4fusion.image_preprocessing import decode_frames
from unisafe_jax.id4fusion.members import MemberRecord
from unisafe_jax.id4fusion.text_preprocessing import (
    count_tokens,
    create_caption_metadata,
    extract_dropped_words,
    is_supported_caption,
)
from unisafe_jax.posts.embedding_result import EmbeddingResult
from unisafe_jax.posts.item import ImageSource
from unisafe_jax.store.encoding_metadata import EncodingMetadata

_MAX_SEGMENT_NAME_LENGTH = 100


class EnsembleEmbedder(BaseEmbedder):
    """A modality's vector is each member's probability, followed by the joined run's embedding.

    Args:
        members_directory: The directory that has a subdirectory for each member.
        members: The members, in the order of the feature columns.
        hardware: The device and the precision.
        joined_encoder: The frozen encoder of the run of --join, or None.

    Raises:
        UserError: A member's files are missing, or do not match their checksum.
    """

    # The vectors are not L2-normalised.
    is_unit_norm = False

    def __init__(
        self,
        members_directory: Path,
        members: list[MemberRecord],
        hardware: Hardware,
        joined_encoder: Any,
    ) -> None:
        super().__init__()
        classifiers = [_load_member(members_directory, member, hardware) for member in members]
        self._image_classifiers = [c for c in classifiers if c.modality == "image"]
        self._text_classifiers = [c for c in classifiers if c.modality == "text"]
        self._joined_encoder = joined_encoder
        image_width, text_width = joined_encoder.widths if joined_encoder else (0, 0)
        self.widths: tuple[int, ...] = (
            len(self._image_classifiers) + image_width,
            len(self._text_classifiers) + text_width,
        )

    def count_tokens(self, caption: str) -> int:
        """Returns the caption's largest token count over all text models."""
        counts = [count_tokens(caption, member.tokenizer) for member in self._text_classifiers]
        if self._joined_encoder:
            counts.append(self._joined_encoder.count_tokens(caption))
        return max(counts, default=0)

    def embed_images(self, posts: Sequence[Sequence[ImageSource]]) -> Iterator[EmbeddingResult]:
        """Returns a result for each post. A post with several frames has a segment for each."""
        decoded_posts = list(map(decode_frames, posts))
        frames = np.array([frame for decoded in decoded_posts for frame in decoded.frames])
        frame_vectors = iter(self._predict_frames(frames))
        results = (
            decoded.pool_vectors(np.array([next(frame_vectors) for _ in decoded.frames]))
            for decoded in decoded_posts
        )
        if not self._joined_encoder:
            return results
        return map(
            _concatenate_results, results, self._joined_encoder.embed_images(posts), strict=True
        )

    def embed_texts(self, captions: Sequence[str]) -> Iterator[EmbeddingResult]:
        """Yields a result for each caption. The words that cleaning removes form a segment."""
        segments = [
            extract_dropped_words(caption) if self._text_classifiers else "" for caption in captions
        ]
        segment_results = self._embed_captions([segment for segment in segments if segment])
        for result, segment in zip(self._embed_captions(captions), segments, strict=True):
            segment_vector = next(segment_results).vector if segment else None
            if segment_vector is not None:
                segment_name = quote_truncated(segment, _MAX_SEGMENT_NAME_LENGTH)
                result = replace(result, segments={segment_name: segment_vector})
            yield result

    def _embed_captions(self, captions: Sequence[str]) -> Iterator[EmbeddingResult]:
        """Yields results without segments. An unsupported caption gets no vector."""
        # Without text members, nothing is cleaned, and the joined encoder reads every caption.
        readable_mask = [
            not self._text_classifiers or is_supported_caption(caption) for caption in captions
        ]
        readable_captions = list(itertools.compress(captions, readable_mask))
        vectors = iter(self._predict_captions(readable_captions))
        joined_results = None
        if self._joined_encoder:
            joined_results = self._joined_encoder.embed_texts(readable_captions)
        for caption, is_readable in zip(captions, readable_mask, strict=True):
            metadata = EncodingMetadata()
            for classifier in self._text_classifiers:
                metadata |= create_caption_metadata(caption, classifier.tokenizer)
            vector = next(vectors) if is_readable else None
            result = EmbeddingResult(vector, metadata.issues, metadata.has_segments)
            if joined_results and is_readable:
                result = _concatenate_results(result, next(joined_results))
            yield result

    def _predict_frames(self, frames: np.ndarray) -> np.ndarray:
        """Returns probabilities (frames, image members)."""
        probabilities = np.zeros((len(frames), len(self._image_classifiers)), np.float32)
        if len(frames):
            dataset = ImageDataset(frames)
            for column, classifier in enumerate(self._image_classifiers):
                probabilities[:, column] = dataset.predict_probabilities(classifier)
        return probabilities

    def _predict_captions(self, captions: Sequence[str]) -> np.ndarray:
        """Returns probabilities (captions, text members)."""
        probabilities = np.zeros((len(captions), len(self._text_classifiers)), np.float32)
        if captions:
            for column, classifier in enumerate(self._text_classifiers):
                tokenizer = classifier.tokenizer
                dataset = CaptionDataset(captions, tokenizer, tokenizer.model_max_length)
                probabilities[:, column] = dataset.predict_probabilities(classifier)
        return probabilities


def _load_member(
    members_directory: Path, member: MemberRecord, hardware: Hardware
) -> MemberClassifier:
    directory = members_directory / member.name
    if not directory.is_dir() or hash_model(directory) != member.checksum:
        raise UserError(
            f"The model in {directory} is missing or damaged. Run finetune again with --overwrite."
        )
    return MemberClassifier(str(directory), member.modality, hardware).freeze_weights()


def _concatenate_results(members: EmbeddingResult, joined: EmbeddingResult) -> EmbeddingResult:
    """Appends the joined encoder's embedding to the members' probabilities."""
    issues = [*members.issues, *joined.issues]
    if members.vector is None or joined.vector is None:
        return EmbeddingResult(None, issues)
    # Stores hold float16, so rounding to it gives a raw post the same score as the stored post.
    vector = np.concatenate([members.vector, joined.vector.astype(np.float16)])
    segment_vectors = {
        name: np.concatenate([probabilities, joined.segments[name]])
        for name, probabilities in members.segments.items()
    }
    return EmbeddingResult(
        vector, issues, members.has_segments or joined.has_segments, segment_vectors
    )
