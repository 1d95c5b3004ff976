"""The entry point of the installed `unisafe COMMAND`."""

import importlib
import sys

from launch.command import run_with_fast_exit
from unisafe_jax import __version__

COMMANDS = (
    "demo",
    "export",
    "label",
    "train",
    "finetune",
    "evaluate",
    "compare",
    "logits",
    "report",
    "predict",
    "serve",
)


def main() -> int:
    """Runs the command that `sys.argv` names, and returns its exit status."""
    name, *argv = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        module = importlib.import_module(f"launch.{name}")
        return int(module.command.run(module.main, argv))
    if name == "--version":
        print(__version__)
        return 0
    if name in ("--help", "-h"):
        _print_usage()
        return 0
    print(f"error: {name} is not a command. Choose from: {', '.join(COMMANDS)}.", file=sys.stderr)
    return 1


def _print_usage() -> None:
    print("Usage: unisafe COMMAND [--flag=value ...]\n")
    for name in COMMANDS:
        summary = importlib.import_module(f"launch.{name}").command.description.splitlines()[0]
        print(f"  {name:10}{summary}")
    print("\nunisafe COMMAND --help lists a command's flags.")


def script() -> None:
    """The console script. Installed `unisafe` executables import it by this name."""
    run_with_fast_exit(main)
