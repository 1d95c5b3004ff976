"""Generates the benchmarks' inputs, so that the speed benchmarks need no data set."""

import itertools
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.output import print_row
from launch.demo_data import draw_meme

# The size of Hateful Memes' training split, which the paper trains on.
PAPER_TRAIN_COUNT = 8500
_EMBEDDING_WIDTH = 512
_ROWS_PER_BLOCK = 2000
_MAX_DRAWN_MEMES = 1000
_WORDS = "the a sun rain when you see my cat monday coffee again never always finally weekend"


def write_store(
    directory: Path, train_count: int, dev_count: int = 500, test_count: int = 1000
) -> Path:
    """Writes a bare store of random embeddings that are weakly correlated with the label.

    The default sizes of dev and test are those of Hateful Memes.

    Returns:
        `directory`.
    """
    rng = np.random.default_rng(0)
    for split_name, count in {"train": train_count, "dev": dev_count, "test": test_count}.items():
        split_directory = directory / split_name
        split_directory.mkdir(parents=True, exist_ok=True)
        is_positive = rng.random(count) < 0.36
        np.save(split_directory / "labels.npy", is_positive.astype(np.int8))
        for modality in ("image", "text"):
            _write_embeddings(split_directory / f"{modality}.npy", is_positive, rng)
    return directory


def _write_embeddings(path: Path, is_positive: np.ndarray, rng: np.random.Generator) -> None:
    """Writes in blocks, because a subprocess inherits the peak memory figure of its parent."""
    row_count = len(is_positive)
    header = {"descr": "<f2", "fortran_order": False, "shape": (row_count, _EMBEDDING_WIDTH)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for block_mask in np.array_split(is_positive, 1 + row_count // _ROWS_PER_BLOCK):
            vectors = rng.standard_normal((len(block_mask), _EMBEDDING_WIDTH), np.float32)
            vectors[block_mask] += 0.03
            vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
            file.write(vectors.astype("<f2").tobytes())


def write_store_manifest(directory: Path, encoder: dict[str, Any] | None) -> None:
    """Writes the minimal manifest, which tells the product which encoder made a bare store."""
    manifest = {"kind": "store", "format_version": 2, "encoder": encoder}
    (directory / "manifest.json").write_text(json.dumps(manifest))


def write_memes(table_path: Path, count: int, source_table: Path | None) -> Path:
    """Writes a JSON Lines table of `count` distinct posts, with the columns img and text.

    If there are too few source posts, they are repeated with a number appended to the caption and
    to the image file. Such a file takes as long to decode, and export cannot deduplicate it.

    Args:
        table_path: The file to write. Generated images are written to its directory.
        count: The number of posts.
        source_table: A table of the same form to take the posts from. None generates them.

    Returns:
        `table_path`.
    """
    directory = table_path.parent
    directory.mkdir(parents=True, exist_ok=True)
    if source_table:
        source_directory = source_table.resolve().parent
        rows = read_rows(source_table)[:count]
        posts = [(source_directory / row["img"], row["text"]) for row in rows]
    else:
        posts = _draw_memes(directory, min(count, _MAX_DRAWN_MEMES))
    repeated_posts = itertools.cycle(posts.copy())
    for index in range(len(posts), count):
        image_path, text = next(repeated_posts)
        copy_path = directory / f"{index}{image_path.suffix}"
        copy_path.write_bytes(image_path.read_bytes() + b"%d" % index)
        posts.append((copy_path, f"{text} {index}"))
    lines = (json.dumps({"img": str(path), "text": text}) + "\n" for path, text in posts)
    table_path.write_text("".join(lines), encoding="utf-8")
    return table_path


def _draw_memes(directory: Path, count: int) -> list[tuple[Path, str]]:
    rng = random.Random(0)
    posts = []
    for index in range(count):
        text = " ".join(rng.choices(_WORDS.split(), k=rng.randint(5, 45)))
        image_path = directory / f"{index}.jpg"
        draw_meme(rng, index % 2, text).save(image_path)
        posts.append((image_path, text))
    return posts


def write_captions(table_path: Path, count: int) -> Path:
    """Writes a CSV table of `count` distinct captions, and returns `table_path`."""
    rng = random.Random(0)
    words = _WORDS.split()
    with table_path.open("w", encoding="utf-8") as file:
        file.write("id,text,label,author\n")
        for index in range(count):
            text = " ".join(rng.choices(words, k=12))
            file.write(f"p{index},{text} {index},{index % 2},a{index % 999}\n")
    return table_path


def read_rows(table_path: Path) -> list[dict[str, str]]:
    """Returns the rows of a JSON Lines table."""
    return [json.loads(line) for line in table_path.read_bytes().splitlines()]


def print_min_cosines(table_path: Path, our_directory: Path, peer_directory: Path) -> None:
    """Prints, for each modality, the minimum cosine between two exports of the same posts.

    Only RGB images are compared: OpenCLIP's transform mishandles palettes and transparency.
    """
    is_rgb = [Image.open(row["img"]).mode == "RGB" for row in read_rows(table_path)]
    for modality in ("image", "text"):
        our_vectors = np.load(our_directory / f"{modality}.npy")[is_rgb].astype(float)
        peer_vectors = np.load(peer_directory / f"{modality}.npy")[is_rgb].astype(float)
        norms = np.linalg.norm(our_vectors, axis=1) * np.linalg.norm(peer_vectors, axis=1)
        cosines = (our_vectors * peer_vectors).sum(1) / norms
        print_row(f"Minimum {modality} cosine over {sum(is_rgb)} RGB posts", f"{cosines.min():.6f}")
