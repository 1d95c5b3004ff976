"""Reads the words in a post's images, with RapidOCR."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from encode.frames import read_frames
from encode.text_lines import TextLine, count_unread_lines, select_texts
from unisafe_jax.errors import require_extra
from unisafe_jax.posts.embedding_result import InputIssue, OcrResult
from unisafe_jax.posts.item import ImageSource
from unisafe_jax.posts.limits import MAX_CAPTION_CHARACTERS

# The detector loses small letters, so a small image is enlarged and a long one is read in tiles.
_MIN_LONG_SIDE = 736
_MAX_SHORT_SIDE = 1280
_MIN_TILE_SIDE = 64
_TILE_SIDE = 1920
_TILE_OVERLAP = 320
_MAX_TILES = 24
# An upside-down line can be misread with a confidence below this.
_UPRIGHT_CONFIDENCE = 0.9


class _Frame(NamedTuple):
    """A resized frame, and its original width and height."""

    image: Image.Image
    original_size: tuple[int, int]


class OcrEngine:
    """A thread-safe callable that recognizes the text in a post's images."""

    def __init__(self) -> None:
        self._engine = _create_engine()
        self._lock = threading.Lock()

    def __call__(self, sources: Sequence[ImageSource]) -> OcrResult:
        """Reads every frame of `sources`.

        Returns:
            The distinct lines, and an issue if a caption was not read. An image that cannot be
            decoded gives no issue here, as the encoder reports it.
        """
        texts: list[str] = []
        unread_count = 0
        tile_count = 0
        for frame in read_frames(sources, _resize_frame).frames:
            origins = _list_tile_origins(frame.image)
            lines: list[TextLine] = []
            for left, top in origins[: max(0, _MAX_TILES - tile_count)]:
                with self._lock:
                    lines += self._read_tile(frame, left, top)
            tile_count += len(origins)
            texts += select_texts(lines)
            unread_count += count_unread_lines(lines)
        text = "\n".join(dict.fromkeys(texts))
        issues = []
        if tile_count > _MAX_TILES or len(text) > MAX_CAPTION_CHARACTERS:
            issues.append(InputIssue("text", "the image is too long for OCR to read it all"))
        if unread_count:
            line_count = unread_count + len(texts)
            reason = f"OCR could not read {unread_count} of the {line_count} lines in the image"
            issues.append(InputIssue("text", reason))
        return OcrResult(text[:MAX_CAPTION_CHARACTERS] or None, issues)

    def _read_tile(self, frame: _Frame, left: int, top: int) -> Iterator[TextLine]:
        """Yields the lines of the tile at (left, top), except those of the tile above or below."""
        width, height = frame.image.size
        bottom = min(top + _TILE_SIDE, height)
        tile = frame.image.crop((left, top, min(left + _TILE_SIDE, width), bottom))
        first_row = top + _TILE_OVERLAP / 2 if top else -math.inf
        last_row = bottom - _TILE_OVERLAP / 2 if bottom < height else math.inf
        scale = max(frame.original_size) / max(width, height)
        pixels = self._engine.load_img(tile)
        # The detector can overlook a lone line in a large tile, and find it at half the size.
        for reduction in (1, 2):
            has_line = False
            for box, box_score in self._detect_boxes(tile, reduction):
                (crop,) = self._engine.crop_text_regions(pixels, [box])
                corners = box + np.array([left, top])
                line = TextLine(
                    width=scale * crop.shape[1],
                    height=scale * crop.shape[0],
                    margin=scale * min(corners.min(), (frame.image.size - corners).min()),
                    frame_side=min(frame.original_size),
                    box_score=box_score,
                )
                has_line |= line.is_line_shaped
                if line.is_candidate and first_row <= corners[:, 1].mean() < last_row:
                    yield self._read_line(line, crop)
            if has_line or min(tile.size) <= _MIN_LONG_SIDE:
                return

    def _detect_boxes(self, tile: Image.Image, reduction: int) -> list[tuple[np.ndarray, float]]:
        """Returns each box's corners (4, 2) in `tile` and its score, at 1/`reduction` the size."""
        from rapidocr.main import RapidOCRError

        right, bottom = (max(0, _MIN_TILE_SIDE - side) for side in tile.size)
        padded = ImageOps.expand(tile.reduce(reduction), (0, 0, right, bottom))
        pixels, steps = self._engine.preprocess_img(self._engine.load_img(padded))
        try:
            _, detected = self._engine.detect_and_crop(pixels, steps)
        except RapidOCRError:  # It found no box.
            return []
        boxes = reduction * (detected.boxes - [0, steps["padding_1"]["top"]])
        return list(zip(boxes.astype(np.float32), detected.scores, strict=True))

    def _read_line(self, line: TextLine, crop: np.ndarray) -> TextLine:
        """Returns `line` with the text in `crop` (H, W, 3), which may be upside down."""
        # RapidOCR's angle classifier flips many upright lines, so both angles are tried.
        # Lines are recognized one at a time, as a batch is padded to its widest.
        for pixels in (crop, np.ascontiguousarray(crop[::-1, ::-1])):
            result = self._engine.recognize_txt([pixels])
            recognized = line._replace(text=result.txts[0].strip(), confidence=result.scores[0])
            if recognized.confidence > line.confidence:
                line = recognized
            if line.is_read and line.confidence >= _UPRIGHT_CONFIDENCE:
                break
        return line


def _resize_frame(frame: Image.Image) -> _Frame:
    scale = min(max(1, _MIN_LONG_SIDE / max(frame.size)), _MAX_SHORT_SIDE / min(frame.size))
    width, height = (max(1, round(side * scale)) for side in frame.size)
    return _Frame(frame.resize((width, height), Image.Resampling.LANCZOS), frame.size)


def _list_tile_origins(image: Image.Image) -> list[tuple[int, int]]:
    """Returns the (left, top) of each of the overlapping tiles, row by row."""
    stride = _TILE_SIDE - _TILE_OVERLAP
    lefts, tops = (range(0, max(1, side - _TILE_OVERLAP), stride) for side in image.size)
    return [(left, top) for top in tops for left in lefts]


def _create_engine() -> Any:
    """Returns a RapidOCR engine that has the detector and the recognizer of its own package."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # On by default, and read at import.
    require_extra("ocr", "rapidocr", "onnxruntime")
    import onnxruntime
    from omegaconf import DictConfig
    from rapidocr import RapidOCR

    engine = RapidOCR(
        params={
            "Global.log_level": "error",
            # By default it scales the short side up to 736, which for a banner takes gigabytes.
            "Det.limit_type": "max",
            "Det.limit_side_len": _TILE_SIDE,
        }
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # The arena would keep the largest tile's memory.
    # Idle threads that spin take the cores from the other session and from the encoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    engine.cfg = DictConfig(engine.cfg, flags={"allow_objects": True})
    for section, name in (("Det", "PP-OCRv6_det_small.onnx"), ("Rec", "PP-OCRv6_rec_small.onnx")):
        path = engine.cfg.Global.model_root_dir / name
        engine.cfg[section].session = onnxruntime.InferenceSession(
            path, options, providers=["CPUExecutionProvider"]
        )
    return engine
