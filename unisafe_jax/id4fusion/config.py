"""The flags of `finetune`. Importing this module does not import PyTorch."""

from dataclasses import dataclass
from typing import NamedTuple

from unisafe_jax.errors import require_extra
from unisafe_jax.files.checksums import hash_model
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.settings import Settings, define_flag


class SplitNames(NamedTuple):
    """The resolved values of --train_split and --dev_split."""

    train: str
    dev: str


def require_finetune_extra() -> None:
    """Raises UserError, with the install command, if the `finetune` extra is not installed."""
    require_extra("finetune", "transformers", "timm", "safetensors")


def fingerprint_model(model: str) -> str:
    """Returns a hub model's name, or the checksum of a directory, which can change or move."""
    directory = expand_user_path(model)
    return hash_model(directory) if directory.is_dir() else model


@dataclass(frozen=True)
class FinetuneConfig(Settings):
    """Which models to fine-tune, and how to fuse them. The defaults are ID4Fusion's."""

    text_models: tuple[str, ...] = define_flag(
        ("FacebookAI/roberta-base", "GroNLP/hateBERT"),
        "Text models, as Hugging Face names or directories, or none.",
    )
    image_models: tuple[str, ...] = define_flag(
        ("timm/tf_efficientnet_b7.ra_in1k", "google/vit-base-patch16-224"),
        "Image models, as Hugging Face names (including timm/...) or directories, or none.",
    )
    train_split: str = define_flag("", "The split to train on. Default: train.")
    dev_split: str = define_flag(
        "", "The split that selects each model's epoch and the fusion weights. Default: dev."
    )
    seed: int = define_flag(
        0, "The seed of initialization, shuffling, dropout and augmentation.", low=0, high=2**31 - 1
    )
    epochs: int = define_flag(7, "Passes over the training posts.", low=1, high=1000)
    keep_epoch: str = define_flag(
        "best",
        "Which weights to save: those of the epoch with the best dev macro-F1, or of the last.",
        choices=("best", "last"),
    )
    batch_size: int = define_flag(16, "Posts per optimiser step.", low=1)
    max_tokens: int = define_flag(
        256, "Captions are truncated to this many tokens.", low=8, high=8192
    )
    text_learning_rate: float = define_flag(1e-5, "AdamW's learning rate for text models.", low=0)
    cnn_learning_rate: float = define_flag(
        1e-4, "Adam's learning rate for image models without attention layers.", low=0
    )
    vit_learning_rate: float = define_flag(
        1e-5, "Adam's learning rate for image models with attention layers.", low=0
    )
    text_weight: tuple[float, ...] = define_flag(
        (0.5, 0.7, 0.8, 0.9),
        "The fusion weight of the text models; the image models get 1 minus this. Of several "
        "values, the one with the best dev macro-F1 is used.",
        low=0,
        high=1,
    )
    join_weight: tuple[float, ...] = define_flag(
        (0.0, 0.25, 0.5, 0.75),
        "The fusion weight of the run of --join; the fine-tuned models get 1 minus this. Of "
        "several values, the one with the best dev macro-F1 is used.",
        low=0,
        high=1,
    )

    def get_models(self, modality: str) -> list[str]:
        """Returns the models of `modality`, which is `image` or `text`."""
        models = self.text_models if modality == "text" else self.image_models
        return [model for model in models if model.lower() != "none"]
