"""The four deployments on a real Ray cluster, through the official client."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.request import urlopen

import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose, transcription_create_params
from speech import AUDIO, CLIPS, KEY, TEXTS, encode, reading, run_command, silence, transcribe, wer

from benchmarks.parakeet import MODEL
from engines.embedded import Embedded, local_settings

SHORT = encode(AUDIO[1])
LONG, LONG_TEXT = reading([0, 1, 2, 3, 4, 2, 0, 4, 1, 3, 0, 2, 1])


@pytest.fixture(scope="module")
def ask(client):
    return lambda file=SHORT, **fields: client.audio.transcriptions.create(
        file=file, **{"model": "whisper-1", **fields}
    )


def batch_sizes(client, file):
    timing = client.audio.transcriptions.with_raw_response.create(file=file, model="whisper-1").headers["server-timing"]
    assert re.findall(r"(\w+);dur=[\d.]+", timing) == ["queue", "features", "encoder", "decoder"]
    return [int(size) for size in re.findall(r"batch (\d+)", timing)]


def test_json_and_text(ask):
    result = ask(encode(AUDIO[0]))
    Transcription.model_validate(result.model_dump())
    assert wer(TEXTS[0], result.text) < 20
    assert (result.usage.seconds, result.languages[0].code) == (7.1, "en")
    assert ask(encode(AUDIO[0]), response_format="text") == f"{result.text}\n"


def test_verbose_json(ask):
    result = ask(response_format="verbose_json", timestamp_granularities=["word", "segment"], language="en-GB")
    TranscriptionVerbose.model_validate(result.model_dump())
    assert (result.language, result.duration) == ("english", 2.99)
    assert " ".join(word.word for word in result.words) == result.text
    assert all(0 < word.probability <= 1 for word in result.words)
    assert ask(response_format="verbose_json").words is None


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitles_keep_every_word_of_a_long_file(ask, format):
    subtitles = ask(encode(LONG), response_format=format)
    assert wer(LONG_TEXT, re.sub(r"(?m)^(WEBVTT|\d+|.* --> .*)$", "", subtitles)) < 25


def test_silence_is_a_valid_empty_answer_in_every_format(ask):
    file = encode(silence(5))
    assert ask(file).text == ""
    assert TranscriptionVerbose.model_validate(ask(file, response_format="verbose_json").model_dump()).segments == []
    assert [ask(file, response_format=format) for format in ("text", "srt", "vtt")] == ["\n", "", "WEBVTT\n\n"]
    assert [(event.type, event.text) for event in ask(file, stream=True)] == [("transcript.text.done", "")]


def test_a_stream_adds_up_to_the_whole(ask):
    *deltas, done = ask(encode(LONG), stream=True, include=["logprobs"])
    assert len(deltas) >= 3
    assert "".join(event.delta for event in deltas) == done.text == ask(encode(LONG)).text
    assert bytes(byte for token in done.logprobs for byte in token.bytes).decode().strip() == done.text


def test_translation(client):
    assert "young man" in client.audio.translations.with_raw_response.create(file=SHORT, model="whisper-1").text


def test_options_are_honoured(ask):
    two = encode(np.concatenate([AUDIO[1], silence(1.5), AUDIO[4]]))
    vad = {"type": "server_vad", "silence_duration_ms": 1000, "prefix_padding_ms": 200}
    for strategy, windows in (("auto", 1), (vad, 2)):
        segments = ask(two, response_format="verbose_json", chunking_strategy=strategy).segments
        assert len({segment.seek for segment in segments}) == windows
    assert ask(languages=["de", "en"]).languages[0].code == "en"
    assert ask(temperature=0.3, response_format="verbose_json").segments[0].temperature >= 0.3
    scores = [
        [token.logprob for token in ask(include=["logprobs"], **fields).logprobs]
        for fields in ({}, {"prompt": "Hi."}, {"keywords": ["Austen"]})
    ]
    assert scores[0] != scores[1] != scores[2] != scores[0]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b"not audio"}, "file"),
        ({"file": b"not audio", "stream": True}, "file"),
        ({"language": "klingon"}, "language"),
        ({"language": "yue"}, "language"),
        ({"language": "en", "languages": ["de"]}, "languages"),
        ({"temperature": 2}, "temperature"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"known_speaker_names": ["agent"]}, "known_speaker_names"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"], "response_format": "srt"}, "include"),
        ({"stream": True, "response_format": "vtt"}, "stream"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 7}}, "chunking_strategy"),
        ({"extra_body": {"beam_size": 5}, "temperature": 0.5}, "beam_size"),
        ({"extra_body": {"best_of": 5}}, "best_of"),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(ask, fields, param):
    with pytest.raises(openai.BadRequestError) as error:
        ask(**fields)
    assert error.value.param == param
    assert "server-timing" in error.value.response.headers


def test_models(client, ask):
    models = {model.id: model for model in client.models.list()}
    assert set(models) == {
        "openai/whisper-tiny",
        "whisper-1",
        MODEL,
        "parakeet",
        models["paraformer"].root,
        "paraformer",
    }
    assert (models["paraformer"].languages, models["paraformer"].options) == (["zh", "en"], ["language"])
    assert (len(models["parakeet"].languages), models["parakeet"].tasks) == (25, ["transcribe"])
    assert (len(models["whisper-1"].languages), models["whisper-1"].tasks) == (99, ["transcribe", "translate"])
    assert client.models.retrieve("openai/whisper-tiny").id == "openai/whisper-tiny"
    with pytest.raises(openai.NotFoundError) as error:
        ask(model="other")
    assert error.value.code == "model_not_found"


def test_one_service_answers_for_three_families_and_wakes_those_that_are_scaled_to_zero(ask, client):
    with pytest.raises(openai.BadRequestError, match=r"parakeet-tdt.* does not take prompt"):
        ask(model="parakeet", prompt="Dashwood")
    with ThreadPoolExecutor() as pool:
        whisper, parakeet, paraformer = pool.map(lambda name: ask(model=name), ("whisper-1", "parakeet", "paraformer"))
    assert "young man" in whisper.text
    assert wer(TEXTS[1], parakeet.text) == 0
    with Embedded(local_settings({"model": client.models.retrieve("paraformer").root, "device": "cpu"})) as seeded:
        assert paraformer.text == transcribe(seeded, SHORT).text != ""
    timing = client.audio.transcriptions.with_raw_response.create(file=SHORT, model=MODEL).headers["server-timing"]
    assert re.findall(r"(\w+);dur", timing) == ["queue", "features", "encoder", "decoder", "joiner"]


def test_the_openapi_page_has_every_field_of_the_client(url):
    operation = json.load(urlopen(f"{url}/openapi.json"))["paths"]["/v1/audio/transcriptions"]["post"]
    fields = operation["requestBody"]["content"]["multipart/form-data"]["schema"]["properties"]
    typed = transcription_create_params.TranscriptionCreateParamsStreaming.__annotations__
    assert {name for name in typed if "speaker" not in name} <= fields.keys()
    assert all(field["description"] for field in fields.values())


@pytest.mark.parametrize(("key", "status"), [(KEY, 413), ("wrong", 401)])
def test_the_key_and_the_size_are_checked_before_the_body(url, key, status):
    connection = HTTPConnection(url.removeprefix("http://"), timeout=60)
    headers = {
        "Content-Length": str(2**30),
        "Content-Type": "multipart/form-data; boundary=x",
        "Authorization": f"Bearer {key}",
    }
    connection.request("POST", "/v1/audio/transcriptions", headers=headers)
    assert connection.getresponse().status == status
    connection.close()


def test_too_long(ask):
    with pytest.raises(openai.APIStatusError, match="1 hours") as error:
        ask(encode(silence(3700), "flac", "flac", 8000))
    assert error.value.status_code == 413


def test_batches_fill_under_load_and_bad_files_spoil_none(client):
    def send(file):
        try:
            return batch_sizes(client, file)
        except openai.BadRequestError:
            return None

    assert send(SHORT) == [1, 1, 1]
    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(send, [SHORT, SHORT, SHORT, b"junk"] * 8))
    assert [result is None for result in results] == [False, False, False, True] * 8
    features, encoder, decoder = np.max([result for result in results if result], axis=0)
    assert features > 1
    assert encoder >= 4
    assert decoder >= 4


@pytest.mark.parametrize("enclosed", [False, True])
def test_a_long_file_lets_a_short_one_by_and_stops_when_its_client_leaves(client, ask, enclosed):
    file = encode(np.tile(LONG, 11), "ogg", "libopus", bit_rate=9000) if enclosed else encode(np.tile(LONG, 20))
    assert (len(file) < 1_000_000) == enclosed
    with ask(file, stream=True) as stream:
        next(stream)
        assert "young man" in ask().text
        assert max(batch_sizes(client, SHORT) + batch_sizes(client, SHORT)) > 1, "the long file was still under way"
    ask()
    assert [batch_sizes(client, SHORT) for _ in range(5)][-3:] == [[1, 1, 1]] * 3


def test_the_command_line_as_a_client(url, monkeypatch):
    monkeypatch.setenv("RAYSCRIBE_API_KEY", KEY)
    command = [sys.executable, "-m", "rayscribe", "transcribe", CLIPS[1].recording, "--url", url, "--format", "srt"]
    assert re.fullmatch(r"1\n.* --> .*\n.*young man\.\n\n", subprocess.check_output(command, text=True))


@pytest.mark.parametrize("how", [("--concurrency", 3), ("--rate", 20, "--field", "stream=true")], ids=str)
def test_load(url, monkeypatch, how):
    monkeypatch.setenv("RAYSCRIBE_API_KEY", KEY)
    result = run_command("load", CLIPS[1].recording, "--url", url, "--requests", 6, *how)
    assert (result.exit_code, "6 answered, 0 failed" in result.stdout) == (0, True)
    shares = {stage: int(share) for stage, share in re.findall(r"(\w+) (\d+)%", result.stdout)}
    assert list(shares) == ["queue", "features", "encoder", "decoder", "transfer"]
    assert shares["encoder"] > 0
    assert sum(shares.values()) == pytest.approx(100, abs=3)
    assert ("x real time" in result.stdout) == ("--field" not in how)


def test_load_counts_failures_and_names_their_cause(url, monkeypatch):
    assert "401 Send the server's API key" in run_command("load", CLIPS[1].recording, "--url", url).stderr
    monkeypatch.setenv("RAYSCRIBE_API_KEY", KEY)
    result = run_command("load", CLIPS[1].recording, __file__, "--url", url, "--requests", 4)
    assert result.exit_code == 1
    assert re.search(r"(?s)2 answered, 2 failed.*2 times: 400 The file could not be read", result.stdout)
