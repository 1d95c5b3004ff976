"""Compatibility and packaging: stored formats still load, and the wheel is complete."""

import json
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL_MODEL_FLAGS

import unisafe_jax
from launch.demo_data import write_demo_dataset
from unisafe_jax.files.manifest import list_written_paths
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.runs.array_tree import load_array_tree
from unisafe_jax.runs.checkpoint import save_run
from unisafe_jax.store.label_overrides import apply_label_file
from unisafe_jax.store.store import open_store

ROOT = Path(__file__).parent.parent
FORMAT_DIRECTORIES = sorted((ROOT / "tests/fixtures").glob("format*"))
FORMAT_1 = ROOT / "tests/fixtures/format1"
FORMAT_2 = ROOT / "tests/fixtures/format2"
FORMAT_2_EXPECTED = json.loads((FORMAT_2 / "expected.json").read_text())


def update_manifest(directory, **entries):
    path = directory / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize("name", ["run", "finetuned", "joined"])
@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_run_gives_its_recorded_scores(cli, directory, name, tmp_path):
    expected = json.loads((directory / "expected.json").read_text())[name]
    run_flag = f"--run={directory / name}"
    scores = cli("predict", run_flag, "--split=test").lines
    assert [score["probability"] for score in scores] == pytest.approx(expected["test"], abs=1e-4)
    caption = "soaked and miserable"
    (raw_score,) = cli("predict", run_flag, f"--text={caption}", "--precision=float32").lines
    assert raw_score["probability"] == pytest.approx(expected[caption], abs=2e-3)
    assert cli("evaluate", run_flag, "--format=jsonl").lines[0]["posts"] == len(scores)
    cli("report", run_flag, f"--out={tmp_path / 'report'}")


@pytest.mark.parametrize("name", ["finetuned", "joined"])
def test_fine_tuned_run_without_its_data_allows_no_stored_caption(name):
    flags = {"review_at": 1, "flag_at": 1, "unread": "score", "ocr": False}
    scores = unisafe_jax.predict(FORMAT_2 / name, split="test", **flags)
    captioned_scores = [score for score in scores if "text" in score["modalities"]]
    assert {score["decision"] for score in captioned_scores} == {"review"}
    assert all("--data was not found" in score["problem"] for score in captioned_scores)


@pytest.mark.parametrize("directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_store_of_each_format_can_be_trained_on(train, directory):
    assert "unisafe" in train(store=directory / "store").out


@pytest.mark.parametrize("name", ["run", "categories"])
def test_saving_a_format_2_run_reproduces_its_stored_keys(name, tmp_path):
    save_run(load_run(FORMAT_2 / name), tmp_path, job={})
    expected = json.loads((FORMAT_2 / name / "manifest.json").read_text())
    actual = json.loads((tmp_path / "manifest.json").read_text())
    assert actual.keys() == expected.keys()
    unstable_keys = {"job", "checksum", "files", "versions", "written"}
    for key in expected.keys() - unstable_keys:
        assert actual[key] == expected[key], key
    np.testing.assert_equal(
        load_array_tree(tmp_path / "checkpoint"), load_array_tree(FORMAT_2 / name / "checkpoint")
    )


def test_format_2_run_with_categories_gives_its_recorded_scores():
    expected = FORMAT_2_EXPECTED["categories"]
    scores = unisafe_jax.predict(FORMAT_2 / "categories", split="test")
    assert [score["probability"] for score in scores] == pytest.approx(expected["test"], abs=1e-4)
    for score, categories in zip(scores, expected["categories"], strict=True):
        assert score["categories"].keys() == {"sky", "wet"}
        for name, probabilities in categories.items():
            assert score["categories"][name] == pytest.approx(probabilities, abs=1e-4)
        assert score["decisions"].keys() == {"main", "wet"}


@pytest.mark.parametrize("name", ["labels.csv", "without_ids/labels.csv"])
def test_format_2_label_file_labels_the_same_captions(name, tmp_path):
    expected = FORMAT_2_EXPECTED["labels"][name]
    label_file = shutil.copytree(FORMAT_2, tmp_path / "copy") / name
    store = apply_label_file(open_store(label_file.parent / "store"), label_file)
    split = store.open_split(expected["split"])
    rows = zip(split.iter_records(), split.labels, strict=True)
    assert {row["text"]: label for row, label in rows if label >= 0} == expected["by_caption"]


FORMAT_2_JOBS = {
    "store": (
        "export",
        "--data=memes",
        "--text_encoder=sentence-transformers/all-MiniLM-L6-v2",
        "--precision=float32",
    ),
    "without_ids/store": ("export", "--data=without_ids/posts.csv", "--precision=float32"),
    "run": ("train", "--flagfile=run/train.flags", "--embeddings=store"),
    "categories": ("train", "--flagfile=categories/train.flags", "--embeddings=store"),
    "finetuned": ("finetune", "--flagfile=finetuned/finetune.flags", "--data=memes"),
    "joined": ("finetune", "--flagfile=joined/finetune.flags", "--data=memes", "--join=run"),
}


@pytest.mark.parametrize("name", FORMAT_2_JOBS)
def test_finished_format_2_job_is_up_to_date(cli, name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "copy"))
    assert "is up to date" in cli(*FORMAT_2_JOBS[name], f"--out={name}").err
    manifest = json.loads(Path(name, "manifest.json").read_text())
    assert manifest["job"] == FORMAT_2_EXPECTED["jobs"][name]


