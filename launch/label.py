"""unisafe label --embeddings=STORE --labels=labels.csv
unisafe label --embeddings=STORE --labels=labels.csv --next=50 --out=next.csv
unisafe label --embeddings=STORE --labels=labels.csv --run=RUN
"""

import sys
from typing import Any

from launch.command import Command
from unisafe_jax.jobs import label as job
from unisafe_jax.jobs.arguments import ResolvedFlags

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    """Runs `label`, and prints its table unless --out names a file for it."""
    from unisafe_jax.labelling.annotation_writer import format_candidate_table

    resolved_flags = ResolvedFlags(job.SETTINGS, flags)
    records = job.run_label(resolved_flags)
    options = resolved_flags[job.LabelOptions]
    if options.next and not options.out:
        sys.stdout.buffer.write(format_candidate_table(records))


if __name__ == "__main__":
    command.run_and_exit(main)
