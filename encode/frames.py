"""Decodes a post into frames: one for each still image, and one for each scene of an animation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from encode import images
from encode.image_transforms import convert_to_rgb
from unisafe_jax.posts.embedding_result import EmbeddingResult, InputIssue
from unisafe_jax.posts.item import ImageSource
from unisafe_jax.posts.limits import (
    MAX_GROUPED_FRAMES,
    MAX_PIXELS,
    MAX_POST_FRAMES,
    MAX_POST_PIXELS,
)

# Frames are duplicates if no value of their thumbnails differs by the tolerance. At half of an
# encoder's resolution dithering averages out, while a changed word is still visible.
_THUMBNAIL_SIZE = (112, 112)
_DUPLICATE_TOLERANCE = 16
# Browsers use the default duration for a frame whose own is at most the ignored duration.
_DEFAULT_DURATION_MS = 100
_MAX_IGNORED_DURATION_MS = 10
_SAMPLED_FRAME_COUNT = 4
_GROUPING_SIZE = (224, 224)
# The frames of these formats are separate pages, with no motion between them.
_PAGED_FORMATS = ("TIFF", "HEIF")


@dataclass
class DecodedFrames[Frame]:
    """The F frames of one post.

    Attributes:
        frames: Each frame, as the transform returned it.
        names: Each frame's name, such as `image 2, frame 5`. Empty for a post's only frame.
        weights: Each frame's fraction of its image's display time. Each image's sum to 1.
        issues: The images and frames that were not read.
    """

    frames: list[Frame] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)
    issues: list[InputIssue] = field(default_factory=list)

    def pool_vectors(self, vectors: np.ndarray, unit_widths: Sequence[int] = ()) -> EmbeddingResult:
        """Returns the post's embedding, which is the weighted mean of its frames' vectors.

        Args:
            vectors: (F, D).
            unit_widths: If a vector is a concatenation of unit vectors, their widths. Each of
                those slices of the mean is normalised again.
        """
        if len(vectors) == 0:
            return EmbeddingResult(None, self.issues)
        if len(vectors) == 1:
            return EmbeddingResult(vectors[0], self.issues)
        mean = np.average(vectors, 0, self.weights).astype(np.float32)
        start = 0
        for width in unit_widths:
            mean[start : start + width] /= np.linalg.norm(mean[start : start + width])
            start += width
        frame_vectors = dict(zip(self.names, vectors, strict=True))
        return EmbeddingResult(mean, self.issues, has_segments=True, segments=frame_vectors)


class _FrameSelection(NamedTuple):
    """The selected frames' weights by ascending index, and whether they cover all the content."""

    weights: dict[int, float]
    is_complete: bool


def read_frames[Frame](
    sources: Sequence[ImageSource], transform: Callable[[Image.Image], Frame]
) -> DecodedFrames[Frame]:
    """Decodes a post's images. One that cannot be read gives an issue, and never an exception.

    Args:
        sources: The post's images.
        transform: Applied to each RGB frame as it is decoded, so that only one is held at full
            size.

    Returns:
        At most `MAX_POST_FRAMES` frames.
    """
    decoded: DecodedFrames[Frame] = DecodedFrames()
    if len(sources) > MAX_POST_FRAMES:
        reason = f"{len(sources):,} images, past the limit of {MAX_POST_FRAMES}"
        decoded.issues.append(InputIssue("image", reason))
        sources = sources[:MAX_POST_FRAMES]
    for number, source in enumerate(sources, 1):
        image_name = format_image_name(number, len(sources))
        # One frame is reserved for each later image.
        max_frames = MAX_POST_FRAMES - len(decoded.frames) - (len(sources) - number)
        max_pixels = MAX_POST_PIXELS // len(sources)
        try:
            with images.open_image(source, max_pixels) as (image, frame_count):
                selection = _select_frames(image, frame_count, max_frames, max_pixels)
                frames = []
                for index in selection.weights:
                    if frame_count > 1:
                        image.seek(index)
                    frames.append(transform(convert_to_rgb(image)))
        except images.UnreadableImageError as error:
            decoded.issues.append(error.to_issue(image_name))
            continue
        decoded.frames += frames
        for index, weight in selection.weights.items():
            decoded.weights.append(weight)
            decoded.names.append(_format_frame_name(image_name, index, frame_count))
        if not selection.is_complete:
            reason = f"past the limit of {MAX_POST_FRAMES} distinct frames, so some were not read"
            decoded.issues.append(InputIssue("image", reason))
    return decoded


