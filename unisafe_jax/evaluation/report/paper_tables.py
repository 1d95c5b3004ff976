"""The paper's tables for one split, with confidence intervals, and the ensemble's tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from unisafe_jax.evaluation.bootstrap import (
    RESAMPLE_COUNT,
    BootstrapEstimate,
    compute_bootstrap_aurocs,
)
from unisafe_jax.evaluation.console_tables import METRIC_TITLES
from unisafe_jax.evaluation.missing_modalities import CURVE_MISSING_RATES
from unisafe_jax.evaluation.report.published_results import PUBLISHED_METRICS
from unisafe_jax.evaluation.scores import SplitLogits
from unisafe_jax.models.registry import FALLBACK_VARIANT
from unisafe_jax.runs.calibration import RELIABILITY_BIN_COUNT, compute_calibration_error
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.metrics import sigmoid
from unisafe_jax.runs.result_table import ResultTable, format_mean_and_std
from unisafe_jax.runs.task import Task

REGIME_TITLES = {"both": "Image and text", "image": "Image alone", "text": "Text alone"}
_TABLE_2_VARIANTS = ("image_only", "text_only", "late_fusion", "unisafe")
_TABLE_4_VARIANTS = ("unisafe", "no_align", "no_moddrop", "imputed_fusion")
_ENSEMBLE_HEADER = ("Method", "Input", "AUROC", "Interval", "ECE")
_INTERVAL_NOTE = f"95% intervals come from {RESAMPLE_COUNT} resamples of the posts and the seeds."


def format_interval(estimate: BootstrapEstimate, sign: str = "") -> str:
    """Formats the 95% interval of `estimate`. A `sign` of `+` shows the sign of positive bounds."""
    low, high = estimate.interval
    return f"[{low:{sign}.4f}, {high:{sign}.4f}]"


class PaperTableBuilder:
    """Builds the paper's tables from the main label's logits on one split.

    Args:
        scores: The logits.
        reference_variant: The variant that each other one is compared with.
        show_published: Whether each measured column is followed by the paper's values.

    Attributes:
        seed_metrics: Each seed's value, by variant, regime and metric.
    """

    def __init__(self, scores: SplitLogits, reference_variant: str, show_published: bool) -> None:
        self.scores = scores
        self.reference_variant = reference_variant
        self._show_published = show_published
        self.seed_metrics: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        for record in scores.seed_records:
            for metric in METRIC_TITLES:
                key = (record["variant"], record["regime"], metric)
                self.seed_metrics[key].append(record[metric])
        logits = {
            (variant, regime): regime_logits
            for variant, logits_by_regime in scores.logits.items()
            for regime, regime_logits in logits_by_regime.items()
        }
        self._aurocs = compute_bootstrap_aurocs(logits, scores.labels)

    def build_table_2(self) -> ResultTable:
        """Returns the metrics of each variant in its primary regime."""
        rows = []
        for variant in self._select_variants(_TABLE_2_VARIANTS):
            regime = self.scores.get_primary_regime(variant)
            row = [self.scores.get_title(variant), REGIME_TITLES[regime]]
            for metric in METRIC_TITLES:
                row += self._format_metric(variant, regime, metric)
            row.append(format_interval(self._aurocs[variant, regime]))
            rows.append(row)
        metric_header = self._format_header(METRIC_TITLES.values())
        header = ["Method", "Input", *metric_header, "AUROC interval"]
        note = f"{self._format_note()} {_INTERVAL_NOTE}"
        return ResultTable(header, rows, "Table 2. Main results", note)

    def build_table_3(self) -> ResultTable:
        """Returns the AUROC of the reference variant and of fusion with fallback, by regime."""
        rows = []
        for regime in self.find_shared_regimes(FALLBACK_VARIANT):
            gain, interval, _ = self._format_gain(FALLBACK_VARIANT, regime)
            fallback_cells = self._format_metric(FALLBACK_VARIANT, regime, "auroc")
            reference_cells = self._format_metric(self.reference_variant, regime, "auroc")
            rows.append([REGIME_TITLES[regime], *fallback_cells, *reference_cells, gain, interval])
        titles = ["Fusion with fallback", self.scores.get_title(self.reference_variant)]
        header = ["Input", *self._format_header(titles), "Gain", "Interval"]
        title = "Table 3. Any-subset robustness (AUROC)"
        return ResultTable(header, rows, title, self._format_note())

    def build_table_4(self) -> ResultTable:
        """Returns the AUROC of the ablations in each regime."""
        rows = []
        for variant in self._select_variants(_TABLE_4_VARIANTS):
            row = [self.scores.get_title(variant)]
            for regime in REGIMES:
                row += self._format_metric(variant, regime, "auroc")
            rows.append(row)
        header = ["Method", *self._format_header(REGIME_TITLES.values())]
        title = "Table 4. Ablations and one-checkpoint baseline (AUROC)"
        return ResultTable(header, rows, title, self._format_note())

    def build_differences_table(self) -> ResultTable:
        """Returns the reference variant's paired AUROC gain over each other variant."""
        rows = [
            [
                self.scores.get_title(variant),
                REGIME_TITLES[regime],
                *self._format_gain(variant, regime),
            ]
            for variant in self.scores.logits
            for regime in self.find_shared_regimes(variant)
        ]
        header = ["Against", "Input", "AUROC gain", "Interval", "Conclusion"]
        reference_title = self.scores.get_title(self.reference_variant)
        title = f"Paired differences: {reference_title} minus each other method"
        note = (
            f"{_INTERVAL_NOTE} Both methods use the same resamples. The intervals are not "
            "corrected for multiple comparisons."
        )
        return ResultTable(header, rows, title, note)

    def find_shared_regimes(self, variant: str) -> list[str]:
        """Returns the regimes in which another `variant` can be compared with the reference."""
        if variant == self.reference_variant or variant not in self.scores.logits:
            return []
        reference_regimes = self.scores.logits[self.reference_variant]
        return [regime for regime in reference_regimes if regime in self.scores.logits[variant]]

    def compute_gain(self, variant: str, regime: str) -> BootstrapEstimate:
        """Returns the reference variant's AUROC minus that of `variant`."""
        return self._aurocs[self.reference_variant, regime] - self._aurocs[variant, regime]

    def is_gain_meaningful(self, variant: str, regime: str) -> bool:
        """Returns False if `variant` or the reference has a seed that predicts only one class."""
        return not any(
            self.scores.has_constant_predictions(name, regime)
            for name in (self.reference_variant, variant)
        )

    def _select_variants(self, table_variants: Sequence[str]) -> list[str]:
        """Returns those of `table_variants` that the run has, then any that the paper lacks."""
        published_variants = {variant for variant, _ in PUBLISHED_METRICS}
        return [
            *(variant for variant in table_variants if variant in self.scores.logits),
            *(variant for variant in self.scores.logits if variant not in published_variants),
        ]

    def _format_metric(self, variant: str, regime: str, metric: str) -> list[str]:
        """Returns the measured cell, and with `show_published` the paper's cell."""
        cell = ""
        if values := self.seed_metrics.get((variant, regime, metric)):
            cell = format_mean_and_std(values)
            if self.scores.has_constant_predictions(variant, regime):
                cell += " †"
        if not self._show_published:
            return [cell]
        return [cell, PUBLISHED_METRICS.get((variant, regime), {}).get(metric, "")]

    def _format_header(self, titles: Iterable[str]) -> list[str]:
        header = []
        for title in titles:
            header.append(title)
            if self._show_published:
                header.append(f"{title}, paper")
        return header

    def _format_note(self) -> str:
        note = f"Mean ± standard deviation over {len(self.scores.seeds)} seeds."
        if any(self.scores.has_constant_predictions(*key) for key in self._aurocs):
            note += " † A seed predicts only one class, so this value supports no conclusion."
        if self._show_published:
            note += " The paper's values are for Hateful Memes dev."
        return note

    def _format_gain(self, variant: str, regime: str) -> tuple[str, str, str]:
        """Returns the cells of the gain over `variant`, its interval and the conclusion."""
        gain = self.compute_gain(variant, regime)
        if not self.is_gain_meaningful(variant, regime):
            return f"{gain.value:+.4f} †", "n/a", "no claim: a model predicts only one class"
        low, high = gain.interval
        if low > 0:
            conclusion = "better"
        elif high < 0:
            conclusion = "worse"
        else:
            conclusion = "no clear difference"
        return f"{gain.value:+.4f}", format_interval(gain, "+"), conclusion


