"""A faster inference-only implementation of OpenCLIP's standard transformers.

Matmuls have reduced precision while the residual stream stays in float32, and the last block
computes only the pooled token. Shapes: B sequences, L tokens, and width D.
"""

from typing import Any

import torch
from open_clip.model import CLIP
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn

from encode.linear_kernels import TensorFunction, compute_attention, make_linear_kernel

_QUICK_GELU_SCALE = 1.702


class _FusedBlock:
    """Replaces a ResidualAttentionBlock, whose weights it modifies in place."""

    def __init__(self, block: Any, dtype: torch.dtype, int8: bool) -> None:
        attention = block.attn
        mlp_input, activation, mlp_output = block.mlp
        linear_dtype = torch.int8 if int8 else dtype
        self.head_count = attention.num_heads
        self.attention_dtype = dtype
        self.attention_norm = block.ln_1
        self.mlp_norm = block.ln_2
        self.qkv_projection = make_linear_kernel(
            attention.in_proj_weight, attention.in_proj_bias, linear_dtype
        )
        self.output_projection = make_linear_kernel(
            attention.out_proj.weight, attention.out_proj.bias, linear_dtype
        )
        # QuickGELU(x) = SiLU(1.702 x) / 1.702. With the factor folded into the weights, one kernel
        # replaces three.
        is_quick_gelu = isinstance(activation, QuickGELU)
        scale = _QUICK_GELU_SCALE if is_quick_gelu else 1.0
        self.activation = nn.Identity() if is_quick_gelu else activation
        self.mlp_input = make_linear_kernel(
            mlp_input.weight.mul_(scale),
            mlp_input.bias.mul_(scale),
            linear_dtype,
            silu=is_quick_gelu,
        )
        self.mlp_output = make_linear_kernel(
            mlp_output.weight.div_(scale), mlp_output.bias, linear_dtype
        )

    def __call__(self, x: Tensor, is_causal: bool, pooled_positions: Tensor | None) -> Tensor:
        """Overwrites x (B, L, D). Returns (B, L, D), or (B, 1, D) at `pooled_positions` (B,)."""
        batch_size, length, width = x.shape
        qkv = self.qkv_projection(self.attention_norm(x)).to(self.attention_dtype)
        qkv = qkv.view(batch_size, length, 3, self.head_count, -1)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        if pooled_positions is not None and not is_causal:
            query = query[:, :, :1]  # An image tower pools its first token.
        attended = compute_attention(query, key, value, is_causal).transpose(1, 2)
        if pooled_positions is not None:
            rows = torch.arange(batch_size, device=x.device)
            x = x[rows, pooled_positions, None]
            attended = attended[rows, pooled_positions, None]
        x += self.output_projection(attended.reshape(batch_size, -1, width))
        hidden = self.activation(self.mlp_input(self.mlp_norm(x)))
        return x.add_(self.mlp_output(hidden))


class _FusedTransformer(nn.Module):
    """Replaces an OpenCLIP Transformer, whose blocks it removes."""

    def __init__(self, transformer: Any, dtype: torch.dtype, is_causal: bool, int8: bool) -> None:
        super().__init__()
        self.is_causal = is_causal
        self.blocks = []
        while transformer.resblocks:  # Each original is freed as soon as it is converted.
            self.blocks.append(_FusedBlock(transformer.resblocks.pop(0), dtype, int8))

    def forward(self, x: Tensor, pooled_positions: Tensor | None = None) -> Tensor:
        """Maps x (B, L, D) to (B, 1, D) at `pooled_positions` (B,), which default to 0."""
        if pooled_positions is None:
            pooled_positions = x.new_zeros(len(x), dtype=torch.long)
        for block in self.blocks:
            is_last = block is self.blocks[-1]
            x = block(x, self.is_causal, pooled_positions if is_last else None)
        return x


def can_fuse_image_tower(visual: Any) -> bool:
    """Returns whether `visual` is a standard vision transformer that pools its class token."""
    return (
        type(visual) is VisionTransformer
        and visual.pool_type == "tok"
        and visual.attn_pool is None
        and not visual.output_tokens
        and _has_standard_blocks(visual.transformer)
    )


def fuse_image_tower(visual: Any, dtype: torch.dtype, int8: bool) -> None:
    """Replaces the transformer of `visual`, for which `can_fuse_image_tower` must hold."""
    # The patch embedding stays in float32. In bfloat16, some cosine similarities fall to 0.96.
    visual.transformer = _FusedTransformer(visual.transformer, dtype, is_causal=False, int8=int8)


def can_fuse_text_tower(model: Any) -> bool:
    """Returns whether `model` has a standard causal text tower that pools its end token."""
    return (
        type(model) is CLIP
        and model.attn_mask is not None
        and model.text_pool_type == "argmax"
        and isinstance(model.text_projection, nn.Parameter)
        and _has_standard_blocks(model.transformer)
    )


def fuse_text_tower(model: Any, dtype: torch.dtype) -> TensorFunction:
    """Returns a function from tokens (B, L) to vectors. `model.encode_text` stops working."""
    transformer = _FusedTransformer(model.transformer, dtype, is_causal=True, int8=False)

    def encode_text(tokens: Tensor) -> Tensor:
        x = model.token_embedding(tokens) + model.positional_embedding[: tokens.shape[1]]
        end_positions = tokens.argmax(1)  # The end token has the highest id.
        return model.ln_final(transformer(x, end_positions))[:, 0] @ model.text_projection

    return encode_text


def _has_standard_blocks(transformer: Any) -> bool:
    return all(
        type(block) is ResidualAttentionBlock and isinstance(block.ls_1, nn.Identity)
        for block in transformer.resblocks
    )
