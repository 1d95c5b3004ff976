"""Replacing an output deletes only generated files, and preserves permissions."""

import contextlib
import itertools
import os
import shutil
import stat
from pathlib import Path

import psutil
import pytest
from helpers import SMALL_MODEL_FLAGS
from hypothesis import given
from hypothesis import strategies as st

from unisafe_jax.files.atomic_output import write_directory_atomically, write_output_file
from unisafe_jax.files.manifest import SEGMENT_CACHE_FILE, write_manifest
from unisafe_jax.store.segment_cache import CacheEntry, SegmentCache

USER_FILES = [".git/config", ".env", ".work/notes", "notes.txt"]


def generate_paths(*file_names):
    """Returns a strategy for sets of relative paths that end in one of `file_names`."""
    parents = st.lists(st.sampled_from(["a", "b", ".git", "é ["]), max_size=2)
    paths = st.builds(lambda parts, name: Path(*parts, name), parents, st.sampled_from(file_names))
    return st.sets(paths)


def write_files(directory, paths, content):
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(content)


def write_output(output_directory, paths, content="generated"):
    with write_directory_atomically(output_directory, "report", overwrite=True) as staging:
        write_files(staging, paths, content)
        write_manifest(staging, "report", {})


def read_files(directory):
    return {
        path.relative_to(directory): path.read_text()
        for path in directory.rglob("*")
        if path.is_file() and path.name != "manifest.json"
    }


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@given(
    old_paths=generate_paths("x.csv", "y.md"),
    new_paths=generate_paths("x.csv", "y.md"),
    user_paths=generate_paths(".env", "notes"),
    interrupted_call=st.integers(0, 12),
)
def test_user_files_survive_an_interruption_at_any_step(
    tmp_path_factory, old_paths, new_paths, user_paths, interrupted_call
):
    output = tmp_path_factory.mktemp("replaced") / "out"
    write_output(output, old_paths, "old")
    write_files(output, user_paths, "user")
    call_numbers = itertools.count(1)

    def wrap_with_interrupt(operation):
        def run_operation(*arguments, **keywords):
            if next(call_numbers) == interrupted_call:
                raise KeyboardInterrupt
            return operation(*arguments, **keywords)

        return run_operation

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        for name in ("rename", "unlink", "rmdir"):
            patch.setattr(Path, name, wrap_with_interrupt(getattr(Path, name)))
        write_output(output, new_paths)
    write_output(output, new_paths)
    expected = dict.fromkeys(user_paths, "user") | dict.fromkeys(new_paths, "generated")
    assert read_files(output) == expected
    assert list(output.parent.iterdir()) == [output]


def test_conflicting_user_file_fails_the_job(tmp_path):
    output = tmp_path / "out"
    write_output(output, ["old.csv"])
    write_files(output, ["new.csv"], "user")
    with pytest.raises(FileExistsError, match=r"new\.csv was not written by unisafe-jax"):
        write_output(output, ["new.csv"])
    assert read_files(output) == {Path("old.csv"): "generated", Path("new.csv"): "user"}


@pytest.mark.parametrize("format_name", ["format1", "format2"])
@pytest.mark.parametrize("overwrite", [True, False], ids=["overwrite", "update"])
def test_replacing_a_store_deletes_its_segment_cache(tmp_path, format_name, overwrite):
    fixture = Path(__file__).parents[1] / "fixtures" / format_name / "store"
    store = shutil.copytree(fixture, tmp_path / "store")
    SegmentCache(store, "").put_entries({b"key": CacheEntry({"text": "OCR text"})})
    assert b"OCR text" in (store / SEGMENT_CACHE_FILE).read_bytes()
    side_files = [SEGMENT_CACHE_FILE + suffix for suffix in ("-journal", "-wal", "-shm")]
    write_files(store, side_files, "OCR text")
    user_file = f"{SEGMENT_CACHE_FILE}.backup"
    write_files(store, [user_file], "user")
    with write_directory_atomically(store, "store", overwrite, updates=not overwrite) as staging:
        write_manifest(staging, "store", {"content": "exported"})
    assert {path.name for path in tmp_path.rglob("*")} == {"store", "manifest.json", user_file}


def test_symlinks_and_empty_directories_are_preserved(tmp_path):
    output = tmp_path / "out"
    write_output(output, ["moved/table.csv"])
    shutil.move(output / "moved", tmp_path / "elsewhere")
    (output / "moved").symlink_to(tmp_path / "elsewhere")
    (output / "empty").mkdir()
    write_output(output, [])
    assert (output / "moved/table.csv").exists()
    assert (output / "empty").is_dir()


@pytest.mark.parametrize("command", ["export", "train", "report"])
def test_command_preserves_user_files_and_modes(
    command, cli, memes, tiny_clip, meme_store, meme_run, tmp_path
):
    flags, subdirectory, generated_file = {
        "export": (
            [f"--data={memes / 'dev.jsonl'}", f"--encoder={tiny_clip}", "--overwrite"],
            "dev",
            "dev/posts.jsonl",
        ),
        "train": (
            [f"--embeddings={meme_store}", *SMALL_MODEL_FLAGS, "--overwrite"],
            "checkpoint",
            "history.csv",
        ),
        "report": ([f"--run={meme_run}", "--splits=test"], "test", "report.html"),
    }[command]
    output = tmp_path / "out"
    output.mkdir(0o700)
    cli(command, *flags, f"--out={output}")
    user_paths = [*USER_FILES, f"{subdirectory}/user.csv"]
    write_files(output, user_paths, "user")
    (output / subdirectory).chmod(0o750)
    (output / generated_file).chmod(0o600)
    cli(command, *flags, f"--out={output}")
    assert {(output / path).read_text() for path in user_paths} == {"user"}
    assert get_mode(output) == 0o700
    assert get_mode(output / subdirectory) == 0o750
    assert get_mode(output / generated_file) == 0o600


def test_overwritten_score_file_keeps_its_mode(cli, meme_run, tmp_path):
    output = tmp_path / "scores.csv"
    output.touch(0o600)
    cli("predict", f"--run={meme_run}", "--split=test", f"--out={output}", "--overwrite")
    assert get_mode(output) == 0o600
    assert output.stat().st_size > 0


def test_bare_store_with_a_manifest_is_never_replaced(cli, memes, tiny_clip, store):
    (store / "manifest.json").write_text('{"kind": "store", "format_version": 1, "encoder": null}')
    flags = (f"--data={memes}", f"--encoder={tiny_clip}", f"--out={store}", "--overwrite")
    assert "not a store that unisafe-jax wrote" in cli("export", *flags, fails=True)


def test_default_report_is_a_sibling_of_the_run_with_the_mode_of_the_store(
    cli, train, store, tmp_path
):
    store.chmod(0o700)
    run_directory = train().path
    expected_paths = set(run_directory.glob("**"))
    cli("report", f"--run={run_directory}{os.sep}", "--splits=test")
    assert set(run_directory.glob("**")) == expected_paths
    assert get_mode(tmp_path / "run-report") == 0o700


def test_lock_file_is_deleted_after_release_if_open_files_cannot_be_deleted(tmp_path, monkeypatch):
    """Simulates Windows."""
    original_unlink = Path.unlink

    def delete_unless_open(path, **options):
        if path.suffix == ".lock":
            open_paths = [file.path for file in psutil.Process().open_files()]
            if str(path) in open_paths:
                raise PermissionError
        original_unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", delete_unless_open)
    with write_output_file(tmp_path / "out", False, []) as file:
        file.write(b"content")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
