"""unisafe serve --run=RUN [--port=8000]"""

from typing import Any

from launch.command import Command
from unisafe_jax.jobs import serve as job

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)


def main(**flags: Any) -> None:
    job.serve(**flags)


if __name__ == "__main__":
    command.run_and_exit(main)
