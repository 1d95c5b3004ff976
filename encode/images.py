"""The only image decoder: opens any supported image that is within the size limits."""

import io
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
import pillow_heif
from PIL import Image

from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.item import ImageSource
from unisafe_jax.posts.limits import (
    MAX_ANIMATION_FRAMES,
    MAX_FILE_BYTES,
    MAX_PIXELS,
    MAX_POST_PIXELS,
)

# By default Pillow tries every plugin, and the EPS plugin starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "HEIF")
_JPEG_END_MARKER = b"\xff\xd9"
# Two JPEG blocks, which are too small to hold a word.
_MAX_LOST_JPEG_PIXELS = 2 * 16 * 16
# One random padding can leave a lost block unchanged by chance.
_JPEG_PADDING_COUNT = 4

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# MAX_PIXELS is lower than Pillow's limit, and gives a clearer message.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class UnreadableImageError(Exception):
    """An image cannot be read. The message gives the reason, and none of the image's content."""

    issue_kind: ClassVar[Literal["unreadable", "skipped"]] = "unreadable"

    def to_issue(self, image_name: str = "") -> InputIssue:
        """Returns the issue of the post. `image_name` tells one of several images apart."""
        reason = f"{self} ({image_name})" if image_name else str(self)
        return InputIssue("image", reason, self.issue_kind)


class OversizedImageError(UnreadableImageError):
    """An image exceeds a documented limit."""

    issue_kind = "skipped"


def read_image_bytes(source: object) -> bytes:
    """Returns the undecoded content of an image that is given as a path or as bytes.

    Raises:
        UnreadableImageError: The file is missing, unreadable or too large, or `source` has
            another type.
    """
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source))
    if not isinstance(source, bytes | bytearray | memoryview):
        raise UnreadableImageError(
            "expected a path, bytes, a binary file, a PIL image or an array, "
            f"not {type(source).__name__}"
        )
    _check_file_size(len(source))
    return bytes(source)


@contextmanager
def open_image(
    source: ImageSource, max_total_pixels: int = MAX_POST_PIXELS
) -> Iterator[tuple[Image.Image, int]]:
    """Yields an image and its frame count.

    Args:
        source: A path, a file's content, a PIL image or an array.
        max_total_pixels: The limit on the pixels of all frames together.

    Raises:
        UnreadableImageError: Opening failed, or the block raised any exception. Pillow decodes
            lazily, so damage often shows only inside the block.
    """
    with _convert_decoding_errors():
        data = None
        if isinstance(source, Image.Image):
            image = source
        elif isinstance(source, np.ndarray):
            image = _convert_array_to_image(source)
        else:
            data = read_image_bytes(source)
            image = _open_bytes(data)
        frame_count = _count_frames(image)
        check_image_size(image, frame_count, max_total_pixels)
        if data and image.format in ("JPEG", "MPO"):
            image = _load_jpeg(image, data)
        yield image, frame_count


def measure_image(data: bytes) -> tuple[int, int]:
    """Reads only the header of an image file.

    Returns:
        The frame count and the pixels per frame, or (0, 0) if the file is unreadable.

    Raises:
        OversizedImageError: The image exceeds a limit.
    """
    try:
        with _convert_decoding_errors():
            image = _open_bytes(data)
            frame_count = _count_frames(image)
            check_image_size(image, frame_count, MAX_POST_PIXELS)
            return frame_count, image.width * image.height
    except OversizedImageError:
        raise
    except UnreadableImageError:
        return 0, 0


def check_image_size(image: Image.Image, frame_count: int, max_total_pixels: int) -> None:
    """Raises UnreadableImageError if the current frame is empty, or the image exceeds a limit."""
    size = f"{image.width} x {image.height}"
    pixel_count = image.width * image.height
    if not pixel_count:
        raise UnreadableImageError(f"{size} pixels")
    if pixel_count > MAX_PIXELS:
        raise OversizedImageError(f"{size} pixels, past the limit of {MAX_PIXELS:,}")
    if frame_count > MAX_ANIMATION_FRAMES or frame_count * pixel_count > max_total_pixels:
        raise OversizedImageError(
            f"{frame_count:,} frames of {size}, past the limit of {MAX_ANIMATION_FRAMES:,} frames "
            f"or {max_total_pixels:,} pixels in all"
        )


def scale_to_uint8(values: np.ndarray) -> np.ndarray:
    """Scales to uint8 from the smallest of the ranges 0-1, 0-255 and 0-65,535 that holds `values`.

    Clipping would turn such an image white or black.

    Raises:
        UnreadableImageError: A value is negative, NaN or above 65,535.
    """
    if values.dtype == np.uint8:
        return values
    if values.min() >= 0:
        for range_maximum in (1, 255, 65_535):
            if values.max() <= range_maximum:
                return (values * np.float32(255 / range_maximum)).round().astype(np.uint8)
    raise UnreadableImageError("its values are not between 0 and 1, 255 or 65,535")


@contextmanager
def _convert_decoding_errors() -> Iterator[None]:
    """Converts any exception in the block to UnreadableImageError."""
    try:
        yield
    except UnreadableImageError:
        raise
    except Image.UnidentifiedImageError:
        raise UnreadableImageError(
            "not a JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or HEIC image"
        ) from None
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise OversizedImageError(f"past the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's plugins raise many exception types on damaged data.
        raise UnreadableImageError(f"damaged image ({str(error).strip()})") from None


def _read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise UnreadableImageError("no such file")
        _check_file_size(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise UnreadableImageError(error.strerror) from None


def _check_file_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise OversizedImageError(f"past the limit of {MAX_FILE_BYTES:,} bytes")


def _open_bytes(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _count_frames(image: Image.Image) -> int:
    # The additional images in a camera's JPEG are previews and depth maps.
    return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)


def _convert_array_to_image(source: np.ndarray) -> Image.Image:
    array = np.asarray(source)  # Drops a subclass, such as a masked array.
    channel_shape = array.shape[2:]
    if array.ndim < 2 or channel_shape not in ((), (1,), (3,), (4,)):
        raise UnreadableImageError(
            f"expected (height, width, channels), not the shape {array.shape}"
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise OversizedImageError(f"past the limit of {MAX_PIXELS:,} pixels")
    if channel_shape == (1,):
        array = array[..., 0]
    return Image.fromarray(scale_to_uint8(array))


def _load_jpeg(image: Image.Image, data: bytes) -> Image.Image:
    """Decodes a JPEG, and accepts a truncated one that has lost almost no pixels.

    Browsers show a JPEG that lacks its last bytes. Given an end marker, the decoder silently fills
    in what is missing, so the loss is measured by decoding with different paddings.
    """
    try:
        image.load()
    except OSError:
        image = _open_bytes(data + _JPEG_END_MARKER)
        pixels = np.asarray(image)
        is_lost = np.zeros(pixels.shape[:2], bool)
        for seed in range(_JPEG_PADDING_COUNT):
            noise = random.Random(seed).randbytes(4096).replace(b"\xff", b"\x7f")
            padded_pixels = np.asarray(_open_bytes(data + noise + _JPEG_END_MARKER))
            is_lost |= np.atleast_3d(pixels != padded_pixels).any(2)
            if is_lost.sum() > _MAX_LOST_JPEG_PIXELS:
                raise UnreadableImageError("damaged image (the file is truncated)") from None
    return image
