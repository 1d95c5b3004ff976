"""Score one post, a table of posts, a directory of images or a split of a store."""

import itertools
import logging
import math
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from encode.options import EngineOptions, Hardware
from unisafe_jax.errors import UserError
from unisafe_jax.files.manifest import read_manifest
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.jobs.options import ScorerLoader, ScorerOptions
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.in_memory import InMemoryTable, get_input_paths
from unisafe_jax.records import Record
from unisafe_jax.runs.policy import Policy
from unisafe_jax.serving.results import Score
from unisafe_jax.settings import Settings, define_flag

if TYPE_CHECKING:
    from unisafe_jax.posts.item import Item
    from unisafe_jax.posts.post import Post
    from unisafe_jax.serving.scorer import Scorer

log = logging.getLogger(__name__)
_MAX_POSTS_WITHOUT_PROGRESS_BAR = 100
_MIN_POSTS_FOR_BASE_RATE = 100


@dataclass(frozen=True)
class PredictOptions(Settings):
    """The posts to score, and the output."""

    data: Path | InMemoryTable | None = define_flag(
        None, "A table of posts, or a directory of images."
    )
    image: Path | None = define_flag(None, "The image of a single post.")
    text: str | None = define_flag(None, "The caption of a single post.")
    split: str = define_flag("", "A split of --embeddings to score, instead of raw posts.")
    out: Path | None = define_flag(None, "The file to write. Default: standard output.")
    format: str = define_flag(
        "auto",
        "The output format. auto infers it from the extension of --out.",
        choices=("auto", "jsonl", "csv", "hateful_memes", "case2025", "mami_a", "mami_b"),
    )
    category: str = define_flag(
        "", "The category that --format=case2025 submits. Default: the main label."
    )
    explain: bool = define_flag(
        False, "Add single-modality scores, word effects and the nearest training posts."
    )
    overwrite: bool = define_flag(False, "Replace an existing file at --out.")

    @property
    def is_single_post(self) -> bool:
        return self.image is not None or self.text is not None


SETTINGS = (ScorerOptions, PredictOptions, Policy, Hardware, TableOptions, EngineOptions)


@document_flags(SETTINGS)
def predict(run: PathArgument = None, **flags: Any) -> list[Record]:
    """Scores `data`, a stored `split`, or one `image` and `text`, and writes `out` if it is set.

    Each call loads the run. To score repeatedly, call `load` once instead.

    Returns:
        A record for each post, with the fields of a Score.
    """
    records: list[Record] = []
    resolved_flags = ResolvedFlags(SETTINGS, flags, run=run)
    write_scores(resolved_flags, on_score=lambda score: records.append(score.as_dict()))
    return records


def write_scores(
    flags: ResolvedFlags,
    default_stream: IO[bytes] | None = None,
    on_score: Callable[[Score], object] | None = None,
) -> None:
    """Scores the posts that `flags` name, writes each score when it is ready, and logs a summary.

    Args:
        flags: The resolved `SETTINGS`.
        default_stream: Where to write if --out is not set. None writes nothing.
        on_score: Called with each score, in order.
    """
    from unisafe_jax.progress import create_progress_bar
    from unisafe_jax.serving.score_writers import SUBMISSION_FORMATS, get_writer

    options = flags[PredictOptions]
    if sum(map(bool, (options.data, options.split, options.is_single_post))) != 1:
        raise UserError(
            "Set exactly one source of posts: --data, --split, or --image and/or --text."
        )
    output_format = _resolve_format(options)
    # The manifest is enough for these checks. With Ray, only the workers load the run at first.
    run_directory = flags[ScorerOptions].run
    manifest = read_manifest(run_directory, "run")
    has_main_label = bool(manifest.get("default_variant", True))
    if output_format in SUBMISSION_FORMATS and not (has_main_label or options.category):
        raise UserError(
            f"--format={output_format} submits the main label, but {run_directory} has no main "
            "label. To submit a category, use --format=case2025 with --category."
        )

    load_scorer = ScorerLoader(flags)
    if options.split:
        post_count, scores = _score_stored_posts(flags, load_scorer)
    else:
        is_int8 = (manifest.get("encoder") or {}).get("int8", False)
        post_count, scores = _score_raw_posts(flags, load_scorer, is_int8)

    summary = _ScoreSummary()
    # A progress bar would be interleaved with scores that are written to the same terminal.
    writes_to_terminal = not options.out and default_stream and default_stream.isatty()
    shows_progress = post_count > _MAX_POSTS_WITHOUT_PROGRESS_BAR and not writes_to_terminal

    def iter_tracked_scores() -> Iterator[Score]:
        with create_progress_bar(post_count if shows_progress else 0, "posts") as progress_bar:
            for score in scores:
                summary.add_score(score)
                progress_bar.update()
                if on_score:
                    on_score(score)
                yield score

    with _open_output(options, default_stream) as file:
        if file:
            write = get_writer(output_format, options.category)
            write(iter_tracked_scores(), file)
        else:
            for _ in iter_tracked_scores():
                pass
    if not options.is_single_post:
        log.info("%d posts: %s.", post_count, summary.format_counts())
    if post_count >= _MIN_POSTS_FOR_BASE_RATE and has_main_label and log.isEnabledFor(logging.INFO):
        summary.log_base_rate(load_scorer())


