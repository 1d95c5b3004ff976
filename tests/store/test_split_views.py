"""Splits are immutable views, whatever was cached before a view was created."""

import tempfile
from dataclasses import FrozenInstanceError
from pathlib import Path

import numpy as np
import pytest
from helpers import write_bare_store
from hypothesis import given, settings
from hypothesis import strategies as st

from unisafe_jax import UserError
from unisafe_jax.store.store import open_store


def read_derived_values(split):
    return split.widths, split.present.tolist(), split.content_hashes.tolist(), split.fingerprint


@settings(max_examples=15)
@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 4))
def test_a_view_equals_a_store_of_its_rows_and_columns(rows, width):
    with tempfile.TemporaryDirectory() as directory:
        store_path = write_bare_store(Path(directory), {"train": 6})
        split = open_store(store_path).open_split("train")
        original_values = read_derived_values(split)
        labels = 1 - split.labels[rows]
        view = split.select_rows(np.array(rows)).select_columns(slice(width))
        read_derived_values(view)
        view = view.with_labels(labels)

        (store_path / "subset").mkdir()
        np.save(store_path / "subset/image.npy", split.image[rows, :width])
        np.save(store_path / "subset/text.npy", split.text[rows, :width])
        np.save(store_path / "subset/labels.npy", labels)
        expected = open_store(store_path).open_split("subset")
        assert read_derived_values(view) == read_derived_values(expected)
        assert [record["id"] for record in view.iter_records()] == list(map(str, rows))
        assert read_derived_values(split) == original_values


def test_a_splits_attributes_cannot_be_assigned(store):
    split = open_store(store).open_split("train")
    with pytest.raises(FrozenInstanceError):
        split.labels = None


def test_a_split_can_be_opened_without_reading_its_labels(store):
    (store / "test/labels.npy").write_bytes(b"damaged")
    split = open_store(store).open_split_without_labels("test")
    assert (len(split), split.labels) == (60, None)


@pytest.mark.parametrize("damaged_line", ['{"id": "1"', '{"id": "1"}, {"id": "2"}', ""])
def test_iterating_over_records_names_a_damaged_line(store, damaged_line):
    lines = [f'{{"id": "{row}"}}' for row in range(40)]
    lines[1] = damaged_line
    (store / "dev/posts.jsonl").write_text("\n".join(lines))
    split = open_store(store).open_split("dev")
    assert list(split.iter_records(np.array([39, 0]))) == [{"id": "39"}, {"id": "0"}]
    with pytest.raises(UserError, match=r"posts\.jsonl is damaged at line 2"):
        list(split.iter_records())
