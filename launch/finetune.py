"""unisafe finetune --preset=id4fusion --data=DIRECTORY --out=RUN"""

import sys
from typing import Any

from encode.options import Hardware
from launch.command import Command
from unisafe_jax.id4fusion.malloc_tuning import disable_malloc_trimming
from unisafe_jax.jobs import finetune as job
from unisafe_jax.jobs.arguments import ResolvedFlags

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    """Fine-tunes a run, and prints its summary tables."""
    disable_malloc_trimming()
    resolved_flags = ResolvedFlags(job.SETTINGS, flags)
    run = job.run_finetuning(resolved_flags)
    tables = job.build_summary_tables(run, resolved_flags[Hardware])
    print("\n\n".join(table.to_text() for table in tables))
    print(f"The run is in {run.path}.", file=sys.stderr)


if __name__ == "__main__":
    command.run_and_exit(main)
