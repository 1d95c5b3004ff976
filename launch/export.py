"""unisafe export --data=TABLE_OR_DIRECTORY --out=STORE"""

from typing import Any

from launch.command import Command
from unisafe_jax.jobs import export as job

command = Command(f"{job.__doc__}\n\n{__doc__}", *job.SETTINGS)
_SPLIT_SUMMARY = (
    "{path}: {posts} posts, {images} with an image, {captions} with a caption, {empty} with "
    "neither; {labelled} labelled, {positive} of them positive"
)


def main(**flags: Any) -> None:
    for record in job.export(**flags):
        print(_SPLIT_SUMMARY.format_map(record))


if __name__ == "__main__":
    command.run_and_exit(main)
