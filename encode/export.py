"""Export from top to bottom: from tables of posts to a finished embedding store."""

import logging
from pathlib import Path

import numpy as np

from encode.content_index import ContentIndex
from encode.incremental_export import (
    check_stored_images_are_readable,
    is_extended_by,
    needs_reencoding,
    require_same_preprocessing,
    warn_about_changed_labels,
)
from encode.options import EngineOptions, ExportOptions, Hardware
from encode.post_ids import PostIds
from encode.runner import ExportRunner
from encode.vector_reuse import compute_method_digest, has_reusable_vectors
from encode.work_items import WorkItemIndex
from unisafe_jax.errors import UserError
from unisafe_jax.files.atomic_output import (
    check_replaceable,
    is_result_of,
    write_directory_atomically,
)
from unisafe_jax.files.checksums import hash_json
from unisafe_jax.files.job_state import JobFingerprint, fingerprint_flags
from unisafe_jax.files.manifest import is_unfinished
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import DataSource, get_input_paths
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.store import (
    PROBLEMS_FILE,
    Store,
    open_store,
    write_image_paths,
    write_split,
    write_store_manifest,
)

log = logging.getLogger(__name__)


def export_store(
    data: DataSource,
    output_directory: Path,
    tables: TableOptions = TableOptions(),
    settings: EncoderSettings = EncoderSettings(),
    options: ExportOptions = ExportOptions(),
    hardware: Hardware = Hardware(),
    engine: EngineOptions = EngineOptions(),
) -> Store:
    """Encodes posts into a store. It reuses the vectors of a previous or interrupted export.

    Args:
        data: A table of posts, or a directory of tables or of images.
        output_directory: Where the store appears once it is complete.
        tables: How `data` is parsed.
        settings: The backbones and the preprocessing.
        options: The limit on unreadable images, and whether to overwrite.
        hardware: The device and the matmul precision.
        engine: Whether this process or Ray runs the encoder.

    Returns:
        The finished store.

    Raises:
        UserError: The data is invalid, or without `options.overwrite`, replacing the store in
            `output_directory` would lose data.
    """
    input_paths = _list_input_paths(data, tables, settings)
    if options.overwrite:
        check_replaceable(output_directory.resolve(), "store", True, input_paths)
    content_index = ContentIndex(data, tables, options.max_missing_images)
    # These import PyTorch, which is slow, so errors in the data are reported first.
    from encode.model_resolution import resolve_encoder_settings
    from encode.script_coverage import warn_about_unsupported_scripts

    settings = resolve_encoder_settings(settings)
    job = _compute_job_fingerprint(content_index, settings, hardware)
    if not options.overwrite and is_result_of(job, output_directory, "store"):
        store = open_store(output_directory)
        if not needs_reencoding(store, content_index):
            log.info("%s is up to date.", output_directory)
            return store

    work_items = WorkItemIndex(content_index, settings.ocr)
    previous_store = _open_previous_store(output_directory)
    is_update = False
    if previous_store and not options.overwrite:
        is_update = _can_update_store(previous_store, content_index, work_items, settings, hardware)
    warn_about_unsupported_scripts(content_index.iter_captions(), settings.backbones)

    with write_directory_atomically(
        output_directory, "store", options.overwrite, input_paths, job, is_update
    ) as staging_directory:
        if previous_store:
            warn_about_changed_labels(previous_store, content_index)
        runner = ExportRunner(content_index, work_items, settings, hardware, engine)
        stored_keys = runner.write_vectors(staging_directory, previous_store)
        _write_records(content_index, stored_keys, staging_directory, output_directory)
        write_store_manifest(
            staging_directory,
            content_index.splits,
            "exported",
            settings,
            method=compute_method_digest(settings.to_json(), hardware),
            job=hash_json(job),
        )
    return open_store(output_directory)


def _list_input_paths(
    data: DataSource, tables: TableOptions, settings: EncoderSettings
) -> list[Path]:
    """Returns the paths that the export reads, which its output must not replace."""
    directories = [tables.image_dir, *(backbone.location for backbone in settings.backbones)]
    return [*get_input_paths(data), *(expand_user_path(path) for path in directories if path)]


def _compute_job_fingerprint(
    content_index: ContentIndex, settings: EncoderSettings, hardware: Hardware
) -> JobFingerprint:
    """Returns everything that determines the store. Its hash is stored, so its keys are fixed."""
    return {
        **fingerprint_flags(settings),
        "--precision": hardware.precision,
        "the encoders": [[str(backbone), backbone.checksum] for backbone in settings.backbones],
        **content_index.digests,
    }


def _open_previous_store(output_directory: Path) -> Store | None:
    try:
        return open_store(output_directory)
    except UserError:  # There is no store, or it is too damaged to reuse.
        return None


def _can_update_store(
    previous_store: Store,
    content_index: ContentIndex,
    work_items: WorkItemIndex,
    settings: EncoderSettings,
    hardware: Hardware,
) -> bool:
    """Returns whether the export may replace `previous_store` without --overwrite.

    On False, `write_directory_atomically` resumes an interrupted export of the same job, or else
    raises an error that asks for --overwrite.

    Raises:
        UserError: If the preprocessing differs, the export would remove or replace content of a
            finished store, or an added encoder cannot read the stored images.
    """
    if previous_store.encoder is None:
        return False
    require_same_preprocessing(previous_store.encoder, settings, previous_store.path)
    if not has_reusable_vectors(previous_store, settings, hardware):
        return False
    if not is_extended_by(previous_store, content_index, work_items, settings):
        # An interrupted export that began with --overwrite resumes without the flag.
        if previous_store.content_kind == "exported" and not is_unfinished(previous_store.path):
            raise UserError(
                f"{previous_store.path} is a finished store, and this export would remove or "
                "replace some of its posts, labels or encoders. To update it, pass --overwrite: "
                "each remaining post keeps its id, so a label file stays valid. Choose another "
                "--out only for a separate data set."
            )
        return False
    adds_backbone = bool(settings.describe_differences(previous_store.encoder))
    if adds_backbone:
        check_stored_images_are_readable(previous_store, content_index)
    return True


def _write_records(
    content_index: ContentIndex,
    stored_keys: dict[str, np.ndarray],
    staging_directory: Path,
    output_directory: Path,
) -> None:
    """Writes each split's ids, captions, labels, keys and image paths, and the image errors."""
    post_ids = PostIds(content_index, stored_keys, output_directory)
    for name, posts in content_index.splits.items():
        record_fields = (
            {"id": post_ids.get_id(name, row)} | content_index.get_record_fields((name, row))
            for row in range(len(posts))
        )
        write_split(staging_directory / name, posts, stored_keys[name], record_fields)
        if posts.image_post_count:
            write_image_paths(staging_directory / name, posts, output_directory)
    post_ids.write_history(staging_directory)
    content_index.image_errors.write_report(
        staging_directory / PROBLEMS_FILE, output_directory / PROBLEMS_FILE, post_ids.get_id
    )
