"""Loads the variants that can be trained: the built-in ones, and those of a --heads file."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import ModuleType

import flax

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.checksums import hash_file
from unisafe_jax.models.head import Head, Variant
from unisafe_jax.plugins import import_submodules

VariantRegistry = dict[str, Variant]
# Training assembles this variant from others, so no head may take its name.
FALLBACK_VARIANT = "fallback"
_MAX_REASON_CHARACTERS = 300
_FLAX_ERROR_REMEDIES = {
    flax.errors.InvalidRngError: (
        "Random keys exist only in training, in the stream `dropout`. "
        "Pass nn.Dropout deterministic=dropout is None."
    ),
    flax.errors.ModifyScopeVariableError: "Pass nn.BatchNorm use_running_average=dropout is None.",
}


def load_variants(heads_file: Path | None = None) -> VariantRegistry:
    """Collects the `VARIANTS` of every module in models/heads/, and of `heads_file`.

    Args:
        heads_file: The user's --heads, a Python file that this function executes.

    Returns:
        The variants by name.

    Raises:
        UserError: If the file is missing, raises, has invalid `VARIANTS` or reuses a built-in name.
    """
    built_in_variants: VariantRegistry = {}
    for module in import_submodules("unisafe_jax.models.heads"):
        built_in_variants |= module.VARIANTS
    if heads_file is None:
        return built_in_variants
    if not heads_file.is_file():
        raise UserError(f"--heads={heads_file}: there is no such file.")
    custom_variants = _load_custom_variants(heads_file.resolve(), hash_file(heads_file))
    if reserved_names := custom_variants.keys() & {*built_in_variants, FALLBACK_VARIANT}:
        raise UserError(
            f"{heads_file} reuses the names of built-in variants: "
            f"{format_list(sorted(reserved_names))}. Rename them."
        )
    return built_in_variants | custom_variants


@contextmanager
def wrap_user_code_errors(file: str | None, summary: str) -> Iterator[None]:
    """Converts an exception from a --heads file to a UserError with the failing line number.

    Args:
        file: The file's base name. With None, for a built-in head, exceptions pass unchanged.
        summary: What failed, as in `my_head does not work`.
    """
    try:
        yield
    except Exception as error:
        if file is None:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [frame for frame in frames if Path(frame.filename).name == file]
        location = f"{file}, line {user_frames[-1].lineno}" if user_frames else file
        first_line = str(error).partition("\n")[0][:_MAX_REASON_CHARACTERS]
        reason = _FLAX_ERROR_REMEDIES.get(type(error), first_line)
        raise UserError(f"{location}: {summary} ({type(error).__name__}). {reason}") from error


@cache
def _load_custom_variants(path: Path, digest: str) -> VariantRegistry:
    """Executes a --heads file and validates its `VARIANTS`.

    The content's `digest` is part of the cache key. An edited file is executed again, and an
    unchanged one keeps its classes, and with them JAX's compiled programs.
    """
    module = _execute_module(path, f"unisafe_heads_{digest}")
    variants = getattr(module, "VARIANTS", None)
    if not (
        isinstance(variants, dict)
        and variants
        and all(_is_valid_entry(name, variant) for name, variant in variants.items())
    ):
        raise UserError(
            f'{path} must define VARIANTS = {{"my_head": Variant("My head", MyHead)}}, where '
            "MyHead is a subclass of Head and each key has only letters, digits and underscores."
        )
    return {name: replace(variant, file=path.name) for name, variant in variants.items()}


def _execute_module(path: Path, module_name: str) -> ModuleType:
    """Executes a Python file. Like a script, it can import the modules of its directory."""
    module = ModuleType(module_name)
    module.__file__ = str(path)
    sys.modules[module_name] = module
    original_search_path = sys.path
    sys.path = [*original_search_path, str(path.parent)]
    try:
        with wrap_user_code_errors(path.name, "it could not be run"):
            exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    finally:
        sys.path = original_search_path
    return module


def _is_valid_entry(name: object, variant: object) -> bool:
    if not (isinstance(name, str) and name.isidentifier() and isinstance(variant, Variant)):
        return False
    return isinstance(variant.head, type) and issubclass(variant.head, Head)
