"""Count the hateful posts that `label --next` selects from pools in which 2% are hateful.

python -m benchmarks.accuracy.labelling --embeddings=STORE

A pool has all of the store's benign training posts, and a random sample of its hateful ones. The
output has the mean count with its range, the count expected of random sampling, and their ratio.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import unisafe_jax
from benchmarks.inputs import write_store_manifest
from benchmarks.output import print_row
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag, define_required_flag
from unisafe_jax.store.store import PROMPTS_FILE, open_store

_BASE_RATE = 0.02
_BATCH_SIZE = 50
_LABEL_BUDGET = 300


@dataclass(frozen=True)
class Options(Settings):
    embeddings: Path = define_required_flag("A labelled store.")
    pools: tuple[int, ...] = define_flag(tuple(range(100, 110)), "The seed of each pool.", low=0)


command = Command(__doc__, Options)


def _write_pool(store_path: Path, pool_path: Path, seed: int) -> np.ndarray:
    """Writes an unlabelled store whose ids are row indices, and returns its true labels (N,)."""
    store = open_store(store_path)
    split = store.open_split("train")
    labels = split.require_labels()
    benign_rows = np.flatnonzero(labels == 0)
    hateful_count = round(len(benign_rows) * _BASE_RATE / (1 - _BASE_RATE))
    rng = np.random.default_rng(seed)
    hateful_rows = rng.choice(np.flatnonzero(labels == 1), hateful_count, replace=False)
    rows = rng.permutation(np.concatenate([benign_rows, hateful_rows]))

    (pool_path / "posts").mkdir(parents=True)
    for modality_index, modality in enumerate(("image", "text")):
        np.save(
            pool_path / "posts" / f"{modality}.npy", split.read_stored_vectors(modality_index, rows)
        )
    (store_path / PROMPTS_FILE).copy_into(pool_path)
    write_store_manifest(pool_path, store.encoder_json)
    return labels[rows]


def _count_selected_hateful_posts(pool_path: Path, labels_path: Path, labels: np.ndarray) -> int:
    """Simulates an annotator who gives each selected post its true label from `labels` (N,)."""
    csv_lines = ["id,label,chosen"]
    hateful_count = 0
    for _ in range(_LABEL_BUDGET // _BATCH_SIZE):
        labels_path.write_text("\n".join(csv_lines))
        for candidate in unisafe_jax.label(pool_path, labels_path, next=_BATCH_SIZE):
            label = int(labels[int(candidate["id"])])
            hateful_count += label
            csv_lines.append(f"{candidate['id']},{label},{candidate['chosen']}")
    return hateful_count


def main(**flags: Any) -> None:
    options = ResolvedFlags([Options], flags)[Options]
    counts = []
    random_counts = []
    for seed in options.pools:
        with tempfile.TemporaryDirectory() as directory:
            pool_path = Path(directory, "pool")
            labels_path = Path(directory, "labels.csv")
            labels = _write_pool(options.embeddings, pool_path, seed)
            counts.append(_count_selected_hateful_posts(pool_path, labels_path, labels))
            random_counts.append(_LABEL_BUDGET * labels.mean())
    print_row(
        f"{np.mean(counts):.1f} ({min(counts)} to {max(counts)})",
        f"{np.mean(random_counts):.1f}",
        f"{np.mean(counts) / np.mean(random_counts):.1f}",
    )


if __name__ == "__main__":
    sys.exit(command.run(main))
