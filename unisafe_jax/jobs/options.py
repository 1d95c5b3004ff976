"""The flags that the jobs which open a run share, and the scorer that those flags describe."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from encode.options import Hardware
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.jobs.flag_values import map_paths
from unisafe_jax.runs.policy import Policy
from unisafe_jax.settings import Settings, define_flag, define_required_flag

if TYPE_CHECKING:
    from unisafe_jax.serving.scorer import Scorer


@dataclass(frozen=True)
class RunOptions(Settings):
    """The run to open."""

    run: Path = define_required_flag("The run directory that train or finetune wrote.")
    embeddings: Path | None = define_flag(
        None, "A store exported with the run's encoder. Default: the store that trained the run."
    )
    heads: Path | None = define_flag(
        None, "The Python file that defines the run's custom heads, if it has any."
    )


@dataclass(frozen=True)
class EncoderOptions(RunOptions):
    """The run to open, for a job that can load its encoder."""

    encoder: tuple[Path, ...] = define_flag(
        (), "The new locations of the run's local model directories, if they have moved."
    )


@dataclass(frozen=True)
class EvaluationOptions(EncoderOptions):
    """The run to open, for a job that compares its scores with labels."""

    labels: Path | None = define_flag(
        None, "A table with the columns id and label, which override the store's labels."
    )


@dataclass(frozen=True)
class ScorerOptions(EncoderOptions):
    """The run to open, for a job that scores posts."""

    variant: str = define_flag(
        "", "The variant to score with. Default: the best on held-out posts."
    )
    ocr: bool | None = define_flag(
        None,
        "--ocr runs OCR on all images, and --noocr on none. Default: only where the text in the "
        "image can change the decision.",
    )


class ScorerLoader:
    """Loads the scorer that a job's flags describe, at most once in each process.

    Before the first call it can be pickled and sent to a worker. Its paths are absolute, so the
    worker's working directory does not matter.
    """

    def __init__(self, flags: ResolvedFlags) -> None:
        options = flags[ScorerOptions]
        self._arguments = {
            "run": options.run.absolute(),
            "embeddings": map_paths(Path.absolute, options.embeddings),
            "heads": map_paths(Path.absolute, options.heads),
            "encoder": map_paths(Path.absolute, options.encoder),
            "variant": options.variant,
            "ocr": options.ocr,
            "policy": flags[Policy],
            "hardware": flags[Hardware],
        }
        self._scorer: Scorer | None = None

    def __call__(self) -> Scorer:
        from unisafe_jax.jobs.loading import load

        if self._scorer is None:
            self._scorer = load(**self._arguments)
        return self._scorer
