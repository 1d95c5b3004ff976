"""Categories, from the table to the service."""

import csv
import json
import zipfile

import numpy as np
import pytest
from helpers import write_bare_store
from hypothesis import given
from hypothesis import strategies as st
from openai.types import ModerationCreateResponse
from playwright.sync_api import expect
from servers import run_server
from sklearn.metrics import confusion_matrix, f1_score, roc_auc_score

import unisafe_jax
from unisafe_jax import Policy, UserError
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.runs.metrics import compute_multiclass_metrics
from unisafe_jax.store.categories import resolve_categories
from unisafe_jax.store.store import open_store
from unisafe_jax.training import executors, resume_checkpoints

SMALL = {"epochs": 8, "batch_size": 32, "hidden_width": 16, "shared_width": 8, "seeds": [0, 1]}
SMALL |= {"learning_rate": 0.03}
KINDS = ("shaming", "stereotype", "objectification", "violence")
CATEGORIES = ["day", "self-harm/intent=picnic", "mood", *KINDS]
PICNIC, MONDAY = (f"{day}: so bright and warm" for day in ("picnic day", "monday again"))


@pytest.fixture(scope="module")
def category_store(tmp_path_factory, memes, tiny_clip):
    """A store whose categories follow from a caption's first words."""
    root, rows = tmp_path_factory.mktemp("tagged"), []
    for split in ("train", "dev", "test"):
        for row in map(json.loads, (memes / f"{split}.jsonl").read_text().splitlines()):
            opening = row["text"].partition(":")[0]
            day = {"monday again": "Week day", "today": "NA", "picnic day": "outing"}
            row |= {"img": str(memes / row["img"]), "split": split, "day": day.get(opening, "off")}
            row |= {"picnic": opening == "picnic day", "mood": 2 * row["label"]}
            rows.append(row | dict.fromkeys(KINDS, int(opening == "monday again")))
    unisafe_jax.export(rows, root / "store", encoder=tiny_clip)
    return root / "store"


@pytest.fixture(scope="module")
def run(category_store):
    flags = SMALL | {"epochs": 30, "categories": CATEGORIES, "harmful": "self-harm/intent"}
    unisafe_jax.train(category_store, out := category_store.with_name("run"), **flags)
    return out


def write_store_with_columns(store, labels=True, **columns):
    """A bare store. Each column is a function of the row and the post's first two image values."""
    write_bare_store(store, {"train": 120, "dev": 40, "test": 60})
    for split in store.iterdir():
        cells = [
            {name: str(cell(row, *vector[:2])) for name, cell in columns.items()}
            for row, vector in enumerate(np.load(split / "image.npy"))
        ]
        records = ({"id": str(n), "text": None, "columns": row} for n, row in enumerate(cells))
        (split / "posts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
        if not labels:
            (split / "labels.npy").unlink()
    return store


def generate_degree(row, first, second):
    return "" if row % 5 == 0 else "low" if first < 0 else "high" if second > 0 else "Middle"


@given(st.integers(0, 1000), st.integers(3, 6))
def test_multiclass_metrics_match_scikit_learn(seed, classes):
    rng = np.random.default_rng(seed)
    probabilities, labels = rng.dirichlet(np.ones(classes), 40), np.arange(40) % classes
    actual = compute_multiclass_metrics(probabilities, labels)
    assert actual["auroc"] == pytest.approx(roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert actual["macro_f1"] == pytest.approx(
        f1_score(labels, probabilities.argmax(1), average="macro")
    )
    assert actual["confusion"] == confusion_matrix(labels, probabilities.argmax(1)).tolist()


@pytest.mark.parametrize(
    ("cells", "classes", "labels"),
    [
        (["Yes", " no", "NA", "", "TRUE", "0.0"], ("no", "yes"), [1, 0, -1, -1, 1, 0]),
        (["0.7", "0.2", "[1, 1, 0]"], ("no", "yes"), [1, 0, 1]),
        (["kind", "not kind"], ("no", "yes"), [1, 0]),
        (["10", "2.0", "2", "n/a"], ("2", "10"), [1, 0, 0, -1]),
        (["Y", "n", "#N/A", "-"], ("no", "yes"), [1, 0, -1, -1]),
        (["-1.0", "0.0", "1.0"], ("-1", "0", "1"), [0, 1, 2]),
        (["hateful", "offensive", "benign"], ("benign", "hateful", "offensive"), [1, 2, 0]),
        (["Very bad", "very_bad", "Very bad", "none"], ("none", "Very bad"), [1, 1, 1, 0]),
    ],
)
def test_category_cells_are_parsed_into_classes(tmp_path, cells, classes, labels):
    store = write_store_with_columns(tmp_path, kind=lambda row, *_: cells[row % len(cells)])
    split = open_store(store).open_split("train")
    (category,) = resolve_categories(["Kind"], [], [split])
    assert category.classes == classes
    assert category.read_labels(split)[: len(cells)].tolist() == labels


def test_list_items_of_the_label_column_can_be_categories(tmp_path, tiny_clip):
    lists = [["calm"], ["mild", "sun"], ["wild", "rain"]]
    rows = [{"text": f"post {n}", "labels": lists[n % 3]} for n in range(6)]
    words = {"positive_labels": ["mild", "wild"], "negative_labels": "calm"}
    unisafe_jax.export(rows, tmp_path / "store", encoder=tiny_clip, **words)
    split = open_store(tmp_path / "store").open_split("train")
    actual = resolve_categories(["degree=labels.0", "cause=labels.1"], [], [split])
    assert [category.read_labels(split)[:3].tolist() for category in actual] == [
        [0, 1, 2],
        [-1, 1, 0],
    ]
    with pytest.raises(UserError, match=r"holds lists.*labels\.0"):
        resolve_categories(["labels"], [], [split])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"categories": "same"}, "only the class 'x'"),
        ({"categories": "each"}, "120 classes, past the limit of 50"),
        (
            {"categories": "rare", "folds": 5},
            "'odd' of the category rare has 4 training posts, and --folds=5",
        ),
        ({"categories": "absent"}, "not a column .* same, each"),
        ({"categories": "degree", "harmful": "degree"}, "needs a column of yes and no"),
        ({"categories": "degree", "harmful": "other"}, "not among --categories"),
        ({"categories": "main=degree"}, "another name"),
        ({"variants": "none"}, "nothing to train"),
    ],
)
def test_invalid_category_column_raises_user_error(tmp_path, flags, message):
    columns = {"same": lambda *_: "x", "each": lambda row, *_: f"c{row}", "degree": generate_degree}
    store = write_store_with_columns(
        tmp_path / "s", **columns, rare=lambda n, *_: "odd" if n < 2 else n % 2
    )
    with pytest.raises(UserError, match=message):
        unisafe_jax.train(store, tmp_path / "run", **flags)
    assert not (tmp_path / "run").exists()


