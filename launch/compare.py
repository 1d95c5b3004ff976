"""unisafe compare --runs=BASELINE_RUN,RUN,RUN:VARIANT --split=test"""

from dataclasses import dataclass
from typing import Any

from launch.command import Command, print_json_lines
from unisafe_jax.jobs import compare as job
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag


@dataclass(frozen=True)
class OutputOptions(Settings):
    format: str = define_flag("table", "The output format.", choices=("table", "jsonl", "latex"))


SETTINGS = (*job.SETTINGS, OutputOptions)
command = Command(f"{job.__doc__}\n\n{__doc__}", *SETTINGS)


def main(**flags: Any) -> None:
    """Compares runs, and prints the records or their table."""
    from unisafe_jax.evaluation.comparison import build_comparison_table

    resolved_flags = ResolvedFlags(SETTINGS, flags)
    records = job.run_comparison(resolved_flags)
    output_format = resolved_flags[OutputOptions].format
    if output_format == "jsonl":
        print_json_lines(records)
    elif output_format == "latex":
        print(build_comparison_table(records).to_latex().rstrip())
    else:
        print(build_comparison_table(records).to_text())


if __name__ == "__main__":
    command.run_and_exit(main)
