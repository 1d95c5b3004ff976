"""Fine-tuning from top to bottom: from tables of posts to a saved run."""

import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from encode.content_index import ContentIndex
from encode.export import export_store
from encode.options import ExportOptions, Hardware
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.atomic_output import (
    REUSABLE_DIRECTORY,
    is_result_of,
    write_directory_atomically,
)
from unisafe_jax.files.job_state import JobFingerprint, fingerprint_flags
from unisafe_jax.files.manifest import MANIFEST_FILE, read_manifest
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.id4fusion.config import (
    FinetuneConfig,
    SplitNames,
    fingerprint_model,
    require_finetune_extra,
)
from unisafe_jax.id4fusion.fusion import FUSION_VARIANT, FusionEnsemble, select_fusion_weights
from unisafe_jax.id4fusion.joined_run import check_no_leakage, check_run_inputs, check_run_kind
from unisafe_jax.id4fusion.members import (
    JOINED_RUN,
    MEMBERS_DIRECTORY,
    PROBABILITY_STORE,
    MemberRecord,
)
from unisafe_jax.id4fusion.probability_store import write_probability_store
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import DataSource, get_input_paths
from unisafe_jax.posts.unicode_normalization import LATIN
from unisafe_jax.runs.checkpoint import CHECKPOINT_DIRECTORY, save_run
from unisafe_jax.runs.run import Run, record_splits
from unisafe_jax.runs.task import MainTask
from unisafe_jax.store.split import Split
from unisafe_jax.store.split_selection import select_train_and_dev_splits
from unisafe_jax.store.store import PROBLEMS_FILE

log = logging.getLogger(__name__)
FLAGFILE = "finetune.flags"


def finetune_run(
    data: DataSource,
    output_directory: Path,
    config: FinetuneConfig,
    table_options: TableOptions,
    export_options: ExportOptions,
    hardware: Hardware,
    flagfile_text: str,
    joined_run: Run | None,
) -> None:
    """Fine-tunes, fuses and saves a run, unless `output_directory` already holds that run.

    Args:
        data: The posts.
        output_directory: Where the run appears once it is complete.
        config: The flags of fine-tuning.
        table_options: How to read `data`.
        export_options: Supplies --overwrite, the limit on missing images, and how posts are
            exported for `joined_run`.
        hardware: The device and the precision.
        flagfile_text: The resolved flags, which are saved so that the run can be reproduced.
        joined_run: A run from `train` to fuse with the members, or None.
    """
    require_finetune_extra()
    if joined_run:
        check_run_kind(joined_run)
    content_index = ContentIndex(data, table_options, export_options.max_missing_images)
    split_names = _select_splits(data, content_index, config)
    job = _compute_job_fingerprint(content_index, config, hardware, joined_run)
    if not export_options.overwrite and is_result_of(job, output_directory, "run"):
        log.info("%s is up to date.", output_directory)
        return
    if joined_run:
        check_run_inputs(joined_run, content_index, split_names)

    input_paths = _list_input_paths(data, config, table_options, joined_run)
    with write_directory_atomically(
        output_directory, "run", export_options.overwrite, input_paths, job
    ) as staging_directory:
        from unisafe_jax.id4fusion.member_builder import MemberBuilder  # It imports PyTorch.

        cache_directory = staging_directory / REUSABLE_DIRECTORY
        members_directory = staging_directory / MEMBERS_DIRECTORY
        builder = MemberBuilder(content_index, split_names, config, hardware, cache_directory)
        specs = builder.select_members()

        joined_store = None
        if joined_run and joined_run.encoder:
            joined_store = export_store(
                data,
                cache_directory / JOINED_RUN,
                table_options,
                replace(joined_run.encoder, ocr=False),
                replace(export_options, overwrite=True),
                hardware,
            )
            # Export changes the content key of a post with an undecodable image, so check again.
            check_no_leakage(joined_run, joined_store, split_names)
            _copy_run(joined_run, members_directory / JOINED_RUN)

        previous_directories = sorted((output_directory / MEMBERS_DIRECTORY).glob("*"))
        members = [
            builder.build_member(spec, members_directory / spec.name, previous_directories)
            for spec in specs
        ]
        content_index.image_errors.write_report(
            staging_directory / PROBLEMS_FILE, shown_as=output_directory / PROBLEMS_FILE
        )
        scripts = _get_trained_scripts(members, joined_run)
        store = write_probability_store(
            staging_directory, content_index, members, joined_store, scripts
        )

        train_split = store.open_split(split_names.train).drop_unlabelled()
        dev_split = store.open_split(split_names.dev).drop_unlabelled()
        ensemble = FusionEnsemble(members, joined_run, train_split.widths, config.seed)
        run = _calibrate_run(ensemble, train_split, dev_split, config, scripts, output_directory)
        (staging_directory / FLAGFILE).write_text(flagfile_text, encoding="utf-8")
        save_run(run, staging_directory, job)


