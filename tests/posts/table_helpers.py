"""Sample posts, and functions that write and read data directories, for the tests of posts/."""

import json

import pandas as pd
from helpers import encode_image
from PIL import Image

from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.reader import read_splits

TEXTS = ["so bright", "soaked, again", "warm", "wet"]
LABELS = [0, 1, 0, 1]
RECORDS = [{"id": f"p{index}", "text": TEXTS[index], "label": LABELS[index]} for index in range(4)]
CSV = pd.DataFrame(RECORDS).to_csv(index=False).encode()
IMAGES = [encode_image(Image.new("RGB", (8, 8), (60 * index, 0, 0))) for index in range(4)]
IMAGE_FILES = {f"{index}.png": image for index, image in enumerate(IMAGES)}


def encode_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_files(directory, files):
    """Writes `files`, which maps relative paths to bytes or text, and returns `directory`."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def read_dataset(path, files=None, **options):
    """Writes any `files` below `path`, and reads its splits with the flags in `options`."""
    write_files(path, files or {})
    return read_splits(path, TableOptions(**options))
