"""Probes of the Python API."""

from benchmarks.probes import parse_flags, time_call


def time_job(job_name: str, *flags: str) -> float:
    """Returns the seconds of `unisafe_jax.JOB_NAME`, with its imports but not Python's start-up."""
    import unisafe_jax

    return time_call(lambda: getattr(unisafe_jax, job_name)(**parse_flags(flags)))
