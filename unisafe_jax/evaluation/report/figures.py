"""The report's figures. Each function returns a Matplotlib figure without saving it."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from unisafe_jax.evaluation.missing_modalities import CURVE_MISSING_RATES
from unisafe_jax.evaluation.report.paper_tables import REGIME_TITLES, PaperTableBuilder
from unisafe_jax.evaluation.scores import SplitLogits, find_scored_posts
from unisafe_jax.models.registry import FALLBACK_VARIANT
from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.posts.post import CLASS_NAMES
from unisafe_jax.runs.calibration import compute_reliability_curve
from unisafe_jax.runs.detector import LearningCurves
from unisafe_jax.runs.metrics import compute_confusion_matrix, compute_operating_points, sigmoid
from unisafe_jax.runs.run import Run

_MAX_SCATTER_POINTS = 1000
_MAX_CURVE_POINTS = 4000
_CLASS_COLORS = ("C0", "C3")
_MODALITY_MARKERS = ("o", "x")
_LEARNING_CURVE_TITLES = {
    "train_loss": "Training loss",
    "dev_loss": "Dev loss",
    "dev_auroc": "Dev AUROC",
}


def plot_gain_over_fallback(builder: PaperTableBuilder) -> Figure:
    """Plots the reference variant's AUROC minus that of fusion with fallback, by regime."""
    figure, (axes,) = _create_figure()
    regimes = builder.find_shared_regimes(FALLBACK_VARIANT)
    for x, regime in enumerate(regimes):
        gain = builder.compute_gain(FALLBACK_VARIANT, regime)
        seed_gains = np.subtract(
            builder.seed_metrics[builder.reference_variant, regime, "auroc"],
            builder.seed_metrics[FALLBACK_VARIANT, regime, "auroc"],
        )
        axes.bar(x, gain.value, 0.55, color="C0", alpha=0.45, label="Mean")
        axes.vlines(x + 0.08, *gain.interval, "black", label="95% interval")
        axes.plot(np.full(len(seed_gains), x - 0.08), seed_gains, ".", color="C0", label="Seeds")
        if x == 0:  # Later regimes repeat the same labels.
            _add_legend(figure, axes)
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.set_xticks(range(len(regimes)), [REGIME_TITLES[regime] for regime in regimes])
    title = _escape_mathtext(builder.scores.get_title(builder.reference_variant))
    axes.set_ylabel(f"AUROC, {title} minus fallback")
    return figure


def plot_missing_rate_curves(curves: dict[str, np.ndarray], scores: SplitLogits) -> Figure:
    """Plots each variant's AUROC (rates, seeds) against the missing-modality rate."""
    figure, (axes,) = _create_figure(width=9, height=4)
    for variant, curve in curves.items():
        _plot_mean_and_std(axes, CURVE_MISSING_RATES, curve, scores.get_title(variant))
    axes.set(xlabel="Missing-modality rate r", ylabel="AUROC")
    _add_legend(figure, axes)
    return figure


def plot_learning_curves(curves: Sequence[LearningCurves], run: Run) -> Figure:
    """Plots each variant's losses and dev AUROC by epoch."""
    figure, subplots = _create_figure(len(_LEARNING_CURVE_TITLES), width=12)
    for variant, metrics in curves:
        title = run.models.create_detector(variant).title
        for axes, (name, y_label) in zip(subplots, _LEARNING_CURVE_TITLES.items(), strict=True):
            epochs = np.arange(len(metrics[name])) + 1
            _plot_mean_and_std(axes, epochs, metrics[name], title)
            axes.set(xlabel="Epoch", ylabel=y_label)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(figure, subplots[0])
    return figure


def plot_roc_and_precision_recall(scores: SplitLogits, variant: str) -> Figure:
    """Plots both curves in each regime, from the mean logit of the seeds of `variant`."""
    figure, (roc_axes, precision_axes) = _create_figure(2, width=9, height=3.8)
    for regime, logits in scores.logits[variant].items():
        is_scored = find_scored_posts(logits)
        _, true_positives, false_positives = compute_operating_points(
            logits.mean(0)[is_scored], scores.labels[is_scored]
        )
        positions = np.linspace(0, len(true_positives) - 1, _MAX_CURVE_POINTS)
        indices = np.unique(positions.round().astype(int))
        true_positives = true_positives[indices]
        false_positives = false_positives[indices]
        recall = true_positives / max(true_positives[-1], 1)
        false_positive_rate = false_positives / max(false_positives[-1], 1)
        precision = true_positives / (true_positives + false_positives)
        roc_axes.plot(np.r_[0, false_positive_rate], np.r_[0, recall], label=REGIME_TITLES[regime])
        precision_axes.step(recall, precision, where="pre")
    roc_axes.plot([0, 1], [0, 1], ":", color="grey")
    roc_axes.set(xlabel="False-positive rate", ylabel="True-positive rate")
    roc_axes.legend(frameon=False, loc="lower right")
    precision_axes.axhline(scores.labels.mean(), linestyle=":", color="grey")
    precision_axes.set(xlabel="Recall", ylabel="Precision", ylim=(0, 1.02))
    return figure