def build_curves_table(curves: dict[str, np.ndarray], scores: SplitLogits) -> ResultTable:
    """Returns the values of Figure 4, from each variant's AUROC (rates, seeds)."""
    rows = [
        [f"{rate:.1f}", *(format_mean_and_std(curve[index]) for curve in curves.values())]
        for index, rate in enumerate(CURVE_MISSING_RATES)
    ]
    return ResultTable(["r", *map(scores.get_title, curves)], rows, "Values of Figure 4")


def build_ensemble_table(scores: SplitLogits) -> ResultTable:
    """Returns the served ensemble's AUROC and calibration error in each regime."""
    rows = []
    for regime, ensemble in scores.ensemble.items():
        labels = scores.labels[ensemble.is_scored]
        title = scores.get_title(scores.served)
        row = _format_ensemble_row(title, regime, ensemble.calibrated, labels)
        uncalibrated_error = compute_calibration_error(sigmoid(ensemble.raw), labels)
        rows.append([*row, f"{uncalibrated_error:.3f}"])
    note = (
        "Intervals resample the posts. ECE is the expected calibration error over "
        f"{RELIABILITY_BIN_COUNT} bins."
    )
    return ResultTable([*_ENSEMBLE_HEADER, "ECE uncalibrated"], rows, "The served ensemble", note)


def build_out_of_fold_table(main_task: Task, fold_count: int) -> ResultTable:
    """Returns each variant's cross-validated AUROC and calibration error in each regime."""
    rows = []
    for variant, (calibration,) in main_task.calibrations.items():
        title = main_task.create_detector(variant).title
        for regime_index, regime in enumerate(REGIMES):
            logits, labels = calibration.calibrate_held_out_logits(regime_index)
            if len(labels):
                rows.append(_format_ensemble_row(title, regime, logits, labels))
    note = (
        f"Each post is scored by the one of {fold_count} folds that held it out. The AUROC is "
        "computed over all posts together, whereas the ranking shows the mean over folds. These "
        "scores were used to select the epoch and to calibrate, so they are slightly optimistic."
    )
    return ResultTable(_ENSEMBLE_HEADER, rows, "Cross-validation", note)


def _format_ensemble_row(
    title: str, regime: str, logits: np.ndarray, labels: np.ndarray
) -> list[str]:
    """Returns the cells of _ENSEMBLE_HEADER for calibrated `logits` (N,) and `labels` (N,)."""
    auroc = compute_bootstrap_aurocs({regime: logits[None]}, labels)[regime]
    calibration_error = compute_calibration_error(sigmoid(logits), labels)
    return [
        title,
        REGIME_TITLES[regime],
        format_mean_and_std([auroc.value]),
        format_interval(auroc),
        f"{calibration_error:.3f}",
    ]
