"""Which posts `label` proposes, and how their labels are used in training."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import run_command
from hypothesis import given
from hypothesis import strategies as st

import unisafe_jax
from unisafe_jax import UserError
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.labelling.annotation_writer import AnnotationWriter, WriteConflictError
from unisafe_jax.store.annotations import Annotation, read_annotations
from unisafe_jax.store.post_index import PostIdIndex
from unisafe_jax.store.random_draw import RandomDraw
from unisafe_jax.store.store import open_store

TRAIN_FLAGS = {
    "epochs": 15,
    "batch_size": 32,
    "hidden_width": 16,
    "shared_width": 8,
    "seeds": 0,
    "folds": 2,
    "learning_rate": 0.02,
}
IDS = ["007", "=1+1", *(f"p{row}" for row in range(2, 2000))]
TRUE_LABELS = {post_id: int(row % 40 == 5) for row, post_id in enumerate(IDS)}


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    """An unlabelled store with 2.5% hate. It ends in five copies of `p5` and five empty posts."""
    split_directory = tmp_path_factory.mktemp("unlabelled") / "store/posts"
    split_directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for modality in ("image", "text"):
        vectors = rng.normal(size=(2000, 24))
        vectors[:, 0] += 2.5 * np.array([*TRUE_LABELS.values()])
        vectors[-10:] = vectors[5]
        vectors[-5:] = 0
        np.save(split_directory / f"{modality}.npy", vectors)
    records = ({"id": post_id, "text": f"@{post_id}", "columns": {}} for post_id in IDS)
    (split_directory / "posts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return split_directory.parent


@pytest.fixture(scope="module")
def index(store_path):
    return PostIdIndex(open_store(store_path))


@pytest.fixture
def labels_path(tmp_path):
    return tmp_path / "labels.csv"


def run_labelling_rounds(store_path, labels_path, round_count, **flags):
    """Appends each round's candidates with their true labels. Returns all rows of the file."""
    lines = labels_path.read_text().splitlines() if labels_path.exists() else ["id,label,chosen"]
    for _ in range(round_count):
        for record in unisafe_jax.label(store_path, labels_path, **{"next": 50} | flags):
            lines.append(f"{record['id']},{TRUE_LABELS[record['id']]},{record['chosen']}")
        labels_path.write_text("\n".join(lines))
    return list(csv.DictReader(lines))


def test_the_model_finds_rare_posts_and_calibration_uses_the_random_sample(
    store_path, labels_path, tmp_path, caplog
):
    rows = run_labelling_rounds(store_path, labels_path, 6)
    assert len({row["id"] for row in rows}) == 300
    assert sum(row["label"] == "1" for row in rows) > 30
    assert sum(row["chosen"] == "random" for row in rows) == 30
    assert sum(row["id"] in ("p5", *IDS[-10:]) for row in rows) == 1

    unisafe_jax.train(store_path, tmp_path / "early", labels=labels_path, **TRAIN_FLAGS)
    early_run = load_run(tmp_path / "early")
    assert early_run.main_task.is_biased
    assert early_run.main_task.base_rate < 0.1
    assert len(early_run.load_training_posts().labels) == 300
    caplog.clear()
    unisafe_jax.load(tmp_path / "early")
    assert "recall and precision on real traffic are unknown" in caplog.text

    # The model has found most hateful posts by now. The random sample must still count them.
    rows = run_labelling_rounds(store_path, labels_path, 1, random_share=1, next=900)
    store = open_store(store_path)
    ranks = RandomDraw(store, store.open_split("posts")).get_ranks(np.arange(len(IDS)))
    rank_by_id = dict(zip(IDS, ranks.tolist(), strict=True))
    cutoff = rank_by_id[rows[-1]["id"]]
    expected = [TRUE_LABELS[post_id] for post_id in IDS[:-10] if rank_by_id[post_id] <= cutoff]
    unisafe_jax.train(store_path, tmp_path / "late", labels=labels_path, **TRAIN_FLAGS)
    late_task = load_run(tmp_path / "late").main_task
    assert not late_task.is_biased
    _, calibration_labels = late_task.calibrations["unisafe"][0].calibrate_held_out_logits(0)
    assert calibration_labels.sum() == sum(expected)
    # One of the copies can be a candidate.
    assert len(calibration_labels) == pytest.approx(len(expected), abs=1)
    records = unisafe_jax.evaluate(tmp_path / "late", split="posts", labels=labels_path)
    assert records[0]["posts"] == len(calibration_labels) < 1200


