"""ID4Fusion's image transforms: decoding, augmentation for training, and normalisation.

Pixels are float tensors (B, 3, height, width) with values in [0, 1].
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from encode.frames import DecodedFrames, read_frames
from encode.image_transforms import resize_image
from unisafe_jax.posts.item import ImageSource

# Every frame is resized to FRAME_SIZE squared, and a model reads a crop of CROP_SIZE squared.
FRAME_SIZE = 256
CROP_SIZE = 224
FRAME_SHAPE = (FRAME_SIZE, FRAME_SIZE, 3)
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_ROTATION_DEGREES = 15
_MAX_COLOUR_JITTER = 0.2


def decode_frames(sources: Sequence[ImageSource]) -> DecodedFrames[np.ndarray]:
    """Decodes a post's images to uint8 arrays of FRAME_SHAPE, ignoring their aspect ratio."""

    def resize_frame(frame: Image.Image) -> np.ndarray:
        return np.asarray(
            resize_image(frame, (FRAME_SIZE, FRAME_SIZE), "squash", Image.Resampling.BICUBIC)
        )

    return read_frames(sources, resize_frame)


def crop_centre(pixels: Tensor) -> Tensor:
    """Crops frames of FRAME_SIZE to CROP_SIZE."""
    window = slice((FRAME_SIZE - CROP_SIZE) // 2, (FRAME_SIZE + CROP_SIZE) // 2)
    return pixels[..., window, window]


def augment_pixels(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomly rotates, flips and crops frames of FRAME_SIZE to CROP_SIZE, and jitters colours.

    It transforms a whole batch on the batch's device, so that a GPU does not wait for the CPU.
    """
    return _apply_colour_jitter(_apply_random_affine(pixels, rng), rng)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Standardizes with ImageNet's statistics, and converts to the models' memory format."""
    mean = pixels.new_tensor(_IMAGENET_MEAN).view(3, 1, 1)
    std = pixels.new_tensor(_IMAGENET_STD).view(3, 1, 1)
    return ((pixels - mean) / std).contiguous(memory_format=torch.channels_last)


def _apply_random_affine(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """Applies the rotation, horizontal flip and crop as one resampling."""
    batch_size = len(pixels)
    scale = CROP_SIZE / FRAME_SIZE
    angles = rng.uniform(-1, 1, batch_size) * math.radians(_MAX_ROTATION_DEGREES)
    flips = rng.choice([-1, 1], batch_size)
    x_offsets, y_offsets = rng.uniform(-1, 1, (2, batch_size)) * (1 - scale)
    cos = scale * np.cos(angles)
    sin = scale * np.sin(angles)
    matrices = np.array([[cos * flips, -sin, x_offsets], [sin * flips, cos, y_offsets]])
    grid = F.affine_grid(
        pixels.new_tensor(matrices.transpose(2, 0, 1)),
        [batch_size, 3, CROP_SIZE, CROP_SIZE],
        align_corners=False,
    )
    return F.grid_sample(pixels, grid, align_corners=False)


def _apply_colour_jitter(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    factors = 1 + rng.uniform(-_MAX_COLOUR_JITTER, _MAX_COLOUR_JITTER, (3, len(pixels), 1, 1, 1))
    brightness, contrast, saturation = pixels.new_tensor(factors)
    luma = (pixels * pixels.new_tensor(_LUMA_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
    pixels = luma.lerp(pixels, saturation)
    pixels = luma.mean((2, 3), keepdim=True).lerp(pixels, contrast)
    return pixels.mul_(brightness).clamp_(0, 1)