def test_categories_do_not_change_the_main_label_and_training_resumes(
    tmp_path, interrupt, monkeypatch
):
    store = write_store_with_columns(
        tmp_path / "store", degree=generate_degree, sign=lambda _, __, b: b > 0
    )
    flags = SMALL | {"folds": 2, "learning_rate": [0.003, 0.05], "class_weights": "balanced"}
    unisafe_jax.train(store, tmp_path / "alone", **flags)
    flags["categories"] = ["degree", "sign"]
    ranked = unisafe_jax.train(store, tmp_path / "whole", **flags)
    assert [(r["category"], r["rank"], r["saved"]) for r in ranked] == [
        (name, rank, rank == 1) for name in (None, "degree", "sign") for rank in (1, 2)
    ]
    lines = unisafe_jax.evaluate(tmp_path / "whole")
    assert [n for n in lines if not n["category"]] == unisafe_jax.evaluate(tmp_path / "alone")
    served = {(n["category"], n["regime"]): n for n in lines if n["seed"] is None}
    assert served["degree", "both"]["posts"] == 48
    assert min(served[name, "image"]["auroc"] for name in ("degree", "sign")) > 0.85
    assert served["sign", "text"]["auroc"] < 0.7

    monkeypatch.setattr(resume_checkpoints, "_RESULT_TIME_RATIO", 0)
    calls = interrupt(executors.OnDeviceExecutor, "train_epoch", 30)
    with pytest.raises(KeyboardInterrupt):
        unisafe_jax.train(store, tmp_path / "resumed", **flags)
    unisafe_jax.train(store, tmp_path / "resumed", **flags)
    assert len(calls) > 30
    assert unisafe_jax.evaluate(tmp_path / "resumed") == lines


