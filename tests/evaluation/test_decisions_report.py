"""The audit and the report's decision tables, for a run on a table without splits."""

import csv
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from helpers import write_bare_store

import unisafe_jax

TRAIN_FLAGS = {
    "epochs": 15,
    "batch_size": 32,
    "hidden_width": 16,
    "shared_width": 8,
    "seeds": 0,
    "learning_rate": 0.03,
}
POLICY_FLAGS = {"base_rate": 0.02, "target_recall": 0.6}
ARABIC_CAPTION = "يوم جميل!"
SMALL_GROUP_SIZE = 8


@pytest.fixture(scope="module")
def root(tmp_path_factory, memes, tiny_clip):
    """A directory with a cross-validated `run`, and a store `other` that has edge cases."""
    root = tmp_path_factory.mktemp("decisions")

    def read_rows(split):
        rows = [json.loads(line) for line in (memes / f"{split}.jsonl").read_text().splitlines()]
        for index, row in enumerate(rows):
            row["img"] = str(memes / row["img"])
            row["team"] = "few" if index < SMALL_GROUP_SIZE else "many"
        return rows

    train_rows = read_rows("train")
    unisafe_jax.export(train_rows, root / "store", encoder=tiny_clip)
    unisafe_jax.train(root / "store", root / "run", folds=3, **TRAIN_FLAGS)
    test_rows = read_rows("test")
    test_rows[0] |= {"img": "", "text": ""}
    test_rows[2] |= {"text": "what a lovely time. " * 30}
    test_rows[4] |= {"text": ARABIC_CAPTION, "img": test_rows[5]["img"]}
    test_rows[6] = train_rows[0] | {"id": "relabelled_copy", "label": 1}
    test_rows = [row | {"split": "test"} for row in test_rows]
    unisafe_jax.export(test_rows, root / "other", encoder=tiny_clip)
    return root


@pytest.fixture(scope="module")
def page_path(root):
    """The HTML page of the run's report on the store `other`."""
    records = unisafe_jax.report(root / "run", embeddings=root / "other", by="team", **POLICY_FLAGS)
    return root / records[0]["path"]


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_report_and_audit_match_the_decisions_of_predict(root, page_path):
    flags = {"embeddings": root / "other", "split": "test", **POLICY_FLAGS}
    scores = unisafe_jax.predict(root / "run", **flags)
    decisions = np.array([score["decision"] for score in scores])
    total_row = read_csv(page_path.parent / "test/decisions.csv")[-1]
    reported_counts = {key: int(count) for key, count in total_row.items() if key != "Posts"}
    assert Counter(reported_counts) == Counter(decisions)
    assert decisions[[0, 4]].tolist() == ["review"] * 2

    labels = np.load(root / "other/test/labels.npy")
    records = unisafe_jax.evaluate(root / "run", by="team", **flags)
    small_group, large_group = (
        record for record in records if record.get("column") and record["regime"] == "both"
    )
    is_allowed = decisions[SMALL_GROUP_SIZE:] == "allow"
    group_labels = labels[SMALL_GROUP_SIZE:]
    assert large_group["benign_not_allowed"] == (~is_allowed)[group_labels == 0].mean()
    assert large_group["hateful_allowed"] == is_allowed[group_labels == 1].mean()
    assert small_group["benign_not_allowed_low"] < small_group["benign_not_allowed"]
    assert small_group["benign_not_allowed"] <= small_group["benign_not_allowed_high"]
    assert small_group["too_few_benign"]

    ensemble = next(record for record in records if "allowed" in record)
    weights = np.where(labels, 0.02 / labels.sum(), 0.98 / (1 - labels).sum())
    assert ensemble["reviewed"] == pytest.approx(weights[decisions == "review"].sum())
    row = read_csv(page_path.parent / "per_10000.csv")[0]
    assert row == {"Base rate": "Allowed", "2.0%": f"{10_000 * ensemble['allowed']:,.0f}"}


def test_flags_apply_to_out_of_fold_scores_without_a_held_out_split(root, page_path):
    directory = root / "run-report"
    unisafe_jax.report(root / "run", by="team", review_at=0)
    audit_rows = read_csv(directory / "audit1.csv")
    assert {row["benign not allowed"][:6] for row in audit_rows} == {"100.0%"}
    header = list(read_csv(directory / "per_10000.csv")[0])
    assert header[1:] == ["50.0%", "10.0%", "2.0%", "0.5%"]
    assert {row["Split"] for row in read_csv(directory / "errors.csv")} == {"train"}
    assert page_path.parent.name == "run-report-other"
    assert page_path.exists()


def test_near_duplicates_with_conflicting_labels_are_listed_first(page_path):
    pairs_path = page_path.parent / "test/duplicate_pairs.csv"
    first_pair = read_csv(pairs_path)[0]
    assert first_pair["Label"] != first_pair["Its label"]
    assert "relabelled_copy" in pairs_path.read_text()


@pytest.mark.parametrize("width", [1280, 360])
def test_page_starts_with_the_summary_and_fits_the_viewport(page_path, page, width, tmp_path):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(shutil.copy(page_path, tmp_path / "copy.html").as_uri())
    assert page.locator("#section-1 h3").all_text_contents() == [
        "How good is the model?",
        "What happens to 10,000 posts",
        "Which groups have more errors?",
        "Recommendations",
    ]
    assert "/other" in page.text_content("body > .note")
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("img.figure").first.bounding_box()["width"] >= 600
    thumbnail = page.locator("img.thumbnail").first
    css_filter = thumbnail.evaluate("image => image.naturalWidth && getComputedStyle(image).filter")
    assert css_filter == "blur(10px)"
    cell = page.locator("td", has_text=ARABIC_CAPTION).first
    assert cell.evaluate("cell => getComputedStyle(cell).direction") == "rtl"


def test_gain_over_a_constant_predictor_is_marked(tmp_path):
    store = write_bare_store(tmp_path / "store")
    np.save(store / "train/labels.npy", np.arange(100) == 1)
    np.save(store / "dev/labels.npy", np.arange(40) == 1)
    unisafe_jax.train(store, tmp_path / "run", variants=["unisafe", "text_only"], **TRAIN_FLAGS)
    unisafe_jax.report(tmp_path / "run", splits="test")
    (row,) = read_csv(tmp_path / "run-report/test/differences.csv")
    assert row["Conclusion"].startswith("no claim")
    assert "†" in (tmp_path / "run-report/test/table2.md").read_text()
    assert all(record["one_class"] for record in unisafe_jax.compare(tmp_path / "run"))
