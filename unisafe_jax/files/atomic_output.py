"""Writes output directories and files atomically.

An output `NAME` can have three hidden siblings: the lock file `.NAME.lock`, the staging directory
`.NAME.partial`, and `.NAME.previous`, which holds the old output while it is being replaced.
"""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.files.atomic_file import write_file_atomically
from unisafe_jax.files.checksums import hash_json
from unisafe_jax.files.job_state import JobFingerprint, describe_differences
from unisafe_jax.files.manifest import (
    WORK_DIRECTORY,
    get_sibling_path,
    is_output,
    list_written_paths,
    read_manifest,
)
from unisafe_jax.files.user_files import copy_permissions, migrate_user_files, prepare_replacement

log = logging.getLogger(__name__)
# Holds intermediate results that stay valid when the job's flags or inputs change.
REUSABLE_DIRECTORY = WORK_DIRECTORY / "reusable"
_JOB_FILE = WORK_DIRECTORY / "job.json"


def is_result_of(job: JobFingerprint, output_directory: Path, kind: str) -> bool:
    """Returns whether `output_directory` is a finished output of this `kind` and this `job`.

    If the job was killed during its final cleanup, this completes the cleanup.
    """
    if not is_output(output_directory, [kind]):
        return False
    if read_manifest(output_directory, kind).get("job") != hash_json(job):
        return False
    if (output_directory / WORK_DIRECTORY).exists():
        output_directory = output_directory.resolve()
        with _lock_output(output_directory):
            _finalize_replacement(output_directory)
    return True


@contextmanager
def write_directory_atomically(
    output_directory: Path,
    kind: str,
    overwrite: bool,
    inputs: Sequence[Path] = (),
    job: JobFingerprint | None = None,
    updates: bool = False,
) -> Iterator[Path]:
    """Yields a staging directory, which becomes `output_directory` unless the block raises.

    When an output is replaced, only the paths that `list_written_paths` returns are deleted.

    Args:
        output_directory: The final location.
        kind: `store`, `run` or `report`.
        overwrite: Whether to replace a finished output, or the progress of a different job.
        inputs: Paths that the replacement must not delete.
        job: Makes the job resumable. The staging directory's WORK_DIRECTORY then survives an
            interruption. Its REUSABLE_DIRECTORY also survives a change of job.
        updates: Whether to replace a finished output even without `overwrite`.

    Raises:
        UserError: The output is locked, may not be replaced, or has a different unfinished job.
    """
    output_directory = output_directory.resolve()
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    staging_directory = get_sibling_path(output_directory, "partial")
    previous_directory = get_sibling_path(output_directory, "previous")
    with _lock_output(output_directory):
        if previous_directory.exists() and not output_directory.exists():
            # A job was killed between the two renames below.
            previous_directory.rename(output_directory)
        unfinished_job = _read_unfinished_job(staging_directory)
        is_resumed = job is not None and unfinished_job == job
        # A resumed job had permission to replace the output when it started.
        can_replace = overwrite or updates or is_resumed
        _finalize_replacement(output_directory)
        check_replaceable(output_directory, kind, can_replace, inputs)
        if unfinished_job and not is_resumed and not overwrite:
            raise _create_job_mismatch_error(output_directory, unfinished_job, job or {})
        _prepare_staging_directory(staging_directory, output_directory, job, is_resumed)
        try:
            yield staging_directory
            check_replaceable(output_directory, kind, can_replace, inputs)
            prepare_replacement(output_directory, staging_directory)
        except BaseException as error:
            # After a UserError, the user changes the command, so it will be a different job.
            is_resumable = job is not None and not isinstance(error, UserError)
            _clear_directory(
                staging_directory, WORK_DIRECTORY if is_resumable else REUSABLE_DIRECTORY
            )
            if is_resumable:
                error.add_note("The same command resumes the job.")
            raise
        if output_directory.exists():
            output_directory.rename(previous_directory)
        staging_directory.rename(output_directory)
        _finalize_replacement(output_directory)


