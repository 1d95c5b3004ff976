"""The service's pages, in a real browser."""

import pytest
from playwright.sync_api import expect
from servers import KEY

PASTE_SCRIPT = """([id, bytes, text]) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([new Uint8Array(bytes)], "pasted.png"));
    if (text) clipboardData.setData("text/plain", text);
    const event = new ClipboardEvent("paste", {clipboardData, bubbles: true});
    document.getElementById(id).dispatchEvent(event);
}"""


@pytest.fixture
def result_page(server, page, memes):
    """The page, showing the result for an image and a caption."""
    page.goto(server.url)
    page.fill("#text", "soaked and miserable")
    page.set_input_files("#file", memes / "img/00002.png")
    expect(page.locator("#modalities")).to_have_text("Read: image and text")
    return page


def test_page_scores_a_dropped_image_in_each_regime(server, page, memes):
    image_path = memes / "img/00002.png"
    caption = "<b>soaked</b> and miserable"
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(server.url)
    page.fill("#text", caption)
    page.evaluate(
        """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "a.png"));
            drop.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        list(image_path.read_bytes()),
    )
    expect(page.locator("#modalities")).to_have_text("Read: image and text")
    files = {"image": image_path.read_bytes()}
    expected = server.http.post("/v1/score", data={"text": caption}, files=files).json()
    percent = float(page.text_content("#probability").removesuffix("%"))
    assert percent == pytest.approx(100 * expected["probability"], abs=0.2)
    assert page.text_content("#decision") == expected["decision"]
    assert "<b>soaked</b>" in page.text_content("#words")
    page.uncheck("#use-text")
    expect(page.locator("#modalities")).to_have_text("Read: image")
    page.check("#use-text")
    page.uncheck("#use-image")
    expect(page.locator("#modalities")).to_have_text("Read: text")

    page.goto(f"{server.url}/docs")
    expect(page.get_by_text("/v1/moderations").first).to_be_visible()
    assert all(url.removeprefix("blob:").startswith(server.url) for url in requested_urls)


def test_editing_the_caption_hides_the_result_and_aborts_the_request(result_page):
    result_page.type("#text", "!")
    expect(result_page.locator("#result")).to_be_hidden()
    result_page.route("**/v1/score", lambda route: None)
    with result_page.expect_request("**/v1/score"):
        result_page.click("button:text-is('Score')")
    with result_page.expect_event("requestfailed"):
        result_page.type("#text", "!")
    expect(result_page.locator("#status")).to_have_text("Press Score.")


def test_new_image_clears_the_caption_and_reset_clears_the_form(result_page, memes):
    result_page.set_input_files("#file", memes / "img/00003.png")
    expect(result_page.locator("#modalities")).to_have_text("Read: image")
    expect(result_page.locator("#text")).to_have_value("")
    result_page.click("#clear")
    for selector in ("#preview", "#result"):
        expect(result_page.locator(selector)).to_be_hidden()
    result_page.fill("#text", "hello")
    result_page.click("button:text-is('Score')")
    expect(result_page.locator("#modalities")).to_have_text("Read: text")


def test_selecting_the_same_file_again_keeps_the_caption(result_page, memes):
    assert result_page.input_value("#file") == ""
    with result_page.expect_request("**/v1/score"):
        result_page.set_input_files("#file", memes / "img/00002.png")
    expect(result_page.locator("#text")).to_have_value("soaked and miserable")


def test_only_an_image_pasted_outside_text_fields_replaces_the_image(result_page, memes):
    image_bytes = list((memes / "img/00003.png").read_bytes())
    for target, text in (("text", "copied words"), ("drop", "copied words"), ("text", "")):
        result_page.evaluate(PASTE_SCRIPT, [target, image_bytes, text])
        expect(result_page.locator("#file-names")).to_have_text("00002.png")
    result_page.evaluate(PASTE_SCRIPT, ["drop", image_bytes, ""])
    expect(result_page.locator("#file-names")).to_have_text("pasted.png")


def test_page_reports_a_missing_or_wrong_key(strict_server, page):
    page.goto(strict_server.url)
    page.fill("#text", "hello")
    for key, selector, expected in (
        ("", "#status", "Enter the API key."),
        ("wrong", "#status", "The API key is wrong."),
        ("ключ", "#status", "The API key is wrong."),
        (f" {KEY} ", "#modalities", "Read: text"),
    ):
        page.fill("#key", key)
        page.click("button:text-is('Score')")
        expect(page.locator(selector)).to_have_text(expected)


def test_result_scrolls_into_a_narrow_viewport(server, page, memes):
    page.set_viewport_size({"width": 320, "height": 568})
    page.goto(server.url)
    page.set_input_files("#file", memes / "img/00002.png")
    expect(page.locator("#decision")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_stalled_request_times_out(server, page):
    page.clock.install()
    page.goto(server.url)
    page.route("**/v1/score", lambda route: None)
    page.fill("#text", "hello")
    page.click("button:text-is('Score')")
    page.clock.fast_forward(31_000)
    expect(page.locator("#status")).to_contain_text("did not respond within 30 seconds")


def test_openapi_page_sends_no_placeholder_caption(server, page, memes):
    page.goto(f"{server.url}/docs")
    page.get_by_text("/v1/score").first.click()
    page.get_by_role("button", name="Try it out").click()
    add_button = page.get_by_role("button", name="Add")
    if add_button.count():
        add_button.click()
    page.set_input_files("input[type=file]", memes / "img/00002.png")
    with page.expect_response("**/v1/score") as response_info:
        page.get_by_role("button", name="Execute").click()
    score = response_info.value.json()
    assert (score["modalities"], score["id"]) == (["image"], None)
