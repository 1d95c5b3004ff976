"""Selects the frames of an animation from which all others differ only by motion.

Each frame is compared with the keyframes before and after it, warped along the optical flow. What
the warp does not reproduce is new content, and the frame with the most becomes a keyframe.
"""

import bisect
from collections.abc import Sequence

import cv2
import numpy as np

# The residual of a frame is 1 where it reaches either tolerance, both in 8-bit levels. Fine detail
# is averaged over the area of a short word, and color over a twelfth of the frame.
_DETAIL_TOLERANCE = 13
_DETAIL_WINDOW = (24, 8)
_COLOR_TOLERANCE = 32
_COLOR_WINDOW = (64, 64)
# Dithering stays below this residual. Keyframes are added down to it while the limit allows.
_NOISE_RESIDUAL = 0.52
# A frame that is shown this long is a slide, which a viewer can read closely.
_SLIDE_MILLISECONDS = 500
_RESIDUAL_STRIDE = 4


def assign_keyframes(
    frames: Sequence[np.ndarray], durations: Sequence[float], max_keyframes: int
) -> list[int] | None:
    """Groups frames into scenes, each represented by one keyframe.

    Args:
        frames: uint8 (224, 224, 3) each, in playback order.
        durations: Each frame's duration in milliseconds.
        max_keyframes: The maximum number of scenes.

    Returns:
        For each frame, the index of the nearest keyframe. None if `max_keyframes` leaves a frame
        with content that no keyframe has.
    """
    keyframes = [0]
    compared: list[set[int]] = [set() for _ in frames]
    # Each region takes its lowest residual, as a keyframe on either side may show it.
    residual_maps = [np.array(np.inf)] * len(frames)
    residuals = np.full(len(frames), np.inf)
    residuals[0] = 0
    scales = np.where(np.array(durations) >= _SLIDE_MILLISECONDS, 1 / _NOISE_RESIDUAL, 1)
    # A comparison can only lower a residual, so only the highest needs to be up to date.
    while residuals.max() > _NOISE_RESIDUAL:
        index = int(residuals.argmax())
        if len(keyframes) == max_keyframes and residuals[index] <= 1:
            break
        position = bisect.bisect(keyframes, index)
        pending = set(keyframes[position - 1 : position + 1]) - compared[index]
        if pending:
            keyframe = min(pending, key=lambda other: abs(other - index))
            compared[index].add(keyframe)
            residual_map = _compute_residual_map(frames[index], frames[keyframe])
            residual_maps[index] = np.minimum(residual_maps[index], residual_map)
            residuals[index] = residual_maps[index].max() * scales[index]
        elif len(keyframes) < max_keyframes:
            keyframes.insert(position, index)
            residuals[index] = 0
        else:
            return None
    distances = abs(np.arange(len(frames))[:, None] - keyframes)
    return [keyframes[position] for position in distances.argmin(1)]


def _compute_residual_map(frame: np.ndarray, keyframe: np.ndarray) -> np.ndarray:
    """Returns (56, 56): how much of each region of `frame` the warped `keyframe` lacks."""
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    gray_frame = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
    gray_keyframe = cv2.cvtColor(keyframe, cv2.COLOR_RGB2GRAY)
    flow = estimator.calc(gray_frame, gray_keyframe, None)  # type: ignore[call-overload]
    interpolation = cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP
    warped = cv2.remap(keyframe, flow, None, interpolation, borderMode=cv2.BORDER_REPLICATE)
    pixels = frame.astype(np.float32)
    # A caption stays still while the picture moves behind it, which smooth flow cannot follow.
    is_static = cv2.absdiff(frame, keyframe) < cv2.absdiff(frame, warped)
    difference = pixels - np.where(is_static, keyframe, warped)
    # Detail that only the keyframe has is scored there, so only the frame's own detail counts.
    new_detail = np.minimum(_extract_detail(difference), _extract_detail(pixels))
    detail = cv2.blur(new_detail, _DETAIL_WINDOW) / _DETAIL_TOLERANCE
    color = cv2.blur(abs(difference), _COLOR_WINDOW) / _COLOR_TOLERANCE
    return np.maximum(detail, color)[::_RESIDUAL_STRIDE, ::_RESIDUAL_STRIDE].max(2)


def _extract_detail(pixels: np.ndarray) -> np.ndarray:
    """Returns the magnitude of a band-pass filter that keeps strokes and removes dithering."""
    return abs(cv2.GaussianBlur(pixels, (5, 5), 0.7) - cv2.GaussianBlur(pixels, (11, 11), 2))
