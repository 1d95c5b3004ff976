"""Builds a decision rule for each task that can send a post to review or flag it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.runs.calibration import Calibration
from unisafe_jax.runs.metrics import sigmoid
from unisafe_jax.runs.policy import Policy
from unisafe_jax.runs.run import Run
from unisafe_jax.runs.task import Task
from unisafe_jax.runs.thresholds import Thresholds, choose_thresholds
from unisafe_jax.store.features import Features

log = logging.getLogger(__name__)
# If a run has a main label, its decision rule is the first.
MAIN_RULE_INDEX = 0
BIASED_CALIBRATION_WARNING = (
    "The run had too few randomly sampled posts of a class, so its calibration includes posts that "
    "a model selected for labelling, which are easier to detect. Its recall and precision on real "
    "traffic are unknown, and its probabilities are biased. Label more posts with "
    "--random_share=1, and train again."
)


@dataclass
class DecisionRule:
    """How one binary task decides between allow, review and flag.

    Attributes:
        task: The task, with the variant that is served.
        calibration: The calibration of its positive class, corrected to `base_rate`.
        thresholds: The thresholds on the probabilities of `calibration`.
        base_rate: The positive rate that those probabilities assume.
    """

    task: Task
    calibration: Calibration
    thresholds: Thresholds
    base_rate: float

    @property
    def name(self) -> str:
        """The task's name."""
        return self.task.name

    def compute_regime_logits(self, posts: Features, regimes: Sequence[str]) -> list[np.ndarray]:
        """Returns, for each regime, the uncalibrated log-odds (seeds, N) of the positive class."""
        regime_logits = self.task.detector.compute_regime_logits(posts, regimes)
        return [self.task.compute_positive_logits(logits) for logits in regime_logits]

    def compute_probabilities(self, posts: Features) -> np.ndarray:
        """Returns the calibrated probabilities (N,) of the positive class.

        Args:
            posts: Features whose `present` marks only modalities that the detector reads.
        """
        (logits,) = self.compute_regime_logits(posts, ["both"])
        return sigmoid(self.calibration.calibrate_logits(logits, posts.present))


def build_decision_rules(run: Run, policy: Policy) -> list[DecisionRule]:
    """Returns the rules of the main label and the harmful categories, in the order of `run.tasks`.

    Args:
        run: The run that decides, as from `Run.with_variant`.
        policy: The requested thresholds and targets.

    Raises:
        UserError: `policy` refers to something that the run lacks.
    """
    _validate_policy(run, policy)
    rules = []
    for task in run.tasks:
        task_policy = task.resolve_policy(policy)
        if task_policy is not None:
            rules.append(_build_decision_rule(task, task_policy))
    return rules


def log_thresholds(rules: Sequence[DecisionRule]) -> None:
    """Logs the warnings and notes of each rule's thresholds."""
    for rule in rules:
        for message in (*rule.thresholds.warnings, *rule.thresholds.notes):
            log.warning("Thresholds of %s: %s", rule.task.description, message)


def _validate_policy(run: Run, policy: Policy) -> None:
    if not run.main_task and (policy.base_rate or policy.review_budget):
        raise UserError(
            f"--base_rate and --review_budget need a main label, but {run.path} has only "
            "categories. Omit these flags."
        )
    binary_categories = [task.name for task in run.category_tasks if task.is_binary]
    if unknown_names := policy.parse_harmful_policies().keys() - binary_categories:
        raise UserError(
            f"--harmful={min(unknown_names)} is not a binary category of {run.path}. "
            f"Its binary categories: {format_list(binary_categories) or 'none'}."
        )


def _build_decision_rule(task: Task, policy: Policy) -> DecisionRule:
    calibration = task.positive_calibration
    thresholds = choose_thresholds(calibration, policy, task.detector.regimes)
    if task.is_biased:
        thresholds.warnings.append(BIASED_CALIBRATION_WARNING)
    return DecisionRule(
        task=task,
        calibration=calibration.with_base_rate(policy.base_rate),
        thresholds=thresholds,
        base_rate=policy.base_rate or calibration.positive_rate,
    )
