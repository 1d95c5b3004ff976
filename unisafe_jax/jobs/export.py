"""Encode posts with frozen encoders into an embedding store."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from encode.options import BackboneOptions, EngineOptions, ExportOptions, Hardware
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import InMemoryTable
from unisafe_jax.records import Record
from unisafe_jax.settings import Settings, define_required_flag
from unisafe_jax.store.encoder_settings import EncoderSettings

if TYPE_CHECKING:
    from unisafe_jax.store.split import Split


@dataclass(frozen=True)
class ExportPaths(Settings):
    """The input and the output of an export."""

    data: Path | InMemoryTable = define_required_flag(
        "A table of posts, or a directory of tables or of images."
    )
    out: Path = define_required_flag("The directory to write the store to.")


SETTINGS = (
    ExportPaths,
    TableOptions,
    BackboneOptions,
    EncoderSettings,
    ExportOptions,
    Hardware,
    EngineOptions,
)


@document_flags(SETTINGS)
def export(data: Any = None, out: PathArgument = None, **flags: Any) -> list[Record]:
    """Encodes posts into a new store, or updates an existing one.

    Args:
        data: The path of a table or directory, a DataFrame, or a list of dicts.
        out: The store's directory.
        **flags: Any other flag of the export command.

    Returns:
        One record for each `split`, with its `path` and its number of `posts`. `images` and
        `captions` count the posts that have that modality, and `empty` those with neither.
        `labelled` counts the posts with a label, and `positive` those with the label 1.
    """
    from encode.export import export_store

    resolved = ResolvedFlags(SETTINGS, flags, data=data, out=out)
    store = export_store(
        resolved[ExportPaths].data,
        resolved[ExportPaths].out,
        resolved[TableOptions],
        replace(resolved[EncoderSettings], backbones=resolved[BackboneOptions].backbones),
        resolved[ExportOptions],
        resolved[Hardware],
        resolved[EngineOptions],
    )
    return [_summarize_split(store.open_split(name)) for name in store.split_names]


def _summarize_split(split: Split) -> Record:
    image_count, caption_count = split.present.sum(0).tolist()
    return {
        "split": split.name,
        "path": str(split.directory),
        "posts": len(split),
        "images": image_count,
        "captions": caption_count,
        "empty": int((~split.present.any(1)).sum()),
        "labelled": 0 if split.labels is None else len(split.drop_unlabelled()),
        "positive": 0 if split.labels is None else int((split.labels == 1).sum()),
    }
