"""Compare runs or variants by their paired difference in AUROC, with its interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unisafe_jax.errors import UserError
from unisafe_jax.files.text import expand_user_path
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.records import Record, replace_nan_with_none
from unisafe_jax.settings import Settings, define_flag, define_required_flag

if TYPE_CHECKING:
    from unisafe_jax.evaluation.comparison import ComparisonEntry


@dataclass(frozen=True)
class Options(Settings):
    runs: tuple[str, ...] = define_required_flag(
        "The entries to compare, each RUN or RUN:VARIANT. The first is the baseline."
    )
    split: str = define_flag("test", "The labelled split to evaluate on.")
    embeddings: tuple[Path, ...] = define_flag(
        (), "One store for all runs, or one for each. Default: each run's training store."
    )
    heads: tuple[Path, ...] = define_flag(
        (), "The Python file that defines custom heads: one for all runs, or one for each."
    )
    labels: Path | None = define_flag(
        None, "A table with the columns id and label, which overrides the stores' labels."
    )


SETTINGS = (Options,)


@document_flags(SETTINGS)
def compare(runs: Sequence[PathArgument] | PathArgument = None, **flags: Any) -> list[Record]:
    """Compares each of `runs` with the first, on the posts of a `split` that all of them have.

    An entry is a run, which denotes its served variant, or `RUN:VARIANT`. A single entry is the
    baseline of its run's other variants.

    Returns:
        A record for each other entry and regime, and for each `category` that it shares with the
        baseline: `run`, `variant`, `baseline_run`, `baseline_variant`, `split`, `regime`, `posts`,
        `auroc`, `baseline_auroc`, and the `gain` with its 95% interval from `low` to `high`.
    """
    return run_comparison(ResolvedFlags(SETTINGS, flags, runs=runs))


def run_comparison(flags: ResolvedFlags) -> list[Record]:
    """Returns the records of `compare` for flags that are already resolved."""
    from unisafe_jax.evaluation.comparison import compute_comparison_records

    options = flags[Options]
    store_paths = _expand_paths("embeddings", options.embeddings, len(options.runs))
    heads_files = _expand_paths("heads", options.heads, len(options.runs))
    entries = [
        _load_entry(text, store_path, heads_file, options)
        for text, store_path, heads_file in zip(options.runs, store_paths, heads_files, strict=True)
    ]
    if len(entries) == 1:
        entries += _list_other_variants(entries[0])
    records = replace_nan_with_none(compute_comparison_records(entries))
    if not records:
        raise UserError(
            f"The --runs have no label that they all predict on a shared post of {options.split}. "
            "Compare runs with the same labels and modalities, on a labelled --split."
        )
    return records


def _expand_paths(flag: str, paths: Sequence[Path], run_count: int) -> list[Path | None]:
    """Returns a value of `flag` for each run, or None for each if the flag was not passed."""
    if not paths:
        return [None] * run_count
    if len(paths) == 1:
        return [paths[0]] * run_count
    if len(paths) != run_count:
        raise UserError(
            f"--{flag} has {len(paths)} values, and --runs has {run_count}. "
            "Pass one value for all runs, or one for each."
        )
    return list(paths)


def _parse_entry(text: str) -> tuple[Path, str]:
    """Splits RUN or RUN:VARIANT into a path and a variant. A run's path can contain a colon."""
    if expand_user_path(text).is_dir():
        return expand_user_path(text), ""
    path, _, variant = text.rpartition(":")
    return expand_user_path(path or text), variant


def _load_entry(
    text: str, store_path: Path | None, heads_file: Path | None, options: Options
) -> ComparisonEntry:
    from unisafe_jax.evaluation.comparison import ComparisonEntry
    from unisafe_jax.jobs.loading import load_run
    from unisafe_jax.store.label_overrides import apply_label_file

    run_path, variant = _parse_entry(text)
    run = load_run(run_path, heads_file)
    store = apply_label_file(run.open_store(store_path), options.labels, random_sample_only=True)
    split = store.open_split(options.split)
    return ComparisonEntry(run, run.with_variant(variant).tasks, split)


def _list_other_variants(baseline: ComparisonEntry) -> list[ComparisonEntry]:
    """Returns an entry for each variant of the baseline's run that the baseline does not use."""
    entries = [
        baseline._replace(tasks=baseline.run.with_variant(variant).tasks)
        for task in baseline.tasks
        for variant in task.variants
        if variant != task.variant
    ]
    if not entries:
        raise UserError(f"{baseline.run.path} has only one variant. Add a second run to --runs.")
    return entries
