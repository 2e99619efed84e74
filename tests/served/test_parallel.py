"""Tensor parallelism with real MPI ranks. With fewer than two GPUs they run on the CPU."""

import os
import signal
import time
from contextlib import suppress

import openai
import psutil
import pytest
import torch
from speech import AUDIO, encode, transcribe

from deployments.launch import serving_settings
from engines.embedded import Embedded, local_settings
from engines.errors import ConfigError
from engines.families import open_family
from served.processes import tree

ONE = {
    "model": "openai/whisper-tiny",
    "device": "cuda" if torch.cuda.device_count() > 2 else "cpu",
    "precision": "fp32",
}
TWO = ONE | {"tensor_parallel": 2}


def ranks(server):
    found = []
    for process in tree(server.process.pid):
        with suppress(psutil.Error):
            found += [process] * (process.cmdline()[1:3] == ["-m", "engines.parallel.rank"])
    return found


def eventually(condition):
    deadline = time.monotonic() + 240
    while time.monotonic() < deadline:
        with suppress(openai.InternalServerError):
            if result := condition():
                return result
        time.sleep(0.5)
    pytest.fail("it never happened")


def gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


def test_two_ranks_serve_the_tokens_of_one_and_survive_deaths():
    def ask(clip, beam_size=1):
        fields = {
            "response_format": "verbose_json",
            "timestamp_granularities": ["word"],
            "extra_body": {"beam_size": beam_size},
        }
        result = client.audio.transcriptions.create(file=encode(clip), model="whisper-1", **fields)
        return [token for segment in result.segments for token in segment.tokens], [word.start for word in result.words]

    cases = [(AUDIO[1], 1), (AUDIO[0], 1), (AUDIO[4], 3)]
    with Embedded(local_settings(ONE)) as one:
        transcripts = [transcribe(one, clip, segment_times=True, beam_size=beams) for clip, beams in cases]
    expected = [
        ([token.id for token in t.tokens], pytest.approx([word.start for word in t.words], abs=0.021))
        for t in transcripts
    ]

    with serving_settings(TWO, None) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        assert [ask(*case) for case in cases] == expected

        group = ranks(server)
        os.kill(group[1].pid, signal.SIGKILL)
        eventually(lambda: gone(group) and len(ranks(server)) == 2)
        assert eventually(lambda: ask(*cases[0])) == expected[0]

        group = ranks(server)
        replica = next(parent for parent in group[0].parents() if "Decoder" in " ".join(parent.cmdline()))
        os.kill(replica.pid, signal.SIGKILL)
        eventually(lambda: gone(group))
        assert eventually(lambda: ask(*cases[0])) == expected[0]
        group = ranks(server)
    eventually(lambda: gone(group))


def test_ranks_must_divide_the_heads():
    with pytest.raises(ConfigError, match=r"4 does not divide the 6 attention heads .* 1, 2, 3, 6"):
        open_family(local_settings(ONE | {"tensor_parallel": 4}))
