"""Print the AUROC of a toxicity model's `toxic` output on the captions of each labelled split.

python -m benchmarks.accuracy.toxicity STORE [MODEL]
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from benchmarks.output import print_row
from unisafe_jax.runs.metrics import compute_binary_metrics
from unisafe_jax.store.store import open_store


def main(store_path: str, model: str = "unitary/toxic-bert") -> None:
    store = open_store(Path(store_path))
    classify: Any = transformers.pipeline("text-classification", model, top_k=None, truncation=True)
    for split in map(store.open_split, store.list_labelled_splits()):
        captions = np.array([record["text"] for record in split.iter_records()])
        order = np.argsort(np.char.str_len(captions))  # Sorting by length minimizes padding.
        predictions = classify(captions[order].tolist(), batch_size=32, function_to_apply="none")
        logits = [
            next(output["score"] for output in outputs if output["label"] == "toxic")
            for outputs in predictions
        ]
        metrics = compute_binary_metrics(np.array(logits), split.require_labels()[order])
        print_row(split.name, model, f"{metrics['auroc']:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
