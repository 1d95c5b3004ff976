"""Train heads on an embedding store, for every variant, grid point and seed."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.records import Record, replace_nan_with_none
from unisafe_jax.settings import Settings, define_flag, define_required_flag
from unisafe_jax.training.config import TrainConfig


@dataclass(frozen=True)
class TrainOptions(Settings):
    """The inputs and the output of training."""

    embeddings: tuple[Path, ...] = define_required_flag(
        "The store to train and validate on, followed by any stores that add training posts."
    )
    out: Path = define_required_flag("The directory to write the run to.")
    labels: Path | None = define_flag(
        None, "A table with the columns id and label, which override the store's labels."
    )
    heads: Path | None = define_flag(None, "A Python file that defines custom heads in VARIANTS.")
    overwrite: bool = define_flag(False, "Replace a finished or unfinished run at --out.")


SETTINGS = (TrainOptions, TrainConfig)


@document_flags(SETTINGS)
def train(
    embeddings: Sequence[PathArgument] | PathArgument = None, out: PathArgument = None, **flags: Any
) -> list[Record]:
    """Trains on the store `embeddings`, and writes the run to `out` unless it is up to date.

    Returns:
        A record for each variant and grid point, the best first. It has the `rank`, `variant`,
        `category` and hyperparameters, the held-out `auroc` with its `auroc_std` over seeds and
        folds, the mean `best_epoch`, and whether the model `diverged` and was `saved`.
    """
    from unisafe_jax.models.registry import load_variants
    from unisafe_jax.store.label_overrides import apply_label_file
    from unisafe_jax.store.store import open_store
    from unisafe_jax.training.history import rank_trials, read_history
    from unisafe_jax.training.pipeline import train_run

    resolved_flags = ResolvedFlags(SETTINGS, flags, embeddings=embeddings, out=out)
    options = resolved_flags[TrainOptions]
    registry = load_variants(options.heads)
    custom_variants = tuple(name for name, variant in registry.items() if variant.file)
    if custom_variants and not resolved_flags.is_set_by_user("variants"):
        resolved_flags.set_value("variants", custom_variants)

    first_store, *added_stores = map(open_store, options.embeddings)
    train_run(
        [apply_label_file(first_store, options.labels), *added_stores],
        resolved_flags[TrainConfig],
        options.out,
        heads_file=options.heads,
        overwrite=options.overwrite,
        flagfile_text=resolved_flags.as_flagfile("train"),
    )
    return replace_nan_with_none(rank_trials(read_history(options.out)))
