"""Tables as the common libraries and services write them."""

import bz2
import gzip
import io
import json
import lzma
import tarfile
import tracemalloc
import zipfile
from compression import zstd

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_helpers import (
    CSV,
    IMAGE_FILES,
    IMAGES,
    LABELS,
    RECORDS,
    TEXTS,
    encode_jsonl,
    read_dataset,
)

from unisafe_jax.errors import UserError
from unisafe_jax.posts import table_io
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import InMemoryTable
from unisafe_jax.posts.reader import read_splits

LABEL_WORDS = ("not hateful", "hateful")
SHEET_ROWS = [list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]
RECORDS_WITH_IMAGES = [record | {"img": f"{index}.png"} for index, record in enumerate(RECORDS)]
# The class order is the reverse of ours, so the indices must be decoded through the names.
HUB_FEATURES = {"label": {"_type": "ClassLabel", "names": ["hateful", "not_hateful"]}}
HUB_RECORDS = [
    {"photo": {"bytes": image, "path": None}, "text": text.encode(), "label": 1 - label}
    for image, text, label in zip(IMAGES, TEXTS, LABELS, strict=True)
]


def read_image_bytes(post):
    return [
        source if isinstance(source, bytes) else source.read_bytes()
        for source in post.image_sources
    ]


def encode_parquet(records, features=None):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records).replace_schema_metadata(metadata), buffer)
    return buffer.getvalue()


