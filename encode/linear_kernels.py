"""Selects the fastest kernels for linear layers and attention on the available hardware."""

import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from unisafe_jax.errors import UserError

type TensorFunction = Callable[[Tensor], Tensor]
# The number of input rows for which oneDNN optimises the layout of a weight.
_TYPICAL_ROW_COUNT = 400
# The arguments that name the activation which oneDNN fuses into a matmul.
_NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
_SILU_ACTIVATION: tuple[Any, ...] = ("swish", [], "")
# Weights get 7 bits, because AVX2 adds pairs of int8 multiplications in 16 bits and would saturate.
_MAX_QUANTIZED_WEIGHT = 63
_MAX_QUANTIZED_INPUT = 127
_INPUT_ZERO_POINT = 128


def choose_device(requested: str) -> torch.device:
    """Returns the device for a value of --device.

    Raises:
        UserError: `requested` is `cuda`, and there is no GPU.
    """
    uses_gpu = requested != "cpu" and torch.cuda.is_available()
    if requested == "cuda" and not uses_gpu:
        raise UserError("--device=cuda needs a GPU, but PyTorch finds none. Pass --device=cpu.")
    return torch.device("cuda" if uses_gpu else "cpu")


def has_onednn(device: torch.device) -> bool:
    """Returns whether `device` is an x86 CPU on which PyTorch can use oneDNN."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


def has_bfloat16() -> bool:
    """Returns whether the CPU has bfloat16 matmul instructions."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def choose_matmul_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Returns the matmul dtype for a value of --precision. `auto` is the device's fastest."""
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_bfloat16() else torch.float32


def make_linear_kernel(
    weight: Tensor, bias: Tensor, dtype: torch.dtype, silu: bool = False
) -> TensorFunction:
    """Builds the kernel of a frozen linear layer.

    Args:
        weight: (outputs, inputs).
        bias: (outputs,).
        dtype: The dtype of the matmul. An int8 kernel overwrites its input, and returns float32.
        silu: Whether to apply SiLU to the result.

    Returns:
        A function from x (..., inputs) to `x @ weight.T + bias` (..., outputs).
    """
    if dtype == torch.bfloat16 and has_onednn(weight.device) and has_bfloat16():
        return _make_onednn_bfloat16_kernel(weight, bias, silu)
    if silu:
        linear = make_linear_kernel(weight, bias, dtype)
        return lambda x: F.silu(linear(x), inplace=True)
    if dtype == torch.int8:
        return _make_int8_kernel(weight, bias)
    weight = weight.to(dtype)
    bias = bias.to(dtype)
    return lambda x: F.linear(x.to(dtype), weight, bias)


def compute_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Returns the scaled dot-product attention of tensors (B, heads, L, D), shaped like `query`."""
    if is_causal or query.is_cuda or query.dtype != torch.bfloat16:
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
    # On a CPU the fused kernel has no fast bfloat16 matmul, and takes over twice as long.
    scores = (query * query.shape[-1] ** -0.5) @ key.contiguous().mT
    return scores.softmax(-1) @ value


def _make_onednn_bfloat16_kernel(weight: Tensor, bias: Tensor, silu: bool) -> TensorFunction:
    # F.linear would reorder the weight at every call.
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), _TYPICAL_ROW_COUNT)
    bias = bias.bfloat16()
    activation = _SILU_ACTIVATION if silu else _NO_ACTIVATION
    return lambda x: torch.ops.mkldnn._linear_pointwise(
        x.bfloat16(), packed_weight, bias, *activation
    )


def _make_int8_kernel(weight: Tensor, bias: Tensor) -> TensorFunction:
    """Each token is quantized with its own scale, so that no result depends on its batch."""
    weight_scales = weight.abs().amax(1).clamp_min(1e-12) / _MAX_QUANTIZED_WEIGHT
    quantized_weight = (weight / weight_scales[:, None]).round().to(torch.int8)
    packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
    weight_zero_points = torch.zeros(len(weight_scales), dtype=torch.long)

    def run_kernel(x: Tensor) -> Tensor:
        x = x.float()
        magnitudes = torch.maximum(x.amax(-1, keepdim=True), -x.amin(-1, keepdim=True))
        token_scales = magnitudes.clamp_min_(1e-12) / _MAX_QUANTIZED_INPUT
        signed_input = x.div_(token_scales).round_().to(torch.int8)
        # Flipping the top bit adds the zero point. A direct cast to uint8 is five times slower.
        quantized_input = signed_input.view(torch.uint8).bitwise_xor_(_INPUT_ZERO_POINT)
        output = torch.ops.onednn.qlinear_pointwise(
            quantized_input,
            1.0,  # The input scale. `token_scales` is applied below.
            _INPUT_ZERO_POINT,
            packed_weight,
            weight_scales,
            weight_zero_points,
            None,  # The bias, which is added after `token_scales` is applied.
            1.0,  # The output scale.
            0,  # The output zero point.
            torch.float32,
            *_NO_ACTIVATION,
        )
        return torch.addcmul(bias, output, token_scales, out=output)

    return run_kernel
