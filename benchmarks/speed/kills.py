"""Kills a job at random times, restarts it, and compares its output with an uninterrupted run's."""

import json
import random
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.timing import REPOSITORY_ROOT, TimedCommand, run_command
from unisafe_jax.files.checksums import hash_files


def run_with_random_kills(
    arguments: Sequence[str], output_directory: Path, kill_count: int
) -> tuple[int, int]:
    """Runs a job repeatedly until it has been killed `kill_count` times, and then finishes it.

    Args:
        arguments: The interpreter's arguments, without --out.
        output_directory: The job's --out. It is deleted each time that the job finishes.
        kill_count: How many times to send SIGKILL.

    Returns:
        How many times the job finished, and how many of those outputs equal the uninterrupted one.
    """
    arguments = [*arguments, f"--out={output_directory}"]
    job_seconds = run_command(TimedCommand("the uninterrupted job", arguments)).seconds
    expected_checksums = _compute_checksums(output_directory)
    shutil.rmtree(output_directory)

    rng = random.Random(0)
    remaining_kills = kill_count
    checksums = []
    while True:
        timeout = rng.uniform(0, job_seconds) if remaining_kills else None
        try:
            subprocess.run(
                [sys.executable, *arguments],
                cwd=REPOSITORY_ROOT,
                capture_output=True,
                check=True,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:  # subprocess.run has sent SIGKILL.
            remaining_kills -= 1
            continue
        checksums.append(_compute_checksums(output_directory))
        shutil.rmtree(output_directory)
        if not remaining_kills:
            return len(checksums), checksums.count(expected_checksums)


def _compute_checksums(directory: Path) -> dict[str, str | None]:
    """Returns the checksums of a store's or run's arrays, tables and weights."""
    suffixes = ("npy", "jsonl", "csv")
    paths = (path for suffix in suffixes for path in directory.rglob(f"*.{suffix}"))
    manifest = json.loads((directory / "manifest.json").read_bytes())
    return {"weights": manifest.get("checksum")} | hash_files(directory, paths)
