"""Generated copies of the layouts that known data sets are downloaded in."""

import random

import numpy as np
import pytest
from helpers import encode_image
from table_helpers import encode_jsonl, write_files

from launch.demo_data import draw_meme
from unisafe_jax.store.store import open_store


def create_harmeme_record(number, *labels):
    return {"id": f"m_{number}", "image": f"m_{number}.png", "labels": labels, "text": "a\nb"}


MULTIOFF_HEADER = "image_name,sentence,label\n"
# By preset: the files, where None is an image, and each split's (ids, labels, has_images).
LAYOUTS = {
    "harmeme": (
        {
            "annotations/train.jsonl": encode_jsonl(
                [
                    create_harmeme_record(1, "very harmful", "society"),
                    create_harmeme_record(2, "not harmful"),
                ]
            ),
            "annotations/val.jsonl": encode_jsonl(
                [create_harmeme_record(3, "somewhat harmful", "individual")]
            ),
            **{f"images/m_{number}.png": None for number in (1, 2, 3)},
        },
        {"train": (["m_1", "m_2"], [1, 0], True), "dev": (["m_3"], [1], True)},
    ),
    "multioff": (
        {
            "Split Dataset/Training_meme_dataset.csv": MULTIOFF_HEADER + "a.png,hi,offensive",
            "Split Dataset/Testing_meme_dataset.csv": MULTIOFF_HEADER + "b.png,yo,Non-offensiv",
            "Labelled Images/a.png": None,
            "Labelled Images/b.png": None,
        },
        {"train": (["a.png"], [1], True), "test": (["b.png"], [0], True)},
    ),
    "hateful_memes": (
        {
            "data/train.jsonl": encode_jsonl(
                [{"id": 1235, "img": "img/01235.png", "label": 1, "text": "a"}]
            ),
            "data/test.jsonl": encode_jsonl([{"id": "00007", "img": "img/00007.png", "text": "b"}]),
            "data/img/01235.png": None,
            "data/img/00007.png": None,
        },
        {"train": (["1235"], [1], True), "test": (["00007"], None, True)},
    ),
    "hateful_memes_text": (
        {
            f"{split}.jsonl": encode_jsonl(
                [{"id": "01", "img": "img/01.png", "label": 0, "text": "a"}]
            )
            for split in ("dev_seen", "dev_unseen")
        },
        {"dev_seen": (["01"], [0], False), "dev_unseen": (["01"], [0], False)},
    ),
    "pridemm": (
        {
            "PrideMM.csv": "name,hate,split,text\nimg_1.png,0,train,a\nimg_2.png,1,val,b",
            "Images/img_1.png": None,
            "Images/img_2.png": None,
        },
        {"train": (["img_1.png"], [0], True), "dev": (["img_2.png"], [1], True)},
    ),
    "case2025": (
        {
            "STask_A_train.csv": "index,text,label\n1001.png,a,1\n1002.png,b,0",
            "Train/Hate/1001.png": None,
            "Train/No Hate/1002.png": None,
            "STask-A(index,text)val.csv": "index,text\n1001.png,c\n2002.png,d",
            "STask-A(index,label)val.csv": "index,label\n2002.png,1\n1001.png,0",
            "STask_A_val_img/1001.png": None,
            "STask_A_val_img/2002.png": None,
        },
        {
            "train": (["1001.png", "1002.png"], [1, 0], True),
            "dev": (["1001.png", "2002.png"], [0, 1], True),
        },
    ),
    "mami": (
        {
            "TRAINING/training.csv": "\ufefffile_name\tmisogynous\tshaming\tText Transcription\n"
            '1.jpg\t1\t0\t"well" she said, no',
            "TRAINING/1.jpg": None,
            "test/Test.csv": "file_name\tText Transcription\n2.jpg\tb",
            "test/2.jpg": None,
        },
        {"train": (["1.jpg"], [1], True), "test": (["2.jpg"], None, True)},
    ),
    "hatecheck": (
        {"test_suite_cases.csv": ",case_id,test_case,label_gold\n0,7,a b,non-hateful"},
        {"test": (["7"], [0], False)},
    ),
}


def write_layout(directory, files):
    images = {
        name: encode_image(draw_meme(random.Random(name), 0), "JPEG" if ".jpg" in name else "PNG")
        for name, content in files.items()
        if content is None
    }
    return write_files(directory, files | images)


@pytest.mark.parametrize("preset", LAYOUTS)
def test_preset_exports_the_published_layout(preset, tmp_path, cli, tiny_clip):
    files, expected = LAYOUTS[preset]
    data = write_layout(tmp_path / "dé jà", files)
    store_path = tmp_path / "store"
    paths = (f"--data={data}", f"--out={store_path}", f"--encoder={tiny_clip}")
    cli("export", f"--preset={preset}", *paths)
    store = open_store(store_path)
    assert set(store.split_names) == set(expected)
    for name, (ids, labels, has_images) in expected.items():
        split = store.open_split(name)
        assert [record["id"] for record in split.iter_records()] == ids
        assert (split.labels is None and labels is None) or split.labels.tolist() == labels
        np.testing.assert_array_equal(split.present, [[has_images, True]] * len(ids))
