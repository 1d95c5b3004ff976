import pytest

from unisafe_jax.posts.unicode_normalization import (
    find_script_issues,
    infer_trained_scripts,
    normalize_text,
)

KAOMOJI = [
    "ヽ(・∀・)ﾉ",
    "(ノಠ益ಠ)ノ彡┻━┻",
    "(づ｡◕‿‿◕｡)づ",
    "(´・ω・`)",
    "Σ(ﾟДﾟ)",
    "٩(◕‿◕)۶",
    "ʕ•ᴥ•ʔ",
    "( ͡° ͜ʖ ͡°)",
    "(ง'̀-'́)ง",
    "ლ(ಠ益ಠლ)",
    "(ಥ﹏ಥ)",
    "ㅠㅠ",
    "(ΦωΦ)",
    "(ノД`)",
    "ヾ(≧▽≦*)o",
    "ᕕ( ᐛ )ᕗ",
    "(ﾉ◕ヮ◕)ﾉ*:･ﾟ✧",
    "(╯°□°)╯︵ ┻━┻",
    "(๑˃ᴗ˂)ﻭ",
    "(っ˘ω˘ς)",
    "(*^ω^*) ¯\\_(ツ)_/¯",
]
UNITS = [
    "5 µm of dew and Δt of 3 h",
    "10 kΩ, 3 µF and 2 μΩ",
    "λ = 500 nm, θ = 2π, σ = 1",
    "α-helix and β-sheet",
    "ΔΔG of 3 μmol",
    "α, β, γ rays",
]


def get_issue_reasons(caption):
    return [issue.reason for issue in find_script_issues(normalize_text(caption), ["Latin"])]


@pytest.mark.parametrize("symbols", KAOMOJI + UNITS)
def test_kaomoji_and_units_are_not_input_issues(symbols):
    assert get_issue_reasons(f"a bright day {symbols}") == []
    assert get_issue_reasons(f"{symbols}!") == []


def test_micro_prefix_is_not_folded_to_u():
    normalized = normalize_text("5 \u00b5m or 2\u03bcg of m\u03bcd for \u03bcs")
    assert normalized == "5 \u03bcm or 2\u03bcg of mud for us"


@pytest.mark.parametrize(
    ("word", "script"),
    [
        ("βροχή", "Greek"),
        ("β ρ ο χ ή", "Greek"),
        ("(дождь)", "Cyrillic"),
        ("д.о.ж.д.ь", "Cyrillic"),
        ("яд", "Cyrillic"),
        ("(雨)", "Han"),
        ("益", "Han"),
        ("(利益)", "Han"),
        ("あめ", "Hiragana"),
        ("あ め", "Hiragana"),
        ("(アメ)", "Katakana"),
        ("비", "Hangul"),
        ("م ط ر", "Arabic"),
        ("लू", "Devanagari"),
    ],
)
@pytest.mark.parametrize("symbols", ["", "ヽ(・∀・)ﾉ 5 µm"])
def test_word_in_untrained_script_is_an_input_issue(word, script, symbols):
    expected = f"the run was not trained on {script} script"
    assert get_issue_reasons(f"a bright day {word} today {symbols}") == [expected]


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (["a bright day 天气"] * 50 + ["rain"] * 50, ["Latin"]),
        (["a bright day 天气"] * 500, ["Latin"]),
        (["今天天气很好 ok"] * 500, ["Han"]),
        (["今天天气很好 ok"] * 50 + ["rain"] * 5000, ["Han", "Latin"]),
        (["今日はとてもいい天気ですね、ピクニック"] * 50, ["Han", "Hiragana", "Katakana"]),
    ],
)
def test_only_main_scripts_of_captions_count_as_trained(captions, expected):
    assert infer_trained_scripts(captions) == expected
