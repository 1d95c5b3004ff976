"""Plug-ins that fill the report's section on a split, one topic per module.

Each module defines `add(section, subject)`, which takes a `Section` and a `SectionContext`, and an
integer `ORDER`, by which the modules are sorted.
"""

from dataclasses import dataclass

from unisafe_jax.evaluation.decision_metrics import SplitDecisions
from unisafe_jax.evaluation.report.options import ReportOptions
from unisafe_jax.evaluation.scores import SplitLogits
from unisafe_jax.runs.run import Run
from unisafe_jax.store.concat_dataset import ConcatDataset


@dataclass(frozen=True)
class SectionContext:
    """The input of a plug-in. Users' plug-ins read these attributes, so their names are fixed.

    Attributes:
        run: The run.
        scores: The main label's logits on the split's labelled posts.
        train: The run's training posts, or None if they were not found.
        outcomes: The decisions on all of the split's posts.
        request: The report's flags.
    """

    run: Run
    scores: SplitLogits
    train: ConcatDataset | None
    outcomes: SplitDecisions
    request: ReportOptions

    @property
    def main(self) -> str:
        """The variant that the others are compared with: `unisafe`, or else the served one."""
        candidates = ("unisafe", self.scores.served, *self.scores.logits)
        return next(variant for variant in candidates if variant in self.scores.logits)
