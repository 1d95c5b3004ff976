"""A real server on loopback, called with OpenAI's client and with plain HTTP."""

import base64
import contextlib
import http.client
import json
import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from helpers import encode_animation, encode_image, requires_python_3_14
from openai.types import ModerationCreateResponse
from PIL import Image, ImageDraw
from servers import KEY, run_server

SECRET = "zebra-crossing-9"
JSON_HEADERS = {"content-type": "application/json"}
# With this prelude, a request of 64 posts takes at least 12 seconds on any machine.
SLOW_SCORER_PRELUDE = """
import time
from unisafe_jax.serving.scorer import Scorer
score_many = Scorer.score_many
def score_slowly(self, items, **options):
    time.sleep(len(items) / 5)
    yield from score_many(self, items, **options)
Scorer.score_many = score_slowly
"""


def build_url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def build_image_part(content):
    return build_url_part(f"data:image/png;base64,{base64.b64encode(content).decode()}")


def encode_large_canvas_gif(side, frame_count):
    """Returns a GIF of about 200 bytes, whose frames each change one pixel of a large canvas."""
    gif = encode_animation([Image.new("L", (1, 1), 30 * index) for index in range(frame_count)])
    return gif[:6] + struct.pack("<HH", side, side) + gif[10:]


def read_metrics(server):
    """Returns the value of each series, by its name with labels."""
    lines = server.http.get("/metrics").text.splitlines()
    samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
    return {name: float(value) for name, _, value in samples}


def start_slow_request(server, post_count):
    """Sends a request, waits until its posts are queued, and returns the open connection."""
    rng = random.Random(0)
    texts = [". ".join(f"a {rng.random():.3f} day" for _ in range(40)) for _ in range(post_count)]
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    connection.request("POST", "/v1/moderations", json.dumps({"input": texts}), JSON_HEADERS)
    while not read_metrics(server)["unisafe_queued_posts"]:
        time.sleep(0.01)
    return connection


@pytest.mark.parametrize("regime", ["both", "image", "text"])
def test_both_endpoints_match_evaluate_and_batch_requests(server, test_posts, evaluated, regime):
    def score_on_both_endpoints(post):
        image_path, text = post
        parts = []
        files = {}
        if image_path:
            files["image"] = image_path.read_bytes()
            parts.append(build_image_part(files["image"]))
        if text:
            parts.append({"type": "text", "text": text})
        (result,) = server.moderate(input=parts).results
        score = server.http.post("/v1/score", data={"text": text}, files=files).json()
        return result.category_scores.hate, score["probability"]

    with ThreadPoolExecutor(8) as executor:
        pairs = list(executor.map(score_on_both_endpoints, test_posts[regime]))
    for probabilities in zip(*pairs, strict=True):
        assert probabilities == pytest.approx(evaluated[regime], abs=0.002)
    metrics = read_metrics(server)
    assert metrics["unisafe_batch_posts_sum"] > metrics["unisafe_batch_posts_count"]


def test_string_and_list_inputs_fill_only_the_hate_field(server):
    (single,) = server.moderate(input="so bright and warm", model="omni-moderation-latest").results
    first, _, empty = server.moderate(input=["so bright and warm", "rain", ""]).results
    assert first.category_scores.hate == pytest.approx(single.category_scores.hate, abs=0.002)
    assert single.flagged == single.categories.hate == (single.unisafe["decision"] != "allow")
    for fields in (single.category_scores, single.category_applied_input_types):
        assert {name for name, value in fields.to_dict().items() if value} == {"hate"}
    assert (empty.flagged, empty.categories.hate) == (True, True)
    assert empty.unisafe["decision"] == "review"


