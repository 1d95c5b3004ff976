"""The settings that determine an embedding. A store records them, and a run copies them.

A `modality` argument is 0 for images and 1 for captions.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.checksums import hash_model
from unisafe_jax.settings import Settings, define_flag

# OpenCLIP's prefixes for a model in a local directory, and for one on the Hugging Face Hub.
LOCAL_DIRECTORY_PREFIX = "local-dir:"
HUB_PREFIX = "hf-hub:"
_MIN_IMAGE_SIZE = 32


@dataclass(frozen=True)
class Backbone:
    """A frozen model: an OpenCLIP model, which encodes images and text, or a text model.

    Attributes:
        name: An OpenCLIP architecture, or a prefix followed by a directory or a Hub repository.
        tag: OpenCLIP's name for the pretrained weights, if `name` is an architecture.
        reads_images: False for a text model.
        width: The length of its vectors. 0 until the model is resolved.
        checksum: A digest of its files. Empty until the model is resolved.
        revision: Its commit on the Hub. Empty until the model is resolved.
    """

    name: str = "ViT-B-16-quickgelu"
    tag: str = "openai"
    reads_images: bool = True
    width: int = 0
    checksum: str = ""
    revision: str = ""

    def __str__(self) -> str:
        return f"{self.location}:{self.tag}" if self.tag else self.location

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        """Parses the result of `to_json`. An absent key takes its default value."""
        values = _apply_defaults(entry, cls().to_json())
        return cls(
            name=values["name"],
            tag=values["tag"],
            reads_images=values["reads_images"],
            width=values["width"],
            checksum=values["checksum"],
            revision=values["revision"],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form, whose keys must not change."""
        return {
            "name": self.name,
            "tag": self.tag,
            "reads_images": self.reads_images,
            "width": self.width,
            "checksum": self.checksum,
            "revision": self.revision,
        }

    @property
    def location(self) -> str:
        """The architecture, directory or repository: `name` without its prefix."""
        return self.name.removeprefix(LOCAL_DIRECTORY_PREFIX).removeprefix(HUB_PREFIX)

    def can_encode(self, modality: int) -> bool:
        """Returns whether this model encodes `modality`. Every model encodes captions."""
        return modality == 1 or self.reads_images

    def is_same_as(self, other: Backbone) -> bool:
        """Compares checksums if both are known, and otherwise names.

        Checksums come first because a directory can move, and a name can pass to another model.
        """
        if self.checksum and other.checksum:
            return self.checksum == other.checksum
        return (self.name, self.tag) == (other.name, other.tag)

    def matches_name(self, name: str) -> bool:
        """Returns whether a user's `name`, which can be abbreviated, refers to this model."""
        aliases = [str(self), self.name, self.location, Path(self.location).name]
        aliases += [alias.removesuffix("-quickgelu") for alias in aliases]
        if name.rstrip("/").casefold() in map(str.casefold, aliases):
            return True
        return self.name == f"{LOCAL_DIRECTORY_PREFIX}{Path(name).resolve()}"


