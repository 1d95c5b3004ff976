"""The flags of encoding. Importing this module does not import PyTorch."""

import re
from dataclasses import dataclass

from unisafe_jax.errors import UserError
from unisafe_jax.settings import Settings, define_flag
from unisafe_jax.store.encoder_settings import Backbone

# NAME:TAG. A single letter before the colon is a Windows drive.
_NAME_WITH_TAG = re.compile(r"(?!hf-hub:|local-dir:)(?P<name>[\w./-]{2,}):(?P<tag>[\w.-]+)")


@dataclass(frozen=True)
class BackboneOptions(Settings):
    """The flags that name the frozen models."""

    encoder: tuple[str, ...] = define_flag(
        (Backbone.name,), "OpenCLIP models, each as NAME, NAME:TAG, hf-hub:REPO or a directory."
    )
    pretrained: str = define_flag(
        Backbone.tag, "The OpenCLIP weights tag of each --encoder NAME that has no :TAG."
    )
    text_encoder: tuple[str, ...] = define_flag(
        (),
        "Hugging Face text models or directories that also encode the captions. Needs the text "
        "extra.",
    )

    @property
    def backbones(self) -> tuple[Backbone, ...]:
        """The unresolved backbones, with the OpenCLIP models first."""
        clip_backbones = [self._parse_clip_name(name) for name in self.encoder]
        text_backbones = [
            Backbone(name, tag="", reads_images=False)
            for name in self.text_encoder
            if name != "none"
        ]
        return (*clip_backbones, *text_backbones)

    def _parse_clip_name(self, name: str) -> Backbone:
        if match := _NAME_WITH_TAG.fullmatch(name):
            return Backbone(match["name"], match["tag"])
        return Backbone(name, self.pretrained)


@dataclass(frozen=True)
class Hardware(Settings):
    """The encoder's device and precision. Embeddings are comparable across all values."""

    device: str = define_flag(
        "auto",
        "The device that runs the encoder. auto uses a GPU if there is one.",
        choices=("auto", "cpu", "cuda"),
    )
    precision: str = define_flag(
        "auto",
        "The dtype of the encoder's matrix multiplications. auto is the fastest that the device "
        "supports.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )

    def choose_encoder_device(self, int8: bool) -> str:
        """Returns `device`, or `cpu` for an int8 encoder, as int8 matmuls run only on a CPU.

        Raises:
            UserError: `int8` is set and `device` is `cuda`.
        """
        if int8 and self.device == "cuda":
            raise UserError("Embeddings made with --int8 need a CPU. Remove --device=cuda.")
        return "cpu" if int8 else self.device


@dataclass(frozen=True)
class ExportOptions(Settings):
    """The flags that decide when an export stops with an error."""

    max_missing_images: float = define_flag(
        0.05,
        "The fraction of the images that may be missing or unreadable before the job stops.",
        low=0,
        high=1,
    )
    overwrite: bool = define_flag(False, "Replace the finished or unfinished output at --out.")


@dataclass(frozen=True)
class EngineOptions(Settings):
    """The flags that decide which processes encode. They do not change the result."""

    engine: str = define_flag(
        "local", "local encodes in this process, and ray on Ray Data.", choices=("local", "ray")
    )
    ray_address: str = define_flag(
        "", "The Ray cluster to join, as HOST:PORT. By default a local one is started."
    )
    ray_workers: int = define_flag(
        0,
        "The number of Ray workers. 0 is one per GPU, or else one per CPU as far as memory allows.",
        low=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.engine != "ray" and (self.ray_address or self.ray_workers):
            raise UserError("--ray_address and --ray_workers need --engine=ray.")
