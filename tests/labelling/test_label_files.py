"""Label files survive spreadsheets and concurrent writers."""

import codecs
import csv
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import unisafe_jax
from unisafe_jax import UserError
from unisafe_jax.files.atomic_output import write_output_file
from unisafe_jax.labelling.annotation_writer import (
    AnnotationWriter,
    format_candidate_table,
    format_id_cell,
)
from unisafe_jax.posts.spool import Spool
from unisafe_jax.store.annotations import Annotation, read_annotations
from unisafe_jax.store.post_index import PostIdIndex
from unisafe_jax.store.store import open_store

ALTERED_IDS = ["123456789012", "123456789012345", "1" * 19, "1E5", "1-2", "2024-01-05", "MAR1"]
ALTERED_IDS += ["1.50", "12:30", "TRUE", "5%", "=1+1", "'a"]
IDS = ["0", "007", "7", "042", "p2", "q", "'q", *ALTERED_IDS]
CAPTIONS = ["día\nyes,1", 'a "b"\r\nid,label\nc', "x\na,b,c,model,d", "model"]


@pytest.fixture(scope="module")
def store_path(tmp_path_factory):
    split_directory = tmp_path_factory.mktemp("spreadsheet") / "store/posts"
    split_directory.mkdir(parents=True)
    np.save(split_directory / "text.npy", np.eye(len(IDS)))
    records = (
        {"id": post_id, "text": CAPTIONS[row % len(CAPTIONS)], "columns": {}}
        for row, post_id in enumerate(IDS)
    )
    (split_directory / "posts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return split_directory.parent


@pytest.fixture(scope="module")
def index(store_path):
    return PostIdIndex(open_store(store_path))


def read_labels_by_id(path, index):
    return {
        index.get_id(key): annotation.label
        for key, annotation in read_annotations(path, index).items()
    }


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("p2,0\n,1", "line 3: the id is empty"),
        ("7,1", "line 2: the id '7' may be any of '007', '7'"),
        ("7.0,1", "line 2: the id '7.0' may be any of '007', '7'"),
        ("p2,1,,,,,,,abc", "line 2: the content_hash 'abc' is neither"),
        ("p2,1,,,,,,,,1.5", "line 2: the random_rank '1.5' is not"),
    ],
)
def test_an_invalid_row_is_refused(tmp_path, index, rows, message):
    (tmp_path / "labels.csv").write_text(f"id,label\n{rows}")
    with pytest.raises(UserError, match=message):
        read_annotations(tmp_path / "labels.csv", index)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("'7,1", {"7": 1}),
        ('p2, 1, posts, model, , "a\nb", , ', {"p2": 1}),
        ("007,1\n7,0", {"007": 1, "7": 0}),
        ("42,1\n0,0", {"042": 1, "0": 0}),
        ('p2,1,posts,model,,"yes\nno,1",,', {"p2": 1}),
    ],
)
def test_an_unambiguous_row_is_resolved(tmp_path, index, rows, expected):
    (tmp_path / "labels.csv").write_text(f"id,label\n{rows}")
    assert read_labels_by_id(tmp_path / "labels.csv", index) == expected


def test_only_ids_that_a_spreadsheet_would_alter_are_escaped():
    assert [format_id_cell(post_id) for post_id in ALTERED_IDS] == [f"'{i}" for i in ALTERED_IDS]
    plain_ids = ["7", "00001", "12345678901", "p2", "e5", "img/1.png", "decoy1"]
    assert [format_id_cell(post_id) for post_id in plain_ids] == plain_ids


@pytest.mark.parametrize("header", [None, "id,label", "id,label,split,chosen,checked,note"])
def test_next_csv_survives_a_spreadsheet(tmp_path, store_path, index, header):
    labels_path = tmp_path / "labels.csv"
    next_path = tmp_path / "next.csv"
    records = unisafe_jax.label(store_path, labels_path, next=len(IDS), out=next_path)
    assert next_path.read_bytes().startswith(codecs.BOM_UTF8)
    rows = list(csv.reader(io.StringIO(next_path.read_bytes().decode("utf-8-sig"), newline="")))
    expected = {}
    for number, (row, record) in enumerate(zip(rows[1:], records, strict=True)):
        row[1] = expected[record["id"]] = number % 2
        row[0] = row[0].removeprefix("'")
        if re.fullmatch(r"[\d.E]+", row[0]):
            row[0] = f"{float(row[0]):G}"
    with labels_path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([header.split(",") if header else rows[0], *rows[1:]])
    assert read_labels_by_id(labels_path, index) == expected
    annotations = read_annotations(labels_path, index)
    AnnotationWriter(labels_path, index).replace_annotation(
        ("posts", 2), annotations["posts", 2], Annotation(1, "model")
    )
    assert read_annotations(labels_path, index) == annotations | {
        ("posts", 2): Annotation(1, "model")
    }


@given(st.lists(st.sampled_from(["\n", "\r", ",", '"', "1", "id", "label", "model", ";", "é"])))
def test_any_caption_round_trips(tmp_path_factory, store_path, index, tokens):
    labels_path = tmp_path_factory.mktemp("captions") / "labels.csv"
    records = unisafe_jax.label(store_path, labels_path, next=2)
    labelled_records = [record | {"label": 1, "text": "".join(tokens)} for record in records]
    labels_path.write_bytes(format_candidate_table(labelled_records))
    assert read_labels_by_id(labels_path, index) == {record["id"]: 1 for record in records}


def test_an_unmatched_quote_that_joins_hashed_rows_is_refused(tmp_path, index):
    first, second = (index.get_content_hash(("posts", row)) for row in (0, 4))
    rows = f'0,1,posts,,,"a,,,{first},1\np2,0,posts,,,b",,,{second},2\n'
    (tmp_path / "labels.csv").write_text(f"id,label\n{rows}")
    with pytest.raises(UserError, match="line 2 runs into the next row"):
        read_annotations(tmp_path / "labels.csv", index)


def test_concurrent_writers_lose_no_label(tmp_path, index):
    def write_label(row):
        AnnotationWriter(tmp_path / "labels.csv", index).replace_annotation(
            ("posts", row), None, Annotation(1)
        )

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(write_label, range(len(IDS))))
    assert read_labels_by_id(tmp_path / "labels.csv", index) == dict.fromkeys(IDS, 1)


def test_a_writer_stops_waiting_after_the_timeout(tmp_path):
    with (
        write_output_file(tmp_path / "labels.csv", True, []),
        pytest.raises(UserError, match=r"after 0\.01 seconds"),
        write_output_file(tmp_path / "labels.csv", True, [], lock_timeout=0.01),
    ):
        pass


def test_threads_can_share_a_spool():
    spool = Spool()
    values = [bytes([number]) * 20_000 for number in range(50)]
    with ThreadPoolExecutor(4) as executor:
        indices = list(executor.map(spool.append, values))
        assert list(executor.map(spool.__getitem__, indices * 40)) == values * 40
