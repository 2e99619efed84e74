"""The web page in headless Chromium, against whisper-tiny. Transcripts that it cannot give are scripted."""

import asyncio
import os
import re
import shutil
import wave
from dataclasses import replace
from threading import Event

import pytest
import requests
from local_server import local_server
from playwright.sync_api import expect, sync_playwright
from speech import AUDIO, SAMPLES, TEXTS, encode, silence, wer

from engines.errors import OverloadedError, UnavailableError
from engines.transcript import Segment, Token, Transcript, Word

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
KEY = "a/key+(with)=="
CLIP = SAMPLES / "austen-2.flac"
HOSTILE = "<img src=x onerror=alert(1)>"
INSECURE_HOST = "speech.test"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Needs chromium on PATH, or CHROMIUM.")
expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def server():
    with local_server(KEY, settings={"limits.upload_mb": 4}) as server:
        yield server


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    (heard := tmp_path_factory.mktemp("microphone") / "heard.wav").write_bytes(encode([*AUDIO[1], *silence(0.8)]))
    flags = [
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={heard}",
        "--deny-permission-prompts",
        f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def page(tab, server):
    """With the key given. No test may cause a script error, a breach of the policy, or a call to another server."""
    faults, urls = [], []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: urls.append(request.url),
        "websocket": lambda socket: urls.append(socket.url),
    }
    for listener in listeners.items():
        tab.on(*listener)
    visit(tab, server.url)
    yield tab
    for listener in listeners.items():
        tab.remove_listener(*listener)
    assert faults == []
    assert [url for url in urls if "key" in url or f":{server.url.rpartition(':')[2]}/" not in url] == []


def visit(page, url):
    page.goto(url)
    expect(page.locator("#unlock:visible, #start:visible")).to_be_visible()
    if page.locator("#unlock").is_visible():
        give_key(page, KEY)
        expect(page.locator("#start")).to_be_visible()


def give_key(page, key):
    page.locator("#key").fill(key)
    page.keyboard.press("Enter")


def choose(page, name=CLIP.name, data=None):
    buffer = CLIP.read_bytes() if data is None else data
    page.locator("#file").set_input_files({"name": name, "mimeType": "", "buffer": buffer})


def download(page, what):
    with page.expect_download() as started:
        page.get_by_label(f"Download {what}").click()
    return started.value


def part(start, words, logprob=-0.1):
    """A segment whose words last 0.4 s each."""
    tokens = tuple(Token(0, word.encode(), logprob) for word in words)
    timed = tuple(Word(start + 0.4 * at, start + 0.4 * (at + 1), (token,)) for at, token in enumerate(tokens))
    return Transcript([Segment(start, timed[-1].end, tokens, timed)], timed[-1].end)


@pytest.fixture
def script(server, monkeypatch):
    """The next streams give these parts, raise these errors, and wait for these events. Gives an event for the end."""

    def script(*steps):
        async def stream(*_):
            try:
                for step in steps:
                    if isinstance(step, Exception):
                        raise step
                    while isinstance(step, Event) and not step.is_set():
                        await asyncio.to_thread(step.wait, 0.05)
                    if isinstance(step, Transcript):
                        yield step
            finally:
                ended.set()

        ended = Event()
        monkeypatch.setattr(server, "stream", stream)
        return ended

    return script


def test_only_the_pages_own_files_are_open(server):
    index = requests.get(server.url)
    assert index.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    assert requests.get(f"{server.url}/page/main.js").headers["content-type"].startswith("text/javascript")
    assert requests.get(f"{server.url}/page/__init__.py").status_code == 401
    assert requests.get(f"{server.url}/page/__init__.py", headers={"Authorization": f"Bearer {KEY}"}).status_code == 404


def test_the_key_is_asked_for_once(page):
    page.evaluate("sessionStorage.clear()")
    page.reload()
    give_key(page, "wröng")
    expect(page.get_by_role("alert")).to_have_text("The server did not accept that key.")
    give_key(page, KEY)
    expect(page.locator("#model option")).to_have_text(["whisper-tiny"])
    page.reload()
    expect(page.locator("#start")).to_be_visible()


def test_a_file_is_transcribed_played_and_downloaded(page):
    page.locator("#language").select_option(label="English")
    choose(page)
    text = download(page, "text")
    assert text.suggested_filename == "austen-2.txt"
    assert wer(TEXTS[1], said := text.path().read_text()) < 30
    assert page.locator("#transcript p").inner_text().strip() == said.strip()
    assert re.fullmatch(
        r"1\n00:00:00,\d+ --> 00:00:02,\d+\n" + re.escape(said) + "\n", download(page, "SRT").path().read_text()
    )
    assert download(page, "VTT").path().read_text().startswith("WEBVTT\n\n00:00:00.")
    expect(page.locator("#stages li")).to_contain_text(["queue", "features", "encoder", "decoder"])

    # So slowly that the word is still being played when it is looked for.
    page.locator("#player").evaluate("player => { player.playbackRate = 0; }")
    (words := page.locator(".word")).last.click()
    expect(words.last).to_have_attribute("aria-current", "true")
    assert page.locator("#player").evaluate("player => !player.paused && player.currentTime") > 2
    for key in ("Home", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("[aria-current]")).to_have_text("was")


