import errno
import shutil
import subprocess
import sys

import numpy as np
import pytest

from unisafe_jax.runs.array_tree import save_array_tree

SAVE_PAST_FILE_SIZE_LIMIT = """
import pathlib, resource, sys
import numpy as np
from unisafe_jax.runs.array_tree import save_array_tree

resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
try:
    save_array_tree(pathlib.Path(sys.argv[1]), {"weight": np.ones(100_000)})
except OSError as error:
    print(error)
"""


def test_full_disk_is_reported_before_any_write(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=2_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OSError, match=r"needs 9\.0 MB.* has 2\.0 MB free") as raised:
        save_array_tree(tmp_path / "checkpoint", {"weight": np.ones(1_000_000)})
    assert raised.value.errno == errno.ENOSPC
    assert not list(tmp_path.iterdir())


def test_failed_write_raises_os_error_without_tracebacks(tmp_path):
    command = [sys.executable, "-c", SAVE_PAST_FILE_SIZE_LIMIT, tmp_path / "checkpoint"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"Could not write the checkpoint in {tmp_path}: File too large.\n"
    assert "Traceback" not in result.stderr
