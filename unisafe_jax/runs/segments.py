"""Selects and encodes the segments of posts: frames, sentences and the words in images."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from unisafe_jax.errors import quote_truncated
from unisafe_jax.posts.caption_segments import get_caption_segments
from unisafe_jax.posts.embedding_result import EmbeddingResult, InputIssue, OcrResult
from unisafe_jax.posts.limits import MAX_TOTAL_SEGMENT_CHARACTERS
from unisafe_jax.posts.ocr_text import is_watermark, remove_caption_lines
from unisafe_jax.posts.unicode_normalization import find_script_issues, normalize_text

type TextEncoder = Callable[[Sequence[str]], Iterable[EmbeddingResult]]
_MAX_NAME_CHARACTERS = 100
_TOO_MANY_SEGMENTS = InputIssue(
    "text", f"its segments exceed the limit of {MAX_TOTAL_SEGMENT_CHARACTERS:,} characters in total"
)


class Segment(NamedTuple):
    """A frame, an image or some text of a post. Its vector (D,) is as a detector takes it."""

    modality: str
    name: str
    vector: np.ndarray


def get_embedder_segments(modality: str, embedded: EmbeddingResult) -> list[Segment | InputIssue]:
    """Returns the segments that the embedder found, and its issues of kind `unavailable`."""
    segments = [Segment(modality, name, vector) for name, vector in embedded.segments.items()]
    return [*segments, *(issue for issue in embedded.issues if issue.kind == "unavailable")]


def encode_caption_segments(
    captions: Sequence[str | None], embed_texts: TextEncoder
) -> list[list[Segment | InputIssue]]:
    """Returns the segments of each normalised caption."""
    texts = [get_caption_segments(caption) if caption else [] for caption in captions]
    return _encode_texts(texts, "", embed_texts)


def encode_ocr_segments(
    ocr_results: Sequence[OcrResult],
    captions: Sequence[str | None],
    scripts: Collection[str],
    embed_texts: TextEncoder,
) -> list[list[Segment | InputIssue]]:
    """Returns the segments of the words in each post's images.

    Args:
        ocr_results: What OCR read in each post's images.
        captions: Each post's normalised caption, which has been checked already.
        scripts: The scripts that the run was trained on.
        embed_texts: Encodes texts.
    """
    new_texts = [
        remove_caption_lines(normalize_text(ocr_result.text or ""), caption or "")
        for ocr_result, caption in zip(ocr_results, captions, strict=True)
    ]
    texts = [[text, *get_caption_segments(text)] if text else [] for text in new_texts]
    required_texts = {
        text for text in new_texts if any(map(str.isalpha, text)) and not is_watermark(text)
    }
    results = _encode_texts(texts, " in the image", embed_texts, required_texts)
    for post_results, ocr_result, text in zip(results, ocr_results, new_texts, strict=True):
        post_results += ocr_result.issues
        # This text is not part of the post's probability, so it cannot invalidate a flag.
        post_results += [
            issue._replace(kind="skipped") for issue in find_script_issues(text, scripts)
        ]
    return results


def _encode_texts(
    texts_by_post: Sequence[Sequence[str]],
    name_suffix: str,
    embed_texts: TextEncoder,
    required_texts: Collection[str] = (),
) -> list[list[Segment | InputIssue]]:
    """Encodes each distinct text once.

    A post gets an issue if its texts exceed the limit, or if the embedder did not read all of one
    of `required_texts`. The other texts are excerpts, whose issues the whole text has too.
    """
    is_too_long = [sum(map(len, texts)) > MAX_TOTAL_SEGMENT_CHARACTERS for texts in texts_by_post]
    accepted_texts = [
        [] if too_long else texts
        for texts, too_long in zip(texts_by_post, is_too_long, strict=True)
    ]
    distinct_texts = list(dict.fromkeys(text for texts in accepted_texts for text in texts))
    embeddings = dict(zip(distinct_texts, embed_texts(distinct_texts), strict=True))
    results = []
    for texts, too_long in zip(accepted_texts, is_too_long, strict=True):
        post_results: list[Segment | InputIssue] = []
        if too_long:
            post_results.append(_TOO_MANY_SEGMENTS)
        for text in texts:
            embedded = embeddings[text]
            if embedded.vector is not None:
                name = quote_truncated(text, _MAX_NAME_CHARACTERS) + name_suffix
                post_results.append(Segment("text", name, embedded.vector))
            post_results += get_embedder_segments("text", embedded)
            if text in required_texts:
                post_results += [
                    InputIssue("text", f"{issue.reason} (text{name_suffix})")
                    for issue in embedded.issues
                    if issue.kind != "unavailable"
                ]
        results.append(post_results)
    return results
