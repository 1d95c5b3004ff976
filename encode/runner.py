"""The encoding loop of an export: read a chunk, map it to vectors, and write them."""

import itertools
import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from encode.chunks import Chunk, EncodedItem
from encode.content_index import ContentIndex
from encode.engines import open_engine
from encode.journal import Journal
from encode.options import EngineOptions, Hardware
from encode.prompts import PROMPT_TEXTS, compute_prompt_directions
from encode.reader import ChunkReader
from encode.vector_reuse import (
    compute_method_digest,
    has_reusable_vectors,
    read_reusable_directions,
    read_reusable_items,
)
from encode.work_items import WorkItemIndex
from encode.writer import VectorWriter
from unisafe_jax.files.atomic_output import REUSABLE_DIRECTORY
from unisafe_jax.progress import create_progress_bar
from unisafe_jax.store.encoder_settings import EncoderSettings
from unisafe_jax.store.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportRunner:
    """Connects the reader, the mapper and the writer, which share no mutable state.

    Attributes:
        content_index: The posts. The runner adds each post's encoding metadata to it.
        work_items: The distinct images and captions of those posts.
        settings: The resolved backbones and the preprocessing.
        hardware: The device and the matmul precision.
        engine_options: Whether this process or Ray runs the mapper.
    """

    content_index: ContentIndex
    work_items: WorkItemIndex
    settings: EncoderSettings
    hardware: Hardware
    engine_options: EngineOptions

    def write_vectors(
        self, staging_directory: Path, previous_store: Store | None
    ) -> dict[str, np.ndarray]:
        """Writes all vectors of a store, and encodes only those that it cannot reuse.

        Args:
            staging_directory: The unfinished store, which may hold an interrupted job's journal.
            previous_store: The store that the export replaces, if any.

        Returns:
            By split, the content keys (N, 2, KEY_BYTES), which are zeros where there is no vector.
        """
        method = compute_method_digest(self.settings.get_preprocessing_flags(), self.hardware)
        journal = Journal(staging_directory / REUSABLE_DIRECTORY / method)
        with closing(VectorWriter(staging_directory, self.work_items, self.settings)) as writer:
            if previous_store and has_reusable_vectors(
                previous_store, self.settings, self.hardware
            ):
                writer.add_directions(read_reusable_directions(previous_store, self.settings))
                reused_items = read_reusable_items(previous_store, self.work_items, self.settings)
                self._write_items(writer, reused_items)
            self._write_items(writer, journal.read_items(self.settings.backbones))
            self._encode_pending_items(writer, journal)
            self.content_index.image_errors.check_limits()
            writer.finalize_arrays()
        return writer.compute_stored_keys()

    def _encode_pending_items(self, writer: VectorWriter, journal: Journal) -> None:
        from encode.mapper import ChunkMapper  # It imports PyTorch.

        reader = ChunkReader(self.work_items, self.settings.backbones, writer.get_pending_mask())
        log.info("To encode: %d images and %d captions.", reader.image_count, reader.caption_count)
        prompt_backbones = writer.list_backbones_without_directions()
        backbones = tuple(
            backbone
            for backbone in self.settings.backbones
            if backbone in reader.pending_backbones or backbone in prompt_backbones
        )
        if not backbones:
            return

        create_mapper = partial(
            ChunkMapper, replace(self.settings, backbones=backbones), self.hardware
        )
        device = self.hardware.choose_encoder_device(self.settings.int8)
        with open_engine(self.engine_options, device) as engine:
            chunks = reader.read_chunks(engine.images_per_chunk)
            if prompt_backbones:
                # The prompts go through the same call of `map`, so each model is loaded once.
                chunks = itertools.chain([Chunk("text", PROMPT_TEXTS, prompt_backbones)], chunks)
            encoded_chunks = engine.map(create_mapper, chunks)
            if prompt_backbones:
                writer.add_directions(compute_prompt_directions(next(encoded_chunks).vectors))

            item_count = reader.image_count + reader.caption_count
            with create_progress_bar(item_count, "images and captions") as progress_bar:
                for encoded_chunk in encoded_chunks:
                    self._write_items(writer, encoded_chunk.iter_items())
                    self.content_index.image_errors.check_limits()
                    journal.save_chunk(encoded_chunk)
                    progress_bar.update(len(encoded_chunk.keys))

    def _write_items(self, writer: VectorWriter, items: Iterable[EncodedItem]) -> None:
        for item in items:
            if report := writer.write_item(item):
                self.content_index.add_metadata(
                    report.row_keys, report.modality, report.metadata, report.is_read
                )
