"""Warns about captions in a script, such as Cyrillic, that no backbone's tokenizer supports."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import regex

from encode.model_loading import load_tokenizer
from encode.model_resolution import resolve_model
from unisafe_jax.errors import format_list
from unisafe_jax.posts.unicode_normalization import LATIN, count_letters_by_script
from unisafe_jax.store.encoder_settings import Backbone

log = logging.getLogger(__name__)
_MAX_SAMPLED_CAPTIONS = 200
_MAX_SAMPLED_CHARACTERS = 200
_NON_LATIN_WORD = regex.compile(r"[[\p{L}\p{M}]--\p{Latin}]+", regex.V1)
# A tokenizer that supports a script has tokens for its words. Any other falls back to letters or
# bytes. In Han and Hangul a character is a whole syllable, so more tokens are normal.
_DEFAULT_MAX_TOKENS_PER_CHARACTER = 0.75
_MAX_TOKENS_PER_CHARACTER = {"Han": 1.4, "Hangul": 1.4}


def warn_about_unsupported_scripts(captions: Iterable[str], backbones: Sequence[Backbone]) -> None:
    """Logs a warning if the main script of any caption is supported by none of `backbones`."""
    caption_counts: Counter[str] = Counter()
    samples: dict[str, list[str]] = defaultdict(list)
    for caption in captions:
        if caption.isascii():
            continue
        for script, _ in count_letters_by_script(caption).most_common(1):
            caption_counts[script] += 1
            if caption_counts[script] <= _MAX_SAMPLED_CAPTIONS:
                samples[script].append(caption)

    unsupported_scripts = [script for script in samples if script != LATIN]
    for backbone in backbones:
        if not unsupported_scripts:
            break
        tokenizer = load_tokenizer(resolve_model(backbone))
        unsupported_scripts = [
            script
            for script in unsupported_scripts
            if not is_script_supported(tokenizer, script, samples[script])
        ]
    if unsupported_scripts:
        log.warning(
            "%s cannot read %s, so scores from that text will be close to chance. Export with "
            "--preset=multilingual.",
            format_list(backbones, separator=" and "),
            format_list(
                f"{script} script ({caption_counts[script]:,} of the captions)"
                for script in unsupported_scripts
            ),
        )


def is_script_supported(tokenizer: Any, script: str, captions: Sequence[str]) -> bool:
    """Returns whether the non-Latin words of `captions` take few tokens per character."""
    special_ids = set(tokenizer.all_special_ids)
    token_count = 0
    character_count = 0
    for caption in captions:
        for word in _NON_LATIN_WORD.findall(caption[:_MAX_SAMPLED_CHARACTERS]):
            tokens = tokenizer.encode(word)
            # An unknown word is a single special token, which must not count as efficient.
            token_count += 2 * len(word) if special_ids.intersection(tokens) else len(tokens)
            character_count += len(word)
    max_ratio = _MAX_TOKENS_PER_CHARACTER.get(script, _DEFAULT_MAX_TOKENS_PER_CHARACTER)
    return token_count <= max_ratio * character_count
