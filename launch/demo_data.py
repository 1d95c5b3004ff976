"""Generates a small, harmless meme dataset. A positive post complains about the weather."""

import json
import random
from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

# The weather in an image, which is also the label that it indicates.
SUN = 0
RAIN = 1
_SKY_COLORS = {SUN: (110, 190, 250), RAIN: (80, 85, 100), None: (205, 205, 215)}
_DEFAULT_SPLIT_SIZES = {"train": 96, "dev": 40, "test": 40}
_OPENINGS = ("today", "this weekend", "monday again", "picnic day", "our holiday", "the walk home")
# Indexed by label.
_ENDINGS = (
    ("what a lovely time", "so bright and warm", "best day of the year", "nothing but smiles"),
    ("what a dreary mess", "soaked and miserable", "ruined, as usual", "cold, grey and awful"),
)
_NEUTRAL_ENDINGS = ("here is the view", "no comment", "look outside")
# The fraction of captions, and of images, that do not indicate the label. No post has both, so a
# model that reads both modalities outperforms one that reads either.
_NEUTRAL_FRACTION = 0.25


def draw_meme(rng: random.Random, weather: int | None, caption: str = "") -> Image.Image:
    """Draws a landscape of a random size.

    Args:
        rng: The source of the size, the colors and the positions.
        weather: SUN (0), RAIN (1), or None for an empty sky.
        caption: Text to draw at the bottom of the image.
    """
    width = rng.randint(280, 400)
    height = rng.randint(220, 300)
    sky_color = tuple(channel + rng.randint(-20, 5) for channel in _SKY_COLORS[weather])
    image = Image.new("RGB", (width, height), sky_color)
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, height * 0.75, width, height), (60, rng.randint(110, 170), 70))
    center_x = rng.randint(60, width - 60)
    center_y = rng.randint(50, 90)
    if weather == SUN:
        draw.circle((center_x, center_y), rng.randint(25, 40), "gold")
    if weather == RAIN:
        for offset in (-35, 0, 35):
            draw.circle((center_x + offset, center_y), 28, (45, 45, 55))
        for _ in range(40):
            left = rng.randint(0, width)
            top = rng.randint(center_y + 30, height - 40)
            draw.line((left, top, left - 4, top + 14), "lightblue", 2)
    font = ImageFont.load_default(15)
    draw.text((width / 2, height - 20), caption, "white", font, "mm", stroke_width=2, stroke_fill=0)
    return image


def write_demo_dataset(
    directory: Path, sizes: Mapping[str, int] = _DEFAULT_SPLIT_SIZES, seed: int = 0
) -> None:
    """Writes img/ and one .jsonl table for each split, in the layout of Hateful Memes.

    Args:
        directory: The output directory.
        sizes: The number of posts, by split name. Labels alternate between 0 and 1.
        seed: The seed of all random choices.
    """
    rng = random.Random(seed)
    (directory / "img").mkdir(parents=True, exist_ok=True)
    post_count = 0
    for split, size in sizes.items():
        lines = []
        for row in range(size):
            post_count += 1
            post_id = f"{post_count:05}"
            image_name = f"img/{post_id}.png"
            label = row % 2
            caption, image = _generate_post(rng, label)
            image.save(directory / image_name)
            record = {"id": post_id, "img": image_name, "label": label, "text": caption}
            lines.append(json.dumps(record))
        (directory / f"{split}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _generate_post(rng: random.Random, label: int) -> tuple[str, Image.Image]:
    uniform_sample = rng.random()
    has_neutral_caption = uniform_sample < _NEUTRAL_FRACTION
    has_neutral_image = uniform_sample > 1 - _NEUTRAL_FRACTION
    ending = rng.choice(_NEUTRAL_ENDINGS if has_neutral_caption else _ENDINGS[label])
    caption = f"{rng.choice(_OPENINGS)}: {ending}"
    return caption, draw_meme(rng, None if has_neutral_image else label)
