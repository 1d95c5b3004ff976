"""Opens and writes an embedding store: a directory with .npy arrays for each split."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unisafe_jax import __version__
from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.checksums import hash_file, hash_files
from unisafe_jax.files.manifest import MANIFEST_FILE, is_unfinished, read_manifest, write_manifest
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.post import UNLABELLED, SpooledPosts
from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings
from unisafe_jax.store.split import ALL_COLUMNS, KEYS_FILE, Split
from unisafe_jax.store.split_files import (
    IMAGE_PATHS_FILE,
    LABELS_FILE,
    PRESENT_FILE,
    RECORDS_FILE,
    REEXPORT_HINT,
    ContentKind,
    SplitFiles,
    map_array,
)

PROMPTS_FILE = "prompts.npy"
PROBLEMS_FILE = "problems.jsonl"
# Vectors need no checksum, since damage changes their norms.
_CHECKSUMMED_FILES = (LABELS_FILE, PRESENT_FILE)


class LabelOverrides(NamedTuple):
    """The labels that an annotation file gives to a split of N posts.

    Attributes:
        labels: The labels (N,), with UNLABELLED where the file has none.
        is_model_selected: A mask (N,) of those that are not a random sample.
    """

    labels: np.ndarray
    is_model_selected: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Store:
    """An exported store, or a bare store: a directory of arrays that a user wrote.

    Attributes:
        path: The store's directory.
        split_names: Its splits, sorted.
        content_kind: What its rows hold.
        encoder: The encoder settings, with only the selected backbones. None if unknown.
        encoder_json: The manifest's entry for the encoder settings, unparsed.
        backbone_columns: The columns of every backbone, selected or not. Empty if their widths
            are unknown.
        checksums: File digests, by path relative to `path`.
        method_hash: A digest of how the vectors were computed. Stores with the same one have the
            same vector for the same content.
        is_format1: Whether a command wrote it in format 1.
        is_legacy_export: Whether it was exported in format 1 or 2, whose random ranks depend on
            the row index.
        label_overrides: By split name, labels that replace the stored ones.
    """

    path: Path
    split_names: tuple[str, ...]
    content_kind: ContentKind
    encoder: EncoderSettings | None
    encoder_json: dict[str, Any] | None
    backbone_columns: Mapping[Backbone, slice]
    checksums: Mapping[str, str]
    method_hash: str | None
    is_format1: bool
    is_legacy_export: bool
    label_overrides: Mapping[str, LabelOverrides] = field(default_factory=dict)

    def open_split(self, name: str, flag: str = "split") -> Split:
        """Opens a split with the selected backbones and any label overrides.

        Args:
            name: One of `split_names`.
            flag: The flag that supplied `name`, for the error message.

        Raises:
            UserError: If the split does not exist or is damaged.
        """
        if name not in self.split_names:
            raise UserError(
                f"{self.path} has no split {name}. Choose --{flag} from: "
                f"{format_list(self.split_names)}."
            )
        self._verify_checksums(name)
        files = SplitFiles(self.path / name, self.content_kind, self.is_format1)
        labels = files.load_labels()
        is_model_selected = np.zeros(files.row_count, bool)
        if name in self.label_overrides:
            overrides, is_model_selected = self.label_overrides[name]
            stored_labels = UNLABELLED if labels is None else labels
            labels = np.where(overrides == UNLABELLED, stored_labels, overrides).astype(np.int8)
        columns = [self._get_selected_columns(modality) for modality in (0, 1)]
        return Split(files, labels, is_model_selected, columns)

    def open_split_without_labels(self, name: str) -> Split:
        """Opens one of `split_names` with all its columns, and never opens its labels.npy."""
        files = SplitFiles(self.path / name, self.content_kind, self.is_format1)
        return Split(files, labels=None, is_model_selected=np.zeros(files.row_count, bool))

    def _verify_checksums(self, split_name: str) -> None:
        for filename in _CHECKSUMMED_FILES:
            path = self.path / split_name / filename
            expected_checksum = self.checksums.get(f"{split_name}/{filename}")
            if expected_checksum is not None and hash_file(path) != expected_checksum:
                raise UserError(f"{path} is damaged, or was edited. {REEXPORT_HINT}")

    def _get_selected_columns(self, modality: int) -> Sequence[slice]:
        """Returns the columns of each selected backbone that encodes `modality`.

        If none does, returns those of every stored backbone, so that the scorer still detects the
        modality and lists it in `Score.unread`.
        """
        if not (self.encoder and self.backbone_columns):
            return ALL_COLUMNS
        backbones = self.encoder.get_backbones_for_modality(modality)
        if not backbones:
            backbones = [
                backbone for backbone in self.backbone_columns if backbone.can_encode(modality)
            ]
        return [self.get_columns(backbone) for backbone in backbones] or ALL_COLUMNS

    def get_columns(self, backbone: Backbone) -> slice:
        """Returns the columns of `backbone` in a stored vector, or all if they are unknown."""
        return self.backbone_columns.get(backbone, slice(None))

    def select_backbones(self, backbones: Sequence[Backbone]) -> Store:
        """Returns a view that reads only those of `backbones` that it has, in their order."""
        if not self.encoder:
            return self
        matches = filter(None, map(self.encoder.find_matching_backbone, backbones))
        return replace(self, encoder=replace(self.encoder, backbones=tuple(matches)))

    def load_prompt_directions(self) -> np.ndarray | None:
        """Loads the directions (K, Di) from benign prompts to harmful prompts.

        They lie in the space of the image vectors, which is also that of the first Di columns of
        the text vectors.

        Returns:
            None if the store has no prompts, or no selected backbone encodes images.
        """
        array = map_array(self.path / PROMPTS_FILE)
        if array is None or (self.encoder and not self.encoder.get_backbones_for_modality(0)):
            return None
        directions = np.array(array, np.float32, ndmin=2)
        return np.hstack([directions[:, columns] for columns in self._get_selected_columns(0)])

    def list_labelled_splits(self) -> list[str]:
        """Returns the sorted names of the splits that have stored labels or label overrides."""
        names = {name for name in self.split_names if (self.path / name / LABELS_FILE).exists()}
        return sorted(names.union(self.label_overrides))


def open_store(path: Path) -> Store:
    """Opens the store in the directory `path`. Its arrays are not read until a split is opened.

    Raises:
        UserError: If `path` is not a complete store, or its manifest is invalid.
    """
    _require_finished_directory(path)
    manifest = read_manifest(path, "store") if (path / MANIFEST_FILE).exists() else {}
    split_names = {
        file.parent.name for modality in MODALITIES for file in path.glob(f"*/{modality}.npy")
    }
    if not split_names:
        raise UserError(
            f"{path} is not a store: it has no <split>/image.npy or <split>/text.npy. "
            "Create one with the export command."
        )
    try:
        _require_listed_files(path, manifest)
        encoder_entry = manifest["encoder"] if manifest else None
        encoder = EncoderSettings.from_json(encoder_entry) if encoder_entry else None
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path / MANIFEST_FILE} does not describe an encoder ({error!r})."
        ) from None
    content_kind: ContentKind = manifest.get("content", "bare")
    if content_kind != "bare":
        # A subdirectory that the manifest does not list belongs to the user.
        split_names = set(manifest["splits"])
    backbone_columns = {}
    if encoder:
        backbone_columns = {
            backbone: encoder.get_columns(backbone)
            for backbone in encoder.backbones
            if backbone.width
        }
    return Store(
        path=path,
        split_names=tuple(sorted(split_names)),
        content_kind=content_kind,
        encoder=encoder,
        encoder_json=encoder_entry,
        backbone_columns=backbone_columns,
        checksums=manifest.get("checksums", {}),
        method_hash=manifest.get("method"),
        is_format1=content_kind != "bare" and manifest["format_version"] == 1,
        is_legacy_export=is_legacy_export(manifest),
    )


def _require_finished_directory(path: Path) -> None:
    if not path.is_dir():
        if is_unfinished(path):
            raise UserError(f"There is no store at {path}. Its export is unfinished: run it again.")
        raise UserError(f"There is no store at {path}. Create one with the export command.")
    if path.resolve().name.endswith(".partial"):
        raise UserError(f"{path} is an unfinished export. Run the export again.")


def _require_listed_files(path: Path, manifest: dict[str, Any]) -> None:
    for split_name, summary in manifest.get("splits", {}).items():
        for filename in summary["files"]:
            if not (path / split_name / filename).exists():
                raise UserError(
                    f"{path} is incomplete: {split_name}/{filename} is missing. {REEXPORT_HINT}"
                )


def is_legacy_export(manifest: dict[str, Any]) -> bool:
    """Returns whether a store's manifest is that of an export in format 1 or 2."""
    return manifest.get("content") == "exported" and manifest["format_version"] < 3


