"""Finds a backbone's files, in a directory or on the Hugging Face hub, and pins them.

A pinned backbone has the checksum of its files, and for a hub model also its commit hash.
"""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import open_clip
from open_clip.pretrained import download_pretrained_from_hf

from encode.hub_timeout import cap_etag_timeout
from unisafe_jax.errors import UserError, format_list, require_extra
from unisafe_jax.files.checksums import hash_model
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.store.encoder_settings import (
    HUB_PREFIX,
    LOCAL_DIRECTORY_PREFIX,
    Backbone,
    EncoderSettings,
)

CLIP_CONFIG_FILE = "open_clip_config.json"
_TEXT_CONFIG_FILE = "config.json"
_TEXT_WEIGHTS_PATTERN = "model*.safetensors"
# The configuration and tokenizer files of a repository.
_METADATA_PATTERNS = ("*.json", "*.txt", "*.model")
_REPOSITORY_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class ResolvedModel:
    """A pinned backbone and its local files.

    Attributes:
        backbone: The backbone, with its width, checksum and revision.
        directory: The directory of its files.
        weights_file: Set only for a model that OpenCLIP knows by name, whose directory may have no
            configuration.
        uses_transformers: Whether loading its model or its tokenizer needs transformers.
        native_image_size: The `image_size` of its configuration. None for a text model.
    """

    backbone: Backbone
    directory: Path
    weights_file: Path | None = None
    uses_transformers: bool = True
    native_image_size: int | list[int] | None = None


def resolve_encoder_settings(settings: EncoderSettings) -> EncoderSettings:
    """Returns `settings` with pinned backbones, and `image_size` 0 if it is every model's own.

    Raises:
        UserError: A backbone cannot be resolved, or two are the same model.
    """
    models = [resolve_model(backbone) for backbone in settings.backbones]
    backbones = tuple(model.backbone for model in models)
    for backbone in backbones:
        duplicates = [other for other in backbones if other.is_same_as(backbone)]
        if len(duplicates) > 1:
            names = format_list(duplicates, separator=" and ")
            raise UserError(f"The encoders {names} are the same model. Pass only one of them.")
    if all(model.native_image_size in (None, settings.image_size) for model in models):
        settings = replace(settings, image_size=0)
    return replace(settings, backbones=backbones)


def resolve_model(backbone: Backbone) -> ResolvedModel:
    """Finds a backbone's files, and downloads them if necessary.

    Raises:
        UserError: The files cannot be found, or differ from those that `backbone` is pinned to.
    """
    cap_etag_timeout()
    model = _resolve_clip(backbone) if backbone.reads_images else _resolve_text_model(backbone)
    if backbone.checksum and backbone.checksum != model.backbone.checksum:
        raise UserError(
            f"The model in {model.directory} is not the one that made these embeddings: its "
            "checksum differs. Restore the original files, or export and train again."
        )
    return model


@contextmanager
def convert_loading_errors(backbone: Backbone) -> Iterator[None]:
    """Converts a library's exception in the block to a UserError that names `backbone`."""
    try:
        yield
    except UserError, MemoryError:
        raise
    except Exception as error:  # The hub, safetensors and torch each raise their own types.
        reason = str(error).strip().partition("\n")[0].rstrip(".")[:300]
        flag = "--encoder" if backbone.reads_images else "--text_encoder"
        raise UserError(
            f"Could not load the weights of {backbone.location}: {reason}. Check the name and the "
            f"network connection, or pass a directory that contains the model as {flag}."
        ) from None


def load_text_config(directory: Path) -> Any:
    """Returns the transformers configuration in `directory`, without running remote code."""
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(directory, trust_remote_code=False)


def get_pretrained_config(architecture: str, tag: str) -> dict[str, Any]:
    """Returns OpenCLIP's entry for a weights tag, which is empty if there is no such tag."""
    config = open_clip.get_pretrained_cfg(architecture, tag)
    return config or open_clip.get_pretrained_cfg(architecture.removesuffix("-quickgelu"), tag)


