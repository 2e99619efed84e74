"""What the API makes of windows that fail or that hold split characters. The stages are scripted."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from ray.serve.schema import ServeDeploySchema
from speech import encode, reading
from starlette.testclient import TestClient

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


def test_no_shipped_config_cuts_a_long_request_off():
    root = Path(__file__).parent.parent
    for path in (root / "serve_config.yaml", *root.glob("configs/*.yaml")):
        config = ServeDeploySchema.model_validate(read_config(path))
        assert (config.http_options.request_timeout_s, config.http_options.host) == (None, "127.0.0.1")
        assert read_config(path)["controller_options"]["runtime_env"]["env_vars"] == PROXY_ENVIRONMENT
        local_settings(config.applications[0].args)
