"""OpenAI's moderation protocol: converts its requests to posts, and scores to its responses."""

import binascii
import re
import uuid
from typing import Annotated, Any, Literal

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field

from unisafe_jax.posts.item import Item
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.serving.results import Score
from unisafe_jax.store.categories import MAIN_LABEL_NAME

_MAIN_LABEL_FIELD = "hate"
# The protocol's category fields, and the input types that it permits for each.
_INPUT_TYPES = {
    "harassment": ("text",),
    "harassment/threatening": ("text",),
    "hate": ("text",),
    "hate/threatening": ("text",),
    "illicit": ("text",),
    "illicit/violent": ("text",),
    "self-harm": ("image", "text"),
    "self-harm/instructions": ("image", "text"),
    "self-harm/intent": ("image", "text"),
    "sexual": ("image", "text"),
    "sexual/minors": ("text",),
    "violence": ("image", "text"),
    "violence/graphic": ("image", "text"),
}
# A run's category fills the field of the same name, in which `_` can replace `/`.
_FIELDS_BY_CATEGORY = {
    normalize_column_name(spelling): field
    for field in _INPUT_TYPES
    for spelling in (field, field.replace("/", "_"))
}
_DATA_URL_PREFIX = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


# Unknown fields are forbidden because they could hold content, which would not be scored.
class TextPart(BaseModel, extra="forbid"):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(description="A base64 data URL. The service never fetches a URL.")


class ImagePart(BaseModel, extra="forbid"):
    type: Literal["image_url"]
    image_url: ImageUrl


InputPart = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class ModerationRequest(BaseModel, extra="forbid"):
    """A string is one post. A list of strings is one post each. A list of parts is one post."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "what a lovely day"}]})

    # Without fail_fast, a body with a million invalid entries would create a million errors.
    input: (
        str
        | Annotated[list[str], Field(min_length=1, fail_fast=True)]
        | Annotated[list[InputPart], Field(min_length=1, max_length=64, fail_fast=True)]
    )
    model: str | None = Field(None, description="Ignored: the service has one model.")

    def to_items(self, max_items: int) -> list[Item]:
        """Returns the first `max_items` posts of the request."""
        entries = [self.input] if isinstance(self.input, str) else self.input
        if isinstance(entries[0], str):
            return [Item(text=str(text)) for text in entries[:max_items]]
        urls = [part.image_url.url for part in entries if isinstance(part, ImagePart)]
        text = "\n".join(part.text for part in entries if isinstance(part, TextPart))
        return [Item(list(map(decode_data_url, urls)), text)]


def decode_data_url(url: str) -> bytes:
    """Returns the content of a base64 data URL. Any other string raises status 400."""
    prefix = _DATA_URL_PREFIX.match(url)
    if not prefix:
        raise HTTPException(
            400,
            "This service never fetches a URL or opens a path. Send the image as an upload, "
            "or as data:image/png;base64,...",
        )
    payload = "".join(url[prefix.end() :].split())
    try:
        return binascii.a2b_base64(payload, strict_mode=True)
    except ValueError:
        raise HTTPException(400, "The image's data URL is not valid base64.") from None


def build_moderation_response(scores: list[Score], model_name: str) -> dict[str, Any]:
    """Returns the response body, with one result for each score."""
    results = [_build_result(score) for score in scores]
    return {"id": f"modr-{uuid.uuid4().hex}", "model": model_name, "results": results}


def _build_result(score: Score) -> dict[str, Any]:
    # The protocol has only two outcomes, so a post that needs review is reported as flagged.
    is_flagged = score.decision != "allow"
    decisions: dict[str, str] = {MAIN_LABEL_NAME: score.decision}
    if score.decisions is not None:
        decisions = score.decisions
    # The protocol permits no null, so fields that the run does not predict get false and 0.
    field_flags = dict.fromkeys(_INPUT_TYPES, False)
    field_scores = dict.fromkeys(_INPUT_TYPES, 0.0)
    field_input_types: dict[str, list[str]] = {field: [] for field in _INPUT_TYPES}
    for field, (task_name, probability) in _map_fields_to_tasks(score, decisions).items():
        field_scores[field] = 0.5 if probability is None else probability
        if task_name in decisions:
            field_flags[field] = decisions[task_name] != "allow"
        else:
            # This category is not harmful. Clients block a post if any field is true, so it may
            # be true only for a post that is flagged anyway.
            field_flags[field] = is_flagged and field_scores[field] > 0.5
        field_input_types[field] = [
            modality for modality in score.modalities if modality in _INPUT_TYPES[field]
        ]
    return {
        "flagged": is_flagged,
        "categories": field_flags,
        "category_scores": field_scores,
        "category_applied_input_types": field_input_types,
        "unisafe": score.as_dict(),
    }


def _map_fields_to_tasks(
    score: Score, decisions: dict[str, str]
) -> dict[str, tuple[str, float | None]]:
    """Returns, by protocol field, the name and probability of the binary task that fills it."""
    tasks = {}
    if MAIN_LABEL_NAME in decisions:
        tasks[_MAIN_LABEL_FIELD] = (MAIN_LABEL_NAME, score.probability)
    for name, value in (score.categories or {}).items():
        if name in _FIELDS_BY_CATEGORY and not isinstance(value, dict):
            tasks.setdefault(_FIELDS_BY_CATEGORY[name], (name, value))
    return tasks
