"""Stores with several backbones, including Hugging Face text models."""

import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_MODEL_FLAGS,
    TINY_CLIP,
    encode_animation,
    run_command,
    save_clip,
    save_text_model,
)
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from training_helpers import load_fold_ids
from transformers import AutoModel, AutoTokenizer

import unisafe_jax
from encode import engines, images, model_resolution, script_coverage, towers
from encode.encoder import Encoder
from encode.model_loading import load_tokenizer
from encode.options import BackboneOptions, Hardware
from launch.demo_data import write_demo_dataset
from unisafe_jax.errors import UserError
from unisafe_jax.jobs.loading import load_run
from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings
from unisafe_jax.store.store import open_store

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def create_text_encoder(name, precision="float32"):
    return Encoder(EncoderSettings((Backbone(str(name), "", False),)), Hardware("auto", precision))


def embed_texts(encoder, *texts):
    return np.stack([caption.vector for caption in encoder.embed_texts(texts)])


@pytest.fixture(scope="module")
def other_clip(tmp_path_factory):
    vision = TINY_CLIP["vision_cfg"] | {"image_size": 16}
    config = TINY_CLIP | {"embed_dim": 16, "vision_cfg": vision}
    return save_clip(tmp_path_factory.mktemp("clip") / "other", config, seed=1)


@pytest.fixture(scope="module")
def three_backbone_flags(tiny_clip, other_clip, models):
    return f"--encoder={tiny_clip},{other_clip}", f"--text_encoder={models / 'first'}"


@pytest.fixture(scope="module")
def multi_backbone_store(tmp_path_factory, memes, three_backbone_flags):
    out = tmp_path_factory.mktemp("wide") / "store"
    assert run_command("export", f"--data={memes}", f"--out={out}", *three_backbone_flags) == 0
    return out


@pytest.fixture(scope="module")
def minilm():
    return create_text_encoder(MINILM)


@pytest.fixture
def train_interaction(train, multi_backbone_store):
    return partial(train, "--variants=interaction", "--seeds=0", store=multi_backbone_store)


def test_stored_vector_concatenates_each_backbones_unit_vector(multi_backbone_store, meme_store):
    for modality, ends in (("image", [32, 48]), ("text", [32, 48, 56])):
        vectors = np.load(multi_backbone_store / f"dev/{modality}.npy").astype(float)
        *units, rest = np.split(vectors, ends, 1)
        assert not rest.size
        np.testing.assert_allclose([np.linalg.norm(unit, axis=1) for unit in units], 1, atol=2e-3)
        np.testing.assert_allclose(units[0], np.load(meme_store / f"dev/{modality}.npy"), atol=5e-3)


def test_adding_a_backbone_loads_only_it_and_keeps_runs_valid(
    cli,
    memes,
    meme_store,
    meme_run,
    multi_backbone_store,
    three_backbone_flags,
    tiny_clip,
    tmp_path,
    interrupt,
):
    store = shutil.copytree(meme_store, tmp_path / "store")
    export = ("export", f"--data={memes}", f"--out={store}")
    load_calls = interrupt(towers, "load_model", 0)
    cli(*export, three_backbone_flags[0])
    decode_calls = interrupt(images, "open_image", 0)
    assert "To encode: 0 images" in cli(*export, *three_backbone_flags).err
    assert [model.directory.name for model, _ in load_calls] == ["other", "first"]
    assert not decode_calls
    for file in ("prompts.npy", "test/image.npy", "test/text.npy"):
        np.testing.assert_allclose(
            np.load(store / file), np.load(multi_backbone_store / file), atol=5e-3
        )
    assert unisafe_jax.logits(meme_run, embeddings=store) == unisafe_jax.logits(meme_run)

    train_flags = (
        f"--embeddings={store}",
        f"--out={meme_run}",
        *SMALL_MODEL_FLAGS,
        "--encoders=model",
    )
    assert "up to date" in cli("train", *train_flags, "--learning_rate=0.03", "--epochs=40").err

    assert "--overwrite" in cli(*export, f"--encoder={tiny_clip}", fails=True)
    cli(*export, f"--encoder={tiny_clip}", "--overwrite")
    assert len(load_calls) == 2
    assert (store / "test/text.npy").read_bytes() == (meme_store / "test/text.npy").read_bytes()


