"""Validates the run of --join, before any post is encoded or any member is trained."""

import itertools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from encode.content_index import ContentIndex
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.id4fusion.config import SplitNames
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.runs.run import Run
from unisafe_jax.store.split import Split, find_exact_duplicates
from unisafe_jax.store.store import Store, open_store, write_split

log = logging.getLogger(__name__)


def check_run_kind(run: Run) -> None:
    """Raises UserError unless `run` predicts the main label from an OpenCLIP encoder."""
    if not run.encoder:
        raise UserError(f"--join={run.path} must be a run that train made from an exported store.")
    if not run.main_task:
        raise UserError(
            f"--join={run.path} predicts only categories, and fusion needs a probability of the "
            "main label. Train it on a store with labels, without --variants=none."
        )
    if not run.encoder.get_backbones_for_modality(0):
        raise UserError(
            f"--join={run.path} uses only text encoders. Train it with an OpenCLIP encoder."
        )
    if run.encoder.ocr:
        log.warning(
            "--join=%s was trained on a store exported with --ocr, but finetune does not run OCR. "
            "It reads only the captions in --data.",
            run.path,
        )


def check_run_inputs(run: Run, content_index: ContentIndex, split_names: SplitNames) -> None:
    """Raises UserError if `run` cannot score these posts, or has seen their held-out splits.

    Args:
        run: A run that passed `check_run_kind`.
        content_index: The posts to fine-tune on.
        split_names: The splits to train and validate on.
    """
    assert run.main_task
    reads = run.main_task.detector.reads
    dev_present = content_index.keys[split_names.dev].any(-1)
    if not (dev_present & reads).any():
        modalities = format_list(itertools.compress(MODALITIES, reads))
        raise UserError(
            f"--join={run.path} reads only {modalities}, which no post of {split_names.dev} has. "
            "Join another run, or remove --join."
        )
    with tempfile.TemporaryDirectory() as directory:
        check_no_leakage(run, _write_placeholder_store(content_index, Path(directory)), split_names)
    _check_encoders(run)


def check_no_leakage(run: Run, store: Store, split_names: SplitNames) -> None:
    """Raises UserError if `run` trained on held-out posts, or chose its epoch on test posts.

    Args:
        run: The run of --join.
        store: The posts to fine-tune on.
        split_names: The splits to train and validate on.
    """
    # The run's store can have other captions for the same posts, for example from OCR, so posts
    # are also matched by their id and image.
    trained_image_keys = set()
    if training_posts := run.load_training_posts():
        for split in training_posts.splits:
            trained_image_keys |= _get_image_keys(split)

    for name in sorted(set(store.list_labelled_splits()) - {split_names.train}):
        split = store.open_split(name).drop_unlabelled()
        # A duplicate of a train or dev post inflates the members' scores equally, so it is allowed.
        other_hashes = [
            store.open_split(other_name).content_hashes
            for other_name in split_names
            if other_name != name
        ]
        is_unique = ~find_exact_duplicates(split.content_hashes, np.concatenate(other_hashes))
        count_by_role = {
            role: np.count_nonzero(is_seen & is_unique)
            for role, is_seen in run.find_seen_rows(split).items()
        }
        matching_image_count = len(trained_image_keys & _get_image_keys(split))
        if trained_count := max(int(count_by_role["train"]), matching_image_count):
            raise UserError(
                f"--join={run.path} was trained on {trained_count} posts of {name}, which would "
                "inflate its scores. Train it again without them. With --folds or --preset=best, "
                "--dev_split=none excludes the dev split."
            )
        is_dev_split = name == split_names.dev or "dev" in (infer_split_name(name) or "")
        if not is_dev_split and count_by_role.get("dev"):
            raise UserError(
                f"--join={run.path} chose its epoch on {count_by_role['dev']} posts of {name}, "
                f"which would inflate its scores. Train it again with "
                f"--dev_split={split_names.dev}."
            )


def _check_encoders(run: Run) -> None:
    from encode.model_resolution import resolve_encoder_settings  # It imports PyTorch.

    assert run.encoder
    try:
        encoder = resolve_encoder_settings(run.encoder)
    except UserError as error:
        raise UserError(
            f"--join={run.path} needs the encoders that it trained with. {error}"
        ) from None
    for modality, run_width in enumerate(run.widths):
        encoder_width = sum(encoder.get_widths(modality))
        if run_width not in (0, encoder_width):
            raise UserError(
                f"--join={run.path} reads {MODALITIES[modality]} vectors of width {run_width}, "
                f"but {format_list(encoder.backbones)} gives {encoder_width}. Train it on a store "
                "that export wrote."
            )


def _write_placeholder_store(content_index: ContentIndex, directory: Path) -> Store:
    """Writes the posts with constant vectors: a run recognizes posts by their keys and records."""
    for name, posts in content_index.splits.items():
        split_directory = directory / name
        split_directory.mkdir()
        extra_fields: Iterator[dict[str, object]] = itertools.repeat({}, len(posts))
        write_split(split_directory, posts, content_index.keys[name], extra_fields)
        for modality in MODALITIES:
            np.save(split_directory / f"{modality}.npy", np.ones((len(posts), 1), np.float16))
    return open_store(directory)


def _get_image_keys(split: Split) -> set[tuple[str, bytes]]:
    """Returns the id and image key of each post that has an image."""
    if split.keys is None:
        return set()
    pairs = zip(split.iter_records(), split.keys[:, 0], strict=True)
    return {(record["id"], key.tobytes()) for record, key in pairs if key.any()}
