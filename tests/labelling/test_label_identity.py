"""Labels keep their content and their sampling status when a table is exported again."""

import csv
import json
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import unisafe_jax
from encode.content_index import ContentIndex
from encode.post_finder import create_image_finder
from encode.post_ids import PostIds
from unisafe_jax import UserError
from unisafe_jax.evaluation.comparison import find_shared_rows
from unisafe_jax.labelling.annotation_writer import format_candidate_table
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.store.label_overrides import apply_label_file
from unisafe_jax.store.store import open_store, write_split, write_store_manifest


def write_table(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def export_rows(rows, store_path, format_version=None):
    """Exports without an encoder: the real ids and keys, with random vectors."""
    table = write_table(store_path.with_name("posts.csv"), rows)
    content_index = ContentIndex(table, TableOptions(), 1)
    post_ids = PostIds(content_index, content_index.keys, store_path)
    shutil.rmtree(store_path, ignore_errors=True)
    for name, posts in content_index.splits.items():
        (store_path / name).mkdir(parents=True)
        vectors = np.random.default_rng(0).normal(size=(len(posts), 32))
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        np.save(store_path / name / "text.npy", vectors)
        fields = [{"id": post_ids.get_id(name, row)} for row in range(len(posts))]
        write_split(store_path / name, posts, content_index.keys[name], fields)
    post_ids.write_history(store_path)
    overrides = {"format_version": format_version} if format_version else {}
    write_store_manifest(store_path, content_index.splits, "exported", None, **overrides)
    return store_path


def create_rows(numbers):
    return [{"text": f"post {number}"} for number in numbers]


def add_positional_ids(rows):
    return [{"index": index} | row for index, row in enumerate(rows)]


def read_labels_by_text(store_path, labels_path, random_sample_only=False):
    store = apply_label_file(open_store(store_path), labels_path, random_sample_only)
    splits = [store.open_split(name).drop_unlabelled() for name in store.list_labelled_splits()]
    return {
        record["text"]: int(label)
        for split in splits
        for record, label in zip(split.iter_records(), split.labels, strict=True)
    }


def read_ids(store_path, split="posts"):
    return [record["id"] for record in open_store(store_path).open_split(split).iter_records()]


def label_next_posts(store_path, labels_path, columns=None, **flags):
    """Appends the next candidates to the label file. Those with an odd number are positive."""
    records = unisafe_jax.label(store_path, labels_path, **flags)
    for record in records:
        record["label"] = int(record["text"].split()[-1]) % 2
    with labels_path.open("a", encoding="utf-8", newline="") as file:
        if columns:
            csv.writer(file).writerows([columns, *([r[c] for c in columns] for r in records)])
        else:
            file.write(format_candidate_table(records).decode())
    return records


@pytest.fixture
def labels_path(tmp_path):
    return tmp_path / "labels.csv"


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), min_size=2, max_size=4),
    st.sampled_from([2, 3]),
)
@settings(max_examples=25)
def test_an_id_is_never_reassigned_to_other_content(tables, first_format):
    text_by_id = {}
    with tempfile.TemporaryDirectory() as directory:
        store_path = Path(directory) / "store"
        labels_path = Path(directory) / "labels.csv"
        for export_index, numbers in enumerate(tables):
            rows = create_rows(numbers)
            export_rows(rows, store_path, first_format if export_index == 0 else None)
            ids = read_ids(store_path)
            assert len(set(ids)) == len(ids)
            for post_id, row in zip(ids, rows, strict=True):
                assert text_by_id.setdefault(post_id, row["text"]) == row["text"]
            labels = [{"id": key, "label": int(text[-1]) % 2} for key, text in text_by_id.items()]
            write_table(labels_path, labels)
            expected = {f"post {number}": number % 2 for number in numbers}
            assert read_labels_by_text(store_path, labels_path) == expected


def test_appended_rows_get_their_row_numbers_across_splits(tmp_path):
    rows = [{"text": f"post {n}", "split": ("a", "b")[n % 2]} for n in range(6)]
    store_path = export_rows(rows[:4], tmp_path / "store")
    export_rows(rows, store_path)
    assert (read_ids(store_path, "a"), read_ids(store_path, "b")) == ([*"135"], [*"246"])
    rows[0]["split"] = "b"
    export_rows([{"text": "new", "split": "a"}, *rows], store_path)
    assert (read_ids(store_path, "a"), read_ids(store_path, "b")) == ([*"735"], [*"1246"])


def test_compare_joins_a_renumbered_store_with_a_new_export(tmp_path):
    rows = [{"text": f"post {number}", "label": number % 2} for number in range(4)]
    export_rows(rows[1:], tmp_path / "store")
    paths = [export_rows(rows, tmp_path / name) for name in ("store", "other_store")]
    splits = [open_store(path).open_split("posts") for path in paths]
    assert [indices.tolist() for indices in find_shared_rows(splits)] == [[0, 1, 2, 3]] * 2


