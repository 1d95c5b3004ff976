"""The tables of per-class metrics, which the console and the report show for categories."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from unisafe_jax.evaluation.scores import describe_overlap
from unisafe_jax.records import Record
from unisafe_jax.runs.detector import REGIMES
from unisafe_jax.runs.metrics import compute_multiclass_metrics
from unisafe_jax.runs.result_table import ResultTable, format_mean
from unisafe_jax.runs.task import Task

_COLUMNS = {
    "category": "category",
    "regime": "regime",
    "posts": "posts",
    "accuracy": "accuracy",
    "auroc": "AUROC",
    "macro_f1": "macro-F1",
}


def build_category_tables(records: Iterable[Record]) -> dict[str, ResultTable]:
    """Returns a summary of all categories and each one's confusion matrix, by file name.

    Args:
        records: Records of any tasks. The tables show the ensembles that have a `category`, and
            the result is empty if there are none.
    """
    ensembles = [record for record in records if record["category"] and record["seed"] is None]
    if not ensembles:
        return {}
    tables = {"categories": _build_summary_table(ensembles)}
    groups = itertools.groupby(ensembles, lambda record: record["category"])
    for number, (_, category_records) in enumerate(groups, 1):
        # A category's first record is of the regime with the most modalities.
        tables[f"category{number}"] = _build_confusion_table(next(category_records))
    return tables


def compute_held_out_records(task: Task) -> Iterator[Record]:
    """Yields the calibrated ensemble's per-class metrics on the validation posts, by regime."""
    for regime_index, regime in enumerate(REGIMES):
        probabilities, labels = task.compute_held_out_probabilities(regime_index)
        if len(labels):
            yield {
                "variant": task.variant,
                "category": task.category,
                "seed": None,
                "regime": regime,
                **compute_multiclass_metrics(probabilities, labels),
                "classes": list(task.classes),
                "posts": len(labels),
            }


def _build_summary_table(records: Sequence[Record]) -> ResultTable:
    caveat = describe_overlap(
        seen_count=max(record.get("seen_posts", 0) for record in records),
        trained_count=max(record.get("trained_posts", 0) for record in records),
    )
    note = f"The AUROC is the mean of the classes' one-vs-rest AUROCs. {caveat}"
    return ResultTable.from_records(records, _COLUMNS, "Categories", note.strip())


def _build_confusion_table(record: Record) -> ResultTable:
    header = ["label", *(f"predicted {name}" for name in record["classes"]), "AUROC"]
    classes = zip(record["classes"], record["confusion"], record["class_aurocs"], strict=True)
    rows = [[name, *map(str, counts), format_mean(auroc)] for name, counts, auroc in classes]
    return ResultTable(header, rows, f"Confusion matrix of {record['category']}")
