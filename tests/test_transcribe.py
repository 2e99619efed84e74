"""`rayscribe transcribe` on folders and pipes, with the model here and behind the real API."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread

import pytest
import uvicorn
from local_server import MODEL, local_server
from speech import AUDIO, CLIPS, KEY, SAMPLES, encode, run_command

from deployments.api.routes import create_api
from engines.errors import GaveUpError, OverloadedError, UnavailableError
from rayscribe import transcription

ROOT = Path(__file__).parent.parent
SHORT = CLIPS[1].recording


@pytest.fixture(scope="module")
def shared_server():
    with local_server(KEY, settings={"limits.upload_mb": 1}) as service:
        yield service


@pytest.fixture
def server(shared_server, tmp_path, monkeypatch):
    """Commands call it, from a folder that has `in/a.flac`, `in/b.flac` and `in/sub/c.wav`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYSCRIBE_URL", shared_server.url)
    monkeypatch.setenv("RAYSCRIBE_API_KEY", KEY)
    Path("in/sub").mkdir(parents=True)
    shutil.copy(SHORT, "in/a.flac")
    shutil.copy(CLIPS[4].recording, "in/b.flac")
    Path("in/sub/c.wav").write_bytes(encode(AUDIO[1]))
    yield shared_server
    shared_server.refusals.clear()


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(*arguments, **streams):
    command = [sys.executable, "-m", "rayscribe", "transcribe", *arguments]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **streams)


