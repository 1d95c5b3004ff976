"""An exception that one post raises affects only that post."""

import errno
import io
import json
import logging

import numpy as np
import pytest
from fastapi.testclient import TestClient
from helpers import encode_image
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import unisafe_jax
from encode.captions import CaptionTokenizer
from encode.encoder import Encoder
from unisafe_jax import Item, Policy, UserError
from unisafe_jax.isolation import map_isolated
from unisafe_jax.serving.http.app import create_app
from unisafe_jax.serving.http.options import ServiceOptions
from unisafe_jax.store.store import open_store

ALLOW_ALL = {"review_at": 1, "flag_at": 1}
CAPTIONS = ["a sunny day", "secret trigger", "a rainy day"]
PNG = encode_image(Image.new("RGB", (40, 30), "teal"))


@pytest.fixture(scope="module")
def scorer(meme_run):
    return unisafe_jax.load(meme_run, policy=Policy(**ALLOW_ALL), ocr=False)


@pytest.fixture
def failing_tokenizer(monkeypatch):
    read_head = CaptionTokenizer._truncate_caption

    def raise_on_trigger(self, caption):
        if "trigger" in caption:
            raise KeyError(caption)
        return read_head(self, caption)

    monkeypatch.setattr(CaptionTokenizer, "_truncate_caption", raise_on_trigger)


@given(st.lists(st.integers(0, 3), max_size=20))
def test_only_failing_inputs_get_the_fallback(divisors):
    results = map_isolated(
        lambda batch: (6 // divisor for divisor in batch), divisors, lambda _, reason: reason, int
    )
    failure = "processing failed (ZeroDivisionError)"
    assert results == [6 // divisor if divisor else failure for divisor in divisors]


@pytest.mark.parametrize(
    "error",
    [MemoryError(), RuntimeError("CUDA out of memory"), OSError(errno.ENOSPC, "No space left")],
)
def test_resource_errors_propagate_although_the_control_passes(error):
    def raise_error(batch):
        raise error

    with pytest.raises(type(error)):
        map_isolated(raise_error, [1, 2], lambda _, reason: reason, int)


def test_failing_post_is_reviewed_and_its_batch_is_scored(scorer, failing_tokenizer, caplog):
    stream = io.BytesIO(PNG)
    stream.seek = None  # A retry cannot rewind it.
    items = [Item(stream, text, str(index)) for index, text in enumerate(CAPTIONS)]
    with caplog.at_level(logging.DEBUG, "unisafe_jax"):
        first, failed, last = scorer.score_many(items)
    assert (failed.id, failed.decision, failed.probability) == ("1", "review", None)
    assert failed.problem == "processing failed (KeyError)"
    assert failed.unread == ["image", "text"]
    assert "secret" not in caplog.text
    for score, text in ((first, CAPTIONS[0]), (last, CAPTIONS[2])):
        assert score.decision == "allow"
        assert score.probability == pytest.approx(scorer.score(PNG, text).probability, abs=0.002)


def test_broken_encoder_raises_one_error(scorer, monkeypatch):
    def raise_error(*arguments):
        raise UserError("The weights are damaged.")

    monkeypatch.setattr(Encoder, "_embed_frames", raise_error)
    with pytest.raises(UserError, match="weights are damaged"):
        list(scorer.score_many([Item(text="a"), Item(PNG), Item(PNG, "b")]))


def test_service_scores_the_other_posts_of_a_request(scorer, failing_tokenizer):
    # These are long enough for the service to count their tokens before it admits them.
    texts = [*CAPTIONS, "extraordinary " * 1000, "extraordinary " * 1000]
    client = TestClient(create_app(scorer, ServiceOptions()), base_url="http://127.0.0.1")
    results = client.post("/v1/moderations", json={"input": texts}).json()["results"]
    assert [result["flagged"] for result in results] == [False, True, False, False, False]


def test_export_and_predict_continue_after_a_failing_caption(
    meme_run, tiny_clip, tmp_path, failing_tokenizer
):
    rows = [{"text": text, "split": "test"} for text in CAPTIONS]
    unisafe_jax.export(rows, tmp_path / "store", encoder=tiny_clip)
    assert open_store(tmp_path / "store").open_split("test").present[:, 1].tolist() == [1, 0, 1]
    for source in ({"data": rows}, {"embeddings": tmp_path / "store", "split": "test"}):
        records = unisafe_jax.predict(meme_run, **source, **ALLOW_ALL)
        assert [record["decision"] for record in records] == ["allow", "review", "allow"]
        assert "processing failed (KeyError)" in records[1]["problem"]


FRAGMENTS = ["&#" + "9" * 4301 + ";", "<end_of_text>", "\ud83d", "\u202e", "a b c d e ", ". ", "\n"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=8), max_size=5).map("".join)
IMAGES = st.one_of(
    st.none(),
    st.integers(0, len(PNG)).map(lambda length: PNG[:length]),
    st.binary(max_size=20),
    st.lists(st.integers(0, 4), max_size=4).map(lambda shape: np.full(shape, np.nan)),
    st.sampled_from([PNG, [PNG, b""], [[PNG]], 3.5, {}]),
)


@settings(max_examples=25)
@given(st.lists(st.builds(Item, IMAGES, TEXTS | st.sampled_from([None, 7, b"a"])), max_size=4))
def test_arbitrary_posts_get_valid_scores_and_leave_others_unchanged(scorer, items):
    *scores, reference = scorer.score_many([*items, Item(PNG, "a sunny day")])
    expected = scorer.score(PNG, "a sunny day").probability
    assert reference.decision == "allow"
    assert reference.probability == pytest.approx(expected, abs=0.002)
    assert len(scores) == len(items)
    for score in scores:
        json.dumps(score.as_dict(), allow_nan=False)
        assert (score.decision == "allow") == (score.problem is None)
        assert "processing failed" not in (score.problem or "")
