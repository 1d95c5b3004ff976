"""An interrupted export resumes, an update encodes only what changed, and damage is detected."""

import errno
import json
import shutil

import numpy as np
import pytest
import torch
from helpers import read_result_files

from encode import engines, images
from encode.encoder import Encoder
from encode.images import UnreadableImageError
from encode.towers import ImageTower
from launch.demo_data import write_demo_dataset
from unisafe_jax.store.store import open_store


class DiskFullError(OSError):
    def __init__(self):
        super().__init__(errno.ENOSPC, "No space left on device")


@pytest.fixture
def data(tmp_path):
    write_demo_dataset(tmp_path / "data", {"train": 30, "dev": 6})
    return tmp_path / "data"


@pytest.fixture
def export(cli, data, tmp_path, tiny_clip, monkeypatch):
    monkeypatch.setattr(engines, "IMAGES_PER_CHUNK", 8)

    def run_export(*flags, out="store", fails=False):
        paths = (f"--data={data}", f"--encoder={tiny_clip}", f"--out={tmp_path / out}")
        return cli("export", *paths, *flags, fails=fails)

    return run_export


def update_table(path, transform_rows):
    rows = transform_rows([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, DiskFullError])
def test_export_resumes_after_last_saved_chunk(export, train, interrupt, tmp_path, error_type):
    export(out="reference")
    calls = interrupt(Encoder, "embed_images", 3, error_type)
    assert "The same command resumes" in export(fails=True)
    assert "unfinished" in train(store=tmp_path / "store", fails=True)
    assert "Resuming" in export().err
    assert sum(len(sources) for _, sources in calls) == 36 + 8
    assert read_result_files(tmp_path / "store") == read_result_files(tmp_path / "reference")
    assert not list(tmp_path.glob("**/.*"))


def test_unfinished_export_reports_changes_and_keeps_its_vectors(export, data, interrupt):
    interrupt(Encoder, "embed_images", 3)
    export(fails=True)
    assert "--resize was 'squash', and is now 'pad'" in export("--resize=pad", fails=True)
    shutil.copy(data / "img/00001.png", data / "img/00036.png")
    assert ": the images of dev changed." in export(fails=True)
    update_table(data / "train.jsonl", lambda rows: rows[1:])
    assert "the rows of train changed" in export(fails=True)
    assert "To encode: 20 images" in export("--overwrite").err


def test_damaged_journal_chunk_is_encoded_again(export, interrupt, tmp_path):
    export(out="reference")
    interrupt(Encoder, "embed_images", 3)
    export(fails=True)
    for path in tmp_path.glob(".store.partial/**/*.npz"):
        path.write_bytes(path.read_bytes()[:400] + b"oops" + path.read_bytes()[404:])
    assert "is damaged" in export().err
    assert read_result_files(tmp_path / "store") == read_result_files(tmp_path / "reference")


def test_update_encodes_only_new_and_changed_posts(export, data, tmp_path):
    export()
    assert "up to date" in export().err
    write_demo_dataset(tmp_path / "more", {"train": 2}, seed=1)
    shutil.copy(tmp_path / "more/img/00001.png", data / "img/new.png")
    shutil.copy(tmp_path / "more/img/00002.png", data / "img/00007.png")
    new_row = {"id": "new", "img": "img/new.png", "text": "a new caption", "label": 1}
    update_table(
        data / "train.jsonl", lambda rows: [new_row, rows[0] | {"text": "edited"}, *rows[1:]]
    )
    assert "To encode: 2 images and 2 captions" in export().err
    export(out="fresh")
    for name in ("train/image.npy", "train/text.npy", "train/labels.npy", "dev/image.npy"):
        updated, fresh = (np.load(tmp_path / store / name) for store in ("store", "fresh"))
        np.testing.assert_allclose(updated, fresh, atol=5e-3)


def test_update_that_drops_posts_requires_overwrite(export, data):
    export()
    update_table(data / "train.jsonl", lambda rows: rows[:-1])
    assert "pass --overwrite: each remaining post keeps its id" in export(fails=True)
    assert "To encode: 0 images and 0 captions" in export("--overwrite").err
    write_demo_dataset(data, {"train": 30, "dev": 6}, seed=1)
    for split in ("train", "dev"):
        update_table(
            data / f"{split}.jsonl", lambda rows: [row | {"text": "other"} for row in rows]
        )
    update_table(data / "dev.jsonl", lambda rows: rows[::-1])
    assert "--overwrite" in export(fails=True)


