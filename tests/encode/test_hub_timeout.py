"""An oversized HF_HUB_ETAG_TIMEOUT is capped, even if huggingface_hub has already read it."""

import os

import pytest
from huggingface_hub import constants

from encode.hub_timeout import cap_etag_timeout
from encode.model_resolution import resolve_model
from encode.options import Hardware
from unisafe_jax.id4fusion.classifier import MemberClassifier
from unisafe_jax.store.encoder_settings import Backbone

OVERSIZED_TIMEOUT = 1_500_000_000


def set_timeout(monkeypatch, seconds):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", seconds)
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", str(seconds))


@pytest.mark.parametrize(
    ("configured", "expected"), [(10, 10), (2_000_000, 2_000_000), (OVERSIZED_TIMEOUT, 2_000_000)]
)
def test_only_an_oversized_timeout_is_lowered(monkeypatch, configured, expected):
    set_timeout(monkeypatch, configured)
    cap_etag_timeout()
    assert expected == constants.HF_HUB_ETAG_TIMEOUT
    assert os.environ["HF_HUB_ETAG_TIMEOUT"] == str(expected)


def test_export_caps_the_timeout(monkeypatch, tiny_clip):
    set_timeout(monkeypatch, OVERSIZED_TIMEOUT)
    resolve_model(Backbone(str(tiny_clip)))
    assert constants.HF_HUB_ETAG_TIMEOUT == 2_000_000


def test_finetune_caps_the_timeout(monkeypatch, models):
    set_timeout(monkeypatch, OVERSIZED_TIMEOUT)
    MemberClassifier(str(models / "first"), "text", Hardware(device="cpu"))
    assert constants.HF_HUB_ETAG_TIMEOUT == 2_000_000