def _select_splits(
    data: DataSource, content_index: ContentIndex, config: FinetuneConfig
) -> SplitNames:
    splits = content_index.splits
    labelled_names = [name for name, posts in splits.items() if posts.labelled_count]
    train_name, dev_name = select_train_and_dev_splits(
        data, splits, labelled_names, config.train_split, config.dev_split
    )
    if config.dev_split == "none":
        raise UserError(
            "Fine-tuning needs a dev split to select the epochs and the fusion weights. Remove "
            "--dev_split=none."
        )
    if not dev_name or not {train_name, dev_name} <= set(labelled_names):
        raise UserError(
            f"Fine-tuning needs a labelled train split and a labelled dev split. The labelled "
            f"splits of {data} are: {format_list(labelled_names) or 'none'}. Add a split column, "
            "or pass --dev_split=NAME."
        )
    return SplitNames(train_name, dev_name)


def _list_models(config: FinetuneConfig) -> list[str]:
    return config.get_models("text") + config.get_models("image")


def _compute_job_fingerprint(
    content_index: ContentIndex, config: FinetuneConfig, hardware: Hardware, joined_run: Run | None
) -> JobFingerprint:
    """Returns everything that determines the run. The keys are hashed, so they must not change."""
    job = fingerprint_flags(config) | {"--precision": hardware.precision} | content_index.digests
    job["the joined run"] = None
    if joined_run:
        job["the joined run"] = read_manifest(joined_run.path, "run")["checksum"]
    for model in _list_models(config):
        job[f"the model {model}"] = fingerprint_model(model)
    return job


def _list_input_paths(
    data: DataSource, config: FinetuneConfig, table_options: TableOptions, joined_run: Run | None
) -> list[Path]:
    """Returns the paths that the output must not overwrite."""
    locations = [table_options.image_dir, *_list_models(config), joined_run and joined_run.path]
    return [*get_input_paths(data), *(expand_user_path(path) for path in locations if path)]


def _copy_run(run: Run, directory: Path) -> None:
    """Copies the files that scoring needs, so that the fine-tuned run is self-contained."""
    shutil.copytree(run.path / CHECKPOINT_DIRECTORY, directory / CHECKPOINT_DIRECTORY)
    shutil.copy(run.path / MANIFEST_FILE, directory)


def _get_trained_scripts(members: list[MemberRecord], joined_run: Run | None) -> list[str]:
    has_text_member = any(member.modality == "text" for member in members)
    if joined_run and not has_text_member:
        return joined_run.find_trained_scripts()
    return [LATIN]  # Cleaning removes every other script.


def _calibrate_run(
    ensemble: FusionEnsemble,
    train_split: Split,
    dev_split: Split,
    config: FinetuneConfig,
    scripts: list[str],
    output_directory: Path,
) -> Run:
    """Selects the fusion weights and calibrates every variant on dev, and assembles the run."""
    posts = dev_split.read_features()
    labels = dev_split.require_labels()
    ensemble = select_fusion_weights(
        ensemble, posts, labels, config.text_weight, config.join_weight
    )
    task = MainTask(variants=tuple(ensemble.variants)).calibrate_models(ensemble, posts, labels)
    return Run(
        path=output_directory,
        models=ensemble,
        tasks=[task.with_variant(FUSION_VARIANT)],
        config=asdict(config),  # The field names are the flags, which are a fixed interface.
        widths=train_split.widths,
        encoder=None,
        store_paths=[PROBABILITY_STORE],
        scripts=scripts,
        **record_splits(output_directory, [(train_split, "train"), (dev_split, "dev")]),
    )
