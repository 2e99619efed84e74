"""Live transcription through all four deployments, with the official client."""

import asyncio
from base64 import b64encode

import numpy as np
import openai
import pytest
from speech import CLIPS, KEY, encode, reading, run_command, silence, wer
from websockets.exceptions import InvalidStatus

CHUNK = 4800
"""100 ms."""


def test_speech_at_its_natural_pace_gets_deltas_before_the_turn_ends_and_the_files_accuracy(url, client):
    async def speak(connection):
        """The turn is ended by hand, so a slow machine makes the speaker wait instead of failing the test."""
        pcm = encode(np.r_[samples, silence(0.2)], "s16le", rate=24_000)
        for start in range(0, len(pcm), CHUNK):
            await connection.input_audio_buffer.append(audio=b64encode(pcm[start : start + CHUNK]).decode())
            await asyncio.sleep(0.1)
        await several.wait()
        await connection.input_audio_buffer.commit()

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY).realtime.connect(model="parakeet") as live:
            turns = {"type": "server_vad", "silence_duration_ms": 2000}
            await live.session.update(session={"type": "transcription", "audio": {"input": {"turn_detection": turns}}})
            async with asyncio.timeout(300), asyncio.TaskGroup() as tasks:
                tasks.create_task(speak(live))
                async for event in live:
                    assert event.type != "error", event
                    if event.type.endswith("completed"):
                        return event.transcript
                    deltas.extend([event.delta] if event.type.endswith("delta") else [])
                    if len(deltas) >= 3:
                        several.set()
        return None

    (samples, text), deltas, several = reading([0, 2, 3, 4]), [], asyncio.Event()
    as_a_file = client.audio.transcriptions.create(file=encode(samples), model="parakeet").text
    transcript = asyncio.run(converse())
    assert "".join(deltas) == transcript
    assert wer(text, transcript) <= wer(text, as_a_file) + 1


def test_the_key_is_needed(url):
    with (
        pytest.raises(InvalidStatus, match="403"),
        openai.OpenAI(base_url=f"{url}/v1", api_key="no").realtime.connect(),
    ):
        pass


def test_load_measures_live_streams(url, monkeypatch):
    monkeypatch.setenv("RAYSCRIBE_API_KEY", KEY)
    result = run_command("load", CLIPS[4].recording, "--url", url, "--live", 1, "--concurrency", 2)
    assert (result.exit_code, result.stdout.splitlines()[0]) == (0, "2 streams, 2 turns, 0 streams failed")
    refused = run_command("load", CLIPS[4].recording, "--url", url, "--live", 1, "--field", "language=Klingon")
    assert (refused.exit_code, "Klingon" in refused.stderr) == (2, True)
