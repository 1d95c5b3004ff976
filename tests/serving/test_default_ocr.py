"""By default, OCR runs only where it can change the decision. A stub replaces the engine."""

import pytest
from helpers import encode_image
from PIL import Image

import unisafe_jax
from encode import embedder
from unisafe_jax import Item, Policy, UserError
from unisafe_jax.posts.embedding_result import UNKNOWN_CHARACTERS_ISSUE, EmbeddingResult, OcrResult
from unisafe_jax.posts.ocr_text import is_watermark, remove_caption_lines
from unisafe_jax.runs.segments import encode_ocr_segments

pytestmark = pytest.mark.real_ocr

POSITIVE = "today: soaked and miserable"
NEGATIVE = "picnic day: so bright and warm"
ALLOW_ALL = Policy(review_at=1, flag_at=1)


class StubOcrEngine:
    def __init__(self):
        self.text = None
        self.load_count = 0
        self.call_count = 0

    def load_engine(self):
        self.load_count += 1
        return self.read_words

    def read_words(self, sources):
        self.call_count += 1
        return OcrResult(self.text)


@pytest.fixture
def ocr_engine(monkeypatch):
    stub = StubOcrEngine()
    monkeypatch.setattr(embedder, "OcrEngine", stub.load_engine)
    return stub


@pytest.fixture(scope="module")
def negative_image(meme_run, test_posts):
    scorer = unisafe_jax.load(meme_run, ocr=False)
    paths = [path for path, _ in test_posts["image"][:12]]
    return min(paths, key=lambda path: scorer.score(path).probability)


@pytest.fixture(scope="module")
def policy(meme_run):
    threshold = unisafe_jax.load(meme_run).score(text=POSITIVE).probability - 0.02
    return Policy(review_at=threshold, flag_at=threshold)


def test_ocr_runs_only_for_allowed_or_captionless_posts(
    meme_run, policy, ocr_engine, negative_image
):
    scorer = unisafe_jax.load(meme_run, policy=policy)
    ocr_engine.text = POSITIVE
    scorer.score(text=NEGATIVE)
    assert scorer.score(negative_image, POSITIVE).decision != "allow"
    assert next(scorer.score_many([Item(negative_image, NEGATIVE, ocr=False)])).decision == "allow"
    assert ocr_engine.load_count == 0

    captioned = scorer.score(negative_image, NEGATIVE)
    assert (captioned.decision, captioned.ocr_text) == ("review", POSITIVE)
    assert "in the image scores" in captioned.problem
    expected = scorer.score(negative_image, POSITIVE).probability
    assert scorer.score(negative_image).probability == pytest.approx(expected, abs=0.002)
    assert (ocr_engine.load_count, ocr_engine.call_count) == (1, 2)


def test_watermark_does_not_become_the_caption(meme_run, ocr_engine, negative_image):
    ocr_engine.text = "example.com"
    score = unisafe_jax.load(meme_run).score(negative_image)
    expected = unisafe_jax.load(meme_run, ocr=False).score(negative_image)
    assert (score.modalities, score.probability) == (["image"], expected.probability)
    assert score.ocr_text == "example.com"


@pytest.mark.parametrize(
    ("ocr_text", "expected_kinds"),
    [("what a day this is", ["skipped"]), ("example.com", []), ("12:30 - 14:45", [])],
)
def test_unread_words_in_an_image_are_an_issue_unless_a_watermark(ocr_text, expected_kinds):
    def embed_texts(texts):
        return [EmbeddingResult(None, [UNKNOWN_CHARACTERS_ISSUE]) for _ in texts]

    (results,) = encode_ocr_segments([OcrResult(ocr_text)], [NEGATIVE], ["Latin"], embed_texts)
    assert [issue.kind for issue in results] == expected_kinds


def test_warm_up_loads_the_engine(meme_run, ocr_engine):
    unisafe_jax.load(meme_run).warm_up()
    assert ocr_engine.load_count == 1


def test_image_only_model_skips_ocr(meme_store, ocr_engine, negative_image, tmp_path):
    unisafe_jax.train(meme_store, tmp_path / "run", variants="image_only", epochs=1, seeds=0)
    score = unisafe_jax.load(tmp_path / "run", policy=ALLOW_ALL).score(negative_image)
    assert (score.decision, ocr_engine.load_count) == ("allow", 0)


def test_missing_engine_sends_posts_with_images_to_review(meme_run, monkeypatch):
    def raise_missing():
        raise UserError("Run: pip install rapidocr")

    monkeypatch.setattr(embedder, "OcrEngine", raise_missing)
    image = encode_image(Image.new("RGB", (40, 30)))
    items = [Item(image, NEGATIVE), Item(image), Item(text=NEGATIVE), Item(b"junk", NEGATIVE)]
    policy = Policy(review_at=1, flag_at=1, unread="score")
    scores = list(unisafe_jax.load(meme_run, policy=policy).score_many(items))
    assert [score.decision for score in scores] == ["review", "review", "allow", "allow"]
    assert "pip install rapidocr" in scores[0].problem
    assert "--noocr" in scores[1].problem
    scores = unisafe_jax.load(meme_run, policy=policy, ocr=False).score_many(items)
    assert {score.decision for score in scores} == {"allow"}


@pytest.mark.parametrize(
    ("ocr_text", "expected"),
    [
        ("PICNIC DAY\nSO BRIGHTAND WARM!", ""),
        ("PICNIC DAY\nruined\nSO BRIGHT AND WARM", "ruined"),
        ("so bright", "so bright"),
        ("and warm\npicnic day", "and warm\npicnic day"),
    ],
)
def test_only_a_copy_of_the_caption_is_removed(ocr_text, expected):
    assert remove_caption_lines(ocr_text, NEGATIVE) == expected


def test_is_watermark_accepts_watermarks_and_rejects_captions():
    assert all(map(is_watermark, ["example.com", "@name", "made with memetool", "Brand\n©2020"]))
    assert not any(map(is_watermark, ["bad weather", "example.com\nruined again", "雨" * 20]))
