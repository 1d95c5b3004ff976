"""The base class of embedders, with the image operations that need no embedding model."""

import functools
from collections.abc import Sequence

from encode import images
from encode.frames import read_frames
from encode.ocr import OcrEngine
from unisafe_jax.errors import UserError
from unisafe_jax.posts.embedding_result import InputIssue, OcrResult
from unisafe_jax.posts.item import ImageSource


class BaseEmbedder:
    """Runs OCR and measures images.

    Args:
        require_ocr: Whether to load the OCR engine now, and raise if it is not installed. By
            default it is loaded on first use.
    """

    def __init__(self, require_ocr: bool = False) -> None:
        # Unlike a cached property, this is shared with shallow copies of the embedder.
        self._load_ocr_engine = functools.cache(OcrEngine)
        if require_ocr:
            self._load_ocr_engine()

    def read_words(self, sources: Sequence[ImageSource]) -> OcrResult:
        """Returns the text in a post's images, or an issue with the remedy if OCR is missing."""
        try:
            ocr_engine = self._load_ocr_engine()
        except (UserError, ImportError) as error:
            if not read_frames(sources, lambda frame: None).frames:
                return OcrResult()
            reason = f"the words in the image were not read (--noocr skips them). {error}"
            return OcrResult(issues=[InputIssue("text", reason, "unavailable")])
        return ocr_engine(sources)

    def measure_image(self, image: bytes) -> tuple[int, int]:
        """Returns an image file's frame count and pixels per frame, without decoding it.

        Raises:
            UserError: The image exceeds a limit.
        """
        try:
            return images.measure_image(image)
        except images.OversizedImageError as error:
            raise UserError(f"The image is too large: {error}.") from None
