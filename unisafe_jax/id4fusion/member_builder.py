"""Builds each member's directory, which has its fine-tuned model and its probabilities."""

import json
import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from encode.content_index import ContentIndex
from encode.options import Hardware
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.atomic_file import write_file_atomically
from unisafe_jax.files.checksums import hash_json, hash_model, list_model_files
from unisafe_jax.files.job_state import fingerprint_flags
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.id4fusion.config import FinetuneConfig, SplitNames, fingerprint_model
from unisafe_jax.id4fusion.datasets import CaptionDataset, Dataset, ImageDataset
from unisafe_jax.id4fusion.epoch_checkpoints import wrap_write_errors
from unisafe_jax.id4fusion.image_preprocessing import FRAME_SHAPE
from unisafe_jax.id4fusion.member_data import MemberData
from unisafe_jax.id4fusion.members import MemberRecord, MemberSpec
from unisafe_jax.id4fusion.text_preprocessing import create_caption_metadata
from unisafe_jax.id4fusion.trainer import Trainer
from unisafe_jax.progress import create_progress_bar
from unisafe_jax.runs.metrics import compute_binary_metrics, logit
from unisafe_jax.store.split_selection import require_both_classes

log = logging.getLogger(__name__)
_RECORD_FILE = "member.record"
_MAX_NAME_LENGTH = 80
# These flags do not affect a member's weights, so its fingerprint excludes them.
_ENSEMBLE_FLAGS = ("--text_models", "--image_models", "--text_weight", "--join_weight")
_UNUSED_FLAGS_BY_MODALITY = {
    "text": ("--cnn_learning_rate", "--vit_learning_rate"),
    "image": ("--text_learning_rate", "--max_tokens"),
}