def encode_tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def encode_zip(content, names=("train.csv",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


def encode_workbook(**rows_by_title):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in rows_by_title.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def encode_webdataset(indices):
    files = []
    for index in indices:
        metadata = {"label": LABELS[index], "image": "elsewhere.png"}
        files.append((f"{index}.png", IMAGES[index]))
        files.append((f"{index}.txt", TEXTS[index].encode()))
        files.append((f"{index}.json", json.dumps(metadata).encode()))
    return encode_tar(files)


def create_votes(record):
    """Returns three votes, of which the first disagrees with the record's label."""
    label = record["label"]
    return [1 - label, label, label]


def create_annotation(choice):
    return {"result": [{"from_name": "label", "value": {"choices": [choice]}}]}


def create_label_studio_task(record):
    annotations = [create_annotation(LABEL_WORDS[vote]) for vote in create_votes(record)]
    annotations.append({"was_cancelled": True} | create_annotation("?"))
    data = {"split": "train", "text": record["text"]}
    return {"id": record["id"], "data": data, "annotations": annotations}


LAYOUTS_WITHOUT_IMAGES = {
    **{
        f"json-{orient}": {"train.json": pd.DataFrame(RECORDS).to_json(orient=orient)}
        for orient in ("columns", "records", "index", "split", "table")
    },
    "json-lists": {"train.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list"), indent=1)},
    "json-wrapped": {"train.json": json.dumps({"version": 1, "posts": RECORDS})},
    "json-by-split": {"train_and_nothing.json": json.dumps({"train": RECORDS})},
    "votes": {
        "train.jsonl": encode_jsonl(record | {"label": create_votes(record)} for record in RECORDS)
    },
    "fractions": {"train.csv": "text;label\nso bright;0,49\nsoaked, again;50%\nwarm;1e-05\nwet;.9"},
    "label-studio": {
        "project-1-at-2027.json": json.dumps(list(map(create_label_studio_task, RECORDS)))
    },
    "label-studio-csv": {
        "train.csv": pd.DataFrame(
            record | {"annotation_id": 1, "label": LABEL_WORDS[vote]}
            for record in RECORDS
            for vote in create_votes(record)
        ).to_csv()
    },
    "gz": {"train.csv.gz": gzip.compress(CSV)},
    "bz2": {"train.csv.bz2": bz2.compress(CSV)},
    "xz": {"train.csv.xz": lzma.compress(CSV)},
    "zst": {"train.jsonl.zst": zstd.compress(encode_jsonl(RECORDS).encode())},
    "zip": {"train.csv.zip": encode_zip(CSV)},
    "beside-archives": {"train.csv": CSV, "train.csv.gz": b"", "notes.xlsx": b"", "img.tar": b""},
    "xlsx": {
        "train.xlsx": encode_workbook(
            notes=[["Read me"]], posts=[["Title"], [], *SHEET_ROWS, [None, " "]]
        )
    },
    "xlsx-by-split": {"all.xlsx": encode_workbook(Training=SHEET_ROWS, Test=SHEET_ROWS[:2])},
    "spark": {
        "train/part-00000-1f.json": encode_jsonl(RECORDS[:1]),
        "train/part-00001-1f.json": "",
        "train/part-00002-1f.json": encode_jsonl(RECORDS[1:]),
        "train/_SUCCESS": "",
    },
    "spark-csv": {
        "train/part-00000.csv": CSV.replace(b"p0", b'"p \\"0\\""'),
        "train/_temporary/part-00001.csv": CSV,
    },
    "unfilled-alias": {
        "train.jsonl": encode_jsonl(
            record | {"images": 3, "img": "", "caption": "x"} for record in RECORDS
        )
    },
    "spark-partitions": {
        f"train.parquet/label={label}/part-0.snappy.parquet": encode_parquet(
            [{"text": text} for text in TEXTS[label::2]]
        )
        for label in (0, 1)
    },
}
LAYOUTS_WITH_IMAGES = {
    "hub": {
        "data/train-00000-of-00002.parquet": encode_parquet(HUB_RECORDS[:2], HUB_FEATURES),
        "data/train-00001-of-00002.parquet": encode_parquet(HUB_RECORDS[2:], HUB_FEATURES),
    },
    "imagefolder": {
        "train/metadata.jsonl": encode_jsonl(
            record | {"file_name": f"{index}.png"} for index, record in enumerate(RECORDS)
        ),
        **{f"train/{name}": content for name, content in IMAGE_FILES.items()},
    },
    "webdataset": {
        "train-0.tar": encode_webdataset([0]),
        "train-1.tar": encode_webdataset([1, 2, 3]),
    },
    "class-directories": {
        f"{LABEL_WORDS[label]}/{index}.{extension}": content
        for index, label in enumerate(LABELS)
        for extension, content in (("png", IMAGES[index]), ("txt", TEXTS[index]))
    },
    "mixed-keys": {
        "train.jsonl": encode_jsonl(
            [
                RECORDS[0] | {"img": "0.png"},
                RECORDS[1] | {"image": "1.png"},
                RECORDS[2] | {"images": ["2.png"]},
                RECORDS[3] | {"img": "3.png"},
            ]
        ),
        **IMAGE_FILES,
    },
    "uploads": {
        "train.csv": pd.DataFrame(
            record | {"img": f"/data/upload/3/{record['img']}"} for record in RECORDS_WITH_IMAGES
        ).to_csv(),
        **{f"images/{name}": content for name, content in IMAGE_FILES.items()},
    },
}
LAYOUTS = LAYOUTS_WITHOUT_IMAGES | LAYOUTS_WITH_IMAGES


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_yields_the_same_posts(tmp_path, layout):
    splits = read_dataset(tmp_path, LAYOUTS[layout])
    assert set(splits) == ({"train", "test"} if layout == "xlsx-by-split" else {"train"})
    posts = sorted(splits["train"], key=lambda post: TEXTS.index(post.text))
    assert [(post.text, post.label) for post in posts] == list(zip(TEXTS, LABELS, strict=True))
    expected_images = [[image] if layout in LAYOUTS_WITH_IMAGES else [] for image in IMAGES]
    assert list(map(read_image_bytes, posts)) == expected_images