def test_next_csv_is_a_valid_label_file_without_formulas(
    store_path, index, labels_path, tmp_path, cli
):
    next_path = tmp_path / "next.csv"
    flags = (f"--embeddings={store_path}", f"--labels={labels_path}", "--next=2000")
    messages = cli("label", *flags, f"--out={next_path}").err
    assert "near-duplicates: 1990, fewer than --next=2000." in messages
    assert f"Wrote 1990 posts to {next_path}." in messages
    rows = list(csv.DictReader(next_path.read_text().splitlines()))
    assert len(rows) == 1990
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "@"))]
    assert len(read_annotations(next_path, index)) == 1990
    assert "exists" in cli("label", *flags, f"--out={next_path}", fails=True)
    assert "must not be" in cli("label", *flags, f"--out={labels_path}", fails=True)


def test_next_prints_the_class_counts_of_the_random_labels(store_path, labels_path, cli):
    rows = ["p6,1,random", "p2,0,random", "p3,0,random", "p4,,random", "p5,1,model"]
    labels_path.write_text("\n".join(["id,label,chosen", *rows]))
    messages = cli("label", f"--embeddings={store_path}", f"--labels={labels_path}", "--next=1").err
    assert "so far: 1 hateful, 2 benign." in messages


def test_without_out_the_table_goes_to_standard_output(store_path, labels_path, cli):
    output = cli("label", f"--embeddings={store_path}", f"--labels={labels_path}", "--next=3").out
    expected_ids = [record["id"] for record in unisafe_jax.label(store_path, labels_path, next=3)]
    rows = csv.DictReader(output.splitlines())
    assert [row["id"].removeprefix("'") for row in rows] == expected_ids


def test_images_distinguish_posts_when_the_first_split_has_none(tmp_path, labels_path):
    for name in ("captions", "memes"):
        (tmp_path / "store" / name).mkdir(parents=True)
    np.save(tmp_path / "store/captions/text.npy", np.eye(4)[:2])
    np.save(tmp_path / "store/memes/text.npy", np.eye(4)[[3, 3, 3]])
    np.save(tmp_path / "store/memes/image.npy", np.eye(4)[[0, 1, 1]])
    records = unisafe_jax.label(tmp_path / "store", labels_path, next=10)
    assert sorted(record["split"] for record in records) == ["captions"] * 2 + ["memes"] * 2


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n007,1\n=1+1,0\n",
        "\ufeffMy labels\r\n\r\nID;Label;note\r\n7;Yes;a\r\n;;\r\n'=1+1;benign;b\r\n",
        "id,label\n007,1,posts,,,a caption\nlabel,text,id\n0,another,=1+1\n",
        "id;label\n007;y\n\ufeffid,label\n=1+1,N\n",
        "label\tid\n1\t007\nlabel\tid\n\t007\n0\t=1+1\n",
    ],
)
def test_csv_dialects_are_parsed_and_survive_a_write(index, labels_path, text):
    labels_path.write_bytes(text.encode())
    expected = {("posts", 0): Annotation(1), ("posts", 1): Annotation(0)}
    assert read_annotations(labels_path, index) == expected
    added = Annotation(1, "model")
    AnnotationWriter(labels_path, index).replace_annotation(("posts", 2), None, added)
    assert read_annotations(labels_path, index) == expected | {("posts", 2): added}
    saved_text = labels_path.read_text()
    assert ("My labels" in text) == ("My labels" in saved_text and ";b;" in saved_text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\nabsent,1", "line 2: the id 'absent' is not in"),
        ("id,label\np2,1\np2,0", "line 3: 'p2' has another label"),
        ("id,label\np2,maybe", "line 2: write 1, 0 or nothing"),
        ("p2,1\nid,label\np3,1", "line 1 has a label above the header"),
        ('id,label,text\np2,1,"a\np3,0,b', "line 2 runs into the next row"),
        ('id,label,text\np2,1,"a\np3,0,b"', "line 2 runs into the next row"),
        ("id,label\np2,1,posts,model,p3,0,posts,model", "line 2 runs into the next row"),
        ("id,label\n1.79E+18,1", "rounds long numbers"),
        ("id,verdict\np2,1", "needs the columns id and label"),
    ],
)
def test_train_reports_an_invalid_label_file(store_path, labels_path, tmp_path, text, message):
    labels_path.write_text(text)
    with pytest.raises(UserError, match=message):
        unisafe_jax.train(store_path, tmp_path / "run", labels=labels_path)


