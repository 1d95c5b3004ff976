"""The labelling page, in a real browser against the real command."""

import csv
import json
import shutil

import pytest
from playwright.sync_api import expect
from servers import run_server

import unisafe_jax

CAPTION = "يوم <b>جميل</b>"


@pytest.fixture(scope="module")
def store_path(tmp_path_factory, memes, tiny_clip):
    """An exported store of eight unlabelled posts, next to its table and images."""
    directory = tmp_path_factory.mktemp("label")
    shutil.copytree(memes / "img", directory / "img")
    rows = [
        {"id": f"p{row}", "img": f"img/{row + 1:05}.png", "text": f"{CAPTION} {letter * (row + 1)}"}
        for row, letter in enumerate("abcdefgh")
    ]
    (directory / "posts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    unisafe_jax.export(directory / "posts.jsonl", directory / "store", encoder=tiny_clip)
    return directory / "store"


def start_label_server(store_path, directory, *flags):
    flags = (f"--embeddings={store_path}", f"--labels={directory / 'labels.csv'}", *flags)
    return run_server(None, directory / "log", *flags, command="label")


def read_saved_labels(directory):
    rows = csv.DictReader((directory / "labels.csv").read_text().splitlines())
    return {row["id"]: row["label"] for row in rows}


def get_displayed_id(page):
    return page.locator(".id").first.text_content().split()[0]


def press_and_wait(page, key):
    """Presses `key` and waits for the response. Returns the id that was displayed before."""
    previous_progress = page.text_content("#progress")
    post_id = get_displayed_id(page)
    page.keyboard.press(key)
    expect(page.locator("#progress")).not_to_have_text(previous_progress)
    return post_id


def fetch_thumbnails_by_id(server):
    """Opens a session for each of the eight posts."""
    thumbnails_by_id = {}
    for session_index in range(8):
        body = {"session_id": str(session_index), "action": "show"}
        if post := server.http.post("/actions", json=body).json()["post"]:
            thumbnails_by_id[post["id"]] = post["thumbnails"]
    return thumbnails_by_id


def test_keyboard_labels_can_be_undone_and_persist_after_a_kill(store_path, tmp_path, page):
    with start_label_server(store_path, tmp_path) as server:
        page.goto(server.url)
        image = page.locator(".thumbnails img")
        caption = page.locator(".caption")
        expect(image).to_have_css("filter", "blur(24px)")
        expect(caption).to_contain_text(CAPTION)
        expect(caption).to_have_css("direction", "rtl")
        page.keyboard.press(" ")
        expect(image).to_have_css("filter", "none")
        first_id, second_id, third_id = (press_and_wait(page, key) for key in "yns")
        expect(image).to_have_css("filter", "blur(24px)")
        assert read_saved_labels(tmp_path) == {first_id: "1", second_id: "0", third_id: ""}
        press_and_wait(page, "u")
        assert get_displayed_id(page) == third_id
        assert read_saved_labels(tmp_path) == {first_id: "1", second_id: "0"}
        press_and_wait(page, "y")
        server.process.kill()
        server.process.wait()
        page.keyboard.press("n")
        expect(page.locator("#error")).to_contain_text("was not saved")
    assert read_saved_labels(tmp_path) == {first_id: "1", second_id: "0", third_id: "1"}
    with start_label_server(store_path, tmp_path) as server:
        page.set_viewport_size({"width": 360, "height": 640})
        page.goto(server.url)
        expect(page.locator("#progress")).to_contain_text("3 labelled, 2 of them hateful")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        for button in page.locator("button").all():
            expect(button).to_be_in_viewport(ratio=1)
        fourth_id = get_displayed_id(page)
        page.click("#no")
        expect(page.locator("#progress")).to_contain_text("4 labelled")
        assert read_saved_labels(tmp_path)[fourth_id] == "0"


def test_two_tabs_and_an_editor_never_overwrite_each_other(store_path, tmp_path, page):
    with start_label_server(store_path, tmp_path) as server:
        other_page = page.context.browser.new_page()
        for tab in (page, other_page):
            tab.goto(server.url)
        first_id = press_and_wait(page, "y")
        second_id = press_and_wait(other_page, "n")
        assert read_saved_labels(tmp_path) == {first_id: "1", second_id: "0"}
        third_id = get_displayed_id(page)
        with (tmp_path / "labels.csv").open("a") as file:
            file.write(f"{third_id},0\n")
        page.keyboard.press("y")
        expect(page.locator("#error")).to_contain_text("labelled elsewhere")
        assert read_saved_labels(tmp_path)[third_id] == "0"


def test_only_exported_images_are_served_and_only_to_the_same_origin(store_path, tmp_path):
    moved_directory = shutil.copytree(store_path.parent, tmp_path / "moved")
    shutil.copy(moved_directory / "img/00020.png", moved_directory / "img/00001.png")
    with start_label_server(moved_directory / "store", tmp_path) as server:
        thumbnails_by_id = fetch_thumbnails_by_id(server)
        assert {post_id for post_id, urls in thumbnails_by_id.items() if not urls} == {"p0"}
        assert server.http.get("/img/00002.png").status_code == 404
        for headers in ({"Origin": "http://other.example"}, {"Host": "other.example"}):
            body = {"session_id": "0", "action": "yes", "row": 0}
            assert server.http.post("/actions", json=body, headers=headers).status_code == 403
    shutil.rmtree(moved_directory / "img")
    data_flag = f"--data={store_path.parent / 'posts.jsonl'}"
    with start_label_server(moved_directory / "store", tmp_path, data_flag) as server:
        assert all(fetch_thumbnails_by_id(server).values())
    assert not (tmp_path / "labels.csv").exists()


def test_with_a_run_a_checked_label_is_not_shown_again(meme_store, meme_run, tmp_path, page):
    with start_label_server(meme_store, tmp_path, f"--run={meme_run}") as server:
        page.goto(server.url)
        expect(page.locator(".remark").first).to_contain_text("The predicted probability")
        checked_id = press_and_wait(page, "y")
    assert read_saved_labels(tmp_path) == {checked_id: "1"}
    remaining = unisafe_jax.label(meme_store, tmp_path / "labels.csv", run=meme_run, next=500)
    assert remaining
    assert checked_id not in {record["id"] for record in remaining}
