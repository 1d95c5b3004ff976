"""Probes of the latency of scoring one post."""

import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.inputs import read_rows
from benchmarks.probes import CLIP_MODEL, time_call


def time_single_post(run_path: str, table_path: str, quantization: str = "") -> float:
    """Returns the median seconds to score a post without OCR. `quantization` may be `int8`."""
    from encode.encoder import Encoder
    from unisafe_jax.jobs.loading import load_run
    from unisafe_jax.serving.scorer import Scorer

    run = load_run(Path(run_path))
    assert run.encoder
    settings = replace(run.encoder, int8=quantization == "int8")
    scorer = Scorer(run, partial(Encoder, settings), ocr=False)
    scorer.warm_up()
    rows = read_rows(Path(table_path))
    return statistics.median(
        time_call(partial(scorer.score, row["img"], row["text"])) for row in rows
    )


def compare_ocr_latency(run_path: str, table_path: str) -> str:
    """Returns the mean seconds to score a post with the default OCR and without OCR."""
    import unisafe_jax

    rows = read_rows(Path(table_path))
    lines = []
    for name, ocr in (("default", None), ("--noocr", False)):
        scorer = unisafe_jax.load(run_path, ocr=ocr)
        scorer.warm_up()
        seconds = [time_call(partial(scorer.score, row["img"], row["text"])) for row in rows]
        lines.append(f"{name}: mean {statistics.mean(seconds):.3f} s, maximum {max(seconds):.3f} s")
    return "\n".join(lines)


def time_stock_single_post(table_path: str) -> float:
    """Returns the median seconds of OpenCLIP's two forward passes on a preprocessed post."""
    import open_clip
    import torch
    from PIL import Image

    model, transform = open_clip.create_model_from_pretrained(CLIP_MODEL, "openai")
    tokenize = open_clip.get_tokenizer(CLIP_MODEL)
    posts = [
        (transform(Image.open(row["img"]))[None], tokenize([row["text"]]))
        for row in read_rows(Path(table_path))
    ]
    model.eval()
    with torch.inference_mode():
        return statistics.median(time_call(partial(model, *post)) for post in posts)
