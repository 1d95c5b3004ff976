"""unisafe logits --run=RUN --split=test"""

from typing import Any

from launch.command import Command, print_json_lines
from unisafe_jax.jobs import logits as job

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    """Prints a JSON line for each post and seed."""
    print_json_lines(job.logits(**flags))


if __name__ == "__main__":
    command.run_and_exit(main)
