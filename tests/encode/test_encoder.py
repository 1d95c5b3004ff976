"""The encoder matches OpenCLIP, and reads the whole of each caption and image."""

import copy
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import loky
import numpy as np
import open_clip
import pytest
import torch
from helpers import TINY_CLIP, encode_animation, save_clip
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from encode import captions, model_resolution, parallel_decoding
from encode import encoder as encoder_module
from encode.captions import CaptionTokenizer
from encode.encoder import Encoder
from encode.frames import read_frames
from encode.linear_kernels import has_onednn
from encode.options import BackboneOptions, Hardware
from launch.demo_data import write_demo_dataset
from unisafe_jax.errors import UserError
from unisafe_jax.posts.limits import MAX_CAPTION_TOKENS
from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings

OPENCLIP_PREPROCESSING = {"resize": "crop", "long_text": "truncate"}
TEXTS = ["a", "wow !!! (!) such sun", "rain " * 100, "déjà vu 🙂"]


def create_settings(name, **preprocessing):
    return EncoderSettings((Backbone(str(name)),), **preprocessing)


def embed_texts(encoder, *texts):
    return np.stack([caption.vector for caption in encoder.embed_texts(texts)])


def embed_images(encoder, sources):
    return np.stack(
        [post.vector for post in encoder.embed_images([[source] for source in sources])]
    )


@pytest.fixture(scope="module")
def encoder(tiny_clip):
    return Encoder(create_settings(tiny_clip))


@pytest.fixture(scope="module")
def tokenizer():
    return CaptionTokenizer(open_clip.get_tokenizer("ViT-B-16"), "windows")


