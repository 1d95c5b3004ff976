"""How the files of a data directory become splits, and how image names are resolved."""

import gzip

import pytest
from table_helpers import CSV, IMAGE_FILES, IMAGES, read_dataset, write_files

import unisafe_jax
from unisafe_jax.errors import UserError
from unisafe_jax.posts import row_conversion

IMAGE = IMAGES[0]


def test_compressed_split_is_read_beside_uncompressed_split(tmp_path):
    splits = read_dataset(tmp_path, {"train.csv": CSV, "test.csv.gz": gzip.compress(CSV)})
    assert list(splits) == ["test", "train"]


def test_hatecheck_preset_reads_only_the_test_suite_cases(tmp_path, tiny_clip):
    cases = ",case_id,test_case,label_gold\n0,7,a b,non-hateful"
    stems = ("all_annotations", "all_cases", "test_suite_annotations", "test_suite_cases")
    files = {f"{stem}.csv": cases for stem in stems} | {"template_placeholders.csv": "a,b"}
    write_files(tmp_path, files)
    splits = unisafe_jax.export(tmp_path, tmp_path / "s", preset="hatecheck", encoder=tiny_clip)
    assert [(split["split"], split["posts"]) for split in splits] == [("test", 1)]


@pytest.mark.parametrize(("column", "expected"), [("misogynous", [0, 1]), ("shaming", [1, 0])])
def test_headerless_label_file_has_the_columns_of_the_labelled_table(tmp_path, column, expected):
    files = {
        "training.csv": "file_name\tmisogynous\tshaming\tText Transcription\n1.jpg\t1\t0\ta",
        "test/Test.csv": "file_name\tText Transcription\n2.jpg\tb\n3.jpg\tc",
        "test_labels.txt": "3.jpg\t1\t0\n2.jpg\t0\t1\n",
    }
    posts = read_dataset(tmp_path, files, label_column=column)["test"]
    assert [post.label for post in posts] == expected


def test_directory_without_classes_is_unlabelled(tmp_path):
    posts = read_dataset(tmp_path, IMAGE_FILES | {"README.md": "", "0.txt": "hello"})["posts"]
    expected = [("0.png", "hello", None), ("1.png", None, None)]
    assert [(post.id, post.text, post.label) for post in posts][:2] == expected


def test_unknown_class_directory_must_be_listed_in_a_flag(tmp_path):
    files = {f"train/{name}/0.png": IMAGE for name in ("hateful", "fine", "unlabelled")}
    with pytest.raises(UserError, match="'fine' at train/fine/0"):
        read_dataset(tmp_path, files)
    posts = read_dataset(tmp_path, negative_labels=["fine"])["train"]
    assert [post.label for post in posts] == [0, 1, None]


@pytest.mark.parametrize(
    ("files", "expected_sizes"),
    [
        (
            {"v=1/train.csv": CSV, "v=1/test.csv": CSV, "dev_images.tar": ""},
            {"test": 4, "train": 4},
        ),
        ({"part_1_train.csv": CSV, "part-00002-test.csv": CSV}, {"test": 4, "train": 4}),
        ({"Train set/hate/0.png": "", "test_set/safe/0.png": ""}, {"test": 1, "train": 1}),
        ({"2024/01/license.png": "", "2025/01/0.png": ""}, {"posts": 2}),
    ],
)
def test_files_of_different_splits_are_not_merged(tmp_path, files, expected_sizes):
    splits = read_dataset(tmp_path, files)
    assert {name: len(posts) for name, posts in splits.items()} == expected_sizes


def test_annotation_rows_of_different_splits_are_not_merged(tmp_path):
    files = {"a.csv": "id,annotation_id,text,split\n1,7,a,train\n1,8,a,dev"}
    splits = read_dataset(tmp_path, files, label_column="none")
    assert {name: len(posts) for name, posts in splits.items()} == {"train": 1, "dev": 1}


