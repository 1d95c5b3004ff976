"""The progress bar of long jobs."""

import sys
from typing import Any

from tqdm import tqdm

_INTERACTIVE_INTERVAL_SECONDS = 0.2
# A log file retains every redraw.
_LOG_FILE_INTERVAL_SECONDS = 10


def create_progress_bar(total: int | None, unit: str, title: str | None = None) -> Any:
    """Returns a tqdm bar that writes to standard error.

    Args:
        total: The number of steps. None if it is unknown; 0 disables the bar.
        unit: The plural noun for the steps, such as `posts`.
        title: The text before the bar.
    """
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        mininterval=_INTERACTIVE_INTERVAL_SECONDS if is_interactive else _LOG_FILE_INTERVAL_SECONDS,
        smoothing=0,
        disable=total == 0,
    )
