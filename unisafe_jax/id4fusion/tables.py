"""The result tables of a fine-tuned run, for the console and the report."""

import itertools
from collections.abc import Sequence

from unisafe_jax.id4fusion.members import MemberRecord
from unisafe_jax.records import Record
from unisafe_jax.runs.result_table import ResultTable


def format_title(name: str) -> str:
    """Converts `text_ensemble` to `Text ensemble`. A member's name, which has a dot, is kept."""
    return name if "." in name else name.replace("_", " ").capitalize()


def build_variant_table(records: Sequence[Record]) -> ResultTable:
    """Returns the paper's Table 2.

    Args:
        records: The records of `evaluate` for one split. Each variant's first record is used, which
            is that of the regime with the most modalities.
    """
    rows = [
        next(variant_records) | {"variant": format_title(variant)}
        for variant, variant_records in itertools.groupby(records, lambda record: record["variant"])
    ]
    headings = {
        "variant": "Classifier",
        "posts": "Posts",
        "precision_hateful": "Hate precision",
        "recall_hateful": "Hate recall",
        "macro_f1": "Macro-F1",
        "accuracy": "Accuracy",
        "auroc": "AUROC",
    }
    return ResultTable.from_records(
        rows,
        headings,
        f"Table 2. Members, ensembles and fusion on {records[0]['split']}",
        "The threshold is an uncalibrated probability of 0.5. Each row counts only the posts that "
        "its classifier can read.",
    )


def build_weight_table(
    weight_grid: Sequence[Record], selected_weights: dict[str, float]
) -> ResultTable:
    """Returns the dev metrics of each combination of fusion weights.

    Args:
        weight_grid: A record for each combination.
        selected_weights: The selected value of each weight that the table shows.
    """
    rows = []
    for record in weight_grid:
        weight_cells = {name: f"{record[name]:g}" for name in selected_weights}
        is_selected = all(record[name] == value for name, value in selected_weights.items())
        rows.append(record | weight_cells | {"is_selected": is_selected})
    headings = {name: format_title(name) for name in selected_weights} | {
        "accuracy": "Accuracy",
        "macro_f1": "Macro-F1",
        "auroc": "AUROC",
        "f1_benign": "F1 benign",
        "f1_hateful": "F1 hateful",
        "is_selected": "Chosen",
    }
    return ResultTable.from_records(rows, headings, "Fusion weights on dev")


def build_member_table(members: Sequence[MemberRecord]) -> ResultTable:
    """Returns each member's model, learning rate, selected epoch and training time."""
    rows = [
        [
            member.name,
            member.model,
            f"{member.learning_rate:g}",
            str(member.selected_epoch),
            f"{sum(metrics['seconds'] for metrics in member.history):.0f}",
        ]
        for member in members
    ]
    headings = ["Member", "Model", "Learning rate", "Selected epoch", "Seconds"]
    return ResultTable(headings, rows, "Members")


def build_epoch_table(members: Sequence[MemberRecord]) -> ResultTable:
    """Returns the training loss and dev metrics of each member in each epoch."""
    rows = [
        {"member": member.name, "epoch": epoch, **metrics}
        for member in members
        for epoch, metrics in enumerate(member.history, 1)
    ]
    headings = {
        "member": "Member",
        "epoch": "Epoch",
        "train_loss": "Training loss",
        "macro_f1": "Dev macro-F1",
        "auroc": "Dev AUROC",
    }
    return ResultTable.from_records(rows, headings, "Epochs")
