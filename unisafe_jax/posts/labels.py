"""Parses the cells of a label column: words, fractions of raters, and lists of votes."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.posts.table import get_row_location, normalize_column_name, parse_list_cell

HARM_WORDS = ("hate", "hateful", "hate_speech", "harmful", "offensive", "toxic", "misogynous")
POSITIVE_WORDS = {"1", "true", "yes", *HARM_WORDS}
_NEGATIVE_WORDS = {"0", "false", "no", "benign", "safe", "harmless"} | {
    prefix + harm for prefix in ("no_", "not_", "non_", "not", "non") for harm in HARM_WORDS
}
UNLABELLED_WORDS = ("", "-1", "na", "n/a", "nan", "null", "unlabelled", "unlabeled")
_BOOLEAN_WORDS = {"0", "1", "true", "false"}
_LABEL_NAMES = {1: "positive", 0: "negative", None: "unlabelled"}

_NUMBER = re.compile(r"(?P<value>-?\d*[.,]?\d+(?:e[+-]?\d+)?)_?(?P<percent>%?)")
_MAX_NUMBER_CHARACTERS = 39
_MAX_LISTED_WORDS = 8
_MAX_LISTED_LOCATIONS = 3


def normalize_label(label: str) -> str:
    """Returns a label's canonical form: `no_hate` for `No Hate`, `1` for `1.0`, `0.5` for `50%`."""
    word = normalize_column_name(label).removesuffix(".")
    if len(word) > _MAX_NUMBER_CHARACTERS:
        return word
    # Normalization has replaced the sign of a negative exponent with an underscore.
    number = _NUMBER.fullmatch(word.replace("e_", "e-"))
    if not number:
        return word
    value = float(number["value"].replace(",", "."))
    if number["percent"]:
        value /= 100
    return f"{value:.15g}"


def is_label_word(name: str) -> bool:
    """Returns whether `name` is a positive or a negative label by default."""
    word = normalize_label(name)
    return word in POSITIVE_WORDS or word in _NEGATIVE_WORDS


