"""Saves the state of fine-tuning after each epoch, so that an interrupted job can resume."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from unisafe_jax.errors import UserError
from unisafe_jax.files.atomic_file import write_file_atomically
from unisafe_jax.id4fusion.members import History


class EpochCheckpoints:
    """The weights of the last and the selected epoch, and the last epoch's optimiser state.

    Args:
        directory: Where the files are kept.
        model: The model to save and restore.
        optimizer: Its optimiser, with all of the model's parameters in one group.
    """

    def __init__(self, directory: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._directory = directory
        self._model = model
        self._optimizer = optimizer
        self._optimizer_path = directory / "optimizer.safetensors"

    def save_epoch(self, history: History, selected_epoch: int) -> None:
        """Saves the last epoch of `history`, and deletes the weights of unselected earlier ones."""
        weights_path = self._get_weights_path(len(history))
        _save_tensors(weights_path, self._model.state_dict())
        optimizer_tensors = {
            f"{parameter_index}.{name}": tensor
            for parameter_index, state in self._optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }
        # Writing this file commits the epoch: the length of its history identifies the weights.
        _save_tensors(self._optimizer_path, optimizer_tensors, history=json.dumps(history))
        for path in self._directory.glob("epoch*"):
            if path not in (weights_path, self._get_weights_path(selected_epoch)):
                path.unlink()

    def restore_last_epoch(self) -> History:
        """Restores the model and optimiser, and returns the history, or [] if none is saved."""
        if not self._optimizer_path.exists():
            return []
        with self._wrap_read_errors():
            with safe_open(self._optimizer_path, "pt") as file:
                history: History = json.loads(file.metadata()["history"])
            optimizer_tensors = load_file(self._optimizer_path)
        self.restore_weights(len(history))
        parameters = list(self._model.parameters())
        for key, tensor in optimizer_tensors.items():
            parameter_index, _, name = key.partition(".")
            parameter = parameters[int(parameter_index)]
            # Fused Adam needs each moment in its parameter's memory format. The step is a scalar.
            buffer = torch.empty_like(parameter) if tensor.ndim else parameter.new_empty(())
            self._optimizer.state[parameter][name] = buffer.copy_(tensor)
        return history

    def restore_weights(self, epoch: int) -> None:
        """Loads the weights of the last or the selected epoch, counted from 1."""
        with self._wrap_read_errors():
            self._model.load_state_dict(load_file(self._get_weights_path(epoch)))

    def _get_weights_path(self, epoch: int) -> Path:
        return self._directory / f"epoch{epoch}.safetensors"

    @contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(
                f"The checkpoint in {self._directory} is damaged ({error}). Delete that directory, "
                "and run the command again."
            ) from None


@contextmanager
def wrap_write_errors() -> Iterator[None]:
    """Converts SafetensorError, which safetensors raises for a full disk, to OSError."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(str(error)) from None


def _save_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    # safetensors refuses tensors that share memory or are not contiguous.
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    with write_file_atomically(path) as temporary_path, wrap_write_errors():
        save_file(copies, temporary_path, metadata)
