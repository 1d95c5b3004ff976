"""Decodes a batch of posts on all CPUs, which is fast enough to keep a GPU busy."""

import signal
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from unisafe_jax.posts.item import ImageSource

# A smaller batch is decoded in less time than a process takes to start.
_MIN_POSTS_FOR_PROCESSES = 64
_POSTS_PER_MESSAGE = 8
_IDLE_TIMEOUT_SECONDS = 30


def decode_in_parallel[Result](
    decode: Callable[[Sequence[ImageSource]], Result], posts: Sequence[Sequence[ImageSource]]
) -> list[Result]:
    """Returns `decode(images)` for each post's images, in order.

    It uses processes where it can, because the GIL limits threads to a few CPUs.

    Raises:
        OSError: A worker process died.
    """
    # The standard library's process pools would run the user's main script again.
    import loky

    cpu_count = loky.cpu_count()  # It respects a container's quota and a Ray worker's limit.
    if len(posts) < _MIN_POSTS_FOR_PROCESSES or not all(map(_is_process_safe, posts)):
        with ThreadPoolExecutor(cpu_count) as thread_pool:
            return list(thread_pool.map(decode, posts))
    process_pool = loky.get_reusable_executor(
        cpu_count,
        timeout=_IDLE_TIMEOUT_SECONDS,
        # Only the parent process handles Ctrl-C.
        initializer=signal.signal,
        initargs=(signal.SIGINT, signal.SIG_IGN),
    )
    try:
        return list(process_pool.map(decode, posts, chunksize=_POSTS_PER_MESSAGE))
    except loky.BrokenProcessPool:
        raise OSError(
            "A process that decodes images died, possibly because it ran out of memory."
        ) from None


def _is_process_safe(sources: Sequence[ImageSource]) -> bool:
    """Pickling a PIL image keeps one frame, and a worker may have another working directory."""
    return all(
        isinstance(source, bytes) or (isinstance(source, Path) and source.is_absolute())
        for source in sources
    )
