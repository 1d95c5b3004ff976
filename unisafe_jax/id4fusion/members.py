"""The descriptions of an ensemble's members, and the layout of a fine-tuned run's directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from unisafe_jax.posts.item import MODALITIES

# The run's subdirectory that has a directory for each member.
MEMBERS_DIRECTORY = "members"
# The name of the run of --join, as a variant and as a directory in MEMBERS.
JOINED_RUN = "joined_run"
# The run's subdirectory that is a store of the members' probabilities.
PROBABILITY_STORE = "outputs"

# For each epoch, its `seconds`, its `train_loss` and the binary metrics on the dev split.
History = list[dict[str, float]]


class MemberSpec(NamedTuple):
    """A member that is yet to be trained. `MemberRecord` documents the fields."""

    name: str
    model: str
    modality: str


@dataclass(frozen=True)
class MemberRecord:
    """A trained member.

    Attributes:
        name: The name of its directory and of its variant, such as `text.roberta-base`.
        model: The Hugging Face name or the directory of the pretrained model.
        modality: `image` or `text`.
        learning_rate: The learning rate that it trained with.
        selected_epoch: The epoch whose weights were saved, counted from 1.
        history: The metrics of each epoch.
        checksum: The checksum of its model files.
    """

    name: str
    model: str
    modality: str
    learning_rate: float
    selected_epoch: int
    history: History
    checksum: str

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Reads the result of `to_json`."""
        return cls(
            name=stored["name"],
            model=stored["model"],
            modality=stored["modality"],
            learning_rate=stored["learning_rate"],
            selected_epoch=stored["kept_epoch"],
            history=stored["history"],
            checksum=stored["checksum"],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the member's entry in a manifest. The keys are part of the run format."""
        return {
            "name": self.name,
            "model": self.model,
            "modality": self.modality,
            "learning_rate": self.learning_rate,
            "kept_epoch": self.selected_epoch,
            "history": self.history,
            "checksum": self.checksum,
        }


def group_names_by_modality(members: Sequence[MemberRecord]) -> dict[str, list[str]]:
    """Returns the member names for image and for text, in the order of the feature columns."""
    return {
        modality: [member.name for member in members if member.modality == modality]
        for modality in MODALITIES
    }