def match_architecture_to_tag(architecture: str, tag: str) -> str:
    """Returns the variant of `architecture` with the activation that `tag` was trained with.

    OpenCLIP only warns if they disagree on QuickGELU. `architecture` itself is returned if it has
    no such variant.

    Raises:
        UserError: `architecture` has no weights with this tag.
    """
    pretrained_config = get_pretrained_config(architecture, tag)
    if not pretrained_config:
        tags = format_list(open_clip.list_pretrained_tags_by_model(architecture), 30) or "none"
        raise UserError(
            f"{architecture} has no weights tag {tag!r}. Its tags are: {tags}. To use your own "
            f"weights, pass as --encoder a directory that contains them and {CLIP_CONFIG_FILE}."
        )
    uses_quick_gelu = pretrained_config.get("quick_gelu", False)
    base_name = architecture.removesuffix("-quickgelu")
    for name in (architecture, base_name, f"{base_name}-quickgelu"):
        model_config = open_clip.get_model_config(name)
        if model_config and model_config.get("quick_gelu", False) == uses_quick_gelu:
            return name
    return architecture


def _resolve_text_model(backbone: Backbone) -> ResolvedModel:
    require_extra("text", "transformers")
    if backbone.name.replace("/", "-") in open_clip.list_models():
        raise _create_wrong_flag_error(backbone)
    with convert_loading_errors(backbone):
        model = _find_local_model(backbone) or _download_model(backbone, _TEXT_WEIGHTS_PATTERN)
        if not any(model.directory.glob(_TEXT_WEIGHTS_PATTERN)):
            if (model.directory / CLIP_CONFIG_FILE).exists():
                raise _create_wrong_flag_error(backbone)
            raise UserError(
                f"--text_encoder={backbone.location} has no model.safetensors. Weights in pickles "
                "can run code, so they are never loaded. If you trust them, convert them with "
                "from_pretrained and save_pretrained of transformers."
            )
        width = load_text_config(model.directory).hidden_size
        return replace(model, backbone=replace(model.backbone, width=width))


def _resolve_clip(backbone: Backbone) -> ResolvedModel:
    architecture = backbone.name.replace("/", "-")
    if architecture in open_clip.list_models():
        return _resolve_builtin_clip(backbone, architecture)
    model = _find_local_model(backbone)
    if model is None and not backbone.name.startswith(HUB_PREFIX) and "/" not in backbone.name:
        similar_names = difflib.get_close_matches(architecture, open_clip.list_models())
        raise UserError(
            f"--encoder={backbone.name} is neither an OpenCLIP model nor a directory with "
            f"{CLIP_CONFIG_FILE}. Similar names: {format_list(similar_names) or 'none'}."
        )
    with convert_loading_errors(backbone):
        model = model or _download_clip(backbone)
        config = json.loads((model.directory / CLIP_CONFIG_FILE).read_bytes())["model_cfg"]
        return _apply_clip_config(model, config)


def _resolve_builtin_clip(backbone: Backbone, architecture: str) -> ResolvedModel:
    """Resolves a model that OpenCLIP knows by name."""
    tag = backbone.tag
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    if len(tags) == 1 and tag == Backbone.tag:  # A model's only tag replaces the default tag.
        tag = tags[0]
    name = match_architecture_to_tag(architecture, tag)
    config = open_clip.get_model_config(name)
    repository, _, file_name = get_pretrained_config(name, tag)["hf_hub"].rpartition("/")
    uses_transformers = _check_transformers_use(config)
    with convert_loading_errors(backbone):
        weights_file = Path(
            download_pretrained_from_hf(repository, file_name, backbone.revision or None)
        )
        directory = weights_file.parent
        revision = directory.name
        patterns = [weights_file.name]
        if uses_transformers:  # The tokenizer's files are in the repository too.
            patterns += _METADATA_PATTERNS
            _download_files(repository, revision, patterns, backbone.checksum)
    pinned = Backbone(name, tag, checksum=hash_model(directory, patterns), revision=revision)
    return _apply_clip_config(ResolvedModel(pinned, directory, weights_file), config)


