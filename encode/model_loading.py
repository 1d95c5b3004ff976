"""Loads a resolved backbone's model and tokenizer, never with random weights or remote code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import open_clip
import torch
from open_clip.tokenizer import HFTokenizer
from torch.overrides import TorchFunctionMode

from encode.attribute_override import override_attribute
from encode.model_resolution import (
    CLIP_CONFIG_FILE,
    ResolvedModel,
    convert_loading_errors,
    get_pretrained_config,
    load_text_config,
)
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.store.encoder_settings import HUB_PREFIX, LOCAL_DIRECTORY_PREFIX

# Attention takes quadratic time, and a longer caption is split into windows.
_MAX_CONTEXT_LENGTH = 512
# The parts of a Hugging Face model that are never run, and so need no weights.
_UNUSED_MODULE_PREFIXES = ("pooler", "decoder")
_RANDOM_INITIALIZERS = ("uniform_", "normal_", "kaiming_uniform_")


def load_model(resolved: ResolvedModel, image_size: int = 0) -> Any:
    """Returns the frozen model on the CPU, in float32 and in eval mode.

    Args:
        resolved: The model's files.
        image_size: If not 0, the input size to which the position embeddings are interpolated.

    Raises:
        UserError: The weights are incomplete or damaged, or the model needs remote code.
    """
    with convert_loading_errors(resolved.backbone), _reject_remote_code(resolved):
        if resolved.backbone.reads_images:
            model = _load_clip_model(resolved, image_size)
        else:
            model = _load_text_model(resolved)
    return model.eval().requires_grad_(False)


def load_tokenizer(resolved: ResolvedModel) -> Any:
    """Returns a tokenizer with OpenCLIP's interface, for a Hugging Face text model too.

    Raises:
        UserError: The tokenizer's files are missing or damaged, or it needs remote code.
    """
    with convert_loading_errors(resolved.backbone), _reject_remote_code(resolved):
        if resolved.backbone.reads_images:
            return _load_clip_tokenizer(resolved)
        return _load_text_tokenizer(resolved)


@contextmanager
def _reject_remote_code(resolved: ResolvedModel) -> Iterator[None]:
    if not resolved.uses_transformers:
        yield
        return
    from transformers import dynamic_module_utils

    # When OpenCLIP calls it, transformers asks on the terminal whether to run a model's code. With
    # a timeout of 0 it raises instead.
    with override_attribute(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0):
        yield


def _load_clip_model(resolved: ResolvedModel, image_size: int) -> Any:
    backbone = resolved.backbone
    model_name = f"{LOCAL_DIRECTORY_PREFIX}{resolved.directory}"
    pretrained_options = {}
    if resolved.weights_file:
        model_name = backbone.name
        pretrained_options = {
            "pretrained": str(resolved.weights_file),
            "force_preprocess_cfg": get_pretrained_config(backbone.name, backbone.tag),
        }
    with _SkipRandomInit():
        model = open_clip.create_model(
            model_name,
            require_pretrained=True,
            force_image_size=image_size or None,
            **pretrained_options,
        )
    if not hasattr(model, "visual") or not hasattr(model, "encode_text"):
        raise UserError(
            f"--encoder={backbone.location} does not embed both images and text. Choose a CLIP or "
            "SigLIP model."
        )
    return model


def _load_text_model(resolved: ResolvedModel) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, loading_info = transformers.AutoModel.from_pretrained(
        resolved.directory,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
        # Every model supports this one, and a configuration could name a kernel to download.
        attn_implementation="eager",
    )
    # transformers initialises missing weights randomly, and only warns.
    missing_weights = sorted(
        name
        for name in loading_info["missing_keys"]
        if not name.startswith(_UNUSED_MODULE_PREFIXES)
    )
    if missing_weights:
        raise ValueError(f"it has no weights for {format_list(missing_weights, 3)}")
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _load_clip_tokenizer(resolved: ResolvedModel) -> Any:
    # The directory's files are the pinned ones, so they are preferred. Some hub models lack them,
    # and refer to the tokenizer of another repository.
    required_files = (CLIP_CONFIG_FILE, "tokenizer_config.json")
    has_tokenizer_files = all((resolved.directory / name).exists() for name in required_files)
    is_from_hub = resolved.weights_file is not None or resolved.backbone.name.startswith(HUB_PREFIX)
    if is_from_hub and not has_tokenizer_files:
        return open_clip.get_tokenizer(resolved.backbone.name)
    return open_clip.get_tokenizer(f"{LOCAL_DIRECTORY_PREFIX}{resolved.directory}")


def _load_text_tokenizer(resolved: ResolvedModel) -> Any:
    tokenizer = HFTokenizer(str(resolved.directory), trust_remote_code=False)
    hf_tokenizer = tokenizer.tokenizer
    if len(hf_tokenizer) <= len(hf_tokenizer.all_special_ids):
        raise ValueError("its tokenizer has no vocabulary")
    hf_tokenizer.pad_token = hf_tokenizer.pad_token or hf_tokenizer.eos_token

    context_length = hf_tokenizer.model_max_length
    position_count = getattr(load_text_config(resolved.directory), "max_position_embeddings", 0)
    if 2 <= position_count < context_length:
        context_length = position_count - 2  # RoBERTa's position ids start at 2.
    tokenizer.context_length = min(context_length, _MAX_CONTEXT_LENGTH)
    return tokenizer


class _SkipRandomInit(TorchFunctionMode):
    """Skips the random initialisation of parameters, which takes seconds.

    The checkpoint is loaded strictly, so it overwrites every one of them.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_INITIALIZERS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, torch.nn.Parameter):
                return tensor
        return func(*args, **kwargs)