def _resolve_format(options: PredictOptions) -> str:
    """Returns the output format, after checking it against --out and --category."""
    from unisafe_jax.serving.score_writers import ZIP_FORMATS, infer_format

    output_format = options.format
    if output_format == "auto":
        output_format = infer_format(options.out.suffix if options.out else "")
    if output_format in ZIP_FORMATS and not options.out:
        raise UserError(f"--format={output_format} writes a zip file. Add --out=submission.zip.")
    if options.category and output_format != "case2025":
        raise UserError(
            f"--category={options.category} applies only to --format=case2025, but the format is "
            f"{output_format}. Remove --category, or change --format."
        )
    return output_format


def _open_output(
    options: PredictOptions, default_stream: IO[bytes] | None
) -> AbstractContextManager[IO[bytes] | None]:
    from unisafe_jax.files.atomic_output import write_output_file

    if not options.out:
        return nullcontext(default_stream)
    input_paths = [*get_input_paths(options.data), *get_input_paths(options.image)]
    return write_output_file(options.out, options.overwrite, input_paths)


class _ScoreSummary:
    """Running statistics of the scores. Keeping the Score objects would take too much memory."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._probabilities = array("d")
        self._regimes = array("b")

    def add_score(self, score: Score) -> None:
        self._counts[score.decision] += 1
        if score.problem:
            self._counts["with a problem"] += 1
        for modality in score.unread or ():
            self._counts[f"with an unread {modality}"] += 1
        self._probabilities.append(math.nan if score.probability is None else score.probability)
        self._regimes.append(score.regime)

    def format_counts(self) -> str:
        return ", ".join(f"{count} {name}" for name, count in sorted(self._counts.items()))

    def log_base_rate(self, scorer: Scorer) -> None:
        import numpy as np

        estimator = scorer.prevalence_estimator
        assert estimator, "The run has no main label."
        bins = estimator.compute_bin_indices(
            np.array(self._probabilities), np.array(self._regimes, int)
        )
        if estimate := estimator.estimate_base_rate(bins):
            log.info("%s", estimate)


def _score_raw_posts(
    flags: ResolvedFlags, load_scorer: ScorerLoader, is_int8: bool
) -> tuple[int, Iterator[Score]]:
    """Returns the post count of --data or the single post, and a lazy iterator of the scores."""
    from encode.engines import open_engine
    from unisafe_jax.posts.item import Item
    from unisafe_jax.posts.reader import read_posts

    options = flags[PredictOptions]
    posts = (
        read_posts(options.data, flags[TableOptions], flags[Policy].unread == "score")
        if options.data
        else [_create_single_post(options.image, options.text)]
    )
    items = (Item(post.image_sources, post.text, post.id) for post in posts)
    create_mapper = partial(_create_mapper, load_scorer, options.explain)
    device = flags[Hardware].choose_encoder_device(is_int8)

    def iter_scores() -> Iterator[Score]:
        with open_engine(flags[EngineOptions], device) as engine:
            chunks = itertools.batched(items, engine.images_per_chunk, strict=False)
            for chunk_scores in engine.map(create_mapper, chunks):
                yield from chunk_scores

    return len(posts), iter_scores()


def _create_single_post(image: Path | None, text: str | None) -> Post:
    from unisafe_jax.posts.post import Post

    if not image:
        return Post("1", (), text)
    if not image.is_file():
        log.warning("--image=%s: there is no such file, so the post is scored without it.", image)
    return Post(image.name, (image,), text)


def _create_mapper(
    load_scorer: ScorerLoader, explain: bool
) -> Callable[[Iterable[Item]], list[Score]]:
    """Runs once in each worker, and returns the function that scores a chunk of posts."""
    scorer = load_scorer()
    return lambda items: list(scorer.score_many(items, explain=explain))


def _score_stored_posts(
    flags: ResolvedFlags, load_scorer: ScorerLoader
) -> tuple[int, Iterator[Score]]:
    """Returns the post count of --split, and a lazy iterator of the scores."""
    from unisafe_jax.jobs.segments import create_segment_encoder

    options = flags[PredictOptions]
    scorer_options = flags[ScorerOptions]
    if flags[EngineOptions].engine == "ray":
        raise UserError(
            f"--engine=ray encodes raw posts, but --split={options.split} is already encoded. "
            "Remove --engine."
        )
    scorer = load_scorer()
    store = scorer.run.open_store(scorer_options.embeddings)
    split = store.open_split(options.split)
    encoder = create_segment_encoder(
        scorer.run, store, scorer_options.encoder, flags[Hardware], scorer_options.ocr
    )
    return len(split), scorer.score_split(split, encoder, explain=options.explain)