def _apply_clip_config(model: ResolvedModel, config: dict[str, Any]) -> ResolvedModel:
    """Returns `model` with the width, image size and dependency of its OpenCLIP configuration."""
    return replace(
        model,
        uses_transformers=_check_transformers_use(config),
        native_image_size=config.get("vision_cfg", {}).get("image_size", 0),
        backbone=replace(model.backbone, width=config["embed_dim"]),
    )


def _check_transformers_use(config: dict[str, Any]) -> bool:
    """Returns whether an OpenCLIP model uses transformers, and if so requires the extra."""
    uses_transformers = any(key.startswith("hf_") for key in config.get("text_cfg") or ())
    if uses_transformers:
        require_extra("text", "transformers")
    return uses_transformers


def _find_local_model(backbone: Backbone) -> ResolvedModel | None:
    """Returns the model in the directory that `backbone` names, or None for a possible hub name."""
    directory = expand_user_path(backbone.location)
    if backbone.name.startswith(HUB_PREFIX):
        return None
    config_file = CLIP_CONFIG_FILE if backbone.reads_images else _TEXT_CONFIG_FILE
    if (directory / config_file).is_file():
        name = f"{LOCAL_DIRECTORY_PREFIX}{directory.resolve()}"
        pinned = replace(backbone, name=name, tag="", checksum=hash_model(directory))
        return ResolvedModel(pinned, directory.resolve())
    if (directory / CLIP_CONFIG_FILE).is_file() or (directory / _TEXT_CONFIG_FILE).is_file():
        raise _create_wrong_flag_error(backbone)
    if directory.exists() or not _REPOSITORY_ID.fullmatch(backbone.name):
        message = f"The encoder {backbone.location} is not a directory with {config_file}."
        if backbone.checksum:
            message += " If it has moved, pass its new path as --encoder."
        raise UserError(message)
    return None


def _download_clip(backbone: Backbone) -> ResolvedModel:
    if not backbone.revision:
        directory = _download_files(backbone.location, "", list(_METADATA_PATTERNS), "")
        if not (directory / CLIP_CONFIG_FILE).exists():
            raise _create_wrong_flag_error(backbone)
        backbone = replace(backbone, revision=directory.name)
    weights_file = download_pretrained_from_hf(backbone.location, None, backbone.revision)
    return _download_model(backbone, Path(weights_file).name)


def _download_model(backbone: Backbone, weights_pattern: str) -> ResolvedModel:
    patterns = [*_METADATA_PATTERNS, weights_pattern]
    directory = _download_files(backbone.location, backbone.revision, patterns, backbone.checksum)
    pinned = replace(
        backbone,
        name=f"{HUB_PREFIX}{backbone.location}",
        tag="",
        checksum=hash_model(directory, patterns),
        revision=directory.name,
    )
    return ResolvedModel(pinned, directory)


def _download_files(repository: str, revision: str, patterns: list[str], checksum: str) -> Path:
    """Downloads the top-level files of a repository that match `patterns`.

    Args:
        repository: The hub repository's id.
        revision: A commit hash, or an empty string for the latest.
        patterns: Glob patterns of file names.
        checksum: The expected checksum of those files, or an empty string.

    Returns:
        The snapshot directory, whose name is the commit hash.
    """
    download_snapshot = partial(
        huggingface_hub.snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=patterns,
        ignore_patterns="*/*",
    )
    # A complete cached copy needs no connection, and only the checksum shows that it is complete.
    if checksum:
        with suppress(OSError):
            cached_directory = Path(download_snapshot(local_files_only=True))
            if hash_model(cached_directory, patterns) == checksum:
                return cached_directory
    return Path(download_snapshot())


def _create_wrong_flag_error(backbone: Backbone) -> UserError:
    if backbone.reads_images:
        return UserError(
            f"--encoder={backbone.location} is not an OpenCLIP model, as it has no "
            f"{CLIP_CONFIG_FILE}. If it is a text model, pass it as --text_encoder."
        )
    return UserError(
        f"--text_encoder={backbone.location} is an OpenCLIP model. Pass it as --encoder."
    )
