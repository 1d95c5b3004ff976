"""Builds one data set per task, and checks that each can be trained and validated."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unisafe_jax.errors import UserError, format_list, quote_truncated
from unisafe_jax.models.head import Hints, Variant
from unisafe_jax.models.registry import FALLBACK_VARIANT, VariantRegistry
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.runs.task import Task
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.store import Store
from unisafe_jax.training.calibration_set import select_calibration_rows
from unisafe_jax.training.config import TrainConfig
from unisafe_jax.training.dataset_rows import DatasetRows, RowBuilder
from unisafe_jax.training.executors import TrainingData
from unisafe_jax.training.loop import PADDING_ROW, Batch, FoldIndices
from unisafe_jax.training.task_selection import TaskGroup, TaskSelection
from unisafe_jax.training.variant_selection import get_components

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskDataset:
    """Everything that training needs to know about one task.

    Attributes:
        task: The untrained task. Its `variants` are those that the data can train.
        definitions: Those of its variants that have weights, by name.
        rows: The N rows, with their embeddings, `fold_ids` and `is_validation`.
        labels: The class index (N,) of each row, or UNLABELLED.
        is_random_sample: A mask (N,) of the validation rows that calibration may use.
        widths: The image and text embedding widths; 0 for a modality that no training post has.
        hints: What the store knows about its embeddings, for `Head.adapt`.
    """

    task: Task
    definitions: dict[str, Variant]
    rows: DatasetRows
    labels: np.ndarray
    is_random_sample: np.ndarray
    widths: tuple[int, int]
    hints: Hints

    def count_classes(self, mask: np.ndarray) -> np.ndarray:
        """Returns the number of rows (K,) of each class, among those where `mask` (N,) is true."""
        return _count_classes(self.task, self.labels[mask])


def build_datasets(
    selection: TaskSelection, config: TrainConfig, registry: VariantRegistry
) -> list[TaskDataset]:
    """Assigns folds, adds the other stores' posts, and validates the result.

    Args:
        selection: The result of `select_tasks`.
        config: The flags.
        registry: The variants by name, including the user's.

    Returns:
        A data set for each task, the main label first.

    Raises:
        UserError: A class has too few posts, or no variant applies to the data.
    """
    widths = _find_widths(selection)
    hints = _create_hints(selection.store, widths)
    _log_unused_posts(selection.groups[0], widths)
    row_builder = RowBuilder(config, widths)
    datasets = []
    for group in selection.groups:
        _check_labelled_posts(group, config.folds)
        rows = row_builder.build_rows(group)
        for task, labels in zip(group.tasks, rows.labels.T, strict=True):
            _check_classes(task, rows, labels, reads=(True, True))
            variants = _select_applicable_variants(task, registry, rows, labels, widths)
            definitions = {
                name: task.define_variant(name, registry, len(task.classes))
                for name in variants
                if name != FALLBACK_VARIANT
            }
            is_model_selected = [task.find_model_selected(s) for s in rows.validation_splits]
            calibration_set = select_calibration_rows(
                labels[rows.is_validation], np.concatenate(is_model_selected)
            )
            is_random_sample = np.zeros(len(labels), bool)
            is_random_sample[rows.is_validation] = calibration_set.mask
            task = replace(
                task,
                variants=variants,
                is_biased=calibration_set.is_biased,
                base_rate=calibration_set.base_rate,
            )
            datasets.append(
                TaskDataset(task, definitions, rows, labels, is_random_sample, widths, hints)
            )
    return datasets


def build_training_data(datasets: Sequence[TaskDataset], reads: tuple[bool, bool]) -> TrainingData:
    """Returns the input of one compiled program.

    Args:
        datasets: The data sets of all T tasks that share their rows.
        reads: Whether the head reads (image, text). Rows with nothing that it reads are dropped.
    """
    rows = datasets[0].rows
    is_readable = (rows.features.present & reads).any(1)
    image, text, present = rows.select_features(is_readable)
    labels = rows.labels[is_readable].astype(np.float32)
    is_held_out = rows.fold_ids[is_readable] == np.arange(rows.fold_count)[:, None]
    folds = FoldIndices(
        train_rows=_convert_to_padded_indices(~is_held_out),
        validation_rows=_convert_to_padded_indices(is_held_out & rows.is_validation[is_readable]),
    )
    return TrainingData(Batch(image, text, present & reads, labels), folds, datasets[0].hints)


def _convert_to_padded_indices(masks: np.ndarray) -> np.ndarray:
    """Turns masks (F, N) into indices (F, max), of one length so that folds share a program."""
    indices = np.full((len(masks), masks.sum(1).max()), PADDING_ROW, np.int32)
    for fold_indices, mask in zip(indices, masks, strict=True):
        fold_indices[: mask.sum()] = np.flatnonzero(mask)
    return indices


def _find_widths(selection: TaskSelection) -> tuple[int, int]:
    """The heads read the modalities that the first task group's first labelled split has."""
    posts = next(split for split in selection.groups[0].splits if split.is_labelled.any())
    split = posts.drop_unlabelled().split
    encoder = selection.store.encoder
    is_encoded = [
        not encoder or bool(encoder.get_backbones_for_modality(modality)) for modality in (0, 1)
    ]
    image_width, text_width = np.where(split.present.any(0) & is_encoded, split.widths, 0).tolist()
    if not image_width and not text_width:
        raise UserError(f"No labelled post of {split.directory} has an image or a text.")
    return image_width, text_width


