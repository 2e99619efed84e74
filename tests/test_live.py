"""The Realtime protocol, turn detection and drafts, with whisper-base in this process."""

import asyncio
import json
from base64 import b64encode
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from speech import AUDIO, TEXTS, encode, music, reading, silence, wer
from starlette.websockets import WebSocketDisconnect

from deployments.admission import Admission
from deployments.api import realtime
from deployments.api.routes import create_api
from engines.audio import RATE
from engines.audio.window import Window
from engines.errors import UnavailableError
from engines.live.detector import Detector, Listener
from engines.live.drafts import Words
from engines.live.turn import Transcriber
from engines.transcript import Segment, Token, Word

EVENT = TypeAdapter(RealtimeServerEvent)
CODECS = {"audio/pcm": ("s16le", 24_000), "audio/pcmu": ("mulaw", 8000), "audio/pcma": ("alaw", 8000)}


class Session:
    def __init__(self, socket):
        self.socket = socket

    def send(self, type, **fields):
        self.socket.send_json({"type": type, **fields})

    def update(self, **input):
        self.send("session.update", session={"type": "transcription", "audio": {"input": input}})
        return self.until("updated", "error")[-1]

    def speak(self, samples, format="audio/pcm", size=4801):
        container, rate = CODECS[format]
        data = encode(samples, container, f"pcm_{container}", rate)
        for start in range(0, len(data), size):
            self.send("input_audio_buffer.append", audio=b64encode(data[start : start + size]).decode())

    def until(self, *kinds, count=1):
        """Events as the official client's types read them, with the last part of the type as `kind`."""
        events = []
        while sum(event.kind in kinds for event in events) < count:
            events.append(event := EVENT.validate_python(self.socket.receive_json()))
            event.kind = event.type.rpartition(".")[2]
        return events


@pytest.fixture
def service(base):
    transcriber, admission = Transcriber(base.transcribe_window, base.abilities), Admission({}, 1, streams=1)
    return SimpleNamespace(
        models={"whisper-1": base.abilities}, admit_stream=admission.stream, transcriber=lambda _: transcriber
    )


@pytest.fixture
def connect(base, service):
    @contextmanager
    def connect(query="?intent=transcription"):
        with client.websocket_connect(f"/v1/realtime{query}") as socket:
            yield Session(socket)

    with TestClient(create_api(service, base.settings, None)) as client:
        yield connect


@pytest.fixture
def session(connect):
    with connect() as session:
        assert session.until("created")[0].session.audio.input.turn_detection.silence_duration_ms == 500
        yield session


def of_kind(events, kind):
    return [event for event in events if event.kind == kind]


@pytest.mark.parametrize("format", CODECS)
def test_turns_are_found_timed_and_transcribed_in_order(session, format):
    session.update(format={"type": format}, transcription={"language": "en"})
    session.speak(np.r_[silence(2), AUDIO[4], silence(2), AUDIO[3], silence(1)], format)
    events = session.until("completed", count=2)
    first, second = of_kind(events, "completed")
    assert wer(f"{TEXTS[4]} {TEXTS[3]}", f"{first.transcript} {second.transcript}") < 15
    for turn, start, clip in ((first, 2, AUDIO[4]), (second, 4 + len(AUDIO[4]) / RATE, AUDIO[3])):
        own = [event for event in events if getattr(event, "item_id", None) == turn.item_id]
        assert "".join(event.delta for event in of_kind(own, "delta")) == turn.transcript
        started, stopped, committed = (event for event in own if event.kind not in ("delta", "completed"))
        assert started.audio_start_ms / 1000 == pytest.approx(start, abs=0.3)
        assert stopped.audio_end_ms / 1000 == pytest.approx(start + len(clip) / RATE + 0.3, abs=0.3)
    assert committed.previous_item_id == first.item_id


@pytest.mark.parametrize("turn_detection", [None, {"type": "server_vad"}])
def test_a_commit_straight_after_the_last_word_keeps_it(session, turn_detection):
    session.send("session.update", session={"include": ["item.input_audio_transcription.logprobs"]})
    session.until("updated")
    session.update(turn_detection=turn_detection)
    session.speak(AUDIO[4][:-4000])
    session.send("input_audio_buffer.commit")
    completed = session.until("completed")[-1]
    assert "himself" in completed.transcript.split()[-1]
    assert "".join(each.token for each in completed.logprobs).strip() == completed.transcript


def test_one_turn_of_many_windows_has_each_word_once(session):
    session.update(turn_detection=None)
    samples, text = reading([0, 1, 2, 3, 4] * 3)
    session.speak(np.r_[samples, silence(6), AUDIO[4]], size=1 << 20)
    session.send("input_audio_buffer.commit")
    assert wer(f"{text} {TEXTS[4]}", session.until("completed")[-1].transcript) < 15


def test_cleared_audio_silence_and_music_give_no_text(session):
    session.update(turn_detection=None)
    session.speak(AUDIO[0][:RATE])
    session.send("input_audio_buffer.clear")
    session.send("input_audio_buffer.commit", event_id="mine")
    cleared, refusal = session.until("error")[-2:]
    assert (cleared.kind, refusal.error.code) == ("cleared", "input_audio_buffer_commit_empty")
    assert refusal.error.event_id == "mine"
    session.speak(np.r_[silence(2), music(4)])
    session.send("input_audio_buffer.commit")
    assert session.until("completed")[-1].transcript == ""