def test_every_format_from_one_pass_here_or_on_a_server(server):
    formats = [f"--format={each}" for each in ("text", "json", "verbose_json", "srt", "vtt")]
    arguments = ("transcribe", "in/a.flac", *formats, "--words", "--model", MODEL)
    server.refusals += [None, GaveUpError("A second request.")]
    assert run_command(*arguments).exit_code == 0
    assert run_command(*arguments, "--url", "", "-o", "local").exit_code == 0
    assert files("transcripts") == files("local")
    written = {name.removeprefix("in/a.flac."): content.decode() for name, content in files("local").items()}
    brief, verbose = json.loads(written["json"]), json.loads(written["verbose.json"])
    assert written["txt"] == f"{verbose['text']}\n"
    assert brief == {"text": verbose["text"], "languages": [{"code": "en"}], "usage": verbose["usage"]}
    assert list(verbose) == ["task", "language", "duration", "text", "segments", "words", "usage"]
    assert ("young man" in written["srt"], written["srt"][:2], written["vtt"][:6]) == (True, "1\n", "WEBVTT")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_a_run_that_is_killed_and_rerun_gives_the_same_files(server, monkeypatch, number, status):
    async def hold_the_second(*request):
        if begun.is_set():
            halfway.set()
            await asyncio.to_thread(ended.wait)
        begun.set()
        async for part in stream(*request):
            yield part

    arguments = ("in", "-f", "text", "-f", "srt", "--concurrency", "1")
    stream, begun, halfway, ended = server.stream, Event(), Event(), Event()
    assert run_command("transcribe", *arguments, "-o", "unbroken").exit_code == 0
    monkeypatch.setattr(server, "stream", hold_the_second)
    with start(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as child:
        while not halfway.wait(0.1):
            assert child.poll() is None
        child.send_signal(number)
    ended.set()
    assert child.returncode == status
    assert sorted(files("transcripts")) == [".rayscribe.jsonl", "in/a.flac.srt", "in/a.flac.txt"]
    assert "2 transcribed, 1 already done, 0 failed" in run_command("transcribe", *arguments).stderr
    assert files("transcripts") == files("unbroken")


def test_standard_input(server):
    with start("-", stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        printed, told = child.communicate(SHORT.read_bytes())
    assert (b"young man" in printed, told) == (True, b"")


def test_bad_files_are_reported_and_the_rest_go_on(server):
    Path("in/b.flac").write_bytes(b"")
    Path("in/sub/c.wav").write_bytes(bytes(8 << 20))
    Path("in/lost.mp3").symlink_to("nowhere")
    Path("in/notes.txt").write_text("Not a recording.")
    shutil.copy(SHORT, os.fsdecode(b'in/z\xff"\n.flac'))
    server.refusals.append(GaveUpError("Replicas kept dying."))
    result = run_command("transcribe", "in", "--concurrency", 1)
    assert result.exit_code == 1
    assert [line for line in result.stderr.splitlines() if not line.startswith("[")] == [
        "error: in/lost.mp3: No such file or directory.",
        "error: in/a.flac: Replicas kept dying.",
        "error: in/b.flac: The file is empty.",
        "error: in/sub/c.wav: The upload is over the limit of 1 MB (limits.upload_mb).",
        "1 transcribed, 0 already done, 4 failed. The transcripts are in transcripts. "
        "Not audio, and passed over: 1 .txt.",
    ]
    assert "young man" in Path(os.fsdecode(b'transcripts/in/z\xff"\n.flac.txt')).read_text()


def test_a_recording_that_changes_under_way_is_not_finished(server, monkeypatch):
    async def append(*request):
        os.truncate("in/a.flac", 1000)
        return await transcribe(*request)

    transcribe = server.transcribe
    monkeypatch.setattr(server, "transcribe", append)
    result = run_command("transcribe", "in/a.flac", "-o", "out")
    assert (result.exit_code, "changed during the run" in result.stderr, files("out")) == (1, True, {})


@pytest.mark.parametrize(
    ("arguments", "key", "cause"),
    [
        (("in",), "wrong", "RAYSCRIBE_API_KEY"),
        (("in", "--url", "127.0.0.1:1"), KEY, "No answer from"),
        (("in", "--url", "127.0.0.1:99999"), KEY, "not a URL"),
        (("in", "--model", "other"), KEY, "is not served"),
        (("in", "--language", "Klingon"), KEY, "Unknown language"),
        (("in", "--words"), KEY, "needs --format verbose_json"),
        (("empty",), KEY, "No recordings"),
    ],
)
def test_a_fault_that_concerns_every_file_is_told_once(server, monkeypatch, arguments, key, cause):
    Path("empty").mkdir()
    monkeypatch.setenv("RAYSCRIBE_API_KEY", key)
    result = run_command("transcribe", *arguments)
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, cause in line, Path("transcripts").exists()) == (2, True, False)


@pytest.mark.parametrize("command", [("transcribe", SHORT), ("eval", SAMPLES, "--limit", 1, "--warmup", 0)])
def test_a_busy_server_is_waited_for(server, command):
    server.refusals += [OverloadedError("Full.", 0), UnavailableError("Starting.", 0)] * 3
    result = run_command(*command)
    assert (result.exit_code, result.stderr.count("Waiting for the server"), server.refusals) == (0, 1, [])
    server.refusals.append(UnavailableError("Starting."))
    assert "Gave up after 0 s" in run_command(*command, "--wait", 0).stderr


def test_a_server_that_restarts_in_the_middle_of_an_answer(server, monkeypatch):
    @contextmanager
    def serving(listener):
        api = create_api(server, server.pipeline.settings, KEY)
        running = uvicorn.Server(uvicorn.Config(api, log_config=None, timeout_graceful_shutdown=0.1))
        (thread := Thread(target=running.run, args=([listener],))).start()
        yield
        running.should_exit = True
        thread.join()

    def restart():
        with serving(listener):
            halfway.wait()
        with serving(socket.create_server(address)):
            ended.wait()

    async def stall_once(*request):
        async for part in stream(*request):
            yield part
            if not halfway.is_set():
                halfway.set()
                await asyncio.Future()

    stream, halfway, ended, listener = server.stream, Event(), Event(), socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    monkeypatch.setattr(server, "stream", stall_once)
    (restarter := Thread(target=restart, daemon=True)).start()
    result = run_command("transcribe", SHORT, "-f", "srt", "--url", f"127.0.0.1:{address[1]}")
    ended.set()
    assert (result.exit_code, result.stdout.count("young man"), halfway.is_set()) == (0, 1, True)
    restarter.join()


@pytest.mark.parametrize(("most_bytes", "at_once"), [(1 << 30, 2), (1, 1)])
def test_recordings_under_way_are_bounded_in_number_and_bytes(server, monkeypatch, most_bytes, at_once):
    async def count(*_):
        seen.append(len(seen) + 1 - len(left))
        while len(seen) < at_once:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        left.append(None)
        raise GaveUpError("Counted.")

    seen, left = [], []
    monkeypatch.setattr(server, "transcribe", count)
    monkeypatch.setattr(transcription, "_MOST_BYTES", most_bytes)
    run_command("transcribe", "in", "--concurrency", 2)
    assert (len(seen), max(seen)) == (3, at_once)


def test_a_ledger_as_it_was_first_released_still_vouches_for_its_outputs(server):
    Path("transcripts/in").mkdir(parents=True)
    shutil.copy(ROOT / "tests/stored/ledger.jsonl", "transcripts/.rayscribe.jsonl")
    Path("transcripts/in/a.flac.txt").write_text("Corrected by the user.")
    assert "2 transcribed, 1 already done, 0 failed" in run_command("transcribe", "in").stderr
    assert Path("transcripts/in/a.flac.txt").read_text() == "Corrected by the user."