def test_export_keeps_typed_labels_on_their_posts(tmp_path, labels_path, memes, tiny_clip):
    images = sorted((memes / "img").iterdir())
    rows = [{"img": images[n // 2], "text": f"post {n}"} for n in range(8)]
    table = tmp_path / "posts.csv"
    store_path = tmp_path / "store"
    unisafe_jax.export(write_table(table, rows[:6]), store_path, encoder=tiny_clip)
    labels_path.write_text("id,label\n1,1\n2,0\n6,1\n")
    unisafe_jax.export(write_table(table, rows[6:] + rows[:6]), store_path, encoder=tiny_clip)
    assert read_ids(store_path) == [*"78123456"]
    unisafe_jax.export(
        write_table(table, rows[:0:-1]), store_path, encoder=tiny_clip, overwrite=True
    )
    assert read_labels_by_text(store_path, labels_path) == {"post 1": 0, "post 5": 1}
    find_sources = create_image_finder(table, TableOptions())
    split = open_store(store_path).open_split("posts")
    assert [find_sources(split, row) for row in range(7)] == [[r["img"]] for r in rows[:0:-1]]


@pytest.mark.parametrize("transform", [list, add_positional_ids])
@pytest.mark.parametrize("second_store", ["store", "other_store"])
def test_hashed_labels_follow_their_content(tmp_path, labels_path, transform, second_store):
    store_path = export_rows(transform(create_rows(range(40))), tmp_path / "store")
    records = label_next_posts(store_path, labels_path, next=20)
    store_path = export_rows(transform(create_rows(range(44, -1, -1))), tmp_path / second_store)
    assert read_labels_by_text(store_path, labels_path) == {r["text"]: r["label"] for r in records}


def test_a_typed_label_of_a_shifted_id_needs_a_version(tmp_path, labels_path, caplog):
    store_path = export_rows(add_positional_ids(create_rows([1, 2])), tmp_path / "store", 2)
    export_rows(add_positional_ids(create_rows([3, 1, 2])), store_path)
    assert "The content of 2 ids has changed" in caplog.text
    labels_path.write_text("id,label\n0,1\n")
    with pytest.raises(UserError, match=r"line 2: the content of the id '0' has changed.*write v1"):
        read_labels_by_text(store_path, labels_path)
    labels_path.write_text("id,label,content_hash\n0,1,v1\n0,0,v2\n")
    assert read_labels_by_text(store_path, labels_path) == {"post 1": 1, "post 3": 0}
    export_rows(add_positional_ids(create_rows([4, 3, 1, 2])), store_path)
    assert read_labels_by_text(store_path, labels_path) == {"post 1": 1, "post 3": 0}


def test_the_label_of_an_edited_post_is_ignored_and_reported(tmp_path, labels_path, caplog):
    rows = [{"id": "a", "text": "first"}, {"id": "b", "text": "second"}]
    store_path = export_rows(rows, tmp_path / "store")
    export_rows([rows[0], {"id": "b", "text": "edited"}], store_path)
    labels_path.write_text("id,label\na,0\nb,1\n")
    assert read_labels_by_text(store_path, labels_path) == {"first": 0}
    assert "write v2" in caplog.text
    assert "line 3: 'b'" in caplog.text
    labels_path.write_text("id,label,content_hash\nb,1,v2\n")
    assert read_labels_by_text(store_path, labels_path) == {"edited": 1}


@pytest.mark.parametrize(("format_version", "warns"), [(2, False), (3, True)])
def test_unverifiable_row_numbers_are_reported(
    tmp_path, labels_path, caplog, format_version, warns
):
    store_path = export_rows(create_rows(range(3)), tmp_path / "store", format_version)
    labels_path.write_text("id,label,split,chosen,checked\n2,1,posts,model,\n")
    assert read_labels_by_text(store_path, labels_path) == {"post 1": 1}
    assert ("by row number alone" in caplog.text) == warns


def test_an_unreadable_image_is_not_a_content_change(tmp_path, labels_path):
    rows = [{"id": name, "img": f"{name}.png", "text": f"post {name}"} for name in "12"]
    (tmp_path / "1.png").write_bytes(b"first")
    store_path = export_rows(rows, tmp_path / "store")
    label_next_posts(store_path, labels_path, next=2)
    (tmp_path / "1.png").rename(tmp_path / "2.png")
    export_rows(rows, store_path)
    assert read_labels_by_text(store_path, labels_path) == {"post 1": 1, "post 2": 0}


@pytest.mark.parametrize("columns", [None, ("id", "label", "chosen")])
@pytest.mark.parametrize("first_format", [2, 3])
def test_adding_posts_does_not_change_the_random_sample(
    tmp_path, labels_path, columns, first_format
):
    store_path = export_rows(create_rows(range(200)), tmp_path / "store", first_format)
    label_next_posts(store_path, labels_path, columns, next=40)
    label_next_posts(store_path, labels_path, columns, next=80, random_share=1)
    sample = read_labels_by_text(store_path, labels_path, random_sample_only=True)
    assert 84 < len(sample) < 120  # The draw has passed some of the model's posts.
    export_rows(create_rows(range(999, -1, -1)), store_path)
    assert read_labels_by_text(store_path, labels_path, random_sample_only=True) == sample

    # The model's choices among the new posts stay out of the sample.
    records = label_next_posts(store_path, labels_path, columns, next=50, random_share=0)
    assert {record["chosen"] for record in records} == {"model"}
    assert read_labels_by_text(store_path, labels_path, random_sample_only=True) == sample
    if not columns:
        other_store = export_rows(create_rows(range(1200)), tmp_path / "other_store")
        assert read_labels_by_text(other_store, labels_path, random_sample_only=True) == sample


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(0, 60))
def test_format_2_labels_keep_their_status(seed, drawn_count, model_count):
    # The draw and the rule of format 2.
    order = np.random.default_rng(0).permutation(120)
    ranks = np.argsort(order) / 120
    rng = np.random.default_rng(seed)
    model_rows = rng.choice(120, model_count, replace=False).tolist()
    draw_order = order if seed % 4 else rng.permutation(120)
    drawn_rows = [row for row in draw_order.tolist() if row not in model_rows][:drawn_count]
    cutoff = ranks[drawn_rows].max()
    if round(cutoff * 120) > 2 * (drawn_count + model_count):
        cutoff = 0
    expected = {f"post {row}" for row in drawn_rows + [r for r in model_rows if ranks[r] < cutoff]}
    labels = [{"id": row + 1, "label": 0, "chosen": "random"} for row in drawn_rows]
    labels += [{"id": row + 1, "label": 1, "chosen": "model"} for row in model_rows]
    with tempfile.TemporaryDirectory() as directory:
        labels_path = write_table(Path(directory) / "labels.csv", labels)
        store_path = export_rows(create_rows(range(120)), Path(directory) / "store", 2)
        assert (
            set(read_labels_by_text(store_path, labels_path, random_sample_only=True)) == expected
        )
        export_rows(create_rows(range(299, -1, -1)), store_path)
        assert (
            set(read_labels_by_text(store_path, labels_path, random_sample_only=True)) == expected
        )
        # Remove half of the posts, then restore them.
        export_rows(create_rows(range(60, 300)), store_path)
        export_rows(create_rows(range(300)), store_path)
        assert (
            set(read_labels_by_text(store_path, labels_path, random_sample_only=True)) == expected
        )


def test_reported_posts_train_and_are_not_sampled(tmp_path, labels_path):
    store_path = export_rows(create_rows(range(100)), tmp_path / "store")
    records = label_next_posts(store_path, labels_path, next=30, random_share=1)
    sample = {record["text"]: record["label"] for record in records}
    reported = [n for n in range(1, 100, 2) if f"post {n}" not in sample][:10]
    with labels_path.open("a") as file:
        file.writelines(f"{number + 1},1\n" for number in reported)
    assert len(read_labels_by_text(store_path, labels_path)) == 40
    split = apply_label_file(open_store(store_path), labels_path).open_split("posts")
    assert split.is_model_selected.sum() == 10
    assert read_labels_by_text(store_path, labels_path, random_sample_only=True) == sample

    # The draw does not skip them, so a complete draw has the true base rate.
    label_next_posts(store_path, labels_path, next=100, random_share=1)
    sample = read_labels_by_text(store_path, labels_path, random_sample_only=True)
    assert sample == {f"post {number}": number % 2 for number in range(100)}


def test_labels_without_chosen_are_a_random_sample_in_a_separate_file_or_a_test_split(
    tmp_path, labels_path, caplog
):
    rows = [{"text": f"post {n}", "split": ("posts", "test")[n // 2]} for n in range(4)]
    store_path = export_rows(rows, tmp_path / "store")
    labels_path.write_text("id,label\n1,1\n")
    with caplog.at_level(logging.WARNING):
        assert read_labels_by_text(store_path, labels_path, random_sample_only=True) == {
            "post 0": 1
        }
    assert "count as a random sample" in caplog.text
    labels_path.write_text("id,label,chosen\n1,1,\n2,0,random\n3,1,\n")
    sample = read_labels_by_text(store_path, labels_path, random_sample_only=True)
    assert sample == {"post 1": 0, "post 2": 1}


def test_format_2_fixture_keeps_labels_and_sample_when_its_table_changes(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures/format2"
    expected_by_file = json.loads((fixtures / "expected.json").read_text())["labels"]
    expected = expected_by_file["without_ids/labels.csv"]
    directory = shutil.copytree(fixtures / "without_ids", tmp_path / "copy")
    store_path = directory / "store"
    labels_path = directory / "labels.csv"
    rows = list(csv.DictReader((directory / "posts.csv").read_text().splitlines()))
    for added_count in (0, 5, 100):
        if added_count:
            export_rows(create_rows(range(added_count)) + rows[::-1], store_path)
        assert read_labels_by_text(store_path, labels_path) == expected["by_caption"]
        split = apply_label_file(open_store(store_path), labels_path).open_split("posts")
        selected_ids = {
            split.read_record(row)["id"] for row in np.flatnonzero(split.is_model_selected)
        }
        assert selected_ids == set(expected["not_random_ids"])