def _create_hints(store: Store, widths: tuple[int, int]) -> Hints:
    image_encoder_ids = _get_encoder_ids(store.encoder, 0, widths[0])
    text_encoder_ids = _get_encoder_ids(store.encoder, 1, widths[1])
    return Hints(image_encoder_ids, text_encoder_ids, store.load_prompt_directions())


def _get_encoder_ids(encoder: EncoderSettings | None, modality: int, width: int) -> np.ndarray:
    """Returns, for each value of a modality's embedding, the index of the encoder that gave it."""
    widths = encoder.get_widths(modality) if encoder else []
    if not width or sum(widths) != width:
        widths = [max(width, 1)]
    return np.repeat(np.arange(len(widths), dtype=np.int32), widths)


def _log_unused_posts(group: TaskGroup, widths: tuple[int, int]) -> None:
    for posts in group.splits:
        name = posts.split.name
        if unlabelled_count := np.count_nonzero(~posts.is_labelled):
            log.info("%s: %d posts have no label; left out.", name, unlabelled_count)
        if posts.is_labelled.any():
            present = posts.drop_unlabelled().split.present & (np.array(widths) > 0)
            if empty_count := np.count_nonzero(~present.any(1)):
                log.warning(
                    "%s: %d posts have neither image nor text; left out.", name, empty_count
                )


def _count_classes(task: Task, labels: np.ndarray) -> np.ndarray:
    return np.bincount(labels[labels >= 0], minlength=len(task.classes))


def _describe_counts(task: Task, counts: np.ndarray) -> str:
    pairs = zip(task.classes, counts, strict=True)
    return format_list((f"{count:,} {quote_truncated(name)}" for name, count in pairs), 12)


def _check_labelled_posts(group: TaskGroup, fold_count: int) -> None:
    """Logs the first store's class counts, and checks what fold assignment relies on."""
    training_splits = group.splits if fold_count else group.splits[:-1]
    for column, task in enumerate(group.tasks):
        counts = _count_classes(
            task, np.concatenate([s.labels[:, column] for s in training_splits])
        )
        log.info("Training posts for %s: %s.", task.description, _describe_counts(task, counts))
        if counts.min() < fold_count:
            rarest_class = quote_truncated(task.classes[counts.argmin()])
            raise UserError(
                f"The class {rarest_class} of {task.description} has {counts.min()} training "
                f"posts, and --folds={fold_count} needs at least one for each fold. "
                f"{task.rare_class_remedy}"
            )
        dev_split = group.splits[-1]
        if not fold_count and not _count_classes(task, dev_split.labels[:, column]).any():
            raise UserError(
                f"{dev_split.split.directory} has no label of {task.description}. Cross-validate "
                "without it: --folds=5 --dev_split=none."
            )


def _check_classes(
    task: Task, rows: DatasetRows, labels: np.ndarray, reads: tuple[bool, bool]
) -> None:
    """Among the rows that a head reads, training needs every class, and each fold's AUROC two."""
    is_readable = (rows.features.present & reads).any(1)
    modalities = " or ".join(
        name for name, is_read in zip(MODALITIES, reads, strict=True) if is_read
    )
    counts = _count_classes(task, labels[is_readable & rows.is_train])
    if not counts.all():
        first_split, _ = rows.splits[0]
        raise UserError(
            f"Training needs posts of every class of {task.description}, but the posts of "
            f"{first_split.directory} with {modalities} are {_describe_counts(task, counts)}. "
            f"{task.rare_class_remedy}"
        )
    for fold_id in range(rows.fold_count):
        is_validation = is_readable & rows.is_validation & (rows.fold_ids == fold_id)
        counts = _count_classes(task, labels[is_validation])
        if np.count_nonzero(counts) < 2:
            location = f"fold {fold_id} of --folds={rows.fold_count}"
            if rows.fold_count == 1:
                location = str(rows.validation_splits[0].directory)
            raise UserError(
                f"Validation needs posts of two classes of {task.description}, but the posts of "
                f"{location} with {modalities} are {_describe_counts(task, counts)}. Label more "
                "posts, or cross-validate with few --folds."
            )


def _select_applicable_variants(
    task: Task,
    registry: VariantRegistry,
    rows: DatasetRows,
    labels: np.ndarray,
    widths: tuple[int, int],
) -> tuple[str, ...]:
    """Drops, with a warning, the variants that need posts which the data lacks."""
    skipped_by_reason = defaultdict(list)
    applicable = []
    for name in task.variants:
        components = [
            task.define_variant(c, registry, len(task.classes)) for c in get_components(name)
        ]
        reasons = (_get_skip_reason(task, variant, rows, labels, widths) for variant in components)
        if reason := next(filter(None, reasons), None):
            skipped_by_reason[reason].append(name)
        else:
            applicable.append(name)
    messages = [
        f"{reason}, so these variants do not apply: {format_list(names)}."
        for reason, names in skipped_by_reason.items()
    ]
    if not applicable:
        remedy = "Choose other --variants, or set `required_modalities` in a --heads variant."
        raise UserError(" ".join([*messages, remedy]))
    for message in messages:
        log.warning("%s", message)
    return tuple(applicable)


def _get_skip_reason(
    task: Task, variant: Variant, rows: DatasetRows, labels: np.ndarray, widths: tuple[int, int]
) -> str | None:
    for width, is_needed, name in zip(
        widths, variant.required_modalities, ("images", "captions"), strict=True
    ):
        if is_needed and not width:
            return f"The training posts have no {name}"
    try:
        _check_classes(task, rows, labels, variant.head.reads)
    except UserError:
        return "The posts with one modality lack a class"
    return None
