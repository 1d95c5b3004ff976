"""The results of embedding a post's images or caption, and of running OCR on its images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

import numpy as np

type IssueKind = Literal["unreadable", "skipped", "misread", "unavailable"]


class IssueCode(Enum):
    """Identifies an input issue independently of its message."""

    UNKNOWN_CHARACTERS = auto()


class InputIssue(NamedTuple):
    """The reason why some of a post was not read.

    Attributes:
        modality: `image` or `text`.
        reason: A description that contains none of the post's content.
        kind: One of:
            `unreadable`: a missing or corrupt image, or a modality that the model does not read.
                The user can choose to ignore these.
            `skipped`: content that was not encoded, such as content past a limit.
            `misread`: content that was encoded, but whose embedding is not meaningful.
            `unavailable`: a check could not run without the encoder, the OCR engine or a stored
                post's source. This kind is never stored.
        code: Identifies an issue that the program handles specially. It is not stored.
    """

    modality: str
    reason: str
    kind: IssueKind = "skipped"
    code: IssueCode | None = None

    def __str__(self) -> str:
        return f"{self.modality}: {self.reason}"


# A caption keeps this issue only if every text encoder reports it.
UNKNOWN_CHARACTERS_ISSUE = InputIssue(
    "text",
    "it has letters or signs that no encoder of the run knows",
    code=IssueCode.UNKNOWN_CHARACTERS,
)
# Stores contain no codes. If a reason is reworded, its earlier wording must stay in this mapping.
_CODES_BY_STORED_REASON = {UNKNOWN_CHARACTERS_ISSUE.reason: IssueCode.UNKNOWN_CHARACTERS}


def parse_stored_issue(modality: str, reason: str, kind: IssueKind) -> InputIssue:
    """Returns the issue that has these stored fields, with its code restored."""
    return InputIssue(modality, reason, kind, _CODES_BY_STORED_REASON.get(reason))


def has_issue_code(issues: Sequence[InputIssue], code: IssueCode) -> bool:
    """Returns whether any of `issues` has `code`."""
    return any(issue.code is code for issue in issues)


@dataclass(frozen=True)
class EmbeddingResult:
    """The embedding of one modality of a post.

    Attributes:
        vector: The embedding (D,) of the whole input, or None if nothing was read.
        issues: What was not read.
        has_segments: Whether `vector` averages several segments, such as frames or windows of
            tokens, so that a harmful one can be diluted.
        segments: By name, the embeddings (D,) of segments that only the embedder can identify.
    """

    vector: np.ndarray | None = None
    issues: Sequence[InputIssue] = ()
    has_segments: bool = False
    segments: Mapping[str, np.ndarray] = field(default_factory=dict)


class OcrResult(NamedTuple):
    """The result of OCR on a post's images.

    Attributes:
        text: The recognized text, or None.
        issues: What OCR could not read.
    """

    text: str | None = None
    issues: Sequence[InputIssue] = ()
