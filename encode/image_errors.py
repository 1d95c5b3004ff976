"""Records the images that were not read in full, and stops a job that has too many."""

import json
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.embedding_result import InputIssue
from unisafe_jax.posts.post import SpooledPosts

log = logging.getLogger(__name__)
# A split's name and a row index in that split.
type RowKey = tuple[str, int]
# A small split can lose all its images and still be a small fraction of the whole dataset.
_MAX_UNREADABLE_FRACTION_PER_SPLIT = 0.5
_MAX_SHOWN_PATH_CHARACTERS = 300


class ImageErrorLog:
    """The image issues of a dataset's posts.

    Args:
        splits: The posts by split name.
        max_unreadable_fraction: The value of --max_missing_images.

    Attributes:
        unreadable_rows: The posts that have images, none of which could be read.
    """

    def __init__(self, splits: dict[str, SpooledPosts], max_unreadable_fraction: float) -> None:
        self._splits = splits
        self._max_unreadable_fraction = max_unreadable_fraction
        self._reasons: dict[RowKey, str] = {}
        self._unreadable_counts: Counter[str] = Counter()
        self.unreadable_rows: set[RowKey] = set()

    def add_issues(
        self, row_keys: Sequence[RowKey], issues: Sequence[InputIssue], is_read: bool
    ) -> None:
        """Records the issues of some posts. `is_read` means that they still have a vector."""
        reason = "; ".join(issue.reason for issue in issues)
        for split, row in row_keys:
            self._reasons[split, row] = reason
            if not is_read and (split, row) not in self.unreadable_rows:
                self.unreadable_rows.add((split, row))
                self._unreadable_counts[split] += 1

    def check_limits(self) -> None:
        """Raises UserError if too many images of the dataset, or of one split, are unreadable."""
        self._check_splits(list(self._splits), self._max_unreadable_fraction, scope="")
        split_limit = max(_MAX_UNREADABLE_FRACTION_PER_SPLIT, self._max_unreadable_fraction)
        for name in self._splits:
            self._check_splits([name], split_limit, scope=f" of the split {name}")

    def write_report(
        self, path: Path, shown_as: Path, get_id: Callable[[str, int], str] | None = None
    ) -> None:
        """Writes one JSON line for each post with an issue, and logs a warning if there are any.

        Args:
            path: The file to write.
            shown_as: The file's final path, which the warning names.
            get_id: Returns the stored id of a split and row. By default the table's id is used.
        """
        with path.open("w", encoding="utf-8") as file:
            for (split, row), reason in sorted(self._reasons.items()):
                post = self._splits[split][row]
                record = {
                    "split": split,
                    "row": row,
                    "id": get_id(split, row) if get_id else post.id,
                    "origin": post.origin,
                    "image": format_list(post.images),
                    "reason": reason,
                }
                print(json.dumps(record), file=file)
        if self._reasons:
            log.warning(
                "Some images were not read in full. %s lists all of them:\n  %s",
                shown_as,
                self._format_examples(),
            )

    def _check_splits(self, split_names: list[str], max_fraction: float, scope: str) -> None:
        unreadable_count = sum(self._unreadable_counts[name] for name in split_names)
        total_count = sum(self._splits[name].image_post_count for name in split_names)
        if unreadable_count <= max_fraction * total_count:
            return
        missing_count = sum(
            self._is_file_missing(split, row)
            for split, row in self.unreadable_rows
            if split in split_names
        )
        if missing_count == total_count:
            cause = (
                "No image file was found, so the image directory is probably wrong. Set it with "
                "--image_dir, or pass --image_column=none to use only the captions."
            )
        elif missing_count > unreadable_count / 2:
            cause = "Files are missing, so this copy of the dataset is probably incomplete."
        else:
            cause = "The files are probably damaged or partially downloaded."
        raise UserError(
            f"At least {unreadable_count} of the {total_count} images{scope} are unreadable, "
            f"which exceeds the limit of {max_fraction:.0%}:\n  {self._format_examples()}\n"
            f"{cause} To continue without these images, raise --max_missing_images (at most 1)."
        )

    def _is_file_missing(self, split: str, row: int) -> bool:
        """Returns whether every image of the post is a path that is not a file."""
        images = self._splits[split][row].images
        return all(isinstance(image, Path) and not image.is_file() for image in images)

    def _format_examples(self) -> str:
        lines = []
        for (split, row), reason in self._reasons.items():
            post = self._splits[split][row]
            image_names = format_list(post.images)[:_MAX_SHOWN_PATH_CHARACTERS]
            lines.append(f"{post.origin}: {image_names}: {reason}")
        return format_list(lines, separator="\n  ")
