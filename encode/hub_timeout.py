"""Keeps the Hugging Face hub's metadata timeout in the range that its HTTP client accepts."""

import os

# httpcore2 raises "timeout is too large" above 2**31 milliseconds, which is 2,147,483 seconds.
MAX_ETAG_TIMEOUT_SECONDS = 2_000_000


def cap_etag_timeout() -> None:
    """Lowers HF_HUB_ETAG_TIMEOUT to MAX_ETAG_TIMEOUT_SECONDS, here and in later subprocesses."""
    # The module reads the environment once, so a top-level import would run before callers have
    # set HF_HUB_DISABLE_TELEMETRY.
    from huggingface_hub import constants

    if constants.HF_HUB_ETAG_TIMEOUT > MAX_ETAG_TIMEOUT_SECONDS:
        constants.HF_HUB_ETAG_TIMEOUT = MAX_ETAG_TIMEOUT_SECONDS
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_ETAG_TIMEOUT_SECONDS)
