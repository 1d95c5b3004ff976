"""unisafe evaluate --run=RUN --split=test"""

from dataclasses import dataclass
from typing import Any

from launch.command import Command, print_json_lines
from unisafe_jax.jobs import evaluate as job
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag


@dataclass(frozen=True)
class OutputOptions(Settings):
    format: str = define_flag(
        "table", "Print summary tables, or a JSON line for each record.", choices=("table", "jsonl")
    )


SETTINGS = (*job.SETTINGS, OutputOptions)
command = Command(f"{job.__doc__}\n\n{__doc__}", *SETTINGS)


def main(**flags: Any) -> None:
    """Evaluates a run, and prints the records or their tables."""
    from unisafe_jax.evaluation.console_tables import build_evaluation_tables

    resolved_flags = ResolvedFlags(SETTINGS, flags)
    records = job.run_evaluation(resolved_flags)
    if resolved_flags[OutputOptions].format == "jsonl":
        print_json_lines(records)
    else:
        print("\n\n".join(table.to_text() for table in build_evaluation_tables(records)))


if __name__ == "__main__":
    command.run_and_exit(main)
