"""The served ensemble's decisions and calibration on a split."""

from unisafe_jax.evaluation.report import figures
from unisafe_jax.evaluation.report.decisions import add_decision_tables
from unisafe_jax.evaluation.report.page import Section
from unisafe_jax.evaluation.report.paper_tables import build_ensemble_table
from unisafe_jax.evaluation.report.sections import SectionContext

ORDER = 1


def add(section: Section, subject: SectionContext) -> None:
    """Adds nothing if the served variant can score no post of the split."""
    scores = subject.scores
    if not scores.ensemble:
        return
    add_decision_tables(section, subject.outcomes, subject.request)
    section.table("ensemble", build_ensemble_table(scores))
    section.add_figure(
        "reliability",
        figures.plot_reliability_diagrams(scores),
        f"Reliability of the served ensemble, {scores.get_title(scores.served)}",
        "The dotted line is perfect calibration. A point's area is proportional to its number of "
        "posts. --base_rate is not applied here.",
    )
