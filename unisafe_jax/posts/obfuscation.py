"""Decodes words whose letters are separated (`t o d a y`) or replaced by digits (`t0d4y`)."""

import string
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import regex

# A cased letter or a number with no alphanumeric neighbour, other than the end of a contraction.
_CHARACTER = r"(?<![\p{L}\p{M}\p{N}]|\p{L}{2}['\u2019])(?:\p{LC}\p{M}*+|\p{N}++)(?![\p{L}\p{N}])"
_SEPARATOR = r"[^\p{L}\p{N}]++"
_SEQUENCE = regex.compile(rf"{_CHARACTER}(?:{_SEPARATOR}{_CHARACTER}){{2,}}")
_SEPARATOR_SPLITTER = regex.compile(r"([^\p{L}\p{M}\p{N}][^\p{L}\p{N}]*)")
_LETTER_RUN = regex.compile(r"\p{L}+")
_APOSTROPHES = ("'", "\u2019")
# A sequence with more letters than an acronym needs plausible word boundaries.
_MAX_ACRONYM_LETTERS = 6
# A sequence of so few distinct letters, such as `x o x o` or `o(^o^)o`, is decoration.
_MAX_PATTERN_LETTERS = 2
_MAX_WORD_LETTERS = 20
_MIN_MEAN_WORD_LETTERS = 2
_MAX_MEAN_WORD_LETTERS = 10

_SUBSTITUTES = "0134578@$269"
# The digit 1 stands for either i or l.
_LETTER_TABLES = [str.maketrans(_SUBSTITUTES, f"o{letter}eastbaszgg") for letter in "il"]
_TOKEN = regex.compile(r"[\p{L}0-9@$]+")
_SUBSTITUTED_WORD = regex.compile(
    r"\p{L}[0-9@$]++\p{L}|^[013457$]{1,2}\p{L}{3}|\p{L}{3}[013457$]{1,2}$"
)
# At the edge of a word, 2, 6 and 9 are usually part of a number, as in covid19.
_SUBSTITUTE_RUN = regex.compile(r"(?<=\p{L})[0-9@$]++(?=\p{L})|(?<![0-9@$])[0134578@$]++(?![0-9])")
# Above this fraction of substituted words, tokens such as `15` and `4n` are decoded too.
_MIN_SUBSTITUTED_FRACTION = 0.25


class SeparatedText(NamedTuple):
    """The characters `caption[start:end]`, and their `text` without the letter separators."""

    start: int
    end: int
    text: str


def find_separated_text(caption: str) -> Iterator[SeparatedText]:
    """Yields each sequence of single letters in a caption, rejoined.

    The most frequent separator of a sequence divides letters. Any other divides words.
    """
    for match in _SEQUENCE.finditer(caption):
        tokens = _SEPARATOR_SPLITTER.split(match[0])
        separators = tokens[1::2]
        letter_count = sum(map(str.isalpha, match[0]))
        is_regular = any(first == second for first, second in pairwise(separators))
        if letter_count < 3 or not (is_regular or letter_count > _MAX_ACRONYM_LETTERS):
            continue
        counts = Counter(separators)
        letter_separator = max(counts, key=lambda separator: (counts[separator], -len(separator)))
        tokens[1::2] = [_rewrite_separator(separator, letter_separator) for separator in separators]
        yield SeparatedText(match.start(), match.end(), "".join(tokens))


def _rewrite_separator(separator: str, letter_separator: str) -> str:
    if separator == letter_separator:
        return ""
    punctuation = separator.replace(letter_separator, "").strip(" ")
    return punctuation if punctuation in _APOSTROPHES else f"{punctuation} "


def rejoin_letters(caption: str) -> str:
    """Returns the caption with each sequence of separated letters rejoined."""
    pieces = []
    offset = 0
    for sequence in find_separated_text(caption):
        pieces += [caption[offset : sequence.start], sequence.text]
        offset = sequence.end
    return "".join([*pieces, caption[offset:]])


def has_lost_word_boundaries(caption: str) -> bool:
    """Returns whether the caption has separated letters that cannot be divided into words."""
    for sequence in find_separated_text(caption):
        words = _LETTER_RUN.findall(sequence.text)
        letters = "".join(words).lower()
        if len(letters) <= _MAX_ACRONYM_LETTERS or letters in string.ascii_lowercase:
            continue
        if len(set(letters)) <= _MAX_PATTERN_LETTERS:
            continue
        mean_length = len(letters) / len(words)
        if len(words) == 1 or max(map(len, words)) > _MAX_WORD_LETTERS:
            return True
        if not _MIN_MEAN_WORD_LETTERS <= mean_length <= _MAX_MEAN_WORD_LETTERS:
            return True
    return False


def decode_digits(caption: str) -> list[str]:
    """Replaces the digits, `@` and `$` that stand for letters.

    Returns:
        The distinct decodings: none if no word has such a character, and two if a `1` is decoded,
        which stands for `i` or `l`.
    """
    tokens = _TOKEN.findall(caption)
    substituted = list(filter(_SUBSTITUTED_WORD.search, tokens))
    if not substituted:
        return []
    is_pervasive = len(substituted) > _MIN_SUBSTITUTED_FRACTION * len(tokens)
    selected = set(tokens if is_pervasive else substituted)

    def decode_caption(table: dict[int, int]) -> str:
        decoded = {
            token: _SUBSTITUTE_RUN.sub(lambda run: run[0].translate(table), token)
            for token in selected
        }
        return _TOKEN.sub(lambda token: decoded.get(token[0], token[0]), caption)

    return list(dict.fromkeys(map(decode_caption, _LETTER_TABLES)))
