"""Groups the posts of concurrent requests into batches for the scorer, with a bounded queue."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from unisafe_jax.posts.item import Item
from unisafe_jax.serving.http.error_responses import create_queue_full_error
from unisafe_jax.serving.results import Score
from unisafe_jax.serving.scorer import Scorer

# A running batch cannot be cancelled, so these limit it to a few seconds of work.
_MAX_BATCH_POSTS = 64
_MAX_BATCH_CHARACTERS = 10_000


@dataclass(frozen=True, eq=False)
class _QueuedPost:
    item: Item
    explain: bool
    is_expensive: bool
    future: asyncio.Future[Score]


class Batcher:
    """Batches the posts that arrived while the previous batch ran, so an idle scorer never waits.

    Args:
        scorer: The scorer. Only this class's thread uses it.
        max_posts: The capacity of the queue, including the running batch.
        on_batch: Called with the size of each batch, before it runs.
    """

    def __init__(self, scorer: Scorer, max_posts: int, on_batch: Callable[[int], None]) -> None:
        self._scorer = scorer
        self._max_posts = max_posts
        self._on_batch = on_batch
        self._queue: deque[_QueuedPost] = deque()
        self._running_batch: list[_QueuedPost] = []
        self._executor = ThreadPoolExecutor(1, "scorer")
        self._worker: asyncio.Task[None] | None = None

    @property
    def pending_post_count(self) -> int:
        """The number of posts that are queued or being scored."""
        return len(self._queue) + len(self._running_batch)

    async def run_on_scorer_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Calls `function` on the only thread that may use the scorer."""
        return await asyncio.wrap_future(self._executor.submit(function))

    def check_capacity(self, post_count: int) -> None:
        """Raises status 429 if the posts do not fit. An empty queue accepts any number."""
        if self.pending_post_count and self.pending_post_count + post_count > self._max_posts:
            raise create_queue_full_error()

    async def score_items(
        self, items: list[Item], explain: bool, is_expensive: bool
    ) -> list[Score]:
        """Queues posts and waits for their scores. Cancellation removes those still queued.

        Args:
            items: The posts of one request.
            explain: Whether to add explanations, which take many forward passes.
            is_expensive: Whether the posts are slow to score for another reason. An expensive or
                explained post runs as a batch of one.
        """
        self.check_capacity(len(items))
        loop = asyncio.get_running_loop()
        posts = [
            _QueuedPost(item, explain, is_expensive or explain, loop.create_future())
            for item in items
        ]
        self._queue += posts
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._process_queue())
        try:
            return await asyncio.gather(*(post.future for post in posts))
        except BaseException:
            self._queue = deque(post for post in self._queue if post not in posts)
            raise

    async def _process_queue(self) -> None:
        while self._queue:
            self._running_batch = self._extract_batch()
            self._on_batch(len(self._running_batch))
            await self._run_batch(self._running_batch)
            self._running_batch = []

    def _extract_batch(self) -> list[_QueuedPost]:
        """Removes the next batch, of at least one post, from the front of the queue."""
        batch = [self._queue.popleft()]
        if batch[0].is_expensive:
            return batch
        character_count = len(batch[0].item.text or "")
        while self._queue and len(batch) < _MAX_BATCH_POSTS:
            next_post = self._queue[0]
            character_count += len(next_post.item.text or "")
            if next_post.is_expensive or character_count > _MAX_BATCH_CHARACTERS:
                break
            batch.append(self._queue.popleft())
        return batch

    async def _run_batch(self, batch: list[_QueuedPost]) -> None:
        """Resolves each post's future, unless its request was cancelled."""
        items = [post.item for post in batch]
        try:
            scores = await self.run_on_scorer_thread(
                lambda: list(self._scorer.score_many(items, explain=batch[0].explain))
            )
            for post, score in zip(batch, scores, strict=True):
                if not post.future.done():
                    post.future.set_result(score)
        except Exception as error:
            for post in batch:
                if not post.future.done():
                    post.future.set_exception(error)
