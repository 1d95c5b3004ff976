"""Writes scores as JSON Lines, as CSV, or as the submission file of a shared task."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from unisafe_jax.errors import UserError, format_list
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.runs.result_table import escape_csv_formula
from unisafe_jax.serving.results import Score

ZIP_FORMATS = ("case2025", "mami_a", "mami_b")
SUBMISSION_FORMATS = ("hateful_memes", *ZIP_FORMATS)
_FORMATS_BY_SUFFIX = {
    "": "jsonl",
    ".jsonl": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".zip": "case2025",
}
_MAMI_CATEGORIES = ("shaming", "stereotype", "objectification", "violence")

type ScoreWriter = Callable[[Iterable[Score], IO[bytes]], None]


def infer_format(suffix: str) -> str:
    """Returns the output format for the file extension of --out, which can be empty."""
    if suffix.lower() not in _FORMATS_BY_SUFFIX:
        raise UserError(
            f"--out has the extension {suffix}, which implies no format. Use .jsonl or .csv, or "
            "set --format."
        )
    return _FORMATS_BY_SUFFIX[suffix.lower()]


def get_writer(output_format: str, category: str = "") -> ScoreWriter:
    """Returns the function that writes scores to a binary file.

    Args:
        output_format: A value of --format other than `auto`.
        category: The category that a case2025 submission predicts. Empty for the main label.
    """
    writers: dict[str, ScoreWriter] = {
        "jsonl": _write_json_lines,
        "csv": _write_csv,
        "hateful_memes": _write_hateful_memes,
        "case2025": partial(_write_case2025, category=category),
        "mami_a": partial(_write_mami, categories=()),
        "mami_b": partial(_write_mami, categories=_MAMI_CATEGORIES),
    }
    return writers[output_format]


def _write_json_lines(scores: Iterable[Score], file: IO[bytes]) -> None:
    for score in scores:
        file.write(json.dumps(score.as_dict()).encode() + b"\n")
        file.flush()


@contextmanager
def _open_csv_writer(file: IO[bytes]) -> Iterator[Callable[[Iterable[Any]], Any]]:
    """Yields a function that writes one row, with formulas escaped. `file` stays open."""
    text_file = io.TextIOWrapper(file, "utf-8", "replace", newline="", line_buffering=True)
    writer = csv.writer(text_file)
    try:
        yield lambda cells: writer.writerow(map(escape_csv_formula, cells))
    finally:
        text_file.detach()


def _write_csv(scores: Iterable[Score], file: IO[bytes]) -> None:
    with _open_csv_writer(file) as write_row:
        for index, score in enumerate(scores):
            row = _build_csv_row(score)
            if index == 0:
                write_row(row.keys())
            write_row(row.values())


def _build_csv_row(score: Score) -> dict[str, Any]:
    """Returns the cells by column name. All scores of a run have the same columns."""
    row = {
        "id": score.id,
        "probability": score.probability,
        "decision": score.decision,
        "modalities": "+".join(score.modalities),
        "problem": score.problem,
        "ocr_text": score.ocr_text,
        "explanation": json.dumps(score.explanation.as_dict()) if score.explanation else None,
        "fused": score.fused,
        "unread": "+".join(score.unread or ()),
        "model": score.model,
    }
    for name, decision in (score.decisions or {}).items():
        row[f"decision:{name}"] = decision
    for name, value in (score.categories or {}).items():
        if isinstance(value, dict):
            for class_name, probability in value.items():
                row[f"category:{name}={class_name}"] = probability
        else:
            row[f"category:{name}"] = value
    return row


def _get_submission_probability(score: Score) -> float:
    """Prefers a fine-tuned run's uncalibrated probability. A post without a score gets 0.5."""
    if score.fused is not None:
        return score.fused
    return 0.5 if score.probability is None else score.probability


def _predict_main_label(score: Score) -> int:
    return int(_get_submission_probability(score) > 0.5)


def _predict_category(score: Score, category: str) -> int | str:
    """Returns the most probable class: 0 or 1 if binary, and an int if its name is an integer."""
    categories = score.categories or {}
    name = normalize_column_name(category)
    if name not in categories:
        raise UserError(
            f"The submission needs the category {category}, but the run's categories are: "
            f"{format_list(categories) or 'none'}. Train with --categories={category}."
        )
    value = categories[name]
    if not isinstance(value, dict):
        return int((value or 0) > 0.5)
    best_class = max(value, key=lambda class_name: value[class_name] or 0)
    return int(best_class) if best_class.removeprefix("-").isdecimal() else best_class


def _write_hateful_memes(scores: Iterable[Score], file: IO[bytes]) -> None:
    with _open_csv_writer(file) as write_row:
        write_row(("id", "proba", "label"))
        for score in scores:
            write_row((score.id, _get_submission_probability(score), _predict_main_label(score)))


def _write_case2025(scores: Iterable[Score], file: IO[bytes], category: str) -> None:
    entries: list[dict[str, Any]] = []
    for score in scores:
        prediction = _predict_category(score, category) if category else _predict_main_label(score)
        entries.append({"index": score.id, "prediction": prediction})
    entries.sort(key=lambda entry: _compute_natural_sort_key(entry["index"] or ""))
    _write_zip(file, "submission.json", map(json.dumps, entries))


def _compute_natural_sort_key(text: str) -> list[str | int]:
    """Compares runs of digits as integers, so that 9.png sorts before 10.png."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _write_mami(scores: Iterable[Score], file: IO[bytes], categories: Sequence[str]) -> None:
    def format_line(score: Score) -> str:
        is_misogynous = _predict_main_label(score)
        predictions = [_predict_category(score, category) for category in categories]
        if not is_misogynous:  # The categories are types of misogyny.
            predictions = [0] * len(categories)
        return "\t".join(map(str, [score.id, is_misogynous, *predictions]))

    _write_zip(file, "answer.txt", map(format_line, scores))


def _write_zip(file: IO[bytes], member_name: str, lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(member_name, text)
