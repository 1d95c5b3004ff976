"""Selects the splits of a report, builds its sections, and writes its directory."""

import logging
import stat
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from unisafe_jax.errors import UserError
from unisafe_jax.evaluation.category_tables import build_category_tables, compute_held_out_records
from unisafe_jax.evaluation.decision_metrics import (
    SplitDecisions,
    decide_out_of_fold,
    decide_split,
)
from unisafe_jax.evaluation.report import figures
from unisafe_jax.evaluation.report.decisions import add_decision_tables
from unisafe_jax.evaluation.report.options import ReportOptions
from unisafe_jax.evaluation.report.overview import add_overview, add_traffic_estimates
from unisafe_jax.evaluation.report.page import Section, write_page
from unisafe_jax.evaluation.report.paper_tables import build_out_of_fold_table
from unisafe_jax.evaluation.report.sections import SectionContext
from unisafe_jax.evaluation.scores import SplitLogits, evaluate_tasks
from unisafe_jax.files.atomic_output import write_directory_atomically
from unisafe_jax.files.manifest import MANIFEST_FILE, list_written_paths, write_manifest
from unisafe_jax.plugins import import_submodules
from unisafe_jax.posts.post import UNLABELLED
from unisafe_jax.posts.split_names import infer_split_name
from unisafe_jax.runs.decision_rules import (
    BIASED_CALIBRATION_WARNING,
    MAIN_RULE_INDEX,
    build_decision_rules,
)
from unisafe_jax.runs.run import Run
from unisafe_jax.store.concat_dataset import ConcatDataset
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store

log = logging.getLogger(__name__)
_PAGE_FILE = "report.html"
_MAX_EXPANDED_ROWS = 20
# The overview uses the posts with the lowest rank: those that influenced the run the least.
_UNSEEN_RANK, _OUT_OF_FOLD_RANK, _SEEN_RANK = range(3)
_OUT_OF_FOLD_CAVEAT = (
    "These figures omit the posts that a harmful category sends to review or flags."
)


class _OverviewCandidate(NamedTuple):
    """Decisions on labelled posts, which the overview can be computed from."""

    rank: int
    decisions: SplitDecisions
    caveat: str


def write_report(
    run: Run,
    store: Store,
    output_directory: Path,
    split_names: Sequence[str],
    options: ReportOptions,
) -> list[Path]:
    """Writes the report of a run, and replaces any earlier report in `output_directory`.

    Args:
        run: The run.
        store: The store to evaluate it on.
        output_directory: Where the report appears once it is complete.
        split_names: The splits to evaluate. If empty, each split that the run was not trained on.
        options: The other flags.

    Returns:
        The paths of the written files, the HTML page first.

    Raises:
        UserError: If there are no posts to report on.
    """
    builder = _ReportBuilder(run, store, split_names, options)
    input_paths = [run.path, store.path]
    with write_directory_atomically(
        output_directory, "report", overwrite=True, inputs=input_paths
    ) as staging_directory:
        if not output_directory.exists():
            _restrict_permissions(staging_directory, input_paths)
        sections = builder.build_sections(staging_directory)
        run_details = _describe_run(run, store)
        write_page(staging_directory / _PAGE_FILE, run.path.resolve().name, run_details, sections)
        manifest = {"splits": builder.main_label_split_names, "store": str(store.path.resolve())}
        write_manifest(staging_directory, "report", manifest)
    other_names = sorted(list_written_paths(output_directory) - {_PAGE_FILE, MANIFEST_FILE})
    other_paths = [output_directory / name for name in other_names]
    return [output_directory / _PAGE_FILE, *filter(Path.is_file, other_paths)]


