"""Output each seed's logit for each post of a split, for custom analysis."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.jobs.options import RunOptions
from unisafe_jax.records import Record, replace_nan_with_none
from unisafe_jax.settings import define_flag

if TYPE_CHECKING:
    from unisafe_jax.runs.task import Task
    from unisafe_jax.store.split import Split


@dataclass(frozen=True)
class Options(RunOptions):
    split: str = define_flag("test", "The split to score, labelled or not.")
    variant: str = define_flag(
        "", "The variant to score with. Default: the best on the validation posts."
    )
    regime: str = define_flag(
        "both", "The modalities that the model receives.", choices=("both", "image", "text")
    )


SETTINGS = (Options,)


@document_flags(SETTINGS)
def logits(run: PathArgument = None, **flags: Any) -> list[Record]:
    """Computes the uncalibrated logits of one `variant` in one `regime` on a `split`.

    Returns:
        A record for each post and seed: `id`, `variant`, `regime`, `seed`, `logit` and `label`.
        The logit is None if the post has no input in the regime, and the label is None if the post
        is unlabelled. Each `category` follows, with one-vs-rest records for each `class`.
    """
    from unisafe_jax.jobs.loading import load_run

    options = ResolvedFlags(SETTINGS, flags, run=run)[Options]
    loaded_run = load_run(options.run, options.heads)
    split = loaded_run.open_store(options.embeddings).open_split(options.split)
    post_ids = [post["id"] for post in split.iter_records()]
    records = []
    for task in loaded_run.with_variant(options.variant).tasks:
        task_records = _compute_logit_records(task, split, post_ids, options.regime)
        records += replace_nan_with_none(task_records)
    return records


def _compute_logit_records(
    task: Task, split: Split, post_ids: Sequence[str], regime: str
) -> Iterator[Record]:
    """Yields a record for each reported class of `task`, post and seed."""
    from unisafe_jax.evaluation.scores import compute_split_logits

    ((detector_logits,),) = compute_split_logits(split, [(task.detector, [regime])])
    class_logits = task.compute_class_logits(detector_logits)
    labels = task.read_labels(split).tolist()
    category = task.category
    for column, class_index, class_name in task.reported_logits:
        logits_by_post = class_logits[..., column].T.tolist()
        for post_id, label, seed_logits in zip(post_ids, labels, logits_by_post, strict=True):
            binary_label = None if label < 0 else int(label == class_index)
            for seed, logit in zip(task.detector.seeds, seed_logits, strict=True):
                yield {
                    "id": post_id,
                    "variant": task.variant,
                    "category": category,
                    "class": class_name,
                    "regime": regime,
                    "seed": seed,
                    "logit": logit,
                    "label": binary_label,
                }
