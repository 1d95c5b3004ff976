"""Process-wide JAX settings, which a command can choose but a library must not."""

import os
from contextlib import suppress
from pathlib import Path

_MAX_CACHE_BYTES = 2**30


def prepare_jax() -> None:
    """Sets JAX's environment variables, except those already set. Call it before importing JAX."""
    defaults = {
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        # JAX would preallocate 75% of a GPU's memory, and leave too little for the encoder.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    # Other programs can share a cache directory that the user sets, so it gets no size limit.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache_root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        cache_directory = cache_root / "unisafe-jax"
        defaults["JAX_COMPILATION_CACHE_DIR"] = str(cache_directory)
        defaults["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(_MAX_CACHE_BYTES)
        # -1 disables eviction, and JAX then writes no access-time files.
        if os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE") != "-1":
            _delete_incomplete_entries(cache_directory)
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _delete_incomplete_entries(cache_directory: Path) -> None:
    """Deletes the entries that have no access-time file, since they make every later write fail.

    JAX writes an entry before its access time, so a kill or a full disk can leave such an entry.
    """
    with suppress(OSError):
        for entry in cache_directory.glob("*-cache"):
            access_time_file = entry.with_name(entry.name.removesuffix("-cache") + "-atime")
            if not access_time_file.exists():
                entry.unlink(missing_ok=True)
