"""Evaluate a run with both modalities, with the image alone and with the text alone."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unisafe_jax.errors import UserError
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.jobs.options import EvaluationOptions
from unisafe_jax.records import Record, replace_nan_with_none
from unisafe_jax.runs.policy import Policy
from unisafe_jax.settings import define_flag

if TYPE_CHECKING:
    from unisafe_jax.evaluation.scores import SplitLogits
    from unisafe_jax.runs.run import Run
    from unisafe_jax.store.split import Split
    from unisafe_jax.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options(EvaluationOptions):
    split: str = define_flag("test", "The labelled split to evaluate on.")
    by: tuple[str, ...] = define_flag((), "Columns by whose values to group the error rates.")
    missing_rate: tuple[float, ...] = define_flag(
        (), "Evaluate with one modality removed from this fraction of the posts.", low=0, high=1
    )


SETTINGS = (Options, Policy)


@document_flags(SETTINGS)
def evaluate(run: PathArgument = None, **flags: Any) -> list[Record]:
    """Evaluates `run` on a `split`, which is test by default.

    Returns:
        A record for each variant, regime and seed, where a `seed` of None is the served ensemble;
        then one for each group of the columns in `by`; and then those of each `category`.
        docs/evaluation.md lists their fields.
    """
    return run_evaluation(ResolvedFlags(SETTINGS, flags, run=run))


def run_evaluation(flags: ResolvedFlags) -> list[Record]:
    """Returns the records of `evaluate` for flags that are already resolved."""
    from unisafe_jax.evaluation.missing_modalities import compute_missing_rate_records
    from unisafe_jax.evaluation.scores import score_split
    from unisafe_jax.jobs.loading import load_run
    from unisafe_jax.store.label_overrides import apply_label_file

    options = flags[Options]
    policy = flags[Policy]
    if options.by and options.missing_rate:
        raise UserError("--by and --missing_rate cannot be combined. Pass only one of them.")
    run = load_run(options.run, options.heads)
    store = apply_label_file(
        run.open_store(options.embeddings), options.labels, random_sample_only=True
    )
    split = _open_split(run, store, options.split)
    if options.missing_rate:
        _require_main_label(run, split, "--missing_rate")
        scores = score_split(run, split)
        _warn_about_empty_posts(scores)
        return replace_nan_with_none(compute_missing_rate_records(scores, options.missing_rate))
    if options.by:
        _require_main_label(run, split, "--by")
    return evaluate_split(run, store, split, options, policy)


def evaluate_split(
    run: Run, store: Store, split: Split, options: Options, policy: Policy
) -> list[Record]:
    """Returns the records of every task of `run` that `split` has labels for.

    Args:
        run: The run.
        store: The store of `split`.
        split: The posts.
        options: The flags, of which `by` and `encoder` are used.
        policy: The thresholds of the decision rates.

    Raises:
        UserError: If `split` has no labels for any task.
    """
    from unisafe_jax.evaluation.scores import create_missing_labels_error, evaluate_tasks

    records_by_task, main_scores = evaluate_tasks(run, split, retained_task=run.main_task)
    if not records_by_task:
        raise create_missing_labels_error(run.tasks, split)
    if main_scores:
        _warn_about_empty_posts(main_scores)
        main_records = records_by_task[main_scores.task.name]
        _add_decision_metrics(main_records, run, store, main_scores, options, policy)
    return replace_nan_with_none(
        record for task_records in records_by_task.values() for record in task_records
    )


def _add_decision_metrics(
    records: list[Record],
    run: Run,
    store: Store,
    scores: SplitLogits,
    options: Options,
    policy: Policy,
) -> None:
    """Adds the decision rates to the ensemble's `records`, and appends the records of --by."""
    from unisafe_jax.evaluation.audit import compute_audit_records
    from unisafe_jax.evaluation.decision_metrics import decide_split
    from unisafe_jax.jobs.segments import create_segment_encoder
    from unisafe_jax.runs.decision_rules import build_decision_rules, log_thresholds

    rules = build_decision_rules(run.with_variant(scores.served), policy)
    log_thresholds(rules)
    encoder = create_segment_encoder(run, store, options.encoder)
    decisions = decide_split(run, rules, store, scores.split, encoder)
    for record in records:
        if record["seed"] is None:
            record.update(decisions.compute_decision_rates(record["regime"], policy.base_rate))
    for column in options.by:
        records.extend(compute_audit_records(decisions, column))


def _open_split(run: Run, store: Store, name: str) -> Split:
    """Opens a split. If it is missing and the store has only training posts, says what to do."""
    if name not in store.split_names:
        splits = (store.open_split(other_name) for other_name in store.split_names)
        if all(run.infer_split_role(split.drop_unlabelled()) == "train" for split in splits):
            raise UserError(
                f"{store.path} has no split {name}, and the run was trained on all of its posts. "
                "For cross-validated metrics, run the report command; or name a store of new "
                "posts with --embeddings."
            )
    return store.open_split(name)


def _require_main_label(run: Run, split: Split, flag: str) -> None:
    if run.main_task is None:
        raise UserError(f"{flag} needs a main label, and {run.path} has only categories. Omit it.")
    if split.drop_unlabelled().labels is None:
        raise UserError(
            f"{flag} needs a main label, and {split.directory} has no labels for it. "
            "Name a labelled split with --split, or add labels with --labels."
        )


def _warn_about_empty_posts(scores: SplitLogits) -> None:
    if empty_count := int((~scores.present.any(1)).sum()):
        log.warning(
            "%d posts have no modality that the run reads. They are excluded from `posts` and the "
            "metrics, and count as reviewed in the decision rates.",
            empty_count,
        )
