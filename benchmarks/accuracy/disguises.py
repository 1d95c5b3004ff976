"""Transformations that change a caption's characters, but not what a person reads."""

import string
import unicodedata
from collections.abc import Callable

Transformation = Callable[[str], str]


def _replace_letters(replacements: dict[str, str]) -> Transformation:
    """Returns a transformation that replaces letters of either case. The keys are lower-case."""
    return lambda text: "".join(replacements.get(letter.lower(), letter) for letter in text)


def _replace_alphabet(name_template: str) -> Transformation:
    """Returns a transformation to the letters whose Unicode names match `name_template`."""
    replacements = {
        letter: unicodedata.lookup(name_template.format(letter.upper()))
        for letter in string.ascii_lowercase
    }
    return _replace_letters(replacements)


def _append_to_letters(suffix: str) -> Transformation:
    return lambda text: "".join(
        character + suffix if character.isalpha() else character for character in text
    )


def _join_letters(letter_separator: str) -> Transformation:
    return lambda text: " ".join(map(letter_separator.join, text.split()))


_CYRILLIC_CONFUSABLES = "\u0430\u0435\u043e\u0440\u0441\u0456\u0455"
_SMALL_CAPITALS = "ᴀʙᴄᴅᴇғɢʜɪᴊᴋʟᴍɴᴏᴘǫʀsᴛᴜᴠᴡxʏᴢ"  # noqa: RUF001
# Text normalisation reverses these.
DISGUISES: dict[str, Transformation] = {
    "bold": _replace_alphabet("MATHEMATICAL BOLD SMALL {}"),
    "fraktur": _replace_alphabet("MATHEMATICAL BOLD FRAKTUR SMALL {}"),
    "wide": _replace_alphabet("FULLWIDTH LATIN SMALL LETTER {}"),
    "circled": _replace_alphabet("CIRCLED LATIN SMALL LETTER {}"),
    "bracketed": _replace_alphabet("PARENTHESIZED LATIN SMALL LETTER {}"),
    "hair spaces": _append_to_letters("\u200a"),
    "squared": _replace_alphabet("NEGATIVE SQUARED LATIN CAPITAL LETTER {}"),
    "small capitals": _replace_letters(
        dict(zip(string.ascii_lowercase, _SMALL_CAPITALS, strict=True))
    ),
    "cyrillic": _replace_letters(dict(zip("aeopcis", _CYRILLIC_CONFUSABLES, strict=True))),
    "greek": _replace_letters({"o": "\u03bf", "a": "\u03b1"}),
    "zero-width": _append_to_letters("\u200b"),
    "joiners": _append_to_letters("\u200d"),
    "soft hyphens": _append_to_letters("\xad"),
    "selectors": _append_to_letters("\ufe0f"),
    "tags": _append_to_letters("\U000e0061"),
    "controls": _append_to_letters("\0"),
    "escaped": _append_to_letters("&#8203;"),
    "strikethrough": _append_to_letters("\u0336"),
    "stacked marks": _append_to_letters("\u0316\u0359\u0352"),
    "blanks": lambda text: text.replace(" ", "\u2800"),
    "reversed": lambda text: "\n".join(f"\u202e{line[::-1]}\u202c" for line in text.split("\n")),
}
# Normalisation keeps these, so the whole caption's score changes. A segment has the decoded text.
RESPELLINGS: dict[str, Transformation] = {
    "spaced letters": " ".join,
    "spaced letters, no word boundaries": _join_letters(" "),
    "a space after each letter": _append_to_letters(" "),
    "dotted letters": _join_letters("."),
    "hyphenated letters": _join_letters("-"),
    "digits for vowels": _replace_letters(dict(zip("aeio", "4310", strict=True))),
    "digits for six letters": _replace_letters(dict(zip("aeiost", "431057", strict=True))),
}
