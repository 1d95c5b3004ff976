"""Write a run's tables and figures as one HTML page, and as files for a paper."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unisafe_jax.files.checksums import hash_json
from unisafe_jax.files.manifest import is_output, read_manifest
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.jobs.options import EvaluationOptions
from unisafe_jax.records import Record
from unisafe_jax.runs.policy import Policy
from unisafe_jax.settings import define_flag

if TYPE_CHECKING:
    from unisafe_jax.runs.run import Run

_THUMBNAIL_SIZE = 320


@dataclass(frozen=True)
class Options(EvaluationOptions):
    out: Path | None = define_flag(
        None, "The output directory. Default: RUN-report, or RUN-report-STORE for another store."
    )
    splits: tuple[str, ...] = define_flag(
        (), "The splits to evaluate on. Default: every split that the run was not trained on."
    )
    by: tuple[str, ...] = define_flag((), "Columns by whose values to group the error rates.")
    beside_paper: bool = define_flag(
        False, "Show the paper's results on Hateful Memes dev next to the measured ones."
    )


SETTINGS = (Options, Policy)


@document_flags(SETTINGS)
def report(run: PathArgument = None, out: PathArgument = None, **flags: Any) -> list[Record]:
    """Writes the report of `run` to the directory `out`.

    Returns:
        A record with the `path` of each written file, the HTML page first.
    """
    from encode.thumbnails import ThumbnailRenderer
    from unisafe_jax.evaluation.report.builder import write_report
    from unisafe_jax.evaluation.report.options import ReportOptions
    from unisafe_jax.jobs.loading import load_run
    from unisafe_jax.jobs.segments import create_segment_encoder
    from unisafe_jax.store.label_overrides import apply_label_file

    resolved_flags = ResolvedFlags(SETTINGS, flags, run=run, out=out)
    options = resolved_flags[Options]
    loaded_run = load_run(options.run, options.heads)
    store = loaded_run.open_store(options.embeddings)
    store = apply_label_file(store, options.labels, random_sample_only=True)
    report_options = ReportOptions(
        policy=resolved_flags[Policy],
        by=options.by,
        beside_paper=options.beside_paper,
        load_thumbnails=ThumbnailRenderer(_THUMBNAIL_SIZE),
        segment_encoder=create_segment_encoder(loaded_run, store, options.encoder),
    )
    output_directory = options.out or _get_default_directory(loaded_run, options.embeddings)
    paths = write_report(loaded_run, store, output_directory, options.splits, report_options)
    return [{"path": str(path)} for path in paths]


def _get_default_directory(run: Run, embeddings: Path | None) -> Path:
    """Returns a directory next to the run that holds no report on a store other than this one."""
    run_path = run.path.resolve()
    directory = run_path.with_name(f"{run_path.name}-report")
    if embeddings is None:
        return directory
    store_path = embeddings.resolve()
    if store_path in [(run_path / path).resolve() for path in run.store_paths]:
        return directory
    directory = directory.with_name(f"{directory.name}-{store_path.name}")
    is_report = is_output(directory, ["report"])
    if is_report and read_manifest(directory, "report").get("store") != str(store_path):
        return directory.with_name(f"{directory.name}-{hash_json(str(store_path))[:6]}")
    return directory
