"""A backbone's towers: its functions from pixels and from tokens to unit vectors."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from encode.captions import CaptionTokenizer
from encode.fused_transformer import (
    can_fuse_image_tower,
    can_fuse_text_tower,
    fuse_image_tower,
    fuse_text_tower,
)
from encode.image_transforms import ResizeSpec
from encode.linear_kernels import TensorFunction
from encode.mixed_precision import wrap_mixed_precision
from encode.model_loading import load_model, load_tokenizer
from encode.model_resolution import ResolvedModel, convert_loading_errors
from unisafe_jax.errors import UserError
from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings

# OpenCLIP's name of each value of --resize.
_NATIVE_RESIZE_MODES = {"shortest": "crop", "longest": "pad", "squash": "squash"}


class ImageTower:
    """Maps uint8 pixels (B, H, W, 3) to unit vectors (B, D).

    Attributes:
        resize_spec: How frames must be resized to give those pixels.
    """

    def __init__(self, model: Any, settings: EncoderSettings, dtype: torch.dtype) -> None:
        config = model.visual.preprocess_cfg
        self.resize_spec = _create_resize_spec(config, settings.resize)
        device = next(model.parameters()).device
        self._mean = 255 * torch.tensor(config["mean"], device=device).view(-1, 1, 1)
        self._std = 255 * torch.tensor(config["std"], device=device).view(-1, 1, 1)
        self._forward: TensorFunction
        if can_fuse_image_tower(model.visual):
            fuse_image_tower(model.visual, dtype, settings.int8)
            self._forward = model.encode_image
        elif settings.int8:
            raise UserError(
                "--int8, which --preset=fast sets, supports only OpenCLIP's standard ViT image "
                "towers. Others, such as SigLIP's, need --noint8. --image_size works with all."
            )
        else:
            self._forward = wrap_mixed_precision(model.visual, model.encode_image, dtype)

    def __call__(self, pixels: Tensor) -> Tensor:
        return F.normalize(self._forward((pixels.permute(0, 3, 1, 2) - self._mean) / self._std))


def _create_resize_spec(preprocess_config: dict[str, Any], resize_mode: str) -> ResizeSpec:
    height, width = np.broadcast_to(preprocess_config["size"], 2).tolist()
    if resize_mode == "native":
        resize_mode = _NATIVE_RESIZE_MODES[preprocess_config["resize_mode"]]
    interpolation = preprocess_config["interpolation"].replace("random", "bicubic")
    return ResizeSpec((width, height), resize_mode, Image.Resampling[interpolation.upper()])


class TextTower:
    """Maps tokens (B, L) to unit vectors (B, D). L must be at least what `compute_lengths` gives.

    Attributes:
        tokenizer: Produces those tokens.
    """

    def __init__(
        self, model: Any, tokenizer: Any, settings: EncoderSettings, dtype: torch.dtype
    ) -> None:
        self.tokenizer = CaptionTokenizer(tokenizer, settings.long_text)
        sample_tokens = tokenizer(["a"]).to(next(model.parameters()).device)
        self._padding_id = int(sample_tokens[0, -1])
        self._can_trim_padding = True
        if can_fuse_text_tower(model):
            self._forward = fuse_text_tower(model, dtype)
        elif hasattr(model, "encode_text"):
            self._can_trim_padding = self._is_padding_ignored(model.encode_text, sample_tokens)
            text_module = getattr(model, "text", model)
            self._forward = wrap_mixed_precision(text_module, model.encode_text, dtype)
        else:
            forward = partial(_compute_mean_hidden_state, model, self.compute_lengths)
            self._forward = wrap_mixed_precision(model, forward, dtype)

    def __call__(self, tokens: Tensor) -> Tensor:
        return F.normalize(self._forward(tokens))

    def compute_lengths(self, tokens: Tensor) -> Tensor:
        """Returns (B,): how many leading positions of each row of `tokens` (B, L) are needed."""
        positions = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        is_needed = (tokens != self._padding_id) | (not self._can_trim_padding)
        # CLIP's padding id is also the token "!", so only the trailing run of it is padding.
        return (is_needed * positions).amax(1).clamp_min(1)

    def trim_padding(self, tokens: Tensor) -> Tensor:
        """Returns `tokens` (B, L) without the positions that no row needs."""
        return tokens[:, : int(self.compute_lengths(tokens).max())]

    def _is_padding_ignored(self, forward: TensorFunction, tokens: Tensor) -> bool:
        """Some towers attend to the padding or pool it. A trial works for any architecture."""
        try:
            trimmed_output = forward(self.trim_padding(tokens))
        except RuntimeError, IndexError, ValueError:
            return False
        return bool(torch.dist(F.normalize(trimmed_output), F.normalize(forward(tokens))) < 1e-4)


def _compute_mean_hidden_state(
    model: Any, compute_lengths: TensorFunction, tokens: Tensor
) -> Tensor:
    """Returns (B, D): a Hugging Face model's last hidden states, averaged without the padding."""
    mask = torch.arange(tokens.shape[1], device=tokens.device) < compute_lengths(tokens)[:, None]
    states = model(input_ids=tokens, attention_mask=mask.long()).last_hidden_state
    return (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Towers(NamedTuple):
    """A loaded backbone. `image` is None for a text model."""

    backbone: Backbone
    image: ImageTower | None
    text: TextTower


def load_towers(
    resolved: ResolvedModel, settings: EncoderSettings, device: torch.device, dtype: torch.dtype
) -> Towers:
    """Loads a backbone for inference on `device`, with matmuls in `dtype`.

    Raises:
        UserError: The model cannot be loaded, or does not support `settings`.
    """
    backbone = resolved.backbone
    tokenizer = load_tokenizer(resolved)
    model = load_model(resolved, settings.image_size).to(device)
    image_tower = None
    if backbone.reads_images:
        _check_image_size(model.visual, backbone, settings.image_size)
        image_tower = ImageTower(model, settings, dtype)
    text_tower = TextTower(model, tokenizer, settings, dtype)
    with convert_loading_errors(backbone), torch.inference_mode():
        sample_tokens = text_tower.trim_padding(tokenizer(["a"]).to(device))
        width = text_tower(sample_tokens).shape[1]
        if width != backbone.width:
            raise ValueError(
                f"its vectors have {width} values, but its configuration says {backbone.width}"
            )
    return Towers(backbone, image_tower, text_tower)


def _check_image_size(visual: torch.nn.Module, backbone: Backbone, image_size: int) -> None:
    """OpenCLIP would silently ignore the pixels after the last whole patch."""
    strides = (layer.stride[0] for layer in visual.modules() if isinstance(layer, torch.nn.Conv2d))
    stride = next(strides, 1)
    if image_size % stride:
        next_multiple = image_size + -image_size % stride
        raise UserError(
            f"{backbone} reads images with a stride of {stride} pixels, so it would ignore their "
            f"edges with --image_size={image_size}. Pass a multiple of {stride}, such as "
            f"{next_multiple}."
        )
