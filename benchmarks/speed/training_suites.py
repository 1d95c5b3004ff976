"""The suites that time training, and the commands that read a trained run."""

import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks import inputs
from benchmarks.output import print_row
from benchmarks.probes.hardware import has_bfloat16
from benchmarks.probes.training import time_fold_assignment
from benchmarks.speed.kills import run_with_random_kills
from benchmarks.speed.suite_context import SuiteContext
from benchmarks.timing import (
    TimedCommand,
    build_launch_arguments,
    create_probe_command,
    run_command,
    run_probe,
)

_PEER_TRAIN_SCRIPT = "benchmarks/peers/torch_train.py"
# The matmul GFLOP of one seed on the paper's data set. Ours skips dropped modalities.
_OUR_GFLOP_PER_SEED = 475
_PEER_GFLOP_PER_SEED = 624
# The sum over the seven variants that --preset=paper_tables trains.
_PAPER_TABLES_GFLOP_PER_SEED = 2 * 475 + 643 + 2 * 186 + 2 * 375
_MODALITY_BY_FINETUNED_MODEL = {
    "FacebookAI/roberta-base": "text",
    "google/vit-base-patch16-224": "image",
    "timm/resnet18.a1_in1k": "image",
}


def time_three_seeds(context: SuiteContext) -> None:
    """Times the paper's configuration, with a warm and with a cold compilation cache."""
    commands = [
        _prepare_warm_training(context, 3),
        _create_cold_training(context, 3),
        _create_peer_training(context, 3),
    ]
    # On a CPU that emulates bfloat16, autocast is ten times slower than float32.
    if run_probe(has_bfloat16):
        commands.append(_create_peer_training(context, 3, "--autocast"))
    context.time_repeatedly("Train 3 seeds", *commands)


def time_sixteen_seeds(context: SuiteContext) -> None:
    """Times the paper's configuration with 16 seeds."""
    context.time_once(
        "Train 16 seeds", _prepare_warm_training(context, 16), _create_peer_training(context, 16)
    )


def time_larger_jobs(context: SuiteContext) -> None:
    """Times ten times the seeds, ten times the posts, and all of the paper's variants."""
    context.time_once("Train 30 seeds", _prepare_warm_training(context, 30))

    post_count = 10 * inputs.PAPER_TRAIN_COUNT
    large_store = inputs.write_store(context.directory / "large", post_count)
    training = _prepare_warm_training(context, 3, store=large_store)
    context.time_once(
        f"Train 3 seeds on {post_count} posts", replace(training, gflop=10 * training.gflop)
    )

    training = _prepare_warm_training(context, 3, "--preset=paper_tables")
    context.time_once(
        "Train paper_tables, 3 seeds", replace(training, gflop=3 * _PAPER_TABLES_GFLOP_PER_SEED)
    )


def time_startup(context: SuiteContext) -> None:
    """Times commands whose duration is mostly imports."""
    _prepare_warm_training(context, 3)  # It leaves a run for evaluate and report.
    for name in ("export", "train", "serve"):
        arguments = build_launch_arguments(name, "--help")
        context.time_repeatedly(f"{name} --help", TimedCommand("ours", arguments))
    for name in ("evaluate", "report"):
        arguments = build_launch_arguments(name, f"--run={context.directory / 'run'}")
        context.time_repeatedly(name, TimedCommand("ours", arguments))


def time_store_sizes(context: SuiteContext) -> None:
    """Times the commands that read a store, for each of --sizes."""
    store = context.directory / "sized_store"
    run = context.directory / "sized_run"
    flags_by_command = {
        "train": ["--preset=paper", "--epochs=2", f"--embeddings={store}", f"--out={run}"],
        "evaluate": [f"--run={run}", "--split=train"],
        "predict": [f"--run={run}", "--split=train", f"--out={run / 'scores.jsonl'}"],
        "report": [f"--run={run}", "--splits=test"],
    }
    for post_count in context.options.sizes:
        inputs.write_store(store, post_count * 8 // 10, post_count // 10, post_count // 10)
        for name, flags in flags_by_command.items():
            command = TimedCommand("ours", build_launch_arguments(name, *flags))
            context.time_once(f"{name}, {post_count} posts", command)
        context.time_once(
            f"folds, {post_count} posts", create_probe_command("ours", time_fold_assignment, store)
        )
        shutil.rmtree(run)


def time_finetuning(context: SuiteContext) -> None:
    """Times one epoch of fine-tuning against a conventional PyTorch loop."""
    post_count = 48
    table_path = context.write_memes(post_count)
    for model, modality in _MODALITY_BY_FINETUNED_MODEL.items():
        arguments = ["-m", "benchmarks.speed.finetuning", modality, model, table_path]
        commands = [
            TimedCommand(implementation, [*arguments, implementation], reports_seconds=True)
            for implementation in ("ours", "plain")
        ]
        context.time_repeatedly(f"Fine-tune {model}, {post_count} posts", *commands)


def check_recovery_from_kills(context: SuiteContext) -> None:
    """Counts the outputs of killed and restarted jobs that equal the uninterrupted output."""
    kill_count = context.options.kills
    flags_by_command = {
        "export": [f"--data={context.write_memes(context.options.posts // 4)}"],
        "train": ["--preset=paper", "--seeds=0-5", f"--embeddings={context.paper_store}"],
    }
    for name, flags in flags_by_command.items():
        finished_count, identical_count = run_with_random_kills(
            build_launch_arguments(name, *flags), context.directory / "killed", kill_count
        )
        print_row(
            f"{name}, killed {kill_count} times",
            f"{identical_count} of {finished_count} outputs equal the uninterrupted output",
        )


def _create_training(
    context: SuiteContext, seed_count: int, *flags: str, store: Path, cache_directory: Path
) -> TimedCommand:
    arguments = build_launch_arguments(
        "train",
        "--preset=paper",
        f"--embeddings={store}",
        f"--out={context.directory / 'run'}",
        "--overwrite",
        f"--seeds=0-{seed_count - 1}",
        *flags,
    )
    environment = {"JAX_COMPILATION_CACHE_DIR": str(cache_directory), "JAX_PLATFORMS": "cpu"}
    return TimedCommand("ours", arguments, seed_count * _OUR_GFLOP_PER_SEED, environment)


def _prepare_warm_training(
    context: SuiteContext, seed_count: int, *flags: str, store: Path | None = None
) -> TimedCommand:
    """Fills the compilation cache by training for one epoch, and returns the full command."""
    command = _create_training(
        context,
        seed_count,
        *flags,
        store=store or context.paper_store,
        cache_directory=context.directory / "cache",
    )
    run_command(replace(command, arguments=[*command.arguments, "--epochs=1"]))
    return command


def _create_cold_training(context: SuiteContext, seed_count: int) -> TimedCommand:
    """Returns a command whose compilation cache is empty at the start of each run."""
    cache_directory = context.directory / "cold_cache"
    command = _create_training(
        context, seed_count, store=context.paper_store, cache_directory=cache_directory
    )
    return replace(command, name="ours, first run", directories_to_clear=[cache_directory])


def _create_peer_training(context: SuiteContext, seed_count: int, *flags: str) -> TimedCommand:
    seeds = ",".join(map(str, range(seed_count)))
    return TimedCommand(
        " ".join(["torch_train.py", *flags]),
        [_PEER_TRAIN_SCRIPT, context.paper_store, "--seeds", seeds, *flags],
        seed_count * _PEER_GFLOP_PER_SEED,
    )