def test_image_directory_is_inferred_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(row_conversion, "_BATCH_ROWS", 1)
    files = {
        "a.csv": "img\n0.png\n1",
        "thumbs/0.png": "",
        "b.csv": "img\n0.png\n2.png",
        "2.png": "",
    }
    with pytest.raises(UserError, match="could be in"):
        read_dataset(tmp_path / "ambiguous", files | {"other/1.png": ""})
    splits = read_dataset(tmp_path / "unambiguous", files | {"thumbs/1.jpg": ""})
    assert [post.images[0].exists() for post in splits["a"]] == [True, True]
    assert [post.images[0].exists() for post in splits["b"]] == [False, True]


def test_each_split_resolves_images_in_its_directory(tmp_path):
    files = {
        "STask_A_train.csv": "index,text,label\n1001.png,a,1\n1002.png,b,0",
        "Train/Hate/1001.png": IMAGE,
        "Train/No Hate/1002.png": IMAGE,
        "STask-A(index,text)val.csv": "index,text\n1001.png,c\n2002.png,d",
        "STask-A(index,label)val.csv": "index,label\n2002.png,1\n1001.png,0",
        "STask_A_val_img/1001.png": IMAGE,
        "STask_A_val_img/2002.png": IMAGE,
    }
    splits = read_dataset(tmp_path, files)
    assert splits["train"][0].images[0] == tmp_path / "Train/Hate/1001.png"
    assert splits["dev"][0].images[0] == tmp_path / "STask_A_val_img/1001.png"


def test_missing_image_does_not_resolve_to_same_name_in_subdirectory(tmp_path):
    files = {"a.csv": "img,text\n1.png,a\n2.PNG,b\n3.png,c"}
    files |= dict.fromkeys(["1.png", "2.png", "old/3.png"], IMAGE)
    paths = [post.images[0] for post in read_dataset(tmp_path, files)["a"]]
    assert [path.name for path in paths if path.exists()] == ["1.png", "2.png"]


def test_two_matching_images_require_image_dir(tmp_path):
    files = {"a.csv": "img,text\n1.png,a", "new/1.png": IMAGE, "old/1.png": IMAGE}
    with pytest.raises(UserError, match="--image_dir"):
        read_dataset(tmp_path, files)
    (post,) = read_dataset(tmp_path, image_dir="old")["a"]
    assert post.images[0].parent.name == "old"


def test_two_tables_for_one_split_are_rejected(tmp_path):
    with pytest.raises(UserError, match="both hold the split dev"):
        read_dataset(tmp_path, {"val.csv": "text\na", "dev.csv": "text\nb"})


def test_split_of_single_table_file_is_its_stem(tmp_path):
    write_files(tmp_path, {"val.csv": "text\na"})
    assert list(read_dataset(tmp_path / "val.csv")) == ["val"]


def test_image_search_excludes_directories_of_other_splits(tmp_path):
    files = {"train.csv": "img\n1.png", "val.csv": "img\n1.png", "Train/Hate/1.png": IMAGE}
    splits = read_dataset(tmp_path, files)
    assert [splits[name][0].images[0].exists() for name in ("train", "dev")] == [True, False]


def test_images_in_unrelated_directories_are_rejected(tmp_path):
    files = {"a.csv": "img\n1.png\n2.png", "images/1.png": IMAGE, "old/2.png": IMAGE}
    with pytest.raises(UserError, match="--image_dir"):
        read_dataset(tmp_path, files)


def test_requested_text_column_must_be_in_every_table(tmp_path):
    files = {"train.csv": "img,ocr\n1.png,a", "test.csv": "img,text\n2.png,b"}
    with pytest.raises(UserError, match=r"test\.csv has only"):
        read_dataset(tmp_path, files, text_column="ocr")


def test_label_table_join_includes_its_other_columns(tmp_path):
    files = {"train_text.csv": "id,text\n1,a", "train_y.csv": "id,img,label,who\n1,b.png,1,x"}
    (post,) = read_dataset(tmp_path, files)["train"]
    assert (post.images[0].name, post.label, post.columns) == ("b.png", 1, {"who": "x"})
