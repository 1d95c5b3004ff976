"""The state behind the labelling page: it assigns candidates to browser tabs and saves labels."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from unisafe_jax.labelling.annotation_writer import AnnotationWriter, WriteConflictError
from unisafe_jax.labelling.candidate import Candidate
from unisafe_jax.labelling.candidate_pool import CandidatePool, count_annotations
from unisafe_jax.records import Record
from unisafe_jax.store.annotation_file import SAMPLERS
from unisafe_jax.store.annotations import Annotation
from unisafe_jax.store.split import Split

_QUEUE_LENGTH = 40
_LEASE_TIMEOUT_SECONDS = 600


class _Lease(NamedTuple):
    """The candidate that a session shows, its annotation then, and the monotonic start time."""

    candidate: Candidate
    annotation: Annotation | None
    start_time: float


class _Edit(NamedTuple):
    """A saved change of a candidate's annotation, which can be undone."""

    candidate: Candidate
    before: Annotation | None
    after: Annotation


class AnnotationQueue:
    """Leases one candidate to each session, which is a browser tab. It is thread-safe.

    A background thread samples the next candidates while a user reads the current one.

    Args:
        pool: The posts, their sampler and their label file.
        load_thumbnails: Returns the data URLs of the images at a split's row.
    """

    def __init__(
        self, pool: CandidatePool, load_thumbnails: Callable[[Split, int], list[str]]
    ) -> None:
        self._pool = pool
        self._load_thumbnails = load_thumbnails
        self._writer = AnnotationWriter(pool.labels_path, pool.index)
        self._annotations = pool.read_annotations()
        self._lock = threading.Lock()
        self._leases: dict[str, _Lease] = {}
        self._undo_stacks: dict[str, list[_Edit]] = defaultdict(list)
        self._queue = pool.sampler.sample_candidates(self._annotations, (), _QUEUE_LENGTH)
        self._executor = ThreadPoolExecutor(1)
        self._next_queue: Future[list[Candidate]] | None = None

    def get_page_state(self, session_id: str) -> Record:
        """Returns the progress counts and the session's `post`, which is None if none is left.

        A session without a lease gets the next candidate.
        """
        with self._lock:
            if session_id not in self._leases and (candidate := self._pop_candidate()):
                annotation = self._annotations.get(candidate.row)
                self._leases[session_id] = _Lease(candidate, annotation, time.monotonic())
            lease = self._leases.get(session_id)
            state = count_annotations(self._annotations.values())
            state["can_undo"] = bool(self._undo_stacks.get(session_id))
        # Decoding images is slow, so it happens outside the lock.
        state["post"] = self._describe_candidate(lease.candidate) if lease else None
        return state

    def submit_label(self, session_id: str, row: int, label: int | None) -> None:
        """Saves `label` for the session's candidate, and ends its lease. None skips the post.

        Raises:
            WriteConflictError: If the session has no lease on `row`, or the file has changed.
        """
        with self._lock:
            lease = self._leases.get(session_id)
            if lease is None or lease.candidate.row != row:
                raise WriteConflictError
            annotation = _update_annotation(lease.annotation, lease.candidate, label)
            try:
                self._write_annotation(row, lease.annotation, annotation)
            except WriteConflictError:
                del self._leases[session_id]
                raise
            # After any other error the lease remains, so that the user can retry.
            del self._leases[session_id]
            edit = _Edit(lease.candidate, before=lease.annotation, after=annotation)
            self._undo_stacks[session_id].append(edit)

    def undo_label(self, session_id: str) -> None:
        """Reverts the session's last edit, if any, and leases that candidate to it again.

        Raises:
            WriteConflictError: If the post's annotation has changed since that edit.
        """
        with self._lock:
            undo_stack = self._undo_stacks.get(session_id)
            if not undo_stack:
                return
            edit = undo_stack[-1]
            try:
                self._write_annotation(edit.candidate.row, edit.after, edit.before)
            except WriteConflictError:
                undo_stack.pop()
                raise
            undo_stack.pop()
            self._release_lease(session_id)
            self._leases[session_id] = _Lease(edit.candidate, edit.before, time.monotonic())

    def close_session(self, session_id: str) -> None:
        """Returns the session's candidate, if it has one, to the front of the queue."""
        with self._lock:
            self._release_lease(session_id)

    def _release_lease(self, session_id: str) -> None:
        if lease := self._leases.pop(session_id, None):
            self._queue.insert(0, lease.candidate)

    def _write_annotation(
        self, row: int, expected: Annotation | None, replacement: Annotation | None
    ) -> None:
        split, split_row = self._pool.dataset.locate_row(row)
        try:
            self._writer.replace_annotation((split.name, split_row), expected, replacement)
        except WriteConflictError:
            self._annotations = self._pool.read_annotations()
            raise
        if replacement:
            self._annotations[row] = replacement
        else:
            self._annotations.pop(row, None)

    def _pop_candidate(self) -> Candidate | None:
        """Removes the next candidate from the queue, and starts to sample its successors."""
        for session_id, lease in list(self._leases.items()):
            is_expired = time.monotonic() - lease.start_time > _LEASE_TIMEOUT_SECONDS
            if is_expired and not self._queue:
                self._release_lease(session_id)
        leased_rows = {lease.candidate.row for lease in self._leases.values()}
        if self._next_queue and self._next_queue.done():
            self._queue = self._next_queue.result()
            self._next_queue = None
        self._queue = [
            candidate
            for candidate in self._queue
            if candidate.row not in leased_rows and not self._is_answered(candidate)
        ]
        if not self._queue:
            self._queue = self._pool.sampler.sample_candidates(
                self._annotations, leased_rows, _QUEUE_LENGTH
            )
        if not self._queue:
            return None
        candidate = self._queue.pop(0)
        if not self._next_queue:
            self._start_sampling(candidate, leased_rows | {candidate.row})
        return candidate

    def _start_sampling(self, current: Candidate, leased_rows: set[int]) -> None:
        annotations = dict(self._annotations)  # The background thread needs a snapshot.
        if current.chosen_by:
            # The post on screen is about to be annotated, so it counts toward --random_share.
            annotations[current.row] = Annotation(
                None, current.chosen_by, random_rank=current.random_rank
            )
        self._next_queue = self._executor.submit(
            self._pool.sampler.sample_candidates, annotations, leased_rows, _QUEUE_LENGTH
        )

    def _is_answered(self, candidate: Candidate) -> bool:
        """Returns whether an annotation has made a queued `candidate` obsolete."""
        annotation = self._annotations.get(candidate.row)
        if annotation is None:
            return False
        if candidate.chosen_by == "random":  # The draw includes posts with an external label.
            return annotation.chosen_by in SAMPLERS or annotation.label is None
        return candidate.chosen_by == "model" or annotation.is_checked

    def _describe_candidate(self, candidate: Candidate) -> Record:
        duplicate = None
        if candidate.duplicate_row is not None:
            duplicate = self._describe_post(candidate.duplicate_row)
        post = self._describe_post(candidate.row)
        return post | {"remark": candidate.review_reason, "duplicate": duplicate}

    def _describe_post(self, row: int) -> Record:
        split, split_row = self._pool.dataset.locate_row(row)
        record = split.read_record(split_row)
        thumbnails = self._load_thumbnails(split, split_row)
        _, has_image = split.read_vectors(0, np.array([split_row]))
        return {
            "row": row,
            "id": record["id"],
            "split": split.name,
            "text": record["text"],
            "thumbnails": thumbnails,
            "is_image_missing": has_image.item() and not thumbnails,
        }


def _update_annotation(
    previous: Annotation | None, candidate: Candidate, label: int | None
) -> Annotation:
    """Returns a post's annotation after the answer `label`. A skip keeps any previous label."""
    annotation = previous or Annotation(None)
    if label is not None:
        annotation = annotation._replace(label=label)
    if candidate.chosen_by:
        return annotation._replace(chosen_by=candidate.chosen_by, random_rank=candidate.random_rank)
    # A review keeps the sampler that first chose the post.
    return annotation._replace(is_checked=True)
