"""The predict command: its sources of posts, its output formats and its error messages."""

import csv
import json
import shutil
import sys
import zipfile
from types import SimpleNamespace

import pytest
from helpers import requires_python_3_14
from PIL import Image, ImageDraw, ImageFont

import unisafe_jax
from unisafe_jax import errors
from unisafe_jax.jobs import loading
from unisafe_jax.posts.limits import MAX_FILE_BYTES
from unisafe_jax.store.store import open_store


@pytest.fixture
def image_path(memes):
    return memes / "img/00002.png"


def test_oversized_image_gets_the_same_decision_stored_and_raw(cli, meme_run, tiny_clip, tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "wide.png")
    (tmp_path / "broken.png").write_bytes(b"not an image")
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    table = tmp_path / "new.csv"
    table.write_text("img,text\nwide.png,a\nlarge.png,b\nbroken.png,c\n")
    store = tmp_path / "store"
    export_flags = (f"--out={store}", f"--encoder={tiny_clip}", "--max_missing_images=1")
    cli("export", f"--data={table}", *export_flags)
    flags = (f"--run={meme_run}", "--review_at=1", "--flag_at=1", "--unread=score")
    for source in ([f"--data={table}"], [f"--embeddings={store}", "--split=new"]):
        decisions = [record["decision"] for record in cli("predict", *flags, *source).lines]
        assert decisions == ["review", "review", "allow"]


def test_csv_output_escapes_formulas_and_replaces_no_file(cli, meme_run, tmp_path):
    table = tmp_path / "posts.csv"
    table.write_text("id,text,label\n=SUM(A1),sunny,whatever\n@b,,\n")
    output = tmp_path / "out.csv"
    flags = (f"--run={meme_run}", f"--data={table}")
    cli("predict", *flags, f"--out={output}")
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [(row["id"], row["modalities"]) for row in rows] == [("'=SUM(A1)", "text"), ("'@b", "")]
    assert "--overwrite" in cli("predict", *flags, f"--out={output}", fails=True)
    assert "is an input" in cli("predict", *flags, f"--out={table}", "--overwrite", fails=True)


def test_predict_accepts_one_post_or_a_directory(cli, meme_run, image_path, tmp_path):
    run_flag = f"--run={meme_run}"
    (record,) = cli("predict", run_flag, f"--image={image_path}", "--text=hi", "--explain").lines
    required_fields = {"id", "probability", "decision", "modalities", "problem", "model"}
    assert record.keys() == required_fields | {"explanation"}
    assert record["explanation"]
    assert record["model"].startswith("unisafe@")

    (tmp_path / "sub").mkdir()
    for name in ("b.PNG", "sub/a.png"):
        shutil.copy(image_path, tmp_path / name)
    records = cli("predict", run_flag, f"--data={tmp_path}").lines
    assert [record["id"] for record in records] == ["b.PNG", "sub/a.png"]
    assert "no such file" in cli("predict", run_flag, "--image=typo.png").err
    assert "exactly one source" in cli("predict", run_flag, fails=True)


def test_run_is_loaded_once_for_scores_and_base_rate(cli, meme_run, tmp_path, monkeypatch):
    load_run = loading.load_run
    loaded_paths = []

    def record_load(path, heads):
        loaded_paths.append(path)
        return load_run(path, heads)

    monkeypatch.setattr(loading, "load_run", record_load)
    table = tmp_path / "posts.csv"
    table.write_text("text\n" + "a sunny day\n" * 100)
    assert "probabilities assume" in cli("predict", f"--run={meme_run}", f"--data={table}").err
    assert loaded_paths == [meme_run]


def test_submission_formats_agree_and_case2025_is_sorted(cli, meme_run, image_path, tmp_path):
    for name in ("10.png", "9.png"):
        shutil.copy(image_path, tmp_path / name)
    (tmp_path / "test.csv").write_text("index,text\n10.png,sun\n9.png,rain\n")
    flags = ("--preset=case2025", f"--run={meme_run}", f"--data={tmp_path / 'test.csv'}")
    header, *rows = csv.reader(cli("predict", *flags, "--format=hateful_memes").out.splitlines())
    assert header == ["id", "proba", "label"]
    labels = {post_id: int(label) for post_id, _, label in rows}
    assert labels == {post_id: float(probability) > 0.5 for post_id, probability, _ in rows}

    cli("predict", *flags, f"--out={tmp_path / 'submission.zip'}")
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        entries = [json.loads(line) for line in archive.read("submission.json").splitlines()]
    assert entries == [{"index": name, "prediction": labels[name]} for name in ("9.png", "10.png")]


@requires_python_3_14
@pytest.mark.real_ocr
def test_ocr_supplies_a_missing_caption_in_export_and_predict(cli, meme_run, tiny_clip, tmp_path):
    text = "what a dreary mess"
    image = Image.new("RGB", (420, 120), "white")
    ImageDraw.Draw(image).text((20, 40), text, "black", ImageFont.load_default(36))
    image.save(tmp_path / "a.png")
    Image.new("RGB", (3000, 2)).save(tmp_path / "strip.png")
    (tmp_path / "posts.csv").write_text("id,img,text\n1,a.png,\n2,a.png,typed\n3,strip.png,\n")
    data_flag = f"--data={tmp_path / 'posts.csv'}"
    store = tmp_path / "store"

    cli("export", data_flag, f"--out={store}", f"--encoder={tiny_clip}", "--ocr")
    split = open_store(store).open_split("posts")
    assert [record["text"] for record in split.iter_records()] == [text, "typed", None]

    records = cli("predict", f"--run={meme_run}", data_flag, "--ocr").lines
    assert [record.get("ocr_text") for record in records] == [text, text, None]
    stored_scores = unisafe_jax.load(meme_run).score_embeddings(split.image, split.text)
    expected = [score.probability for score in stored_scores]
    assert [record["probability"] for record in records] == pytest.approx(expected, abs=0.002)

    for source in ([data_flag], [f"--embeddings={store}", "--split=posts"]):
        records = cli("predict", f"--run={meme_run}", "--noocr", *source).lines
        modalities = [record["modalities"] for record in records]
        assert modalities == [["image"], ["image", "text"], ["image"]]


@pytest.mark.parametrize("minor_version", [14, 15])
def test_missing_extra_error_has_the_install_command(cli, meme_run, monkeypatch, minor_version):
    monkeypatch.setattr(errors, "sys", SimpleNamespace(version_info=(3, minor_version)))
    for module in ("rapidocr", "ray", "uvicorn"):
        monkeypatch.setitem(sys.modules, module, None)
    for extra, flag in (("ocr", "--ocr"), ("ray", "--engine=ray")):
        message = cli("predict", f"--run={meme_run}", "--text=a", flag, fails=True)
        assert f'pip install -e ".[{extra}]"' in message
        assert ("needs Python 3.14" in message) == (minor_version == 15)
    assert 'pip install -e ".[serve]"' in cli("serve", f"--run={meme_run}", fails=True)
