"""The only path from raw images and captions to embeddings, for both export and scoring."""

import copy
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from encode.embedder import BaseEmbedder
from encode.frames import read_frames
from encode.image_transforms import ResizeSpec, resize_for_models
from encode.linear_kernels import TensorFunction, choose_device, choose_matmul_dtype, has_onednn
from encode.model_resolution import resolve_model
from encode.options import Hardware
from encode.parallel_decoding import decode_in_parallel
from encode.towers import Towers, load_towers
from unisafe_jax.batching import split_into_chunks
from unisafe_jax.errors import UserError
from unisafe_jax.posts.embedding_result import EmbeddingResult, IssueCode, has_issue_code
from unisafe_jax.posts.item import ImageSource
from unisafe_jax.store.encoder_settings import Backbone, EncoderSettings

_MAX_CPU_WORKERS = 8
# Windows are sorted by length within this many captions, so that batches have little padding.
_CAPTIONS_PER_SORT = 2048


class _Parallelism(NamedTuple):
    """The number of worker threads, PyTorch's threads for each, and their batch sizes."""

    worker_count: int
    threads_per_worker: int
    images_per_batch: int
    tokens_per_batch: int


# A GPU needs large batches, so all CPUs decode for a few workers, which use the GPU one at a time.
_GPU_PARALLELISM = _Parallelism(
    worker_count=3, threads_per_worker=1, images_per_batch=256, tokens_per_batch=16384
)


def _choose_cpu_parallelism(thread_count: int, has_float32_activations: bool) -> _Parallelism:
    """On a CPU, one worker for each core is faster than all cores on one batch."""
    threads_per_worker = math.ceil(thread_count / _MAX_CPU_WORKERS)
    # With larger float32 batches, malloc would map new pages for every matmul.
    images_per_thread = 2 if has_float32_activations else 4
    return _Parallelism(
        worker_count=thread_count // threads_per_worker,
        threads_per_worker=threads_per_worker,
        images_per_batch=images_per_thread * threads_per_worker,
        tokens_per_batch=512 * threads_per_worker,
    )


