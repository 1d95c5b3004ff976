"""Distinguishes new text in an image from a copy of the post's caption, and from a watermark."""

import regex

_NON_ALPHANUMERIC = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
# The lines that match must cover this fraction of the caption. An excerpt can mean something else.
_MIN_CAPTION_COVERAGE = 0.8
_ATTRIBUTION = regex.compile(
    r"[@©]\s?\S+ | (?<!\S)\S+\.[a-z]{2,6}(?![\w.])\S* | \bmade\ with\ \S+",
    regex.VERBOSE | regex.IGNORECASE,
)
# A longer text is a caption, even if OCR dropped the spaces after its full stops.
_MAX_WATERMARK_CHARACTERS = 60
_MAX_BRAND_CHARACTERS = 16


def remove_caption_lines(ocr_text: str, caption: str) -> str:
    """Returns `ocr_text` without the lines that repeat `caption`.

    Case, spaces and punctuation are ignored. Lines are removed only if they occur in the caption's
    order and cover most of it.
    """
    if ocr_text.strip() == caption:
        return ""
    caption_key = _create_comparison_key(caption)
    new_lines = []
    offset = 0
    matched_length = 0
    for line in ocr_text.splitlines():
        line_key = _create_comparison_key(line)
        start = caption_key.find(line_key, offset) if line_key else -1
        if start < 0:
            new_lines.append(line)
        else:
            offset = start + len(line_key)
            matched_length += len(line_key)
    if matched_length < _MIN_CAPTION_COVERAGE * len(caption_key):
        return ocr_text.strip()
    return "\n".join(new_lines).strip()


def is_watermark(ocr_text: str) -> bool:
    """Returns whether a short text has only domains, handles, credits and at most a brand name."""
    if len(ocr_text) > _MAX_WATERMARK_CHARACTERS:
        return False
    remainder = _ATTRIBUTION.sub(" ", ocr_text).strip()
    return len(remainder.split()) <= 1 and len(remainder) <= _MAX_BRAND_CHARACTERS


def _create_comparison_key(text: str) -> str:
    return _NON_ALPHANUMERIC.sub("", text).casefold()
