"""The report on both layouts of Hateful Memes, its statistics, and its escaping of user text."""

import csv
import json
import shutil

import numpy as np
import pytest
from helpers import SMALL_MODEL_FLAGS, run_command, write_bare_store
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import precision_recall_curve, roc_auc_score

from launch.demo_data import write_demo_dataset
from unisafe_jax.evaluation.bootstrap import compute_bootstrap_aurocs
from unisafe_jax.evaluation.missing_modalities import compute_missing_rate_curves
from unisafe_jax.evaluation.report.page import Section
from unisafe_jax.evaluation.scores import score_split
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.runs.metrics import compute_operating_points
from unisafe_jax.runs.result_table import ResultTable

PAPER_VARIANTS = {
    "unisafe",
    "no_align",
    "no_moddrop",
    "image_only",
    "text_only",
    "late_fusion",
    "fallback",
    "imputed_fusion",
}
MARKUP = "<img src=x onerror=alert(1)>"
HELD_OUT_SPLITS = {
    "first": ("dev", "test"),
    "later": ("dev_seen", "dev_unseen", "test_seen", "test_unseen"),
}


@pytest.fixture(scope="module", params=HELD_OUT_SPLITS)
def hateful_memes(request, tmp_path_factory, tiny_clip):
    """Exports, trains and reports on a generated layout. Returns the run and its dev split."""
    root = tmp_path_factory.mktemp(request.param)
    data = root / "download" / ("data" if request.param == "first" else "")
    write_demo_dataset(data, {"train": 100} | dict.fromkeys(HELD_OUT_SPLITS[request.param], 40))
    for table in data.glob("*.jsonl"):
        rows = [json.loads(line) for line in table.read_text().splitlines()]
        for row in rows:
            row["id"] = int(row["id"]) if request.param == "first" else f"={row['id']}{MARKUP}"
            row["text"] += MARKUP
            if table.stem == "test":
                del row["label"]
        table.write_text("\n".join(map(json.dumps, rows)))
    store = root / "store"
    run = root / "run"
    export_flags = (f"--data={root / 'download'}", f"--out={store}", f"--encoder={tiny_clip}")
    assert run_command("export", "--preset=hateful_memes", *export_flags) == 0
    paths = (f"--embeddings={store}", f"--out={run}")
    train_flags = ("--preset=paper_tables", *SMALL_MODEL_FLAGS, "--learning_rate=0.03")
    assert run_command("train", *paths, *train_flags) == 0
    splits = ["--splits=dev_seen,test_unseen"] if request.param == "later" else []
    assert run_command("report", f"--run={run}", "--beside_paper", *splits) == 0
    return run, HELD_OUT_SPLITS[request.param][0]


def test_report_writes_every_table_and_figure(hateful_memes):
    run, dev = hateful_memes
    directory = run.with_name("run-report") / dev
    files = {path.name for path in directory.iterdir()}
    for name in ("table2", "table3", "table4", "differences", "duplicates"):
        assert {f"{name}.md", f"{name}.tex", f"{name}.csv"} <= files
    for name in ("figure3", "figure4", "roc", "confusion", "shared_space"):
        assert {f"{name}.png", f"{name}.pdf"} <= files
    assert "optimistic" in (directory / "table2.md").read_text()
    assert "0.6865 ± 0.0026" in (directory / "table4.md").read_text()


def test_page_is_self_contained_and_escapes_captions(hateful_memes, page, tmp_path):
    run, _ = hateful_memes
    copy = shutil.copyfile(run.with_name("run-report") / "report.html", tmp_path / "copy.html")
    page.goto(copy.as_uri())
    assert page.evaluate(
        "[...document.images].every(i => i.naturalWidth && i.src.startsWith('data:'))"
    )
    assert MARKUP in page.text_content("body")
    assert page.locator("section:not(#section-1) .caveat").count() == 1