@contextmanager
def write_output_file(
    output_path: Path, overwrite: bool, inputs: Sequence[Path], lock_timeout: float = 0
) -> Iterator[IO[bytes]]:
    """Yields a temporary binary file, which becomes `output_path` unless the block raises.

    Args:
        output_path: The final location.
        overwrite: Whether to replace an existing file.
        inputs: Paths that must not be replaced.
        lock_timeout: The seconds to wait for another writer of `output_path`.

    Raises:
        UserError: The output is locked, or may not be replaced.
    """
    if output_path.exists():
        if any(path.exists() and output_path.samefile(path) for path in inputs):
            raise UserError(f"--out={output_path} is an input. Choose another --out.")
        if not output_path.is_file():
            raise UserError(f"--out={output_path} is not a regular file. Choose another --out.")
        if not overwrite:
            raise UserError(f"{output_path} exists. Choose another --out, or pass --overwrite.")
    output_path = output_path.resolve()
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with (
        _lock_output(output_path, lock_timeout),
        write_file_atomically(output_path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        copy_permissions(temporary_path, output_path)
        yield file


def check_replaceable(
    output_directory: Path, kind: str, overwrite: bool, inputs: Sequence[Path]
) -> None:
    """Raises UserError unless an output of this `kind` may be written to `output_directory`.

    Args:
        output_directory: A resolved path.
        kind: `store`, `run` or `report`.
        overwrite: Whether a finished output of this kind may be replaced.
        inputs: Paths that the replacement must not delete.
    """
    if os.path.ismount(output_directory) or output_directory == Path.cwd():
        raise UserError(
            f"--out={output_directory} is a mount point or the current directory, which cannot be "
            "replaced. Choose a new directory inside it."
        )
    if not output_directory.exists():
        return
    if output_directory.is_dir() and not any(output_directory.iterdir()):
        return
    has_kind = is_output(output_directory, [kind])
    written_paths = list_written_paths(output_directory) if has_kind else set()
    if not written_paths:
        raise UserError(
            f"--out={output_directory} exists and is not a {kind} that unisafe-jax wrote. Choose "
            "a new or empty directory."
        )
    if not overwrite:
        raise UserError(
            f"{output_directory} is a finished {kind}. Choose another --out, or pass --overwrite."
        )
    for path in map(Path.resolve, inputs):
        if not path.is_relative_to(output_directory):
            continue
        relative_path = path.relative_to(output_directory).as_posix()
        if path == output_directory or relative_path in written_paths:
            raise UserError(
                f"Replacing {output_directory} would delete the input {path}. Choose another --out."
            )


def _read_unfinished_job(staging_directory: Path) -> JobFingerprint | None:
    job_file = staging_directory / _JOB_FILE
    return json.loads(job_file.read_bytes()) if job_file.exists() else None


def _create_job_mismatch_error(
    output_directory: Path, unfinished_job: JobFingerprint, job: JobFingerprint
) -> UserError:
    differences = format_list(describe_differences(unfinished_job, job), separator="; ")
    return UserError(
        f"{output_directory} has an unfinished job that differs from this one: {differences}. "
        "Repeat the earlier command to resume it, or pass --overwrite to run this one instead."
    )


def _prepare_staging_directory(
    staging_directory: Path, output_directory: Path, job: JobFingerprint | None, is_resumed: bool
) -> None:
    _clear_directory(staging_directory, WORK_DIRECTORY if is_resumed else REUSABLE_DIRECTORY)
    staging_directory.mkdir(exist_ok=True)
    copy_permissions(staging_directory, output_directory)
    if is_resumed:
        log.info("Resuming the unfinished job of %s.", output_directory)
    elif job is not None:
        with write_file_atomically(staging_directory / _JOB_FILE) as temporary_path:
            temporary_path.write_text(json.dumps(job), encoding="utf-8")


def _finalize_replacement(output_directory: Path) -> None:
    """Moves the user's files out of the previous output, then deletes it and WORK_DIRECTORY."""
    previous_directory = get_sibling_path(output_directory, "previous")
    if previous_directory.exists():
        try:
            migrate_user_files(previous_directory, output_directory)
        except BaseException as error:
            error.add_note(
                f"Files that you added to {output_directory} may be in {previous_directory}. "
                "Run the same command again to move them back."
            )
            raise
    if is_output(output_directory):
        shutil.rmtree(output_directory / WORK_DIRECTORY, ignore_errors=True)


def _clear_directory(directory: Path, preserved_path: Path) -> None:
    """Deletes `directory`, except for the relative `preserved_path` if that exists."""
    if not directory.exists():
        return
    preserved_name, *nested_parts = preserved_path.parts
    for child in list(directory.iterdir()):
        if child.name == preserved_name:
            if nested_parts:
                _clear_directory(child, Path(*nested_parts))
        elif child.is_dir():
            shutil.rmtree(child)
        else:
            child.unlink()
    with suppress(OSError):
        directory.rmdir()  # Fails unless it is empty.


@contextmanager
def _lock_output(output_path: Path, timeout: float = 0) -> Iterator[None]:
    """Holds the writer's lock on `output_path`, waiting up to `timeout` seconds for it."""
    lock_file = get_sibling_path(output_path, "lock")
    try:
        lock = FileLock(lock_file).acquire(timeout=timeout)
    except Timeout:
        if timeout:
            raise UserError(
                f"Another job still holds the lock on {output_path} after {timeout:g} seconds. "
                "Try again."
            ) from None
        raise UserError(
            f"Another job is writing {output_path}. Wait for it to finish, or choose another --out."
        ) from None
    with ExitStack() as after_release, lock:
        try:
            yield
        finally:
            # On POSIX, only the holder can delete a lock file without a race. Windows refuses to
            # delete it while it is held.
            if not _try_delete(lock_file):
                after_release.callback(_try_delete, lock_file)


def _try_delete(path: Path) -> bool:
    """Returns False if the operating system refuses to delete the file."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        return False
    return True
