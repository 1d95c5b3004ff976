"""Resolves the image names in a table's cells to file paths."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.columns import IMAGE_SUFFIX
from unisafe_jax.posts.labels import is_label_word
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.posts.table_discovery import walk_directory

_LABEL_STUDIO_UPLOAD_PREFIX = "/data/upload/"
_LABEL_STUDIO_LOCAL_PREFIX = "/data/local-files/?d="

# The files that match one name, each keyed by its anchor: the directory that the name starts from.
_Matches = dict[Path, Path]


class ImagePathResolver:
    """Resolves the image names of one table.

    If any name is a file relative to `base_directory`, all names are relative to it. Otherwise they
    are searched for below `search_root`, as some datasets keep tables and images apart.

    A missing image must not resolve to an unrelated file of the same name. All search results must
    therefore be in one directory, in class directories, or below a directory that the user chose.

    Args:
        names: All of the table's image names. They are read up to the first that exists.
        base_directory: The table's directory, or --image_dir.
        search_root: The data directory, or --image_dir.
        split: The table's split, if it has one. Directories of other splits are not searched.
        is_explicit_root: Whether `search_root` comes from --image_dir.
    """

    def __init__(
        self,
        names: Iterable[str],
        base_directory: Path,
        search_root: Path,
        split: str | None,
        is_explicit_root: bool,
    ) -> None:
        self._base_directory = base_directory
        self._is_explicit_root = is_explicit_root
        self._uses_base_directory = any(
            (base_directory / _convert_to_path(name)).is_file() for name in names
        )
        self._search_root = base_directory if self._uses_base_directory else search_root
        self._split = None if self._uses_base_directory else split
        # The anchors of all matches so far, across calls of `resolve_paths`.
        self._anchors: set[Path] = set()

    def resolve_paths(self, names: Sequence[str]) -> list[Path]:
        """Returns a path for each of the table's next `names`, even if the file does not exist.

        Raises:
            UserError: If the images' directory is ambiguous.
        """
        names = list(map(_convert_to_path, names))
        paths = [self._base_directory / name for name in names]
        missing_names = [
            name for name, path in zip(names, paths, strict=True) if not path.is_file()
        ]
        matches_by_name = self._search_names(missing_names)
        self._anchors.update(*matches_by_name.values())
        self._check_unambiguous(matches_by_name.values())

        single_anchor = next(iter(self._anchors)) if len(self._anchors) == 1 else None
        for index, name in enumerate(names):
            if matches := matches_by_name.get(name):
                (paths[index],) = matches.values()
            elif single_anchor:
                # The missing file is then reported in the directory that has the other images.
                paths[index] = single_anchor / name
        return paths

    def _search_names(self, names: list[str]) -> dict[str, _Matches]:
        """Searches for each name. A match in `base_directory` excludes all matches elsewhere."""
        base_directory = self._base_directory
        matches_by_name = {name: self._find_matches(name) for name in names}
        if any(base_directory in matches for matches in matches_by_name.values()):
            self._uses_base_directory = True
        if not self._uses_base_directory:
            return matches_by_name
        return {
            name: {base_directory: matches[base_directory]}
            for name, matches in matches_by_name.items()
            if base_directory in matches
        }

    def _check_unambiguous(self, all_matches: Iterable[_Matches]) -> None:
        has_valid_anchors = (
            len(self._anchors) <= 1
            or self._is_explicit_root
            or all(is_label_word(anchor.name) for anchor in self._anchors)
        )
        if not has_valid_anchors or any(len(matches) > 1 for matches in all_matches):
            raise UserError(
                f"The images could be in {format_list(sorted(self._anchors))}. Choose one "
                "directory with --image_dir."
            )

    def _find_matches(self, name: str) -> _Matches:
        """Finds the files whose path ends with `name`, comparing as `_normalize_name` does."""
        *parent_names, file_name = _normalize_name(name).split("/")
        matches = {}
        for components, actual_name in self._files_by_name.get(file_name, ()):
            depth = len(components) - len(parent_names)
            if depth >= 0 and list(map(_normalize_name, components[depth:])) == parent_names:
                anchor = self._search_root.joinpath(*components[:depth])
                matches[anchor] = self._search_root.joinpath(*components, actual_name)
        return matches

    @cached_property
    def _files_by_name(self) -> dict[str, list[tuple[tuple[str, ...], str]]]:
        """The directory components and actual name of each file, by its normalized name.

        An image is also indexed without its suffix, which some tables omit.
        """
        files_by_name = defaultdict(list)
        for directory, file_names in walk_directory(self._search_root):
            components = directory.relative_to(self._search_root).parts
            if self._is_other_split(components):
                continue
            for file_name in file_names:
                normalized_name = _normalize_name(file_name)
                for key in {normalized_name, IMAGE_SUFFIX.sub("", normalized_name)}:
                    files_by_name[key].append((components, file_name))
        return files_by_name

    def _is_other_split(self, directory_names: Sequence[str]) -> bool:
        """Returns whether these path components name a split, but not the table's."""
        if not self._split:
            return False
        splits = filter(None, map(infer_split_name, directory_names))
        base_splits = set(map(_remove_split_qualifier, splits))
        return bool(base_splits) and _remove_split_qualifier(self._split) not in base_splits


def _remove_split_qualifier(split: str) -> str:
    """Returns `dev` for `dev_seen`."""
    return split.partition("_")[0]


def _convert_to_path(name: str) -> str:
    """Converts a Label Studio URL or a Windows path to a POSIX path."""
    if name.startswith(_LABEL_STUDIO_UPLOAD_PREFIX) and not Path(name).is_file():
        return unquote(name.rpartition("/")[2])
    if name.startswith(_LABEL_STUDIO_LOCAL_PREFIX):
        return unquote(name.removeprefix(_LABEL_STUDIO_LOCAL_PREFIX))
    return name.replace("\\", "/")


def _normalize_name(name: str) -> str:
    """Ignores case and Unicode composition, as the file systems of Windows and macOS do."""
    return normalize("NFC", name).casefold().removeprefix("./")