def test_table_4_matches_evaluate(hateful_memes, cli):
    run, dev = hateful_memes
    records = cli("evaluate", f"--run={run}", f"--split={dev}", "--format=jsonl").lines
    seed_records = [record for record in records if record["seed"] is not None]
    assert {record["variant"] for record in seed_records} == PAPER_VARIANTS
    aurocs = [
        record["auroc"]
        for record in seed_records
        if record["variant"] == "unisafe" and record["regime"] == "text"
    ]
    with (run.with_name("run-report") / dev / "table4.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["Text alone"].startswith(f"{np.mean(aurocs):.4f}")


def test_fallback_routes_by_regime_and_curves_start_at_the_complete_auroc(hateful_memes):
    run_path, dev = hateful_memes
    run = load_run(run_path)
    scores = score_split(run, run.open_store().open_split(dev))
    routes = {"both": "late_fusion", "image": "image_only", "text": "text_only"}
    for regime, variant in routes.items():
        np.testing.assert_array_equal(
            scores.logits["fallback"][regime], scores.logits[variant][regime]
        )
    curves = compute_missing_rate_curves(scores)
    assert set(curves) == PAPER_VARIANTS - {"image_only", "text_only"}
    for variant, curve in curves.items():
        seed_logits = scores.logits[variant]["both"]
        expected = [roc_auc_score(scores.labels, logits) for logits in seed_logits]
        assert curve[0] == pytest.approx(expected)


def test_report_counts_duplicates_in_a_bare_text_store(cli, train, tmp_path):
    store = write_bare_store(tmp_path / "store", {"train": 100, "dev": 40}, widths=(0, 10))
    np.save(store / "dev/text.npy", np.load(store / "train/text.npy")[:40])
    run = train(store=store).path
    cli("report", f"--run={run}")
    assert "40 of 40" in (tmp_path / "run-report/dev/duplicates.md").read_text()


def test_intervals_cover_the_true_auroc_and_pairing_narrows_them():
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    covered_count = 0
    for _ in range(40):
        scores = labels + rng.normal(size=(1, 200))
        estimates = compute_bootstrap_aurocs({"a": scores, "b": scores + 0.05 * labels}, labels)
        low, high = estimates["a"].interval
        # The true AUROC of two unit normals whose means differ by 1.
        covered_count += low < 0.7602 < high
        gain_low, gain_high = (estimates["b"] - estimates["a"]).interval
        assert 0 < gain_low < gain_high < (high - low) / 3
    assert covered_count >= 35


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=20))
def test_operating_points_match_scikit_learn(rows):
    scores, labels = np.array([*rows, (2, True)], float).T
    thresholds, true_positives, false_positives = compute_operating_points(scores, labels)
    expected_precision, _, expected_thresholds = precision_recall_curve(labels, scores)
    np.testing.assert_array_equal(thresholds[::-1], expected_thresholds)
    precision = true_positives / (true_positives + false_positives)
    np.testing.assert_allclose(precision[::-1], expected_precision[:-1])


def test_cells_are_escaped_in_every_format():
    table = ResultTable(["id"], [["=1+1"], ["-0.25"], ["a|<b>_\\input{x}"]])
    assert table.to_csv().split() == ["id", "'=1+1", "-0.25", "a|<b>_\\input{x}"]
    assert r"| a\|\<b\>\_\\input{x} |" in table.to_markdown()
    assert r"\textbackslash{}input\{x\}" in table.to_latex()


@pytest.mark.parametrize("note", ["A note.", "A note. A caveat."])
def test_table_file_states_the_caveat_once(note, tmp_path):
    Section("Dev", tmp_path, "A caveat.").table("table", ResultTable(["a"], [["b"]], note=note))
    assert (tmp_path / "table.md").read_text().endswith("\nA note. A caveat.\n")


def test_report_skips_a_single_class_split(cli, train, store, tmp_path):
    np.save(store / "test/labels.npy", np.zeros(60))
    run = train(store=store).path
    assert "on test: AUROC needs both classes" in cli("report", f"--run={run}").err
    assert (tmp_path / "run-report/dev/table2.md").exists()
    assert "needs both classes" in cli("report", f"--run={run}", "--splits=test", fails=True)


@given(st.text(st.characters(max_codepoint=0xA0) | st.sampled_from("\u202e\u2028\ud800")))
def test_no_table_format_emits_a_control_character(text):
    table = ResultTable([text], [[text]], text, text)
    for written in (
        table.to_text(),
        table.to_markdown(),
        table.to_latex(),
        table.to_csv().replace("\r\n", ""),
    ):
        assert written.replace("\n", "").replace("\xa0", "").isprintable()
    assert len(table.to_latex().split("\n")) == len(
        ResultTable(["a"], [["b"]]).to_latex().split("\n")
    )


def test_control_characters_in_posts_are_escaped_in_all_output(cli, meme_run, tiny_clip, tmp_path):
    controls = "\0\x1b[2J"
    rows = [
        {"id": f"{index}{controls}", "text": f"a{controls}", "label": index % 2, "who": controls}
        for index in range(20)
    ]
    rows[0]["img"] = "gone\x1b.png"
    data = tmp_path / "new.jsonl"
    data.write_text("\n".join(map(json.dumps, rows)))
    store = tmp_path / "store"
    run = f"--run={meme_run}"
    flags = (f"--encoder={tiny_clip}", "--max_missing_images=1")
    results = [
        cli("export", f"--data={data}", f"--out={store}", *flags),
        cli("evaluate", run, f"--embeddings={store}", "--split=new", "--by=who"),
        cli("report", run, f"--embeddings={store}", f"--out={tmp_path / 'report'}", "--by=who"),
        cli("predict", run, f"--data={data}", "--format=csv"),
    ]
    written = "".join(result.out + result.err for result in results)
    for path in tmp_path.glob("report/**/*.*"):
        if path.suffix not in (".png", ".pdf"):
            written += path.read_text()
    assert not {"\0", "\x1b"} & set(written)
    assert r"a\x00\x1b[2J" in (tmp_path / "report/report.html").read_text()
