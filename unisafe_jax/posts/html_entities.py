"""Decodes HTML entities of any length."""

import html
import re

# 8 significant digits exceed the last code point in either base, so further ones change nothing.
_MAX_DIGITS = 8
_LONG_ENTITY = re.compile(r"(&#)([0-9]{9,})|(&#[xX])([0-9a-fA-F]{9,})")


def shorten_numeric_entities(text: str) -> str:
    """Rewrites each numeric entity with at most 8 digits, preserving the character it decodes to.

    `html.unescape` raises ValueError on a decimal entity of more than 4,300 digits.
    """

    def shorten_entity(match: re.Match[str]) -> str:
        prefix, digits = filter(None, match.groups())
        return prefix + (digits.lstrip("0")[:_MAX_DIGITS] or "0")

    return _LONG_ENTITY.sub(shorten_entity, text)


def unescape_html(text: str) -> str:
    """Decodes two levels of HTML escaping, as OpenCLIP's tokenizers do. Never raises."""
    for _ in range(2):
        text = html.unescape(shorten_numeric_entities(text))
    return text
