"""Time every command, and its Python function, on a small input and on one ten times larger.

python -m benchmarks.speed.commands

The posts are generated captions with a label, two categories and an author. Only export and the
scoring of raw posts run the encoder, and they process a hundredth as many posts.
"""

import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import inputs
from benchmarks.probes import CLIP_MODEL
from benchmarks.probes.jobs import time_job
from benchmarks.timing import (
    TABLE_HEADER,
    TimedCommand,
    build_launch_arguments,
    create_probe_command,
    time_alternately,
)
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag

_EXPORT_DIRECTORY_NAME = "exported"


@dataclass(frozen=True)
class Options(Settings):
    posts: tuple[int, ...] = define_flag((5000, 50_000), "Posts in the store.", low=1000)
    only: tuple[str, ...] = define_flag(
        (), "Commands to time. Default: all. Most read the output of train, so include it."
    )


command = Command(__doc__, Options)


class _Job(NamedTuple):
    """A command and its flags. `description` distinguishes the jobs of one command."""

    command_name: str
    description: str
    flags: dict[str, Any]


def _write_store_with_records(directory: Path, post_count: int) -> Path:
    split_sizes = {"train": post_count * 7 // 10, "dev": post_count // 10, "test": post_count // 5}
    inputs.write_store(directory, *split_sizes.values())
    inputs.write_store_manifest(directory, {"encoder": CLIP_MODEL})
    for split_name in split_sizes:
        labels = np.load(directory / split_name / "labels.npy").tolist()
        with (directory / split_name / "posts.jsonl").open("w", encoding="utf-8") as file:
            for row, label in enumerate(labels):
                columns = {
                    "kind": "abc"[row % 2 + label],
                    "rude": str(label),
                    "author": f"a{row % 20}",
                }
                record = {"id": f"{split_name}{row}", "text": f"caption {row}", "columns": columns}
                print(json.dumps(record), file=file)
    return directory


def _prepare_jobs(directory: Path, post_count: int) -> list[_Job]:
    """Writes the inputs to `directory`, and returns the jobs in dependency order."""
    store = _write_store_with_records(directory / "store", post_count)
    unlabelled_store = _write_store_with_records(directory / "unlabelled_store", post_count)
    (unlabelled_store / "train/labels.npy").unlink()
    labels_path = directory / "labels.csv"
    label_lines = [f"train{row},{row % 2},model\n" for row in range(50)]
    labels_path.write_text("".join(["id,label,chosen\n", *label_lines]))
    table = inputs.write_captions(directory / "posts.csv", post_count // 100)

    baseline_run = directory / "baseline_run"
    run = directory / "run"
    export_flags = {"data": table, "out": directory / _EXPORT_DIRECTORY_NAME, "overwrite": True}
    train_flags = {
        "embeddings": store,
        "preset": "best",
        "epochs": 3,
        "seeds": 0,
        "overwrite": True,
    }
    audit_flags = {"run": run, "by": "author", "base_rate": 0.02}
    predict_flags = {"run": run, "out": directory / "scores.csv", "overwrite": True}
    label_issue_flags = {"embeddings": store, "labels": directory / "none.csv", "run": run}
    return [
        _Job("export", "", export_flags),
        _Job("train", "best, 3 epochs", train_flags | {"out": baseline_run}),
        _Job("train", "categories", train_flags | {"out": run, "categories": "kind,rude"}),
        _Job("evaluate", "audit", audit_flags),
        _Job("compare", "", {"runs": f"{baseline_run},{run}"}),
        _Job("logits", "", {"run": run}),
        _Job("report", "", audit_flags),
        _Job("predict", "a split", predict_flags | {"split": "train"}),
        _Job("predict", "raw posts", predict_flags | {"data": table}),
        _Job("label", "", {"embeddings": unlabelled_store, "labels": labels_path, "next": 50}),
        _Job("label", "label issues", label_issue_flags | {"next": 50}),
    ]


def _time_command_and_function(job: _Job, directory: Path, post_count: int) -> None:
    title = ", ".join(filter(None, [job.command_name, job.description, f"{post_count} posts"]))
    flags = [f"--{name}={value}" for name, value in job.flags.items()]
    # Export would reuse the embeddings of an existing store.
    stale_directories = [directory / _EXPORT_DIRECTORY_NAME]
    subprocess_command = TimedCommand(
        "command",
        build_launch_arguments(job.command_name, *flags),
        directories_to_clear=stale_directories,
    )
    function_command = create_probe_command(
        "function", time_job, job.command_name, *flags, directories_to_clear=stale_directories
    )
    time_alternately(title, [subprocess_command], repeat_count=1)
    time_alternately(title, [function_command], repeat_count=1)


def main(**flags: Any) -> None:
    options = ResolvedFlags([Options], flags)[Options]
    print(TABLE_HEADER, flush=True)
    for post_count in options.posts:
        with tempfile.TemporaryDirectory() as directory:
            for job in _prepare_jobs(Path(directory), post_count):
                if not options.only or job.command_name in options.only:
                    _time_command_and_function(job, Path(directory), post_count)


if __name__ == "__main__":
    sys.exit(command.run(main))