class Encoder(BaseEmbedder):
    """Embeds images and captions as float32 concatenations of each backbone's unit vector.

    Each worker thread decodes and encodes its own batch, so decoding overlaps with inference.

    Args:
        settings: The backbones to load, and the preprocessing.
        hardware: The device and the matmul precision.

    Attributes:
        settings: The settings, with each backbone's width, checksum and revision.
        device: The device of the models.
        dtype: The dtype of their matmuls.

    Raises:
        UserError: A backbone cannot be loaded, or the hardware does not support the settings.
    """

    is_unit_norm = True

    def __init__(self, settings: EncoderSettings, hardware: Hardware | None = None) -> None:
        hardware = hardware or Hardware()
        self.device = choose_device(hardware.choose_encoder_device(settings.int8))
        if settings.int8 and not has_onednn(self.device):
            raise UserError(
                "Embeddings made with --int8 need an x86 CPU with oneDNN. Export without --int8."
            )
        self.dtype = choose_matmul_dtype(hardware.precision, self.device)
        super().__init__(require_ocr=settings.ocr)
        models = [resolve_model(backbone) for backbone in settings.backbones]
        self.settings = replace(settings, backbones=tuple(model.backbone for model in models))
        self._towers = [load_towers(model, settings, self.device, self.dtype) for model in models]

        self._uses_gpu = self.device.type == "cuda"
        self._gpu_lock = threading.Lock()
        self._thread_count = torch.get_num_threads()
        if self._uses_gpu:
            self._parallelism = _GPU_PARALLELISM
        else:
            has_float32_activations = settings.int8 or self.dtype == torch.float32
            self._parallelism = _choose_cpu_parallelism(self._thread_count, has_float32_activations)
        self._pool = ThreadPoolExecutor(self._parallelism.worker_count, "encoder")

    @property
    def widths(self) -> tuple[int, ...]:
        """The widths of the image vectors and of the text vectors."""
        return sum(self.settings.get_widths(0)), sum(self.settings.get_widths(1))

    def select_backbones(self, backbones: Sequence[Backbone]) -> Self:
        """Returns an encoder with only `backbones`, which shares this one's models and workers."""
        encoder = copy.copy(self)
        encoder._towers = [
            towers for towers in self._towers if any(map(towers.backbone.is_same_as, backbones))
        ]
        selected_backbones = tuple(towers.backbone for towers in encoder._towers)
        encoder.settings = replace(self.settings, backbones=selected_backbones)
        return encoder

    def count_tokens(self, caption: str) -> int:
        """Returns an upper bound on the tokens that any one backbone encodes for the caption."""
        return max(towers.text.tokenizer.count_tokens(caption) for towers in self._towers)

    def embed_images(self, posts: Sequence[Sequence[ImageSource]]) -> Iterator[EmbeddingResult]:
        """Yields one result for each post's list of images, in order."""
        posts_per_worker = math.ceil(len(posts) / self._parallelism.worker_count)
        batch_size = max(1, min(self._parallelism.images_per_batch, posts_per_worker))
        batches = split_into_chunks(posts, batch_size)
        for results in self._map_batches(self._embed_image_batch, batches):
            yield from results

    def embed_texts(self, captions: Sequence[str]) -> Iterator[EmbeddingResult]:
        """Yields one result for each normalised caption, in order."""
        for chunk in split_into_chunks(captions, _CAPTIONS_PER_SORT):
            outputs = [self._embed_captions(towers, chunk) for towers in self._towers]
            vectors_by_backbone, results_by_backbone = zip(*outputs, strict=True)
            for row, vector in enumerate(np.hstack(vectors_by_backbone)):
                yield _merge_results(vector, [results[row] for results in results_by_backbone])

    def _embed_captions(
        self, towers: Towers, captions: Sequence[str]
    ) -> tuple[np.ndarray, list[EmbeddingResult]]:
        """Returns each caption's normalised weighted sum of windows (N, D), and its issues."""
        windows = towers.text.tokenizer(captions)
        lengths = towers.text.compute_lengths(windows.tokens)
        sorted_lengths, order = lengths.sort(descending=True, stable=True)
        batches = []
        start = 0
        while start < len(order):
            length = int(sorted_lengths[start])
            rows = order[start : start + max(1, self._parallelism.tokens_per_batch // length)]
            batches.append(windows.tokens[rows, :length])
            start += len(rows)

        run_text_tower = partial(self._run_tower, towers.backbone, towers.text)
        vectors = torch.cat(list(self._map_batches(run_text_tower, batches)))
        sums = vectors.new_zeros(len(captions), vectors.shape[1])
        sums.index_add_(0, windows.caption_indices[order], vectors * windows.weights[order, None])
        return F.normalize(sums).numpy(), windows.results

    def _embed_image_batch(self, posts: Sequence[Sequence[ImageSource]]) -> list[EmbeddingResult]:
        resize_specs = {towers.image.resize_spec for towers in self._towers if towers.image}
        decode = partial(read_frames, transform=partial(resize_for_models, resize_specs))
        if self._uses_gpu:
            decoded_posts = decode_in_parallel(decode, posts)
        else:
            decoded_posts = [decode(sources) for sources in posts]

        frames = [frame for decoded in decoded_posts for frame in decoded.frames]
        batches = split_into_chunks(frames, self._parallelism.images_per_batch)
        vectors = (vector for batch in batches for vector in self._embed_frames(batch))
        widths = self.settings.get_widths(0)
        return [
            decoded.pool_vectors(np.array([next(vectors) for _ in decoded.frames]), widths)
            for decoded in decoded_posts
        ]

    def _embed_frames(self, frames: list[dict[ResizeSpec, np.ndarray]]) -> np.ndarray:
        """Returns the vectors (F, D) of frames that are already resized for every backbone."""
        pixels = {
            spec: torch.from_numpy(np.stack([frame[spec] for frame in frames]))
            for spec in frames[0]
        }
        vectors_by_backbone = [
            self._run_tower(towers.backbone, towers.image, pixels[towers.image.resize_spec])
            for towers in self._towers
            if towers.image
        ]
        return np.hstack(vectors_by_backbone)

    def _run_tower(self, backbone: Backbone, tower: TensorFunction, batch: Tensor) -> Tensor:
        """Returns the vectors (B, D) of a batch, on the host."""
        if self._uses_gpu:
            with self._gpu_lock, _disable_tf32_convolutions():
                vectors = _run_with_oom_retry(tower, batch, self.device)
        else:
            vectors = _run_with_oom_retry(tower, batch, self.device)
        if not vectors.isfinite().all():
            raise UserError(
                f"{backbone} gave NaN or infinite embeddings in {self.dtype}. "
                "Pass --precision=float32, or check the weights."
            )
        return vectors

    def _map_batches[Batch, Result](
        self, process_batch: Callable[[Batch], Result], batches: Sequence[Batch]
    ) -> Iterator[Result]:
        """Yields the results in order. Few batches are in flight, which bounds the memory."""

        def run_batch(batch: Batch, thread_count: int) -> Result:
            if torch.get_num_threads() != thread_count:
                torch.set_num_threads(thread_count)
            with torch.inference_mode():
                return process_batch(batch)

        if len(batches) == 1:
            yield run_batch(batches[0], self._thread_count)
            return
        threads_per_worker = self._parallelism.threads_per_worker
        futures: deque[Future[Result]] = deque()
        for batch in batches:
            futures.append(self._pool.submit(run_batch, batch, threads_per_worker))
            if len(futures) > 2 * self._parallelism.worker_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _merge_results(vector: np.ndarray, results: Sequence[EmbeddingResult]) -> EmbeddingResult:
    """Combines the results that each backbone's tokenizer gave for one caption."""
    issues = list(dict.fromkeys(issue for result in results for issue in result.issues))
    # Unknown characters are an issue only if every backbone reports them.
    code = IssueCode.UNKNOWN_CHARACTERS
    if not all(has_issue_code(result.issues, code) for result in results):
        issues = [issue for issue in issues if issue.code is not code]
    return EmbeddingResult(vector, issues, any(result.has_segments for result in results))


@contextmanager
def _disable_tf32_convolutions() -> Iterator[None]:
    """By default cuDNN rounds the pixels to TF32 in the patch embedding."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    previous_precision = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = previous_precision


def _run_with_oom_retry(tower: TensorFunction, batch: Tensor, device: torch.device) -> Tensor:
    """Halves the batch until it fits, which a large model or a shared GPU can require."""
    if len(batch) == 1:
        return tower(batch.to(device)).cpu()
    # The retry is outside the handler, where the traceback no longer holds the failed tensors.
    with suppress(torch.OutOfMemoryError):
        return tower(batch.to(device)).cpu()
    return torch.cat([_run_with_oom_retry(tower, half, device) for half in batch.chunk(2)])
