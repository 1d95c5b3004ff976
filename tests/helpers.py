"""Constants and functions that tests share. Fixtures are in conftest.py."""

import importlib
import io
import json
import re
import sys

import numpy as np
import pytest

from launch import demo_data

requires_python_3_14 = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="Ray and OCR need 3.14"
)

TINY_CLIP = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
TINY_TRANSFORMER = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 16,
}
SMALL_MODEL_FLAGS = ("--epochs=4", "--batch_size=32", "--hidden_width=16", "--shared_width=8")


def save_clip(directory, config=TINY_CLIP, seed=0):
    import open_clip
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    model_class = open_clip.CustomTextCLIP if config.get("custom_text") else open_clip.CLIP
    model = model_class(**{key: value for key, value in config.items() if key != "custom_text"})
    directory.mkdir(parents=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    return directory


def save_text_model(directory, seed=0):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    phrases = [*demo_data._OPENINGS, *demo_data._ENDINGS[0], *demo_data._ENDINGS[1]]
    words = sorted(set(re.findall("[a-z]+", " ".join(phrases))))
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={word: i for i, word in enumerate(vocabulary)}).save_pretrained(directory)
    torch.manual_seed(seed)
    BertModel(BertConfig(vocab_size=len(vocabulary), **TINY_TRANSFORMER)).save_pretrained(directory)
    return directory


def save_image_model(directory):
    import torch
    from transformers import ViTConfig, ViTModel

    torch.manual_seed(0)
    ViTModel(ViTConfig(patch_size=16, **TINY_TRANSFORMER)).save_pretrained(directory)
    return directory


def save_timm_model(directory):
    import timm
    import torch

    torch.manual_seed(0)
    timm.models._hub.save_for_hf(
        timm.create_model(directory.name), directory, safe_serialization=True
    )
    return directory


def write_bare_store(directory, sizes=None, widths=(12, 10), seed=0):
    """Each modality carries a noisy copy of the label in its first value."""
    rng = np.random.default_rng(seed)
    for split, size in (sizes or {"train": 100, "dev": 40, "test": 60}).items():
        (directory / split).mkdir(parents=True)
        labels = np.arange(size) % 2
        np.save(directory / split / "labels.npy", labels)
        for name, width in zip(("image", "text"), widths, strict=True):
            if width:
                vectors = rng.normal(size=(size, width))
                vectors[:, 0] += 2 * labels - 1
                np.save(directory / split / f"{name}.npy", vectors.astype(np.float16))
    return directory


def deduplicate_flags(flags):
    """Lets a test change a fixture's flag, which a command would refuse as a repeat."""
    flags = [str(flag) for flag in flags]
    return list({f if f.startswith("--preset") else f.partition("=")[0]: f for f in flags}.values())


def run_command(name, *flags):
    module = importlib.import_module(f"launch.{name}")
    return module.command.run(module.main, deduplicate_flags(flags))


def build_command_line(name, *flags):
    return [sys.executable, "-m", f"launch.{name}", *deduplicate_flags(flags)]


def encode_image(image, format="PNG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def encode_animation(frames, durations=100, format="GIF"):
    options = {"save_all": True, "append_images": frames[1:], "duration": durations}
    return encode_image(frames[0], format, lossless=True, **options)


def read_result_files(directory):
    """Returns the bytes of each array, record and weight file, by relative path."""
    files = (
        p for suffix in ("npy", "jsonl", "safetensors") for p in directory.rglob(f"*.{suffix}")
    )
    return {path.relative_to(directory): path.read_bytes() for path in files}
