"""Checks a request's posts against the limits, and scores them while the client is connected."""

import asyncio
import logging
import traceback
from collections.abc import Callable
from functools import partial

from fastapi import HTTPException, Request

from unisafe_jax.errors import UserError
from unisafe_jax.isolation import map_isolated
from unisafe_jax.posts.item import Item
from unisafe_jax.posts.limits import (
    MAX_CAPTION_CHARACTERS,
    MAX_CAPTION_TOKENS,
    MAX_PIXELS,
    MAX_POST_FRAMES,
)
from unisafe_jax.posts.unicode_normalization import normalize_text
from unisafe_jax.serving.http.batcher import Batcher
from unisafe_jax.serving.http.metrics import ServiceMetrics
from unisafe_jax.serving.http.options import ServiceOptions
from unisafe_jax.serving.results import Score
from unisafe_jax.serving.scorer import Scorer

log = logging.getLogger(__name__)
_STATUS_CLIENT_CLOSED_REQUEST = 499
# A request can hold as much text as this many captions of the maximum length.
_MAX_FULL_CAPTIONS = 5
# Every frame is resized to a thumbnail, so even a smaller frame costs this many pixels.
_MIN_FRAME_PIXELS = 112 * 112
_EXPENSIVE_PIXEL_COUNT = 2**24


class ScoringService:
    """The scoring path that all routes share.

    Attributes:
        limits: The limits that /health reports. Each key has the form SUBJECT_UNIT.
    """

    def __init__(self, scorer: Scorer, options: ServiceOptions, metrics: ServiceMetrics) -> None:
        self._scorer = scorer
        self._metrics = metrics
        self._batcher = Batcher(scorer, options.max_queued_posts, metrics.batch_sizes.observe)
        metrics.queued_posts.set_function(lambda: self._batcher.pending_post_count)
        self.limits = {
            "request_bytes": options.max_request_bytes,
            "request_posts": options.max_request_posts,
            "request_characters": _MAX_FULL_CAPTIONS * MAX_CAPTION_CHARACTERS,
            "request_tokens": _MAX_FULL_CAPTIONS * MAX_CAPTION_TOKENS,
            "request_pixels": options.max_request_pixels,
            "request_images": MAX_POST_FRAMES,
            "queued_posts": options.max_queued_posts,
            "text_characters": MAX_CAPTION_CHARACTERS,
            "image_pixels": MAX_PIXELS,
        }

    async def score_request(
        self, request: Request, items: list[Item], explain: bool = False
    ) -> list[Score]:
        """Scores a request's posts, and cancels the work if the client disconnects.

        Args:
            request: The request. Its body must already be read, so that the only message left to
                receive is the disconnect.
            items: Its posts.
            explain: Whether to add explanations.

        Raises:
            HTTPException: 413 past a limit, 429 if the queue is full, 499 after a disconnect, and
                500 if scoring failed.
        """
        scoring = asyncio.create_task(self._check_and_score(items, explain))
        disconnect = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([scoring, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not scoring.done():
                raise HTTPException(_STATUS_CLIENT_CLOSED_REQUEST, "The client disconnected.")
            return scoring.result()
        finally:
            scoring.cancel()
            disconnect.cancel()

    async def _check_and_score(self, items: list[Item], explain: bool) -> list[Score]:
        texts = [item.text or "" for item in items]
        images = [image for item in items for image in item.images if isinstance(image, bytes)]
        try:
            # The cheapest checks run first.
            self._check_limit("request_posts", len(items))
            self._check_limit("request_images", len(images))
            self._check_limit("text_characters", max(map(len, texts)))
            self._check_limit("request_characters", sum(map(len, texts)))
            self._batcher.check_capacity(len(items))
            await self._check_token_limit(texts)
            is_expensive = False
            if images:
                frame_count, pixel_count = await asyncio.to_thread(self._measure_images, images)
                is_expensive = frame_count > 1 or pixel_count > _EXPENSIVE_PIXEL_COUNT
            scores = await self._batcher.score_items(items, explain, is_expensive)
        except HTTPException:
            raise
        except Exception as error:
            # The exception's message could quote a post, so only its type and stack are logged.
            stack = "".join(traceback.format_tb(error.__traceback__))
            log.error("Scoring failed with %s:\n%s", type(error).__name__, stack)
            raise HTTPException(500, "Scoring failed. See the service's log.") from None
        self._metrics.record_scores(scores)
        return scores

    async def _check_token_limit(self, texts: list[str]) -> None:
        # Normalization can make non-ASCII text longer.
        if not all(map(str.isascii, texts)):
            texts = await asyncio.to_thread(_map_texts, normalize_text, texts, "")
        # A token has at least one byte, so most requests pass without tokenization.
        if len("".join(texts).encode()) > self.limits["request_tokens"]:
            await self._batcher.run_on_scorer_thread(partial(self._check_token_count, texts))

    def _check_token_count(self, texts: list[str]) -> None:
        """Stops tokenizing at the first text that exceeds the limit."""
        token_count = 0
        for text in texts:
            token_count += _map_texts(self._scorer.embedder.count_tokens, [text], 0)[0]
            self._check_limit("request_tokens", token_count)

    def _measure_images(self, images: list[bytes]) -> tuple[int, int]:
        """Returns the total frame and pixel counts. Raises status 413 past a limit."""
        total_frames = 0
        total_pixels = 0
        for image in images:
            try:
                frame_count, frame_pixels = self._scorer.embedder.measure_image(image)
            except UserError as error:
                raise HTTPException(413, str(error)) from None
            total_frames += frame_count
            total_pixels += frame_count * max(frame_pixels, _MIN_FRAME_PIXELS)
            self._check_limit("request_pixels", total_pixels)
        return total_frames, total_pixels

    def _check_limit(self, limit_name: str, amount: int) -> None:
        limit = self.limits[limit_name]
        if amount > limit:
            subject, unit = limit_name.split("_")
            raise HTTPException(413, f"The {subject} is past the limit of {limit:,} {unit}.")


def _map_texts[Result](
    function: Callable[[str], Result], texts: list[str], fallback: Result
) -> list[Result]:
    """A text that raises gives `fallback`. The scorer then reports it in that post's `problem`."""
    run_control = partial(function, "control")
    return map_isolated(partial(map, function), texts, lambda text, reason: fallback, run_control)
