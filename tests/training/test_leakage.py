"""Near-duplicates and groups across stores, on generated stores with two encoders."""

import json
import logging
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from training_helpers import load_datasets, load_fold_ids

import unisafe_jax
from unisafe_jax import UserError
from unisafe_jax.labelling.label_issues import find_conflicting_duplicates
from unisafe_jax.store.store import open_store
from unisafe_jax.training.groups import is_rounded_id, normalize_group

WIDTH = 32


def generate_posts(count, seed):
    """`clip` and `other` tell posts apart. `bert` gives all captions a cosine above 0.99."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(count, 2, 3, WIDTH))
    vectors[:, :, 2] = 1 + 0.03 * vectors[:, :, 2]
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    columns = [{"author": "", "kind": "ab"[row // 2 % 2]} for row in range(count)]
    return SimpleNamespace(vectors=vectors, labels=np.arange(count) % 2, columns=columns)


def write_store(path, splits, encoders=("clip", "other", "bert")):
    indices = [("clip", "other", "bert").index(name) for name in encoders]
    for name, posts in splits.items():
        directory = path / name
        directory.mkdir(parents=True)
        if image_indices := [index for index in indices if index != 2]:
            np.save(
                directory / "image.npy", np.hstack([posts.vectors[:, 0, i] for i in image_indices])
            )
        np.save(directory / "text.npy", np.hstack([posts.vectors[:, 1, i] for i in indices]))
        if posts.labels is not None:
            np.save(directory / "labels.npy", posts.labels)
        records = ({"id": str(i), "text": "a", "columns": c} for i, c in enumerate(posts.columns))
        (directory / "posts.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    backbones = [
        {"name": n, "tag": "", "reads_images": n != "bert", "width": WIDTH} for n in encoders
    ]
    manifest = {"kind": "store", "format_version": 2, "encoder": {"backbones": backbones}}
    (path / "manifest.json").write_text(json.dumps(manifest))
    return path


@pytest.fixture
def first():
    return {name: generate_posts(24, seed) for seed, name in enumerate(("train", "dev", "test"))}


@pytest.fixture
def added():
    return generate_posts(40, 9)


@pytest.fixture
def select_rows(first, added, tmp_path):
    """Builds the data sets, and returns each task's added rows and their folds."""

    def select_added_rows(added_encoders=("clip", "other", "bert"), **flags):
        stores = [
            write_store(tmp_path / "first", first),
            write_store(tmp_path / "added", {"train": added}, added_encoders),
        ]
        (stores[0] / "test/labels.npy").write_bytes(b"never opened")
        for name in flags.keys() & {"encoders", "categories"}:
            flags[name] = (flags[name],)
        selections = []
        for dataset in load_datasets(*stores, **flags):
            split = dataset.rows.splits[-1][0]
            assert split.directory.parent == stores[1]
            rows = split.get_file_indices(np.arange(len(split))).tolist()
            start = sum(len(other) for other, role in dataset.rows.splits[:-1] if role == "train")
            fold_ids = dataset.rows.fold_ids[start : start + len(rows)].tolist()
            selections.append((dict(zip(rows, fold_ids, strict=True)), dataset))
        return selections

    return select_added_rows


def get_excluded_rows(selection):
    return sorted(set(range(40)) - set(selection[0]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, [0, 1, 2, 3, 4]),
        ({"folds": 2}, [0, 1, 2, 4]),
        ({"folds": 2, "dev_split": "none"}, [0, 1, 2, 3, 4]),
        ({"folds": 2, "encoders": "bert"}, [0, 1, 2, 4]),
        ({"encoders": "other"}, [0, 1, 2, 3, 4]),
    ],
)
def test_near_duplicates_of_held_out_posts_are_excluded_from_every_task(
    first, added, select_rows, caplog, flags, expected
):
    first["test_unseen"] = generate_posts(6, 5)
    first["test_unseen"].labels = None
    added.vectors[:2, 0, 0] = first["test"].vectors[:2, 0, 0] + 0.01
    added.vectors[2, 1, 0] = first["test"].vectors[5, 1, 0] + 0.01
    added.vectors[3, 1, 0] = first["dev"].vectors[0, 1, 0]
    added.vectors[4, 0, 0] = first["test_unseen"].vectors[0, 0, 0]
    added.vectors[5, :, 1] = first["test"].vectors[0, :, 1]  # Not the first encoder.
    with caplog.at_level(logging.INFO, "unisafe_jax"):
        selections = select_rows(categories="kind", **flags)
    assert list(map(get_excluded_rows, selections)) == [expected, expected]
    assert "3 of 40 posts are left out, as near-duplicates" in caplog.text