def test_real_weights_match_reference_openclip_script(tmp_path, cli):
    write_demo_dataset(tmp_path, {"posts": 3})
    table = tmp_path / "posts.jsonl"
    command = [sys.executable, "benchmarks/peers/stock_export.py", table, tmp_path / "stock"]
    subprocess.run(command, check=True)
    for precision in ("auto", "bfloat16"):
        out = tmp_path / precision
        flags = ("--resize=crop", "--long_text=truncate", f"--precision={precision}")
        # OpenCLIP itself would pair this name with the wrong activation.
        cli("export", f"--data={table}", f"--out={out}", "--encoder=ViT-B-16", *flags)
        recorded = json.loads((out / "manifest.json").read_text())["encoder"]
        assert recorded["backbones"][0]["name"] == "ViT-B-16-quickgelu"
        for name in ("image.npy", "text.npy"):
            actual = np.load(out / "posts" / name)
            expected = np.load(tmp_path / "stock" / name)
            assert (actual.astype(float) * expected).sum(1).min() >= 0.999


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quick_gelu": False},
        {"vision_cfg": {"pool_type": "avg", "ls_init_value": 0.5}},
        {"vision_cfg": {"final_ln_after_pool": True, "no_ln_pre": True}},
        {"vision_cfg": {"layers": [1, 1, 1, 1], "width": 8, "patch_size": None}},
        {"text_cfg": {"no_causal_mask": True, "pool_type": "last"}},
        {"custom_text": True},
        {"vision_cfg": {"timm_model_name": "test_vit", "image_size": 160, "timm_pool": "avg"}},
    ],
    ids=["quickgelu", "gelu", "avg", "late-norm", "resnet", "bidirectional", "custom", "timm"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_embeddings_match_openclip_for_each_architecture(tmp_path, memes, changes, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    config = copy.deepcopy(TINY_CLIP)
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    name = f"local-dir:{save_clip(tmp_path / 'model', config)}"
    actual_encoder = Encoder(
        create_settings(name, **OPENCLIP_PREPROCESSING), Hardware(device, "float32")
    )
    model, transform = open_clip.create_model_from_pretrained(name)
    paths = sorted(memes.glob("img/*"))[:5]
    with torch.no_grad():
        pixels = torch.stack([transform(Image.open(path)) for path in paths])
        images = model.eval().encode_image(pixels, normalize=True)
        texts = model.encode_text(open_clip.get_tokenizer(name)(TEXTS), normalize=True)
    np.testing.assert_allclose(embed_images(actual_encoder, paths), images, atol=2e-3)
    np.testing.assert_allclose(embed_texts(actual_encoder, *TEXTS), texts, atol=1e-4)
    bfloat16_encoder = Encoder(actual_encoder.settings, Hardware(device, "bfloat16"))
    for rounded, exact in (
        (embed_images(bfloat16_encoder, paths), images),
        (embed_texts(bfloat16_encoder, *TEXTS), texts),
    ):
        assert 1e-4 < np.linalg.norm(rounded - exact.numpy(), axis=1).max() < 0.045


def test_activation_matches_weights_tag_for_all_published_models():
    architectures = {
        pair: model_resolution.match_architecture_to_tag(*pair)
        for pair in open_clip.list_pretrained()
    }
    assert architectures["ViT-B-16", "openai"] == "ViT-B-16-quickgelu"
    assert architectures["roberta-ViT-B-32", "laion2b_s12b_b32k"] == "roberta-ViT-B-32"
    assert (
        model_resolution.match_architecture_to_tag("ViT-B-16-quickgelu", "laion2b_s34b_b88k")
        == "ViT-B-16"
    )


def test_native_resize_follows_model_configuration(tmp_path, tiny_clip, memes):
    squash_directory = shutil.copytree(tiny_clip, tmp_path / "model")
    config = {"model_cfg": TINY_CLIP, "preprocess_cfg": {"resize_mode": "squash"}}
    (squash_directory / "open_clip_config.json").write_text(json.dumps(config))
    for directory in (squash_directory, tiny_clip):
        model, transform = open_clip.create_model_from_pretrained(f"local-dir:{directory}")
        path = memes / "img/00001.png"
        with torch.no_grad():
            expected = model.eval().encode_image(transform(Image.open(path))[None], normalize=True)
        actual_encoder = Encoder(
            create_settings(directory, resize="native"), Hardware("cpu", "float32")
        )
        np.testing.assert_allclose(embed_images(actual_encoder, [path]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pretrained": ""}, "no weights tag.*openai"),
        ({"pretrained": "opnai"}, "no weights tag"),
        ({"encoder": ("ViT-B-61",)}, "Similar names: .*ViT-B-16"),
    ],
)
def test_unknown_model_name_or_tag_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        Encoder(EncoderSettings(BackboneOptions(**settings).backbones))


def test_directory_without_weights_is_rejected(tmp_path, tiny_clip):
    shutil.copy(tiny_clip / "open_clip_config.json", tmp_path)
    with pytest.raises(UserError, match="Could not load the weights"):
        Encoder(create_settings(tmp_path))


def test_model_directory_with_other_checksum_is_rejected(tmp_path, encoder):
    other = save_clip(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="not the one"):
        Encoder(EncoderSettings((replace(encoder.settings.backbones[0], name=str(other)),)))


def test_end_of_long_caption_is_encoded_unless_truncated(encoder, tiny_clip):
    endings = ["sun " * 100 + ending for ending in ("cat", "dog")]
    first, second = embed_texts(encoder, *endings)
    assert np.abs(first - second).max() > 1e-3
    first, second = embed_texts(
        Encoder(create_settings(tiny_clip, **OPENCLIP_PREPROCESSING)), *endings
    )
    np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("marker", ["<end_of_text>", "<END_OF_TEXT>", "&amp;lt;end_of_text&gt;"])
def test_text_after_special_token_string_is_encoded(encoder, marker):
    first, second = embed_texts(encoder, f"hello {marker} cat", f"hello {marker} dog")
    assert np.abs(first - second).max() > 1e-3


@given(st.lists(st.sampled_from(["sun", "x7q", "漢字", "🙂", "!", " ", " ", "\n"]), max_size=400))
def test_windows_cover_the_whole_caption(tokenizer, pieces):
    caption = "a" + "".join(pieces)
    windows = tokenizer([caption])
    decode = tokenizer._tokenizer.decode
    decoded = "".join(decode(row[1 : row.argmax()].tolist()) for row in windows.tokens)
    assert decoded.replace(" ", "") == "".join(caption.split())
    assert not windows.caption_indices.any()


@given(st.text("ab \n\r\t\x1b\x1c[0m<>&;#é", max_size=40))
def test_short_caption_tokens_match_openclip(tokenizer, caption):
    assert tokenizer(["a" + caption]).tokens.equal(open_clip.tokenize("a" + caption))


def test_word_cache_is_bounded(tokenizer, monkeypatch):
    monkeypatch.setattr(captions, "_MAX_CACHED_WORDS", 5)
    tokenizer(["one two three four five six seven"])
    assert len(tokenizer._tokenizer.cache) <= 5


def test_animation_frames_are_weighted_by_duration(encoder):
    frames = [Image.new("RGB", (40, 40), colour) for colour in ("red", "blue")]
    pooled, red, blue = embed_images(encoder, [encode_animation(frames, [100, 300]), *frames])
    weighted_sum = red + 3 * blue
    np.testing.assert_allclose(pooled, weighted_sum / np.linalg.norm(weighted_sum), atol=5e-3)


def test_caption_is_truncated_at_token_limit(tokenizer):
    rng = np.random.default_rng(0)
    windows = tokenizer(["".join(map(chr, rng.integers(0x4E00, 0x9000, 20_000))), "rain " * 4000])
    assert windows.weights[windows.caption_indices == 0].sum() < 1.1 * MAX_CAPTION_TOKENS
    assert [len(result.issues) for result in windows.results] == [1, 0]


def test_gpu_code_path_gives_same_vectors(encoder, memes, monkeypatch):
    """Runs the GPU's threads, batch sizes and lock on the CPU."""
    monkeypatch.setattr(encoder_module, "choose_device", lambda _: SimpleNamespace(type="cuda"))
    monkeypatch.setattr(encoder_module, "load_towers", lambda *_: encoder._towers[0])
    gpu_encoder = Encoder(encoder.settings)
    paths = sorted(memes.glob("img/*"))[:20]
    gpu_encoder.device = encoder.device
    np.testing.assert_allclose(
        embed_images(gpu_encoder, paths), embed_images(encoder, paths), atol=5e-3
    )
    np.testing.assert_allclose(
        embed_texts(gpu_encoder, *TEXTS), embed_texts(encoder, *TEXTS), atol=5e-3
    )
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_process_pool_decoding_matches_serial_decoding(memes, monkeypatch):
    monkeypatch.setattr(parallel_decoding, "_MIN_POSTS_FOR_PROCESSES", 2)
    posts = [[memes / "img/00001.png"], [(memes / "img/00002.png").read_bytes(), b"broken"]]
    decode = partial(read_frames, transform=Image.Image.tobytes)
    assert parallel_decoding.decode_in_parallel(decode, posts) == list(map(decode, posts))
    with pytest.raises(OSError, match="decodes images died"):
        parallel_decoding.decode_in_parallel(lambda post: os._exit(1), posts)
    loky.get_reusable_executor().shutdown()


def test_int8_always_selects_cpu():
    assert Hardware().choose_encoder_device(int8=True) == "cpu"
    assert Hardware().choose_encoder_device(int8=False) == "auto"
    with pytest.raises(UserError, match="need a CPU"):
        Hardware("cuda").choose_encoder_device(int8=True)


def test_int8_is_close_to_exact_recorded_and_batch_independent(encoder, tiny_clip, memes):
    if not has_onednn(torch.device("cpu")):
        pytest.skip("not an x86 CPU")
    int8_encoder = Encoder(create_settings(tiny_clip, int8=True))
    paths = sorted(memes.glob("img/*"))[:6]
    exact = embed_images(encoder, paths)
    rounded = embed_images(int8_encoder, paths)
    assert 0.99 < (exact * rounded).sum(1).min() < 1 - 1e-6
    np.testing.assert_allclose(embed_images(int8_encoder, paths[1:2])[0], rounded[1], atol=2e-3)
    assert encoder.settings.describe_differences(int8_encoder.settings) == ["--int8, not --noint8"]


def test_custom_image_size_matches_openclip(encoder, tiny_clip, memes):
    paths = sorted(memes.glob("img/*"))[:3]
    model, transform = open_clip.create_model_from_pretrained(
        f"local-dir:{tiny_clip}", force_image_size=48
    )
    with torch.no_grad():
        pixels = torch.stack([transform(Image.open(path)) for path in paths])
        expected = model.eval().encode_image(pixels, normalize=True)
    actual_encoder = Encoder(
        create_settings(tiny_clip, image_size=48, resize="crop"), Hardware("cpu", "float32")
    )
    np.testing.assert_allclose(embed_images(actual_encoder, paths), expected, atol=1e-4)
    assert model_resolution.resolve_encoder_settings(actual_encoder.settings).image_size == 48
    assert (
        model_resolution.resolve_encoder_settings(
            replace(actual_encoder.settings, image_size=32)
        ).image_size
        == 0
    )


@pytest.mark.parametrize(("size", "message"), [(44, "multiple of 8, such as 48"), (8, "least 32")])
def test_unsupported_image_size_is_rejected(tiny_clip, size, message):
    with pytest.raises(UserError, match=message):
        Encoder(create_settings(tiny_clip, image_size=size))


def test_fast_preset_gives_same_scores_for_raw_and_stored_posts(
    cli, train, memes, meme_store, tiny_clip, tmp_path
):
    if not has_onednn(torch.device("cpu")):
        pytest.skip("not an x86 CPU")
    store = tmp_path / "store"
    flags = ("--preset=fast", "--image_size=48", f"--encoder={tiny_clip}")
    cli("export", *flags, f"--data={memes}", f"--out={store}")
    run = train("--variants=image_only", store=store).path
    stored, raw = (
        [line["probability"] for line in cli("predict", f"--run={run}", posts).lines]
        for posts in ("--split=test", f"--data={memes / 'test.jsonl'}")
    )
    np.testing.assert_allclose(raw, stored, atol=0.01)
    evaluate_error = cli("evaluate", f"--run={run}", f"--embeddings={meme_store}", fails=True)
    assert "--image_size=0, not --image_size=48; --noint8, not --int8" in evaluate_error
    export_error = cli("export", flags[-1], f"--data={memes}", f"--out={store}", fails=True)
    assert "exported with --image_size=48 --int8. Pass the same flags" in export_error
    assert "for another command" in cli("predict", flags[0], f"--run={run}", fails=True)