@pytest.mark.parametrize("name", ["store", "run", "finetuned", "joined"])
def test_format_1_written_paths_are_exactly_the_generated_files(name, tmp_path):
    output = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    expected = {path.relative_to(output).as_posix() for path in output.rglob("*")}
    for directory in [output, *filter(Path.is_dir, output.rglob("*"))]:
        (directory / "user.npy").touch()
    assert list_written_paths(output) == expected


def test_format_1_run_reviews_untrained_scripts_and_recognises_a_relabelled_split(cli, tmp_path):
    directory = shutil.copytree(FORMAT_1, tmp_path / "copy")
    run_flag = f"--run={directory / 'run'}"
    table = tmp_path / "posts.csv"
    table.write_text("text\nhello\nдождь и ветер", encoding="utf-8")
    scores = cli("predict", run_flag, f"--data={table}", "--review_at=1", "--flag_at=1").lines
    assert [score["decision"] for score in scores] == ["allow", "review"]
    update_manifest(directory / "store", checksums={})
    for path in directory.glob("store/*/labels.npy"):
        np.save(path, 1 - np.load(path))
    records = cli("evaluate", run_flag, "--split=dev", "--format=jsonl").lines
    assert records[0]["split_role"] == "dev"


def test_format_1_store_allows_no_image_until_it_is_exported_again(
    cli, meme_run, tiny_clip, tmp_path
):
    data = tmp_path / "data"
    write_demo_dataset(data, {"train": 6})
    store = tmp_path / "store"
    export = partial(cli, "export", f"--data={data}", f"--out={store}", f"--encoder={tiny_clip}")
    export()
    update_manifest(store, format_version=1)
    (store / "train/image_paths.txt").write_text("")  # Format 1 recorded no image paths.
    flags = (f"--run={meme_run}", f"--embeddings={store}", "--split=train")
    for expected_decision in ("review", "allow"):
        scores = cli("predict", *flags, "--review_at=1", "--flag_at=1").lines
        assert {score["decision"] for score in scores} == {expected_decision}
        assert re.search("To encode: 0 images and 0 captions|up to date", export().err)


def test_wheel_has_every_file_and_runs_outside_the_checkout(store, tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    build_arguments = [
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        f"--wheel-dir={tmp_path}",
        ROOT,
    ]
    subprocess.run([*pip, *build_arguments], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    expected_files = {
        path.relative_to(ROOT).as_posix()
        for package in ("unisafe_jax", "encode", "launch")
        for suffix in ("py", "flags", "html")
        for path in (ROOT / package).rglob(f"*.{suffix}")
    }
    assert expected_files <= set(zipfile.ZipFile(wheel).namelist())
    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", f"--target={site}", wheel], check=True)
    (site / "launch/flags/paper.flags").rename(site / "launch/flags/installed.flags")
    flags = ["--preset=installed", f"--embeddings={store}", "--out=run", *SMALL_MODEL_FLAGS]
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(
        [site / "bin/unisafe", "train", *flags], cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "run/manifest.json").exists()


def test_makefile_reports_a_missing_python_and_rebuilds_a_venv_of_another_version(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)

    def run_make(python):
        command = ["make", "--dry-run", "demo", f"PYTHON={python}"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert "uv python install 3.14" in run_make("no-such-python").stderr
    venv.create(tmp_path / ".venv", symlinks=True)
    (tmp_path / ".venv/installed").touch()
    assert "install" not in run_make(sys.executable).stdout
    venv_python = tmp_path / ".venv/bin/python"
    venv_python.unlink()
    venv_python.write_text("#!/bin/sh\necho 3.11.7")
    venv_python.chmod(0o755)
    commands = run_make(sys.executable).stdout
    assert "venv --clear" in commands
    assert "pip install" in commands
