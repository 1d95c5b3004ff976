"""A post is allowed only if all of it was read and none of its segments would be flagged."""

import json
import shutil

import matplotlib
import numpy as np
import pytest
from helpers import encode_animation, encode_image, requires_python_3_14, run_command
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

import unisafe_jax
from benchmarks.accuracy.disguises import DISGUISES
from unisafe_jax import Item, Policy, Scorer
from unisafe_jax.runs.thresholds import choose_thresholds

POSITIVE = "today: soaked and miserable."
NEGATIVE = "picnic day: so bright and warm."
FONT = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 30)
ALLOW_ALL_FLAGS = ("--review_at=1", "--flag_at=1")


@pytest.fixture(scope="module")
def joined_run(finetuned_run, meme_run, memes, finetune_flags, tmp_path_factory):
    out = shutil.copytree(finetuned_run, tmp_path_factory.mktemp("joined") / "run")
    flags = (f"--data={memes}", f"--out={out}", f"--join={meme_run}", "--join_weight=0.5")
    assert run_command("finetune", *flags, *finetune_flags, "--overwrite") == 0
    return out


@pytest.fixture(scope="module", params=["meme_run", "finetuned_run", "joined_run"])
def scorer(request):
    return unisafe_jax.load(request.getfixturevalue(request.param))


@pytest.fixture(scope="module")
def extreme_images(scorer, test_posts):
    """The images with the lowest and the highest probability."""
    paths = [image for image, _ in test_posts["image"][:12]]
    probabilities = [score.probability for score in scorer.score_many(map(Item, paths))]
    indices = (np.argmin(probabilities), np.argmax(probabilities))
    return [Image.open(paths[index]).resize((200, 150)) for index in indices]


def set_threshold(scorer: Scorer, threshold, **policy_flags) -> Scorer:
    """Makes the scorer allow probabilities below `threshold` and flag the rest, and returns it."""
    policy = Policy(review_at=threshold, flag_at=threshold, **policy_flags)
    calibration = scorer.run.main_task.positive_calibration
    scorer.decision_rules[0].thresholds = choose_thresholds(calibration, policy, [])
    return scorer


def draw_text_image(size, lines, mode="RGB", colour="black"):
    image = Image.new(mode, size, "white" if mode == "RGB" else 0)
    for top, line in lines.items():
        ImageDraw.Draw(image).text((20, top), line, colour, FONT)
    return image


def test_unreadable_image_goes_to_review_unless_unread_is_score(scorer, extreme_images):
    text_only = set_threshold(scorer, 1).score(text=NEGATIVE)
    assert (text_only.decision, text_only.unread) == ("allow", None)
    negative_image = extreme_images[0]
    truncated_file = encode_image(negative_image)[:300]
    for image in ("gone.png", b"junk", truncated_file, [negative_image, b"junk"]):
        score = set_threshold(scorer, 1).score(image, NEGATIVE)
        assert (score.decision, score.unread) == ("review", ["image"])
        assert isinstance(image, list) or score.probability == text_only.probability
        assert set_threshold(scorer, 1, unread="score").score(image, NEGATIVE).decision == "allow"
        assert set_threshold(scorer, 0).score(image, NEGATIVE).decision == "flag"
    oversized = set_threshold(scorer, 1, unread="score").score(
        Image.new("1", (9000, 9000)), NEGATIVE
    )
    assert oversized.decision == "review"


@settings(max_examples=8)
@given(st.integers(0, 20), st.sampled_from([" ", "\n"]))
def test_flagged_sentence_among_benign_ones_goes_to_review(scorer, position, separator):
    set_threshold(scorer, scorer.score(text=POSITIVE).probability - 0.01)
    sentences = [NEGATIVE] * 20
    sentences.insert(position, POSITIVE)
    score = scorer.score(text=separator.join(sentences))
    assert score.decision == "review"
    assert "soaked and miserable" in score.problem
    assert scorer.score(text=separator.join([NEGATIVE] * 21)).decision == "allow"


def test_problem_names_the_flagged_frame_or_image(scorer, extreme_images):
    negative, positive = extreme_images
    set_threshold(scorer, scorer.score(positive).probability - 0.005)
    for image, name in (
        (encode_animation([negative, positive, negative], [5000, 20, 5000], "PNG"), "frame 2"),
        ([negative, negative, negative, positive], "image 4"),
    ):
        for text in (None, NEGATIVE):
            score = scorer.score(image, text)
            assert (score.decision, score.unread) == ("review", None)
            assert score.problem.startswith(f"image: {name} scores")
    assert scorer.score([negative, negative]).decision == "allow"


