"""A post that was read from a table, and a sequence of posts on disk."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from unisafe_jax.posts.spool import InlineImage, Spool
from unisafe_jax.posts.unicode_normalization import normalize_text

# The value of a missing label in an integer array of labels.
UNLABELLED = -1
# The name of each class, indexed by its label.
CLASS_NAMES = ("benign", "hateful")


@dataclass(frozen=True, slots=True)
class Post:
    """One row of a table.

    Attributes:
        id: The row's id. Without an id column, it is the image's name or the row number.
        images: Its image files, which need not exist, and its inline images.
        text: The caption before normalization, or None if it is blank.
        label: 1 for hateful, 0 for benign, or None.
        origin: The file and row, for messages, as in `train.csv, line 3`.
        columns: The row's other cells, by column name.
    """

    id: str
    images: tuple[Path | InlineImage, ...] = ()
    text: str | None = None
    label: int | None = None
    origin: str = ""
    columns: dict[str, str] = field(default_factory=dict)

    @property
    def normalized_text(self) -> str | None:
        """The caption after `normalize_text`, which is the encoders' input."""
        return self.text and normalize_text(self.text)

    @property
    def image_sources(self) -> list[Path | bytes]:
        """The images as absolute paths or bytes, which can be sent to another thread or process."""
        return [
            image.absolute() if isinstance(image, Path) else image.read_bytes()
            for image in self.images
        ]


class SpooledPosts:
    """An append-only sequence of posts on disk.

    Args:
        inline_images: The spool that the posts' inline images refer to.
        numbered_table: See the attribute.

    Attributes:
        numbered_table: The name of the posts' table if their ids are its row numbers, else None.
        labels: Each post's label or UNLABELLED, as int8.
        image_post_count: The number of posts with at least one image, whether or not it exists.
    """

    def __init__(self, inline_images: Spool, numbered_table: str | None = None) -> None:
        self.numbered_table = numbered_table
        self.labels = array("b")
        self.image_post_count = 0
        self._inline_images = inline_images
        self._spool = Spool()

    def append(self, post: Post) -> None:
        """Appends a post, whose inline images must be in the constructor's `inline_images`."""
        references = [
            (image.spool_index, image.name) if isinstance(image, InlineImage) else str(image)
            for image in post.images
        ]
        self._spool.append((post.id, references, post.text, post.label, post.origin, post.columns))
        self.labels.append(UNLABELLED if post.label is None else post.label)
        if references:
            self.image_post_count += 1

    @property
    def labelled_count(self) -> int:
        """The number of posts that have a label."""
        return len(self) - self.labels.count(UNLABELLED)

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, row: int) -> Post:
        index = range(len(self))[row]  # Resolves a negative index, or raises IndexError.
        post_id, references, text, label, origin, columns = self._spool[index]
        images = [
            Path(image) if isinstance(image, str) else InlineImage(self._inline_images, *image)
            for image in references
        ]
        return Post(post_id, tuple(images), text, label, origin, columns)

    def __iter__(self) -> Iterator[Post]:
        return map(self.__getitem__, range(len(self)))
