"""Renders a stored post's images, if their content is unchanged since the export."""

import base64
import io
from dataclasses import dataclass

from PIL import Image

from encode.frames import read_frames
from encode.post_finder import ImageFinder, read_exported_images
from unisafe_jax.store.split import Split


@dataclass(frozen=True)
class ThumbnailRenderer:
    """Renders the images of stored posts for a web page.

    Attributes:
        max_side: The maximum width and height of a thumbnail, in pixels.
        find_images: By default it returns the paths that the store recorded.
    """

    max_side: int
    find_images: ImageFinder = Split.read_image_paths

    def __call__(self, split: Split, row: int) -> list[str]:
        """Returns a JPEG data URL for each image and distinct frame of a post."""
        contents = read_exported_images(split, row, self.find_images(split, row))
        return read_frames(contents, self._encode_data_url).frames

    def _encode_data_url(self, frame: Image.Image) -> str:
        frame.thumbnail((self.max_side, self.max_side))
        jpeg = io.BytesIO()
        frame.save(jpeg, "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
