"""The training loop of one classifier."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from unisafe_jax.errors import UserError
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.id4fusion.config import FinetuneConfig
from unisafe_jax.id4fusion.datasets import Dataset
from unisafe_jax.id4fusion.epoch_checkpoints import EpochCheckpoints
from unisafe_jax.id4fusion.members import History
from unisafe_jax.progress import create_progress_bar

log = logging.getLogger(__name__)


class Trainer:
    """Fine-tunes `classifier` in place.

    As in the paper, a text model uses AdamW and balanced class weights, and an image model uses
    Adam and no class weights.
    """

    def __init__(self, classifier: MemberClassifier, config: FinetuneConfig) -> None:
        self._classifier = classifier
        self._config = config
        if classifier.modality == "text":
            self._learning_rate_flag = "text_learning_rate"
        elif classifier.has_attention:
            self._learning_rate_flag = "vit_learning_rate"
        else:
            self._learning_rate_flag = "cnn_learning_rate"
        self.learning_rate: float = getattr(config, self._learning_rate_flag)
        optimizer_class = torch.optim.AdamW if classifier.modality == "text" else torch.optim.Adam
        self._optimizer = optimizer_class(
            classifier.model.parameters(), self.learning_rate, fused=True
        )

    def run_trial_step(self, dataset: Dataset, batch_size: int) -> None:
        """Raises any error that a training step would. The weights are unusable afterwards."""
        classifier = self._classifier
        classifier.model.train()
        rng = np.random.default_rng(0)
        _, inputs = next(dataset.iter_training_batches(batch_size, rng, classifier.device))
        # GPU memory peaks in the second step, because the first allocates Adam's moments.
        step_count = 2 if classifier.device.type == "cuda" else 1
        for _ in range(step_count):
            classifier.compute_logits(inputs).sum().backward()
            self._optimizer.step()

    def run_epoch(
        self,
        epoch: int,
        dataset: Dataset,
        labels: np.ndarray,
        on_step: Callable[[], object] = lambda: None,
    ) -> float:
        """Trains for one epoch, and leaves the model in evaluation mode.

        Args:
            epoch: With --seed, it determines all random numbers, so resuming changes no result.
            dataset: The N training posts.
            labels: Their binary labels (N,).
            on_step: Called after each optimiser step.

        Returns:
            The mean loss.
        """
        classifier = self._classifier
        device = classifier.device
        rng = np.random.default_rng([self._config.seed, epoch])
        torch.manual_seed(int(rng.integers(2**63)))
        scaler = torch.GradScaler(device.type, enabled=classifier.dtype == torch.float16)
        targets = torch.tensor(labels, dtype=torch.long, device=device)
        class_weights = None
        if classifier.modality == "text":
            class_weights = len(labels) / (2 * targets.bincount())

        loss_sum = torch.zeros((), device=device)
        classifier.model.train()
        for rows, inputs in dataset.iter_training_batches(self._config.batch_size, rng, device):
            loss = F.cross_entropy(classifier.compute_logits(inputs), targets[rows], class_weights)
            scaler.scale(loss).backward()
            scaler.step(self._optimizer)
            scaler.update()
            self._optimizer.zero_grad()
            loss_sum += loss.detach() * len(rows)
            on_step()
        classifier.model.eval()
        return float(loss_sum) / len(labels)

    def run_all_epochs(
        self,
        member_name: str,
        dataset: Dataset,
        labels: np.ndarray,
        compute_dev_metrics: Callable[[], dict[str, float]],
        checkpoint_directory: Path,
    ) -> tuple[int, History]:
        """Trains the remaining epochs, and then loads the weights that --keep_epoch selects.

        Args:
            member_name: The name to use in messages.
            dataset: The N training posts.
            labels: Their binary labels (N,).
            compute_dev_metrics: Evaluates the current weights. Its result includes `macro_f1`.
            checkpoint_directory: Where each epoch is saved. Training resumes from its last epoch.

        Returns:
            The selected epoch, counted from 1, and the metrics of all epochs.

        Raises:
            UserError: The loss is not finite, or a checkpoint is damaged.
        """
        checkpoints = EpochCheckpoints(
            checkpoint_directory, self._classifier.model, self._optimizer
        )
        history = checkpoints.restore_last_epoch()
        if history:
            log.info("Resuming %s after epoch %d.", member_name, len(history))
        step_count = math.ceil(len(labels) / self._config.batch_size)
        for epoch in range(len(history) + 1, self._config.epochs + 1):
            start_time = time.perf_counter()
            description = f"{member_name}, epoch {epoch} of {self._config.epochs}"
            with create_progress_bar(step_count, "steps", description) as bar:
                loss = self.run_epoch(epoch, dataset, labels, bar.update)
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss of {member_name} became NaN or infinite in epoch {epoch}. Lower "
                    f"--{self._learning_rate_flag}={self.learning_rate:g}."
                )
            dev_metrics = compute_dev_metrics()
            seconds = time.perf_counter() - start_time
            history.append(dev_metrics | {"train_loss": loss, "seconds": seconds})
            log.info("Training loss %.4f, dev macro-F1 %.4f.", loss, dev_metrics["macro_f1"])
            checkpoints.save_epoch(history, self._select_epoch(history))
        selected_epoch = self._select_epoch(history)
        checkpoints.restore_weights(selected_epoch)
        return selected_epoch, history

    def _select_epoch(self, history: History) -> int:
        if self._config.keep_epoch == "last":
            return len(history)
        return int(np.argmax([metrics["macro_f1"] for metrics in history])) + 1
