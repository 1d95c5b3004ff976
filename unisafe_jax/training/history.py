"""The per-epoch metrics of a sweep: history.csv, TensorBoard events, and the ranking."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unisafe_jax.records import Record
from unisafe_jax.runs.result_table import ResultTable, format_mean
from unisafe_jax.store.categories import parse_category_name
from unisafe_jax.training.early_stopping import EarlyStopping
from unisafe_jax.training.loop import EpochMetrics

HISTORY_FILE = "history.csv"
_INDEX_COLUMNS = ("seed", "fold", "epoch")
_METRIC_COLUMNS = EpochMetrics(
    train_loss="train_loss", validation_loss="dev_loss", validation_auroc="dev_auroc"
)
_RESULT_FIELDS = ("rank", "auroc", "auroc_std", "best_epoch", "diverged", "saved")


@dataclass(frozen=True)
class TrialHistory:
    """The metrics of one grid point, for R replicas and E epochs.

    Attributes:
        variant: The variant's name.
        settings: The hyperparameters, by flag name.
        replica_ids: The (seed, fold) of each replica.
        metrics: Arrays (R, E).
        best_epochs: The selected epoch (R,) of each replica, from 1.
    """

    variant: str
    settings: Mapping[str, float]
    replica_ids: list[tuple[int, int]]
    metrics: EpochMetrics
    best_epochs: np.ndarray

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The metrics (R, E), by their column in history.csv."""
        return dict(zip(_METRIC_COLUMNS, self.metrics, strict=True))

    @property
    def has_diverged(self) -> bool:
        """Whether any replica's loss became NaN or infinite."""
        return not np.isfinite([self.metrics.train_loss, self.metrics.validation_loss]).all()

    @property
    def best_aurocs(self) -> np.ndarray:
        """Each replica's validation AUROC (R,) at its best epoch; all NaN after divergence."""
        replicas = np.arange(len(self.replica_ids))
        aurocs = self.metrics.validation_auroc[replicas, self.best_epochs - 1]
        return np.full_like(aurocs, np.nan) if self.has_diverged else aurocs


def write_history(directory: Path, histories: Sequence[TrialHistory]) -> None:
    """Writes history.csv and the TensorBoard events into the run `directory`."""
    names = collect_setting_names(history.settings for history in histories)
    with (directory / HISTORY_FILE).open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["variant", *names, *_INDEX_COLUMNS, *_METRIC_COLUMNS])
        for history in histories:
            grid_point = [history.variant, *map(history.settings.get, names)]
            curves = np.stack(history.metrics, -1)
            for replica_id, curve in zip(history.replica_ids, curves, strict=True):
                for epoch, values in enumerate(curve, 1):
                    writer.writerow([*grid_point, *replica_id, epoch, *values])
    _write_tensorboard_events(directory / "tensorboard", histories)


def read_history(directory: Path) -> list[TrialHistory]:
    """Reads the history.csv of the run `directory`."""
    with (directory / HISTORY_FILE).open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    seed_column = header.index(_INDEX_COLUMNS[0])
    histories = []
    for (variant, *cells), group in itertools.groupby(rows, lambda row: row[:seed_column]):
        named_cells = zip(header[1:seed_column], cells, strict=True)
        settings = {name: json.loads(cell) for name, cell in named_cells if cell}
        numbers = np.array([row[seed_column:] for row in group], float)
        epoch_count = int(numbers[-1, _INDEX_COLUMNS.index("epoch")])
        # One array (R, E) for each column.
        seeds, fold_ids, _, *values = numbers.T.reshape(numbers.shape[1], -1, epoch_count)
        replica_ids = [(int(seed), int(fold)) for seed, fold in np.c_[seeds[:, 0], fold_ids[:, 0]]]
        metrics = EpochMetrics(*np.array(values, np.float32))
        policy = EarlyStopping.for_grid_point(len(replica_ids), fold_count=int(fold_ids.max()) + 1)
        best_epochs = policy.select_epochs(metrics.validation_auroc).best_epochs
        histories.append(TrialHistory(variant, settings, replica_ids, metrics, best_epochs))
    return histories


