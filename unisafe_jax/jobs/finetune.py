"""Fine-tune whole text and image models and fuse them, as ID4Fusion does."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from encode.options import ExportOptions, Hardware
from unisafe_jax.id4fusion.config import FinetuneConfig
from unisafe_jax.jobs import evaluate as evaluate_job
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import InMemoryTable
from unisafe_jax.records import Record
from unisafe_jax.runs.policy import Policy
from unisafe_jax.settings import Settings, define_flag, define_required_flag

if TYPE_CHECKING:
    from unisafe_jax.runs.result_table import ResultTable
    from unisafe_jax.runs.run import Run
    from unisafe_jax.store.split import Split
    from unisafe_jax.store.store import Store


@dataclass(frozen=True)
class Options(Settings):
    data: Path | InMemoryTable = define_required_flag("A table of posts, or a directory of tables.")
    out: Path = define_required_flag("The directory to write the run to.")
    join: Path | None = define_flag(
        None, "A run from the train command, to fuse with the fine-tuned models."
    )
    heads: Path | None = define_flag(
        None, "The Python file that defines the custom heads of the --join run, if it has any."
    )


SETTINGS = (Options, FinetuneConfig, TableOptions, ExportOptions, Hardware)


@document_flags(SETTINGS)
def finetune(data: Any = None, out: PathArgument = None, **flags: Any) -> list[Record]:
    """Fine-tunes on the posts in `data`, and writes the run `out`, unless that is up to date.

    Returns:
        The records of `evaluate` for each split that training did not use, or else for dev.
    """
    run = run_finetuning(ResolvedFlags(SETTINGS, flags, data=data, out=out))
    store = run.open_store()
    options = evaluate_job.Options(run=run.path)
    records = []
    for split in _select_evaluation_splits(run, store):
        records += evaluate_job.evaluate_split(run, store, split, options, Policy())
    return records


def run_finetuning(flags: ResolvedFlags) -> Run:
    """Writes the run, unless it is up to date, and returns it as loaded from disk."""
    from unisafe_jax.id4fusion.pipeline import finetune_run
    from unisafe_jax.jobs.loading import load_run

    options = flags[Options]
    joined_run = load_run(options.join, options.heads) if options.join else None
    finetune_run(
        options.data,
        options.out,
        flags[FinetuneConfig],
        flags[TableOptions],
        flags[ExportOptions],
        flags[Hardware],
        flags.as_flagfile("finetune"),
        joined_run,
    )
    return load_run(options.out, options.heads)


def build_summary_tables(run: Run, hardware: Hardware) -> list[ResultTable]:
    """Returns the fusion weights, then each evaluated split's metrics, confusion matrix and errors.

    Args:
        run: A fine-tuned run.
        hardware: Where the models run, if segments of the posts must be encoded.
    """
    from unisafe_jax.evaluation.console_tables import (
        build_confusion_table,
        build_errors_table,
        find_worst_errors,
    )
    from unisafe_jax.evaluation.decision_metrics import decide_split
    from unisafe_jax.evaluation.scores import score_split
    from unisafe_jax.jobs.segments import create_segment_encoder
    from unisafe_jax.runs.decision_rules import build_decision_rules

    store = run.open_store()
    encoder = create_segment_encoder(run, store, hardware=hardware)
    tables = [run.models.build_training_tables()["weights"]]
    for split in _select_evaluation_splits(run, store):
        scores = score_split(run, split)
        metrics_table = run.models.build_result_tables(scores.seed_records)["table2"]
        tables.append(replace(metrics_table, note=f"{metrics_table.note} {scores.caveat}".strip()))
        tables.append(build_confusion_table(scores, scores.served))
        rules = build_decision_rules(run.with_variant(scores.served), Policy())
        decisions = decide_split(run, rules, store, scores.split, encoder)
        tables.append(build_errors_table(decisions, find_worst_errors(decisions)))
    return tables


def _select_evaluation_splits(run: Run, store: Store) -> list[Split]:
    """Returns the labelled splits that training did not use, or else the validation split."""
    used_names = [reference.name for reference in run.splits]
    splits = []
    for name in store.list_labelled_splits():
        if name in used_names:
            continue
        split = store.open_split(name).drop_unlabelled()
        if split.has_both_classes() and split.present.any():
            splits.append(split)
    return splits or [store.open_split(used_names[-1])]
