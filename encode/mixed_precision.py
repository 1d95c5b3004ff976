"""Runs any PyTorch tower with reduced-precision matmuls, and float32 sums and norms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from encode.linear_kernels import TensorFunction, make_linear_kernel

# Linear kernels by the ids of their weight and bias.
type _KernelCache = dict[tuple[int, int], TensorFunction]


def wrap_mixed_precision(
    module: nn.Module, forward: TensorFunction, dtype: torch.dtype
) -> TensorFunction:
    """Makes a forward function compute its matmuls in `dtype`.

    Args:
        module: The module that `forward` uses. Its linear layers are cast to `dtype` in place,
            except the first, which an image tower runs in float32.
        forward: The function to wrap.
        dtype: The dtype of the matmuls.

    Returns:
        A function with float32 output.
    """
    if dtype == torch.float32:
        return forward
    linear_layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
    for layer in linear_layers[1:]:
        layer.to(dtype)
    kernels: _KernelCache = {}

    def run_forward(inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, dtype), _MixedPrecisionMode(dtype, kernels):
            return forward(inputs).float()

    return run_forward


class _MixedPrecisionMode(TorchFunctionMode):
    """Replaces F.linear with cached kernels, and exempts an image's first layers from autocast.

    Rounding the patch embedding lowers some cosine similarities to 0.96, and rounding the first
    attention lowers them to 0.997.
    """

    def __init__(self, dtype: torch.dtype, kernels: _KernelCache) -> None:
        super().__init__()
        self._dtype = dtype
        self._kernels = kernels
        # The functions whose next call runs in float32.
        self._float32_functions: set[Callable[..., Any]] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_rgb_convolution = func is F.conv2d and args[0].shape[1] == 3
        if is_rgb_convolution:
            self._float32_functions = {func, F.linear, F.scaled_dot_product_attention}
        if func in self._float32_functions:
            self._float32_functions.remove(func)
            with torch.autocast(args[0].device.type, enabled=False):
                float32_kwargs = {name: _cast_to_float32(value) for name, value in kwargs.items()}
                return func(*map(_cast_to_float32, args), **float32_kwargs)
        if func is F.linear and len(args) == 3:
            x, weight, bias = args
            # Only parameters are the same objects at every call, so only their kernels are cached.
            if isinstance(weight, nn.Parameter) and isinstance(bias, nn.Parameter | None):
                return self._get_kernel(weight, bias)(x)
        return func(*args, **kwargs)

    def _get_kernel(self, weight: Tensor, bias: Tensor | None) -> TensorFunction:
        key = (id(weight), id(bias))
        if key not in self._kernels:
            if bias is None:
                bias = weight.new_zeros(len(weight))
            self._kernels[key] = make_linear_kernel(weight, bias, self._dtype)
        return self._kernels[key]


def _cast_to_float32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
