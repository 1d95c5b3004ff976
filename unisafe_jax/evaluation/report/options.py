"""The settings of a report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unisafe_jax.runs.policy import Policy
from unisafe_jax.runs.stored_posts import SegmentEncoder
from unisafe_jax.store.split import Split


@dataclass(frozen=True)
class ReportOptions:
    """The user's flags, and the image and encoder functions that this package cannot import.

    Attributes:
        policy: The threshold flags.
        by: The columns to audit.
        beside_paper: Whether to show the published results next to the measured ones.
        load_thumbnails: Returns the images of a split's row, as data URLs.
        segment_encoder: Encodes the segments of stored posts.
    """

    policy: Policy
    by: Sequence[str]
    beside_paper: bool
    load_thumbnails: Callable[[Split, int], list[str]]
    segment_encoder: SegmentEncoder
