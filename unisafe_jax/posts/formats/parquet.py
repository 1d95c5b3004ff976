"""Reads Parquet, including Hugging Face's inline images and class names."""

import io
import json
from typing import IO, Any

from unisafe_jax.posts.labels import decode_class_labels
from unisafe_jax.posts.parse_errors import wrap_parser_errors
from unisafe_jax.posts.table import Rows, Source
from unisafe_jax.posts.table_io import check_expansion

SUFFIXES = (".parquet",)
# A row may contain images, so a batch is limited in bytes as well as in rows.
_TARGET_BATCH_BYTES = 2**24
_MAX_BATCH_ROWS = 256


def read(file: IO[bytes], source: Source) -> Rows:
    """Yields the rows, with class indices replaced by their names."""
    import pyarrow.parquet  # A top-level import would slow the start of every command.

    with wrap_parser_errors(source.path, "Parquet"):
        parquet_file = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
        metadata = parquet_file.metadata
        stated_bytes = sum(
            metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)
        )
        file_bytes = file.seek(0, io.SEEK_END)
        check_expansion(source.path, stated_bytes, file_bytes)
        rows_in_target_bytes = _TARGET_BATCH_BYTES * metadata.num_rows // max(stated_bytes, 1)
        batch_size = min(_MAX_BATCH_ROWS, 1 + rows_in_target_bytes)
        class_names = _read_class_names(parquet_file.schema_arrow)

        row_number = 0
        decoded_bytes = 0
        for batch in parquet_file.iter_batches(batch_size, use_threads=False):
            # The stated size counts a dictionary-encoded value once, however many rows have it.
            decoded_bytes += batch.nbytes
            check_expansion(source.path, decoded_bytes, file_bytes)
            for record in batch.to_pylist():
                row_number += 1
                yield f"row {row_number}", decode_class_labels(record, class_names)


def _read_class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the class names of each Hugging Face column that is a `ClassLabel` or a list."""
    dataset_metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = dataset_metadata.get("info", {}).get("features") or {}
    class_names = {}
    for column, feature in features.items():
        element = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if element.get("_type") == "ClassLabel" and element["names"]:
            class_names[column] = element["names"]
    return class_names