@pytest.mark.parametrize("column", ["image", "text", "label"])
def test_update_that_drops_a_column_requires_overwrite(export, column):
    export()
    assert "--overwrite" in export(f"--{column}_column=none", fails=True)


def test_open_split_keeps_its_records_during_update(export, data, tmp_path):
    export()
    split = open_store(tmp_path / "store").open_split("dev")
    original_records = list(split.iter_records())
    update_table(data / "dev.jsonl", lambda rows: [{"id": "new", "text": "a", "label": 0}, *rows])
    export()
    assert list(split.iter_records()) == original_records


def test_out_of_memory_halves_the_batch_until_one_image_fails(export, monkeypatch, tmp_path):
    export(out="reference")
    run_tower = ImageTower.__call__
    max_batch_size = 1

    def run_with_limited_memory(tower, pixels):
        if len(pixels) > max_batch_size:
            raise torch.OutOfMemoryError
        return run_tower(tower, pixels)

    monkeypatch.setattr(ImageTower, "__call__", run_with_limited_memory)
    export()
    vectors = (np.load(tmp_path / store / "train/image.npy") for store in ("store", "reference"))
    np.testing.assert_allclose(*vectors, atol=5e-3)
    max_batch_size = 0
    assert "device is out of memory" in export(out="other", fails=True)


def test_update_reports_changed_labels_and_run_still_evaluates(export, cli, train, data, tmp_path):
    export()
    run = train(store=tmp_path / "store").path
    for split in ("train", "dev"):
        update_table(
            data / f"{split}.jsonl",
            lambda rows: [*(row | {"label": 1 - row["label"]} for row in rows[:2]), *rows[2:]],
        )
    assert "dev: 2 labels changed, for the ids 00031, 00032" in export().err
    line = cli("evaluate", f"--run={run}", "--split=dev", "--format=jsonl").lines[0]
    assert (line["posts"], line["split_role"]) == (6, "dev")
    score = cli("predict", f"--run={run}", "--text=a", "--explain").lines[0]
    assert score["explanation"]["neighbours"]


def test_reordering_a_table_without_ids_changes_no_label(export, data):
    flags = ("--id_column=none", "--image_column=none")
    export(*flags)
    update_table(data / "train.jsonl", lambda rows: rows[::-1])
    assert "changed" not in export(*flags).err
    update_table(data / "train.jsonl", lambda rows: [rows[0] | {"label": 0}, *rows[1:]])
    assert "train: 1 labels changed" in export(*flags).err


def test_transient_image_error_is_retried_by_next_export(export, interrupt, data, tmp_path):
    (data / "img/00009.png").write_bytes(b"permanently damaged")
    interrupt(images, "read_image_bytes", 1, UnreadableImageError("Input/output error"))
    assert "6 posts, 5 with an image" in export("--max_missing_images=1").out
    assert "6 posts, 6 with an image" in export("--max_missing_images=1").out
    assert "up to date" in export("--max_missing_images=1").err


def test_up_to_date_check_ignores_the_wording_of_stored_reasons(export, data, tmp_path):
    (data / "img/00009.png").write_bytes(b"permanently damaged")
    export()
    for path in (tmp_path / "store/problems.jsonl", tmp_path / "store/train/posts.jsonl"):
        assert "not a JPEG" in path.read_text()
        path.write_text(path.read_text().replace("not a JPEG", "another wording"))
    assert "up to date" in export().err


def test_transient_image_error_is_retried_on_resume(export, interrupt, tmp_path):
    interrupt(images, "read_image_bytes", 1, UnreadableImageError("Input/output error"))
    interrupt(Encoder, "embed_images", 3)
    export(fails=True)
    export()
    assert not (tmp_path / "store/problems.jsonl").read_text()


def test_damaged_labels_are_rejected(export, train, tmp_path):
    export()
    path = tmp_path / "store/train/labels.npy"
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert "labels.npy is damaged" in train(store=tmp_path / "store", fails=True)


def test_damaged_vectors_are_rejected_and_repaired_by_export(export, train, tmp_path):
    export()
    original_files = read_result_files(tmp_path / "store")
    path = tmp_path / "store/train/image.npy"
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    assert "image.npy is damaged: rows 29" in train(store=tmp_path / "store", fails=True)
    assert "To encode: 1 images" in export("--overwrite").err
    assert read_result_files(tmp_path / "store").keys() == original_files.keys()
    path.write_bytes(path.read_bytes()[:-40])
    assert "damaged" in train(store=tmp_path / "store", fails=True)
    assert "30 with an image" in export("--overwrite").out
