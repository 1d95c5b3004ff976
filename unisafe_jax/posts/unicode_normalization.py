"""Removes Unicode obfuscation from captions, and detects the scripts that they are written in."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache

import disarm
import regex

from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.html_entities import shorten_numeric_entities, unescape_html
from unisafe_jax.posts.obfuscation import has_lost_word_boundaries, rejoin_letters

LATIN = "Latin"
_REGEX_FLAGS = regex.VERBOSE | regex.VERSION1
_PRINTABLE_ASCII = regex.compile(r"[\t\n\r -~]*")
# The text after a right-to-left override is displayed in reverse order.
_RIGHT_TO_LEFT_OVERRIDE = regex.compile(r"\u202e([^\u202c\n]*)")
# A regional indicator that is not part of a flag emoji, or a parenthesized letter.
_ENCLOSED_LETTER = regex.compile(
    r"(?<!\p{RI})\p{RI}(?!\p{RI})|[\u249c-\u24b5\U0001f110-\U0001f129]"
)
# These are displayed as a space.
_BLANK_CHARACTER = regex.compile(r"[\u2800\u3164\uffa0\x0b\x0c\x1c-\x1f\x85]")
# An invisible character. The group `meaningful` matches those that must be kept.
_INVISIBLE = regex.compile(
    r"""(?P<meaningful>
        (?<=[[\p{L}\p{M}]--[\p{Latin}\p{Cyrillic}\p{Greek}\p{Han}\p{Common}\p{Inherited}]])
            [\u200c\u200d]                                      # Spelling, as in Persian or Hindi.
      | (?<=\p{Extended_Pictographic}) \ufe0f                   # An emoji's colour form.
      | (?<=[0-9\#*]) \ufe0f (?=\u20e3)                         # A keycap.
      | (?<=[\p{Extended_Pictographic}\p{Emoji_Modifier}\ufe0f]) \u200d
            (?=\p{Extended_Pictographic})                       # Joined emoji.
      | (?<=\U0001f3f4) [\U000e0061-\U000e007a]{5} \U000e007f   # A region's flag.
    ) | [[\p{Default_Ignorable_Code_Point}\p{Cc}\p{Cs}\u200a\ufff9-\ufffc]--[\t\n\r]]""",
    _REGEX_FLAGS,
)
# NFKC applies to all but spacing accents and Japanese emoji, whose compatibility forms are worse.
_NFKC_RUN = regex.compile(r"[^\p{Modifier_Symbol}[\p{Emoji}&&[\u3200-\U0001f2ff]]]+", _REGEX_FLAGS)
_STRIKES_AND_UNDERLINES = regex.compile(r"[\u0305\u0332-\u0338\u033f\u035c-\u0362\u20d0-\u20e2]")
# After NFC, no Latin orthography leaves more than one tone mark on a letter.
_STACKED_MARKS = regex.compile(
    r"([[\p{Latin}\p{P}\s]--[\#*]]) (?![\u0300-\u0304](?!\p{M})) \p{M}+", _REGEX_FLAGS
)
_WORD = regex.compile(r"[\p{L}\p{M}\U0001f150-\U0001f189]+")
_LETTER = regex.compile(r"[[\p{L}\p{Braille}]--[\p{Common}\p{Inherited}]]", _REGEX_FLAGS)
# These are written without spaces, so an adjacent Latin letter is no sign of a mixed-script word.
_UNSPACED_SCRIPTS = {"Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar"}
# Unicode added small capitals for F and Q late, so text generators substitute these two letters.
_SMALL_CAPITAL_SUBSTITUTES = str.maketrans("ғǫ", "fq")
# After a number, mu is the prefix of a unit, not a confusable of u.
_MICRO_UNIT = regex.compile(r"(?<=[0-9] ?)\u03bc(?:[mglsLAVFWHJNTM]|Pa|Sv|mol)\b")
# Every letter of a natural Latin alphabet has its capital before this code point.
_IPA_EXTENSIONS_START = "\u0250"
# At most this many letters are more likely flag emoji, or a short word of another language.
_MAX_INCIDENTAL_LETTERS = 4

# A script counts as trained if it is a main script of this many captions, or of this fraction.
_MIN_TRAINED_CAPTIONS = 50
_MIN_TRAINED_FRACTION = 0.05
# Japanese and Korean mix these within a sentence.
_CJK_SCRIPTS = ("Han", "Hiragana", "Katakana", "Hangul")
_PUNCTUATION_OR_NUMBER = regex.compile(r"[\p{P}\p{S}\p{N}]")
# One of these can be a word: a Han character, a Hangul syllable, or a letter with a vowel sign.
_SYLLABLE = regex.compile(r"[\p{Han}\uac00-\ud7a3]|\p{L}(?=[\p{M}--\p{Inherited}])", _REGEX_FLAGS)
_SYMBOL_LETTERS = regex.compile(
    r"""[\u309d\u309e\u30fd\u30fe]                        # Kana iteration marks: a kaomoji's arms.
      | (?<![\p{Han}\s]|^) [益皿艸彡] (?!\p{Han})         # A kaomoji's mouth or motion lines.
      | \b \u03b1\u03b2\u03b3 \u03b4? \b                  # An enumeration: alpha, beta, gamma.""",
    _REGEX_FLAGS,
)
_NON_LATIN_SEPARATOR = regex.compile(
    r"(?<=[\p{L}--\p{Latin}])[ .\-]++(?=[\p{L}--\p{Latin}])", _REGEX_FLAGS
)
# More distinct isolated letters of one script than this count as a word, not as symbols.
_MAX_SYMBOLS = 3
_MAX_GREEK_SYMBOLS = 5
_MAX_UNIT_LETTERS = 3


def normalize_text(text: str) -> str:
    """Rewrites obfuscated characters as the letters that a reader sees.

    It removes invisible characters, strikethroughs and stacked marks, applies right-to-left
    overrides, and folds enclosed letters, compatibility forms and confusables. Natural spelling,
    accents and emoji are preserved.
    """
    # Encoders decode HTML entities, so an entity could hide an obfuscated character.
    unescaped = unescape_html(text)
    if _PRINTABLE_ASCII.fullmatch(unescaped):
        return shorten_numeric_entities(text)
    text = _RIGHT_TO_LEFT_OVERRIDE.sub(lambda match: _reverse_text(match[1]), unescaped)
    text = _ENCLOSED_LETTER.sub(lambda match: _get_enclosed_letter(match[0]), text)
    text = _BLANK_CHARACTER.sub(" ", text)
    text = _INVISIBLE.sub(r"\g<meaningful>", text)
    text = _STRIKES_AND_UNDERLINES.sub("", text)
    text = _NFKC_RUN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    text = unicodedata.normalize("NFC", _fold_confusables(text))
    return _STACKED_MARKS.sub(lambda match: _get_base_character(match[1]), text)


def _reverse_text(text: str) -> str:
    """Reverses the characters, and keeps each combining mark after its base character."""
    return "".join(reversed(regex.findall(r"(?s).\p{M}*", text)))


def _get_enclosed_letter(character: str) -> str:
    """Returns the letter that ends a Unicode name such as PARENTHESIZED LATIN SMALL LETTER A."""
    return unicodedata.name(character)[-1]


def _get_base_character(character: str) -> str:
    return unicodedata.normalize("NFD", character)[0]


def _fold_confusables(text: str) -> str:
    """Replaces confusable letters (UTS 39) in the words that appear to be obfuscated.

    Folding every word would corrupt natural text, as most Cyrillic letters have a Latin confusable.
    """
    if any("SMALL CAPITAL" in unicodedata.name(letter, "") for letter in set(text)):
        text = text.translate(_SMALL_CAPITAL_SUBSTITUTES)
    replacements = _build_word_replacements(_WORD.findall(text))

    def replace_word(match: regex.Match[str]) -> str:
        if match[0] not in replacements or _MICRO_UNIT.match(text, match.start()):
            return match[0]
        return replacements[match[0]]

    return _WORD.sub(replace_word, text)


def _build_word_replacements(words: Iterable[str]) -> dict[str, str]:
    """Returns the single-script form of each obfuscated word among one text's `words`."""
    script_counts = {word: _count_scripts(word) for word in words}
    latin_word_counts = [counts for counts in script_counts.values() if LATIN in counts]
    non_latin_words = {
        word for word, counts in script_counts.items() if counts and LATIN not in counts
    }
    # A word that cannot be folded to ASCII shows that the text really uses another script.
    has_natural_non_latin = not all(_fold_to_latin(word).isascii() for word in non_latin_words)
    has_mixed_script_word = any(len(counts) > 1 for counts in latin_word_counts)
    # Among Latin words, a single Cyrillic letter stands for a word such as the article `a`.
    has_only_single_letters = bool(latin_word_counts) and all(
        script_counts[word] == {"Cyrillic": 1} for word in non_latin_words
    )
    should_fold_non_latin = not has_natural_non_latin and (
        has_mixed_script_word or has_only_single_letters
    )

    replacements = {}
    for word, counts in script_counts.items():
        if word.isascii() or (word in non_latin_words and not should_fold_non_latin):
            continue
        if has_natural_non_latin and counts["Cyrillic"] >= counts[LATIN] > 0:
            folded = disarm.normalize_confusables(word, target_script="cyrillic")
        else:
            folded = _fold_to_latin(word)
        if len(_count_scripts(folded)) == 1:
            replacements[word] = folded
    return replacements


def _fold_to_latin(word: str) -> str:
    return "".join(map(_get_latin_confusable, word))


@cache
def _get_latin_confusable(letter: str) -> str:
    """Returns the Latin letters that `letter` imitates, or else `letter`."""
    script = _get_script(letter)
    # Natural alphabets, such as Danish, are preserved. Small capital R passes that test by chance.
    is_natural_latin = script == LATIN and letter.upper() < _IPA_EXTENSIONS_START and letter != "ʀ"
    if is_natural_latin or script in _UNSPACED_SCRIPTS:
        return letter
    confusable = disarm.normalize_confusables(letter)
    return confusable if confusable.isalpha() else letter


@cache
def _get_script(character: str) -> str | None:
    """Returns the name of a letter's script, or None if `character` is not a letter of one."""
    if not _LETTER.match(character):
        return None
    # The default completes the reason "the run was not trained on an unknown script".
    return next((script.value for script in disarm.detect_scripts(character)), "an unknown")


def _count_scripts(text: str) -> Counter[str]:
    """Returns the number of letters that `text` has in each script."""
    return Counter(filter(None, map(_get_script, text)))


def find_obfuscated_words(caption: str) -> list[str]:
    """Finds the words that consist largely of accented letters, flag emoji or confusable symbols.

    Such a word may also be natural spelling, so `normalize_text` leaves it in the caption.

    Args:
        caption: Text that `normalize_text` has normalized.

    Returns:
        The ASCII form of each such word. The list is empty if they total at most four letters.
    """
    if caption.isascii():
        return []
    ascii_words = []
    for word in caption.split():
        scripts = _count_scripts(word)
        if scripts and LATIN not in scripts:
            continue
        substitute_count = sum(
            not character.isascii() and _fold_to_ascii(character).isalpha() for character in word
        )
        if substitute_count >= max(2, len(word) / 3):
            ascii_words.append("".join(map(_fold_to_ascii, word)))
    return ascii_words if sum(map(len, ascii_words)) > _MAX_INCIDENTAL_LETTERS else []


@cache
def _fold_to_ascii(character: str) -> str:
    """Returns the ASCII text that `character` resembles, or "" if there is none."""
    if regex.match(r"\p{RI}", character):
        return _get_enclosed_letter(character)
    base = _get_base_character(character)
    confusable = base if base.isascii() else disarm.normalize_confusables(base)
    return confusable if confusable.isascii() else ""


def count_letters_by_script(caption: str) -> Counter[str]:
    """Counts a normalized caption's letters by script, except symbols as in kaomoji and units.

    As a shortcut, an ASCII caption with any letter counts all of its characters as Latin.
    """
    if caption.isascii():
        return Counter({LATIN: len(caption)} if regex.search("[A-Za-z]", caption) else {})
    counts = _count_scripts(caption)
    if not counts[LATIN] and not _PUNCTUATION_OR_NUMBER.search(caption):
        return counts
    word_scripts = _find_word_scripts(caption)
    return Counter({script: count for script, count in counts.items() if script in word_scripts})


def _find_word_scripts(caption: str) -> set[str]:
    """Returns the scripts whose letters may spell a word in the caption, and always Latin."""
    text = _SYMBOL_LETTERS.sub(" ", rejoin_letters(caption))
    text = _NON_LATIN_SEPARATOR.sub("", text)
    scripts = {LATIN, *_count_scripts("".join(_SYLLABLE.findall(text)))}
    for word in set(_WORD.findall(text)):
        for script, count in _count_distinct_letters(word).items():
            # A Greek unit or variable can have two letters, such as a micro-ohm.
            is_unit = script == "Greek" and count == 2 and len(word) <= _MAX_UNIT_LETTERS
            if count > 1 and not is_unit:
                scripts.add(script)
    # Many distinct isolated letters may be a word with separators that `rejoin_letters` misses.
    for script, count in _count_distinct_letters(text).items():
        if count > (_MAX_GREEK_SYMBOLS if script == "Greek" else _MAX_SYMBOLS):
            scripts.add(script)
    return scripts


def _count_distinct_letters(text: str) -> Counter[str]:
    return _count_scripts("".join(set(text)))


def infer_trained_scripts(captions: Iterable[str | None]) -> list[str]:
    """Returns the scripts in which enough of these captions are written for a model to learn them.

    A caption counts only for its main scripts. Without any, the result is Latin.
    """
    main_scripts = [_find_main_scripts(normalize_text(caption)) for caption in captions if caption]
    caption_counts = Counter(script for scripts in main_scripts for script in scripts)
    min_count = min(_MIN_TRAINED_CAPTIONS, _MIN_TRAINED_FRACTION * len(main_scripts))
    trained = [script for script, count in caption_counts.items() if count >= min_count]
    return sorted(trained) or [LATIN]


def _find_main_scripts(caption: str) -> list[str]:
    """Returns the scripts whose writing system has at least half of the caption's letters."""
    counts = count_letters_by_script(caption)
    cjk_count = sum(counts[script] for script in _CJK_SCRIPTS)
    return [
        script
        for script, count in counts.items()
        if 2 * (cjk_count if script in _CJK_SCRIPTS else count) >= counts.total()
    ]


def find_script_issues(caption: str, trained: Collection[str]) -> list[InputIssue]:
    """Finds the text of a caption that a model cannot read.

    Args:
        caption: Text that `normalize_text` has normalized.
        trained: The scripts that the model was trained on.

    Returns:
        An issue for words in other scripts, which is `misread` if they have most of the letters,
        and an issue for separated letters without word boundaries.
    """
    issues = []
    counts = count_letters_by_script(caption)
    if untrained_scripts := sorted(counts.keys() - trained):
        reason = f"the run was not trained on {' or '.join(untrained_scripts)} script"
        is_majority = 2 * sum(counts[script] for script in untrained_scripts) > counts.total()
        issues.append(InputIssue("text", reason, "misread" if is_majority else "skipped"))
    if has_lost_word_boundaries(unescape_html(caption)):
        reason = "it has separated letters whose word boundaries are unknown"
        issues.append(InputIssue("text", reason))
    return issues


def as_caption(text: str | None) -> str | None:
    """Returns `text` stripped of outer whitespace, or None if it is blank after normalization."""
    text = (text or "").strip()
    return None if is_blank(normalize_text(text)) else text


def is_blank(normalized_text: str) -> bool:
    """Returns whether a result of `normalize_text` is only whitespace once entities are decoded."""
    return not unescape_html(normalized_text).strip()
