"""Splits captions into windows of tokens that each fit a text tower's context."""

import itertools
import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from unisafe_jax.posts.embedding_result import UNKNOWN_CHARACTERS_ISSUE, EmbeddingResult, InputIssue
from unisafe_jax.posts.limits import MAX_CAPTION_TOKENS, SHORT_CAPTION_TOKENS
from unisafe_jax.posts.unicode_normalization import find_obfuscated_words

_MAX_CACHED_WORDS = 100_000
# Byte-pair encoding takes quadratic time in the length of a word, and WordPiece replaces a long
# word with the unknown token.
_DEFAULT_MAX_WORD_LENGTH = 500
# Up to 500 characters, ending at a word boundary if there is one. Tokens are counted span by
# span, so that counting stops at the limit.
_SPAN = re.compile(r".{1,500}(?!\S)|.{1,500}", re.DOTALL)
_WORD_END = re.compile(r"\S\s")
# A window ends at a word boundary if one is within this many characters of the ideal position.
_MAX_BOUNDARY_DISTANCE = 30
_TRUNCATED = InputIssue("text", f"only its first {MAX_CAPTION_TOKENS:,} tokens were read")


class TokenWindows(NamedTuple):
    """The W windows of N captions.

    Attributes:
        tokens: (W, context length).
        caption_indices: (W,), the caption that each window belongs to.
        weights: (W,), each window's weight in its caption's mean.
        results: For each of the N captions, its result without the vector.
    """

    tokens: torch.Tensor
    caption_indices: torch.Tensor
    weights: torch.Tensor
    results: list[EmbeddingResult]


class _CaptionCleaner:
    """OpenCLIP's text cleaning, which then splits special-token strings and overlong words."""

    def __init__(self, tokenizer: Any) -> None:
        self._clean_fn = getattr(tokenizer, "clean_fn", None) or str
        special_tokens = [
            tokenizer.decode([token_id], stop_at_eos=False)
            for token_id in tokenizer.all_special_ids
        ]
        special_pattern = "|".join(re.escape(token) for token in special_tokens if token)
        self._special_token = re.compile(special_pattern or "$^", re.IGNORECASE)

        hf_tokenizer = getattr(tokenizer, "tokenizer", None)
        subword_model = getattr(getattr(hf_tokenizer, "backend_tokenizer", None), "model", None)
        max_length = getattr(subword_model, "max_input_chars_per_word", _DEFAULT_MAX_WORD_LENGTH)
        self._overlong_word = re.compile(rf"(?<!\S)\S{{{max_length + 1},}}")
        self._word_piece = re.compile(f".{{1,{max_length}}}")

    def __call__(self, text: str) -> str:
        # The cost of cleaning is mostly per line, and it treats these line breaks as spaces.
        if text.isascii() and "&" not in text:
            text = text.replace("\n", " ")
        # Cleaning comes first, because it turns &lt;end_of_text&gt; into the special token.
        text = self._clean_text(text)
        text = self._special_token.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)
        return self._overlong_word.sub(
            lambda match: " ".join(self._word_piece.findall(match[0])), text
        )

    def _clean_text(self, text: str) -> str:
        try:
            return self._clean_fn(text)
        except ValueError:
            # html.unescape rejects an entity of over 4,300 digits. ftfy can assemble one from
            # nested escapes, so the input cannot be checked first. No span is that long.
            return " ".join(map(self._clean_fn, _SPAN.findall(text)))


