"""The layout of an exported store, and the handling of bad input."""

import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from PIL import Image

from encode.encoder import Encoder
from launch.demo_data import write_demo_dataset
from unisafe_jax.errors import UserError
from unisafe_jax.files.atomic_output import write_directory_atomically
from unisafe_jax.store.store import open_store


@pytest.fixture
def data(tmp_path):
    write_demo_dataset(tmp_path / "data", {"train": 40})
    return tmp_path / "data"


@pytest.fixture
def export(cli, data, tmp_path, tiny_clip):
    flags = (f"--data={data}", f"--out={tmp_path / 'store'}", f"--encoder={tiny_clip}")
    return partial(cli, "export", *flags)


def test_store_has_documented_layout_in_table_order(meme_store, memes):
    rows = [json.loads(line) for line in (memes / "dev.jsonl").read_text().splitlines()]
    encoder = Encoder(open_store(meme_store).encoder)
    expected = {
        "image": encoder.embed_images([[memes / row["img"]] for row in rows]),
        "text": encoder.embed_texts([row["text"] for row in rows]),
    }
    for name, results in expected.items():
        stored = np.load(meme_store / "dev" / f"{name}.npy")
        assert stored.dtype == np.float16
        np.testing.assert_allclose(np.linalg.norm(stored, axis=1), 1, atol=2e-3)
        np.testing.assert_allclose(stored, [result.vector for result in results], atol=5e-3)
    assert np.load(meme_store / "dev/labels.npy").tolist() == [row["label"] for row in rows]
    present = np.load(meme_store / "dev/present.npy")
    assert (present.dtype, present.shape, present.all()) == (bool, (40, 2), True)


def test_unreadable_images_are_marked_absent_and_listed(export, data, tmp_path):
    (data / "img/00003.png").unlink()
    (data / "img/00005.png").write_bytes(b"<html>")
    assert "line 3" in export().err
    present = np.load(tmp_path / "store/train/present.npy")
    assert np.flatnonzero(~present[:, 0]).tolist() == [2, 4]
    problems = map(json.loads, (tmp_path / "store/problems.jsonl").read_text().splitlines())
    assert [(problem["id"], problem["reason"][:10]) for problem in problems] == [
        ("00003", "no such fi"),
        ("00005", "not a JPEG"),
    ]


@pytest.mark.parametrize(
    ("count", "is_truncated", "cause"),
    [(40, False, "--image_dir"), (3, False, "incomplete"), (3, True, "damaged")],
)
def test_too_many_unreadable_images_stop_the_export(
    export, data, tmp_path, count, is_truncated, cause
):
    for path in sorted(data.glob("img/*"))[:count]:
        if is_truncated:
            path.write_bytes(path.read_bytes()[:200])
        else:
            path.unlink()
    assert cause in export(fails=True)
    assert not (tmp_path / "store").exists()
    assert f"{40 - count} with an image" in export("--max_missing_images=1").out


def test_wrong_image_directory_is_diagnosed_for_posts_with_several_images(export, data):
    (data / "train.jsonl").write_text(json.dumps({"img": ["a.png", "b.png"], "text": "a"}))
    assert "--image_dir" in export(fails=True)


def test_duplicate_images_are_encoded_once(export, data, interrupt):
    for path in sorted(data.glob("img/*"))[2:]:
        shutil.copy(data / "img/00001.png", path)
    calls = interrupt(Encoder, "embed_images", 0)
    assert "40 with an image" in export().out
    assert sum(len(posts) for _, posts in calls) == 2


def test_stored_and_raw_posts_get_same_problem_and_decision(export, cli, data, meme_run, tmp_path):
    (data / "img/00001.png").write_bytes(b"broken")
    Image.new("1", (9000, 9000)).save(data / "img/00002.png")
    export()
    predict = ("predict", f"--run={meme_run}", "--review_at=1", "--flag_at=1")
    stored, raw = (
        [(line["decision"], line["problem"]) for line in cli(*predict, *posts).lines]
        for posts in (
            (f"--embeddings={tmp_path / 'store'}", "--split=train"),
            (f"--data={data / 'train.jsonl'}",),
        )
    )
    assert stored == raw
    assert [decision for decision, _ in stored[:3]] == ["review", "review", "allow"]


def test_overlong_caption_is_rejected(export, data):
    (data / "dev.jsonl").write_text(json.dumps({"text": "a" * 20_001}))
    assert "dev.jsonl, line 1: the caption has 20,001 characters" in export(fails=True)


def test_finished_store_is_replaced_only_with_overwrite(export, tmp_path):
    export()
    assert "--overwrite" in export("--resize=pad", fails=True)
    assert "no weights tag" in export("--overwrite", "--encoder=RN50", "--pretrained=x", fails=True)
    assert open_store(tmp_path / "store").encoder.resize == "squash"
    export("--resize=pad", "--overwrite")
    assert open_store(tmp_path / "store").encoder.resize == "pad"


def test_directory_that_is_not_a_store_is_never_replaced(export, data):
    assert "is not a store" in export(f"--out={data}", "--overwrite", fails=True)
    assert (data / "train.jsonl").exists()


def test_unreadable_image_limit_applies_to_each_split(export, data):
    (data / "dev.csv").write_text("img,text\ngone.png,a\n")
    assert "1 of the 1 images of the split dev" in export(fails=True)


def test_concurrent_writers_of_one_output_are_rejected(tmp_path):
    with (
        write_directory_atomically(tmp_path / "out", "store", False),
        pytest.raises(UserError, match="Another job"),
        write_directory_atomically(tmp_path / "out", "store", False),
    ):
        pass


def test_commands_import_only_the_framework_that_they_need(data, tmp_path, tiny_clip, store):
    def list_imported_frameworks(command, *flags):
        script = f"import sys; from launch.{command} import command, main; "
        script += "assert not command.run(main); "
        script += "print('\\n', {'jax', 'torch'} & set(sys.modules))"
        result = subprocess.run(
            [sys.executable, "-c", script, *flags], capture_output=True, check=True
        )
        return result.stdout.decode().split()[-1]

    out = tmp_path / "out"
    run = tmp_path / "run"
    assert (
        list_imported_frameworks(
            "export", f"--data={data}", f"--out={out}", f"--encoder={tiny_clip}"
        )
        == "{'torch'}"
    )
    assert (
        list_imported_frameworks("train", f"--embeddings={store}", f"--out={run}", "--epochs=1")
        == "{'jax'}"
    )
    assert list_imported_frameworks("evaluate", f"--run={run}") == "{'jax'}"
    assert (
        list_imported_frameworks("train", "--help")
        == list_imported_frameworks("export", "--help")
        == "set()"
    )
