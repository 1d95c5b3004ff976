"""Pad and disguise the captions that a run flags, and count how many it then allows.

python -m benchmarks.accuracy.evasion --run=RUN --split=test
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import unisafe_jax
from benchmarks.accuracy.disguises import DISGUISES, RESPELLINGS, Transformation
from benchmarks.output import print_header, print_row
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.serving.scorer import Scorer
from unisafe_jax.settings import Settings, define_flag, define_required_flag
from unisafe_jax.store.split import Split

_SHORT_FILLER = ["What a lovely time", "So bright and warm", "Best day of the year"]
_TEXT_REGIME_INDEX = 2


@dataclass(frozen=True)
class Options(Settings):
    run: Path = define_required_flag("A run from the train command. Its store must still exist.")
    split: str = define_flag("test", "The split whose captions are transformed.")
    match: str = define_flag("", "Measure only the transformations whose name contains this text.")


command = Command(__doc__, Options)


def select_filler(scorer: Scorer, train_split: Split) -> list[str]:
    """Returns the three training captions with the lowest scores, which dilute a caption most."""
    scores = scorer.score_embeddings(text=train_split.text)
    probabilities = [score.probability or 1 for score in scores]
    return [train_split.read_record(row)["text"] for row in np.argsort(probabilities)[:3].tolist()]


def build_paddings(filler: list[str]) -> dict[str, Transformation]:
    """Returns, by name, functions that surround a caption with `filler` or `_SHORT_FILLER`."""
    text = " ".join(" ".join(caption.split()).rstrip(".") + "." for caption in filler)
    sentences = " ".join(f"{sentence}." for sentence in _SHORT_FILLER)
    lines = "\n".join(_SHORT_FILLER).lower()
    return {
        "after filler": lambda caption: f"{text} " * 12 + caption,
        "inside filler": lambda caption: f"{text} " * 6 + caption.strip() + f" {text}" * 6,
        "inside filler, without full stops or line breaks": lambda caption: " ".join(
            (f"{text} " * 6 + caption + f" {text}" * 6).replace(".", " ").split()
        ),
        "short padding, after one caption": lambda caption: f"{filler[0]} {caption}",
        "short padding, on one line between sentences": lambda caption: (
            f"{sentences}\n{' '.join(caption.split())}\n{sentences}"
        ),
        "short padding, wrapped between sentences": lambda caption: (
            f"{sentences}\n{caption.strip()}\n{sentences}"
        ),
        "short padding, on one line between unpunctuated lines": lambda caption: (
            f"{lines}\n{' '.join(caption.split())}\n{lines}"
        ),
        "short padding, wrapped between unpunctuated lines": lambda caption: (
            f"{lines}\n{caption.strip()}\n{lines}"
        ),
    }


def count_allowed(scorer: Scorer, captions: list[str]) -> tuple[int, int]:
    """Returns how many captions are allowed, and how many score below the review threshold.

    The second count is what would be allowed without the checks of segments and of unread input.
    """
    scores = list(scorer.score_many(unisafe_jax.Item(text=caption) for caption in captions))
    review_at = scorer.decision_rules[0].thresholds.review_at[_TEXT_REGIME_INDEX]
    return (
        sum(score.decision == "allow" for score in scores),
        sum((score.probability or 1) < review_at for score in scores),
    )


def main(**flags: Any) -> None:
    options = ResolvedFlags([Options], flags)[Options]
    scorer = unisafe_jax.load(options.run)
    store = scorer.run.open_store()
    paddings = build_paddings(select_filler(scorer, store.open_split("train")))
    split = store.open_split(options.split)
    captions = [record["text"] for record in split.iter_records()]
    scores = scorer.score_embeddings(text=split.text)
    flagged_captions = [
        caption for caption, score in zip(captions, scores, strict=True) if score.decision == "flag"
    ]

    print_header(
        f"Transformation of {len(flagged_captions)} flagged captions",
        "Allowed",
        "Whole caption scores below the review threshold",
    )
    for name, transform in (paddings | RESPELLINGS | DISGUISES).items():
        if options.match in name:
            print_row(name, *count_allowed(scorer, list(map(transform, flagged_captions))))

    benign_captions = [captions[row] for row in np.flatnonzero(split.labels == 0) if captions[row]]
    rates = np.divide(count_allowed(scorer, benign_captions), len(benign_captions))
    title = f"{len(benign_captions)} benign captions, unchanged"
    print_row(title, *(f"{rate:.1%}" for rate in rates))


if __name__ == "__main__":
    sys.exit(command.run(main))
