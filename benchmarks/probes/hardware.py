"""Probes of the machine's capabilities."""

import os

from benchmarks.probes import time_call

_MATRIX_SIZE = 1024


def measure_peak_gflops() -> float:
    """Returns one core's best GFLOP/s, with NumPy's matmul or ours, times the number of cores."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # OpenBLAS reads this when NumPy is imported.
    import torch

    from encode.linear_kernels import choose_matmul_dtype, make_linear_kernel

    core_count = torch.get_num_threads()
    torch.set_num_threads(1)
    matrix = torch.rand(_MATRIX_SIZE, _MATRIX_SIZE)
    kernel = make_linear_kernel(matrix, matrix[0], choose_matmul_dtype("auto", torch.device("cpu")))
    matmuls = (lambda: matrix.numpy() @ matrix.numpy(), lambda: kernel(matrix))
    min_seconds = min(time_call(matmul) for matmul in matmuls for _ in range(40))
    return core_count * 2 * _MATRIX_SIZE**3 / 1e9 / min_seconds


def has_bfloat16() -> int:
    """Returns 1 if the CPU has bfloat16 instructions, and 0 otherwise."""
    from encode import linear_kernels

    return int(linear_kernels.has_bfloat16())


def has_gpu() -> int:
    """Returns 1 if both PyTorch and JAX detect a GPU, and 0 otherwise."""
    import jax
    import torch

    return int(torch.cuda.is_available() and jax.default_backend() == "gpu")
