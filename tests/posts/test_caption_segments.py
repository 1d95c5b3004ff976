import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.accuracy.disguises import RESPELLINGS
from unisafe_jax.posts.caption_segments import get_caption_segments
from unisafe_jax.posts.unicode_normalization import find_script_issues

SENTENCE = "today is soaked and miserable"
FILLER = "What a lovely time. So bright and warm."
WORDS = st.lists(st.from_regex(r"[a-z]{3,9}", fullmatch=True), min_size=2, max_size=6)


@pytest.mark.parametrize(
    "caption",
    [
        "",
        "today: soaked and miserable.",
        "Dr. Lee met Mrs. Cho at 5 p.m. on St. Mark's Square, e.g. for 2.5 hours",
        "it's a 5G phone, and I'm a covid19 nurse",
        "rain &amp; sun",
        "WALKING TO THE\nPARK WITH MY\nDOG\n",
        "we walked along the river " * 6,
    ],
)
def test_single_sentence_has_no_segments(caption):
    assert get_caption_segments(caption) == []


@pytest.mark.parametrize(
    "template",
    [f"{FILLER}\n{{}}\n{FILLER}", "a lovely time\n{}\nso bright", "{}\r\nso very bright"],
)
def test_line_of_short_caption_is_a_segment(template):
    assert SENTENCE in get_caption_segments(template.format(SENTENCE))


def test_sentence_of_short_caption_is_a_segment():
    assert f"{SENTENCE}!" in get_caption_segments(f"{FILLER} {SENTENCE}! {FILLER}")


@pytest.mark.parametrize(
    ("letter_separator", "word_separator"),
    [(" ", "  "), (" ", "   "), (".", " "), ("-", " "), ("_", " "), (" - ", " "), ("☀", " ")],
)
@settings(max_examples=15)
@given(WORDS)
def test_separated_letters_are_rejoined(letter_separator, word_separator, words):
    caption = word_separator.join(map(letter_separator.join, words))
    assert get_caption_segments(caption) == [" ".join(words)]
    assert find_script_issues(caption, ["Latin"]) == []


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        (" ".join("today: don't go"), "today: don't go"),
        (f"{FILLER} and s.o.a.k.e.d too", "soaked"),
        ("s&#32;o&#32;a&#32;k", "soak"),
        ("&#115;oaked", "soaked"),
        ("5 0 a k 3 d   4 g 4 i n", "soaked again"),
        (RESPELLINGS["digits for six letters"]("today is a soaked day"), "today is a soaked day"),
        ("a mi5erab1e day in the year 2020", "a miserable day in the year 2020"),
        ("$o@ked by c0v1d19", "soaked by covid19"),
    ],
)
def test_decoded_text_is_a_segment(caption, expected):
    assert expected in get_caption_segments(caption)


@pytest.mark.parametrize(
    "caption",
    [
        *(separator.join(SENTENCE.replace(" ", "")) for separator in " .-\n"),
        f"{FILLER} i a m s o a k e d",
        "t.o-d_a y,i*s.s-o_a k,e*d",
    ],
)
def test_lost_word_boundaries_are_an_input_issue(caption):
    (issue,) = find_script_issues(caption, ["Latin"])
    assert issue.kind == "skipped"
    assert "word boundaries" in issue.reason


@pytest.mark.parametrize(
    "text", ["U.S.A.", "5G", "covid19", "A B C", "U.N.E.S.C.O.", "A B C D E F G", "1 2 3 4 5 6 7 8"]
)
def test_abbreviations_are_not_input_issues(text):
    assert find_script_issues(f"as simple as {text} today", ["Latin"]) == []


@pytest.mark.parametrize("text", ["o(^o^)o o(^o^)o o(^o^)o", "x x x x x x x x", "x o x o x o x o"])
def test_repeated_letters_are_not_input_issues(text):
    assert find_script_issues(f"see you soon {text}", ["Latin"]) == []


@given(st.lists(st.sampled_from(["sun", "雨" * 70, ".", "。", "!", " ", " ", "\n"]), max_size=200))
def test_segments_are_short_and_cover_the_caption(pieces):
    caption = "".join(pieces)
    segments = get_caption_segments(caption) or [caption.strip()]
    assert set("".join(segments)) - {" ", "\n"} == set(caption) - {" ", "\n"}
    assert all(len(segment) < 404 for segment in segments)