def test_responses_match_the_openai_schema(server, memes):
    images = [(memes / f"img/0000{number}.png").read_bytes() for number in (1, 2)]
    first, second = map(build_image_part, images)
    caption = {"type": "text", "text": "hello"}
    invalid = build_image_part(b"junk")
    results = []
    for entries in ([first, second], [first], [second], [first, caption], [invalid], ["", "a"]):
        body = server.http.post("/v1/moderations", json={"input": entries}).json()
        results += ModerationCreateResponse.model_validate(body, strict=True).results
    assert all(result.categories.hate == result.flagged for result in results)

    combined, *separate = (result.category_scores.hate for result in results[:3])
    assert min(abs(combined - probability) for probability in separate) > 0.01
    score = server.http.post("/v1/score", files=[("image", image) for image in images]).json()
    assert score["probability"] == pytest.approx(combined, abs=0.002)


def test_openapi_document_has_the_actual_error_schema(server):
    document = server.http.get("/openapi.json").json()
    assert "ValidationError" not in json.dumps(document)
    error = server.http.post("/v1/moderations", json={}).json()["error"]
    assert error.keys() == document["components"]["schemas"]["ErrorDetail"]["properties"].keys()


def test_disconnect_drops_queued_posts_and_sigterm_returns_503(meme_run, tmp_path):
    with run_server(meme_run, tmp_path / "log", "--noocr", prelude=SLOW_SCORER_PRELUDE) as server:
        start_slow_request(server, 64).close()
        while read_metrics(server)["unisafe_queued_posts"]:
            time.sleep(0.05)
        assert read_metrics(server)["unisafe_batch_posts_sum"] < 64
        with contextlib.closing(start_slow_request(server, 64)) as connection:
            server.process.terminate()
            assert connection.getresponse().status == 503
        server.process.wait(60)
    assert "Traceback" not in server.log.read_text()


def test_unreadable_upload_falls_back_to_the_text(server):
    form = {"text": "rain again", "id": "007", "explain": "true"}
    score = server.http.post("/v1/score", data=form, files={"image": b"junk"}).json()
    assert (score["id"], score["modalities"], score["unread"]) == ("007", ["text"], ["image"])
    assert score["decision"] != "allow"
    assert score["problem"].startswith("image: not a JPEG")
    assert len(score["explanation"]["words"]) == 2


