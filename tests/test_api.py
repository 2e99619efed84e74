"""What the API makes of windows that fail or that hold split characters. The stages are scripted."""

import json
import logging
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from ray.serve.schema import ServeDeploySchema
from speech import encode, reading
from starlette.testclient import TestClient
from starlette.websockets import WebSocket, WebSocketDisconnect

from deployments.api.routes import create_api
from deployments.config import read_config
from deployments.hops import PROXY_ENVIRONMENT
from engines.embedded import local_settings
from engines.errors import GaveUpError, OverloadedError, UnavailableError
from engines.families import open_family
from engines.pipeline import Pipeline
from engines.transcript import Decoded, Segment, Token
from engines.words import timed_words

FILE = encode(reading([0, 1, 2, 3, 4] * 3)[0])
TEXT = "甚至出现交易几乎停滞的情况。" * 3


class Service:
    def __init__(self, stages, refusal):
        self.settings = local_settings({"model": "openai/whisper-tiny"})
        family = open_family(self.settings)
        self.models = {"whisper-1": family.abilities}
        self._pipeline, self._refusal, self._admitted = Pipeline(family, self.settings, stages), refusal, False

    @contextmanager
    def admit(self, nbytes):
        if self._refusal:
            raise self._refusal
        self._admitted = nbytes > len(FILE)
        yield lambda _: None
        self._admitted = False

    async def transcribe(self, _, upload, options):
        return await self._pipeline.transcribe(upload, options)

    async def stream(self, _, upload, options):
        async for part in self._pipeline.stream(upload, options):
            assert self._admitted
            yield part


def post(fails_at=None, refusal=None, **fields):
    async def stages(samples, job):
        windows.append(job)
        if len(windows) == fails_at:
            raise TimeoutError
        tokens = tuple(Token(byte, bytes([byte]), -0.1) for byte in TEXT.encode())
        return Decoded(
            [
                Segment(
                    0,
                    job.seconds,
                    tokens,
                    timed_words(tokens, *sliding_window_view(np.linspace(0, job.seconds, len(tokens) + 1), 2).T),
                    language="zh",
                )
            ]
        )

    windows, service = [], Service(stages, refusal)
    api = create_api(service, service.settings, None)
    return TestClient(api, raise_server_exceptions=False).post(
        "/v1/audio/transcriptions", files={"file": FILE}, data=fields
    )


def events(response):
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n")[:-1]]


def test_deltas_and_words_hold_whole_characters():
    *deltas, done = events(post(stream="true"))
    assert [event["delta"] for event in deltas] == [TEXT] * len(deltas) != []
    words = post(response_format="verbose_json", **{"timestamp_granularities[]": "word"}).json()["words"]
    assert "".join(word["word"] for word in words) == done["text"]
    assert words[0]["word"] == "甚"


EVERYTHING = {"response_format": "verbose_json", "timestamp_granularities[]": "word", "include[]": "subtitles"}


def test_one_request_gives_every_format():
    body = post(**EVERYTHING).json()
    assert (body["srt"], body["vtt"]) == (post(response_format="srt").text, post(response_format="vtt").text)
    assert not {"srt", "vtt", "words"} & set(post(response_format="verbose_json").json())


def test_a_verbose_stream_adds_up_to_the_whole_body():
    *deltas, done = events(post(stream="true", **EVERYTHING))
    assert [time["stage"] for time in done.pop("timing")] == ["queue", "features", "encoder", "decoder"]
    assert done == post(**EVERYTHING).json() | {"type": "transcript.text.done"}
    assert "".join(event["delta"] for event in deltas) == done["text"]
    for key in ("segments", "words"):
        assert [each for event in deltas for each in event[key]] == done[key]
    progress = [event["until"] for event in deltas]
    assert progress == sorted(progress)
    assert 0 < progress[0] < progress[-1] == done["duration"]


@pytest.mark.parametrize(("format", "include"), [("json", "subtitles"), ("verbose_json", "logprobs")])
def test_what_a_format_cannot_include_is_refused(format, include):
    response = post(response_format=format, **{"include[]": include})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "include")


