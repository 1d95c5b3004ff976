"""Animations with more distinct frames than the limit are grouped into scenes."""

import random

import numpy as np
import pytest
from helpers import encode_animation
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from encode import frames as frames_module
from encode.frames import read_frames
from launch.demo_data import draw_meme
from unisafe_jax.posts.limits import MAX_POST_FRAMES

FRAME_SIZE = (240, 180)
FRAME_COUNT = 30


def draw_panning_clip():
    """A dithered pan over a smooth random texture."""
    colors = np.random.default_rng(0).integers(0, 256, (12, 30, 3), np.uint8)
    texture = Image.fromarray(colors).resize((450, 180), Image.Resampling.BICUBIC)
    boxes = [(5 * index, 0, 5 * index + 240, 180) for index in range(FRAME_COUNT)]
    return [texture.crop(box).convert("P").convert("RGB") for box in boxes]


def draw_ball_clip():
    frames = [draw_meme(random.Random(0), 0).resize(FRAME_SIZE) for _ in range(FRAME_COUNT)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).circle((15 + 7 * index, 120), 8, "white")
    return frames


def add_words(frame, text, row=160):
    frame = frame.copy()
    font = ImageFont.load_default(14)
    ImageDraw.Draw(frame).text((120, row), text, "white", font, "mm", stroke_width=1, stroke_fill=0)
    return frame


def read_clip(frames, durations=40, format="GIF"):
    return read_frames([encode_animation(frames, durations, format)], lambda frame: None)


CLIPS = {"ball": draw_ball_clip(), "pan": draw_panning_clip()}


@pytest.mark.parametrize(("name", "format"), [("ball", "PNG"), ("ball", "WEBP"), ("pan", "GIF")])
def test_motion_is_covered_by_few_keyframes(name, format):
    result = read_clip(CLIPS[name], format=format)
    assert not result.issues
    assert 1 < len(result.frames) < MAX_POST_FRAMES
    assert sum(result.weights) == pytest.approx(1)


@settings(max_examples=6)
@given(st.sampled_from(list(CLIPS)), st.integers(0, FRAME_COUNT - 1), st.integers(10, 170))
def test_one_frame_with_added_words_is_a_keyframe(name, index, row):
    frames = list(CLIPS[name])
    frames[index] = add_words(frames[index], "vile", row)
    result = read_clip(frames)
    assert not result.issues
    assert f"frame {index + 1}" in result.names


def test_changed_word_and_other_image_are_keyframes():
    frames = [add_words(frame, "a nice day") for frame in CLIPS["pan"]]
    frames[7] = add_words(CLIPS["pan"][7], "a vile day")
    frames[22] = draw_meme(random.Random(0), 1).resize(FRAME_SIZE)
    result = read_clip(frames)
    assert not result.issues
    assert {"frame 8", "frame 23"} <= set(result.names)


def test_keyframes_are_weighted_by_duration():
    frames = [*CLIPS["ball"], draw_meme(random.Random(0), 1).resize(FRAME_SIZE)]
    result = read_clip(frames, [40] * FRAME_COUNT + [3600])
    assert result.weights[-1] == pytest.approx(0.75)


def test_more_captions_than_keyframes_give_an_issue():
    rng = random.Random(0)
    captions = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz ", k=20)) for _ in CLIPS["ball"]]
    result = read_clip(list(map(add_words, CLIPS["ball"], captions, strict=True)))
    assert [issue.kind for issue in result.issues] == ["skipped"]


def test_tiff_pages_are_not_grouped():
    assert read_clip(CLIPS["ball"], format="TIFF").issues


def test_animation_past_the_grouping_limit_gives_an_issue(monkeypatch):
    monkeypatch.setattr(frames_module, "MAX_GROUPED_FRAMES", FRAME_COUNT - 1)
    assert read_clip(CLIPS["ball"]).issues


def test_animation_within_the_frame_limit_keeps_every_frame():
    assert len(read_clip(CLIPS["ball"][:MAX_POST_FRAMES]).frames) == MAX_POST_FRAMES
