"""Loads runs and their embedders. Only this module tells trained heads from fine-tuned models."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from encode.options import Hardware
from unisafe_jax.errors import UserError, require_extra
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.id4fusion.config import require_finetune_extra
from unisafe_jax.id4fusion.fusion import FusionEnsemble
from unisafe_jax.id4fusion.members import MEMBERS_DIRECTORY
from unisafe_jax.jobs.arguments import PathArgument
from unisafe_jax.runs.checkpoint import read_run
from unisafe_jax.runs.detector import ModelCollection
from unisafe_jax.runs.policy import Policy
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import Task
from unisafe_jax.serving.preprocessing import Embedder
from unisafe_jax.serving.scorer import Scorer
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.training.head_collection import HeadCollection


def load_run(path: Path, heads: Path | None = None) -> Run:
    """Loads a run of either type, without its encoder.

    Args:
        path: The directory that `train` or `finetune` wrote.
        heads: The Python file that defines the run's custom heads, if it has any.
    """

    def read_models(
        manifest: dict[str, Any], arrays: dict[str, Any], tasks: list[Task]
    ) -> ModelCollection:
        if manifest.get("fusion"):
            return FusionEnsemble.from_manifest(path, manifest, partial(load_run, heads=heads))
        return HeadCollection.from_checkpoint(path, manifest, arrays, tasks, heads)

    return read_run(path, read_models)


def load(
    run: str | os.PathLike[str],
    *,
    variant: str = "",
    policy: Policy = Policy(),
    ocr: bool | None = None,
    encoder: PathArgument | Sequence[PathArgument] = None,
    embeddings: PathArgument = None,
    heads: PathArgument = None,
    hardware: Hardware = Hardware(),
) -> Scorer:
    """Loads a run as a scorer. The encoder is loaded when the first raw post is scored.

    Args:
        run: The directory that `train` or `finetune` wrote.
        variant: The variant to score with. The default is the best on held-out posts.
        policy: The thresholds of allow, review and flag.
        ocr: True runs OCR on every image, and False on none. By default it runs only for
            posts without a caption and posts that would otherwise be allowed.
        encoder: The new locations of the run's local model directories, if they have moved.
        embeddings: The new location of the run's store, for the neighbours in explanations.
        heads: The Python file that defines the run's custom heads, if it has any.
        hardware: The device and precision of the encoder.

    Raises:
        UserError: If the run cannot be loaded, or an argument does not apply to it.
    """
    loaded_run = load_run(expand_user_path(run), expand_user_path(heads) if heads else None)
    encoder_paths = [encoder] if isinstance(encoder, str | os.PathLike) else encoder
    encoder_directories = [expand_user_path(path) for path in encoder_paths or () if path]
    settings = resolve_encoder_settings(loaded_run, encoder_directories)
    if ocr:
        require_extra("ocr", "rapidocr", "onnxruntime")
    if ocr is None and loaded_run.encoder and loaded_run.encoder.ocr:
        ocr = True  # The run was trained on a store that was exported with --ocr.
    store = loaded_run.open_store(expand_user_path(embeddings)) if embeddings else None
    load_embedder = partial(create_embedder, loaded_run, settings, hardware)
    return Scorer(loaded_run, load_embedder, variant, policy, store, ocr)


def resolve_encoder_settings(run: Run, directories: Sequence[Path]) -> EncoderSettings | None:
    """Returns the settings of the run's frozen encoders, with models moved to `directories`."""
    joined_run = run.models.joined_run if isinstance(run.models, FusionEnsemble) else None
    settings = (joined_run or run).encoder
    if not directories:
        return settings
    if not (settings and any(backbone.checksum for backbone in settings.backbones)):
        raise UserError(
            f"--encoder gives the new location of a local model directory, but {run.path} uses "
            "none. Remove --encoder."
        )
    return settings.with_model_directories(directories)


def create_embedder(run: Run, settings: EncoderSettings | None, hardware: Hardware) -> Embedder:
    """Loads the PyTorch models that encode raw posts for `run`."""
    if not isinstance(run.models, FusionEnsemble):
        return _create_frozen_encoder(run, settings, hardware)
    require_finetune_extra()
    from unisafe_jax.id4fusion.ensemble_embedder import EnsembleEmbedder

    joined_encoder = (
        _create_frozen_encoder(run, settings, hardware) if run.models.joined_run else None
    )
    return EnsembleEmbedder(
        run.path / MEMBERS_DIRECTORY, run.models.members, hardware, joined_encoder
    )


def _create_frozen_encoder(
    run: Run, settings: EncoderSettings | None, hardware: Hardware
) -> Embedder:
    if settings is None:
        raise UserError(
            f"{run.path} was trained on bare embeddings, so it cannot encode posts. Name the "
            "encoder in the store's manifest.json, as docs/data.md shows, and train again."
        )
    from encode.encoder import Encoder

    # With ocr=False, the encoder defers loading the OCR engine until its first use.
    return Encoder(replace(settings, ocr=False), hardware)
