"""unisafe report --run=RUN"""

from typing import Any

from launch.command import Command
from unisafe_jax.jobs import report as job

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    """Writes the report, and prints the path of its HTML page."""
    page_record, *_ = job.report(**flags)
    print(page_record["path"])


if __name__ == "__main__":
    command.run_and_exit(main)
