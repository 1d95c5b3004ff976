"""unisafe predict --run=RUN --image=FILE --text=TEXT
unisafe predict --run=RUN --data=TABLE --out=scores.csv
unisafe predict --run=RUN --embeddings=STORE --split=test
"""

import sys
from typing import Any

from launch.command import Command
from unisafe_jax.jobs import predict as job
from unisafe_jax.jobs.arguments import ResolvedFlags

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    job.write_scores(ResolvedFlags(job.SETTINGS, flags), default_stream=sys.stdout.buffer)


if __name__ == "__main__":
    command.run_and_exit(main)
