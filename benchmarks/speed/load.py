"""Load tests of a server on loopback: throughput, and a soak test with valid and invalid input."""

import base64
import random
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from benchmarks.inputs import read_rows
from benchmarks.timing import build_launch_arguments

CLIENT_COUNT = 16
_SOAK_PHASE_COUNT = 5
# The keyword arguments of `httpx.Client.post`.
Request = dict[str, Any]


@contextmanager
def start_server(run_path: Path) -> Iterator[httpx.Client]:
    """Serves a run on a free port without OCR, as export runs, and yields a client."""
    flags = [f"--run={run_path}", "--port=0", "--noocr"]
    argv = [sys.executable, *build_launch_arguments("serve", *flags)]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr or () if "Serving" in line).split()[-1]
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            process.terminate()


def measure_throughput(client: httpx.Client, table_path: Path) -> float:
    """Returns the posts per second, when each of CLIENT_COUNT threads sends one post at a time."""
    requests = [
        _create_moderation_request(Path(row["img"]).read_bytes(), row["text"])
        for row in read_rows(table_path)
    ]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        list(executor.map(lambda request: client.post(**request).raise_for_status(), requests))
    return len(requests) / (time.perf_counter() - start_time)


def run_soak_test(
    client: httpx.Client, table_path: Path, request_count: int
) -> tuple[Counter[int], list[int]]:
    """Sends a seeded mix of valid and invalid requests, in five phases.

    Returns:
        The count of each HTTP status, and the server's resident megabytes after each phase.
    """
    images = [Path(row["img"]).read_bytes() for row in read_rows(table_path)]

    def send_request(seed: int) -> int:
        return int(client.post(**_draw_request(random.Random(seed), images)).status_code)

    status_counts: Counter[int] = Counter()
    resident_megabytes = []
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for phase in range(_SOAK_PHASE_COUNT):
            seeds = range(phase, request_count, _SOAK_PHASE_COUNT)
            status_counts.update(executor.map(send_request, seeds))
            metrics = client.get("/metrics").text
            # The metric exists only on Linux.
            if match := re.search(r"^process_resident_memory_bytes (\S+)", metrics, re.MULTILINE):
                resident_megabytes.append(round(float(match[1]) / 1e6))
    return status_counts, resident_megabytes


def _draw_request(rng: random.Random, images: list[bytes]) -> Request:
    image = rng.choice(images)
    word = "".join(rng.choices("aeioulnrst", k=6))
    weighted_requests: list[tuple[int, Request]] = [
        # Valid requests.
        (1, _create_moderation_request(image, word)),
        (30, {"url": "/v1/moderations", "json": {"input": f"hello {word}"}}),
        (9, {"url": "/v1/score", "data": {"text": word}}),
        (1, {"url": "/v1/score", "data": {"text": f"a {word}", "explain": "true"}}),
        # Corrupt images.
        (10, _create_moderation_request(image[: len(image) // 2], word)),
        (10, {"url": "/v1/score", "files": {"image": rng.randbytes(500)}}),
        # Malformed, oversized and misrouted requests.
        (10, {"url": "/v1/moderations", "content": rng.randbytes(200)}),
        (10, {"url": "/v1/moderations", "json": {"input": [word, {"type": word}]}}),
        (7, {"url": "/v1/moderations", "json": {"input": "a" * 30_000}}),
        (6, {"url": "/v1/score", "data": {"image": f"{word}.png"}}),
        (6, {"url": f"/{word}"}),
    ]
    weights = [weight for weight, _ in weighted_requests]
    requests = [request for _, request in weighted_requests]
    return rng.choices(requests, weights)[0]


def _create_moderation_request(image: bytes, text: str) -> Request:
    data_url = f"data:image/jpeg;base64,{base64.b64encode(image).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": data_url}},
        {"type": "text", "text": text},
    ]
    return {"url": "/v1/moderations", "json": {"input": content}}