class MemberBuilder:
    """Selects, fine-tunes and scores the members of one job.

    Each member is cached under a fingerprint of everything that determines its weights. A job with
    a changed ensemble therefore trains only the new members.

    Args:
        content_index: The posts. What the members leave unread is recorded in it.
        split_names: The splits to train and validate on.
        config: The flags.
        hardware: The device and the precision.
        cache_directory: Where trained members and epoch checkpoints are kept until the job ends.
    """

    def __init__(
        self,
        content_index: ContentIndex,
        split_names: SplitNames,
        config: FinetuneConfig,
        hardware: Hardware,
        cache_directory: Path,
    ) -> None:
        self._content_index = content_index
        self._split_names = split_names
        self._config = config
        self._hardware = hardware
        self._cache_directory = cache_directory
        self._data = MemberData(content_index, config.max_tokens, cache_directory)

    def select_members(self) -> list[MemberSpec]:
        """Returns the members whose modality the training posts have, after validating all of them.

        Raises:
            UserError: No member applies, a model cannot be trained, or a split lacks a class.
        """
        specs: list[MemberSpec] = []
        for modality in ("text", "image"):
            for model in self._select_models(modality):
                specs.append(MemberSpec(_create_name(model, modality, specs), model, modality))
        if not specs:
            raise UserError(
                f"No model reads a modality that the split {self._split_names.train} has. Name a "
                "model in --text_models or --image_models."
            )
        for spec in specs:
            self._check_trainable(spec)
        for modality in dict.fromkeys(spec.modality for spec in specs):
            for split_name in self._split_names:
                rows = self._data.find_readable_rows(split_name, modality)
                _, labels = self._data.select_labelled_rows(split_name, rows)
                require_both_classes(labels, f"The split {split_name}", f"readable {modality}")
        return specs

    def build_member(
        self, spec: MemberSpec, output_directory: Path, previous_directories: Sequence[Path]
    ) -> MemberRecord:
        """Trains or reuses a member, and scores every split with it.

        Args:
            spec: One of the results of `select_members`.
            output_directory: Receives the model files, the record, and a SPLIT.npy for each split.
            previous_directories: The members of the run that is being replaced, for reuse.
        """
        model_directory, record = self._find_or_train(spec, previous_directories)
        output_directory.mkdir(parents=True)
        for path in (*list_model_files(model_directory), model_directory / _RECORD_FILE):
            shutil.copyfile(path, output_directory / path.name)
        # Loading the saved model, as serving does, gives the same probabilities as serving.
        classifier = MemberClassifier(
            str(output_directory), spec.modality, self._hardware
        ).freeze_weights()
        self._write_probabilities(classifier, output_directory)
        if spec.modality == "text":
            self._record_caption_metadata(classifier)
        # A reused member can have been trained under another name, or from another directory.
        return replace(record, name=spec.name, model=spec.model)

    def _select_models(self, modality: str) -> list[str]:
        models = self._config.get_models(modality)
        posts = self._content_index.splits[self._split_names.train]
        if not models or any(post.text if modality == "text" else post.images for post in posts):
            return models
        log.warning(
            "The training posts have no %s, so these models are skipped: %s.",
            modality,
            format_list(models),
        )
        return []

    def _check_trainable(self, spec: MemberSpec) -> None:
        """Runs one training step, so that no model fails after the others have trained."""
        classifier = MemberClassifier(spec.model, spec.modality, self._hardware)
        # A GPU gets the largest possible batch, to detect that its memory is too small.
        batch_size = max(2, self._config.batch_size) if classifier.device.type == "cuda" else 2
        max_tokens = self._config.max_tokens
        dataset: Dataset
        with classifier.wrap_model_errors():
            if spec.modality == "text":
                captions = ["a " * max_tokens] * batch_size
                dataset = CaptionDataset(captions, classifier.tokenizer, max_tokens)
            else:
                blank_frames = np.zeros((1, *FRAME_SHAPE), np.uint8)
                dataset = ImageDataset(blank_frames, [range(1)] * batch_size)
            Trainer(classifier, self._config).run_trial_step(dataset, batch_size)

    def _find_or_train(
        self, spec: MemberSpec, previous_directories: Sequence[Path]
    ) -> tuple[Path, MemberRecord]:
        """Returns a directory that has the trained member, and the member's record."""
        fingerprint = self._compute_fingerprint(spec)
        model_directory = self._cache_directory / fingerprint / "finished"
        checkpoint_directory = self._cache_directory / fingerprint / "epochs"
        for directory in (model_directory, *previous_directories):
            if record := _read_matching_record(directory, fingerprint):
                log.info("%s is already trained.", spec.name)
                return directory, record
        record = self._train_member(spec, model_directory, checkpoint_directory)
        _write_record(model_directory, fingerprint, record)
        shutil.rmtree(checkpoint_directory)
        return model_directory, record

    def _compute_fingerprint(self, spec: MemberSpec) -> str:
        flags = fingerprint_flags(self._config)
        for flag in (*_ENSEMBLE_FLAGS, *_UNUSED_FLAGS_BY_MODALITY[spec.modality]):
            del flags[flag]
        digests = self._content_index.digests
        data_digests = []
        for split_name in self._split_names:
            data_digests.append(digests[f"the rows of {split_name}"])
            if spec.modality == "image":
                data_digests.append(digests[f"the images of {split_name}"])
        model_fingerprint = fingerprint_model(spec.model)
        return hash_json(
            [model_fingerprint, spec.modality, flags, self._hardware.precision, data_digests]
        )

    def _train_member(
        self, spec: MemberSpec, model_directory: Path, checkpoint_directory: Path
    ) -> MemberRecord:
        torch.manual_seed(self._config.seed)  # Loading initializes the head randomly.
        classifier = MemberClassifier(spec.model, spec.modality, self._hardware)
        log.info("Training %s on %s in %s.", spec.model, classifier.device, classifier.dtype)
        train_name, dev_name = self._split_names
        if spec.modality == "text":
            # As in the paper, a text model trains on every post, with a placeholder for no text.
            train_rows = np.arange(len(self._content_index.splits[train_name]))
        else:
            train_rows = self._data.find_readable_rows(train_name, "image")
        train_rows, train_labels = self._data.select_labelled_rows(train_name, train_rows)
        train_dataset = self._data.create_dataset(classifier, train_name, train_rows)
        dev_rows = self._data.find_readable_rows(dev_name, spec.modality)
        dev_rows, dev_labels = self._data.select_labelled_rows(dev_name, dev_rows)
        dev_dataset = self._data.create_dataset(classifier, dev_name, dev_rows)

        def compute_dev_metrics() -> dict[str, float]:
            probabilities = dev_dataset.predict_probabilities(classifier)
            return compute_binary_metrics(logit(probabilities), dev_labels)

        trainer = Trainer(classifier, self._config)
        selected_epoch, history = trainer.run_all_epochs(
            spec.name, train_dataset, train_labels, compute_dev_metrics, checkpoint_directory
        )
        if spec.modality == "text":
            # Serving reads the limit from the saved tokenizer.
            classifier.tokenizer.model_max_length = self._config.max_tokens
        with wrap_write_errors():
            classifier.save_model(model_directory)
        return MemberRecord(
            name=spec.name,
            model=spec.model,
            modality=spec.modality,
            learning_rate=trainer.learning_rate,
            selected_epoch=selected_epoch,
            history=history,
            checksum=hash_model(model_directory),
        )

    def _write_probabilities(self, classifier: MemberClassifier, directory: Path) -> None:
        """Writes the probabilities (N,) of each split, with NaN for an unreadable post."""
        splits = self._content_index.splits
        with create_progress_bar(sum(map(len, splits.values())), "posts scored") as bar:
            for split_name, posts in splits.items():
                probabilities = np.full(len(posts), np.nan, np.float32)
                rows = self._data.find_readable_rows(split_name, classifier.modality)
                if len(rows):
                    dataset = self._data.create_dataset(classifier, split_name, rows)
                    probabilities[rows] = dataset.predict_probabilities(classifier)
                np.save(directory / f"{split_name}.npy", probabilities)
                bar.update(len(posts))

    def _record_caption_metadata(self, classifier: MemberClassifier) -> None:
        for split_name, posts in self._content_index.splits.items():
            for row, post in enumerate(posts):
                if caption := post.normalized_text:
                    metadata = create_caption_metadata(caption, classifier.tokenizer)
                    self._content_index.add_metadata(
                        [(split_name, row)], "text", metadata, is_read=True
                    )


def _create_name(model: str, modality: str, earlier_specs: Sequence[MemberSpec]) -> str:
    """Returns a unique member name, which is also a valid directory name."""
    stem = re.sub(r"[^a-z0-9._-]+", "-", Path(model).name.lower())
    name = f"{modality}.{stem[:_MAX_NAME_LENGTH].strip('.')}"
    if any(spec.name == name for spec in earlier_specs):
        return f"{name}.{len(earlier_specs)}"
    return name


def _write_record(directory: Path, fingerprint: str, record: MemberRecord) -> None:
    stored = {"identity": fingerprint, "record": record.to_json()}
    with write_file_atomically(directory / _RECORD_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(stored, indent=2))


def _read_matching_record(directory: Path, fingerprint: str) -> MemberRecord | None:
    """Returns the record in `directory`, if it has this fingerprint and its model is intact."""
    with suppress(OSError, ValueError, KeyError):
        stored = json.loads((directory / _RECORD_FILE).read_bytes())
        record = MemberRecord.from_json(stored["record"])
        if stored["identity"] == fingerprint and hash_model(directory) == record.checksum:
            return record
    return None
