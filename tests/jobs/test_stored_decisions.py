"""evaluate and predict --split reach the decisions of predict --data."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import encode_animation
from PIL import Image

import unisafe_jax
from encode import embedder
from encode.encoder import Encoder
from unisafe_jax import UserError
from unisafe_jax.files.manifest import SEGMENT_CACHE_FILE
from unisafe_jax.jobs import predict
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.jobs.options import ScorerLoader
from unisafe_jax.posts.embedding_result import OcrResult
from unisafe_jax.runs.run import Run
from unisafe_jax.store.segment_cache import CacheEntry, SegmentCache

POSITIVE = "today: soaked and miserable."
NEGATIVE = "picnic day: so bright and warm."
EXPECTED_DECISIONS = ["allow", "allow", "review", "allow", "review"]
FORMAT1 = Path(__file__).parent.parent / "fixtures/format1"


@pytest.fixture(scope="module")
def exported(meme_run, tiny_clip, test_posts, tmp_path_factory):
    """A directory with a table and its store, and thresholds that flag only the positive inputs."""
    directory = tmp_path_factory.mktemp("stored")
    scorer = unisafe_jax.load(meme_run, ocr=False)
    images = [Image.open(path).resize((200, 150)) for path, _ in test_posts["image"][:12]]
    images.sort(key=lambda image: scorer.score(image).probability)
    images[0].save(directory / "still.png")
    (directory / "negative.png").write_bytes(encode_animation(images[:2], format="PNG"))
    frames = [images[0], images[-1], images[0]]
    (directory / "positive.png").write_bytes(encode_animation(frames, [5000, 20, 5000], "PNG"))
    rows = [
        {"img": "still.png", "text": NEGATIVE},
        {"text": " ".join([NEGATIVE] * 20)},
        {"text": " ".join([NEGATIVE] * 3 + [POSITIVE] + [NEGATIVE] * 3)},
        {"img": "negative.png", "text": NEGATIVE},
        {"img": "positive.png", "text": NEGATIVE},
    ]
    labelled = [row | {"label": label} for row, label in zip(rows, [0, 0, 1, 0, 1], strict=True)]
    (directory / "test.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    unisafe_jax.export(directory / "test.jsonl", directory / "store", encoder=tiny_clip)
    scores = (scorer.score(images[-1]), scorer.score(text=POSITIVE))
    threshold = min(score.probability for score in scores) - 0.01
    return directory, {"review_at": threshold, "flag_at": threshold}


@pytest.fixture
def directory(exported, tmp_path):
    return shutil.copytree(exported[0], tmp_path / "copy")


@pytest.fixture
def stored_flags(exported, directory):
    return {"embeddings": directory / "store", "split": "test", **exported[1]}


def get_decisions(records):
    return [record["decision"] for record in records]


def get_error_rates(records):
    ensemble = next(record for record in records if "allowed" in record)
    return ensemble["benign_not_allowed"], ensemble["hateful_allowed"]


def disable_encoder(monkeypatch):
    def raise_missing(*arguments):
        raise UserError("The model is missing.")

    monkeypatch.setattr(Encoder, "__init__", raise_missing)


def test_stored_decisions_match_raw_decisions_and_are_cached(
    meme_run, tiny_clip, exported, directory, stored_flags, monkeypatch
):
    raw = unisafe_jax.predict(meme_run, data=directory / "test.jsonl", ocr=False, **exported[1])
    assert get_decisions(raw) == EXPECTED_DECISIONS
    assert get_error_rates(unisafe_jax.evaluate(meme_run, **stored_flags)) == (0, 0)

    disable_encoder(monkeypatch)
    assert get_error_rates(unisafe_jax.evaluate(meme_run, **stored_flags)) == (0, 0)
    stored = unisafe_jax.predict(meme_run, **stored_flags)
    assert get_decisions(stored) == EXPECTED_DECISIONS
    assert "soaked and miserable" in stored[2]["problem"]
    assert stored[4]["problem"].startswith("image: frame 2 scores")

    table = directory / "test.jsonl"
    unisafe_jax.export(table, directory / "store", encoder=tiny_clip, overwrite=True)
    assert not (directory / "store" / SEGMENT_CACHE_FILE).exists()
    stored = unisafe_jax.predict(meme_run, **stored_flags)
    assert get_decisions(stored) == ["allow"] + ["review"] * 4
    assert "The model is missing" in stored[1]["problem"]
    assert get_error_rates(unisafe_jax.evaluate(meme_run, **stored_flags)) == (2 / 3, 0)


def test_changed_image_is_not_used_for_its_stored_post(meme_run, directory, stored_flags):
    shutil.copy(directory / "negative.png", directory / "positive.png")
    stored = unisafe_jax.predict(meme_run, **stored_flags)
    assert get_decisions(stored) == EXPECTED_DECISIONS
    assert "moved or changed" in stored[4]["problem"]


@pytest.mark.real_ocr
def test_store_exported_with_ocr_checks_the_text_in_images(
    meme_run, tiny_clip, directory, stored_flags, monkeypatch
):
    monkeypatch.setattr(embedder, "OcrEngine", lambda: lambda sources: OcrResult(POSITIVE))
    table = directory / "test.jsonl"
    unisafe_jax.export(table, directory / "store", encoder=tiny_clip, ocr=True, overwrite=True)
    stored = unisafe_jax.predict(meme_run, **stored_flags)
    assert get_decisions(stored) == ["review", "allow", "review", "review", "review"]
    assert stored[0]["ocr_text"] == POSITIVE
    assert (
        get_decisions(unisafe_jax.predict(meme_run, ocr=False, **stored_flags))
        == EXPECTED_DECISIONS
    )


def test_cache_is_specific_to_its_namespace_and_tolerates_damage(tmp_path):
    entry = CacheEntry({"names": ["a"]}, np.ones((1, 3), np.float32))
    SegmentCache(tmp_path, "first").put_entries({b"key": entry})
    assert SegmentCache(tmp_path, "first").get_entries([b"key"])[b"key"].metadata == entry.metadata
    assert SegmentCache(tmp_path, "second").get_entries([b"key"]) == {}
    path = tmp_path / SEGMENT_CACHE_FILE
    path.write_bytes(path.read_bytes().replace(entry.vectors.tobytes(), bytes(12)))
    assert SegmentCache(tmp_path, "first").get_entries([b"key"]) == {}
    path.write_bytes(b"not a database" * 100)
    cache = SegmentCache(tmp_path, "first")
    cache.put_entries({b"key": entry})
    np.testing.assert_array_equal(cache.get_entries([b"key"])[b"key"].vectors, entry.vectors)


def test_format1_run_takes_its_scripts_from_the_given_store(tmp_path, monkeypatch):
    run = shutil.copytree(FORMAT1 / "run", tmp_path / "run")
    store = shutil.copytree(FORMAT1 / "store", tmp_path / "moved")
    store_paths = []

    def record_store(self, store=None):
        store_paths.append(store and store.path)
        return ["Latin"]

    monkeypatch.setattr(Run, "find_trained_scripts", record_store)
    unisafe_jax.evaluate(run, embeddings=store)
    assert store_paths == [store]


def test_compare_applies_a_label_file(meme_run, memes, tmp_path):
    rows = map(json.loads, (memes / "test.jsonl").read_text().splitlines())
    lines = [f"{row['id']},{1 - row['label']}" for row in rows]
    (tmp_path / "labels.csv").write_text("\n".join(["id,label", *lines]))
    runs = [meme_run, f"{meme_run}:unisafe"]
    inverted = unisafe_jax.compare(runs, labels=tmp_path / "labels.csv")
    assert inverted[0]["auroc"] == pytest.approx(1 - unisafe_jax.compare(runs)[0]["auroc"])


def test_relative_encoder_is_found_from_another_directory(
    meme_run, tiny_clip, tmp_path, monkeypatch
):
    shutil.copytree(tiny_clip, tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    arguments = ResolvedFlags(predict.SETTINGS, {"encoder": "moved"}, run=meme_run)
    serialized = pickle.dumps(ScorerLoader(arguments))
    monkeypatch.chdir(meme_run)
    assert pickle.loads(serialized)().score(text=NEGATIVE).modalities == ["text"]
