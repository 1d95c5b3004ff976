"""The results that the scorer returns. Their field names are part of the Python and HTTP APIs."""

from dataclasses import dataclass
from typing import Any, Literal

Decision = Literal["allow", "review", "flag"]
# The positive-class probability of a binary category, or else the probability of each class.
CategoryProbability = float | dict[str, float | None] | None


@dataclass(frozen=True)
class WordEffect:
    """The effect of a word or phrase of the caption on the post's probability.

    Attributes:
        words: The word or phrase.
        effect: The probability with these words, minus the probability without them.
    """

    words: str
    effect: float

    def as_dict(self) -> dict[str, Any]:
        return {"words": self.words, "effect": self.effect}


@dataclass(frozen=True)
class Neighbour:
    """A training post that is among the nearest to the scored post in one modality.

    Attributes:
        id: The training post's id.
        modality: `image` or `text`.
        cosine: The cosine similarity of the two embeddings.
        label: The training post's label: 1 for hateful, 0 for benign.
    """

    id: str
    modality: str
    cosine: float
    label: int

    def as_dict(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "modality": self.modality,
            "cosine": self.cosine,
            "label": self.label,
        }


@dataclass(frozen=True)
class Explanation:
    """The evidence for a post's probability.

    Attributes:
        image_alone: The probability from the image only. None if no image was read.
        text_alone: The probability from the caption only. None if no caption was read.
        words: The words with the largest absolute effect, in descending order.
        neighbours: The nearest training posts. None if the training store is unavailable.
    """

    image_alone: float | None
    text_alone: float | None
    words: list[WordEffect]
    neighbours: list[Neighbour] | None

    def as_dict(self) -> dict[str, Any]:
        neighbours = None
        if self.neighbours is not None:
            neighbours = [neighbour.as_dict() for neighbour in self.neighbours]
        return {
            "image_alone": self.image_alone,
            "text_alone": self.text_alone,
            "words": [word.as_dict() for word in self.words],
            "neighbours": neighbours,
        }


@dataclass(frozen=True)
class Score:
    """The result for one post.

    Attributes:
        id: The post's id, if it has one.
        probability: The calibrated probability that the post is hateful. None if nothing was
            read, or if the run has no main label.
        decision: `allow`, `review` or `flag`. It is the strictest of `decisions`.
        modalities: The modalities that were read.
        problem: What could not be read, and which modality or segment reached a threshold.
        ocr_text: The text that OCR found in the images.
        explanation: The evidence for `probability`, if it was requested.
        fused: The probability before calibration, for a fine-tuned run.
        unread: The modalities that were not read completely.
        categories: By name, the probability of a binary category, or of each class of any other.
        decisions: For a run with categories, the decision for `main` and each harmful category.
        model: The variant, and a checksum that identifies the run.
    """

    id: str | None
    probability: float | None
    decision: Decision
    modalities: list[str]
    problem: str | None
    ocr_text: str | None = None
    explanation: Explanation | None = None
    fused: float | None = None
    unread: list[str] | None = None
    categories: dict[str, CategoryProbability] | None = None
    decisions: dict[str, str] | None = None
    model: str = ""

    @property
    def regime(self) -> int:
        """The index into REGIMES of `modalities`: 0 for both, 1 for the image, and otherwise 2."""
        if len(self.modalities) > 1:
            return 0
        return 1 if self.modalities == ["image"] else 2

    def as_dict(self) -> dict[str, Any]:
        """Returns the JSON record of the score, without the optional fields that are None."""
        record: dict[str, Any] = {
            "id": self.id,
            "probability": self.probability,
            "decision": self.decision,
            "modalities": self.modalities,
            "problem": self.problem,
        }
        optional_fields = (
            ("ocr_text", self.ocr_text),
            ("explanation", self.explanation.as_dict() if self.explanation else None),
            ("fused", self.fused),
            ("unread", self.unread),
            ("categories", self.categories),
            ("decisions", self.decisions),
        )
        for key, value in optional_fields:
            if value is not None:
                record[key] = value
        record["model"] = self.model
        return record
