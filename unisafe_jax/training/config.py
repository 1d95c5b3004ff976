"""The flags of `train`. Importing this module does not import JAX."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field
from typing import Any, Self

from unisafe_jax.errors import UserError
from unisafe_jax.settings import Settings, define_flag


@dataclass(frozen=True)
class TrainConfig(Settings):
    """What to train. The defaults are the paper's, and several values for a flag form a sweep."""

    variants: tuple[str, ...] = define_flag(
        ("unisafe",), "Models to train for the main label, or none. See docs/training.md."
    )
    seeds: tuple[int, ...] = define_flag(
        (0, 1, 2), "Seeds, as 0,1,2 or 0-9.", low=0, high=2**31 - 1
    )
    epochs: int = define_flag(20, "Maximum passes over the training posts.", low=1, high=100_000)
    train_split: str = define_flag("", "The split to train on. Default: train.")
    dev_split: str = define_flag(
        "",
        "The split that selects the best epoch. With --folds it is also training data, and none "
        "excludes it. Default: dev.",
    )
    folds: int = define_flag(
        0, "Cross-validation folds over train and dev. 0 validates on dev.", low=0, high=100
    )
    patience: int = define_flag(
        0,
        "With --folds, stop a grid point after this many epochs without a better AUROC. 0: never.",
        low=0,
    )
    group_by: str = define_flag("", "A column. Posts with the same value in it stay in one fold.")
    encoders: tuple[str, ...] = define_flag(
        (), "Which of the store's encoders to use. Default: all."
    )
    categories: tuple[str, ...] = define_flag(
        (), "Further columns to predict, each as COLUMN or NAME=COLUMN. See docs/categories.md."
    )
    harmful: tuple[str, ...] = define_flag(
        (), "Binary categories that can send a post to review or flag it."
    )

    learning_rate: tuple[float, ...] = define_flag((1e-3,), "AdamW's learning rate.", low=0)
    weight_decay: tuple[float, ...] = define_flag((0.01,), "AdamW's weight decay.", low=0)
    dropout: tuple[float, ...] = define_flag(
        (0.1,), "Dropout rate inside the head.", low=0, high=0.95
    )
    modality_dropout: tuple[float, ...] = define_flag(
        (0.3,), "Probability of dropping each modality. A post always keeps one.", low=0, high=1
    )
    align_weight: tuple[float, ...] = define_flag(
        (0.1,),
        "Weight of the alignment loss. Each loss term NAME of a head has a flag --NAME_weight.",
        low=0,
    )

    batch_size: tuple[int, ...] = define_flag((512,), "Posts per optimiser step.", low=1)
    hidden_width: tuple[int, ...] = define_flag(
        (512,), "Units in the hidden layer.", low=1, high=16384
    )
    shared_width: tuple[int, ...] = define_flag(
        (256,), "Dimensions of the space that image and text are projected to.", low=1, high=16384
    )

    mask_per: str = define_flag(
        "row", "Draw modality dropout for each row, or once per batch.", choices=("row", "batch")
    )
    align_reduction: str = define_flag(
        "mean", "Reduction of the alignment loss over dimensions.", choices=("mean", "sum")
    )
    class_weights: str = define_flag(
        "none",
        "With balanced, loss weights are inversely proportional to class frequency.",
        choices=("none", "balanced"),
    )
    precision: str = define_flag(
        "auto",
        "Operand type of training's matmuls. auto is bfloat16 on hardware that supports it.",
        choices=("auto", "float32", "bfloat16"),
    )
    vmap_width: int = define_flag(
        0, "Models vmapped on one device. 0: enough to fill a GPU, or one per CPU core.", low=0
    )
    resident_mb: float = define_flag(
        0.0,
        "Embeddings larger than this stream from disk. 0: a third of a GPU's memory, or 1 GB.",
        low=0,
    )

    # The values of each --NAME_weight flag other than --align_weight, by flag name.
    loss_weights: dict[str, tuple[float, ...]] = field(default_factory=dict)

    @classmethod
    def find_flag(cls, flag: str) -> Field[Any] | None:
        """Any --NAME_weight flag is parsed like --align_weight."""
        if flag not in cls.get_flags() and flag.endswith("_weight"):
            flag = "align_weight"
        return super().find_flag(flag)

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        declared = {name: value for name, value in values.items() if name in cls.get_flags()}
        loss_weights = {
            name: value
            for name, value in values.items()
            if name not in declared and cls.find_flag(name)
        }
        return cls(**declared, loss_weights=loss_weights)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.folds == 1:
            raise UserError("--folds=1 leaves nothing to train on. Give 2 or more, or 0 for none.")
        if self.group_by and not self.folds:
            raise UserError(
                f"--group_by={self.group_by} applies only to cross-validation. Add --folds=5, or "
                "--preset=best."
            )
        if self.variants == ("none",) and not self.categories:
            raise UserError("--variants=none leaves nothing to train. Name some --categories.")
