"""unisafe train --preset=paper --embeddings=STORE --out=RUN"""

from typing import Any

from launch.command import Command
from unisafe_jax.jobs import train as job

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    from unisafe_jax.training.history import build_ranking_table

    print(build_ranking_table(job.train(**flags)).to_text())


if __name__ == "__main__":
    command.run_and_exit(main)