@pytest.mark.parametrize("format", ["json", "srt"])
def test_a_window_that_times_out_is_an_error_and_never_a_shorter_transcript(format):
    response = post(fails_at=2, response_format=format)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


def test_a_stream_that_fails_ends_with_an_error_and_no_done():
    first, last = events(post(fails_at=2, stream="true"))
    assert (first["delta"], last["error"]["type"]) == (TEXT, "server_error")


@pytest.mark.parametrize(
    ("refusal", "status", "code", "header"),
    [
        (OverloadedError("Why.", 3), 429, "rate_limit_exceeded", ("retry-after", "3")),
        (UnavailableError("Why.", 9), 503, "service_unavailable", ("retry-after", "9")),
        (GaveUpError("Why."), 500, "retries_exhausted", ("x-should-retry", "false")),
    ],
)
def test_a_refusal_says_whether_to_come_back(refusal, status, code, header):
    response = post(refusal=refusal)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["message"]) == (status, code, "Why.")
    assert header in response.headers.items()


@pytest.mark.parametrize(
    ("how", "line"),
    [
        ({}, "200 in"),
        ({"stream": "true"}, "200 in"),
        ({"fails_at": 2}, "500 in"),
        ({"fails_at": 2, "stream": "true"}, "500 in"),
        ({"refusal": OverloadedError("Why.")}, "429 in"),
    ],
    ids=str,
)
def test_the_log_says_how_a_request_ended_and_not_what_it_held(caplog, monkeypatch, how, line):
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "ray.serve"):
        post(prompt="confidential", **how)
    assert {message[:6] for message in caplog.messages if " ms: " in message} == {line}
    assert TEXT[:4] not in caplog.text
    assert "confidential" not in caplog.text


@pytest.mark.parametrize(
    "strategy",
    ["[" * 100_000, '{"\\ud800": 1}', '{"type": "\\ud800"}', '"\\ud800"', "9" * 5000, "NaN"],
    ids=lambda s: s[:20],
)
def test_odd_json_is_refused_by_name(strategy):
    response = post(chunking_strategy=strategy)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "chunking_strategy")


@pytest.fixture(scope="module")
def guarded():
    """With a route that knows nothing of the key."""

    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_json(websocket.scope["subprotocols"])

    service = Service(None, None)
    api = create_api(service, service.settings, "key\n")
    api.add_api_websocket_route("/socket", socket)
    return TestClient(api)


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer ke", "Bearer key2", "Basic key", "key", b"Bearer \xff"])
def test_a_wrong_key_is_refused(guarded, header):
    response = guarded.get("/v1/models", headers={"Authorization": header})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_only_the_listed_paths_are_open(guarded):
    assert guarded.get("/v1/models", headers={"Authorization": "bearer key"}).status_code == 200
    for method, path in (("POST", "/health"), ("GET", "/health/x"), ("GET", "/v1/models/health"), ("GET", "/docs/")):
        assert guarded.request(method, path).status_code == 401
    assert TestClient(guarded.app, root_path="/speech").get("/speech/health").status_code == 200
    assert guarded.get("/openapi.json").json()["paths"]["/v1/models"]["get"]["security"]


def test_a_websocket_takes_the_key_as_a_header_or_a_subprotocol(guarded):
    for how in ({"headers": {"Authorization": "Bearer key"}}, {"subprotocols": ["openai-insecure-api-key.key"]}):
        with guarded.websocket_connect("/socket", **how) as socket:
            assert socket.receive_json() == []
    for protocols in ([], ["realtime", "openai-insecure-api-key.other"], ["openai-insecure-api-key."]):
        with pytest.raises(WebSocketDisconnect) as refusal, guarded.websocket_connect("/socket", protocols):
            pass
        assert refusal.value.code == 1008


def test_no_shipped_config_cuts_a_long_request_off():
    root = Path(__file__).parent.parent
    for path in (root / "serve_config.yaml", *root.glob("configs/*.yaml")):
        config = ServeDeploySchema.model_validate(read_config(path))
        assert (config.http_options.request_timeout_s, config.http_options.host) == (None, "127.0.0.1")
        assert read_config(path)["controller_options"]["runtime_env"]["env_vars"] == PROXY_ENVIRONMENT
        local_settings(config.applications[0].args)