@pytest.mark.parametrize(
    ("input", "named"),
    [
        ({"format": {"type": "audio/opus"}}, "format.type"),
        ({"noise_reduction": {"type": "near_field"}}, "noise_reduction"),
        ({"turn_detection": {"type": "semantic_vad"}}, "turn_detection.type"),
        ({"transcription": {"model": "gpt-transcribe"}}, "model"),
        ({"transcription": {"language": "Klingon"}, "turn_detection": None}, "language"),
        ({"transcription": {"delay": "low"}}, "transcription.delay"),
    ],
)
def test_a_bad_update_is_refused_by_name_and_changes_nothing(session, input, named):
    before = session.update().session
    assert session.update(**input).error.param.endswith(named)
    assert session.update().session == before


def test_bad_messages_get_errors_and_the_session_goes_on(session):
    append = {"type": "input_audio_buffer.append"}
    bad = [[], {}, {"type": "response.create"}, {"type": "session.update"}, append, append | {"audio": "é!"}]
    bad += [{"event_id": "\ud83d"}, {"type": "session.update", "session": {"\ud83d": 1}}]
    for message in ("{", "[" * 100_000, *map(json.dumps, bad)):
        session.socket.send_text(message)
        assert session.until("error")[0].error.type == "invalid_request_error"
    session.socket.send_bytes(b"\xff\x00")
    assert "JSON" in session.until("error")[0].error.message
    assert session.update().kind == "updated"


def test_a_session_past_the_limit_or_for_an_unknown_model_is_told_and_closed(connect):
    def refusal(*query):
        with connect(*query) as session:
            code = session.until("error")[0].error.code
            with pytest.raises(WebSocketDisconnect) as closed:
                session.until("created")
        return code, closed.value.code

    assert refusal("?model=other") == ("model_not_found", 1008)
    with connect() as first:
        first.until("created")
        assert refusal() == ("rate_limit_exceeded", 1013)


def test_a_flood_ends_the_session_after_the_audio_that_was_taken(session, monkeypatch):
    monkeypatch.setattr(realtime, "_MOST_WAITING_BYTES", 300_000)
    session.speak(AUDIO[4], size=1 << 20)
    session.speak(AUDIO[0], size=1 << 20)
    *_, completed, error = session.until("error")
    assert (wer(TEXTS[4], completed.transcript) < 15, error.error.code) == (True, "rate_limit_exceeded")


def test_a_turn_that_fails_says_so_and_the_next_is_transcribed(session, service, base):
    async def unavailable(*_):
        raise UnavailableError("The Encoder has no replica.")

    service.transcriber("").transcribe = unavailable
    session.speak(np.r_[AUDIO[4], silence(1)])
    assert "no replica" in session.until("failed", "completed")[-1].error.message
    service.transcriber("").transcribe = base.transcribe_window
    session.speak(np.r_[AUDIO[4], silence(1)])
    assert wer(TEXTS[4], session.until("failed", "completed")[-1].transcript) < 15


def test_a_failure_ends_a_turn_that_only_a_commit_would(session, service):
    async def unavailable(*_):
        raise UnavailableError("The Encoder has no replica.")

    service.transcriber("").transcribe = unavailable
    session.update(turn_detection=None)
    session.speak(np.r_[AUDIO[4], silence(3)])
    assert [event.kind for event in session.until("failed")] == ["committed", "added", "failed"]


def test_an_idle_session_gives_up_its_place(session, monkeypatch):
    monkeypatch.setattr(realtime, "_IDLE_SECONDS", 0.01)
    session.update()
    assert "No message" in session.until("error")[0].error.message


def test_speech_is_scored_alike_however_it_is_cut_up_and_whoever_else_is_speaking():
    async def scores(samples, size):
        listener = Listener(detector)
        return [score for at in range(0, len(samples), size) async for _, score in listener(samples[at : at + size])]

    async def together():
        return await asyncio.gather(scores(speech, 10**6), scores(speech, 7001), scores(music(5).astype("f"), 3000))

    detector, (speech, _) = Detector(), reading([0, 1])
    whole, cut_up, tune = asyncio.run(together())
    assert cut_up == pytest.approx(whole, abs=1e-4)
    assert np.mean(tune) < 0.2 < 0.7 < np.mean(whole)


def test_a_draft_gives_only_words_that_are_sure_and_never_one_twice():
    def spoken(text, seconds):
        """A word each half second. One with a question mark is doubtful."""
        timed = [
            Word(at / 2, at / 2 + 0.5, (Token(0, f" {word.strip('?')}".encode(), -1.0 * ("?" in word)),))
            for at, word in enumerate(text.split())
        ]
        segment = Segment(0, seconds, tuple(word.tokens[0] for word in timed), tuple(timed))
        return Window(0, silence(seconds), np.zeros(0)), [segment]

    words = Words()
    assert words.from_draft(*spoken("one two tree? four fi", 2.5), False).text == "one two"
    assert words.from_draft(*spoken("won two three? four five six", 3), False).text == ""
    assert words.from_draft(*spoken("won two three? four five six seven", 3.5), False).text == "three four five six"
    assert words.from_final(*spoken("one too three four five six seven", 4)).text == "seven"

    moved = Segment(3, 4, (), (Word(3.3, 3.5, (Token(0, b" seven", 0),)), Word(3.5, 4, (Token(0, b" eight", 0),))))
    assert words.from_final(Window(52_000, silence(1), np.zeros(0)), [moved]).text == "eight", "cut inside a word"
