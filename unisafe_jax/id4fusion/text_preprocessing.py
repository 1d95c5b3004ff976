"""ID4Fusion's caption cleaning, and the detection of text that cleaning or truncation removes."""

import re
import unicodedata
from typing import Any

from unisafe_jax.posts.caption_segments import get_caption_segments
from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.limits import SHORT_CAPTION_TOKENS
from unisafe_jax.store.encoding_metadata import EncodingMetadata

EMPTY_CAPTION_PLACEHOLDER = "no text"
_LINKS_AND_MENTIONS = re.compile(r"https?://\S+|www\.\S+|@\w+", re.IGNORECASE)
_LINK_PREFIX = re.compile(r"https?://|www\.", re.IGNORECASE)
_NON_ASCII_AND_DIGITS = re.compile(r"[^\x00-\x7f\s]|\d")


def clean_caption(caption: str | None) -> str:
    """Returns the caption as lower-case ASCII, without links, mentions, digits or extra spaces.

    If nothing remains, the result is EMPTY_CAPTION_PLACEHOLDER.
    """
    text = _LINKS_AND_MENTIONS.sub(" ", caption or "")
    text = _NON_ASCII_AND_DIGITS.sub("", text)
    return " ".join(text.lower().split()) or EMPTY_CAPTION_PLACEHOLDER


def is_supported_caption(caption: str) -> bool:
    """Returns whether the caption has letters, and at least half of them are ASCII.

    Links and mentions do not count. An unsupported caption is treated as absent.
    """
    text = _LINKS_AND_MENTIONS.sub(" ", caption)
    letters = [character for character in text if character.isalpha()]
    return bool(letters) and 2 * sum(map(str.isascii, letters)) >= len(letters)


def extract_dropped_words(caption: str) -> str:
    """Returns the words of the caption's links, mentions and accented words, as ASCII.

    Cleaning removes or damages these words, so they are scored as a separate segment.
    """
    accented_words = [
        word
        for word in caption.split()
        if any(character.isalpha() and not character.isascii() for character in word)
    ]
    text = " ".join([*_LINKS_AND_MENTIONS.findall(caption), *accented_words])
    text = unicodedata.normalize("NFD", text)
    text = "".join(character for character in text if not unicodedata.combining(character))
    return " ".join(re.findall("[A-Za-z]+", _LINK_PREFIX.sub("", text)))


def count_tokens(caption: str, tokenizer: Any) -> int:
    """Returns the number of tokens of the cleaned caption, before truncation."""
    return len(
        tokenizer(clean_caption(caption), split_special_tokens=True, verbose=False)["input_ids"]
    )


def create_caption_metadata(caption: str, tokenizer: Any) -> EncodingMetadata:
    """Returns what a text member leaves unread of a caption, and whether it has segments.

    Args:
        caption: The caption, after Unicode normalisation.
        tokenizer: The member's tokenizer, whose `model_max_length` is --max_tokens.
    """
    if not is_supported_caption(caption):
        reason = "this model reads only ASCII words, and the caption has too few"
        return EncodingMetadata([InputIssue("text", reason)])
    token_count = count_tokens(caption, tokenizer)
    max_tokens = tokenizer.model_max_length
    issues = []
    if token_count > max_tokens:
        issues.append(InputIssue("text", f"only its first {max_tokens} tokens were read"))
    has_segments = token_count > SHORT_CAPTION_TOKENS or bool(
        extract_dropped_words(caption) or get_caption_segments(caption)
    )
    return EncodingMetadata(issues, has_segments)