def test_image_urls_and_paths_are_rejected_without_being_opened(server, memes):
    path = memes / "img/00001.png"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener_url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for url in (listener_url, str(path), path.as_uri()):
            with pytest.raises(openai.BadRequestError, match="never fetches"):
                server.moderate(input=[build_url_part(url)])
            assert "never fetches" in server.http.post("/v1/score", data={"image": url}).text
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_limits_in_health_are_enforced_with_413(server):
    limits = server.http.get("/health").json()["limits"]
    oversized_inputs = [
        ["a"] * (limits["request_posts"] + 1),
        "a" * (limits["text_characters"] + 1),
        [build_image_part(encode_image(Image.new("1", (9000, 9000))))],
        [build_image_part(encode_large_canvas_gif(8000, frame_count=7))],
        [build_image_part(encode_large_canvas_gif(6000, frame_count=1))] * 2,
        [build_image_part(b"a")] * (limits["request_images"] + 1),
        ["雨天湿透难受" * 300] * 10,
    ]
    chunks = (b" " * 1_000_000 for _ in range(limits["request_bytes"] // 1_000_000 + 1))
    requests = [{"json": {"input": entries}} for entries in oversized_inputs]
    requests.append({"content": b" " * (limits["request_bytes"] + 1)})
    requests.append({"content": chunks, "headers": JSON_HEADERS})
    for request in requests:
        response = server.http.post("/v1/moderations", **request)
        assert response.status_code == 413
        assert "past the limit" in response.json()["error"]["message"]


MODERATIONS_PATH = f"/v1/moderations?text={SECRET}"


@pytest.mark.parametrize(
    ("path", "arguments"),
    [
        (MODERATIONS_PATH, {"json": {"input": []}}),
        (MODERATIONS_PATH, {"json": {"input": [SECRET, 5]}}),
        (MODERATIONS_PATH, {"json": {"input": [build_url_part("data:image/png;base64,é!")]}}),
        (MODERATIONS_PATH, {"content": "[" * 99_999, "headers": JSON_HEADERS}),
        (MODERATIONS_PATH, {"json": {"input": "a", "image": SECRET}}),
        ("/v1/score", {"json": {"text": SECRET}}),
        (f"/v1/score?text={SECRET}", {"data": {"id": "a"}}),
        ("/v1/score", {"data": {"text": "a", "caption": SECRET}}),
        ("/v1/score", {"data": {"text": ["a", SECRET]}}),
        ("/v1/score", {"data": {"text": "a", "explain": SECRET}}),
        (
            "/v1/score",
            {"content": SECRET, "headers": {"content-type": "multipart/form-data; boundary=b"}},
        ),
    ],
)
def test_malformed_request_gets_400_and_its_content_is_not_logged(server, path, arguments):
    response = server.http.post(path, **arguments)
    assert response.status_code == 400
    assert SECRET not in response.text + server.log.read_text() + server.http.get("/metrics").text


def test_lone_surrogate_is_scored(server):
    body = '{"input": "cut \\ud83d"}'
    response = server.http.post("/v1/moderations", content=body, headers=JSON_HEADERS)
    assert response.status_code == 200


def test_server_without_a_key_rejects_foreign_host_and_origin_headers(server):
    for headers in ({"host": "example.org"}, {"origin": "https://example.org"}):
        assert server.http.post("/v1/score", data={"text": "a"}, headers=headers).status_code == 403


def test_non_loopback_host_requires_a_key(cli, meme_run, monkeypatch):
    monkeypatch.delenv("UNISAFE_API_KEY", raising=False)
    assert "UNISAFE_API_KEY" in cli("serve", f"--run={meme_run}", "--host=0.0.0.0", fails=True)


def test_key_is_required_for_scores_and_metrics_but_not_health(strict_server):
    assert strict_server.moderate(input="hello").results
    for headers in ({}, {"authorization": "Bearer wrong"}):
        response = strict_server.http.post("/v1/score", data={"text": "a"}, headers=headers)
        assert response.status_code == 401
        assert strict_server.http.get("/metrics", headers=headers).status_code == 401
    assert strict_server.http.get("/health").json()["status"] == "ok"


@requires_python_3_14
def test_server_reads_the_words_in_an_image_by_default(strict_server):
    image = Image.new("RGB", (480, 120), "white")
    ImageDraw.Draw(image).text((20, 40), "soaked and miserable", "black", font_size=36)
    response = strict_server.http.post(
        "/v1/score",
        files={"image": encode_image(image)},
        headers={"authorization": f"Bearer {KEY}"},
    )
    assert response.json()["ocr_text"] == "soaked and miserable"
    assert response.json()["decision"] != "allow"


def test_full_queue_returns_429_and_recovers(strict_server):
    def get_status(request_index):
        body = {"input": [f"{request_index} {index} " + "long words " * 400 for index in range(2)]}
        headers = {"authorization": f"Bearer {KEY}"}
        return strict_server.http.post("/v1/moderations", json=body, headers=headers).status_code

    with ThreadPoolExecutor(16) as executor:
        assert set(executor.map(get_status, range(48))) == {200, 429}
    assert get_status(0) == 200


def test_metrics_report_probabilities_unread_inputs_drift_and_the_model(server):
    before = read_metrics(server)
    for _ in range(20):
        results = server.moderate(input=["today: soaked and miserable"] * 60).results
    server.http.post("/v1/score", data={"text": "hello"}, files={"image": b"broken"})
    after = read_metrics(server)
    increases = {name: value - before.get(name, 0) for name, value in after.items()}
    assert increases["unisafe_probability_count"] == 1201
    assert increases['unisafe_missing_total{modality="image"}'] == 1201
    assert increases['unisafe_unread_total{modality="image"}'] == 1
    assert after["unisafe_score_drift"] > 0.3
    assert 0 <= after["unisafe_estimated_base_rate"] <= 1
    model = results[0].unisafe["model"]
    assert f'unisafe_model_info{{name="{model}"}}' in after
    assert server.http.get("/health").json()["model"].endswith(model)
