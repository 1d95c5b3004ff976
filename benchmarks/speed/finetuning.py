"""Print the seconds of one epoch of fine-tuning, after one warm-up step.

python -m benchmarks.speed.finetuning text|image MODEL TABLE.jsonl ours|plain
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.inputs import read_rows
from benchmarks.probes import time_call

_BATCH_SIZE = 16
_MAX_TOKENS = 256
Rows = list[dict[str, str]]
# Trains for one epoch on the rows, with alternating labels, and returns a loss.
EpochFunction = Callable[[Rows], float]


def create_our_epoch_function(modality: str, model_name: str) -> EpochFunction:
    """Returns the training loop of the `finetune` command."""
    from encode.options import Hardware
    from unisafe_jax.id4fusion.classifier import MemberClassifier
    from unisafe_jax.id4fusion.config import FinetuneConfig
    from unisafe_jax.id4fusion.datasets import CaptionDataset, Dataset, ImageDataset
    from unisafe_jax.id4fusion.image_preprocessing import decode_frames
    from unisafe_jax.id4fusion.malloc_tuning import disable_malloc_trimming
    from unisafe_jax.id4fusion.trainer import Trainer

    disable_malloc_trimming()
    classifier = MemberClassifier(model_name, modality, Hardware())
    trainer = Trainer(classifier, FinetuneConfig())

    def train_epoch(rows: Rows) -> float:
        dataset: Dataset
        if modality == "text":
            captions = [row["text"] for row in rows]
            dataset = CaptionDataset(captions, classifier.tokenizer, _MAX_TOKENS)
        else:
            # Decoding is timed here, although the command decodes only once for all epochs.
            frames = np.stack([decode_frames([row["img"]]).frames[0] for row in rows])
            dataset = ImageDataset(frames)
        return trainer.run_epoch(1, dataset, np.arange(len(rows)) % 2)

    return train_epoch


def create_plain_epoch_function(modality: str, model_name: str) -> EpochFunction:
    """Returns a conventional float32 training loop, which pads every caption to 256 tokens."""
    import transformers
    from PIL import Image
    from torchvision import transforms

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any
    if modality == "text":
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            model_name, num_labels=2
        )
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(
            model_name, num_labels=2, ignore_mismatched_sizes=True
        )
    optimizer_class = torch.optim.AdamW if modality == "text" else torch.optim.Adam
    optimizer = optimizer_class(model.to(device).train().parameters(), 1e-5)
    transform = transforms.Compose(
        [
            transforms.Resize((256, 256)),
            transforms.RandomRotation(15),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.2, 0.2, 0.2),
            transforms.RandomCrop(224),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )

    def preprocess_batch(batch: Rows) -> Any:
        if modality == "text":
            return tokenizer(
                [row["text"] for row in batch],
                return_tensors="pt",
                padding="max_length",
                truncation=True,
                max_length=_MAX_TOKENS,
            )
        pixels = [transform(Image.open(row["img"]).convert("RGB")) for row in batch]
        return {"pixel_values": torch.stack(pixels)}

    def train_epoch(rows: Rows) -> float:
        for start in range(0, len(rows), _BATCH_SIZE):
            batch = rows[start : start + _BATCH_SIZE]
            inputs = {name: tensor.to(device) for name, tensor in preprocess_batch(batch).items()}
            labels = torch.arange(len(batch), device=device) % 2
            loss = torch.nn.functional.cross_entropy(model(**inputs).logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    return train_epoch


def main(modality: str, model_name: str, table_path: str, implementation: str) -> None:
    factories = {"ours": create_our_epoch_function, "plain": create_plain_epoch_function}
    train_epoch = factories[implementation](modality, model_name)
    rows = read_rows(Path(table_path))
    train_epoch(rows[:_BATCH_SIZE])
    print(time_call(lambda: train_epoch(rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
