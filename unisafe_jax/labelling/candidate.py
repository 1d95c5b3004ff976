"""A post that is proposed for labelling, and the interface of the samplers that propose them."""

from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol

from unisafe_jax.store.annotations import Annotation


class Candidate(NamedTuple):
    """A post to label.

    Attributes:
        row: Its row in the candidate pool.
        chosen_by: `model` or `random`. Empty if an existing label is to be reviewed.
        review_reason: Why its existing label may be wrong, or empty. It is shown with the post.
        duplicate_row: The row of a near-duplicate that has the opposite label, if there is one.
        random_rank: Its random rank, unless `chosen_by` is empty.
    """

    row: int
    chosen_by: str
    review_reason: str = ""
    duplicate_row: int | None = None
    random_rank: int | None = None


class CandidateSampler(Protocol):
    """Proposes the next posts to label."""

    def sample_candidates(
        self, annotations: Mapping[int, Annotation], excluded_rows: Collection[int], count: int
    ) -> list[Candidate]:
        """Returns up to `count` candidates, in the order in which to label them.

        Args:
            annotations: The annotations so far, by row of the candidate pool.
            excluded_rows: Rows that are being labelled now.
            count: The maximum number of candidates.
        """
