"""Find the posts that are worth labelling, and label them on a page or in a table."""

import codecs
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unisafe_jax.errors import UserError
from unisafe_jax.jobs.arguments import PathArgument, ResolvedFlags, document_flags
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.records import Record
from unisafe_jax.settings import Settings, define_flag, define_required_flag

if TYPE_CHECKING:
    from unisafe_jax.labelling.candidate_pool import CandidatePool

log = logging.getLogger(__name__)
_THUMBNAIL_PIXELS = 900


@dataclass(frozen=True)
class LabelOptions(Settings):
    """The flags of `label`."""

    embeddings: Path = define_required_flag("The store whose posts to label.")
    labels: Path = define_required_flag("The CSV file of the labels so far. It need not exist yet.")
    splits: tuple[str, ...] = define_flag(
        (), "The splits to label. Default: all but dev and test; with --run, the run's splits."
    )
    run: Path | None = define_flag(None, "Review the existing labels that this run disagrees with.")
    heads: Path | None = define_flag(None, "The Python file that defines the run's custom heads.")
    next: int = define_flag(
        0, "Output a table of this many posts to label. 0 serves the page.", low=0, high=10_000
    )
    out: Path | None = define_flag(None, "The CSV file for --next. Default: standard output.")
    overwrite: bool = define_flag(False, "Replace an existing file at --out.")
    random_share: float = define_flag(
        0.1, "The fraction of posts to draw at random. A model chooses the rest.", low=0, high=1
    )
    port: int = define_flag(
        8001, "The page's port on loopback. 0 selects a free port.", low=0, high=65535
    )
    data: Path | None = define_flag(
        None, "The table that was exported. Needed if it holds the images, or they have moved."
    )


SETTINGS = (LabelOptions, TableOptions)


@document_flags(SETTINGS)
def label(
    embeddings: PathArgument = None, labels: PathArgument = None, **flags: Any
) -> list[Record]:
    """Chooses the `next` posts to label, or without `next`, serves the page until interrupted.

    Returns:
        A record for each post, which is also written to `out` if that is set. It has `id`, `split`,
        `text`, `image`, how it was `chosen`, and a `label` to fill in. Save its `content_hash` and
        `random_rank` with the label.
    """
    return run_label(ResolvedFlags(SETTINGS, flags, embeddings=embeddings, labels=labels))


def run_label(flags: ResolvedFlags) -> list[Record]:
    """Runs `label` with flags that are already resolved."""
    options = flags[LabelOptions]
    if options.out and not options.next:
        raise UserError("--out needs the number of posts to write, as in --next=50.")
    if options.out and options.out.resolve() == options.labels.resolve():
        raise UserError(f"--out={options.out} must not be the file of --labels. Choose another.")
    if not options.labels.exists():
        log.warning("%s does not exist yet, so no labels are read from it.", options.labels)
    if not options.next:
        _serve_page(options, flags[TableOptions])
        return []
    pool = _create_pool(options)
    records = pool.sample_records(options.next)
    if len(records) < options.next:
        kind = "Posts left to label, apart from empty posts and near-duplicates"
        if options.run:
            kind = "Unchecked suspected label errors"
        log.warning("%s: %d, fewer than --next=%d.", kind, len(records), options.next)
    if options.out:
        _write_table(records, options.out, options)
        log.info("Wrote %d posts to %s.", len(records), options.out)
        if records:
            log.info("Fill in the column `label`, and append the rows to %s.", options.labels)
    _log_random_sample_counts(pool)
    return records


def _log_random_sample_counts(pool: CandidatePool) -> None:
    from unisafe_jax.labelling.candidate_pool import count_annotations

    counts = count_annotations(pool.read_annotations().values())
    log.info(
        "Drawn at random and labelled in %s so far: %d hateful, %d benign.",
        pool.labels_path,
        counts["random_hateful_count"],
        counts["random_count"] - counts["random_hateful_count"],
    )


def _create_pool(options: LabelOptions) -> CandidatePool:
    from unisafe_jax.labelling.candidate_pool import CandidatePool
    from unisafe_jax.store.store import open_store

    if options.run:
        from unisafe_jax.jobs.loading import load_run

        run = load_run(options.run, options.heads)
        store = run.open_store(options.embeddings)
    else:
        run = None
        store = open_store(options.embeddings)
    return CandidatePool(store, options.labels, options.splits, options.random_share, run)


def _write_table(records: list[Record], path: Path, options: LabelOptions) -> None:
    from unisafe_jax.files.atomic_output import write_output_file
    from unisafe_jax.labelling.annotation_writer import format_candidate_table

    with write_output_file(path, options.overwrite, [options.labels]) as file:
        # Without a byte-order mark, Excel decodes the file in a legacy code page.
        file.write(codecs.BOM_UTF8 + format_candidate_table(records))


def _serve_page(options: LabelOptions, table_options: TableOptions) -> None:
    from encode.post_finder import create_image_finder
    from encode.thumbnails import ThumbnailRenderer
    from unisafe_jax.serving.http.server import bind_socket, get_base_url, serve_app

    # Bind first, so that a port that is in use fails before the slow imports and the ranking.
    with bind_socket("127.0.0.1", options.port) as listener:
        from unisafe_jax.labelling.annotation_queue import AnnotationQueue
        from unisafe_jax.labelling.app import create_app

        pool = _create_pool(options)
        if options.data:
            thumbnails = ThumbnailRenderer(
                _THUMBNAIL_PIXELS, create_image_finder(options.data, table_options)
            )
        else:
            thumbnails = ThumbnailRenderer(_THUMBNAIL_PIXELS)
        app = create_app(AnnotationQueue(pool, thumbnails))
        log.warning("Each label is saved in %s. Open %s", options.labels, get_base_url(listener))
        serve_app(listener, app)