def plot_confusion_matrices(scores: SplitLogits, variant: str) -> Figure:
    """Plots the confusion matrix of `variant` in each regime, averaged over seeds."""
    logits_by_regime = scores.logits[variant]
    regime_count = len(logits_by_regime)
    figure, subplots = _create_figure(regime_count, width=3.1 * regime_count, height=2.8)
    for axes, (regime, logits) in zip(subplots, logits_by_regime.items(), strict=True):
        is_scored = find_scored_posts(logits)
        labels = scores.labels[is_scored]
        counts = np.mean(
            [compute_confusion_matrix(seed_logits[is_scored], labels) for seed_logits in logits], 0
        )
        axes.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * counts.max())
        for (label, prediction), count in np.ndenumerate(counts):
            axes.text(prediction, label, f"{count:.1f}", ha="center", va="center")
        axes.set_xticks([0, 1], CLASS_NAMES)
        axes.set_yticks([0, 1], CLASS_NAMES)
        axes.set(title=REGIME_TITLES[regime], xlabel="Predicted", ylabel="Label")
    return figure


def plot_reliability_diagrams(scores: SplitLogits) -> Figure:
    """Plots the served ensemble's reliability in each regime, before and after calibration."""
    regime_count = len(scores.ensemble)
    figure, subplots = _create_figure(regime_count, width=1.6 + 3.1 * regime_count, height=3.2)
    for axes, (regime, ensemble) in zip(subplots, scores.ensemble.items(), strict=True):
        labels = scores.labels[ensemble.is_scored]
        series = [(ensemble.raw, "Raw", "C7"), (ensemble.calibrated, "Calibrated", "C0")]
        for logits, name, color in series:
            counts, probabilities, positive_rates = compute_reliability_curve(
                sigmoid(logits), labels
            )
            axes.plot(probabilities, positive_rates, color=color, linewidth=1, label=name)
            axes.scatter(probabilities, positive_rates, 300 * counts / counts.sum(), color)
        axes.plot([0, 1], [0, 1], ":", color="black")
        axes.set(title=REGIME_TITLES[regime], xlabel="Probability", ylabel="Fraction hateful")
    _add_legend(figure, subplots[0])
    return figure


def plot_shared_space(scores: SplitLogits, variant: str) -> Figure | None:
    """Plots the first seed's image and text projections on their first two principal components.

    Returns:
        None if `variant` has no space that both modalities share.
    """
    rows = np.random.default_rng(0).permutation(len(scores.labels))[:_MAX_SCATTER_POINTS]
    detector = scores.detectors[variant]
    posts = detector.mask_modalities(scores.split.read_features(rows))
    projections = detector.compute_projections(posts)
    if projections is None:
        return None
    projections -= projections[posts.present].mean(0)
    _, _, components = np.linalg.svd(projections[posts.present], full_matrices=False)
    # The padding supplies the second coordinate when the shared space has one dimension.
    coordinates = np.pad(projections @ components[:2].T, ((0, 0), (0, 0), (0, 1)))

    figure, (axes,) = _create_figure(width=7.5, height=4.2)
    for modality_index, modality in enumerate(MODALITIES):
        for label, class_name in enumerate(CLASS_NAMES):
            is_plotted = posts.present[:, modality_index] & (scores.labels[rows] == label)
            points = coordinates[is_plotted, modality_index]
            if len(points):
                axes.scatter(
                    points[:, 0],
                    points[:, 1],
                    s=14,
                    c=_CLASS_COLORS[label],
                    marker=_MODALITY_MARKERS[modality_index],
                    alpha=0.55,
                    label=f"{modality}, {class_name}",
                )
    axes.set(xlabel="First principal axis", ylabel="Second principal axis")
    _add_legend(figure, axes)
    return figure


def _create_figure(
    subplot_count: int = 1, width: float = 7, height: float = 3.6
) -> tuple[Figure, list[Axes]]:
    """Returns a figure of this size in inches, and its row of subplots."""
    figure = Figure((width, height), layout="constrained")
    subplots = list(figure.subplots(1, subplot_count, squeeze=False)[0])
    for axes in subplots:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, subplots


def _add_legend(figure: Figure, axes: Axes) -> None:
    """Adds the legend of `axes` to the right of all subplots."""
    handles, labels = axes.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False)


def _plot_mean_and_std(axes: Axes, x: np.ndarray, values: np.ndarray, title: str) -> None:
    """Plots the mean of `values` (points, seeds), with a band of one standard deviation."""
    mean = values.mean(1)
    std = values.std(1, ddof=min(1, values.shape[1] - 1))
    # Alternating styles keep a line visible below another one with equal values.
    line_style = "--" if len(axes.lines) % 2 else "-"
    (line,) = axes.plot(x, mean, line_style, label=_escape_mathtext(title))
    axes.fill_between(x, mean - std, mean + std, alpha=0.12, linewidth=0, color=line.get_color())


def _escape_mathtext(title: str) -> str:
    """Matplotlib parses the text between two dollar signs as a formula."""
    return title.replace("$", r"\$")
