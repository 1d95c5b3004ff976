import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.accuracy.disguises import DISGUISES
from unisafe_jax.posts.caption_segments import get_caption_segments
from unisafe_jax.posts.unicode_normalization import (
    find_obfuscated_words,
    find_script_issues,
    infer_trained_scripts,
    normalize_text,
)

WORDS = st.lists(st.from_regex(r"[a-z]{1,8}", fullmatch=True), max_size=6).map(" ".join)


@pytest.mark.parametrize("name", DISGUISES)
@given(WORDS)
def test_obfuscation_is_reversed(name, words):
    text = f"dreary {words}"
    assert normalize_text(DISGUISES[name](text)).lower() == text


@pytest.mark.parametrize(
    "text",
    [
        "какая сегодня погода",
        "ok, это сор",
        "आज मौसम ख़राब है, क्\u200dष",
        "الطَقْس سيئ",
        "می\u200cخواهم",
        "τι καιρός",
        "今天下雨。Python很好",
        "café, Straße, Łódź, việt, ẹ́, øl, \u0131l\u0131k",
        "👨\u200d👩\u200d👧 ❤\ufe0f 1\ufe0f\u20e3 #\ufe0f\u20e3 🇩🇪 👍🏽",
        "rain &amp; sun",
        "🈵 ㊗\ufe0f",
    ],
)
def test_natural_text_is_unchanged(text):
    assert normalize_text(text) == text


@pytest.mark.parametrize("words", ["sóákéd", "ṣọạḳẹḍ", "🇸🇴🇦🇰🇪🇩", "ѕоаkеd"])
def test_ascii_form_of_obfuscated_words_is_a_segment(words):
    assert get_caption_segments(normalize_text(f"да, a lovely day {words}"))[-1].lower() == "soaked"


def test_few_accents_or_a_flag_are_not_obfuscation():
    assert not find_obfuscated_words("un café très agréable 🇫🇷 какая погода")


def test_latin_confusables_in_a_russian_word_fold_to_cyrillic():
    assert normalize_text("плохая пoгoда сегодня") == "плохая погода сегодня"


@given(st.text())
def test_normalized_text_has_no_invisible_characters(text):
    normalized = normalize_text(text)
    normalized.encode()
    assert not set(normalized) & set("\0\x1b\u200b\u202e\xad\ufeff")


@pytest.mark.parametrize(
    ("caption", "kinds"),
    [
        ("rain ☔ 2024", []),
        ("so be it ¯\\_(ツ)_/¯", []),
        ("well ಠ_ಠ", []),
        ("a lovely day 雨", ["skipped"]),
        ("a lovely day д о ж д ь", ["skipped"]),
        ("a lovely day ⠗⠁⠊⠝", ["skipped"]),
        ("дождь ok", ["misread"]),
    ],
)
def test_untrained_script_is_an_input_issue(caption, kinds):
    assert [issue.kind for issue in find_script_issues(caption, ["Latin"])] == kinds


def test_rare_script_does_not_count_as_trained():
    assert infer_trained_scripts(["rain"] * 99 + ["дождь"]) == ["Latin"]
    assert infer_trained_scripts(["rain"] * 90 + ["дождь"] * 10 + [None]) == ["Cyrillic", "Latin"]
    assert infer_trained_scripts(["дождь"]) == ["Cyrillic"]