def test_the_microphone_gives_live_text_and_then_word_times(page):
    page.context.grant_permissions(["microphone"])
    page.get_by_role("button", name="Record").click()
    expect(page.locator("#transcript")).to_contain_text("young man")
    page.get_by_role("button", name="Stop").click()
    assert "-->" in download(page, "SRT").path().read_text()
    expect(page.locator(".word", has_text="young").first).to_be_visible()
    expect(page.locator(".draft")).to_have_count(0)


def test_a_recording_outlives_its_socket_and_a_failed_upload(page, server, monkeypatch):
    monkeypatch.setattr(server, "refusals", [OverloadedError("No room."), UnavailableError("No replica.")])
    page.context.grant_permissions(["microphone"])
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("alert")).to_contain_text("Live text has stopped. No room.")
    expect(page.locator("#name")).not_to_have_text(re.compile(r"Recording( 0:00)?$"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert")).to_contain_text("No replica.")
    with wave.open(str(download(page, "the recording").path())) as saved:
        assert len(saved.readframes(saved.getnframes())) == 2 * saved.getnframes() >= 2 * saved.getframerate()
    page.get_by_role("button", name="Try again").click()
    expect(page.locator("#timing")).to_be_visible()


def test_a_microphone_that_cannot_be_had_is_explained(page, server):
    page.context.clear_permissions()
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("alert")).to_contain_text("The microphone is blocked.")
    visit(page, server.url.replace("127.0.0.1", INSECURE_HOST))
    page.get_by_role("button", name="Record").click()
    expect(page.get_by_role("alert")).to_contain_text("only over HTTPS")


def test_names_and_transcripts_stay_text_in_any_script(page, script):
    lines = [[" <b>a</b>", f" {HOSTILE}"], ["甚", "至", "出", "现。"], [" שלום", " עולם"]]
    script(part(0, lines[0]), part(10, lines[1], logprob=-2), part(20, lines[2]))
    choose(page, f"{HOSTILE}.flac")
    expect(page.locator("#timing")).to_be_visible()
    assert page.locator("#name").inner_text() == f"{HOSTILE}.flac"
    assert page.locator("#transcript p").all_text_contents() == ["".join(words) for words in lines]
    assert page.locator("#transcript .doubtful").all_text_contents() == lines[1]
    assert page.locator("#transcript :dir(rtl).word").all_text_contents() == ["שלום", "עולם"]
    assert page.locator("main img, #transcript b").count() == 0


def test_a_model_is_asked_only_for_what_it_takes(page, server, script, monkeypatch):
    transducer = replace(server.pipeline.abilities, model="some/transducer", options=())
    monkeypatch.setattr(server, "models", server.models | {"transducer": transducer, transducer.model: transducer})
    (said := part(0, [" Yes."])).times.record("joiner", 0.25, batch=3)
    script(said)
    page.reload()
    expect(page.locator("#model option")).to_have_text(["whisper-tiny", "transducer"])
    page.locator("#language").select_option(label="German")
    page.locator("#model").select_option("transducer")
    expect(page.locator("#language")).to_be_hidden()
    choose(page)
    expect(page.locator("#stages li").last).to_have_text("joiner 250 ms batch 3")


def test_errors_are_told_in_words(page, server, script, monkeypatch, tmp_path):
    alert = page.get_by_role("alert")
    choose(page, "notes.txt", b"not audio")
    expect(alert).to_contain_text("audio")
    (large := tmp_path / "large.wav").write_bytes(bytes(5 << 20))
    page.locator("#file").set_input_files(large)
    expect(alert).to_contain_text("over the limit of 4 MB")
    monkeypatch.setattr(server, "refusals", [OverloadedError("The queue is full.", 3)])
    choose(page)
    expect(alert).to_have_text("The server is busy. The queue is full. Try again in 3 s.")
    script(part(0, [" So", " far"]), UnavailableError("No replica."))
    page.get_by_role("button", name="Try again").click()
    expect(alert).to_have_text("No replica.")
    expect(page.locator(".word")).to_have_text(["So", "far"])
    expect(page.locator(".save:visible")).to_have_count(0)
    page.route("**/transcriptions", lambda route: route.fulfill(body=""), times=1)
    choose(page)
    expect(alert).to_contain_text("lost before the transcript was finished")
    page.route("**/transcriptions", lambda route: route.abort(), times=1)
    choose(page)
    expect(alert).to_contain_text("cannot be reached")


def test_a_dropped_file_shows_progress_and_can_be_cancelled(page, script):
    ended = script(part(0, [" One", " two", " three"]), Event())
    drop = """bytes => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(bytes)], "quiet.wav"));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, list(encode(silence(0.1))))
    expect(page.get_by_role("status")).to_contain_text("Transcribing… 0:01")
    expect(page.locator(".word")).to_have_count(3)
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("status")).to_have_text("Cancelled.")
    assert ended.wait(60)
