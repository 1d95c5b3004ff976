"""The suites that time reading and encoding raw posts, in export and in serving."""

import importlib.util
from dataclasses import replace
from pathlib import Path

from benchmarks import inputs
from benchmarks.output import print_row
from benchmarks.probes import CLIP_MODEL, encoding, scoring, tables, training
from benchmarks.speed.suite_context import SuiteContext
from benchmarks.timing import (
    TimedCommand,
    build_launch_arguments,
    create_probe_command,
    run_command,
    run_probe,
)

_PEER_EXPORT_SCRIPT = "benchmarks/peers/stock_export.py"
_LARGE_CLIP_MODEL = "ViT-L-14-quickgelu"
# The matmul GFLOP of one image. Ours skips most of the last transformer block.
_OUR_GFLOP_PER_IMAGE = {CLIP_MODEL: 33.0, _LARGE_CLIP_MODEL: 157.2}
_PEER_GFLOP_PER_IMAGE = {CLIP_MODEL: 35.1, _LARGE_CLIP_MODEL: 162.0}


def time_export(context: SuiteContext) -> None:
    """Times export against OpenCLIP, on a tenth of the posts, and with --preset=fast."""
    post_count = context.options.posts
    _compare_exports(context, CLIP_MODEL, post_count)
    small_export = _create_export(context, CLIP_MODEL, post_count // 10)
    context.time_once(f"Export {post_count // 10} memes", small_export)
    fast_export = _create_export(context, CLIP_MODEL, post_count, "--preset=fast")
    context.time_repeatedly(f"Export {post_count} memes", replace(fast_export, gflop=0))


def time_large_model_export(context: SuiteContext) -> None:
    """Times export with ViT-L/14 against OpenCLIP, on a tenth of --posts."""
    _compare_exports(context, _LARGE_CLIP_MODEL, context.options.posts // 10)


def time_image_towers(context: SuiteContext) -> None:
    """Times the image encoder alone, against OpenCLIP and, if it is installed, OpenVINO."""
    image_count = 32
    table_path = context.write_memes(image_count)
    our_gflop = image_count * _OUR_GFLOP_PER_IMAGE[CLIP_MODEL]
    peer_gflop = image_count * _PEER_GFLOP_PER_IMAGE[CLIP_MODEL]
    commands = [
        create_probe_command("ours", encoding.time_image_tower, table_path, gflop=our_gflop)
    ]
    for flag in ("--int8=true", "--preset=fast"):
        commands.append(
            create_probe_command(f"ours {flag}", encoding.time_image_tower, table_path, flag)
        )
    peer_probes = {"stock": encoding.time_stock_image_tower}
    if importlib.util.find_spec("openvino"):
        peer_probes["openvino"] = encoding.time_openvino_image_tower
    for name, probe in peer_probes.items():
        commands.append(create_probe_command(name, probe, table_path, gflop=peer_gflop))
    context.time_repeatedly(f"Image tower, {image_count} images", *commands)


def time_serving(context: SuiteContext) -> None:
    """Times the demo and the scoring of one post, and then load-tests the server."""
    from benchmarks.speed import load  # It imports httpx, which no other suite needs.

    context.time_once("The demo", _create_demo(context))
    run = _get_demo_run(context)
    small_table = context.write_memes(16)
    context.time_repeatedly(
        "Score one post",
        create_probe_command("ours", scoring.time_single_post, run, small_table),
        create_probe_command("ours --int8", scoring.time_single_post, run, small_table, "int8"),
        create_probe_command("stock", scoring.time_stock_single_post, small_table),
    )

    large_table = context.write_memes(128)
    export_rate = run_probe(encoding.measure_export_throughput, large_table)
    with load.start_server(run) as client:
        server_rate = load.measure_throughput(client, large_table)
        rates = f"{load.CLIENT_COUNT} clients {server_rate:.2f}, export {export_rate:.2f}"
        print_row("Posts per second", rates)
        status_counts, megabytes = load.run_soak_test(client, large_table, context.options.requests)
        statuses = dict(sorted(status_counts.items()))
        print_row("Soak test", f"statuses {statuses}, MB after each fifth {megabytes}")


def time_presets(context: SuiteContext) -> None:
    """Times export, and the scoring of one post, with the encoders of each preset."""
    post_count = context.options.posts
    table_path = context.write_memes(post_count)
    flags_by_name = {
        "default": [],
        "SigLIP2": ["--encoder=hf-hub:timm/ViT-B-16-SigLIP2"],
        "english": ["--preset=english"],
        "multilingual": ["--preset=multilingual"],
    }
    exports = []
    for name, flags in flags_by_name.items():
        path_flags = [f"--data={table_path}", f"--out={context.directory / name}"]
        exports.append(TimedCommand(name, build_launch_arguments("export", *path_flags, *flags)))
    context.time_once(f"Export {post_count} memes", *exports)

    run = context.directory / "preset_run"
    small_table = context.write_memes(16)
    for name in ("default", "english", "multilingual"):
        run_probe(training.train_on_arbitrary_labels, context.directory / name, run)
        context.time_once(
            "Score one post", create_probe_command(name, scoring.time_single_post, run, small_table)
        )


def time_large_tables(context: SuiteContext) -> None:
    """Times reading CSV tables with millions of rows, and Parquet tables with embedded images."""
    csv_path = context.directory / "captions.csv"
    for row_count in (500_000, 5_000_000):
        inputs.write_captions(csv_path, row_count)
        command = create_probe_command("ours", tables.time_table_reading, csv_path)
        context.time_once(f"Read {row_count} rows", command)
    parquet_path = context.directory / "images.parquet"
    for megabytes in (200, 2000):
        run_probe(tables.write_image_parquet, parquet_path, megabytes)
        command = create_probe_command("ours", tables.time_table_reading, parquet_path)
        context.time_once(f"Read {megabytes} MB of Parquet", command)


def time_engines(context: SuiteContext) -> None:
    """Times export and predict with the local engine and with Ray."""
    post_count = context.options.posts
    engine_flags = ("--engine=local", "--engine=ray")
    exports = [_create_export(context, CLIP_MODEL, post_count, flag) for flag in engine_flags]
    context.time_repeatedly(f"Export {post_count} memes", *exports)

    run_command(_create_demo(context))
    arguments = build_launch_arguments(
        "predict", f"--run={_get_demo_run(context)}", f"--data={context.write_memes(post_count)}"
    )
    predictions = [TimedCommand(flag, [*arguments, flag]) for flag in engine_flags]
    context.time_repeatedly(f"Score {post_count} memes", *predictions)


def _create_demo(context: SuiteContext) -> TimedCommand:
    arguments = build_launch_arguments("demo", f"--out={_get_demo_run(context).parent}")
    return TimedCommand("ours", arguments)


def _get_demo_run(context: SuiteContext) -> Path:
    return context.directory / "demo" / "run"


def _create_export(context: SuiteContext, model: str, post_count: int, *flags: str) -> TimedCommand:
    """Returns our export, with the same image and caption preprocessing as OpenCLIP's."""
    store = context.directory / "ours"
    arguments = build_launch_arguments(
        "export",
        f"--data={context.write_memes(post_count)}",
        f"--encoder={model}",
        f"--out={store}",
        "--device=cpu",
        *flags,
        "--resize=crop",
        "--long_text=truncate",
    )
    return TimedCommand(
        " ".join(["ours", *flags]),
        arguments,
        post_count * _OUR_GFLOP_PER_IMAGE[model],
        directories_to_clear=[store],  # Export would reuse the embeddings of an existing store.
    )


def _compare_exports(context: SuiteContext, model: str, post_count: int) -> None:
    table_path = context.write_memes(post_count)
    peer_directory = context.directory / "stock"
    peer_export = TimedCommand(
        "stock_export.py",
        [_PEER_EXPORT_SCRIPT, table_path, peer_directory, "--model", model],
        post_count * _PEER_GFLOP_PER_IMAGE[model],
    )
    our_export = _create_export(context, model, post_count)
    context.time_repeatedly(f"Export {post_count} memes, {model}", our_export, peer_export)
    inputs.print_min_cosines(table_path, context.directory / "ours/posts", peer_directory)
