"""Decides which of the lines that OCR detects are words, marks or unread captions."""

from collections.abc import Sequence
from typing import NamedTuple

# The recognizer omits letters that it does not know, or guesses at them with low confidence.
_MIN_CONFIDENCE = 0.8
_MAX_LETTER_ASPECT = 1.5
# The detector also boxes logos and textures. A line is long, or wide and has a high box score.
_LONG_ASPECT = 3.5
_WIDE_ASPECT = 1.25
_HIGH_BOX_SCORE = 0.82
_MIN_BOX_SCORE = 0.6
# A lower box holds letters of about 6 pixels, as in the handles and dates of a screenshot.
_FINE_PRINT_PIXELS = 12
# A watermark is a word or two, in a small box near an edge. These are fractions of the frame's
# short side.
_MAX_MARK_WIDTH = 0.35
_MAX_MARK_HEIGHT = 0.09
_MAX_MARK_MARGIN = 0.08
_MAX_MARK_ASPECT = 8
# The total width, as a fraction of the same side, from which marks may be a caption.
_MIN_CAPTION_WIDTH = 0.6


class TextLine(NamedTuple):
    """A detected box and its recognized text. Lengths are in pixels of the original frame.

    Attributes:
        width: The length along the text.
        height: The length across the text.
        margin: The distance to the nearest edge of the frame.
        frame_side: The frame's short side.
        box_score: The detector's confidence that the box holds text, from 0 to 1.
        text: The recognized text.
        confidence: The recognizer's mean confidence in the letters, from 0 to 1.
    """

    width: float
    height: float
    margin: float
    frame_side: float
    box_score: float
    text: str = ""
    confidence: float = 0

    @property
    def aspect(self) -> float:
        return self.width / self.height

    @property
    def is_candidate(self) -> bool:
        """Whether the box is worth passing to the recognizer."""
        return self.aspect >= _LONG_ASPECT or self.box_score >= _MIN_BOX_SCORE

    @property
    def is_read(self) -> bool:
        """Whether the text is confident, and has enough letters to fill the box."""
        fills_box = self.aspect <= _MAX_LETTER_ASPECT * len(self.text)
        return self.confidence >= _MIN_CONFIDENCE and fills_box

    @property
    def is_ocr_noise(self) -> bool:
        """Whether `text` is one non-ASCII character in a small box or one with a low score."""
        is_small = self.height <= _MAX_MARK_HEIGHT * self.frame_side
        has_low_box_score = self.box_score < _HIGH_BOX_SCORE
        return len(self.text) == 1 and not self.text.isascii() and (is_small or has_low_box_score)

    @property
    def is_line_shaped(self) -> bool:
        is_wide = self.aspect >= _WIDE_ASPECT and self.box_score >= _HIGH_BOX_SCORE
        return is_wide or self.aspect >= _LONG_ASPECT

    @property
    def is_mark(self) -> bool:
        """Whether it has the size and position of fine print, a watermark or a logo."""
        return self.height < _FINE_PRINT_PIXELS or (
            self.width <= _MAX_MARK_WIDTH * self.frame_side
            and self.height <= _MAX_MARK_HEIGHT * self.frame_side
            and self.margin <= _MAX_MARK_MARGIN * self.frame_side
            and self.aspect <= _MAX_MARK_ASPECT
        )


def select_texts(lines: Sequence[TextLine]) -> list[str]:
    """Returns the text of each of `lines` that was read, in order."""
    return [line.text for line in lines if line.is_read and not line.is_ocr_noise]


def count_unread_lines(lines: Sequence[TextLine]) -> int:
    """Counts the lines that may be a caption and were not read.

    Args:
        lines: All lines of one frame.

    Returns:
        The count. It includes marks only if together they are as wide as a caption and wider than
        the text that was read, as when a whole caption is in fine print.
    """
    unread = [line for line in lines if line.is_line_shaped and not line.is_read]
    marks = [line for line in unread if line.is_mark]
    mark_width = sum(line.width / line.frame_side for line in marks)
    read_width = sum(line.width / line.frame_side for line in lines if line.is_read)
    if mark_width > max(_MIN_CAPTION_WIDTH, read_width):
        return len(unread)
    return len(unread) - len(marks)