class _ReportBuilder:
    """Builds the sections of one report. The arguments are those of `write_report`."""

    def __init__(
        self, run: Run, store: Store, split_names: Sequence[str], options: ReportOptions
    ) -> None:
        self._run = run
        self._store = store
        self._options = options
        self._rules = build_decision_rules(run, options.policy)
        self._has_explicit_splits = bool(split_names)
        self._splits = [
            store.open_split(name, "splits") for name in split_names or store.split_names
        ]
        self._decisions_by_split: dict[str, SplitDecisions] = {}
        self._overview_candidates: list[_OverviewCandidate] = []
        # The splits on which the main label has been evaluated.
        self.main_label_split_names: list[str] = []

    def build_sections(self, directory: Path) -> list[Section]:
        """Returns the sections in page order, and writes their files below `directory`."""
        sections = []
        for split in self._select_evaluation_splits():
            if section := self._build_split_section(split, directory / split.name):
                sections.append(section)
        if self._run.config.get("folds"):
            sections.append(self._build_cross_validation_section(directory))
        overview = self._build_overview_section(directory)
        if overview.items:
            sections.insert(0, overview)
        if not sections:
            raise UserError(
                f"{self._store.path} has no split to evaluate, other than the run's training "
                "split. Name another store with --embeddings, or train with --folds."
            )
        if self._options.by and not self._overview_candidates:
            raise UserError(
                f"--by needs posts of {self._store.path} that have a main label and were not used "
                "for training. Name another store with --embeddings, or omit --by."
            )
        return [*sections, _build_training_section(self._run, directory)]

    def _select_evaluation_splits(self) -> list[Split]:
        splits = self._splits
        if not self._has_explicit_splits:
            splits = [split for split in splits if not _is_training_split(self._run, split)]
        # Splits that had no role in training come first, since their metrics are unbiased.
        return sorted(
            splits,
            key=lambda split: self._run.infer_split_role(split.drop_unlabelled()) is not None,
        )

    def _build_split_section(self, split: Split, directory: Path) -> Section | None:
        """Returns None if no task can be evaluated on `split`."""
        log.info("Evaluating %s.", split.name)
        records_by_task, main_scores = evaluate_tasks(
            self._run, split, self._run.main_task, skip_single_class=not self._has_explicit_splits
        )
        records = [record for task_records in records_by_task.values() for record in task_records]
        if not records:
            return None
        section = Section(f"Split {split.name}: {len(split.drop_unlabelled())} posts", directory)
        if main_scores:
            self._add_plugin_content(section, split, main_scores)
        for name, table in build_category_tables(records).items():
            section.table(name, table)
        return section

    def _add_plugin_content(self, section: Section, split: Split, scores: SplitLogits) -> None:
        """Calls each module of the `sections` package with the main label's logits."""
        decisions = self._decide_split(split)
        rank = _UNSEEN_RANK if scores.role is None else _SEEN_RANK
        self._overview_candidates.append(_OverviewCandidate(rank, decisions, scores.caveat))
        self.main_label_split_names.append(split.name)
        section.caveat = scores.caveat
        context = SectionContext(self._run, scores, self._training_posts, decisions, self._options)
        plugins = import_submodules(f"{__package__}.sections")
        for plugin in sorted(plugins, key=lambda module: module.ORDER):
            plugin.add(section, context)

    def _build_cross_validation_section(self, directory: Path) -> Section:
        section = Section("Cross-validation", directory)
        if main_task := self._run.main_task:
            table = build_out_of_fold_table(main_task, self._run.config["folds"])
            section.table("out_of_fold", table)
            main_rule = self._rules[MAIN_RULE_INDEX]
            if decisions := decide_out_of_fold(self._run, main_rule, self._store):
                add_decision_tables(section, decisions, self._options)
                caveat = _OUT_OF_FOLD_CAVEAT if len(self._rules) > 1 else ""
                candidate = _OverviewCandidate(_OUT_OF_FOLD_RANK, decisions, caveat)
                self._overview_candidates.append(candidate)
        records = [record for task in self._run.tasks for record in compute_held_out_records(task)]
        for name, table in build_category_tables(records).items():
            section.table(name, table)
        return section

    def _build_overview_section(self, directory: Path) -> Section:
        section = Section("Summary", directory)
        traffic = self._decide_unlabelled_splits()
        if self._overview_candidates:
            best = min(self._overview_candidates, key=lambda candidate: candidate.rank)
            section.caveat = best.caveat
            add_overview(section, best.decisions, traffic, self._options)
        else:
            add_traffic_estimates(section, traffic)
        if any(task.is_biased for task in self._run.tasks):
            section.caveat = f"{section.caveat} {BIASED_CALIBRATION_WARNING}".strip()
        return section

    def _decide_unlabelled_splits(self) -> list[SplitDecisions]:
        """Returns the decisions on each split in which some posts lack the main label."""
        main_task = self._run.main_task
        if main_task is None:
            return []
        return [
            self._decide_split(split)
            for split in self._splits
            if UNLABELLED in main_task.read_labels(split)
        ]

    def _decide_split(self, split: Split) -> SplitDecisions:
        if split.name not in self._decisions_by_split:
            self._decisions_by_split[split.name] = decide_split(
                self._run, self._rules, self._store, split, self._options.segment_encoder
            )
        return self._decisions_by_split[split.name]

    @cached_property
    def _training_posts(self) -> ConcatDataset | None:
        posts = self._run.load_training_posts(self._store)
        if posts is None and self._run.models.takes_embeddings:
            log.warning("The training posts were not found, so near-duplicates are not counted.")
        return posts


def _is_training_split(run: Run, split: Split) -> bool:
    """A held-out split that merely repeats training posts is not one: it gets a caveat instead."""
    if run.infer_split_role(split.drop_unlabelled()) != "train":
        return False
    was_used = any(reference.name == split.name for reference in run.first_store_splits)
    return was_used or infer_split_name(split.name) in (None, "train")


def _restrict_permissions(directory: Path, input_paths: Sequence[Path]) -> None:
    """The report quotes captions, so it grants other users no access that an input denies."""
    mode = directory.stat().st_mode
    for path in input_paths:
        mode &= path.stat().st_mode
    directory.chmod(stat.S_IMODE(mode) | stat.S_IRWXU)


def _build_training_section(run: Run, directory: Path) -> Section:
    section = Section("Training", directory)
    for name, table in run.models.build_training_tables().items():
        section.table(name, table, folded=len(table.rows) > _MAX_EXPANDED_ROWS)
    if curves := run.models.load_learning_curves():
        figure = figures.plot_learning_curves(curves, run)
        section.add_figure(
            "learning", figure, "Learning curves", "Bands are one standard deviation."
        )
    return section


def _describe_run(run: Run, store: Store) -> dict[str, str]:
    """Returns the entries of the page's last section, by heading."""
    details = {
        "Model": run.compute_model_name(),
        "Store": "/".join(store.path.resolve().parts[-2:]),
        "Splits": "; ".join(f"{reference.name} as {reference.role}" for reference in run.splits),
        "Epochs": str(run.config["epochs"]),
        **run.models.get_summary_fields(),
    }
    if run.encoder:
        details["Encoder"] = _describe_encoder(run.encoder)
        details["Content"] = (
            "Collapsed tables show captions and images, which may be offensive or private."
        )
    return details


def _describe_encoder(settings: EncoderSettings) -> str:
    backbones = ", ".join(map(str, settings.backbones))
    image_preprocessing = settings.resize
    if settings.image_size:
        image_preprocessing += f" to {settings.image_size} pixels"
    if settings.int8:
        image_preprocessing += ", in 8 bits"
    return f"{backbones}; images: {image_preprocessing}; long captions: {settings.long_text}"
