import csv
import io
import json
import os
import threading

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_helpers import read_dataset, write_files

from unisafe_jax.errors import UserError

CSV = 'id,img,text,label\n007,a.png,"sun, again",0\n010,b.png,NA,1\n011,,null,1\n012,d.png,,0\n'
EXPECTED = [
    ("007", "a.png", "sun, again", 0),
    ("010", "b.png", "NA", 1),
    ("011", None, "null", 1),
    ("012", "d.png", None, 0),
]


def read_table(directory, content, name="posts.csv", **options):
    write_files(directory, {name: content})
    (posts,) = read_dataset(directory / name, **options).values()
    return posts


def summarize_posts(posts):
    return [
        (post.id, post.images[0].name if post.images else None, post.text, post.label)
        for post in posts
    ]


def encode_csv(rows, delimiter, quoting=csv.QUOTE_MINIMAL):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(rows)
    return buffer.getvalue()


ROWS = list(csv.reader(CSV.splitlines()))


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.encode("utf-16"),
        *(encode_csv(ROWS, delimiter) for delimiter in ";\t|"),
        encode_csv(ROWS, ",", csv.QUOTE_ALL),
        "My posts, by id\n\n" + CSV,
        "sep=,\n" + CSV,
        CSV.replace("id,img,text,label", " ID ,Image Name,Caption, Label"),
        CSV.replace("\n", "\n\n,,,\n  \n"),
        CSV.replace("\n", ",,\n"),
        CSV.replace(",1\n", ",1.0\n").replace(",0\n", ", 0 \n"),
        CSV.replace(",1\n", ",1.00E+00\n"),
        CSV.replace(",1\n", ",TRUE\n").replace(",0\n", ",False\n"),
        CSV.replace(",1\n", ",Hate\n").replace(",0\n", ",No Hate\n"),
        CSV.replace("a.png", "img\\a.png"),
    ],
)
def test_csv_variants_yield_the_same_posts(tmp_path, content):
    assert summarize_posts(read_table(tmp_path, content)) == EXPECTED


def test_json_lines_and_parquet_agree_with_csv(tmp_path):
    records = [dict(zip(ROWS[0], row, strict=True)) for row in EXPECTED]
    lines = "\n".join(map(json.dumps, records))
    assert summarize_posts(read_table(tmp_path, lines, "posts.jsonl")) == EXPECTED
    assert (
        summarize_posts(read_table(tmp_path, json.dumps(records, indent=1), "posts.json"))
        == EXPECTED
    )
    pd.DataFrame(records).assign(seen=pd.Timestamp(0, tz="UTC")).to_parquet(tmp_path / "a.parquet")
    content = (tmp_path / "a.parquet").read_bytes()
    assert summarize_posts(read_table(tmp_path, content, "[a].parquet")) == EXPECTED


def test_integer_ids_keep_every_digit(tmp_path):
    (post,) = read_table(tmp_path, '{"id": 12345678901234567890123, "text": 1.50}', "a.jsonl")
    assert (post.id, post.text, post.label) == ("12345678901234567890123", "1.50", None)


CAPTIONS = st.text(st.sampled_from(list("ab é#\"',;|\t\n\\🙂\u2028")), max_size=12)


