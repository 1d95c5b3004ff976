"""Isolates failures, so that an exception from one input does not fail the rest of its batch."""

import io
import logging
import traceback
from collections.abc import Callable, Iterable, Sequence

from PIL import Image

from unisafe_jax.errors import UserError, is_out_of_memory

log = logging.getLogger(__name__)


def map_isolated[Input, Result](
    process_batch: Callable[[Sequence[Input]], Iterable[Result]],
    inputs: Sequence[Input],
    create_fallback: Callable[[Input, str], Result],
    run_control: Callable[[], object],
) -> list[Result]:
    """Processes a batch, and bisects it to find the inputs that raise.

    Args:
        process_batch: Returns one result for each input. It must be safe to call again.
        inputs: The batch.
        create_fallback: Returns the result of a failed input, given the reason for the failure.
        run_control: Processes an input that is known to be valid. It runs after each failure. If
            it raises too, the inputs are not the cause, and its exception propagates.

    Returns:
        One result for each input, in order.
    """
    try:
        return list(process_batch(inputs))
    except Exception as error:
        if _is_resource_error(error):
            raise
        # The message of an arbitrary exception can quote the post.
        detail = str(error) if isinstance(error, UserError) else type(error).__name__
        stack = "".join(traceback.format_tb(error.__traceback__))
    run_control()
    if len(inputs) == 1:
        log.warning("One input failed with %s. The rest of its batch is unaffected.", detail)
        log.debug("%s", stack)
        return [create_fallback(inputs[0], f"processing failed ({detail})")]
    middle = len(inputs) // 2
    first_half = map_isolated(process_batch, inputs[:middle], create_fallback, run_control)
    second_half = map_isolated(process_batch, inputs[middle:], create_fallback, run_control)
    return first_half + second_half


def create_control_image() -> bytes:
    """Returns a PNG file that every embedder can read."""
    buffer = io.BytesIO()
    Image.new("RGB", (64, 64)).save(buffer, "PNG")
    return buffer.getvalue()


def _is_resource_error(error: Exception) -> bool:
    """The control input cannot detect these errors: it is small enough to succeed despite them."""
    is_system_error = isinstance(error, OSError) and error.errno is not None
    return is_system_error or is_out_of_memory(error)