def test_flagged_image_with_a_benign_caption_goes_to_review(scorer, extreme_images):
    positive_image = extreme_images[1]
    without_caption = scorer.score(positive_image).probability
    with_caption = scorer.score(positive_image, NEGATIVE).probability
    score = set_threshold(scorer, (without_caption + with_caption) / 2).score(
        positive_image, NEGATIVE
    )
    assert score.decision == "review"
    assert score.problem.startswith("image: alone it scores")


def test_obfuscated_caption_scores_like_the_plain_one(scorer):
    plain_probability = scorer.score(text=POSITIVE).probability
    disguised = [Item(text=disguise(POSITIVE)) for disguise in DISGUISES.values()]
    for score in set_threshold(scorer, plain_probability - 0.01).score_many(disguised):
        assert (score.decision, score.probability) == (
            "flag",
            pytest.approx(plain_probability, abs=0.002),
        )


def test_problem_names_rejoined_words_of_a_post_in_review(meme_run):
    flag_at = unisafe_jax.load(meme_run).score(text=POSITIVE).probability - 0.01
    scorer = unisafe_jax.load(meme_run, policy=Policy(review_at=0, flag_at=flag_at))
    score = scorer.score(text=f"{NEGATIVE} {NEGATIVE} {NEGATIVE}\n{' '.join(POSITIVE)}")
    assert score.decision == "review"
    assert "soaked and miserable" in score.problem


def test_accented_words_in_a_short_caption_are_checked(scorer):
    set_threshold(scorer, scorer.score(text="soaked miserable").probability - 0.01)
    assert scorer.score(text=f"{NEGATIVE} sóákéd míséráblé").decision != "allow"


@pytest.mark.parametrize(
    "words", ["@soaked @and @miserable", "www.soaked-and-miserable", "sóaked ánd míserable"]
)
def test_text_that_finetune_preprocessing_removes_is_a_segment(finetuned_run, words):
    scorer = unisafe_jax.load(finetuned_run)
    set_threshold(scorer, scorer.score(text="soaked and miserable").probability - 0.01)
    score = scorer.score(text=f"{NEGATIVE} {words}")
    assert score.decision == "review"
    assert score.problem.startswith("text: 'soaked and miserable'")


def test_untrained_script_goes_to_review(scorer):
    for threshold in (0, 1):
        score = set_threshold(scorer, threshold, unread="score").score(text="今天全身湿透了")
        assert (score.decision, score.unread) == ("review", ["text"])
    assert "Cyrillic" in set_threshold(scorer, 1).score(text=f"{NEGATIVE} дождь").problem
    assert set_threshold(scorer, 0).score(text=f"{POSITIVE} дождь").decision == "flag"


def test_caption_with_too_many_segments_goes_to_review(meme_run):
    sentences = [
        f"extraordinary {'a' * (index % 7 + 1)} b{chr(97 + index % 23)} {chr(97 + index % 26)}o."
        for index in range(800)
    ]
    score = set_threshold(unisafe_jax.load(meme_run), 1).score(text=" ".join(sentences)[:19_000])
    assert (score.decision, score.unread) == ("review", ["text"])


def test_modality_that_the_model_ignores_counts_as_unread(cli, train, meme_store, memes):
    run = train("--variants=text_only", "--epochs=1", "--seeds=0", store=meme_store).path
    for source in ("--split=test", f"--data={memes / 'test.jsonl'}"):
        for unread, expected in (("review", "review"), ("score", "allow")):
            records = cli(
                "predict", f"--run={run}", source, *ALLOW_ALL_FLAGS, f"--unread={unread}"
            ).lines
            assert {record["decision"] for record in records} == {expected}


def test_missing_images_need_unread_score_and_are_counted(cli, meme_run, tmp_path):
    table = tmp_path / "posts.csv"
    table.write_text("img,text\n" + "gone.png,hello\n" * 30)
    flags = (f"--run={meme_run}", f"--data={table}", *ALLOW_ALL_FLAGS)
    assert "--unread=score" in cli("predict", *flags, fails=True)
    summary = cli("predict", *flags, "--unread=score").err
    assert "30 allow" in summary
    assert "30 with an unread image" in summary


