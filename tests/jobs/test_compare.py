"""compare: joining stores by id, and choosing the entries."""

import json

import numpy as np
import pytest

import unisafe_jax
from unisafe_jax import UserError


def export_edited_test_split(memes, tiny_clip, directory, edit_rows):
    rows = [json.loads(line) for line in (memes / "test.jsonl").read_text().splitlines()]
    table = directory / "test.jsonl"
    table.write_text("\n".join(map(json.dumps, edit_rows(rows))))
    unisafe_jax.export(table, directory / "store", image_dir=memes, encoder=tiny_clip)
    return directory / "store"


def compute_mean_seed_auroc(run, variant):
    aurocs = [
        record["auroc"]
        for record in unisafe_jax.evaluate(run)
        if record["variant"] == variant
        and record["regime"] == "both"
        and record["seed"] is not None
    ]
    return np.mean(aurocs)


def test_posts_are_joined_by_id_regardless_of_order(
    meme_run, meme_store, memes, tiny_clip, tmp_path
):
    reversed_store = export_edited_test_split(memes, tiny_clip, tmp_path, lambda rows: rows[:9:-1])
    runs = [meme_run, f"{meme_run}:unisafe"]
    stores = [meme_store, reversed_store]
    records = unisafe_jax.compare(runs, embeddings=stores)
    with_third_entry = unisafe_jax.compare(
        [*runs, f"{meme_run}/"], embeddings=[*stores, reversed_store]
    )
    assert with_third_entry[:3] == records
    post_counts = [(record["regime"], record["posts"]) for record in records]
    assert post_counts == [("both", 50), ("image", 50), ("text", 50)]
    gains = [[record["low"], record["gain"], record["high"]] for record in records]
    np.testing.assert_allclose(gains, 0, atol=0.01)


@pytest.mark.parametrize(
    "edit_rows",
    [
        lambda rows: [rows[0] | {"label": 1}, *rows[1:]],
        lambda rows: [rows[4] | {"id": rows[0]["id"], "text": "another post"}, *rows[1:]],
    ],
    ids=["label", "content"],
)
def test_id_with_conflicting_posts_is_rejected(
    meme_run, meme_store, memes, tiny_clip, tmp_path, edit_rows
):
    stores = [meme_store, export_edited_test_split(memes, tiny_clip, tmp_path, edit_rows)]
    with pytest.raises(UserError, match="under the ids 00141"):
        unisafe_jax.compare([meme_run, f"{meme_run}:unisafe"], embeddings=stores)


def test_runs_with_different_seed_counts_are_compared(meme_run, finetuned_run):
    record = unisafe_jax.compare([meme_run, finetuned_run])[0]
    baseline_auroc = compute_mean_seed_auroc(meme_run, "unisafe")
    auroc = compute_mean_seed_auroc(finetuned_run, "fusion")
    assert record["variant"] == "fusion"
    assert record["gain"] == pytest.approx(auroc - baseline_auroc)
    assert record["low"] <= record["gain"] <= record["high"]


def test_single_entry_is_the_baseline_of_its_other_variants(cli, train):
    variants = ["unisafe", "text_only", "image_only"]
    run = train(f"--variants={','.join(variants)}", name="my_run").path
    records = cli("compare", f"--runs={run}:image_only", "--format=jsonl").lines
    assert [(record["variant"], record["regime"]) for record in records] == [
        ("unisafe", "both"),
        ("unisafe", "image"),
        ("text_only", "both"),
    ]
    assert f"{records[0]['gain']:.4f}" in cli("compare", f"--runs={run}:image_only").out
    assert r"my\_run & text\_only & both" in cli("compare", f"--runs={run}", "--format=latex").out
    assert "no variant nope" in cli("compare", f"--runs={run}:nope", fails=True)
    assert "is optimistic" in cli("compare", f"--runs={run}", "--split=dev").err
    # Variants appear in the order of --variants, and not in the checkpoint's alphabetical order.
    evaluated_variants = [record["variant"] for record in unisafe_jax.evaluate(run)]
    assert list(dict.fromkeys(evaluated_variants)) == variants
