"""Both pages in a real browser, with text that must stay text."""

import base64
import io
import json
import os
import shutil
from pathlib import Path

import made
import pytest
import requests
from playwright.sync_api import expect, sync_playwright
from support import command, extract, start, train

import vqa
from vqa.app import report, serve

NASTY = "<script>document.title='run'</script> [red]x[/red] $x$ \x1b[2J"


@pytest.fixture(scope="module")
def nasty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nasty")
    rows = [
        (file.name, NASTY, NASTY if n % 8 else "else", "<b>")
        for n, file in enumerate(made.pictures(folder / "in", 40))
    ]
    made.table(folder / "in/q.csv", rows, ("image", "question", "answer", "answer_type"))
    extract(folder / "in", folder / "s")
    return [
        train(folder / "s", folder / name, epochs=6, fusion=fusion)["run"]
        for name, fusion in [("$\\x$", "mlb"), ("[red]<i>", "mutan")]
    ]


@pytest.fixture
def page():
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=["--disable-quic"]).new_page()
        seen, errors = [], []
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", errors.append)
        yield page
        assert not errors
        assert all(url.startswith(("file:", "data:", "blob:", "http://127.0.0.1:")) for url in seen)


def test_the_report_shows_differing_settings_curves_and_a_gallery(nasty, page):
    printed = command("report", *nasty).stdout
    assert "[red]<i>" in printed
    page.goto(Path("report.html").absolute().as_uri())
    assert page.title() == "vqa report"
    assert page.locator("table").first.locator("th").all_inner_texts()[:3] == ["Run", "fusion", "Split"]
    assert "<script>" in page.locator("figcaption").first.inner_text()
    assert page.locator("script, i").count() == 0
    assert page.evaluate(
        "document.images.length > 4 && [...document.images].every(image => image.naturalWidth)"
    )
    assert (
        "$\\x$" in base64.b64decode(page.locator("img").first.get_attribute("src").partition(",")[2]).decode()
    )


def test_the_report_survives_a_lost_store_and_spares_other_files(own_store):
    trained = train(own_store, "run", "vqa2")
    shutil.rmtree(own_store)
    assert vqa.report("run")["runs"][0]["accuracy"] == trained["accuracy"]
    Path("mine.html").write_text("<p>mine")
    with pytest.raises(vqa.VqaError, match="not a vqa report"):
        vqa.report("run", "mine.html")


def test_the_interval_is_wilsons():
    cell = report.interval([1] * 8 + [0] * 2)
    assert (cell["low"], cell["high"]) == pytest.approx((49.02, 94.33), abs=0.01)


def test_the_served_page_answers_about_a_chosen_picture(nasty, page, photo):
    server = start("serve", nasty[0], "--port=0", "--json")
    try:
        url = json.loads(server.stdout.readline())["url"]
        assert url.startswith("http://127.0.0.1:")
        page.goto(url)
        page.fill("#question", NASTY)
        page.click("button")
        expect(page.locator("#error")).to_have_text("Choose a picture first.")
        page.set_input_files("#file", photo)
        page.click("button")
        expect(page.locator(".answer", has_text="<script>")).to_have_count(1, timeout=30_000)
        expect(page.locator("#attention img")).to_be_visible()
        assert page.title() != "run"
        assert requests.get(url, headers={"Host": "elsewhere.example"}).status_code == 400
    finally:
        server.kill()
        server.communicate()


def test_uploads_are_limited_and_must_be_pictures(run):
    client = serve.create_app(vqa.load_run(run)).test_client()

    def post(content):
        return client.post("/ask", data={"question": "q", "image": (io.BytesIO(content), "a.png")})

    assert post(bytes(serve.MOST_UPLOAD_BYTES + 1)).status_code == 413
    assert "Cannot read the picture" in post(b"text").json["error"]


def test_the_terminal_shows_markup_and_control_codes_as_text(nasty, photo):
    printed = command("predict", nasty[0], photo, NASTY, env=os.environ | {"COLUMNS": "200"}).stdout
    assert printed.count("[red]x[/red] $x$ \\x1b[2J") == 2
