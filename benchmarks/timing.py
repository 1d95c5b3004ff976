"""Times Python subprocesses, and prints each result as a row of a Markdown table."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.output import print_row

REPOSITORY_ROOT = Path(__file__).parent.parent
TABLE_HEADER = (
    "| Benchmark | Implementation | Seconds | Range (runs) | Peak MB | Utilization | Times ours |\n"
    "|---|---|---|---|---|---|---|"
)
# A command that takes this long is not repeated: start-up and noise are a small part of its time.
_SINGLE_RUN_SECONDS = 90
# The unit of ru_maxrss is bytes on macOS, and kilobytes on Linux.
_MAXRSS_UNITS_PER_MB = 1e6 if sys.platform == "darwin" else 1e3


@dataclass(frozen=True)
class TimedCommand:
    """A Python subprocess to time.

    Attributes:
        name: Its label in the table.
        arguments: The arguments of the Python interpreter.
        gflop: The arithmetic that one run performs, or 0 if that is unknown.
        environment: Environment variables to set.
        directories_to_clear: Directories to delete before each run, so that no work is reused.
        reports_seconds: Whether its last word of output replaces the process's wall time.
    """

    name: str
    arguments: Sequence[object]
    gflop: float = 0
    environment: Mapping[str, str] = field(default_factory=dict)
    directories_to_clear: Sequence[Path] = ()
    reports_seconds: bool = False


@dataclass(frozen=True)
class RunResult:
    """The duration, peak resident memory and standard output of one run of a command."""

    seconds: float
    peak_mb: float
    output: str


def build_launch_arguments(command_name: str, *flags: str) -> list[str]:
    """Returns the interpreter's arguments for one of the product's commands."""
    return ["-m", f"launch.{command_name}", *flags]


def create_probe_command(
    name: str, probe: Callable[..., object], *arguments: object, **attributes: Any
) -> TimedCommand:
    """Returns a command that calls a probe in a new process, and takes its result as the time.

    Args:
        name: The label in the table.
        probe: A function of `benchmarks.probes` that returns a number.
        arguments: Its arguments, which it receives as strings.
        attributes: Further attributes of the TimedCommand.
    """
    probe_name = f"{probe.__module__.rpartition('.')[2]}.{probe.__name__}"
    return TimedCommand(
        name,
        ["-m", "benchmarks.probes", probe_name, *arguments],
        reports_seconds=True,
        **attributes,
    )


def run_probe(probe: Callable[..., object], *arguments: object) -> float:
    """Calls a function of `benchmarks.probes` in a new process, and returns its numeric result."""
    return run_command(create_probe_command(probe.__name__, probe, *arguments)).seconds


def run_command(command: TimedCommand) -> RunResult:
    """Runs `command` once.

    Raises:
        RuntimeError: Its exit status is not zero.
    """
    for directory in command.directories_to_clear:
        shutil.rmtree(directory, ignore_errors=True)
    argv = [sys.executable, *map(str, command.arguments)]
    # An installed package has cached bytecode, so the checkout must be allowed to cache it too.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **command.environment}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen(
            argv, stdout=stdout, stderr=stderr, env=environment, cwd=REPOSITORY_ROOT
        )
        _, status, usage = os.wait4(process.pid, 0)  # Popen.wait does not report peak memory.
        seconds = time.perf_counter() - start_time
        process.returncode = status
        if status:
            stderr.seek(0)
            raise RuntimeError(f"{command.name} failed:\n{stderr.read()[-3000:]}")
        stdout.seek(0)
        output = stdout.read()
    if command.reports_seconds:
        seconds = float(output.split()[-1])
    return RunResult(seconds, usage.ru_maxrss / _MAXRSS_UNITS_PER_MB, output)


def time_alternately(
    title: str, commands: Sequence[TimedCommand], repeat_count: int, peak_gflops: float = 0
) -> list[float]:
    """Runs the commands round-robin, so that drift affects all equally, and prints their rows.

    Args:
        title: The first cell of each row.
        commands: The implementations to compare. Ratios are relative to the first.
        repeat_count: The number of runs of each command.
        peak_gflops: The processor's peak GFLOP/s, for the utilization column. 0 leaves it empty.

    Returns:
        The median seconds of each command.
    """
    results: list[list[RunResult]] = [[] for _ in commands]
    for _ in range(repeat_count):
        for command, runs in zip(commands, results, strict=True):
            if min((run.seconds for run in runs), default=0) < _SINGLE_RUN_SECONDS:
                runs.append(run_command(command))

    medians = [statistics.median(run.seconds for run in runs) for runs in results]
    for command, runs, median in zip(commands, results, medians, strict=True):
        seconds = [run.seconds for run in runs]
        utilization = ""
        if command.gflop and peak_gflops:
            utilization = f"{command.gflop / median / peak_gflops:.0%}"
        print_row(
            title,
            command.name,
            f"{median:.3g}",
            f"{min(seconds):.3g} to {max(seconds):.3g} ({len(runs)})",
            f"{max(run.peak_mb for run in runs):.0f}",
            utilization,
            f"{median / medians[0]:.2f}",
        )
    return medians
