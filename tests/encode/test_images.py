"""Decoding of each format, of animations and of damaged files, and resizing."""

import random
import struct
import zlib

import numpy as np
import pytest
from helpers import encode_animation, encode_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from torchvision import transforms

from encode.frames import read_frames
from encode.image_transforms import resize_image
from launch.demo_data import draw_meme
from unisafe_jax.posts.limits import MAX_POST_FRAMES

MEME = draw_meme(random.Random(0), 0, "hello").resize((64, 48))
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))
RED_FRAMES = [Image.new("RGB", (8, 8), (40 * i, 0, 0)) for i in range(6)]


def read_post(*sources):
    return read_frames(sources, lambda frame: frame)


def decode_frames(source):
    decoded = read_post(source)
    assert not decoded.issues
    return decoded.frames


def get_decode_error(source):
    decoded = read_post(source)
    assert not decoded.frames
    return decoded.issues[0].reason


def compute_mean_difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float)).mean()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("RGB", name) for name in ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "HEIF")),
        ("CMYK", "JPEG"),
        ("P", "PNG"),
    ],
)
def test_format_is_detected_from_content(tmp_path, mode, format):
    image = MEME.quantize() if mode == "P" else MEME.convert(mode)
    (tmp_path / "misnamed.png").write_bytes(encode_image(image, format))
    (frame,) = decode_frames(tmp_path / "misnamed.png")
    assert frame.mode == "RGB"
    assert compute_mean_difference(frame, MEME) < 6


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    (frame,) = decode_frames(encode_image(MEME.rotate(90, expand=True), exif=exif))
    assert compute_mean_difference(frame, MEME) == 0


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_over_white(mode):
    options = {"transparency": 0} if mode == "P" else {}
    (frame,) = decode_frames(encode_image(Image.new(mode, (4, 4), 0), **options))
    assert frame.getpixel((0, 0)) == (255, 255, 255)


def test_sixteen_bit_grey_is_scaled():
    (frame,) = decode_frames(encode_image(Image.fromarray(np.full((4, 4), 0x8000, np.uint16))))
    assert frame.getpixel((0, 0)) == (128, 128, 128)


@given(st.lists(st.sampled_from([0, 30, 128, 225, 255]), min_size=1, max_size=5))
def test_text_on_transparent_background_stays_visible(greys):
    image = Image.new("RGBA", (90, 20 * len(greys)))
    for line, grey in enumerate(greys):
        ImageDraw.Draw(image).text((4, 20 * line + 4), "hello there", (grey, grey, grey, 255))
    (frame,) = decode_frames(encode_image(image))
    for line in np.split(np.asarray(frame), len(greys)):
        assert np.ptp(line) > 60


@pytest.mark.parametrize("scale", [np.float32(1 / 255), np.int32(1), np.int32(257)])
def test_float_and_int32_grey_are_scaled(scale):
    grey = np.asarray(MEME.convert("L"))
    for source in (grey * scale, encode_image(Image.fromarray(grey * scale), "TIFF")):
        assert compute_mean_difference(decode_frames(source)[0].convert("L"), grey) < 1


def test_very_large_frame_is_downsampled_by_two():
    image = Image.new("P", (5001, 4001), 0)
    image.putpalette([255, 0, 0, 0, 0, 255])
    image.paste(1, (0, 3000, 5001, 4001))
    (frame,) = decode_frames(image)
    assert frame.size == (2501, 2001)
    assert [frame.getpixel((2500, y)) for y in (1499, 2000)] == [(255, 0, 0), (0, 0, 255)]


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP"])
@given(
    st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from([20, 100, 5000])), min_size=2, max_size=30
    )
)
def test_distinct_frames_are_weighted_by_duration(format, timeline):
    durations = [duration for _, duration in timeline]
    decoded = read_post(
        encode_animation([RED_FRAMES[index] for index, _ in timeline], durations, format)
    )
    weights = {
        frame.getpixel((0, 0))[0] // 40: weight
        for frame, weight in zip(decoded.frames, decoded.weights, strict=True)
    }
    expected_weights = {}
    for index, duration in timeline:
        expected_weights[index] = expected_weights.get(index, 0) + duration / sum(durations)
    assert weights == pytest.approx(expected_weights)
    assert len(decoded.frames) == len(weights)


