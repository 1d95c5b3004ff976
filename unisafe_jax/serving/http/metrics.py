"""The service's Prometheus metrics. No label value contains text from a request."""

import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unisafe_jax.posts.item import MODALITIES
from unisafe_jax.runs.prevalence import PrevalenceEstimator
from unisafe_jax.serving.results import Score
from unisafe_jax.serving.scorer import Scorer

_SCORING_ROUTES = ("/v1/moderations", "/v1/score")
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128)
_PROBABILITY_BUCKETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97)
# Score drift and the base rate are estimated from this many of the most recent posts.
_WINDOW_SIZE = 5000


class ServiceMetrics:
    """The collectors of one service, in a registry that no other service shares."""

    def __init__(self, scorer: Scorer) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.requests = Counter(
            "unisafe_requests", "HTTP requests.", ["route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "unisafe_request_seconds", "Request latency.", ["route"], registry=registry
        )
        self.queued_posts = Gauge(
            "unisafe_queued_posts", "Posts that are queued or being scored.", registry=registry
        )
        self.batch_sizes = Histogram(
            "unisafe_batch_posts", "Batch sizes.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )
        self._posts = Counter(
            "unisafe_posts", "Scored posts.", ["decision", "modalities"], registry=registry
        )
        self._problems = Counter("unisafe_problems", "Posts with a problem.", registry=registry)
        self._probabilities = Histogram(
            "unisafe_probability", "Probabilities.", buckets=_PROBABILITY_BUCKETS, registry=registry
        )
        self._unread = Counter(
            "unisafe_unread",
            "Posts in which this modality was not read completely.",
            ["modality"],
            registry=registry,
        )
        self._missing = Counter(
            "unisafe_missing",
            "Posts that were scored without this modality.",
            ["modality"],
            registry=registry,
        )
        for modality in MODALITIES:  # Exports a zero for each series before the first post.
            self._unread.labels(modality)
            self._missing.labels(modality)
        model_info = Info("unisafe_model", "The model that is served.", registry=registry)
        model_info.info({"name": scorer.model})

        self._scorer = scorer
        self._recent_bins = deque[int](maxlen=_WINDOW_SIZE)
        if scorer.prevalence_estimator:
            self._register_prevalence_gauges(scorer.prevalence_estimator)

    def _register_prevalence_gauges(self, estimator: PrevalenceEstimator) -> None:
        def compute_drift() -> float:
            return estimator.compute_drift(np.array(self._recent_bins, int))

        def estimate_base_rate() -> float:
            estimate = estimator.estimate_base_rate(np.array(self._recent_bins, int))
            return estimate.rate if estimate else np.nan

        Gauge(
            "unisafe_score_drift",
            "Total variation distance between recent scores and held-out scores.",
            registry=self.registry,
        ).set_function(compute_drift)
        Gauge(
            "unisafe_estimated_base_rate",
            "Estimated fraction of recent posts that are hateful.",
            registry=self.registry,
        ).set_function(estimate_base_rate)

    def record_scores(self, scores: Sequence[Score]) -> None:
        """Adds the scores of one request to the per-post metrics."""
        for score in scores:
            self._posts.labels(score.decision, "+".join(score.modalities) or "none").inc()
            self._problems.inc(score.problem is not None)
            for modality in MODALITIES:
                self._unread.labels(modality).inc(modality in (score.unread or ()))
                self._missing.labels(modality).inc(modality not in score.modalities)
            if score.probability is not None:
                self._probabilities.observe(score.probability)
        self._recent_bins.extend(self._scorer.compute_histogram_bins(scores).tolist())


class MetricsMiddleware:
    """ASGI middleware that records the status and latency of each response."""

    def __init__(self, app: ASGIApp, metrics: ServiceMetrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope.get("path") in _SCORING_ROUTES else "other"
        start_time = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                latency = time.perf_counter() - start_time
                self._metrics.requests.labels(route, message["status"]).inc()
                self._metrics.request_seconds.labels(route).observe(latency)
            await send(message)

        await self._app(scope, receive, send_and_record)