def test_adding_a_backbone_requires_same_first_backbone_and_readable_images(
    cli, tiny_clip, other_clip, tmp_path
):
    write_demo_dataset(tmp_path, {"train": 30})
    export = ("export", f"--data={tmp_path / 'train.jsonl'}", f"--out={tmp_path / 'store'}")
    cli(*export, f"--encoder={tiny_clip}")
    assert "--overwrite" in cli(*export, f"--encoder={other_clip},{tiny_clip}", fails=True)
    (tmp_path / "img/00002.png").unlink()
    error = cli(*export, f"--encoder={tiny_clip},{other_clip}", fails=True)
    assert "00002" in error
    assert open_store(tmp_path / "store").open_split("train").present.all()


def test_each_image_is_decoded_once_across_backbones_and_resume(
    cli, memes, three_backbone_flags, multi_backbone_store, tmp_path, interrupt, monkeypatch
):
    monkeypatch.setattr(engines, "IMAGES_PER_CHUNK", 8)
    export = (
        "export",
        f"--data={memes / 'dev.jsonl'}",
        f"--out={tmp_path / 'store'}",
        *three_backbone_flags,
    )
    decode_calls = interrupt(images, "open_image", 0)
    interrupt(Encoder, "embed_images", 3)
    cli(*export, fails=True)
    cli(*export)
    assert len(decode_calls) == 40
    for file in ("dev/image.npy", "dev/text.npy"):
        resumed = np.load(tmp_path / "store" / file)
        np.testing.assert_allclose(resumed, np.load(multi_backbone_store / file), atol=5e-3)