class CaptionTokenizer:
    """A thread-safe tokenizer that reads special-token strings in a caption as plain text.

    Args:
        tokenizer: Any OpenCLIP tokenizer. Its `clean_fn` is replaced.
        long_text: `windows` splits a caption that exceeds the context, and `truncate` drops its
            end.
    """

    def __init__(self, tokenizer: Any, long_text: str) -> None:
        self._tokenizer = tokenizer
        self._uses_windows = long_text == "windows"
        self._lock = threading.Lock()
        special_token_count = len(tokenizer.encode("", add_special_tokens=True))
        self._window_capacity = tokenizer.context_length - special_token_count
        self._max_short_tokens = min(self._window_capacity, SHORT_CAPTION_TOKENS)
        self._unknown_token_id = _find_unknown_token_id(tokenizer)
        tokenizer.clean_fn = _CaptionCleaner(tokenizer)

    def __call__(self, captions: Sequence[str]) -> TokenWindows:
        """Tokenizes the first `MAX_CAPTION_TOKENS` tokens of each caption."""
        with self._lock_tokenizer():
            prefixes = [self._truncate_caption(caption) for caption in captions]
            windows = [
                (index, text, weight)
                for index, (prefix, token_count) in enumerate(prefixes)
                for text, weight in self._split_into_windows(prefix, token_count)
            ]
            caption_indices, texts, weights = zip(*windows, strict=True)
            tokens = self._tokenizer(list(texts))

        indices_with_unknown_tokens = set()
        if self._unknown_token_id is not None:
            has_unknown_token = (tokens == self._unknown_token_id).any(1).tolist()
            indices_with_unknown_tokens = set(
                itertools.compress(caption_indices, has_unknown_token)
            )
        results = []
        for index, caption in enumerate(captions):
            prefix, token_count = prefixes[index]
            issues = []
            if len(prefix) < len(caption):
                issues.append(_TRUNCATED)
            if index in indices_with_unknown_tokens:
                issues.append(UNKNOWN_CHARACTERS_ISSUE)
            has_segments = token_count > self._max_short_tokens or bool(
                find_obfuscated_words(caption)
            )
            results.append(EmbeddingResult(issues=issues, has_segments=has_segments))
        return TokenWindows(
            tokens, torch.tensor(caption_indices), torch.tensor(weights).float(), results
        )

    def count_tokens(self, caption: str) -> int:
        """Returns an upper bound on the number of the caption's tokens that are encoded."""
        with self._lock_tokenizer():
            _, token_count = self._truncate_caption(caption)
        return token_count

    @contextmanager
    def _lock_tokenizer(self) -> Iterator[None]:
        """Holds the lock, and afterwards bounds the word cache, which OpenCLIP never clears."""
        with self._lock:
            yield
            if len(getattr(self._tokenizer, "cache", ())) > _MAX_CACHED_WORDS:
                self._tokenizer.cache.clear()

    def _truncate_caption(self, caption: str) -> tuple[str, int]:
        """Returns the prefix that is within `MAX_CAPTION_TOKENS`, and its token count.

        A short ASCII caption is not tokenized: its length is returned as an upper bound.
        """
        if caption.isascii() and len(caption) <= self._max_short_tokens:
            return caption, len(caption)
        token_count = 0
        for span in _SPAN.finditer(caption):
            span_token_count = len(self._tokenizer.encode(span[0]))
            if token_count + span_token_count > MAX_CAPTION_TOKENS:
                return caption[: span.start()], token_count
            token_count += span_token_count
        return caption, token_count

    def _split_into_windows(self, text: str, token_count: int) -> list[tuple[str, int]]:
        """Bisects `text` into windows of similar length, and returns each with its weight."""
        if not self._uses_windows:
            return [(text, 1)]
        if token_count <= self._window_capacity or len(text) == 1:
            return [(text, max(token_count, 1))]
        window_count = math.ceil(token_count / self._window_capacity)
        ideal_position = max(1, len(text) * (window_count // 2) // window_count)
        position = _find_nearest_word_boundary(text, ideal_position)
        windows = []
        for half in (text[:position].strip(), text[position:].strip()):
            if half:
                windows += self._split_into_windows(half, len(self._tokenizer.encode(half)))
        return windows


def _find_unknown_token_id(tokenizer: Any) -> int | None:
    """Returns None if there is no unknown token, or it is also the start, end or padding token."""
    token_id = getattr(getattr(tokenizer, "tokenizer", None), "unk_token_id", None)
    return None if token_id in tokenizer("")[0].tolist() else token_id


def _find_nearest_word_boundary(text: str, position: int) -> int:
    """Returns `position` itself if no word boundary is close to it."""
    boundaries = [
        match.end()
        for match in _WORD_END.finditer(text)
        if abs(match.end() - position) < _MAX_BOUNDARY_DISTANCE and match.end() < len(text)
    ]
    return min(boundaries, key=lambda boundary: abs(boundary - position), default=position)
