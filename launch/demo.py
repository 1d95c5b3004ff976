"""Generate harmless memes, then export, train, evaluate and predict with the real encoder.

unisafe demo [--out=demo]
"""

import json
import random
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launch.command import Command
from unisafe_jax.errors import UserError
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag

# Marks a directory that the demo created, and can therefore overwrite.
_MARKER_FILE = ".unisafe-demo"


@dataclass(frozen=True)
class DemoOptions(Settings):
    out: Path = define_flag(Path("demo"), "The directory for the memes, the store and the run.")


command = Command(__doc__, DemoOptions)


def main(**flags: Any) -> None:
    from launch.demo_data import write_demo_dataset

    directory = ResolvedFlags([DemoOptions], flags)[DemoOptions].out or DemoOptions.out
    marker = directory / _MARKER_FILE
    if directory.exists() and any(directory.iterdir()) and not marker.exists():
        raise UserError(
            f"{directory} contains files that the demo did not write. Set --out to a new directory."
        )
    memes = directory / "memes"
    store = directory / "store"
    run = directory / "run"
    write_demo_dataset(memes)
    marker.touch()

    print('In this demo, "hateful" means that a post complains about the weather.', file=sys.stderr)
    _run_command("export", f"--data={memes}", f"--out={store}", "--overwrite")
    training_flags = ("--preset=paper", "--batch_size=32", "--overwrite")
    _run_command("train", *training_flags, f"--embeddings={store}", f"--out={run}")
    _run_command("evaluate", f"--run={run}", "--split=test")
    _run_command("predict", f"--run={run}", f"--data={_write_new_posts(directory)}")
    print(f"\nNext: unisafe report --run={shlex.quote(str(run))}", file=sys.stderr)


def _run_command(name: str, *flags: str) -> None:
    print(f"\n$ unisafe {name} {shlex.join(flags)}", file=sys.stderr, flush=True)
    process = subprocess.run([sys.executable, "-m", f"launch.{name}", *flags], check=False)
    if process.returncode:
        raise UserError(f"The demo stopped because unisafe {name} failed.")


def _write_new_posts(directory: Path) -> Path:
    """Writes a table with a positive post in each regime and a negative post. Returns its path."""
    from launch.demo_data import RAIN, draw_meme

    image = "rain.png"
    caption = "picnic day: soaked and miserable"
    draw_meme(random.Random(1), RAIN).save(directory / image)
    posts = [
        {"id": "both", "img": image, "text": caption},
        {"id": "image alone", "img": image, "text": None},
        {"id": "text alone", "img": None, "text": caption},
        {"id": "a cheerful post", "img": None, "text": "picnic day: so bright and warm"},
    ]
    table = directory / "new_posts.jsonl"
    table.write_text("".join(json.dumps(post) + "\n" for post in posts), encoding="utf-8")
    return table


if __name__ == "__main__":
    command.run_and_exit(main)
