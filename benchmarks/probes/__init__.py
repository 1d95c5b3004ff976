"""A probe is a function that runs in a new process, and whose result is printed.

python -m benchmarks.probes MODULE.FUNCTION [ARGUMENT...]

Probes take strings. They import libraries inside the function, because the parent process imports
these modules too, and a subprocess inherits the peak memory figure of its parent.
"""

import time
from collections.abc import Callable, Sequence

CLIP_MODEL = "ViT-B-16-quickgelu"


def time_call(function: Callable[[], object]) -> float:
    """Returns the seconds that `function` takes."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def parse_flags(flags: Sequence[str]) -> dict[str, str]:
    """Converts strings of the form --name=value to keyword arguments."""
    return dict(flag.removeprefix("--").split("=", 1) for flag in flags)
