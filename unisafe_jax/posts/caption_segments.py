"""Splits a caption into the segments that are scored in addition to the whole caption."""

import textwrap

import regex

from unisafe_jax.posts.html_entities import unescape_html
from unisafe_jax.posts.limits import SHORT_CAPTION_TOKENS
from unisafe_jax.posts.obfuscation import decode_digits, find_separated_text, rejoin_letters
from unisafe_jax.posts.unicode_normalization import find_obfuscated_words

# A line that ends in one of these English words is wrapped. Any other may be a whole sentence.
_WRAPPED_LINE_BREAK = regex.compile(
    r"""(?<=\b(?:an?|the|my|your|our|their|and|or|but|if|when|because|than|as|of|to|for|from|with
               |at|by|into|in|is|are|was|were|has|have)) [ ]? \r?\n""",
    regex.VERBOSE | regex.IGNORECASE,
)
_SENTENCE_BOUNDARY = regex.compile(
    r"""[\n\r\u2028\u2029]
      | (?<=\p{Sentence_Terminal}\p{Close_Punctuation}?["'\u201d]?)
        (?<!\b(?i:mrs?|ms|dr|prof|st|jr|sr|vs|\p{L}\.\p{L})\.) \s+
      | (?<=[\u3002\uff01\uff1f])""",
    regex.VERBOSE,
)
# Approximates CLIP's tokens, so that segmentation does not depend on the encoder.
_APPROXIMATE_TOKEN = regex.compile(rb"[A-Za-z]{1,6}|\S")
# In a long caption, a longer sentence may be unpunctuated padding, and is split into chunks.
_MAX_SENTENCE_CHARACTERS = 100
_CHUNK_CHARACTERS = 30
# Harmful text may span sentences: the (length, stride) of each sliding window.
_WINDOWS = ((1, 1), (2, 1), (4, 2))


def get_caption_segments(caption: str) -> list[str]:
    """Returns the texts to score in addition to a whole caption.

    Args:
        caption: Text that `normalize_text` has normalized.

    Returns:
        The caption's sentences, windows of consecutive sentences, and the decodings of obfuscated
        words, without duplicates. The list is empty for an ordinary single sentence.
    """
    unescaped = unescape_html(caption)
    rejoined = rejoin_letters(unescaped)
    segments = []
    for text in (rejoined, *decode_digits(rejoined)):
        segments += [text, *_build_windows(_split_sentences(text))]
    segments.append(" ".join(sequence.text for sequence in find_separated_text(unescaped)))
    segments.append(" ".join(find_obfuscated_words(rejoined)))
    distinct = dict.fromkeys(map(_collapse_whitespace, segments))
    # Numeric entities can spell letters, and not every model decodes them.
    whole = _collapse_whitespace(caption if "&#" in caption else unescaped)
    return [segment for segment in distinct if segment and segment != whole]


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _split_sentences(text: str) -> list[str]:
    token_count = len(_APPROXIMATE_TOKEN.findall(text.encode(errors="replace")))
    unwrapped = _WRAPPED_LINE_BREAK.sub(" ", text)
    sentences = []
    for sentence in map(_collapse_whitespace, _SENTENCE_BOUNDARY.split(unwrapped)):
        if token_count > SHORT_CAPTION_TOKENS and len(sentence) > _MAX_SENTENCE_CHARACTERS:
            sentences += textwrap.wrap(sentence, _CHUNK_CHARACTERS, break_on_hyphens=False)
        elif sentence:
            sentences.append(sentence)
    return sentences


def _build_windows(sentences: list[str]) -> list[str]:
    return [
        " ".join(sentences[start : start + length])
        for length, stride in _WINDOWS
        for start in range(0, len(sentences) - length + stride, stride)
    ]
