"""No caption makes normalisation, segmentation, cleaning or tokenization raise."""

import html

import open_clip
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from encode.captions import CaptionTokenizer
from unisafe_jax.id4fusion.text_preprocessing import clean_caption, extract_dropped_words
from unisafe_jax.posts.caption_segments import get_caption_segments
from unisafe_jax.posts.html_entities import unescape_html
from unisafe_jax.posts.limits import MAX_CAPTION_TOKENS
from unisafe_jax.posts.unicode_normalization import as_caption, find_script_issues, normalize_text

ENTITY_PREFIXES = ["&#", "&#x", "&amp;#", "&amp;amp;amp;amp;#", "＆＃", "&\u200b#", "&#38;#35;"]
FRAGMENTS = [*ENTITY_PREFIXES, "9" * 4301, "0" * 30, "a b c ", "h4t", "\u202e", "\ud83d", "Ã©"]
FRAGMENTS += [*"; .\n'\u0301ヽΔд雨🇩", "<end_of_text>"]
CAPTIONS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=12).map("".join)


@pytest.fixture(scope="module")
def tokenizer():
    return CaptionTokenizer(open_clip.get_tokenizer("ViT-B-16"), "windows")


@pytest.mark.parametrize("prefix", ENTITY_PREFIXES)
@pytest.mark.parametrize("long_text", ["windows", "truncate"])
def test_long_entity_is_tokenized(tokenizer, monkeypatch, prefix, long_text):
    monkeypatch.setattr(tokenizer, "_uses_windows", long_text == "windows")
    caption = f"hi {prefix}{'9' * 4301};"
    assert as_caption(caption) == caption
    assert len(tokenizer([caption, normalize_text(caption)]).results) == 2


def test_leading_zeros_in_an_entity_are_decoded():
    assert unescape_html(normalize_text(f"r&#{'0' * 5000}97;in")) == "rain"


@given(st.from_regex(r"(&(amp;)?#[xX]?0{0,12}[0-9a-f]{0,12};? ?){1,3}", fullmatch=True))
def test_unescape_html_matches_standard_library(text):
    assert unescape_html(text) == html.unescape(html.unescape(text))


@settings(max_examples=150, derandomize=True)
@given(CAPTIONS)
def test_text_processing_has_bounded_output(text):
    caption = normalize_text(text)
    segments = get_caption_segments(caption)
    assert len(set(segments)) == len(segments)
    # At most 3 decodings, each whole and in windows that cover it 5 times.
    assert sum(map(len, segments)) <= 25 * len(caption.encode())
    assert len(find_script_issues(caption, ["Latin"])) <= 2
    assert (clean_caption(caption) + extract_dropped_words(caption)).isascii()


@settings(max_examples=30, derandomize=True)
@given(CAPTIONS)
def test_tokenizer_has_bounded_output(tokenizer, text):
    caption = as_caption(normalize_text(text)) or "a"
    assert tokenizer.count_tokens(caption) <= MAX_CAPTION_TOKENS
    assert 1 <= len(tokenizer([caption]).tokens) <= MAX_CAPTION_TOKENS // 25
