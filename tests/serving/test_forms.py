"""Multipart and URL-encoded forms, sent to a real server."""

from urllib.parse import quote_plus

import pytest

MULTIPART = {"content-type": "multipart/form-data; boundary=xyz"}
URL_ENCODED = {"content-type": "application/x-www-form-urlencoded"}
CLOSING_BOUNDARY = b"--xyz--"


def build_multipart_body(text, image=None):
    body = b'--xyz\r\nContent-Disposition: form-data; name="text"\r\n\r\n' + text + b"\r\n"
    if image:
        body += b'--xyz\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'
        body += image + b"\r\n"
    return body + CLOSING_BOUNDARY


def send_text_in_each_encoding(server, text):
    requests = [
        (build_multipart_body(text), MULTIPART),
        (b"text=" + quote_plus(text).encode(), URL_ENCODED),
        (b"text=" + text, URL_ENCODED),
    ]
    return [
        server.http.post("/v1/score", content=body, headers=headers) for body, headers in requests
    ]


def test_truncated_multipart_form_is_refused(server, memes):
    body = build_multipart_body(b"so bright and warm", (memes / "img/00001.png").read_bytes())
    for length in (*range(0, 170, 7), len(body) // 2, *range(len(body) - 12, len(body))):
        response = server.http.post("/v1/score", content=body[:length], headers=MULTIPART)
        assert response.status_code == 400, length
    assert "closing boundary" in response.json()["error"]["message"]
    for content in (body, body + b"\r\n", iter([body[:-3], body[-3:]])):
        score = server.http.post("/v1/score", content=content, headers=MULTIPART).json()
        assert score["modalities"] == ["image", "text"]


def test_part_outside_the_boundaries_is_refused(server):
    body = build_multipart_body(b"so bright and warm")
    part = b'Content-Disposition: form-data; name="image"; filename="a.png"\r\n\r\npixels\r\n'
    for content in (part + body, body + b"\r\n--xyz\r\n" + part + CLOSING_BOUNDARY):
        response = server.http.post("/v1/score", content=content, headers=MULTIPART)
        assert response.status_code == 400


@pytest.mark.parametrize(("text", "unread"), [("今天全身湿透了", ["text"]), ("café ☀", None)])
def test_form_encodings_give_equal_results(server, text, unread):
    responses = send_text_in_each_encoding(server, text.encode())
    expected, *scores = (response.json() for response in responses)
    assert expected.get("unread") == unread
    assert scores == [expected, expected]


def test_text_that_is_not_utf8_is_refused(server):
    for response in send_text_in_each_encoding(server, "дождь".encode("cp1251")):
        assert response.status_code == 400
        assert "UTF-8" in response.json()["error"]["message"]


def test_long_numeric_entity_is_scored(server):
    for response in send_text_in_each_encoding(server, "hi ＆＃".encode() + b"9" * 4301)[:2]:
        assert 0 <= response.json()["probability"] <= 1
