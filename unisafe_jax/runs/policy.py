"""The flags that set decision thresholds. Importing this module does not import JAX."""

from dataclasses import dataclass, replace

from unisafe_jax.errors import UserError
from unisafe_jax.posts.table import normalize_column_name
from unisafe_jax.settings import Settings, define_flag

# The flags of each group set the same threshold.
_EXCLUSIVE_FLAG_GROUPS = (
    ("review_at", "target_recall", "review_budget"),
    ("flag_at", "target_precision"),
)


@dataclass(frozen=True)
class Policy(Settings):
    """Sets the two thresholds that divide probabilities into allow, review and flag.

    Each threshold is given as a probability, or derived from a target on the run's held-out
    posts, or left at its default.
    """

    review_at: float | None = define_flag(
        None,
        "Posts with at least this probability go to review or are flagged. Only posts below it "
        "can be allowed.",
        low=0,
        high=1,
    )
    flag_at: float | None = define_flag(
        None, "Posts with at least this probability are flagged. Default: 0.8.", low=0, high=1
    )
    target_recall: float | None = define_flag(
        None,
        "Minimum fraction of hateful posts that go to review or are flagged. Replaces --review_at.",
        low=0,
        high=1,
    )
    target_precision: float | None = define_flag(
        None,
        "Minimum fraction of flagged posts that are hateful. Replaces --flag_at.",
        low=0,
        high=1,
    )
    unread: str = define_flag(
        "review",
        "For a post with a missing or corrupt image, or a modality that the model does not read: "
        "`review` never allows the post, and `score` decides it by the input that was read.",
        choices=("review", "score"),
    )
    harmful: tuple[str, ...] = define_flag(
        (),
        "Additional binary categories that send posts to review or flag them, as NAME or "
        "NAME:REVIEW_AT:FLAG_AT.",
    )
    base_rate: float | None = define_flag(
        None,
        "Fraction of your traffic that is hateful, such as 0.02. Default: the fraction among the "
        "run's held-out posts.",
        low=1e-6,
        high=0.999,
    )
    review_budget: float | None = define_flag(
        None,
        "Maximum fraction of all posts that go to review or are flagged, such as 0.05. Replaces "
        "--review_at.",
        low=1e-6,
        high=0.999,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for group in _EXCLUSIVE_FLAG_GROUPS:
            names = [name for name in group if getattr(self, name) is not None]
            if len(names) > 1:
                raise UserError(
                    f"--{names[0]} and --{names[1]} set the same threshold. Pass only one of them."
                )
        if (
            self.review_at is not None
            and self.flag_at is not None
            and self.review_at > self.flag_at
        ):
            raise UserError(
                f"--review_at={self.review_at} is greater than --flag_at={self.flag_at}. "
                "Lower --review_at, or raise --flag_at."
            )
        self.parse_harmful_policies()  # Raises if an entry of --harmful is malformed.

    @property
    def default_category_policy(self) -> Policy:
        """A category's default policy: this one without the flags that describe the main label."""
        return replace(self, harmful=(), base_rate=None, review_budget=None)

    def parse_harmful_policies(self) -> dict[str, Policy]:
        """Returns the policy of each category in `harmful`, by its normalised name."""
        policies = {}
        for entry in self.harmful:
            name, *thresholds = entry.split(":")
            policy = self.default_category_policy
            if thresholds:
                try:
                    review_at, flag_at = map(float, thresholds)
                    policy = Policy(review_at=review_at, flag_at=flag_at, unread=self.unread)
                except ValueError:  # Includes UserError.
                    raise UserError(
                        f"--harmful={entry} must be NAME or NAME:REVIEW_AT:FLAG_AT, with "
                        f"0 <= REVIEW_AT <= FLAG_AT <= 1, as in {name}:0.2:0.8."
                    ) from None
            policies[normalize_column_name(name)] = policy
        return policies
