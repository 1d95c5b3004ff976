"""The command line: one entry point for each command, and the presets in flags/."""

import sys
from pathlib import Path

# `python -m` puts the working directory first in sys.path, where a user's encode.py would shadow
# our `encode` package.
_IS_RUN_AS_MODULE = sys.argv[0] == "-m" and any(
    argument.startswith("launch.") for argument in sys.orig_argv
)
if _IS_RUN_AS_MODULE and Path.cwd() != Path(__file__).parent.parent:
    sys.path[:] = [entry for entry in sys.path if entry != str(Path.cwd())]
