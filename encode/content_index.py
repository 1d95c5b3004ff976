"""Validates a dataset's posts before any model loads, and keys images and captions by content."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from encode.frames import format_image_name
from encode.image_errors import ImageErrorLog, RowKey
from encode.images import UnreadableImageError, read_image_bytes
from unisafe_jax.errors import UserError
from unisafe_jax.files.job_state import JobFingerprint
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import DataSource
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.limits import MAX_CAPTION_CHARACTERS
from unisafe_jax.posts.post import Post, SpooledPosts
from unisafe_jax.posts.reader import read_splits
from unisafe_jax.store.encoding_metadata import EncodingMetadata
from unisafe_jax.store.split import KEY_BYTES

# The key of a modality that is absent, and of an image file that cannot be read.
ABSENT_KEY = bytes(KEY_BYTES)


def compute_content_key(namespace: str, content: bytes) -> bytes:
    """Returns the truncated SHA-256 of `content`. Keys of different namespaces never match."""
    digest = hashlib.sha256(namespace.encode() + b"\0")
    digest.update(content)
    return digest.digest()[:KEY_BYTES]


def compute_image_list_key(image_keys: Sequence[bytes]) -> bytes:
    """Returns the content key of a post's images, given the key of each."""
    if len(image_keys) == 1:
        return image_keys[0]
    return compute_content_key("images", b"".join(image_keys))


def compute_caption_key(plain_text: str | None) -> bytes:
    """Returns the content key of a normalised caption."""
    if not plain_text:
        return ABSENT_KEY
    return compute_content_key("text", plain_text.encode(errors="surrogatepass"))


class ContentIndex:
    """A dataset's posts, their content keys, and the metadata that encoding adds to them.

    Args:
        data: A table of posts, or a directory of tables or of images.
        tables: How `data` is parsed.
        max_missing_images: The fraction of the posts with images that may have no readable one.

    Attributes:
        splits: The posts by split name.
        keys: By split, uint8 (N, 2, KEY_BYTES): each post's image key and caption key. A key is
            zeros if the post has no readable file, or no caption.
        digests: The hashes of each split's rows and images, for a job fingerprint.
        image_errors: The images that were not read in full.

    Raises:
        UserError: A table is invalid, a caption is too long, or too many images are unreadable.
    """

    def __init__(self, data: DataSource, tables: TableOptions, max_missing_images: float) -> None:
        self.splits = read_splits(data, tables)
        self.keys: dict[str, np.ndarray] = {}
        self.digests: JobFingerprint = {}
        self.image_errors = ImageErrorLog(self.splits, max_missing_images)
        # By split and modality, the non-empty metadata of each row.
        self._metadata: dict[tuple[str, str], dict[int, EncodingMetadata]] = defaultdict(dict)
        for name, posts in self.splits.items():
            self._add_split(name, posts)
        self.image_errors.check_limits()

    def iter_captions(self) -> Iterator[str]:
        """Yields the normalised caption of each post that has one."""
        for posts in self.splits.values():
            for post in posts:
                if caption := post.normalized_text:
                    yield caption

    def add_metadata(
        self, row_keys: Sequence[RowKey], modality: str, metadata: EncodingMetadata, is_read: bool
    ) -> None:
        """Merges `metadata` into that of some posts, and logs its image issues.

        Args:
            row_keys: The split and row of each post.
            modality: `image` or `text`.
            metadata: How that modality was read.
            is_read: Whether the modality has a vector despite any issues.
        """
        if not metadata.to_json():
            return
        for split, row in row_keys:
            by_row = self._metadata[split, modality]
            by_row[row] = by_row[row] | metadata if row in by_row else metadata
        if modality == "image" and metadata.issues:
            self.image_errors.add_issues(row_keys, metadata.issues, is_read)

    def get_record_fields(self, row_key: RowKey) -> dict[str, Any]:
        """Returns a post's metadata, and any caption from OCR, as fields of posts.jsonl."""
        split, row = row_key
        fields: dict[str, Any] = {}
        for modality in MODALITIES:
            metadata = self._metadata[split, modality].get(row)
            if metadata is None:
                continue
            fields.setdefault("notes", {})[modality] = metadata.to_json()
            if modality == "text" and metadata.ocr_text:
                fields["text"] = metadata.ocr_text
        return fields

    def _add_split(self, name: str, posts: SpooledPosts) -> None:
        keys = bytearray()
        row_digest = hashlib.sha256()
        for row, post in enumerate(posts):
            keys += self._compute_image_key(post, (name, row))
            _check_caption_length(post)
            keys += compute_caption_key(post.normalized_text)
            row_digest.update(ascii((post.id, post.text, post.label, post.columns)).encode())
        self.keys[name] = np.frombuffer(keys, np.uint8).reshape(-1, 2, KEY_BYTES)
        image_digest = hashlib.sha256(self.keys[name][:, 0].tobytes())
        # These names are hashed into stored job fingerprints, so they must not change.
        self.digests[f"the rows of {name}"] = row_digest.hexdigest()[:16]
        self.digests[f"the images of {name}"] = image_digest.hexdigest()[:16]

    def _compute_image_key(self, post: Post, row_key: RowKey) -> bytes:
        """Returns the key of a post's images, and records the errors if none can be read."""
        if not post.images:
            return ABSENT_KEY
        keys = []
        issues = []
        for number, source in enumerate(post.image_sources, 1):
            try:
                keys.append(compute_content_key("image", read_image_bytes(source)))
            except UnreadableImageError as error:
                keys.append(ABSENT_KEY)
                issues.append(error.to_issue(format_image_name(number, len(post.images))))
        if len(issues) < len(keys):  # The encoder reports the issues when it decodes the post.
            return compute_image_list_key(keys)
        self.add_metadata([row_key], "image", EncodingMetadata(issues), is_read=False)
        return ABSENT_KEY


def _check_caption_length(post: Post) -> None:
    if post.text and len(post.text) > MAX_CAPTION_CHARACTERS:
        raise UserError(
            f"{post.origin}: the caption has {len(post.text):,} characters, which exceeds the "
            f"limit of {MAX_CAPTION_CHARACTERS:,}. Shorten it, or check the table for an unclosed "
            "quotation mark."
        )
