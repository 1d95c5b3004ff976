"""The Scorer of the Python API: input types, invalid posts, explanations and loading."""

import io
import json
import shutil
from dataclasses import asdict

import jax
import numpy as np
import pytest
from PIL import Image

import unisafe_jax
from unisafe_jax import Item, Policy, Score, UserError
from unisafe_jax.serving.results import Explanation, Neighbour, WordEffect
from unisafe_jax.store.store import open_store

POSITIVE = "today: what a dreary mess"
TOO_LONG_CAPTION = "x" * 20_001


@pytest.fixture(scope="module")
def scorer(meme_run):
    return unisafe_jax.load(meme_run)


@pytest.fixture
def image_path(memes):
    return memes / "img/00002.png"


def with_tolerance(probability):
    return pytest.approx(probability, abs=0.002)


@pytest.mark.parametrize(
    ("regime", "flags", "modalities"),
    [
        ("both", [], ["image", "text"]),
        ("image", ["--text_column=none"], ["image"]),
        ("text", ["--image_column=none"], ["text"]),
    ],
)
def test_scorer_and_predict_match_evaluate(
    scorer, cli, meme_run, memes, test_posts, evaluated, regime, flags, modalities
):
    scores = scorer.score_many(Item(*post) for post in test_posts[regime])
    assert [score.probability for score in scores] == with_tolerance(evaluated[regime])
    records = cli("predict", f"--run={meme_run}", f"--data={memes / 'test.jsonl'}", *flags).lines
    assert [record["probability"] for record in records] == with_tolerance(evaluated[regime])
    assert [record["id"] for record in records] == [f"{number:05}" for number in range(141, 201)]
    assert records[0]["modalities"] == modalities
    assert records[0]["problem"] is None


def test_all_image_input_types_give_equal_scores(scorer, image_path, meme_store):
    pil_image = Image.open(image_path).copy()
    pixels = np.asarray(pil_image)
    exhausted_file = io.BytesIO(image_path.read_bytes())
    exhausted_file.read()
    sources = [
        image_path,
        str(image_path),
        image_path.read_bytes(),
        pil_image,
        pixels,
        pixels / 255,
        exhausted_file,
        [image_path],
        (exhausted_file, exhausted_file),
    ]
    split = open_store(meme_store).open_split("train")
    scores = [scorer.score(source, split.read_record(1)["text"]) for source in sources]
    scores += scorer.score_embeddings(split.image[1], split.text[1])
    assert [score.probability for score in scores] == with_tolerance([scores[0].probability] * 10)


def test_invalid_modality_falls_back_to_the_other_without_failing_the_batch(scorer, image_path):
    invalid_image = [Item(b"junk", POSITIVE), Item("absent.png", POSITIVE), Item(4, POSITIVE)]
    invalid_text = [Item(image_path, TOO_LONG_CAPTION), Item(image_path, float("nan"))]
    nothing_valid = [Item(b"junk"), Item(None, " &nbsp;\ufffc\ufeff"), Item("nul\0.png")]
    lone_surrogate = Item(text="half a pair \ud83d")
    items = [*invalid_image, *invalid_text, *nothing_valid, lone_surrogate]
    scores = list(scorer.score_many(items))
    expected = [["text"]] * 3 + [["image"]] * 2 + [[]] * 3 + [["text"]]
    assert [score.modalities for score in scores] == expected
    assert all(score.problem for score in scores[:-1])
    assert scores[0].probability == with_tolerance(scorer.score(text=POSITIVE).probability)
    assert {(score.probability, score.decision) for score in scores[5:8]} == {(None, "review")}


def test_input_past_a_size_limit_goes_to_review(meme_run, image_path):
    scorer = unisafe_jax.load(meme_run, policy=Policy(review_at=1, flag_at=1))
    assert scorer.score(image_path).decision == "allow"
    assert scorer.score(image_path, TOO_LONG_CAPTION).decision == "review"
    assert scorer.score(Image.new("1", (9000, 9000)), "hello").decision == "review"


def test_posts_can_share_one_lazily_loaded_pil_image(scorer, image_path):
    with Image.open(image_path) as image:
        scores = list(scorer.score_many([Item(image)] * 8))
    expected = scorer.score(image_path).probability
    assert [score.probability for score in scores] == with_tolerance([expected] * 8)


def test_nan_embedding_goes_to_review_and_wrong_width_raises(scorer):
    valid, invalid = scorer.score_embeddings(text=np.array([[1.0] * 32, [np.nan] * 32]))
    assert valid.probability is not None
    assert invalid.decision == "review"
    assert invalid.problem == "text: the embedding has NaN or infinite values"
    with pytest.raises(UserError, match="have 5 values"):
        scorer.score_embeddings(text=np.ones(5))


def test_explanation_matches_the_scores_of_ablated_posts(scorer, image_path):
    score = scorer.score(image_path, POSITIVE, explain=True)
    explanation = score.explanation
    assert explanation.image_alone == with_tolerance(scorer.score(image_path).probability)
    assert explanation.text_alone == with_tolerance(scorer.score(text=POSITIVE).probability)
    top_word = explanation.words[0]
    ablated_caption = " ".join(word for word in POSITIVE.split() if word != top_word.words)
    ablated_probability = scorer.score(image_path, ablated_caption).probability
    assert top_word.effect == with_tolerance(score.probability - ablated_probability)
    nearest = explanation.neighbours[0]
    assert (nearest.id, nearest.modality, nearest.label) == ("00002", "image", 1)


def test_score_record_has_every_field_and_omits_unset_optional_ones():
    explanation = Explanation(0.1, None, [WordEffect("a", 0.2)], [Neighbour("7", "text", 0.9, 1)])
    score = Score(
        id="1",
        probability=0.3,
        decision="review",
        modalities=["text"],
        problem="a problem",
        ocr_text="",
        explanation=explanation,
        fused=0.0,
        unread=["image"],
        categories={"humour": 0.5},
        decisions={"main": "review"},
        model="a model",
    )
    assert json.dumps(score.as_dict()) == json.dumps(asdict(score))
    minimal_record = Score(None, None, "review", [], None).as_dict()
    assert [*minimal_record] == ["id", "probability", "decision", "modalities", "problem", "model"]


def test_nothing_compiles_after_warm_up(scorer, image_path, caplog):
    scorer.warm_up()
    with jax.log_compiles():
        for count in (1, 9, 70):
            list(scorer.score_many([Item(image_path, "sun " * count)] * count, explain=count < 70))
    assert not [message for message in caplog.messages if "Compiling" in message]


def test_default_variant_supports_every_regime(train):
    run = train("--variants=text_only,unisafe").path
    scorer = unisafe_jax.load(run)
    assert scorer.variant == "unisafe"
    with pytest.raises(UserError, match="bare embeddings"):
        scorer.score(text="hello")
    (score,) = unisafe_jax.load(run, variant="text_only").score_embeddings(image=np.ones(12))
    assert (score.decision, score.probability) == ("review", None)


def test_run_scores_without_its_store(meme_run, tmp_path, tiny_clip, scorer):
    run = shutil.copytree(meme_run, tmp_path / "run")
    manifest = run / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"store_paths": ["gone"]}))
    moved_encoder = shutil.copytree(tiny_clip, tmp_path / "clip")
    score = unisafe_jax.load(run, encoder=moved_encoder).score(text=POSITIVE, explain=True)
    assert score.probability == pytest.approx(scorer.score(text=POSITIVE).probability)
    assert score.explanation.neighbours is None
