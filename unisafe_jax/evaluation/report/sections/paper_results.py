"""The paper's tables and figures, the paired differences, and the diagnostic plots."""

from unisafe_jax.evaluation.missing_modalities import (
    compute_draw_count,
    compute_missing_rate_curves,
)
from unisafe_jax.evaluation.report import figures
from unisafe_jax.evaluation.report.page import Section
from unisafe_jax.evaluation.report.paper_tables import PaperTableBuilder, build_curves_table
from unisafe_jax.evaluation.report.published_results import (
    HATEFUL_MEMES_DEV_SIZE,
    HATEFUL_MEMES_TRAIN_SIZE,
)
from unisafe_jax.evaluation.report.sections import SectionContext
from unisafe_jax.evaluation.scores import SplitLogits
from unisafe_jax.models.registry import FALLBACK_VARIANT

ORDER = 2


def add(section: Section, subject: SectionContext) -> None:
    """Adds the tables and figures for the variants that the run has."""
    scores = subject.scores
    show_published = subject.request.beside_paper or _has_hateful_memes_sizes(subject)
    builder = PaperTableBuilder(scores, subject.main, show_published)
    # Models from another paper replace tables with those of that paper.
    overrides = subject.run.models.build_result_tables(scores.seed_records)
    section.table("table2", overrides.get("table2") or builder.build_table_2())
    section.table("table3", builder.build_table_3())
    _add_figure_3(section, builder)
    section.table("table4", overrides.get("table4") or builder.build_table_4())
    _add_figure_4(section, scores)
    section.table("differences", builder.build_differences_table())
    _add_diagnostic_figures(section, scores, subject.main)


def _has_hateful_memes_sizes(subject: SectionContext) -> bool:
    return (
        subject.train is not None
        and len(subject.train.labels) == HATEFUL_MEMES_TRAIN_SIZE
        and len(subject.scores.split) == HATEFUL_MEMES_DEV_SIZE
    )


def _add_figure_3(section: Section, builder: PaperTableBuilder) -> None:
    regimes = builder.find_shared_regimes(FALLBACK_VARIANT)
    if not regimes:
        return
    if all(builder.is_gain_meaningful(FALLBACK_VARIANT, regime) for regime in regimes):
        note = "Above zero, the single model has a higher AUROC than three models with routing."
    else:
        note = "A model predicts only one class, so these gains are not meaningful. See Table 3."
    figure = figures.plot_gain_over_fallback(builder)
    section.add_figure("figure3", figure, "Figure 3. Gain over fusion with fallback", note)


def _add_figure_4(section: Section, scores: SplitLogits) -> None:
    curves = compute_missing_rate_curves(scores)
    if not curves:
        return
    note = (
        "Each modality is removed with probability r, but never both. Lines are the mean of "
        f"{compute_draw_count(len(scores.labels))} random draws, and bands are one standard "
        "deviation over seeds."
    )
    if "late_fusion" in curves:
        note += " Late fusion receives zeros for a missing modality."
    figure = figures.plot_missing_rate_curves(curves, scores)
    section.add_figure("figure4", figure, "Figure 4. Missing modalities", note)
    section.table("figure4", build_curves_table(curves, scores), folded=True)


def _add_diagnostic_figures(section: Section, scores: SplitLogits, variant: str) -> None:
    title = scores.get_title(variant)
    section.add_figure(
        "roc",
        figures.plot_roc_and_precision_recall(scores, variant),
        f"ROC and precision-recall curves of {title}",
        "Computed from the mean logit of the seeds. Dotted lines are chance. The precision is for "
        f"this split's base rate, {scores.labels.mean():.1%}.",
    )
    section.add_figure(
        "confusion",
        figures.plot_confusion_matrices(scores, variant),
        f"Confusion matrices of {title}",
        "Post counts, averaged over seeds, at an uncalibrated probability of 0.5.",
    )
    section.add_figure(
        "shared_space",
        figures.plot_shared_space(scores, variant),
        "The shared space",
        "Each post's image and text, as projected by the first seed.",
    )
