"""Probes of reading tables of posts."""

import random
from pathlib import Path
from typing import Any

from benchmarks.probes import time_call

_IMAGE_BYTES = 100_000
_POSTS_PER_ROW_GROUP = 2000


def time_table_reading(table_path: str) -> float:
    """Returns the seconds that export spends before it encodes: reading, validating and hashing."""
    from encode.content_index import ContentIndex
    from encode.work_items import WorkItemIndex
    from unisafe_jax.posts.columns import TableOptions

    return time_call(
        lambda: WorkItemIndex(ContentIndex(Path(table_path), TableOptions(), 0), ocr=False)
    )


def write_image_parquet(path: str, megabytes: str) -> int:
    """Writes a Parquet table with 100 kB of random bytes as each image, in row groups of 200 MB.

    Returns:
        The number of posts.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    def create_row_group(first_row: int) -> Any:
        rng = random.Random(first_row)
        rows = range(first_row, first_row + _POSTS_PER_ROW_GROUP)
        images = [{"bytes": b"\0" + rng.randbytes(_IMAGE_BYTES), "path": None} for _ in rows]
        return pa.table({"image": images, "text": [f"post {row}" for row in rows]})

    post_count = int(megabytes) * 1_000_000 // _IMAGE_BYTES
    with pq.ParquetWriter(path, create_row_group(0).schema) as writer:
        for first_row in range(0, post_count, _POSTS_PER_ROW_GROUP):
            writer.write_table(create_row_group(first_row))
    return post_count