def test_rows_of_next_csv_keep_their_sampler_under_any_header(index, labels_path):
    labels_path.write_text("id,label,note\np2,0,posts,model,,a caption")
    assert read_annotations(labels_path, index) == {("posts", 2): Annotation(0, "model")}


OPTIONAL_ANNOTATIONS = st.none() | st.builds(
    Annotation, st.sampled_from([0, 1, None]), st.just("model"), st.booleans(), st.integers(0, 99)
)


@given(
    st.lists(st.tuples(st.integers(0, 3), OPTIONAL_ANNOTATIONS, OPTIONAL_ANNOTATIONS), max_size=8)
)
def test_a_write_succeeds_only_if_it_expects_the_current_annotation(tmp_path_factory, index, edits):
    labels_path = tmp_path_factory.mktemp("writer") / "labels.csv"
    writer = AnnotationWriter(labels_path, index)
    current = {}
    for row, expected, replacement in edits:
        key = ("posts", row)
        if expected != current.get(key):
            with pytest.raises(WriteConflictError):
                writer.replace_annotation(key, expected, replacement)
        writer.replace_annotation(key, current.get(key), replacement)
        current[key] = replacement
    remaining = {key: annotation for key, annotation in current.items() if annotation}
    assert read_annotations(labels_path, index) == remaining


def test_with_a_run_mislabelled_posts_rank_first(store_path, labels_path, tmp_path):
    labelled_ids = IDS[2:400] + [post_id for post_id in IDS[400:] if TRUE_LABELS[post_id]]
    labels = {post_id: TRUE_LABELS[post_id] for post_id in labelled_ids} | {"p45": 0, "p1990": 0}
    lines = [f"{post_id},{label}\n" for post_id, label in labels.items()]
    labels_path.write_text("id,label\n" + "".join(lines))
    unisafe_jax.train(store_path, tmp_path / "run", labels=labels_path, **TRAIN_FLAGS)
    records = unisafe_jax.label(store_path, labels_path, run=tmp_path / "run", next=8)
    assert records[0]["id"] == "p1990"
    assert records[0]["remark"].endswith("It is p5.")
    assert "p45" in {record["id"] for record in records}


def append_true_labels(label_by_id):
    rows = csv.DictReader(Path("next.csv").read_text("utf-8-sig").splitlines())
    with Path("labels.csv").open("a") as file:
        file.write("id,label,chosen\n")
        file.writelines(f"{row['id']},{label_by_id[row['id']]},{row['chosen']}\n" for row in rows)


def test_the_moderation_guides_commands_succeed(tmp_path, monkeypatch, memes, tiny_clip):
    """It uses the tiny encoder, and the demo's labels instead of an annotator's."""
    monkeypatch.chdir(tmp_path)
    Path("demo").mkdir()
    Path("demo/memes").symlink_to(memes)
    posts = map(json.loads, (memes / "train.jsonl").read_text().splitlines())
    label_by_id = {post["id"]: post["label"] for post in posts}
    guide = (Path(__file__).parents[2] / "docs/moderation.md").read_text()
    commands = [
        shlex.split(line, comments=True)[1:] for line in re.findall("(?m)^unisafe .*", guide)
    ]
    for name, *flags in commands:
        if name == "export":
            flags.append(f"--encoder={tiny_clip}")
        if name == "serve":  # It would never exit, and takes the same flags as predict.
            name = "predict"
            flags.append("--text=soaked")
        if name == "label" and not any(flag.startswith("--next") for flag in flags):
            flags += ["--next=40", "--out=next.csv", "--overwrite"]
        if name == "train":
            flags += ["--epochs=3", "--seeds=0", "--hidden_width=8", "--learning_rate=0.01"]
        assert run_command(name, *flags) == 0
        if name == "label" and not any(flag.startswith("--run") for flag in flags):
            append_true_labels(label_by_id)
    expected_names = {"export", "label", "train", "report", "predict", "serve"}
    assert {name for name, *_ in commands} == expected_names
    assert "What happens to 10,000 posts" in Path("runs/mine-report/report.html").read_text()