def test_run_without_main_label_trains_and_allows_no_post(tmp_path):
    store = write_store_with_columns(tmp_path / "store", labels=False, degree=generate_degree)
    flags_by_name = {"plain": {}, "other": {"resident_mb": 0.001, "vmap_width": 2}}
    for name, flags in flags_by_name.items():
        unisafe_jax.train(store, tmp_path / name, categories="degree", **SMALL, **flags)
    runs = [tmp_path / name for name in flags_by_name]
    plain, other = (unisafe_jax.logits(run) for run in runs)
    np.testing.assert_allclose(
        *([n["logit"] for n in records] for records in (plain, other)), atol=1e-3
    )
    assert {n["class"] for n in plain} == {"high", "low", "Middle"}
    gains = unisafe_jax.compare(runs)
    assert {(n["category"], round(n["gain"], 2)) for n in gains} == {("degree", 0)}
    assert gains[0]["auroc"] == pytest.approx(
        np.mean([n["auroc"] for n in unisafe_jax.evaluate(runs[0])[:2]])
    )
    scores = unisafe_jax.predict(runs[0], split="test", explain=True)
    assert {(score["probability"], score["decision"]) for score in scores} == {(None, "review")}
    assert sum(scores[0]["categories"]["degree"].values()) == pytest.approx(1)
    assert any(f["path"].endswith("test/category1.csv") for f in unisafe_jax.report(runs[0]))


def test_predicted_categories_match_evaluate(run, category_store, cli):
    scores = unisafe_jax.predict(run, split="test")
    (task,) = (task for task in load_run(run).tasks if task.name == "day")
    labels = task.read_labels(open_store(category_store).open_split("test"))
    probabilities = np.array([list(score["categories"]["day"].values()) for score in scores])
    line = next(n for n in unisafe_jax.evaluate(run) if (n["category"], n["seed"]) == ("day", None))
    assert line["classes"] == ["off", "outing", "Week day"]
    assert (
        line["confusion"]
        == compute_multiclass_metrics(probabilities[labels >= 0], labels[labels >= 0])["confusion"]
    )
    assert "Confusion matrix of day" in cli("evaluate", f"--run={run}").out


def test_only_harmful_categories_affect_the_decision(run):
    def score_text(text, *harmful):
        policy = Policy(review_at=0.5, flag_at=0.5, harmful=harmful)
        return unisafe_jax.load(run, policy=policy).score(text=text)

    picnic, monday = score_text(PICNIC), score_text(MONDAY)
    assert picnic.decisions == {"main": "allow", "self_harm/intent": "flag"}
    assert (picnic.decision, monday.decision) == ("flag", "allow")
    assert monday.categories["violence"] > 0.5
    assert score_text(MONDAY, "Violence").decision == "flag"
    assert score_text(MONDAY, "violence:0.1:1").decision == "review"
    for wrong in ("day", "violence:0.9:0.1", "violence:high"):
        with pytest.raises(UserError, match="--harmful="):
            score_text(MONDAY, wrong)


def test_submissions_and_tables_have_the_categories(run, tmp_path):
    def write_scores(name, **flags):
        scores = unisafe_jax.predict(run, split="test", out=tmp_path / name, **flags)
        if name.endswith(".csv"):
            return scores, list(csv.DictReader((tmp_path / name).read_text().splitlines()))
        with zipfile.ZipFile(tmp_path / name) as archive:
            return scores, archive.read(*archive.namelist()).decode().splitlines()

    scores, lines = write_scores("case.zip", category="mood")
    top_classes = [
        max(probabilities := s["categories"]["mood"], key=probabilities.get) for s in scores
    ]
    assert [json.loads(line)["prediction"] for line in lines] == list(map(int, top_classes))
    _, lines = write_scores("mami.zip", format="mami_b")
    assert {line.partition("\t")[2] for line in lines} <= {
        "\t".join(bits) for bits in ("00000", "10000", "11111")
    }
    _, rows = write_scores("scores.csv")
    assert float(rows[0]["category:day=off"]) == scores[0]["categories"]["day"]["off"]
    with pytest.raises(UserError, match="needs the category absent"):
        write_scores("none.zip", category="absent")
    assert not (tmp_path / "none.zip").exists()


def test_the_service_and_its_page_show_the_categories(run, tmp_path, page):
    flags = ("--review_at=0.5", "--flag_at=0.5", "--noocr")
    with run_server(run, tmp_path / "log", *flags) as server:
        reply = server.http.post("/v1/moderations", json={"input": [PICNIC, MONDAY, ""]}).json()
        picnic, monday, empty = ModerationCreateResponse.model_validate(reply).results
        assert (picnic.flagged, picnic.categories.self_harm_intent) == (True, True)
        assert (picnic.categories.hate, monday.flagged, empty.flagged) == (False, False, True)
        assert monday.category_scores.violence == monday.unisafe["categories"]["violence"] > 0.5
        assert not monday.categories.violence
        page.goto(server.url)
        page.fill("#text", PICNIC)
        page.get_by_role("button", name="Score").click()
        expect(page.locator("#categories")).to_contain_text("self_harm/intentflag")
        expect(page.locator("#categories")).to_contain_text("day: outing")
