"""The scorer's input: a post before decoding and normalization."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

MODALITIES = ("image", "text")
ImageSource = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray


@dataclass(frozen=True)
class Item:
    """A post to score.

    Attributes:
        image: A path, encoded bytes, a binary file, a PIL image or an array; a list of those; or
            None.
        text: The caption, or None.
        id: An identifier that is copied to the post's score.
        ocr: Whether OCR may run on the images. False skips it for this post.
    """

    image: ImageSource | Sequence[ImageSource] | None = None
    text: str | None = None
    id: str | None = None
    ocr: bool = True

    @property
    def images(self) -> list[ImageSource]:
        """`image` as a list, without None and empty strings."""
        sources: Sequence = self.image if isinstance(self.image, list | tuple) else [self.image]
        return [source for source in sources if not _is_absent(source)]


def _is_absent(source: ImageSource | None) -> bool:
    # Comparing an array with "" would be elementwise, so the type is checked first.
    return source is None or (isinstance(source, str) and not source)