def test_unlabelled_dev_posts_are_held_out_too(first, added, select_rows):
    first["dev"].labels[0] = -1
    added.vectors[7] = first["dev"].vectors[0]
    assert get_excluded_rows(select_rows()[0]) == [7]


def test_a_post_that_matches_two_folds_is_excluded(first, added, select_rows, tmp_path):
    fold_ids = load_fold_ids(write_store(tmp_path / "a", first), folds=2)
    for modality in (0, 1):
        row = np.flatnonzero(fold_ids == modality)[0]
        added.vectors[0, modality] = first["train"].vectors[row, modality]
    added.vectors[1] = first["train"].vectors[3]
    (selection,) = select_rows(folds=2)
    assert get_excluded_rows(selection) == [0]
    assert selection[0][1] == fold_ids[3]


def test_a_store_without_the_first_encoder_is_compared_by_a_shared_one(
    first, added, select_rows, caplog
):
    added.vectors[6] = first["test"].vectors[0]
    (selection,) = select_rows(("other", "bert"), encoders="bert", folds=2)
    assert get_excluded_rows(selection) == [6]
    assert "compared with other instead" in caplog.text


def test_a_shared_encoder_that_matches_everything_is_refused(select_rows):
    with pytest.raises(UserError, match=r"40 of its 40 posts .* Export it with clip too"):
        select_rows(("bert",), encoders="bert")


def test_groups_match_across_spellings(first, added, select_rows):
    first["train"].columns[0]["author"] = "7"
    first["dev"].columns[0]["author"] = "07"
    first["test"].columns[0]["author"] = "8"
    added.columns[0]["author"] = "7.0"
    added.columns[1]["author"] = "8.0"
    selections = select_rows(folds=3, group_by="author", categories="kind")
    assert len(selections) == 2
    for fold_by_row, data in selections:
        assert get_excluded_rows((fold_by_row, data)) == [1]
        assert fold_by_row[0] == data.rows.fold_ids[0] == data.rows.fold_ids[24]
        assert fold_by_row[2] == -1


@pytest.mark.parametrize(
    ("columns", "message"),
    [({}, "has no column author"), ({"author": "1.23457E+11"}, "has lost digits")],
)
def test_groups_that_cannot_be_matched_are_refused(added, select_rows, columns, message):
    added.columns = [columns] * 40
    with pytest.raises(UserError, match=message):
        select_rows(folds=2, group_by="author")


@given(st.integers(-(2**53), 2**53))
def test_spellings_of_an_integer_have_one_key(number):
    spellings = [
        f"{number}",
        f" {float(number)} ",
        f"{number:,}",
        f"{number:020}",
        f"{number:.16E}",
    ]
    assert set(map(normalize_group, spellings)) == {str(number)}
    assert not any(map(is_rounded_id, spellings))


def test_only_equal_values_share_a_key():
    assert normalize_group("TRUE") == normalize_group("True")
    assert normalize_group("2024-05-01 00:00:00") == "2024-05-01"
    cells = [str(10**18), str(10**18 + 1), "12e3", "12000", "7.5", "7", "Ann", "ann", "9" * 5000]
    assert len(set(map(normalize_group, cells))) == len(cells)


def test_label_issues_and_the_report_use_the_first_encoder(first, tmp_path):
    first["train"].vectors[1, 1, 0] = first["train"].vectors[0, 1, 0]
    first["test"].vectors[:3, 1, 0] = first["train"].vectors[4:7, 1, 0]
    path = write_store(tmp_path / "first", first)
    store = open_store(path)
    split = store.select_backbones(store.encoder.find_backbones_by_name(["bert"])).open_split(
        "train"
    )
    assert find_conflicting_duplicates([split]).tolist() == [1, 0, *[-1] * 22]
    unisafe_jax.train(path, tmp_path / "run", encoders="bert", epochs=1, seeds=0, hidden_width=8)
    unisafe_jax.report(tmp_path / "run", out=tmp_path / "report", splits="test")
    assert "| 3 of 24" in " ".join((tmp_path / "report/test/duplicates.md").read_text().split())


def test_no_dev_split_without_folds_names_the_flag(store, tmp_path):
    with pytest.raises(UserError, match=r"--dev_split=none leaves no held-out posts.*--folds=5"):
        unisafe_jax.train(store, tmp_path / "run", dev_split="none")
