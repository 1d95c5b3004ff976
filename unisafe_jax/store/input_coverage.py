"""Finds the content of a post that a model cannot read."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.unicode_normalization import find_script_issues, normalize_text
from unisafe_jax.store.encoding_metadata import get_encoding_metadata


class InputCoverage(NamedTuple):
    """The inputs that a model was trained on.

    Attributes:
        modalities: Whether it reads images, and whether it reads captions.
        scripts: The Unicode scripts of its training captions.
    """

    modalities: Sequence[bool]
    scripts: Collection[str]

    def find_modality_issues(self, present: Sequence[bool]) -> list[InputIssue]:
        """Returns an issue for each modality that is `present` (2,) and that the model ignores."""
        return [
            InputIssue(name, "this model does not read it", "unreadable")
            for name, is_present, is_read in zip(MODALITIES, present, self.modalities, strict=True)
            if is_present and not is_read
        ]

    def find_stored_post_issues(
        self, record: dict[str, Any], present: Sequence[bool]
    ) -> list[InputIssue]:
        """Returns every issue that scoring the raw form of a stored post would report.

        Args:
            record: The post's line of posts.jsonl.
            present: Whether (2,) it has an image vector and a text vector.
        """
        issues = self.find_modality_issues(present)
        for modality in MODALITIES:
            issues += get_encoding_metadata(record, modality).issues
        if record["text"] and self.modalities[1]:
            issues += find_script_issues(normalize_text(record["text"]), self.scripts)
        return issues