def decode_class_labels(
    record: dict[str, Any], class_names: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Replaces the indices in Hugging Face `ClassLabel` columns with the class names.

    The order of such a column's classes is arbitrary, so the index 1 need not mean hateful.

    Args:
        record: One row. An index of -1 becomes None.
        class_names: The class names of each `ClassLabel` column.
    """
    columns = class_names.keys() & record
    return record | {name: _decode_class_index(record[name], class_names[name]) for name in columns}


def _decode_class_index(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, list):
        return [_decode_class_index(item, names) for item in value]
    if not isinstance(value, int):
        return value
    return names[value] if value >= 0 else None


class LabelParser:
    """Parses the label column of one table.

    Call `record_cell` for each row, and then `validate_column`.

    Args:
        positive_labels: The value of --positive_labels. It replaces the default positive words.
        negative_labels: The value of --negative_labels. It extends the default negative words.

    Attributes:
        label_by_word: 1, 0 or None (unlabelled) for each known result of `normalize_label`.
    """

    def __init__(self, positive_labels: Sequence[str], negative_labels: Sequence[str]) -> None:
        self.label_by_word = _build_label_vocabulary(positive_labels, negative_labels)
        self._parse_cached_label = lru_cache(10_000)(self.parse_label)
        # Keyed by the results of `parse_label`.
        self._result_counts: Counter[tuple[int | None, str]] = Counter()
        self._unknown_word_locations: dict[str, list[str]] = defaultdict(list)
        self._are_all_lists_one_hot = True
        self._has_mixed_votes = False

    def parse_label(self, cell: str) -> tuple[int | None, str]:
        """Parses a word, a fraction of raters, or a list of votes. A tie is positive.

        Returns:
            The label (1, 0 or None), and the cell's description for `format_summary`.

        Raises:
            KeyError: With the unknown word as its argument.
        """
        words = [normalize_label(str(item)) for item in parse_list_cell(cell) if item is not None]
        if self._is_vote_list(words):
            return self._aggregate_votes(words)
        word = words[0] if words else ""
        if word not in self.label_by_word and _NUMBER.fullmatch(word) and 0 < float(word) < 1:
            if float(word) >= 0.5:
                return 1, "fractions of at least 0.5"
            return 0, "fractions below 0.5"
        return self.label_by_word[word], _describe_word(word)

    def record_cell(self, cell: str, origin: str) -> int | None:
        """Returns a cell's label, and records it for `validate_column` and `format_summary`.

        An unknown word gives None here, so that `validate_column` can list several at once.
        """
        try:
            label, description = self._parse_cached_label(cell)
        except KeyError as error:
            self._record_unknown_word(error.args[0], origin)
            return None
        self._result_counts[label, description] += 1
        return label

    def validate_column(self, column_description: str) -> None:
        """Raises a UserError if the recorded cells have an unknown word or an ambiguous encoding.

        Args:
            column_description: The table and column, which start the message.
        """
        if self._unknown_word_locations:
            raise UserError(
                f"{column_description} has unknown labels:\n  {self._format_unknown_words()}\n"
                "Correct them, or list them in --positive_labels and --negative_labels."
            )
        if self._are_all_lists_one_hot and self._has_mixed_votes:
            raise UserError(
                f"{column_description} has lists with at most one 1 each, which may be votes or "
                "one-hot classes. Give each post one label, or its fraction of positive votes."
            )
        labels = {label for label, _ in self._result_counts}
        has_unlabelled_minus_one = (None, _describe_word("-1")) in self._result_counts
        if has_unlabelled_minus_one and labels == {None, 1}:
            raise UserError(
                f"{column_description} has -1 and positive labels, but no negative label. If -1 "
                "means benign, pass --negative_labels=-1. If it means unlabelled, leave those "
                "cells empty."
            )

    def format_summary(self) -> str:
        """Returns the count and cell values of each label, as in `3 positive ('hateful')`."""
        summaries = []
        for label, label_name in _LABEL_NAMES.items():
            counts = {
                description: count
                for (cell_label, description), count in self._result_counts.items()
                if cell_label == label
            }
            if counts:
                summaries.append(f"{sum(counts.values()):,} {label_name} ({format_list(counts)})")
        return ", ".join(summaries)

    def _is_vote_list(self, words: list[str]) -> bool:
        if len(words) == 2:
            # HarMeme writes [label, target], and the target is not a vote.
            return words[1] in self.label_by_word or bool(_NUMBER.fullmatch(words[1]))
        return len(words) > 2

    def _aggregate_votes(self, words: list[str]) -> tuple[int | None, str]:
        votes = [vote for word in words if (vote := self.label_by_word[word]) is not None]
        positive_count = sum(votes)
        if positive_count > 1 or not _BOOLEAN_WORDS.issuperset(words):
            self._are_all_lists_one_hot = False
        if 0 < positive_count < len(votes):
            self._has_mixed_votes = True
        if not votes:
            return None, "no votes"
        return int(2 * positive_count >= len(votes)), "votes"

    def _record_unknown_word(self, word: str, origin: str) -> None:
        # One word more than the limit is kept, to show that the list is truncated.
        is_full = len(self._unknown_word_locations) > _MAX_LISTED_WORDS
        if is_full and word not in self._unknown_word_locations:
            return
        locations = self._unknown_word_locations[word]
        if len(locations) < _MAX_LISTED_LOCATIONS:
            locations.append(get_row_location(origin))

    def _format_unknown_words(self) -> str:
        lines = [
            f"{_describe_word(word)} at {format_list(locations)}"
            for word, locations in self._unknown_word_locations.items()
        ]
        if len(lines) > _MAX_LISTED_WORDS:
            lines = [*lines[:_MAX_LISTED_WORDS], "and others"]
        return "\n  ".join(lines)


def _build_label_vocabulary(
    positive_labels: Sequence[str], negative_labels: Sequence[str]
) -> dict[str, int | None]:
    positive_words = set(map(normalize_label, positive_labels))
    vocabulary: dict[str, int | None] = dict.fromkeys(UNLABELLED_WORDS)
    vocabulary |= dict.fromkeys(_NEGATIVE_WORDS, 0)
    vocabulary |= dict.fromkeys(positive_words or POSITIVE_WORDS, 1)
    # 1 and true stay positive, unless the user's positive labels invert or renumber the classes.
    if not positive_words & _NEGATIVE_WORDS and not any(map(str.isdigit, positive_words)):
        vocabulary |= {"1": 1, "true": 1}
    vocabulary |= dict.fromkeys(map(normalize_label, negative_labels), 0)
    return vocabulary


def _describe_word(word: str) -> str:
    return quote_truncated(word.replace("_", " ")) if word else "empty cells"
