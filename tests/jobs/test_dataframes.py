"""DataFrames as input, from export to the report: with inline images, and partly labelled."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
from helpers import encode_animation, encode_image
from PIL import Image

import unisafe_jax
from unisafe_jax.store.store import open_store


def test_dataframes_and_dicts_can_hold_images(tmp_path, tiny_clip, meme_run):
    red, blue = (Image.new("RGB", (20, 20), colour) for colour in ("red", "blue"))
    animation = encode_animation([red, blue])
    images = [
        red,
        encode_image(red),
        np.asarray(red),
        None,
        Image.open(io.BytesIO(animation)),
        animation,
        [red, blue],
    ]
    labels = pd.array([0, 1, 0, 1, None, 0, 1])
    dataframe = pd.DataFrame({"image": images, "text": "a", "label": labels})
    for name, data in (("dataframe", dataframe), ("dicts", dataframe.to_dict("records"))):
        (split,) = unisafe_jax.export(data, tmp_path / name, encoder=tiny_clip)
        assert (split["images"], split["labelled"], split["positive"]) == (6, 6, 3)
        vectors = np.load(tmp_path / name / "train/image.npy")
        np.testing.assert_allclose(vectors[[1, 2, 5, 6]], vectors[[0, 0, 4, 4]], atol=5e-3)
    records = unisafe_jax.predict(meme_run, data=dataframe)
    assert [len(record["modalities"]) for record in records] == [2, 2, 2, 1, 2, 2, 2]


def test_unlabelled_posts_are_scored_but_excluded_from_training_and_metrics(
    train, memes, tiny_clip, tmp_path
):
    tables = [
        pd.read_json(path, lines=True, dtype=False).assign(split=path.stem)
        for path in memes.glob("[!.]*.jsonl")
    ]
    all_labelled = pd.concat(tables, ignore_index=True)
    all_labelled["img"] = f"{memes}/" + all_labelled.img
    partial = all_labelled.assign(label=all_labelled.label.mask(all_labelled.index % 5 == 0, -1))

    aurocs = {}
    for name, data in (("partial", partial), ("filtered", partial[partial.label >= 0])):
        store = tmp_path / f"{name}-store"
        unisafe_jax.export(data, store, encoder=tiny_clip, precision="float32")
        result = train("--folds=2", store=store, name=name)
        aurocs[name] = [record["auroc"] for record in unisafe_jax.evaluate(result.path)]
        assert ("20 posts have no label" in result.err) == (name == "partial")
    np.testing.assert_allclose(aurocs["partial"], aurocs["filtered"], atol=0.01)

    run = tmp_path / "partial"
    assert len(unisafe_jax.predict(run, split="test")) == 60
    assert sum(record["label"] is None for record in unisafe_jax.logits(run)) == 3 * 12
    assert unisafe_jax.compare([run, tmp_path / "filtered"])[0]["posts"] == 48
    assert "48 posts" in Path(unisafe_jax.report(run)[0]["path"]).read_text(encoding="utf-8")

    store = tmp_path / "partial-store"
    unisafe_jax.export(all_labelled, store, encoder=tiny_clip, precision="float32")
    assert open_store(store).open_split("train").labels.min() == 0