def format_image_name(number: int, image_count: int) -> str:
    """Returns a name such as `image 2`, or an empty string for a post's only image."""
    return f"image {number}" if image_count > 1 else ""


def _format_frame_name(image_name: str, index: int, frame_count: int) -> str:
    if frame_count == 1:
        return image_name
    frame_name = f"frame {index + 1}"
    return f"{image_name}, {frame_name}" if image_name else frame_name


def _select_frames(
    image: Image.Image, frame_count: int, max_frames: int, max_pixels: int
) -> _FrameSelection:
    """Selects at most `max_frames` frames, and weights them by display time.

    These are the distinct frames if there are few enough, or else one keyframe for each scene. If
    there are too many scenes as well, a few frames are sampled, and the selection is incomplete.
    """
    if frame_count == 1:
        return _FrameSelection({0: 1.0}, is_complete=True)
    durations, representatives = _deduplicate_frames(image, frame_count, max_frames, max_pixels)
    if representatives is None:
        representatives = _group_frames(image, durations, max_frames)
    if representatives:
        weights = np.bincount(representatives, durations) / sum(durations)
    else:
        sample_count = min(max_frames, _SAMPLED_FRAME_COUNT)
        sample_times = (np.arange(sample_count) + 0.5) / sample_count * sum(durations)
        weights = np.bincount(np.searchsorted(np.cumsum(durations), sample_times)) / sample_count
    nonzero_weights = {index: weight for index, weight in enumerate(weights.tolist()) if weight}
    return _FrameSelection(nonzero_weights, is_complete=bool(representatives))


def _deduplicate_frames(
    image: Image.Image, frame_count: int, max_frames: int, max_pixels: int
) -> tuple[list[float], list[int] | None]:
    """Decodes every frame, and checks its size.

    Returns:
        Each frame's duration in milliseconds, and the index of the distinct frame that it repeats
        or its own. The indices are None if more than `max_frames` frames are distinct.
    """
    # The service accepts a file by the size of its first frame, and later frames can be larger.
    allowance = max_pixels * MAX_PIXELS // MAX_POST_PIXELS
    max_total_pixels = max(frame_count * image.width * image.height, allowance)
    thumbnails: dict[int, np.ndarray] = {}
    durations = []
    representatives = []
    for index in range(frame_count):
        image.seek(index)
        images.check_image_size(image, frame_count, max_total_pixels)
        image.load()
        duration = image.info.get("duration") or 0
        durations.append(duration if duration > _MAX_IGNORED_DURATION_MS else _DEFAULT_DURATION_MS)
        if len(thumbnails) > max_frames:
            continue
        resized = convert_to_rgb(image).resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)
        thumbnail = np.asarray(resized, np.int16)
        representative = _find_duplicate(thumbnail, thumbnails)
        if representative is None:
            representative = index
            thumbnails[index] = thumbnail
        representatives.append(representative)
    if len(thumbnails) > max_frames:
        return durations, None
    return durations, representatives


def _find_duplicate(thumbnail: np.ndarray, thumbnails: dict[int, np.ndarray]) -> int | None:
    """Returns the frame index of the last of `thumbnails` that matches `thumbnail`."""
    for index in reversed(thumbnails):
        if abs(thumbnails[index] - thumbnail).max() < _DUPLICATE_TOLERANCE:
            return index
    return None


def _group_frames(image: Image.Image, durations: list[float], max_scenes: int) -> list[int] | None:
    """Returns the index of each frame's keyframe, or None if `max_scenes` cannot cover them."""
    if image.format in _PAGED_FORMATS or len(durations) > MAX_GROUPED_FRAMES:
        return None
    from encode.keyframes import assign_keyframes  # Still images do not need OpenCV.

    frames = []
    for index in range(len(durations)):
        image.seek(index)
        resized = convert_to_rgb(image).resize(_GROUPING_SIZE, Image.Resampling.BOX)
        frames.append(np.asarray(resized))
    return assign_keyframes(frames, durations, max_scenes)
