"""The NVIDIA backends on a real GPU, against the torch ones. `make test-gpu` runs these."""

import asyncio
from importlib.util import find_spec

import pytest
import torch
from speech import AUDIO, HAS_TENSORRT, upload, wer

from engines import clip
from engines.embedded import Embedded, local_settings
from engines.families import open_family
from engines.options import Options
from engines.runtimes import encoders

pytestmark = pytest.mark.skipif(not (torch.cuda.is_available() and HAS_TENSORRT), reason="needs TensorRT and a GPU")

BASE = {"model": "openai/whisper-base", "decoder.batch_size": 16}
OPTIONS = [{}, {"segment_times": True}, {"beam_size": 5}, {"prompt": "A reading. " * 200}, {"temperature": 0.2}]


@pytest.mark.parametrize(
    "backends",
    [
        {"encoder_backend": "tensorrt"},
        {"decoder_backend": "tensorrt_llm"},
        {"decoder_backend": "tensorrt_llm", "tensor_parallel": 2},
        {"tensor_parallel": 2},
    ],
    ids=str,
)
def test_transcripts_match_torch(exact, backends):
    if "decoder_backend" in backends and not find_spec("tensorrt_llm"):
        pytest.skip("needs TensorRT-LLM")
    if backends.get("tensor_parallel", 1) > torch.cuda.device_count():
        pytest.skip("needs two GPUs")

    async def all_at_once(pipeline):
        """Mixed options in flight together, with one request that leaves."""
        requests = [(audio, options) for audio in AUDIO for options in OPTIONS]
        left, *kept = (
            asyncio.create_task(pipeline.transcribe(upload(audio), Options(**options)))
            for audio, options in [requests[0], *requests]
        )
        await asyncio.wait(kept, return_when=asyncio.FIRST_COMPLETED)
        left.cancel()
        return " ".join(transcript.text for transcript in await asyncio.gather(*kept))

    with Embedded(local_settings(BASE | backends)) as pipeline:
        assert wer(asyncio.run(all_at_once(exact)), asyncio.run(all_at_once(pipeline))) < 3


def test_engines_in_one_process_report_their_own_tensors():
    settings = local_settings(BASE)
    family, marks = open_family(settings), (["conv2", "output"], ["layers.2.fc2", "output"])
    engines = [encoders.runner(family, settings, "tensorrt", names) for names in marks]
    for engine, names in zip(engines, marks, strict=True):
        assert all(found.within(0.02) for found in encoders.compare(family, settings, engine, names, clip.samples()))
