"""Preserves permissions, and the files that the user added, when an output is replaced.

A generated path is one that `list_written_paths` returns. Every other path is the user's.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unisafe_jax.files.manifest import MANIFEST_FILE, WORK_DIRECTORY, list_written_paths


def copy_permissions(target: Path, source: Path) -> None:
    """Copies the owner, group and mode of `source`, if it exists, to `target`."""
    with suppress(FileNotFoundError, NotADirectoryError):
        status = source.stat()
        if hasattr(os, "chown"):
            # A process may be permitted to change the group but not the owner.
            with suppress(PermissionError):
                os.chown(target, -1, status.st_gid)
            with suppress(PermissionError):
                os.chown(target, status.st_uid, -1)
        mode = stat.S_IMODE(status.st_mode)
        if target.is_dir():
            mode |= stat.S_IRWXU  # The job must still be able to write in it.
        target.chmod(mode)


def prepare_replacement(old_output: Path, new_output: Path) -> None:
    """Copies the permissions of each path in `old_output` to the same path in `new_output`.

    Raises:
        FileExistsError: A path in `new_output` would replace a user's file, or is a file in one
            output and a directory in the other.
    """
    written_paths = list_written_paths(old_output)
    for old_path in _iter_output_paths(old_output):
        new_path = new_output / old_path.relative_to(old_output)
        if not os.path.lexists(new_path):
            continue
        is_directory = _is_real_directory(old_path)
        is_user_file = not is_directory and not _is_generated(old_path, old_output, written_paths)
        if is_user_file or is_directory != new_path.is_dir():
            raise FileExistsError(
                f"{old_path} was not written by unisafe-jax, and the new output would replace it. "
                "Move it elsewhere."
            )
        copy_permissions(new_path, old_path)


def migrate_user_files(old_output: Path, new_output: Path) -> None:
    """Moves the user's files from `old_output` to `new_output`, and deletes `old_output`.

    It can be repeated after an interruption, because the manifest is deleted last.

    Raises:
        FileExistsError: A user's file has the same path in both outputs.
    """
    _move_user_files(old_output, new_output, old_output, list_written_paths(old_output))
    (old_output / MANIFEST_FILE).unlink(missing_ok=True)
    old_output.rmdir()


def _move_user_files(
    source_directory: Path, target_directory: Path, old_output: Path, written_paths: set[str]
) -> None:
    """Empties `source_directory`, which is in `old_output`, of everything but the manifest."""
    mode = stat.S_IMODE(source_directory.stat().st_mode)
    source_directory.chmod(mode | stat.S_IRWXU)
    for source in sorted(source_directory.iterdir()):
        target = target_directory / source.name
        is_generated = _is_generated(source, old_output, written_paths)
        if source == old_output / WORK_DIRECTORY:
            shutil.rmtree(source)
        elif _is_real_directory(source) and (is_generated or _is_real_directory(target)):
            _move_user_files(source, target, old_output, written_paths)
            source.rmdir()
        elif not is_generated:
            _move_path(source, target)
        elif source != old_output / MANIFEST_FILE:
            source.unlink()
    if target_directory.exists():
        target_directory.chmod(mode)


def _move_path(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError(
            f"Your file {source} cannot be moved to {target}, which exists. Move one of them "
            "elsewhere."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.rename(target)
    except PermissionError:  # A directory must be writable to be moved to another parent.
        mode = stat.S_IMODE(source.stat().st_mode)
        source.chmod(mode | stat.S_IWUSR)
        source.rename(target)
        target.chmod(mode)


def _iter_output_paths(output: Path) -> Iterator[Path]:
    """Yields every path in `output` outside WORK_DIRECTORY, without following symbolic links."""
    for parent, directory_names, file_names in output.walk():
        directory_names[:] = [
            name for name in directory_names if parent / name != output / WORK_DIRECTORY
        ]
        for name in directory_names + file_names:
            yield parent / name


def _is_generated(path: Path, output: Path, written_paths: set[str]) -> bool:
    """Jobs write no symbolic links, so a link is the user's even if the manifest lists its path."""
    return path.relative_to(output).as_posix() in written_paths and not path.is_symlink()


def _is_real_directory(path: Path) -> bool:
    return path.is_dir(follow_symlinks=False)
