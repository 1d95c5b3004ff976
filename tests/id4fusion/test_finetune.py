"""End-to-end tests of `finetune`, and of the commands that read its run."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import timm
import torch
from fastapi.testclient import TestClient
from helpers import read_result_files, save_text_model
from safetensors.torch import load_file, save_file
from sklearn.metrics import f1_score, precision_recall_fscore_support

import unisafe_jax
from encode.options import Hardware
from launch.demo_data import write_demo_dataset
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.id4fusion.text_preprocessing import is_supported_caption
from unisafe_jax.id4fusion.trainer import Trainer
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.serving.http.app import create_app
from unisafe_jax.serving.http.options import ServiceOptions

MEMBER_NAMES = ("text.first", "text.second", "image.test_resnet", "image.vit")
# No probability reaches these thresholds, so only unread input sends a post to review.
MAX_THRESHOLD_POLICY = unisafe_jax.Policy(review_at=1, flag_at=1)


@pytest.fixture
def small_dataset(tmp_path):
    write_demo_dataset(tmp_path / "posts", {"train": 12, "dev": 6, "test": 6})
    return tmp_path / "posts"


@pytest.fixture
def finetune(cli, small_dataset, finetune_flags, tmp_path):
    """Runs `finetune` for one epoch on `small_dataset`, into `tmp_path / "run"`."""
    default_flags = (
        f"--data={small_dataset}",
        f"--out={tmp_path / 'run'}",
        *finetune_flags,
        "--epochs=1",
    )
    return lambda *flags, **options: cli("finetune", *default_flags, *flags, **options)


def load_member_probabilities(run_path, split_name):
    """Returns the stored probabilities (4, N) of MEMBER_NAMES."""
    paths = [run_path / "members" / name / f"{split_name}.npy" for name in MEMBER_NAMES]
    return np.array([np.load(path) for path in paths], float)


def compute_fused_probabilities(run_path, split_name, text_weight):
    probabilities = load_member_probabilities(run_path, split_name)
    return text_weight * probabilities[:2].mean(0) + (1 - text_weight) * probabilities[2:].mean(0)


@pytest.mark.parametrize(
    "caption", ["☔☔", "какая погода", "какая погода ok", "1234", "@a http://b.c"]
)
def test_unsupported_caption_is_absent_and_sends_the_post_to_review(finetuned_run, memes, caption):
    assert is_supported_caption("café weather ☔")
    scorer = unisafe_jax.load(finetuned_run, policy=MAX_THRESHOLD_POLICY)
    score = scorer.score(memes / "img/00001.png", caption)
    image_score = scorer.score(memes / "img/00001.png")
    assert (score.modalities, score.probability) == (["image"], image_score.probability)
    assert (score.decision, image_score.decision) == ("review", "allow")
    assert "ASCII" in score.problem
    assert scorer.score(text=caption, explain=True).probability is None


def test_truncated_caption_sends_the_post_to_review(finetuned_run):
    scorer = unisafe_jax.load(finetuned_run, policy=MAX_THRESHOLD_POLICY)
    complete = scorer.score(text="day " * 254)
    truncated = scorer.score(text="day " * 255)
    assert (complete.decision, complete.problem) == ("allow", None)
    assert truncated.decision == "review"
    assert truncated.problem == "text: only its first 256 tokens were read"


def test_changed_model_directory_retrains_only_that_member(finetune, models, tmp_path):
    model_directory = shutil.copytree(models / "first", tmp_path / "changed")
    flags = (f"--text_models={model_directory},{models}/second", "--image_models=none")
    finetune(*flags)
    save_text_model(model_directory, seed=2)
    assert "--overwrite" in finetune(*flags, fails=True)
    log = finetune(*flags, "--overwrite").err
    assert "text.second is already trained" in log
    assert "text.changed is already trained" not in log


def test_learning_rate_depends_on_the_architecture(finetuned_run):
    members = load_run(finetuned_run).models.members
    assert [member.learning_rate for member in members] == [0.02, 0.02, 0.003, 0.01]


def test_text_weight_maximizes_dev_macro_f1(finetuned_run):
    ensemble = load_run(finetuned_run).models
    labels = np.arange(40) % 2
    expected_f1 = {}
    for weight in (0.5, 0.7, 0.8, 0.9):
        predictions = compute_fused_probabilities(finetuned_run, "dev", weight) > 0.5
        expected_f1[weight] = f1_score(labels, predictions, average="macro")
    actual_f1 = {record["text_weight"]: record["macro_f1"] for record in ensemble.weight_grid}
    assert actual_f1 == pytest.approx(expected_f1)
    assert expected_f1[ensemble.text_weight] == max(expected_f1.values())


def test_metrics_of_each_variant_match_scikit_learn(finetuned_run, cli):
    text_weight = load_run(finetuned_run).models.text_weight
    labels = np.arange(60) % 2
    member_probabilities = load_member_probabilities(finetuned_run, "test")
    probabilities = dict(zip(MEMBER_NAMES, member_probabilities, strict=True))
    for variant, weight in {"text_ensemble": 1, "image_ensemble": 0, "fusion": text_weight}.items():
        probabilities[variant] = compute_fused_probabilities(finetuned_run, "test", weight)

    records = cli("evaluate", f"--run={finetuned_run}", "--format=jsonl").lines
    first_records = {record["variant"]: record for record in reversed(records)}
    assert set(first_records) == set(probabilities)
    for variant, record in first_records.items():
        predictions = probabilities[variant] > 0.5
        expected_macro = precision_recall_fscore_support(
            labels, predictions, average="macro", zero_division=0
        )
        actual_macro = (record["macro_precision"], record["macro_recall"], record["macro_f1"])
        assert actual_macro == pytest.approx(expected_macro[:3])
        expected_hateful = precision_recall_fscore_support(
            labels, predictions, average="binary", zero_division=0
        )
        actual_hateful = (record["precision_hateful"], record["recall_hateful"])
        assert actual_hateful == pytest.approx(expected_hateful[:2])
    assert first_records["fusion"]["auroc"] > 0.85


def test_up_to_date_run_still_prints_its_tables(finetuned_run, cli, memes, finetune_flags):
    result = cli("finetune", f"--data={memes}", f"--out={finetuned_run}", *finetune_flags)
    assert "up to date" in result.err
    for heading in ("F1 hateful", "Table 2", "Confusion matrix", "Text ensemble"):
        assert heading in result.out


def test_raw_posts_get_the_stored_probabilities_in_each_regime(finetuned_run, test_posts):
    scorer = unisafe_jax.load(finetuned_run)
    text_weight_by_regime = {"both": scorer.run.models.text_weight, "image": 0, "text": 1}
    for regime, posts in test_posts.items():
        expected = compute_fused_probabilities(finetuned_run, "test", text_weight_by_regime[regime])
        scores = scorer.score_many(unisafe_jax.Item(*post) for post in posts[:9])
        np.testing.assert_allclose([score.fused for score in scores], expected[:9], atol=2e-3)
    assert scorer.score(*test_posts["both"][1], explain=True).explanation.words
    assert scorer.score(b"broken", "a lovely time").modalities == ["text"]
    with pytest.raises(unisafe_jax.UserError, match="not embeddings"):
        scorer.score_embeddings(np.ones(2))


def test_moved_run_reports_and_serves_and_contains_no_captions(finetuned_run, cli, tmp_path):
    run_path = shutil.copytree(finetuned_run, tmp_path / "moved")
    cli("report", f"--run={run_path}")
    assert len((tmp_path / "moved-report/test/table2.csv").read_text().splitlines()) == 8
    assert "Chosen" in (tmp_path / "moved-report/weights.md").read_text()
    assert b"lovely" not in (run_path / "outputs/train/posts.jsonl").read_bytes()
    scorer = unisafe_jax.load(run_path)
    scorer.warm_up()
    with TestClient(create_app(scorer, ServiceOptions()), "http://127.0.0.1") as client:
        response = client.post("/v1/moderations", json={"input": "soaked and miserable"}).json()
    expected = scorer.score(text="soaked and miserable").probability
    assert response["results"][0]["category_scores"]["hate"] == pytest.approx(expected)


def test_corrupt_member_weights_are_refused(finetuned_run, cli, tmp_path):
    run_path = shutil.copytree(finetuned_run, tmp_path / "run")
    weights_path = run_path / "members/text.first/model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + b"oops")
    assert "damaged" in cli("predict", f"--run={run_path}", "--text=a", fails=True)


def test_unusable_model_is_refused_before_any_epoch(finetune, models, interrupt, tmp_path):
    epoch_calls = interrupt(Trainer, "run_epoch", 0)
    assert "nowhere" in finetune(f"--image_models={tmp_path}/nowhere", fails=True)
    assert "--image_models" in finetune(f"--image_models={models}/first", fails=True)
    assert "first" in finetune("--max_tokens=1000", fails=True)
    incomplete_model = shutil.copytree(models / "vit", tmp_path / "incomplete")
    weights_path = incomplete_model / "model.safetensors"
    weights = load_file(weights_path)
    save_file({name: weights[name] for name in weights if "cls_token" not in name}, weights_path)
    assert "no weights for" in finetune(f"--image_models={incomplete_model}", fails=True)
    assert not epoch_calls


@pytest.mark.parametrize("interrupted_call", [3, 8])
def test_interrupted_job_resumes_after_its_last_complete_epoch(
    finetune, interrupt, tmp_path, interrupted_call
):
    flags = ("--epochs=3", "--batch_size=5", "--keep_epoch=last")
    finetune(*flags, f"--out={tmp_path / 'uninterrupted'}")
    epoch_calls = interrupt(Trainer, "run_epoch", interrupted_call)
    assert "resumes" in finetune(*flags, fails=True)
    assert "--epochs was 3, and is now 1" in finetune(fails=True)
    finetune(*flags)
    assert len(epoch_calls) == len(MEMBER_NAMES) * 3 + 1
    assert read_result_files(tmp_path / "run") == read_result_files(tmp_path / "uninterrupted")


def test_join_reuses_the_members_and_refuses_a_run_that_saw_held_out_posts(
    finetuned_run,
    cli,
    train,
    memes,
    finetune_flags,
    meme_run,
    meme_store,
    test_posts,
    interrupt,
    tmp_path,
):
    run_path = shutil.copytree(finetuned_run, tmp_path / "run")
    epoch_calls = interrupt(Trainer, "run_epoch", 0)
    flags = (
        f"--data={memes}",
        f"--out={run_path}",
        *finetune_flags,
        "--overwrite",
        "--text_weight=0.7",
    )
    result = cli("finetune", *flags, f"--join={meme_run}", "--join_weight=0.4,0.5")
    assert "Joined weight" in result.out
    assert not epoch_calls

    scorer = unisafe_jax.load(run_path)
    post = test_posts["both"][0]
    joined_weight = scorer.run.models.joined_weight
    joined_probability = unisafe_jax.load(meme_run).score(*post).probability
    member_probability = compute_fused_probabilities(run_path, "test", 0.7)[0]
    expected = joined_weight * joined_probability + (1 - joined_weight) * member_probability
    assert scorer.score(*post).fused == pytest.approx(expected, abs=2e-3)
    stored_score = cli("predict", f"--run={run_path}", "--split=test").lines[0]
    assert stored_score["fused"] == pytest.approx(expected, abs=2e-3)

    trained_on_dev = train("--folds=2", store=meme_store, name="trained_on_dev").path
    assert "40 posts of dev" in cli("finetune", *flags, f"--join={trained_on_dev}", fails=True)
    tuned_on_test = train("--dev_split=test", store=meme_store, name="tuned_on_test").path
    assert "60 posts of test" in cli("finetune", *flags, f"--join={tuned_on_test}", fails=True)


def test_posts_without_images_train_only_the_text_members(finetune, cli, small_dataset, tmp_path):
    with (small_dataset / "test.jsonl").open("a") as file:
        print(json.dumps({"id": "x", "text": "какая погода", "label": 0}), file=file)
        print(json.dumps({"id": "y", "text": "day " * 300, "label": 0}), file=file)
    log = finetune("--image_column=none", "--image_models=never/loaded").err
    assert "these models are skipped: never/loaded" in log
    assert "1 captions have too few ASCII letters" in log

    run_flag = f"--run={tmp_path / 'run'}"
    records = cli("evaluate", run_flag, "--format=jsonl").lines
    assert {(record["regime"], record["posts"]) for record in records} == {("text", 7)}
    scores = cli("predict", run_flag, "--split=test", "--review_at=1", "--flag_at=1").lines[-3:]
    assert [score["decision"] for score in scores] == ["allow", "review", "review"]
    _, unsupported_score, truncated_score = scores
    assert "ASCII" in unsupported_score["problem"]
    assert "first 256 tokens" in truncated_score["problem"]


def write_case_2025_dataset(source_directory, directory):
    """Converts posts to the file layout of the CASE 2025 shared task, in reverse row order."""
    columns_by_table_by_split = {
        "train": {"STask_A_train.csv": ("index", "text", "label")},
        "dev": {
            "STask-A(index,text)val.csv": ("index", "text"),
            "STask-A(index,label)val.csv": ("index", "label"),
        },
        "test": {"STask-A(index,text)test.csv": ("index", "text")},
    }
    image_directories_by_label = {
        "train": ("Train/No Hate", "Train/Hate"),
        "dev": ("STask_A_val_img", "STask_A_val_img"),
        "test": ("STask_A_test_img", "STask_A_test_img"),
    }
    for split_name, columns_by_table in columns_by_table_by_split.items():
        source_lines = (source_directory / f"{split_name}.jsonl").read_text().splitlines()
        rows = [json.loads(line) for line in reversed(source_lines)]
        for row in rows:
            image_directory = directory / image_directories_by_label[split_name][row["label"]]
            image_directory.mkdir(parents=True, exist_ok=True)
            row["index"] = f"{int(row['id']) * 7}.png"
            shutil.copy(source_directory / row["img"], image_directory / row["index"])
        for table_name, columns in columns_by_table.items():
            lines = [",".join(f'"{row[column]}"' for column in columns) for row in rows]
            (directory / table_name).write_text("\n".join([",".join(columns), *lines]))


def test_case_2025_preset_produces_a_submission(finetune, cli, small_dataset, tmp_path):
    case_directory = tmp_path / "case"
    write_case_2025_dataset(small_dataset, case_directory)
    finetune("--preset=case2025", f"--data={case_directory}")
    run_flag = f"--run={tmp_path / 'run'}"
    test_table = case_directory / "STask-A(index,text)test.csv"
    zip_path = tmp_path / "submission.zip"
    cli("predict", "--preset=case2025", run_flag, f"--data={test_table}", f"--out={zip_path}")

    submission_lines = zipfile.ZipFile(zip_path).read("submission.json").splitlines()
    entries = [json.loads(line) for line in submission_lines]
    assert [entry["index"] for entry in entries] == [f"{7 * row}.png" for row in range(19, 25)]
    stored_scores = cli("predict", run_flag, "--split=test").lines[::-1]
    expected_predictions = [int(score["fused"] > 0.5) for score in stored_scores]
    assert [entry["prediction"] for entry in entries] == expected_predictions


def test_pretrained_weights_load_and_training_lowers_the_loss(finetune, tmp_path):
    image_model = "timm/resnet18.a1_in1k"
    finetune(
        "--text_models=sentence-transformers/all-MiniLM-L6-v2",
        f"--image_models={image_model}",
        "--text_learning_rate=0.0001",
        "--cnn_learning_rate=0.001",
        "--batch_size=6",
        "--epochs=4",
    )
    for member in load_run(tmp_path / "run").models.members:
        assert member.history[-1]["train_loss"] < member.history[0]["train_loss"]
    expected_weights = timm.create_model(f"hf-hub:{image_model}", pretrained=True).conv1.weight
    classifier = MemberClassifier(image_model, "image", Hardware("cpu"))
    assert torch.equal(next(classifier.model.parameters()), expected_weights)