def rank_trials(histories: Sequence[TrialHistory]) -> list[Record]:
    """Returns the records of `train`: task by task, and within a task by falling AUROC."""
    histories_by_category: dict[str | None, list[TrialHistory]] = {}
    for history in histories:
        histories_by_category.setdefault(parse_category_name(history.variant), []).append(history)
    records = []
    saved_variants = set()
    for category, group in histories_by_category.items():
        group.sort(key=lambda trial: np.inf if trial.has_diverged else -trial.best_aurocs.mean())
        for rank, history in enumerate(group, 1):
            aurocs = history.best_aurocs
            records.append(
                {
                    "rank": rank,
                    "variant": history.variant,
                    "category": category,
                    **history.settings,
                    "auroc": float(aurocs.mean()),
                    "auroc_std": float(aurocs.std(ddof=1)) if len(aurocs) > 1 else None,
                    "best_epoch": float(history.best_epochs.mean()),
                    "diverged": history.has_diverged,
                    "saved": history.variant not in saved_variants,
                }
            )
            saved_variants.add(history.variant)
    return records


def build_ranking_table(records: Sequence[Record]) -> ResultTable:
    """Formats the records of `rank_trials`, with a column for each swept setting."""
    swept_names = [name for name in find_swept_fields(records) if name not in _RESULT_FIELDS]
    rows = [
        [
            str(record["rank"]),
            record["variant"],
            *(f"{record[name]:g}" if name in record else "" for name in swept_names),
            "diverged" if record["diverged"] else format_mean(record["auroc"], record["auroc_std"]),
            f"{record['best_epoch']:.1f}",
            "yes" if record["saved"] else "",
        ]
        for record in records
    ]
    header = ["rank", "variant", *swept_names, "held-out AUROC", "best epoch", "saved"]
    return ResultTable(header, rows)


def collect_setting_names(settings: Iterable[Mapping[str, float]]) -> list[str]:
    """Returns the distinct keys of all `settings`, in order of first occurrence."""
    return list(dict.fromkeys(itertools.chain(*settings)))


def find_swept_fields(records: Sequence[Record]) -> list[str]:
    """Returns the fields that differ between two records with the same `variant`."""
    variant_count = len({record["variant"] for record in records})
    return [
        name
        for name in collect_setting_names(records)
        if len({(record["variant"], record.get(name)) for record in records}) > variant_count
    ]


def _write_tensorboard_events(directory: Path, histories: Sequence[TrialHistory]) -> None:
    """Writes one TensorBoard run for each replica, as VARIANT,SETTING=VALUE/seed=N,fold=N."""
    swept_names = find_swept_fields([{"variant": h.variant, **h.settings} for h in histories])
    for history in histories:
        name_parts = [re.sub(r"\W", "-", history.variant)]
        name_parts += [f"{n}={history.settings[n]}" for n in swept_names if n in history.settings]
        has_folds = any(fold for _, fold in history.replica_ids)
        curves = np.stack(history.metrics, -1).tolist()
        for (seed, fold), curve in zip(history.replica_ids, curves, strict=True):
            replica_name = f"seed={seed},fold={fold}" if has_folds else f"seed={seed}"
            _write_event_file(directory / ",".join(name_parts) / replica_name, curve)


def _write_event_file(directory: Path, curve: list[list[float]]) -> None:
    # Each of TensorBoard's high-level writers starts a thread, and tensorboardX imports PyTorch.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "events.out.tfevents.0").open("wb") as file:
        writer = RecordWriter(file)
        for epoch, values in enumerate(curve, 1):
            event = Event(step=epoch)
            for tag, value in zip(_METRIC_COLUMNS, values, strict=True):
                event.summary.value.add(tag=tag, simple_value=value)
            writer.write(event.SerializeToString())
