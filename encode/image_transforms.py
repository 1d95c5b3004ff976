"""Converts a decoded frame to upright RGB, and resizes it to a model's input size."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFilter, ImageOps

from encode.images import scale_to_uint8

_MAX_ASPECT_RATIO = 100
# A larger frame is downsampled strip by strip, as each conversion of it could take 256 MB.
_MAX_FULL_RESOLUTION_PIXELS = 2**24
_STRIP_PIXELS = 2**20
# The grey levels that can replace transparency, in order of preference.
_BACKGROUND_LEVELS = (255, 0, 128)
_MIN_CONTRAST = 48
# A background may hide this fraction of the outline pixels and still keep its preference.
_NEGLIGIBLE_HIDDEN_FRACTION = 0.02


class ResizeSpec(NamedTuple):
    """How a model's images are resized. The fields are the arguments of `resize_image`."""

    size: tuple[int, int]
    resize_mode: str
    resample: Image.Resampling


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Returns an RGB copy of the current frame, with its EXIF rotation and a visible background."""
    image.load()
    frame = _apply_exif_orientation(image)
    if frame.mode.startswith(("I", "F")):  # Pillow would clip 16-bit and float values.
        values = np.asarray(frame)
        is_opaque = values != frame.info.get("transparency", -1)
        alpha = 255 * is_opaque.astype(np.uint8)
        frame = Image.fromarray(np.dstack([scale_to_uint8(values), alpha]))

    mode = "RGBA" if frame.has_transparency_data else "RGB"
    if frame.width * frame.height > _MAX_FULL_RESOLUTION_PIXELS:
        frame = _convert_at_half_size(frame, mode)
    else:
        frame = frame.convert(mode)
    if mode == "RGB":
        return frame

    min_alpha, _ = frame.getchannel("A").getextrema()
    if min_alpha == 255:
        return frame.convert("RGB")
    composite = _create_background(frame).convert("RGB")
    composite.paste(frame, mask=frame)
    return composite


def _apply_exif_orientation(image: Image.Image) -> Image.Image:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return image if orientation == 1 else ImageOps.exif_transpose(image)
    except Exception:  # Viewers show an image with damaged metadata, so it must be read too.
        return image


def _convert_at_half_size(frame: Image.Image, mode: str) -> Image.Image:
    width, height = frame.size
    result = Image.new(mode, ((width + 1) // 2, (height + 1) // 2))
    strip_height = 2 * max(1, _STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        strip = frame.crop((0, top, width, min(top + strip_height, height)))
        result.paste(strip.convert(mode).reduce(2), (0, top // 2))
    return result


def _create_background(frame: Image.Image) -> Image.Image:
    """Returns a greyscale background against which all outlines of an RGBA frame are visible."""
    is_outline = _find_outline(np.asarray(frame.getchannel("A")))
    grey_levels = np.asarray(frame.convert("L"))
    hidden_masks = []
    for level in _BACKGROUND_LEVELS:
        has_low_contrast = abs(np.arange(256) - level) < _MIN_CONTRAST
        hidden_masks.append(is_outline & has_low_contrast[grey_levels])
    hidden_counts = [np.count_nonzero(mask) for mask in hidden_masks]
    best_index = np.maximum(hidden_counts, _NEGLIGIBLE_HIDDEN_FRACTION * is_outline.sum()).argmin()

    level = _BACKGROUND_LEVELS[best_index]
    background = Image.new("L", frame.size, level)
    if hidden_masks[best_index].any():  # The outlines that are still hidden get a contrasting halo.
        blur = ImageFilter.BoxBlur(min(max(frame.size) // 100 + 3, 7))
        blurred = Image.fromarray(hidden_masks[best_index]).convert("L").filter(blur)
        halo = blurred.point(lambda value: 255 if value > 0 else 0)
        background.paste(0 if level else 255, mask=halo)
    return background


def _find_outline(alpha: np.ndarray) -> np.ndarray:
    """Returns a mask (H, W) of the pixels that are translucent or next to a transparent one."""
    is_transparent = alpha == 0
    is_outline = (alpha > 0) & (alpha < 255)
    is_outline[:, 1:] |= is_transparent[:, :-1] & ~is_transparent[:, 1:]
    is_outline[:, :-1] |= is_transparent[:, 1:] & ~is_transparent[:, :-1]
    is_outline[1:] |= is_transparent[:-1] & ~is_transparent[1:]
    is_outline[:-1] |= is_transparent[1:] & ~is_transparent[:-1]
    return is_outline


def resize_for_models(
    specs: Iterable[ResizeSpec], frame: Image.Image
) -> dict[ResizeSpec, np.ndarray]:
    """Returns the frame's uint8 pixels (H, W, 3) for each of `specs`."""
    return {
        spec: np.asarray(resize_image(frame, spec.size, spec.resize_mode, spec.resample))
        for spec in specs
    }


def resize_image(
    frame: Image.Image, size: tuple[int, int], resize_mode: str, resample: Image.Resampling
) -> Image.Image:
    """Resizes an RGB frame.

    Args:
        frame: The frame.
        size: The width and height of the result.
        resize_mode: `squash` changes the aspect ratio, `pad` adds black bars, and `crop` keeps
            the centre.
        resample: The interpolation filter.
    """
    if resize_mode == "squash":
        return frame.resize(size, resample)
    if resize_mode == "pad":
        return _resize_and_pad(frame, size, resample)
    return _resize_and_crop(frame, size, resample)


def _resize_and_pad(
    frame: Image.Image, size: tuple[int, int], resample: Image.Resampling
) -> Image.Image:
    target_width, target_height = size
    scale = min(target_width / frame.width, target_height / frame.height)
    width = max(1, round(frame.width * scale))
    height = max(1, round(frame.height * scale))
    canvas = Image.new("RGB", size)
    corner = ((target_width - width) // 2, (target_height - height) // 2)
    canvas.paste(frame.resize((width, height), resample), corner)
    return canvas


def _resize_and_crop(
    frame: Image.Image, size: tuple[int, int], resample: Image.Resampling
) -> Image.Image:
    target_width, target_height = size
    scale = max(target_width / frame.width, target_height / frame.height)
    # Scaling the whole of a very thin frame would take gigabytes, so its ends are cropped first.
    max_side = _MAX_ASPECT_RATIO * min(frame.size)
    frame = _crop_center(frame, min(frame.width, max_side), min(frame.height, max_side))
    # This rounds exactly as OpenCLIP does, as a shift of one pixel changes the embedding.
    width = max(target_width, int(frame.width * scale + 1e-9))
    height = max(target_height, int(frame.height * scale + 1e-9))
    return _crop_center(frame.resize((width, height), resample), target_width, target_height)


def _crop_center(frame: Image.Image, width: int, height: int) -> Image.Image:
    left = round((frame.width - width) / 2)
    top = round((frame.height - height) / 2)
    return frame.crop((left, top, left + width, top + height))
