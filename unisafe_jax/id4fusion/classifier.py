"""Loads a pretrained text or image model with a two-class head, and runs its forward pass."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from encode.hub_timeout import cap_etag_timeout
from encode.linear_kernels import choose_device, choose_matmul_dtype
from encode.options import Hardware
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.text import expand_user_path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# By default, transformers asks a web service to convert a model that has no safetensors file.
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"

import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

# The keyword arguments of a model's forward pass, for a batch of B posts.
ModelInputs = dict[str, Tensor]
# A layer with this many outputs is taken to be the classification head.
_CLASS_COUNT = 2
# A probability must not be 0, because a store represents an absent modality by zeros.
_MIN_PROBABILITY = 1e-7


class MemberClassifier:
    """A binary classifier of one modality, which runs in mixed precision.

    Args:
        source: A Hugging Face name, or a directory.
        modality: `image` or `text`.
        hardware: The device and the precision.

    Attributes:
        model: The transformers model, on `device`.
        tokenizer: Its tokenizer, or None for an image model.
        dtype: The operand type of matmuls and convolutions.

    Raises:
        UserError: The model cannot be loaded, or lacks pretrained weights outside its head.
    """

    def __init__(self, source: str, modality: str, hardware: Hardware) -> None:
        self.source = source
        self.modality = modality
        self.device = choose_device(hardware.device)
        self.dtype = _choose_dtype(hardware.precision, self.device)
        with self.wrap_model_errors():
            cap_etag_timeout()
            directory = expand_user_path(source)
            location = str(directory) if directory.is_dir() else source
            self.model = _load_model(location, modality, self.device)
            self.tokenizer: Any = _load_tokenizer(location) if modality == "text" else None
        self.model.to(self.device, memory_format=torch.channels_last)
        for layer in self.model.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == _CLASS_COUNT:
                layer.forward = _create_float32_forward(layer)  # type: ignore[method-assign]

    @contextmanager
    def wrap_model_errors(self) -> Iterator[None]:
        """Converts any exception to a UserError that names this model."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise UserError(f"{self.source} ran out of GPU memory. Lower --batch_size.") from None
        except Exception as error:  # huggingface_hub, transformers and timm share no error type.
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"Could not use the {self.modality} model {self.source}: {reason}. Check its name "
                f"and the network connection, or set --{self.modality}_models to another model or "
                "to a directory that has a model.safetensors."
            ) from None

    @property
    def has_attention(self) -> bool:
        """Whether the model has attention layers, which tells a ViT from a CNN."""
        return any("Attention" in type(layer).__name__ for layer in self.model.modules())

    def compute_logits(self, inputs: ModelInputs) -> Tensor:
        """Returns float32 logits (B, 2)."""
        inputs = {name: tensor.to(self.device) for name, tensor in inputs.items()}
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(**inputs).logits.float()

    def predict_probabilities(self, inputs: ModelInputs) -> np.ndarray:
        """Returns the probabilities (B,) of the positive class, strictly between 0 and 1."""
        with torch.inference_mode():
            probabilities = self.compute_logits(inputs).softmax(1)[:, 1].cpu().numpy()
        if np.isnan(probabilities).any():
            raise UserError(
                f"The output of {self.source} is NaN. Lower its learning rate, or pass "
                "--precision=float32."
            )
        return probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)

    def freeze_weights(self) -> Self:
        """Prepares for inference only, by casting the weights once instead of at every call."""
        self.model.eval().requires_grad_(False)
        for layer in self.model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and len(layer.weight) != _CLASS_COUNT:
                layer.to(self.dtype)
        return self

    def save_model(self, directory: Path) -> None:
        """Writes the model and its tokenizer in the format of transformers."""
        self.model.save_pretrained(directory)
        if self.modality == "text":
            self.tokenizer.save_pretrained(directory)


def _choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Unlike export, `auto` prefers bfloat16 on a GPU, because it needs no loss scaling."""
    is_automatic_on_gpu = precision == "auto" and device.type == "cuda"
    if is_automatic_on_gpu and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return choose_matmul_dtype(precision, device)


def _create_float32_forward(layer: nn.Linear) -> Callable[..., Tensor]:
    """Exempts the head from autocast: half-precision logits would give many posts equal scores."""

    def forward(inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return F.linear(inputs.float(), layer.weight, layer.bias)

    return forward


def _load_model(location: str, modality: str, device: torch.device) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        location, num_labels=_CLASS_COUNT, trust_remote_code=False
    )
    # timm also saves the pretrained head's size in model_args, which conflicts with num_labels.
    if model_args := getattr(config, "model_args", None):
        model_args.pop("num_classes", None)
    model_class: Any = transformers.AutoModelForImageClassification
    if modality == "text":
        model_class = transformers.AutoModelForSequenceClassification
    model, loading_info = model_class.from_pretrained(
        location,
        config=config,
        ignore_mismatched_sizes=True,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
        # On a CPU, separate matmuls are faster than the fused attention kernel.
        attn_implementation="eager" if device.type == "cpu" else None,
    )
    _check_pretrained_weights(model, loading_info)
    return model


def _check_pretrained_weights(model: Any, loading_info: dict[str, Any]) -> None:
    """transformers initializes any missing weight randomly. Only the head and pooler may be."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    mismatched_names = [name for name, *_ in loading_info["mismatched_keys"]]
    missing_names = [
        name
        for name in [*loading_info["missing_keys"], *mismatched_names]
        if name.startswith(f"{model.base_model_prefix}.")
        and "pooler" not in name
        # The head of a timm model is inside the base model.
        and shapes[name][:1] != (_CLASS_COUNT,)
    ]
    if missing_names:
        raise ValueError(f"it has no weights for {format_list(sorted(missing_names), 3)}")


def _load_tokenizer(location: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    if tokenizer.pad_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError("its tokenizer has no padding token or no vocabulary")
    return tokenizer
