"""The layers of the built-in heads, with PyTorch's initialization, which the paper used.

Activations are (features, B): one post per column. With one post per row, each weight gradient is
a matmul with a transposed left operand, which XLA computes a third slower on a CPU.
"""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

# Below this dimension, casting the operands to bfloat16 costs more than the matmul saves.
_MIN_BFLOAT16_WIDTH = 64


def _hash_to_uniform(salt: Array, counter: Array) -> Array:
    """Maps each pair of uint32 `salt` and `counter` to a float in [0, 1) with MurmurHash3's mixer.

    XLA fuses this into its consumer. Threefry, which generates the salts, would take longer to run
    than the activation before a dropout, and seconds to compile for a head's weights.
    """
    bits = salt + counter * jnp.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return (bits >> 8).astype(jnp.int32) * 2.0**-24


class Dropout(NamedTuple):
    """The dropout rate and random state of one training batch.

    Attributes:
        rate: The probability that a unit is dropped. It may be a tracer.
        salt: A random uint32 (B,) for each post.
    """

    rate: Array
    salt: Array

    @property
    def key(self) -> Array:
        """A PRNG key derived from `salt`, for Flax layers such as `nn.Dropout`."""
        return jax.random.wrap_key_data(jnp.resize(self.salt, (2,)), impl="threefry2x32")

    def compute_keep_mask(self, width: int, layer: int) -> Array:
        """Returns the mask (width, B) of kept units, which is independent for each `layer`."""
        unit_counters = jnp.arange(width, dtype=jnp.uint32) + jnp.uint32(layer << 20)
        return _hash_to_uniform(self.salt[None, :], unit_counters[:, None]) >= self.rate

    def __call__(self, x: Array, layer: int) -> Array:
        """Applies inverted dropout: x * mask / (1 - rate), with mask ~ Bernoulli(1 - rate).

        Args:
            x: Activations (width, B).
            layer: An index that is distinct for each dropout layer of the head.

        Returns:
            Activations (width, B).
        """
        return jnp.where(self.compute_keep_mask(len(x), layer), x * (1 / (1 - self.rate)), 0)


def apply_dropout(columns: Array, dropout: Dropout | None, layer: int) -> Array:
    """Returns `dropout(columns, layer)`, or `columns` (width, B) unchanged if `dropout` is None."""
    return columns if dropout is None else dropout(columns, layer)


def gelu(x: Array) -> Array:
    """Computes the exact GELU, x (1 + erf(x / sqrt(2))) / 2.

    `jax.nn.gelu` uses erfc, which is several times slower on a CPU.
    """
    return 0.5 * x * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def _cast_to_bfloat16(matrix: Array) -> Array:
    """Returns a row-major bfloat16 copy of `matrix`.

    The barrier stops XLA from folding a transpose into the matmul, which would then use float32.
    """
    flattened = jax.lax.optimization_barrier(matrix.astype(jnp.bfloat16).ravel())
    return flattened.reshape(matrix.shape)


def _compute_mixed_precision_dot(left: Array, right: Array) -> Array:
    """Computes `left @ right` with bfloat16 operands and float32 accumulation."""
    return jnp.dot(
        _cast_to_bfloat16(left), _cast_to_bfloat16(right), preferred_element_type=jnp.float32
    )


@jax.custom_vjp
def _compute_cpu_matmul(weight: Array, columns: Array) -> Array:
    """Computes `weight @ columns` in mixed precision. Autodiff's backward pass would be float32."""
    return _compute_mixed_precision_dot(weight, columns)


def _run_matmul_forward(weight: Array, columns: Array) -> tuple[Array, tuple[Array, Array]]:
    return _compute_mixed_precision_dot(weight, columns), (weight, columns)


def _run_matmul_backward(operands: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    weight, columns = operands
    weight_gradient = _compute_mixed_precision_dot(cotangent, columns.T)
    columns_gradient = _compute_mixed_precision_dot(weight.T, cotangent)
    return weight_gradient, columns_gradient


_compute_cpu_matmul.defvjp(_run_matmul_forward, _run_matmul_backward)


def _compute_bfloat16_matmul(weight: Array, columns: Array) -> Array:
    """Computes `weight @ columns` as float32, from operands that are rounded to bfloat16."""
    if jax.default_backend() == "cpu":
        return _compute_cpu_matmul(weight, columns)
    # A GPU is limited by memory bandwidth, so there the result and the gradients are rounded too.
    return jnp.dot(weight.astype(jnp.bfloat16), columns.astype(jnp.bfloat16)).astype(jnp.float32)


class Linear(nn.Module):
    """An affine layer, weight @ x + bias, from (inputs, B) to (outputs, B).

    As in PyTorch, `weight` is (outputs, inputs), and both parameters are initialized from
    U(-1 / sqrt(inputs), 1 / sqrt(inputs)).

    Attributes:
        inputs: The number of input features.
        outputs: The number of output features.
    """

    inputs: int
    outputs: int

    def setup(self) -> None:
        def sample_uniform(key: Array, shape: tuple[int, ...]) -> Array:
            salt, offset = jax.random.key_data(key)[:2]
            counter = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) ^ offset
            return (2 * _hash_to_uniform(salt, counter) - 1) / math.sqrt(self.inputs)

        self.weight = self.param("weight", sample_uniform, (self.outputs, self.inputs))
        self.bias = self.param("bias", sample_uniform, (self.outputs,))

    def __call__(self, columns: Array) -> Array:
        # The cast is explicit, as XLA ignores this setting on a CPU and treats it as TF32 on a GPU.
        is_bfloat16 = jax.default_matmul_precision.value == "bfloat16"
        if is_bfloat16 and min(self.inputs, self.outputs) >= _MIN_BFLOAT16_WIDTH:
            product = _compute_bfloat16_matmul(self.weight, columns)
        else:
            product = jnp.dot(self.weight, columns)
        return product + self.bias[:, None]


class Projector(nn.Module):
    """The paper's two-layer projector.

        h = dropout(gelu(first(x)))    computed by `activations`
        z = second(h)                  computed by `project`

    training/sparse_projection.py intercepts the three methods by name.

    Attributes:
        input_width: The width of x.
        hidden_width: The width of h.
        output_width: The width of z.
    """

    input_width: int
    hidden_width: int
    output_width: int

    def setup(self) -> None:
        self.first = Linear(self.input_width, self.hidden_width)
        self.second = Linear(self.hidden_width, self.output_width)

    def activations(self, embeddings: Array, dropout: Dropout | None, layer: int = 0) -> Array:
        """Returns h (hidden_width, B) for `embeddings` (B, input_width)."""
        return apply_dropout(gelu(self.first(embeddings.T)), dropout, layer)

    def project(self, activations: Array) -> Array:
        """Returns z (output_width, B) for `activations` (hidden_width, B)."""
        return self.second(activations)

    def classify(self, activations: Array, classifier: Linear) -> Array:
        """Computes `classifier(project(activations))` without materializing the projection.

            w (W h + b) + c = (w W) h + (w b + c)

        Args:
            activations: h (hidden_width, B).
            classifier: A layer with one output, weight w and bias c.

        Returns:
            Logits (B,).
        """
        classifier_weight = classifier.weight[0]
        fused_bias = classifier_weight @ self.second.bias + classifier.bias[0]
        fused_weight = classifier_weight @ self.second.weight
        return fused_weight @ activations + fused_bias