def test_image_column_first_filled_in_a_late_row_is_detected(tmp_path):
    rows = [{"text": "a"}] * 300 + [{"text": "b", "attachment": "1.png"}]
    posts = read_dataset(tmp_path, IMAGE_FILES | {"a.jsonl": encode_jsonl(rows)})["a"]
    assert read_image_bytes(posts[300]) == [IMAGES[1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train-00000-of-00002.parquet": encode_parquet(RECORDS)}, "one of 2 shards"),
        ({"train.parquet": encode_parquet(RECORDS)[:-9]}, "cannot be read as Parquet"),
        (
            {"train.parquet": encode_parquet([{"text": "é".encode("cp1252")}])},
            "row 1: the text is not UTF-8",
        ),
        ({"train.csv.gz": gzip.compress(CSV)[:-9]}, "cannot be read as a compressed table"),
        ({"train.csv.gz": gzip.compress(bytes(10**7))}, "expands past the limit"),
        ({"train.csv.zip": encode_zip(CSV, ("a.csv", "b.csv"))}, "holds 2 files"),
        ({"train.xlsx": encode_zip(bytes(10**7))}, "expands past the limit"),
        (
            {"train.xlsx": encode_workbook(first=SHEET_ROWS, second=SHEET_ROWS)},
            "sheets first, second",
        ),
        ({"train.tar": encode_tar([("../0.png", IMAGES[0])])}, "leads outside"),
        ({"train.tar": encode_tar([("/0.png", IMAGES[0])])}, "leads outside"),
        ({"a.tar": encode_tar([("train/hateful/0.png", IMAGES[0])])}, "Extract it"),
        ({"a.xlsx": encode_workbook(train=SHEET_ROWS, test=[["key", "post"]])}, "no header.*test"),
        ({"a.parquet": encode_parquet([{"text": "a" * 10**5}] * 300)}, "expands past the limit"),
        ({"a.csv": 'text,label\na,"[0.9, 0.1]"'}, "unknown labels"),
        ({"a.csv": 'text,label\na,"[true, false]"\nb,"[0, 0]"'}, "one-hot"),
        ({"train.tar": encode_tar([("train.csv", CSV)])}, "Extract it"),
        ({"train.tar": encode_webdataset([0, 1])[:3072]}, "truncated"),
        ({"train.json": '{"a": {"text": "b"}, "a": {"text": "c"}}'}, "'a' repeats"),
        (
            {"posts.json": json.dumps(RECORDS_WITH_IMAGES), **IMAGE_FILES},
            "posts.json may be the table of posts",
        ),
        ({"train.csv": 'id,text,label\np0,"a,0\np1,6",1\np2,b,0'}, "lines 2 to 3 each look like"),
        (
            {"train.jsonl": encode_jsonl([{"text": "a", "label": ["hateful", "ok", "ok"]}])},
            "'ok' at line 1",
        ),
    ],
)
def test_invalid_or_ambiguous_file_raises_short_error(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr(table_io, "SAFE_EXPANDED_BYTES", 10**5)
    with pytest.raises(UserError, match=message) as error:
        read_dataset(tmp_path, files)
    assert len(str(error.value)) < 600


def test_corrupt_images_and_formula_like_captions_are_preserved(tmp_path):
    files = {
        "a.tar": encode_tar([("0.png", b""), ("1.png", b"<html>")]),
        "b.xlsx": encode_workbook(posts=[["text"], ["=) sunny"]]),
    }
    splits = read_dataset(tmp_path, files)
    assert list(map(read_image_bytes, splits["a"])) == [[b""], [b"<html>"]]
    assert splits["b"][0].text == "=) sunny"


def test_data_frame_index_provides_ids_and_splits(tmp_path):
    frame = pd.DataFrame(RECORDS).assign(id=[7, 5, 9, 8]).set_index("id")
    files = {
        "train.json": frame.to_json(orient="split"),
        "dev.json": frame.to_json(orient="columns"),
    }
    multi_index_table = InMemoryTable(pd.concat({"test": frame}, names=["split"]))
    splits = read_dataset(tmp_path, files) | read_splits(multi_index_table, TableOptions())
    ids = {name: [post.id for post in posts] for name, posts in splits.items()}
    assert ids == {name: ["7", "5", "9", "8"] for name in ("train", "dev", "test")}


def test_peak_memory_is_bounded_with_many_keys_or_inline_images(tmp_path):
    rng = np.random.default_rng(0)
    records = ({"text": "a", f"k{index}": index} for index in range(3000))
    (tmp_path / "dev.jsonl").write_text(encode_jsonl(records))
    images = ((f"{index}.png", b"\0" + rng.bytes(10**5)) for index in range(300))
    (tmp_path / "test.tar").write_bytes(encode_tar(images))
    tracemalloc.start()
    sizes = [len(*read_dataset(path).values()) for path in sorted(tmp_path.iterdir())]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sizes == [3000, 300]
    assert peak_bytes < 15e6
