"""Time training and export on a GPU against the baselines in peers/, and print Markdown rows.

python -m benchmarks.speed.gpu [--memes=TABLE.jsonl] [--random_weights]
"""

import json
import shutil
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.output import print_row
from benchmarks.probes import CLIP_MODEL
from benchmarks.probes.encoding import write_random_clip
from benchmarks.probes.hardware import has_gpu
from benchmarks.probes.training import time_sweep
from benchmarks.timing import (
    TABLE_HEADER,
    TimedCommand,
    build_launch_arguments,
    create_probe_command,
    run_command,
    run_probe,
    time_alternately,
)
from launch.command import Command
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.settings import Settings, define_flag

_PEER_TRAIN_SCRIPT = "benchmarks/peers/batched_train.py"
_PEER_EXPORT_SCRIPT = "benchmarks/peers/loader_export.py"


@dataclass(frozen=True)
class Options(Settings):
    seeds: tuple[int, ...] = define_flag(
        (256, 2048), "Numbers of seeds to train. The baseline uses only the first number.", low=1
    )
    posts: tuple[int, ...] = define_flag((3000, 30_000), "Numbers of memes to export.", low=1)
    repeats: int = define_flag(3, "Runs of each command. The median time is reported.", low=1)
    memes: Path | None = define_flag(
        None, "A JSON Lines table with img and text. Default: generated memes."
    )
    random_weights: bool = define_flag(
        False, "Use an encoder with random weights, on a machine that cannot download one."
    )
    device: str = define_flag(
        "cuda", "cpu is only for testing the benchmark itself.", choices=("cuda", "cpu")
    )


command = Command(__doc__, Options)


def time_training(options: Options, directory: Path) -> None:
    """Times the paper's configuration, as a whole command and as a compiled training loop."""
    store = inputs.write_store(directory / "store", inputs.PAPER_TRAIN_COUNT)
    run = directory / "run"
    cache_directory = directory / "cache"
    environment = {"JAX_COMPILATION_CACHE_DIR": str(cache_directory)}

    command_seconds = []
    for seed_count in options.seeds:
        flags = [f"--embeddings={store}", f"--out={run}", f"--seeds=0-{seed_count - 1}"]
        training = TimedCommand(
            "ours",
            build_launch_arguments("train", "--preset=paper", *flags),
            environment=environment,
            directories_to_clear=[run],
        )
        shutil.rmtree(cache_directory, ignore_errors=True)
        time_alternately(f"Train {seed_count} seeds, first run", [training], 1)
        title = f"Train {seed_count} seeds, whole command"
        command_seconds += time_alternately(title, [training], options.repeats)

    seed_count = options.seeds[0]
    sweep = create_probe_command("ours", time_sweep, store, seed_count, environment=environment)
    (loop_seconds,) = time_alternately(f"Train {seed_count} seeds, loop only", [sweep], 1)
    peer_command_seconds, peer_loop_seconds = _time_peer_training(options, store)
    for scope, peer_seconds, our_seconds in (
        ("whole command", peer_command_seconds, command_seconds[0]),
        ("loop only", peer_loop_seconds, loop_seconds),
    ):
        title = f"Train {seed_count} seeds, {scope}"
        ratio = peer_seconds / our_seconds
        print_row(title, "batched_train.py", f"{peer_seconds:.3g}", "", "", "", f"{ratio:.2f}")


def _time_peer_training(options: Options, store: Path) -> tuple[float, float]:
    """Returns the baseline's median seconds as a whole command, and for its warm training loop."""
    arguments = [_PEER_TRAIN_SCRIPT, store, "--seeds", options.seeds[0], "--device", options.device]
    command_seconds = []
    loop_seconds = []
    for _ in range(options.repeats):
        result = run_command(TimedCommand("batched_train.py", arguments))
        # The script trains twice. Its last line has the time of the second, warm training.
        warm_seconds = json.loads(result.output.splitlines()[-1])["seconds"]
        command_seconds.append(result.seconds - warm_seconds)
        loop_seconds.append(warm_seconds)
    return statistics.median(command_seconds), statistics.median(loop_seconds)


def time_export(options: Options, directory: Path) -> None:
    """Times export with the baseline's preprocessing, and compares the two sets of embeddings."""
    model = CLIP_MODEL
    pretrained_tag = "openai"
    if options.random_weights:
        run_probe(write_random_clip, directory / "clip", CLIP_MODEL)
        model = f"local-dir:{directory / 'clip'}"
        pretrained_tag = ""
    our_store = directory / "ours"
    peer_directory = directory / "peer"

    for post_count in options.posts:
        table_path = directory / f"memes{post_count}" / "posts.jsonl"
        inputs.write_memes(table_path, post_count, options.memes)
        our_arguments = build_launch_arguments(
            "export",
            f"--data={table_path}",
            f"--out={our_store}",
            f"--encoder={model}",
            "--resize=crop",
            "--long_text=truncate",
            f"--device={options.device}",
        )
        peer_flags = ["--model", model, "--pretrained", pretrained_tag, "--device", options.device]
        peer_arguments = [_PEER_EXPORT_SCRIPT, table_path, peer_directory, *peer_flags]
        exports = [
            # Export would reuse the embeddings of an existing store.
            TimedCommand("ours", our_arguments, directories_to_clear=[our_store]),
            TimedCommand("loader_export.py", peer_arguments),
        ]
        time_alternately(f"Export {post_count} memes", exports, options.repeats)
        inputs.print_min_cosines(table_path, our_store / "posts", peer_directory)


def main(**flags: Any) -> None:
    options = ResolvedFlags([Options], flags)[Options]
    if options.device == "cuda" and not run_probe(has_gpu):
        print("Skipped: there is no GPU that both PyTorch and JAX detect.")
        return
    print(TABLE_HEADER, flush=True)
    with tempfile.TemporaryDirectory() as directory:
        time_training(options, Path(directory))
        time_export(options, Path(directory))


if __name__ == "__main__":
    sys.exit(command.run(main))