@dataclass(frozen=True)
class EncoderSettings(Settings):
    """The backbones, whose unit vectors are concatenated, and the preprocessing of their inputs.

    The backbones that encode images come first, so each has the same columns in both modalities.
    """

    backbones: tuple[Backbone, ...] = (Backbone(),)
    resize: str = define_flag(
        "squash",
        "How to make images square. native uses each model's training transform.",
        choices=("squash", "crop", "pad", "native"),
    )
    image_size: int = define_flag(
        0,
        "The side length at which to encode images, from 32 to 1024 pixels. 0 uses each model's "
        "training size.",
        low=0,
        high=1024,
    )
    long_text: str = define_flag(
        "windows",
        "How to encode a caption that exceeds a model's context length.",
        choices=("windows", "truncate"),
    )
    int8: bool = define_flag(
        False, "Encode images in int8 on an x86 CPU, which is faster and slightly less accurate."
    )
    ocr: bool = define_flag(
        False, "Use OCR to get a caption for each image that has none. Needs Python 3.14."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.image_size < _MIN_IMAGE_SIZE:
            raise UserError(
                f"--image_size={self.image_size} is too small. Use at least {_MIN_IMAGE_SIZE}, "
                "or 0 for each model's training size."
            )

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        """Parses a manifest's `encoder` entry. An absent key takes its default value.

        Format 1, and the documented manifest of a bare store, name a single model with the keys
        `encoder`, `pretrained` and `checksum`, and have no `backbones`.

        Raises:
            KeyError: If `entry` has an unknown key.
            TypeError: If it is not a JSON object.
        """
        defaults = cls().to_json()
        if "backbones" in entry:
            values = _apply_defaults(entry, defaults)
            backbones = tuple(map(Backbone.from_json, values["backbones"]))
        else:
            defaults |= {"encoder": Backbone.name, "pretrained": Backbone.tag, "checksum": ""}
            values = _apply_defaults(entry, defaults)
            backbones = (
                Backbone(values["encoder"], values["pretrained"], checksum=values["checksum"]),
            )
        return cls(
            backbones=backbones,
            resize=values["resize"],
            image_size=values["image_size"],
            long_text=values["long_text"],
            int8=values["int8"],
            ocr=values["ocr"],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form. Job fingerprints hash it, so its keys must not change."""
        backbones = tuple(backbone.to_json() for backbone in self.backbones)
        return {"backbones": backbones, **self.get_preprocessing_flags(), "ocr": self.ocr}

    def get_preprocessing_flags(self) -> dict[str, Any]:
        """Returns the preprocessing flags, by name. These names are stored and hashed.

        --ocr is omitted, since it only supplies captions and does not change how they are encoded.
        """
        return {
            "resize": self.resize,
            "image_size": self.image_size,
            "long_text": self.long_text,
            "int8": self.int8,
        }

    def get_backbones_for_modality(self, modality: int) -> list[Backbone]:
        """Returns the backbones that encode `modality`, in column order."""
        return [backbone for backbone in self.backbones if backbone.can_encode(modality)]

    def get_widths(self, modality: int) -> list[int]:
        """Returns the width of each backbone that encodes `modality`."""
        return [backbone.width for backbone in self.get_backbones_for_modality(modality)]

    def get_columns(self, backbone: Backbone) -> slice:
        """Returns the columns of one of `backbones` in a concatenated vector."""
        start = sum(self.get_widths(1)[: self.backbones.index(backbone)])
        return slice(start, start + backbone.width)

    def find_matching_backbone(self, backbone: Backbone) -> Backbone | None:
        """Returns the one of `backbones` that is the same model as `backbone`, if any."""
        return next(filter(backbone.is_same_as, self.backbones), None)

    def find_backbones_by_name(self, names: Sequence[str]) -> tuple[Backbone, ...]:
        """Returns the backbones that the values of --encoders refer to, in column order.

        Raises:
            UserError: If a name matches no backbone, or several.
        """
        for name in names:
            if sum(backbone.matches_name(name) for backbone in self.backbones) != 1:
                raise UserError(
                    f"--encoders={name} does not name one of the store's encoders: "
                    f"{format_list(self.backbones)}."
                )
        return tuple(
            backbone for backbone in self.backbones if any(map(backbone.matches_name, names))
        )

    def with_model_directories(self, directories: Sequence[Path]) -> Self:
        """Returns settings that load backbones from `directories`, matched by checksum.

        Raises:
            UserError: If a directory does not exist, or holds none of `backbones`.
        """
        for directory in directories:
            if not directory.is_dir():
                raise UserError(f"--encoder={directory}: there is no such directory.")
        directory_by_checksum = {hash_model(directory): directory for directory in directories}
        matches = [directory_by_checksum.get(backbone.checksum) for backbone in self.backbones]
        for directory in directories:
            if directory not in matches:
                raise UserError(
                    f"The model in {directory} is not the one that made these embeddings. "
                    f"--encoder must name a copy of one of: {format_list(self.backbones)}."
                )
        backbones = tuple(
            replace(backbone, name=f"{LOCAL_DIRECTORY_PREFIX}{match}") if match else backbone
            for backbone, match in zip(self.backbones, matches, strict=True)
        )
        return replace(self, backbones=backbones)

    def describe_differences(self, other: EncoderSettings) -> list[str]:
        """Describes why embeddings made with `other` cannot replace those of these settings.

        Returns:
            Phrases that complete `the store was made with ...`. Empty if they are compatible.
        """
        phrases = []
        for backbone in self.backbones:
            if other.find_matching_backbone(backbone):
                continue
            if str(backbone) in map(str, other.backbones):
                phrases.append(f"another version of {backbone}")
            else:
                phrases.append(f"encoder {format_list(other.backbones)}, not {backbone}")
        for actual_flag, expected_flag in self.find_differing_flags(other):
            phrases.append(f"{actual_flag}, not {expected_flag}")
        return phrases

    def find_differing_flags(self, other: EncoderSettings) -> list[tuple[str, str]]:
        """Returns each preprocessing flag that differs, as arguments for `other` and for `self`."""
        other_values = other.get_preprocessing_flags()
        return [
            (_format_flag(name, other_values[name]), _format_flag(name, value))
            for name, value in self.get_preprocessing_flags().items()
            if value != other_values[name]
        ]


def _apply_defaults(entry: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Fills in absent keys. Raises KeyError for an unknown key, which is probably misspelled."""
    values = defaults | entry
    if unknown_keys := values.keys() - defaults.keys():
        raise KeyError(min(unknown_keys))
    return values


def _format_flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    return f"--{name}={value}"
