"""Migration from store format 1."""

from typing import Any

import numpy as np

from unisafe_jax.files.checksums import hash_json
from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.limits import SHORT_CAPTION_TOKENS
from unisafe_jax.posts.unicode_normalization import normalize_text
from unisafe_jax.store.encoder_settings import LOCAL_DIRECTORY_PREFIX, EncoderSettings
from unisafe_jax.store.encoding_metadata import EncodingMetadata

# Format 1 stored messages and no codes. This is its message for a missing image file.
_MISSING_FILE_REASON = "no such file"
_UNNORMALIZED_CAPTION = InputIssue(
    "text", "format 1 encoded the caption without normalising it; export again"
)


def convert_format1_record(record: dict[str, Any], present: np.ndarray) -> dict[str, Any]:
    """Adds `notes` to a record of format 1, which has only a `problem` string.

    Format 1 did not record which posts have segments. Only a short, normalized ASCII caption is
    known to have none.

    Args:
        record: A line of posts.jsonl.
        present: Whether (2,) the post has an image vector and a text vector.
    """
    caption = record["text"]
    has_image, has_text = present.tolist()
    text_issues = _parse_issues(record, "text")
    may_have_text_segments = has_text
    if caption and has_text:
        if normalize_text(caption) != caption:
            text_issues.append(_UNNORMALIZED_CAPTION)
        elif caption.isascii() and len(caption) <= SHORT_CAPTION_TOKENS:
            may_have_text_segments = False
    notes = {
        "image": EncodingMetadata(_parse_issues(record, "image"), has_image).to_json(),
        "text": EncodingMetadata(text_issues, may_have_text_segments).to_json(),
    }
    return record | {"notes": notes}


def _parse_issues(record: dict[str, Any], modality: str) -> list[InputIssue]:
    """Extracts one modality's issues from a `problem` such as `image: no such file; text: ...`."""
    issues = []
    for problem in (record.get("problem") or "").split("; "):
        if problem.startswith(modality):
            reason = problem.partition(": ")[2]
            # An image that format 1 could not decode may be readable now, so it is `skipped`,
            # which --unread cannot ignore.
            is_missing = reason == _MISSING_FILE_REASON
            issues.append(InputIssue(modality, reason, "unreadable" if is_missing else "skipped"))
    return issues


def hash_encoder_settings(encoder: EncoderSettings | None) -> str:
    """Hashes a store's encoder settings for a training job's fingerprint.

    The keys are those of format 1. Changing one makes every finished run count as the result of
    another command. A hub model needs no checksum, since the job also fingerprints its vectors.
    """
    if not encoder:
        return hash_json(None)
    backbones = encoder.backbones
    local_backbones = [
        backbone for backbone in backbones if backbone.name.startswith(LOCAL_DIRECTORY_PREFIX)
    ]
    entry = encoder.get_preprocessing_flags() | {
        "encoder": ",".join(backbone.name for backbone in backbones),
        "pretrained": ",".join(backbone.tag for backbone in backbones),
        "checksum": ",".join(backbone.checksum for backbone in local_backbones),
        "ocr": encoder.ocr,
    }
    if not encoder.image_size:
        del entry["image_size"]
    return hash_json(entry)