def write_split(
    split_directory: Path,
    posts: SpooledPosts,
    keys: np.ndarray,
    record_updates: Iterable[dict[str, Any]],
) -> None:
    """Writes a split's keys, presence mask, labels and records, but not its vectors.

    Args:
        split_directory: An existing directory.
        posts: The split's N posts.
        keys: Their content keys (N, 2, KEY_BYTES), zero for an absent modality.
        record_updates: For each post, fields to add to its record or to replace in it.
    """
    np.save(split_directory / KEYS_FILE, keys)
    np.save(split_directory / PRESENT_FILE, keys.any(-1))
    if posts.labelled_count:
        np.save(split_directory / LABELS_FILE, np.array(posts.labels, np.int8))
    with (split_directory / RECORDS_FILE).open("w", encoding="utf-8", newline="\n") as file:
        for post, update in zip(posts, record_updates, strict=True):
            record = {"id": post.id, "text": post.text, "columns": post.columns}
            print(json.dumps(record | update), file=file)


def write_image_paths(split_directory: Path, posts: SpooledPosts, store_path: Path) -> None:
    """Writes the paths of each post's image files.

    Args:
        split_directory: The directory to write in.
        posts: The split's posts.
        store_path: The store's final location. Paths on the same drive are written relative to it,
            so that the store and the images can move together.
    """
    base_directory = store_path.resolve()

    @cache
    def make_relative(directory: Path) -> Path:
        if directory.absolute().drive != base_directory.drive:
            return directory.resolve()
        return directory.resolve().relative_to(base_directory, walk_up=True)

    with (split_directory / IMAGE_PATHS_FILE).open("w", encoding="utf-8", newline="\n") as file:
        for post in posts:
            paths = [
                (make_relative(image.parent) / image.name).as_posix()
                for image in post.images
                if isinstance(image, Path)
            ]
            print(json.dumps(paths), file=file)


def write_store_manifest(
    directory: Path,
    split_names: Iterable[str],
    content: ContentKind,
    encoder: EncoderSettings | None,
    **extra_entries: Any,
) -> None:
    """Validates the written splits, and writes the manifest that completes a store.

    Args:
        directory: The store's directory.
        split_names: The splits that were written in it.
        content: What their rows hold.
        encoder: The settings that produced their vectors, if any.
        **extra_entries: Further entries of the manifest.
    """
    split_summaries = {}
    for name in split_names:
        files = SplitFiles(directory / name)
        files.load_labels()
        filenames = sorted(path.name for path in files.directory.iterdir())
        split_summaries[name] = {"posts": files.row_count, "files": filenames}
    checksummed_paths = [
        path for filename in _CHECKSUMMED_FILES for path in directory.glob(f"*/{filename}")
    ]
    entries = {
        "content": content,
        "encoder": encoder.to_json() if encoder else None,
        "splits": split_summaries,
        "checksums": hash_files(directory, checksummed_paths),
    }
    write_manifest(directory, "store", entries | extra_entries | {"written_by": __version__})
