"""Property tests: posts round-trip through every format, and bad input raises only UserError."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from unisafe_jax.errors import UserError
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import InMemoryTable
from unisafe_jax.posts.reader import read_splits


def write_with_csv_module(frame, path, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([frame.columns, *frame.fillna("").values.tolist()])


WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "b.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", index=False, encoding="utf-16"),
    "c.tsv": lambda frame, path: write_with_csv_module(frame, path, delimiter="\t"),
    "d.csv": lambda frame, path: write_with_csv_module(frame, path, quoting=csv.QUOTE_ALL),
    "e.json": lambda frame, path: frame.to_json(path),
    "f.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "g.parquet": lambda frame, path: pq.write_table(pa.Table.from_pandas(frame), path),
    "h.xlsx": lambda frame, path: frame.to_excel(path),
}
CAPTIONS = st.text(st.sampled_from(list("ab é#\"',;|\t\n\\🙂\u2028[]{}")), max_size=12)


@given(
    st.lists(st.tuples(CAPTIONS, st.sampled_from(["0", "1", None])), min_size=1, max_size=5),
    st.sampled_from([*WRITERS, "memory"]),
    st.permutations(["id", "text", "label"]),
)
def test_posts_round_trip_through_every_format(tmp_path_factory, rows, file_name, column_order):
    records = [(f"0{index}", text, label) for index, (text, label) in enumerate(rows)]
    frame = pd.DataFrame(records, columns=["id", "text", "label"], dtype=object)[column_order]
    if file_name == "memory":
        data = InMemoryTable(frame)
    else:
        data = tmp_path_factory.mktemp("random") / file_name
        WRITERS[file_name](frame, data)
    (posts,) = read_splits(data, TableOptions()).values()
    expected = [(key, text.strip() or None, label and int(label)) for key, text, label in records]
    assert [(post.id, post.text, post.label) for post in posts] == expected


COLUMN_KEYS = ["id", "text", "img", "images", "label"]
STRUCTURE_KEYS = ["data", "columns", "annotations", "result", "train", "bytes", "path"]
JSON_KEYS = st.sampled_from(COLUMN_KEYS + STRUCTURE_KEYS)
JSON_STRINGS = st.sampled_from(["", "a b", "1.png", "[1,", "['a' 'b']", "0.5"])
JSON_VALUES = st.recursive(
    st.none() | st.integers(-1, 2) | JSON_STRINGS,
    lambda child: st.lists(child, max_size=3) | st.dictionaries(JSON_KEYS, child, max_size=4),
    max_leaves=12,
)


@given(JSON_VALUES, st.text("id,text\n\"\t;[]'1a\0", max_size=30))
def test_any_document_yields_posts_or_raises_user_error(tmp_path_factory, document, csv_body):
    directory = tmp_path_factory.mktemp("fuzzed")
    files = {"a.json": json.dumps(document), "a.csv": "img,text,label\n" + csv_body}
    for name, content in files.items():
        (directory / name).write_text(content)
        try:
            splits = read_splits(directory / name, TableOptions())
        except UserError as error:
            assert name in str(error)
        else:
            assert all(post.id for posts in splits.values() for post in posts)
