"""Reads the posts that a Python caller passes as `data`, instead of a path."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from unisafe_jax.errors import UserError, quote_truncated
from unisafe_jax.posts.labels import decode_class_labels
from unisafe_jax.posts.table import Rows

# The shapes after (height, width) of grayscale, RGB and RGBA arrays.
_CHANNEL_SHAPES = ((), (3,), (4,))
# PNG cannot store these PIL modes without loss.
_TIFF_MODES = ("CMYK", "YCbCr", "LAB", "I", "F")
_UNDECODABLE_IMAGE = b"\0"


class InMemoryTable:
    """A table that is a Python object.

    Args:
        posts: A pandas DataFrame, a Hugging Face Dataset, or any iterable of dictionaries.

    Raises:
        UserError: If `posts` is none of those.
    """

    def __init__(self, posts: Any) -> None:
        if not isinstance(posts, Iterable) or isinstance(posts, Mapping | bytes):
            raise UserError(
                f"data takes a path, a DataFrame or a list of dicts, not {quote_truncated(posts)}."
            )
        # An iterator is materialized, as a fine-tuning job reads its posts twice.
        is_iterator = iter(posts) is posts
        self._posts: Any = list(posts) if is_iterator else posts

    def __str__(self) -> str:
        """Returns the name of the Python argument, which messages show instead of a path."""
        return "data"

    def read_rows(self) -> Rows:
        """Yields the rows as a table format does, but numbered from 0."""
        is_data_frame = hasattr(self._posts, "itertuples")
        records = _iter_frame_records(self._posts) if is_data_frame else self._posts
        class_names = _get_class_names(self._posts)
        for index, record in enumerate(records):
            if isinstance(record, Mapping):
                values = {column: _convert_value(value) for column, value in record.items()}
                record = decode_class_labels(values, class_names)
            yield f"row {index}", record


# The value of --data, or of the Python argument `data`.
DataSource = Path | InMemoryTable


def get_input_paths(data: DataSource | None) -> list[Path]:
    """Returns `[data]` if it is a path, and otherwise an empty list."""
    return [data] if isinstance(data, Path) else []


def _iter_frame_records(frame: Any) -> Iterator[dict[Any, Any]]:
    """Yields a DataFrame's rows, with named index levels as columns and None for missing values."""
    index_levels = [name for name in frame.index.names if name not in (None, *frame.columns)]
    if index_levels:
        frame = frame.reset_index(index_levels)
    if len(set(frame.columns)) < len(frame.columns):
        raise UserError("data has two columns with the same name. Rename one.")
    values = frame.astype(object).where(frame.notna(), None)
    for row in values.itertuples(index=False, name=None):
        yield dict(zip(frame.columns, row, strict=True))


def _get_class_names(posts: Any) -> dict[str, Sequence[str]]:
    """Returns the class names of a Hugging Face Dataset's `ClassLabel` columns, and of lists."""
    # The type is checked, as a DataFrame exposes a column named `features` as an attribute.
    if not hasattr(type(posts), "features"):
        return {}
    class_names = {}
    for column, feature in posts.features.items():
        element_feature = getattr(feature, "feature", feature)
        if hasattr(element_feature, "names"):
            class_names[column] = element_feature.names
    return class_names


def _convert_value(value: Any) -> Any:
    """Converts an image to encoded bytes, and NumPy values to built-in types."""
    from PIL import Image

    if getattr(value, "ndim", 0) > 1:
        if str(value.dtype) != "uint8" or value.shape[2:] not in _CHANNEL_SHAPES:
            raise UserError(
                f"data has an image array of dtype {value.dtype} and shape {tuple(value.shape)}. "
                "Pass uint8 arrays of shape (height, width, 3)."
            )
        value = Image.fromarray(value)
    if isinstance(value, Image.Image):
        return _encode_image(value)
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return list(map(_convert_value, value))
    return Path(value) if isinstance(value, os.PathLike) else value


def _encode_image(image: Any) -> bytes:
    """Encodes a PIL image losslessly, with its EXIF orientation.

    A corrupt image gives undecodable bytes, so that it is later reported like a corrupt file.
    """
    buffer = io.BytesIO()
    try:
        if getattr(image, "is_animated", False) and image.format != "MPO":
            image.save(buffer, "TIFF" if image.format == "TIFF" else "PNG", save_all=True)
        else:
            file_format = "TIFF" if image.mode in _TIFF_MODES else "PNG"
            image.save(buffer, file_format, exif=image.getexif(), compress_level=1)
    except OSError, ValueError:
        return _UNDECODABLE_IMAGE
    return buffer.getvalue()