@pytest.mark.parametrize("run_type", ["head", "finetuned", "joined"])
def test_stored_and_raw_posts_get_the_same_decisions(
    run_type, cli, meme_run, finetuned_run, tiny_clip, memes, finetune_flags, tmp_path
):
    data = shutil.copytree(memes, tmp_path / "data")
    frames = [Image.open(data / f"img/0014{digit}.png").resize((90, 70)) for digit in (1, 2)]
    (data / "animation.gif").write_bytes(encode_animation(frames))
    cases = [
        ({"text": NEGATIVE}, "allow"),
        ({"img": "img/00141.png"}, "allow"),
        ({"text": DISGUISES["bold"](POSITIVE)}, "allow"),
        ({"img": "animation.gif", "text": NEGATIVE}, "allow"),
        ({"img": "gone.png", "text": NEGATIVE}, "review"),
        ({"img": ["img/00141.png", "img/00142.png"]}, "allow"),
        ({"img": ["img/00141.png", "gone.png"]}, "review"),
        ({"text": f"{NEGATIVE * 15} {POSITIVE}"}, "allow"),
        ({"text": f"{NEGATIVE} дождь"}, "review"),
        ({"text": "雨天"}, "review"),
    ]
    table = data / "new.jsonl"
    table.write_text("\n".join(json.dumps(post) for post, _ in cases))
    stored_flags = ["--split=new"]
    if run_type == "head":
        run = meme_run
        flags = (f"--out={tmp_path / 'store'}", f"--encoder={tiny_clip}", "--max_missing_images=1")
        cli("export", f"--data={table}", *flags)
        stored_flags.append(f"--embeddings={tmp_path / 'store'}")
    else:
        run = shutil.copytree(finetuned_run, tmp_path / "run")
        join_flags = [f"--join={meme_run}"] if run_type == "joined" else []
        cli(
            "finetune",
            f"--data={data}",
            f"--out={run}",
            *finetune_flags,
            *join_flags,
            "--overwrite",
        )

    raw_records = cli("predict", f"--run={run}", *ALLOW_ALL_FLAGS, f"--data={table}").lines
    stored_records = cli("predict", f"--run={run}", *ALLOW_ALL_FLAGS, *stored_flags).lines
    expected = [decision for _, decision in cases]
    assert [record["decision"] for record in raw_records] == expected
    assert [record["decision"] for record in stored_records] == expected
    for raw, stored in zip(raw_records, stored_records, strict=True):
        assert raw["probability"] == pytest.approx(stored["probability"], abs=0.003)
        assert raw["problem"] == stored["problem"]


@pytest.fixture(scope="module")
def ocr_scorer(meme_run):
    return unisafe_jax.load(meme_run, ocr=True)


@requires_python_3_14
@pytest.mark.parametrize(
    "image",
    [
        draw_text_image((640, 100), {30: "soaked and miserable"}, "RGBA", "white"),
        draw_text_image((640, 100), {30: "soaked and miserable"}).resize((256, 40)),
        draw_text_image((800, 5000), {4900: "soaked and miserable"}),
        draw_text_image((800, 2200), {1745: "soaked and miserable"}),
    ],
    ids=["white-on-transparent", "small", "tall", "on-a-tile-boundary"],
)
@pytest.mark.real_ocr
def test_ocr_reads_text_at_any_size_and_position(ocr_scorer, image):
    score = set_threshold(ocr_scorer, 1).score(image)
    assert (score.ocr_text, score.decision) == ("soaked and miserable", "allow")


@requires_python_3_14
@pytest.mark.real_ocr
def test_ocr_text_is_a_segment_beside_a_caption(ocr_scorer):
    image = draw_text_image((640, 100), {30: POSITIVE})
    score = set_threshold(ocr_scorer, ocr_scorer.score(text=POSITIVE).probability - 0.02).score(
        image, NEGATIVE
    )
    assert (score.ocr_text, score.decision) == (POSITIVE, "review")
    assert "in the image scores" in score.problem


@requires_python_3_14
@pytest.mark.real_ocr
def test_line_that_ocr_cannot_read_goes_to_review(ocr_scorer):
    image = draw_text_image((640, 100), {30: "какая ужасная погода"})
    for text in (None, NEGATIVE):
        score = set_threshold(ocr_scorer, 1).score(image, text)
        assert (score.decision, score.ocr_text) == ("review", None)
        assert "OCR could not read 1 of the 1 lines" in score.problem


@requires_python_3_14
@pytest.mark.real_ocr
def test_ocr_reports_no_unread_text_in_images_without_text(ocr_scorer, test_posts):
    scores = set_threshold(ocr_scorer, 1).score_many(
        Item(image) for image, _ in test_posts["image"][:6]
    )
    assert {score.unread for score in scores} == {None}
