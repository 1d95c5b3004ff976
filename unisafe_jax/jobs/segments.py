"""Supplies the PyTorch encoder of segments to the code that decides stored posts."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

from encode.options import Hardware
from encode.post_finder import create_post_finder
from encode.segment_encoder import CachingSegmentEncoder
from unisafe_jax import __version__
from unisafe_jax.errors import UserError
from unisafe_jax.files.checksums import hash_json
from unisafe_jax.id4fusion.pipeline import FLAGFILE
from unisafe_jax.jobs import finetune
from unisafe_jax.jobs.arguments import ResolvedFlags
from unisafe_jax.jobs.loading import create_embedder, resolve_encoder_settings
from unisafe_jax.posts.columns import TableOptions
from unisafe_jax.posts.post import Post
from unisafe_jax.runs.run import Run
from unisafe_jax.store.segment_cache import SegmentCache
from unisafe_jax.store.split import Split
from unisafe_jax.store.store import Store


def create_segment_encoder(
    run: Run,
    store: Store,
    encoder_directories: Sequence[Path] = (),
    hardware: Hardware = Hardware(),
    ocr: bool | None = None,
) -> CachingSegmentEncoder:
    """Returns the encoder of the segments of a store's posts. It loads no model until needed.

    Args:
        run: The run that decides the posts.
        store: The store that holds the posts and the segment cache.
        encoder_directories: The new locations of the run's model directories, if they have moved.
        hardware: The device and precision of the embedder.
        ocr: Whether to run OCR on images. The default is the setting of the store's export.
    """
    settings = resolve_encoder_settings(run, encoder_directories)
    load_embedder = functools.partial(create_embedder, run, settings, hardware)
    if ocr is None:
        ocr = bool(store.encoder and store.encoder.ocr)
    if not run.models.takes_embeddings:
        # This store is inside the run, which users share, so no text of a post may be cached in it.
        cache = SegmentCache(None, "")
        return CachingSegmentEncoder(load_embedder, cache, ocr, False, _create_lazy_finder(run))
    encoder_description = run.encoder.to_json() if run.encoder else None
    cache_key = hash_json([__version__, encoder_description, hardware.precision])
    cache = SegmentCache(store.path, cache_key)
    return CachingSegmentEncoder(load_embedder, cache, ocr, True)


def _create_lazy_finder(run: Run) -> Callable[[Split, int], Post | None]:
    """Returns a lookup in a fine-tuned run's --data, which it reads on first use."""

    @functools.cache
    def load_finder() -> Callable[[Split, int], Post | None]:
        try:
            flags = ResolvedFlags(
                finetune.SETTINGS, {"flagfile": run.path / FLAGFILE}, out=run.path
            )
            return create_post_finder(flags[finetune.Options].data, flags[TableOptions])
        except UserError, OSError:
            return lambda split, row: None

    return lambda split, row: load_finder()(split, row)
