"""Records how each stored post was encoded, so that it gets the same decision as the raw post."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from unisafe_jax.posts.embedding_result import InputIssue, parse_stored_issue


class EncodingMetadata(NamedTuple):
    """How one modality of a post was encoded. posts.jsonl stores it under `notes`.

    Attributes:
        issues: The content that was not encoded.
        has_segments: Whether the vector is a mean over segments, such as frames or text windows.
        ocr_text: The text that OCR found, which can be empty. None if OCR did not run.
    """

    issues: Sequence[InputIssue] = ()
    has_segments: bool = False
    ocr_text: str | None = None

    def __or__(self, other: EncodingMetadata) -> EncodingMetadata:
        """Merges two records of the same content. The left `ocr_text` takes precedence."""
        issues = list(dict.fromkeys([*self.issues, *other.issues]))
        ocr_text = other.ocr_text if self.ocr_text is None else self.ocr_text
        return EncodingMetadata(issues, self.has_segments or other.has_segments, ocr_text)

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form. It omits default values, so it is empty for most posts."""
        entry: dict[str, Any] = {}
        if self.issues:
            entry["gaps"] = [
                {"modality": issue.modality, "reason": issue.reason, "kind": issue.kind}
                for issue in self.issues
            ]
        if self.has_segments:
            entry["has_parts"] = True
        if self.ocr_text is not None:
            entry["ocr_text"] = self.ocr_text
        return entry

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> EncodingMetadata:
        """Parses the stored form."""
        issues = [
            parse_stored_issue(issue["modality"], issue["reason"], issue.get("kind", "skipped"))
            for issue in entry.get("gaps", ())
        ]
        return cls(issues, entry.get("has_parts", False), entry.get("ocr_text"))


_DEFAULT_METADATA = EncodingMetadata()


def get_encoding_metadata(record: dict[str, Any], modality: str) -> EncodingMetadata:
    """Returns the metadata of `image` or `text` in a line of posts.jsonl."""
    entry = record.get("notes", {}).get(modality)
    return EncodingMetadata.from_json(entry) if entry else _DEFAULT_METADATA