def test_pixel_limit_applies_to_later_larger_frames():
    pages = [Image.new("1", (side, side)) for side in (1, 6000, 6000)]
    assert "pixels in all" in get_decode_error(
        encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:], compression="group4")
    )


def test_frames_that_differ_in_one_word_are_distinct():
    frames = [draw_meme(random.Random(0), 0, f"a {word} day") for word in ("nice", "vile")]
    assert read_post(encode_animation(frames)).names == ["frame 1", "frame 2"]


def test_too_many_frames_or_images_give_an_issue():
    rng = np.random.default_rng(0)
    frames = [
        Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)) for _ in range(MAX_POST_FRAMES + 1)
    ]
    assert not read_post(encode_animation(frames[1:])).issues
    for sources in ([encode_animation(frames)], frames, [encode_animation(frames[1:]), frames[0]]):
        decoded = read_post(*sources)
        assert [issue.kind for issue in decoded.issues] == ["skipped"]
        assert 0 < len(decoded.frames) <= MAX_POST_FRAMES


@pytest.mark.parametrize("side", [9_000, 12_000, 100_000])
def test_pixel_limit_is_checked_on_the_header(side):
    data = bytearray(encode_image(MEME))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    assert "past the limit of 64,000,000" in get_decode_error(bytes(data))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a JPEG"),
        (np.zeros((3, 8, 8)), "expected (height, width, channels)"),
        (np.full((8, 8), np.nan), "not between"),
        (encode_image(MEME, "JPEG")[:-300], "damaged"),
    ],
    ids=["empty", "eps", "channels-first", "nan", "truncated"],
)
def test_unreadable_image_reports_reason(data, reason):
    assert reason in get_decode_error(data)


@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP"]), st.randoms(use_true_random=False))
def test_corrupted_file_decodes_or_gives_an_issue(format, rng):
    data = bytearray(encode_image(MEME, format))
    for _ in range(3):
        data[rng.randrange(len(data))] = rng.randrange(256)
    decoded = read_post(bytes(data))
    assert {frame.mode for frame in decoded.frames} == {"RGB"} or decoded.issues[0].reason


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "HEIF"])
@given(st.floats(0, 1))
def test_truncated_file_is_accepted_only_with_negligible_loss(format, fraction):
    data = encode_image(NOISE, format)
    decoded = read_post(data[: int(len(data) * fraction**0.1)])
    if not decoded.issues:
        differs = (np.asarray(decoded.frames[0]) != np.asarray(decode_frames(data)[0])).any(2)
        assert differs.sum() <= 512


def test_jpeg_loss_limit_holds_for_each_truncation_near_the_end():
    data = encode_image(NOISE, "JPEG")
    (complete_frame,) = decode_frames(data)
    for removed_byte_count in range(1, 400):
        for frame in read_post(data[:-removed_byte_count]).frames:
            assert (np.asarray(frame) != np.asarray(complete_frame)).any(2).sum() <= 512


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_without_end_marker_is_accepted_unless_content_is_missing(progressive):
    data = encode_image(MEME.resize((320, 240)), "JPEG", progressive=progressive)
    assert compute_mean_difference(decode_frames(data[:-2])[0], decode_frames(data)[0]) == 0
    for fraction in (0.3, 0.6, 0.9):
        assert "damaged" in get_decode_error(data[: int(len(data) * fraction)])


@given(st.integers(20, 500), st.integers(20, 500))
def test_crop_matches_torchvision(width, height):
    image = MEME.resize((width, height))
    resize = transforms.Resize(224, transforms.InterpolationMode.BICUBIC)
    expected = transforms.CenterCrop(224)(resize(image))
    assert (
        compute_mean_difference(
            resize_image(image, (224, 224), "crop", Image.Resampling.BICUBIC), expected
        )
        == 0
    )


@pytest.mark.parametrize("resize_mode", ["squash", "pad"])
def test_squash_and_pad_keep_the_edges_of_a_wide_image(resize_mode):
    banner = Image.new("RGB", (300, 100))
    banner.paste("red", (0, 0, 30, 100))
    assert (
        resize_image(banner, (30, 30), resize_mode, Image.Resampling.BICUBIC).getpixel((0, 15))[0]
        > 200
    )