@given(st.lists(CAPTIONS, min_size=1, max_size=6), st.sampled_from(",;|\t"), st.booleans())
def test_caption_and_line_number_round_trip(tmp_path_factory, texts, delimiter, quote_all):
    rows = [["text", "id"], *([text, f"#{index}"] for index, text in enumerate(texts))]
    content = encode_csv(rows, delimiter, csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    posts = read_table(tmp_path_factory.mktemp("table"), content)
    assert [post.text for post in posts] == [text.strip() or None for text in texts]
    line_numbers = [2 + index + "".join(texts[:index]).count("\n") for index in range(len(texts))]
    assert [int(post.origin.split()[-1]) for post in posts] == line_numbers


def test_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    texts = ['"so it begins', "middle", 'and ends"']
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [post.text for post in read_table(tmp_path, content, "a.tsv")] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text,label\n1,"two\nlines",0\n2,b,maybe\n', "'maybe' at line 4"),
        ("id,text,label\n1,a,0\n\n1,b,1\n", "line 4: '1', first at line 2"),
        ('id,text,label\n1,"a\nb",0\n2,b\n', "line 4: missing columns in '2,b'"),
        ("id,text,label\n1,a,0\n2,b,c,1\n", "line 3: too many columns"),
        ('id,text,label\n1,a,0\n2,"b,1\n3,c,0\n', "line 3: a quote is never closed"),
        ("id,text,label\n1,a,1\n2,b,-1\n", "--negative_labels=-1"),
        ("id,text,label\n,a,0\n", "line 2: the id is empty"),
        ("id,text,text\n1,a,b\n", "header repeats text"),
        ("id,caption,sentence\n1,a,b\n", "--text_column"),
        ("id,img,body\n1,a.png,some words here\n", "--text_column=body"),
        ("id,text,split\n1,a,../up\n", "cannot name a split"),
        ("id,text,split,harm\n1,a,train,1\n", "--label_column from harm"),
        ("1,a.png,words,0\n", "no header"),
        ("id,text\n", "no rows"),
        ("id,text\n1,a\n2,x|id|text|label\n3,b|c|d|e\n", "line 1 looks like a post or a header"),
        ('id,text,label\n1,"so,0\n2,b,1\n3,five",1\n', "lines 2 to 4 each look like a row"),
        ("1,a,0\nid,text,label\n2,b,1\n", "line 1 looks like a post"),
        ('text,label\na,"[0, 1]"\n', "one-hot"),
        ("img,content\na.png,今天天气很好\n", "--text_column=content"),
        ("id,text\n1,café\n".encode("cp1252"), "line 2: not utf-8 text.*--encoding"),
        pytest.param("id,text\n1," + "x" * 1_000_001, "line 2: past the limit", id="long"),
    ],
)
def test_invalid_table_error_names_the_line_and_the_value(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read_table(tmp_path, content)


def test_json_record_with_empty_text_is_a_post(tmp_path):
    posts = read_table(tmp_path, '{"text": "a"}\n{"text": ""}\n{"text": "c"}', "a.jsonl")
    assert [(post.id, post.text) for post in posts] == [("1", "a"), ("2", None), ("3", "c")]


def test_byte_order_mark_overrides_the_encoding_flag(tmp_path):
    assert summarize_posts(read_table(tmp_path, "\ufeff" + CSV, encoding="cp1252")) == EXPECTED


def test_error_lists_every_malformed_json_line(tmp_path):
    with pytest.raises(UserError, match=r"(?s)line 2: .*line 4: "):
        read_table(tmp_path, '{"text": "a"}\n{"text": \n\n{text}\n', "a.jsonl")


def test_flags_select_columns_labels_and_encoding(tmp_path):
    content = "key,Body Text,verdict\n1,café,Keep\n2,b,remove\n".encode("cp1252")
    options = {"id_column": "key", "text_column": "body text", "label_column": "Verdict"}
    options |= {"positive_labels": ["Remove"], "negative_labels": ["keep"], "encoding": "cp1252"}
    assert summarize_posts(read_table(tmp_path, content, **options)) == [
        ("1", None, "café", 0),
        ("2", None, "b", 1),
    ]
    with pytest.raises(UserError, match=r"--label_column=verdikt: .* verdict"):
        read_table(tmp_path, content, **options | {"label_column": "verdikt"})


def test_positive_labels_flag_replaces_default_positive_words(tmp_path):
    with pytest.raises(UserError, match="'offensive' at line 3"):
        read_table(tmp_path, "text,label\na,hateful\nb,offensive\n", positive_labels=["hateful"])


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        ('["a.png", "b.heic"]', ["a.png", "b.heic"]),
        ("['a.png', 'b.png']", ["a.png", "b.png"]),
        ('[null, "", "a.png"]', ["a.png"]),
        ("[]", []),
        ("[1] a.png", ["[1] a.png"]),
    ],
)
def test_image_cell_is_parsed_as_a_list(tmp_path, cell, names):
    (post,) = read_table(tmp_path, encode_csv([["images", "text"], [cell, "hello"]], ","))
    assert [path.name for path in post.images] == names


@pytest.mark.parametrize(
    "content", ['{"text": "a"}\n{"text": "b"}', '[{"text": "a"},\n{"text": "b"}]']
)
def test_json_from_a_pipe_is_read_completely(tmp_path, content):
    pipe = tmp_path / "posts.jsonl"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_text, args=[content], daemon=True).start()
    assert [post.text for post in read_dataset(pipe)["posts"]] == ["a", "b"]
