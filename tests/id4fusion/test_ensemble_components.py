"""Unit tests of ID4Fusion's preprocessing, batching, training step, fusion and stored keys."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import save_timm_model
from hypothesis import given
from hypothesis import strategies as st

from encode.options import Hardware
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.id4fusion.config import FinetuneConfig
from unisafe_jax.id4fusion.datasets import CaptionDataset, ImageDataset
from unisafe_jax.id4fusion.fusion import fuse_branches
from unisafe_jax.id4fusion.image_preprocessing import augment_pixels
from unisafe_jax.id4fusion.text_preprocessing import EMPTY_CAPTION_PLACEHOLDER, clean_caption
from unisafe_jax.id4fusion.trainer import Trainer
from unisafe_jax.jobs.loading import load_run

FORMAT_2_FIXTURES = Path(__file__).parent.parent / "fixtures" / "format2"


def test_cleaning_removes_links_mentions_digits_and_non_ascii_characters():
    caption = "  SEE @some_one at HTTPS://a.b/c?d=1\twww.e.f  Café\u00a0no5 ☔!"
    assert clean_caption(caption) == "see at caf no !"
    assert clean_caption(None) == clean_caption("2024 ☔") == EMPTY_CAPTION_PLACEHOLDER


@given(st.text())
def test_cleaned_text_is_nonempty_lower_case_ascii_without_digits_or_extra_spaces(text):
    cleaned = clean_caption(text)
    assert cleaned.isascii()
    assert cleaned == " ".join(cleaned.lower().split()) != ""
    assert not any(map(str.isdigit, cleaned))


@given(st.floats(0, 1), st.floats(0, 1), st.lists(st.booleans(), min_size=3, max_size=3))
def test_fused_probability_lies_between_the_present_branches(text_weight, joined_weight, present):
    branches = np.where(present, [0.2, 0.5, 0.9], np.nan)[:, None]
    (fused,) = fuse_branches(branches, text_weight, joined_weight)
    if any(present):
        assert np.nanmin(branches) - 1e-9 <= fused <= np.nanmax(branches) + 1e-9
    assert np.isnan(fused) == (not any(present))


@pytest.mark.parametrize("run_name", ["finetuned", "joined"])
def test_fusion_entry_of_a_released_run_is_written_back_unchanged(run_name):
    run_path = FORMAT_2_FIXTURES / run_name
    manifest = json.loads((run_path / "manifest.json").read_bytes())
    assert load_run(run_path).models.to_checkpoint() == ({"fusion": manifest["fusion"]}, {})


def test_efficientnet_b7_takes_an_adam_step_at_the_cnn_learning_rate(tmp_path):
    model_directory = save_timm_model(tmp_path / "tf_efficientnet_b7")
    classifier = MemberClassifier(str(model_directory), "image", Hardware())
    assert sum(parameter.numel() for parameter in classifier.model.parameters()) == 63_792_082
    dataset = ImageDataset(np.random.default_rng(0).integers(0, 256, (2, 256, 256, 3), np.uint8))
    trainer = Trainer(classifier, FinetuneConfig())
    stem_weights = next(classifier.model.parameters())
    initial_weights = stem_weights.detach().clone()
    assert np.isfinite(trainer.run_epoch(1, dataset, np.array([0, 1])))
    max_update = float((stem_weights.detach() - initial_weights).abs().max())
    assert max_update == pytest.approx(1e-4, rel=0.05)


def test_training_batches_contain_each_caption_once_with_under_5_percent_padding(models):
    tokenizer = MemberClassifier(f"{models}/first", "text", Hardware()).tokenizer
    rng = np.random.default_rng(0)
    captions = ["day " * word_count for word_count in rng.integers(1, 400, 1001)]
    batches = list(CaptionDataset(captions, tokenizer, 256).iter_training_batches(16, rng, "cpu"))
    assert sorted(np.concatenate([rows for rows, _ in batches])) == list(range(1001))
    masks = [inputs["attention_mask"] for _, inputs in batches]
    assert max(mask.shape[1] for mask in masks) == 256
    assert sum(map(torch.sum, masks)) > 0.95 * sum(mask.numel() for mask in masks)


def test_augmentation_preserves_the_centre_flips_about_half_and_varies_brightness():
    pixels = torch.zeros(40, 3, 256, 256)
    pixels[..., 128:] = 0.8
    augmented = augment_pixels(pixels, np.random.default_rng(0))
    left_pixels = augmented[:, 0, 112, 60]
    right_pixels = augmented[:, 0, 112, 164]
    assert augmented.shape == (40, 3, 224, 224)
    assert ((left_pixels - right_pixels).abs() > 0.4).all()
    assert 10 < (left_pixels > right_pixels).sum() < 30
    assert len(torch.maximum(left_pixels, right_pixels).unique()) > 30
