"""The command line: flags, flagfiles, presets, --help and error messages."""

import importlib
import subprocess
import sys

import pytest
from helpers import build_command_line
from hypothesis import given
from hypothesis import strategies as st

from launch import evaluate, main, train
from launch.command import Command
from unisafe_jax.jobs import arguments, flagfiles
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.jobs.flagfiles import FlagAssignment
from unisafe_jax.jobs.train import TrainOptions
from unisafe_jax.training.config import TrainConfig

REQUIRED_FLAGS = ["--embeddings=a", "--out=b"]


def resolve_flags(command: Command, argv):
    results = []

    def record_flags(**flags):
        results.append(ResolvedFlags(command.settings_classes, flags))

    assert command.run(record_flags, argv) == 0
    return results[0]


def parse_train_config(*flags):
    return resolve_flags(train.command, [*REQUIRED_FLAGS, *flags])[TrainConfig]


@pytest.mark.parametrize(
    "content",
    [
        "--epochs=7\n--seeds=1,2",
        "\ufeff--epochs=7\r\n--seeds=1,2\r\n",
        "  # a comment\n\n  --epochs = 7   # another\n--seeds='1, 2'\n",
        '--Epochs 7\n--seeds="1-2" # both',
    ],
)
def test_flagfile_accepts_bom_comments_spaces_and_quotes(tmp_path, content):
    (tmp_path / "a.flags").write_bytes(content.encode())
    assert parse_train_config(f"--flagfile={tmp_path / 'a.flags'}") == TrainConfig(
        epochs=7, seeds=(1, 2)
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epochs=7", "line 2: expected one --name=value"),
        ("--epochs=7 --dropout=0", "line 2: expected one --name=value"),
        ("--epoch=7", "line 2: --epoch is not a flag of this command. Did you mean --epochs?"),
        ("--noout", "line 2: --noout is not a flag"),
        ("--reoverwrite", "line 2: --reoverwrite is not a flag"),
        ("--epochs=seven", "line 2: --epochs takes a whole number, not 'seven'"),
        ("--epochs", "line 2: --epochs needs a value"),
        ("--seeds=2", "line 2: --seeds is already set on line 1"),
        ("--dropout=nan", "must be finite"),
        ("--dropout=1.5", "between 0 and 0.95"),
        ("--custom_weight=nan", "must be finite"),
        ("--epochs=2.5", "takes a whole number"),
        ("--dropout=", "at least one value"),
        ("--mask_per=post", "Choose from: row, batch"),
        ("--flagfile=a.flags", "includes itself"),
        ("--flagfile=b.flags", "no such file"),
        ("--preset=papr", "Choose from: .*paper"),
    ],
)
def test_invalid_flagfile_line_is_an_error(cli, tmp_path, line, message):
    (tmp_path / "a.flags").write_text(f"--seeds=1\n{line}\n")
    error = cli("train", *REQUIRED_FLAGS, f"--flagfile={tmp_path / 'a.flags'}", fails=True)
    assert all(part in error for part in message.split(".*"))


def test_command_line_overrides_a_preset_in_any_order():
    assert parse_train_config("--epochs=3", "--preset=paper") == TrainConfig(epochs=3)
    assert parse_train_config("--preset", "paper", "--epochs", "3") == TrainConfig(epochs=3)


@given(st.text(st.sampled_from(list("a #'=-\\é/")), max_size=12))
def test_flagfile_line_round_trips_any_value(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("flags") / "a.flags"
    path.write_text(flagfiles.format_flagfile_line("out", value), encoding="utf-8")
    (assignment,) = flagfiles.expand_flagfiles([FlagAssignment("flagfile", str(path))])
    assert assignment.value == value


@pytest.mark.parametrize("preset", flagfiles.list_preset_names())
def test_usage_comment_of_each_preset_is_a_valid_command(preset):
    text = (flagfiles.PRESET_DIRECTORY / f"{preset}.flags").read_text()
    assert text.startswith("# ")
    name, *flags = text.split("#   unisafe ")[1].splitlines()[0].split()
    assert f"--preset={preset}" in flags
    assert resolve_flags(importlib.import_module(f"launch.{name}").command, flags)


def test_help_lists_commands_and_excludes_other_commands_flags(cli, monkeypatch, capsys):
    assert "--resize" in cli("export", "--help").out
    assert "--resize" not in cli("train", "--help").out
    monkeypatch.setattr(sys, "argv", ["unisafe", "--help"])
    assert main.main() == 0
    summary = evaluate.command.description.splitlines()[0]
    assert f"evaluate  {summary}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [["--embeddings=c"], ["--seeds=1", "--seeds", "2"], ["--overwrite", "--nooverwrite"]],
)
def test_flag_repeated_with_another_value_is_an_error(flags, capsys):
    assert train.command.run(lambda: None, [*REQUIRED_FLAGS, *flags]) == 1
    assert "is given twice" in capsys.readouterr().err


def test_flag_can_be_repeated_with_an_equal_value():
    assert parse_train_config("--seeds=1-2", "--seeds=1,2").seeds == (1, 2)


def test_each_value_is_converted_once_and_each_settings_class_is_built_once(monkeypatch):
    convert_value = arguments.convert_value
    converted = []

    def record_conversion(assignment, field):
        converted.append((assignment.name, assignment.value))
        return convert_value(assignment, field)

    monkeypatch.setattr(arguments, "convert_value", record_conversion)
    flags = resolve_flags(train.command, [*REQUIRED_FLAGS, "--seeds=1-2"])
    assert sorted(converted) == [("embeddings", "a"), ("out", "b"), ("seeds", "1-2")]
    assert flags[TrainConfig] is flags[TrainConfig]


def test_encode_module_in_working_directory_is_ignored_or_reported(tmp_path):
    (tmp_path / "encode.py").write_text("raise SystemExit('the wrong module')")

    def run_python(*options):
        return subprocess.run(
            [sys.executable, *options], cwd=tmp_path, capture_output=True, text=True
        )

    assert "--resize" in run_python("-m", "launch.export", "--help").stdout
    stderr = run_python("-c", "from unisafe_jax import load").stderr
    assert "encode.py hides our own package" in stderr


def test_empty_path_overrides_the_flagfile_value(tmp_path):
    (tmp_path / "a.flags").write_text("--heads=mine.py")
    flags = [*REQUIRED_FLAGS, f"--flagfile={tmp_path / 'a.flags'}", "--heads="]
    assert resolve_flags(train.command, flags)[TrainOptions].heads is None


@pytest.mark.skipif(sys.version_info < (3, 15), reason="imports are lazy from 3.15 on")
def test_predict_does_not_import_unused_libraries(meme_run):
    python, *command = build_command_line("predict", f"--run={meme_run}", "--text=rain")
    process = subprocess.run([python, "-X", "importtime", *command], capture_output=True, text=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert '"probability"' in process.stdout
    assert "torch" in imported_modules
    assert not imported_modules & {"torch._dynamo", "timm", "transformers"}


@pytest.mark.parametrize("text", ["RESOURCE_EXHAUSTED: 3 GiB", "CUDA error: out of memory"])
def test_device_out_of_memory_prints_an_error_message(text, capsys):
    def raise_error(**flags):
        raise RuntimeError(text)

    assert train.command.run(raise_error, REQUIRED_FLAGS) == 1
    assert capsys.readouterr().err.startswith("error: the device is out of memory.")
