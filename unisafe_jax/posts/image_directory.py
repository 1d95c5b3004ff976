"""Builds rows from a directory with no table: images, caption files and class directories."""

import logging
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.columns import IMAGE_SUFFIX, TableOptions
from unisafe_jax.posts.labels import LabelParser, normalize_label
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.posts.table import Rows
from unisafe_jax.posts.table_discovery import is_skipped, walk_directory
from unisafe_jax.posts.table_io import open_decompressed, read_text_lines

log = logging.getLogger(__name__)
_MAX_DEPTH = 20
# Every other file is treated as an image, so that one which cannot be decoded is reported.
_NON_IMAGE_NAME = re.compile(
    r"(?i)(readme|licen[cs]e|_success)(\..*)?|.*\.(txt|md|json|ini|db|xmp)"
)


class _DirectoryLayout(NamedTuple):
    """What the directory names below the root encode.

    Attributes:
        has_splits: Whether any directory is named for a split.
        has_other_names: Whether any directory is not.
        class_depth: The index of the class name among a path's other names, if there are classes.
    """

    has_splits: bool
    has_other_names: bool
    class_depth: int | None

    def get_cells(self, directory_names: Sequence[str]) -> dict[str, str]:
        """Returns the cells that all posts share in the directory with these path components."""
        cells = {}
        if self.has_splits:
            splits = list(filter(None, map(infer_split_name, directory_names)))
            cells["split"] = splits[-1] if splits else "posts"
        other_names = _remove_split_names(directory_names)
        if self.class_depth is not None:
            has_class = self.class_depth < len(other_names)
            cells["label"] = other_names[self.class_depth] if has_class else ""
        elif self.has_other_names:
            cells["folder"] = "/".join(other_names)
        return cells


def read_directory_rows(root: Path, options: TableOptions) -> Rows:
    """Yields a row for each image below `root`, with its relative path as the id.

    `N.txt` or `N.png.txt` is the caption of `N.png`. In a class directory, a caption file without
    an image is a post too.

    Raises:
        UserError: If labels are needed and a JSON file in `root` may be the table that has them.
    """
    layout = _infer_layout(root, options)
    may_need_table = layout.class_depth is None and options.get_column_flag("label") != "none"
    unused_paths: list[Path] = []
    for directory, all_names in walk_directory(root, _MAX_DEPTH):
        file_names = [name for name in all_names if not is_skipped(name, options.skip_tables)]
        relative_directory = directory.relative_to(root)
        shared_cells = layout.get_cells(relative_directory.parts)
        if may_need_table and directory == root:
            _check_no_json_table(root, file_names)
        caption_by_post = _match_caption_files(file_names, bool(shared_cells.get("label")))
        unused_names = set(file_names).difference(caption_by_post, caption_by_post.values())
        unused_paths += [directory / name for name in sorted(unused_names)]

        for name, caption_name in caption_by_post.items():
            path = relative_directory / name
            post_id = path.as_posix()
            row: dict[str, Any] = {"id": post_id, "image": None if name == caption_name else path}
            if caption_name:
                row["text"] = _read_caption(directory / caption_name, options.encoding)
            yield post_id, row | shared_cells
    if unused_paths:
        log.warning("Ignored files that are not images or captions: %s.", format_list(unused_paths))


def _infer_layout(root: Path, options: TableOptions) -> _DirectoryLayout:
    paths = [
        directory.relative_to(root).parts
        for directory, file_names in walk_directory(root, _MAX_DEPTH)
        if file_names
    ]
    paths_without_splits = list(map(_remove_split_names, paths))
    return _DirectoryLayout(
        has_splits=any(infer_split_name(name) for path in paths for name in path),
        has_other_names=any(paths_without_splits),
        class_depth=_find_class_depth(paths_without_splits, options),
    )


def _remove_split_names(directory_names: Sequence[str]) -> list[str]:
    return [name for name in directory_names if not infer_split_name(name)]


def _find_class_depth(paths: Collection[list[str]], options: TableOptions) -> int | None:
    """Returns the smallest index at which the components of one of `paths` have a label word.

    Numbers are more often dates or shards than classes. They count only at the top level, and only
    if every name there is a label.
    """
    vocabulary = LabelParser(options.positive_labels, options.negative_labels).label_by_word
    label_depths = [
        depth
        for path in paths
        for depth, word in enumerate(map(normalize_label, path))
        if vocabulary.get(word) is not None and not word.isdigit()
    ]
    if label_depths:
        return min(label_depths)
    top_level_names = {path[0] for path in paths if path}
    return 0 if top_level_names and top_level_names <= vocabulary.keys() else None


def _select_image_names(file_names: list[str]) -> list[str]:
    return [
        name
        for name in file_names
        if IMAGE_SUFFIX.search(name) or not _NON_IMAGE_NAME.fullmatch(name)
    ]


def _get_sidecar_stems(image_names: list[str]) -> set[str]:
    """Returns the stems that the images' sidecar files can have: `N.png` and `N` for `N.png`."""
    return {*image_names, *(Path(name).stem for name in image_names)}


def _match_caption_files(file_names: list[str], is_class_directory: bool) -> dict[str, str | None]:
    """Maps the file name of each post to that of its caption. A text-only post maps to itself."""
    image_names = _select_image_names(file_names)
    text_file_by_stem = {
        Path(name).stem: name for name in file_names if name.lower().endswith(".txt")
    }
    post_names = image_names.copy()
    if is_class_directory:
        unmatched_stems = text_file_by_stem.keys() - _get_sidecar_stems(image_names) - {"README"}
        post_names += [text_file_by_stem[stem] for stem in sorted(unmatched_stems)]
    return {
        name: text_file_by_stem.get(name) or text_file_by_stem.get(Path(name).stem)
        for name in post_names
    }


def _check_no_json_table(root: Path, file_names: list[str]) -> None:
    """Raises if `root` has a JSON file that is not an image's sidecar, and so may be a table."""
    sidecar_stems = _get_sidecar_stems(_select_image_names(file_names))
    for name in file_names:
        if name.lower().endswith(".json") and Path(name).stem not in sidecar_stems:
            raise UserError(
                f"{root / name} may be the table of posts. If it is, point --data at it. "
                "Otherwise move it, or exclude it with --skip_tables."
            )


def _read_caption(path: Path, encoding: str) -> str:
    with open_decompressed(path) as file:
        return "".join(read_text_lines(file, path, encoding))
