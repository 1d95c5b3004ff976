"""Confidence intervals for AUROC, from a paired bootstrap over posts and seeds.

Shapes: S seeds, N posts, and B resamples, where B is RESAMPLE_COUNT.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from unisafe_jax.runs.metrics import compute_auroc

RESAMPLE_COUNT = 1000
# With more posts than this, a normal approximation replaces the resampling of posts.
MAX_RESAMPLED_POSTS = 20_000
# The maximum size of the matrix of resampling weights that is in memory at one time.
_MAX_WEIGHT_COUNT = 4_000_000


@dataclass(frozen=True)
class BootstrapEstimate:
    """A statistic and its bootstrap distribution. Subtraction gives the paired difference.

    Attributes:
        value: The statistic on the original sample.
        resampled: The statistic (B,) on each resample. It is NaN where a resample lacks a class.
    """

    value: float
    resampled: np.ndarray

    def __sub__(self, other: BootstrapEstimate) -> BootstrapEstimate:
        return BootstrapEstimate(self.value - other.value, self.resampled - other.resampled)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% percentile interval over the resamples that have both classes."""
        defined = self.resampled[~np.isnan(self.resampled)]
        if not len(defined):
            return np.nan, np.nan
        low, high = np.percentile(defined, [2.5, 97.5])
        return float(low), float(high)


def compute_seed_aurocs(logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Returns the weighted AUROC (S, ...) of each seed.

    Args:
        logits: The logits (S, N). Posts with NaN are ignored.
        labels: The binary labels (N,).
        weights: One or more weightings (..., N) of the posts.
    """
    is_scored = ~np.isnan(logits[0])
    labels = labels[is_scored]
    weights = weights[..., is_scored]
    return np.array([compute_auroc(row[is_scored], labels, weights) for row in logits])


def compute_bootstrap_aurocs[Key: Hashable](
    logits: Mapping[Key, np.ndarray], labels: np.ndarray, seed: int = 0
) -> dict[Key, BootstrapEstimate]:
    """Estimates each model's mean AUROC over seeds, on resamples that all models share.

    Args:
        logits: Each model's logits (S, N). S can differ between models.
        labels: The binary labels (N,).
        seed: The seed of the resampling.

    Returns:
        An estimate for each key of `logits`. Differences between them are paired.
    """
    rng = np.random.default_rng(seed)
    weights = np.ones(len(labels))
    aurocs = {key: compute_seed_aurocs(value, labels, weights) for key, value in logits.items()}
    if len(labels) > MAX_RESAMPLED_POSTS:
        errors = _sample_normal_errors(list(logits.values()), labels, rng)
        resampled = {
            key: aurocs[key][:, None] + error for key, error in zip(logits, errors, strict=True)
        }
    else:
        resampled = _resample_posts(logits, labels, rng)

    # Models with equally many seeds share their resamples of the seeds.
    seed_counts = sorted({len(seed_aurocs) for seed_aurocs in aurocs.values()})
    seed_indices = {
        count: rng.integers(count, size=(count, RESAMPLE_COUNT)) for count in seed_counts
    }
    estimates = {}
    for key, seed_aurocs in aurocs.items():
        samples = np.take_along_axis(resampled[key], seed_indices[len(seed_aurocs)], 0)
        estimates[key] = BootstrapEstimate(float(seed_aurocs.mean()), samples.mean(0))
    return estimates


def _resample_posts[Key: Hashable](
    logits: Mapping[Key, np.ndarray], labels: np.ndarray, rng: np.random.Generator
) -> dict[Key, np.ndarray]:
    """Returns each model's AUROC (S, B) on resamples of the posts."""
    post_count = len(labels)
    block_size = max(1, _MAX_WEIGHT_COUNT // post_count)
    blocks: dict[Key, list[np.ndarray]] = {key: [] for key in logits}
    for start in range(0, RESAMPLE_COUNT, block_size):
        shape = (min(block_size, RESAMPLE_COUNT - start), post_count)
        samples = rng.integers(post_count, size=shape)
        weights = np.array([np.bincount(rows, minlength=post_count) for rows in samples], float)
        for key, model_logits in logits.items():
            blocks[key].append(compute_seed_aurocs(model_logits, labels, weights))
    return {key: np.concatenate(model_blocks, 1) for key, model_blocks in blocks.items()}


def _sample_normal_errors(
    model_logits: list[np.ndarray], labels: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Returns each model's AUROC errors (S, B), drawn from a normal with DeLong's covariance.

    For many posts this is the limit of `_resample_posts`, and takes one pass instead of B.
    """
    seed_logits = [row for logits in model_logits for row in logits]
    influences = np.zeros((len(seed_logits), len(labels)), np.float32)
    for index, logits in enumerate(seed_logits):
        influences[index] = _compute_influences(logits, labels)
    covariance = (influences @ influences.T).astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    noise = rng.standard_normal((len(seed_logits), RESAMPLE_COUNT))
    errors = (eigenvectors * np.sqrt(eigenvalues.clip(0))) @ noise
    boundaries = np.cumsum([len(logits) for logits in model_logits])[:-1]
    return np.split(errors, boundaries)


def _compute_influences(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each post's influence (N,) on the AUROC of `logits` (N,), which is 0 for NaN."""
    influences = np.zeros(len(labels))
    class_rows = [np.flatnonzero(~np.isnan(logits) & (labels == label)) for label in (0, 1)]
    negatives, positives = (rows[np.argsort(logits[rows])] for rows in class_rows)
    if not len(negatives) or not len(positives):
        return influences
    for rows, other_class_rows, sign in ((positives, negatives, 1), (negatives, positives, -1)):
        below = np.searchsorted(logits[other_class_rows], logits[rows], "left")
        below_or_tied = np.searchsorted(logits[other_class_rows], logits[rows], "right")
        fraction_below = (below + below_or_tied) / (2 * len(other_class_rows))
        influences[rows] = sign * (fraction_below - fraction_below.mean()) / len(rows)
    return influences
