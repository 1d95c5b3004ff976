"""Unread captions give an issue; unread watermarks and OCR noise do not."""

import random

import pytest
from helpers import requires_python_3_14
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from encode.ocr import OcrEngine
from encode.text_lines import TextLine, count_unread_lines, select_texts
from launch.demo_data import draw_meme

pytestmark = pytest.mark.real_ocr

CAPTION = "soaked and miserable"
READ_LINE = TextLine(400, 40, 20, 600, 0.9, CAPTION, 0.99)
UNREAD_LINE = READ_LINE._replace(text="", confidence=0)
WATERMARK = UNREAD_LINE._replace(width=100, height=20)
FINE_PRINT = UNREAD_LINE._replace(width=200, height=9, margin=200)


@pytest.fixture(scope="module")
def ocr_engine():
    return OcrEngine()


def add_text(image, position, text, size):
    font = ImageFont.truetype(findfont("DejaVu Sans"), size)
    ImageDraw.Draw(image).text(position, text, "white", font, stroke_width=1, stroke_fill=0)
    return image


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([READ_LINE, UNREAD_LINE], 1),
        ([WATERMARK], 0),
        ([WATERMARK._replace(margin=200)], 1),
        ([WATERMARK._replace(width=200)], 1),
        ([READ_LINE, WATERMARK, FINE_PRINT], 0),
        ([FINE_PRINT] * 3, 3),
    ],
    ids=["caption", "watermark", "centered", "sentence", "credits", "caption-in-fine-print"],
)
def test_only_captions_count_as_unread(lines, expected):
    assert count_unread_lines(lines) == expected


def test_noise_is_dropped_and_large_ideograph_is_kept():
    noise = TextLine(20, 20, 100, 600, 0.9, "口", 0.95)
    ideograph = TextLine(200, 200, 100, 600, 0.9, "雨", 0.95)
    assert select_texts([noise, READ_LINE, ideograph]) == [CAPTION, "雨"]


@requires_python_3_14
@pytest.mark.parametrize("angle", [0, 90, 180, 270])
def test_rotated_caption_is_read(ocr_engine, angle):
    image = add_text(Image.new("RGB", (500, 150), "teal"), (40, 50), CAPTION, 30)
    assert ocr_engine([image.rotate(angle, expand=True)]) == (CAPTION, [])


@requires_python_3_14
def test_small_caption_in_a_large_image_is_read(ocr_engine):
    image = add_text(draw_meme(random.Random(0), 0).resize((1080, 810)), (30, 770), CAPTION, 16)
    assert ocr_engine([image]) == (CAPTION, [])


@requires_python_3_14
@pytest.mark.parametrize(
    ("position", "size", "issue_count"), [((540, 375), 14, 0), ((180, 200), 50, 1)]
)
def test_unreadable_word_is_an_issue_unless_it_is_a_watermark(
    ocr_engine, position, size, issue_count
):
    image = add_text(Image.new("RGB", (640, 400), "teal"), (40, 30), CAPTION, 40)
    result = ocr_engine([add_text(image, position, "дождьлицу", size)])
    assert result.text == CAPTION
    assert len(result.issues) == issue_count
