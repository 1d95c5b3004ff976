"""Probes of the frozen encoders. Each table is a JSON Lines file with img and text."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.inputs import read_rows
from benchmarks.probes import CLIP_MODEL, parse_flags, time_call

_WARM_UP_IMAGE_COUNT = 8


def write_random_clip(directory: str, architecture: str) -> int:
    """Writes an untrained model, which is as slow as the trained one. Returns its weight count."""
    import open_clip
    from safetensors.torch import save_file

    config = open_clip.get_model_config(architecture)
    Path(directory).mkdir(parents=True)
    Path(directory, "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    weights = open_clip.CLIP(**config).state_dict()
    save_file(weights, Path(directory, "open_clip_model.safetensors"))
    return sum(tensor.numel() for tensor in weights.values())


def time_image_tower(table_path: str, *flags: str) -> float:
    """Returns the seconds to decode and encode the table's images, with these flags of export."""
    from encode.encoder import Encoder
    from unisafe_jax.jobs.arguments import ResolvedFlags
    from unisafe_jax.store.encoder_settings import EncoderSettings

    resolved_flags = ResolvedFlags([EncoderSettings], {"resize": "crop"} | parse_flags(flags))
    encoder = Encoder(resolved_flags[EncoderSettings])
    posts = [[row["img"]] for row in read_rows(Path(table_path))]
    list(encoder.embed_images(posts[:_WARM_UP_IMAGE_COUNT]))
    return time_call(lambda: list(encoder.embed_images(posts)))


def time_stock_image_tower(table_path: str) -> float:
    """Returns the seconds that OpenCLIP takes to encode the table's images, excluding decoding."""
    import torch

    model, pixels = _load_stock_model_and_pixels(table_path)
    with torch.inference_mode():
        model.encode_image(pixels[:_WARM_UP_IMAGE_COUNT])
        return time_call(lambda: [model.encode_image(batch) for batch in pixels.split(32)])


def time_openvino_image_tower(table_path: str) -> float:
    """Returns the seconds that OpenVINO takes to encode the table's images, excluding decoding."""
    import torch

    model, pixels = _load_stock_model_and_pixels(table_path)
    # Makes the import of OpenVINO's telemetry fail, so that it sends nothing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    converted_model = openvino.convert_model(torch.export.export(model.visual, (pixels[:1],)))
    # On a CPU without bfloat16, OpenVINO ignores the precision hint and computes in float32.
    hints = {"INFERENCE_PRECISION_HINT": "bf16", "PERFORMANCE_HINT": "THROUGHPUT"}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(converted_model, "CPU", hints))

    def encode_images(images: Any) -> None:
        for image in images.split(1):
            queue.start_async(image.numpy())
        queue.wait_all()

    encode_images(pixels[:_WARM_UP_IMAGE_COUNT])
    return time_call(lambda: encode_images(pixels))


def _load_stock_model_and_pixels(table_path: str) -> tuple[Any, Any]:
    import open_clip
    import torch
    from PIL import Image

    model, transform = open_clip.create_model_from_pretrained(CLIP_MODEL, "openai")
    images = [transform(Image.open(row["img"])) for row in read_rows(Path(table_path))]
    return model.eval(), torch.stack(images)


def measure_export_throughput(table_path: str) -> float:
    """Returns the posts per second that the default encoder encodes, excluding start-up."""
    from encode.encoder import Encoder
    from unisafe_jax.store.encoder_settings import EncoderSettings

    encoder = Encoder(EncoderSettings())
    rows = read_rows(Path(table_path))
    image_seconds = time_call(lambda: list(encoder.embed_images([[row["img"]] for row in rows])))
    text_seconds = time_call(lambda: list(encoder.embed_texts([row["text"] for row in rows])))
    return len(rows) / (image_seconds + text_seconds)


def compare_precisions(table_path: str, preset: str, precision: str) -> str:
    """Compares embeddings in `precision` with float32, for the backbones that `preset` adds.

    Returns:
        A Markdown row for each backbone, with the minimum cosine of each modality that it encodes.
    """
    import numpy as np

    from encode.encoder import Encoder
    from encode.options import BackboneOptions, Hardware
    from unisafe_jax.jobs.arguments import ResolvedFlags
    from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings

    rows = read_rows(Path(table_path))

    def embed_posts(backbone: Backbone, dtype_name: str) -> np.ndarray:
        """Returns embeddings (modalities, N, D)."""
        encoder = Encoder(EncoderSettings((backbone,)), Hardware(precision=dtype_name))
        results = []
        if backbone.reads_images:
            results.append(list(encoder.embed_images([[row["img"]] for row in rows])))
        results.append(list(encoder.embed_texts([row["text"] for row in rows])))
        return np.array([[result.vector for result in modality] for modality in results])

    lines = []
    options = ResolvedFlags([BackboneOptions], {"preset": preset})[BackboneOptions]
    for backbone in options.backbones[1:]:
        cosines = (embed_posts(backbone, "float32") * embed_posts(backbone, precision)).sum(-1)
        min_cosines = cosines.min(1).astype(float).round(5).tolist()
        lines.append(f"| {backbone.location} | {precision} | {min_cosines} |")
    return "\n".join(lines)