def test_animation_is_normalised_for_each_backbone(multi_backbone_store):
    frames = [Image.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    (post,) = Encoder(open_store(multi_backbone_store).encoder).embed_images(
        [[encode_animation(frames)]]
    )
    np.testing.assert_allclose(
        [np.linalg.norm(unit) for unit in np.split(post.vector, [32])], 1, 1e-5
    )


@pytest.mark.parametrize("encoders", ["", "first,other", "first"])
def test_raw_and_stored_posts_get_same_scores(cli, train_interaction, memes, encoders):
    run = train_interaction(f"--encoders={encoders}", "--learning_rate=0.03").path
    predict = ("predict", f"--run={run}", "--review_at=1", "--flag_at=1")
    stored = cli(*predict, "--split=test").lines
    raw = cli(*predict, f"--data={memes / 'test.jsonl'}").lines
    np.testing.assert_allclose(
        [line["probability"] for line in stored], [line["probability"] for line in raw], atol=0.02
    )
    # A run on a text model alone does not read the image.
    assert {line["decision"] for line in stored + raw} == {
        "review" if encoders == "first" else "allow"
    }
    (line,) = cli(*predict, "--text=today so bright and warm", "--explain").lines
    assert line["explanation"]["words"]
    assert line["explanation"]["neighbours"]


def test_backbone_subset_trains_like_a_separate_export(train_interaction, meme_store):
    subset = train_interaction("--encoders=model", "--folds=2", name="subset").path
    separate = train_interaction("--folds=2", store=meme_store, name="separate").path
    logits = (
        load_run(run).main_task.calibrations["interaction"][0].logits for run in (subset, separate)
    )
    np.testing.assert_allclose(*logits, atol=0.02)
    assert "does not name one" in train_interaction("--encoders=third", fails=True)


def test_folds_do_not_depend_on_backbone_subset(multi_backbone_store):
    expected = load_fold_ids(multi_backbone_store, folds=3)
    np.testing.assert_array_equal(
        load_fold_ids(multi_backbone_store, folds=3, encoders=("first",)), expected
    )


def test_each_backbone_is_scaled_to_same_root_mean_square(train_interaction, multi_backbone_store):
    inputs = (
        load_run(train_interaction().path)
        .models.trained_variants["interaction"]
        .variables["inputs"]
    )
    text = open_store(multi_backbone_store).open_split("train").read_features().text
    scaled = (text - inputs["text_centre"][0]) * inputs["text_gain"][0]
    root_mean_squares = [np.sqrt(np.square(unit).mean()) for unit in np.split(scaled, [32, 48], 1)]
    np.testing.assert_allclose(root_mean_squares, 0.5, atol=0.01)


def test_changed_model_is_rejected_and_moved_model_is_accepted(
    cli, train, memes, tiny_clip, tmp_path
):
    model = save_text_model(tmp_path / "model")
    store = tmp_path / "store"
    export = ("export", f"--data={memes}", "--image_column=none", f"--encoder={tiny_clip}")
    cli(*export, f"--out={store}", f"--text_encoder={model}")
    run = train(store=store).path
    predict = ("predict", f"--run={run}", "--text=grey")
    original_scores = cli(*predict).lines
    model.rename(tmp_path / "moved")
    assert "pass its new path" in cli(*predict, fails=True)
    save_text_model(model, seed=1)
    assert "is not the one" in cli(*predict, fails=True)
    assert cli(*predict, f"--encoder={tmp_path / 'moved'}").lines == original_scores
    cli(*export, f"--out={tmp_path / 'new'}", f"--text_encoder={model}")
    error = cli("evaluate", f"--run={run}", f"--embeddings={tmp_path / 'new'}", fails=True)
    assert "another version of" in error


def test_hub_model_is_loaded_at_its_pinned_revision(minilm, interrupt):
    (pinned,) = minilm.settings.backbones
    assert (len(pinned.revision), pinned.width) == (40, 384)
    assert model_resolution.resolve_model(pinned).directory.name == pinned.revision
    with pytest.raises(UserError, match="is not the one"):
        model_resolution.resolve_model(
            Backbone(pinned.name, "", False, 384, "0" * 16, pinned.revision)
        )


def test_text_model_gives_mean_hidden_state_in_any_batch(minilm):
    texts = ["sun", "Rain again, all through the long weekend!", "déjà vu"]
    model = AutoModel.from_pretrained(MINILM)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    with torch.no_grad():
        outputs = [model(**tokenizer(text, return_tensors="pt")) for text in texts]
    means = [output.last_hidden_state[0].mean(0) for output in outputs]
    expected = torch.nn.functional.normalize(torch.stack(means)).numpy()
    np.testing.assert_allclose(embed_texts(minilm, *texts), expected, atol=1e-5)
    cosines = (embed_texts(create_text_encoder(MINILM, "bfloat16"), *texts) * expected).sum(1)
    assert 0.999 < cosines.min() < 1 - 1e-6


@pytest.mark.parametrize("start", ["[SEP]", "[PAD] [PAD]", "sun " * 600])
def test_text_model_reads_the_end_of_any_caption(minilm, start):
    first, second = embed_texts(minilm, f"{start} cat", f"{start} dog")
    assert first @ second < 0.9999
    tokens = minilm._towers[0].text.tokenizer([start]).tokens
    assert (tokens == 102).sum(1).tolist() == [1] * len(tokens)


def test_unknown_characters_are_an_issue_only_if_all_backbones_report_them(
    minilm, multi_backbone_store, tiny_clip, tmp_path
):
    assert (
        embed_texts(minilm, "sun" * 40 + "cat")[0] @ embed_texts(minilm, "sun" * 40 + "dog")[0]
        < 0.999
    )
    captions = ["sun", "sun 🌧"]
    assert [len(caption.issues) for caption in minilm.embed_texts(captions)] == [0, 1]
    assert not any(
        result.issues
        for result in Encoder(open_store(multi_backbone_store).encoder).embed_texts(captions)
    )
    table = tmp_path / "a.csv"
    export = partial(unisafe_jax.export, table, tmp_path / "store", encoder=tiny_clip)
    table.write_text("text\nsun 🌧", encoding="utf-8")
    export()
    export(text_encoder=MINILM)
    assert "notes" not in open_store(tmp_path / "store").open_split("a").read_record(0)


def test_openclip_tokenizer_never_prompts_to_run_remote_code(tiny_clip, tmp_path, capsys):
    directory = shutil.copytree(tiny_clip, tmp_path / "model")
    config = TINY_CLIP | {"text_cfg": TINY_CLIP["text_cfg"] | {"hf_tokenizer_name": "custom"}}
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    tokenizer_config = {
        "auto_map": {"AutoTokenizer": ["custom.Custom", None]},
        "tokenizer_class": "Custom",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    with pytest.raises(UserError, match="custom code"):
        load_tokenizer(model_resolution.resolve_model(Backbone(str(directory))))
    assert "y/N" not in capsys.readouterr().out


def test_incomplete_cached_model_is_downloaded_again(minilm, tmp_path, monkeypatch):
    (pinned,) = minilm.settings.backbones
    complete_directory = model_resolution.resolve_model(pinned).directory
    shutil.copy(complete_directory / "config.json", tmp_path)
    monkeypatch.setattr(
        model_resolution.huggingface_hub,
        "snapshot_download",
        lambda *_, local_files_only=False, **__: (
            tmp_path if local_files_only else complete_directory
        ),
    )
    assert model_resolution.resolve_model(pinned).directory == complete_directory


def test_model_under_wrong_flag_gets_error_naming_correct_flag(models, tiny_clip):
    for name in (str(tiny_clip), "ViT-B-16"):
        with pytest.raises(UserError, match="as --encoder"):
            model_resolution.resolve_model(Backbone(name, "", False))
    for name in (str(models / "first"), MINILM):
        with pytest.raises(UserError, match="as --text_encoder"):
            model_resolution.resolve_model(Backbone(name))


def test_pickles_remote_code_and_missing_weights_are_rejected(models, tmp_path):
    def copy_model(name):
        return shutil.copytree(models / "first", tmp_path / name)

    (copy_model("pickled") / "model.safetensors").rename(tmp_path / "pickled/pytorch_model.bin")
    (copy_model("coded") / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (tmp_path / "coded/config.json").write_text(json.dumps({"auto_map": classes}))
    config = json.loads((copy_model("deeper") / "config.json").read_text()) | {
        "num_hidden_layers": 2
    }
    (tmp_path / "deeper/config.json").write_text(json.dumps(config))
    expected_errors = {"pickled": "pickles", "coded": "custom code", "deeper": "no weights"}
    for name, reason in expected_errors.items():
        with pytest.raises(UserError, match=reason):
            create_text_encoder(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("flags", [{"text_encoder": ("a/b",)}, {"encoder": ("ViT-B-16-SigLIP2",)}])
def test_missing_transformers_gives_error_naming_the_extra(flags, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"\[text\]"):
        model_resolution.resolve_model(BackboneOptions(**flags).backbones[-1])


@given(st.sampled_from(["ViT-B-32", "hf-hub:a/b", "local-dir:m", "C:/m", "m/n"]), st.booleans())
def test_only_an_openclip_name_takes_a_tag(name, is_tagged):
    is_tagged &= name == "ViT-B-32"
    (backbone,) = BackboneOptions((f"{name}:custom" if is_tagged else name,)).backbones
    assert (backbone.name, backbone.tag) == (name, "custom" if is_tagged else "openai")


def test_export_warns_about_unsupported_scripts(cli, tiny_clip, tmp_path, minilm):
    captions = {"Cyrillic": "Сегодня хорошая погода", "Han": "今天下雨了，我们留在家里看书"}
    rows = "".join(f"{text}\n" for text in ["text", "déjà vu", *captions.values()])
    (tmp_path / "posts.csv").write_text(rows, encoding="utf-8")
    flags = (
        f"--data={tmp_path / 'posts.csv'}",
        f"--out={tmp_path / 'store'}",
        f"--encoder={tiny_clip}",
    )
    assert "Cyrillic script (1 of the captions), Han script" in cli("export", *flags).err
    english_tokenizer = load_tokenizer(model_resolution.resolve_model(minilm.settings.backbones[0]))
    assert not script_coverage.is_script_supported(
        english_tokenizer, "Devanagari", ["आज मौसम बहुत अच्छा है"]
    )
    words = {"Сегодня", "хорошая", "погода"}
    assert not script_coverage.is_script_supported(
        english_tokenizer, "Cyrillic", [captions["Cyrillic"]]
    )
    english_tokenizer.tokenizer.add_tokens(sorted(words))
    assert script_coverage.is_script_supported(
        english_tokenizer, "Cyrillic", [captions["Cyrillic"]]
    )
