"""When a CPU's decoder is told that more windows are worth waiting for."""

import asyncio
import time

import pytest
import torch
from speech import AUDIO, upload

from engines.embedded import Batcher
from engines.layouts import Layout
from engines.options import Job, Options
from engines.stages import BatchStage


@pytest.mark.parametrize(("patient", "windows", "waits"), [(True, 6, True), (False, 6, False), (True, 3, False)])
def test_only_behind_a_long_queue_and_never_after_the_last_window(patient, windows, waits):
    def compute(items):
        time.sleep(0.01)
        return items

    async def window():
        await encoder(torch.ones(2))
        told.append(encoder.busy_for(Job(Options(patient=patient), 30, 30, False, 0)) > 0)

    async def recording():
        await asyncio.gather(*(window() for _ in range(windows)))

    told, encoder = [], Batcher(BatchStage("encoder", compute, Layout((2,)), torch.device("cpu"), torch.ones(2), 2))
    asyncio.run(recording())
    assert (told[0], told[-1]) == (waits, False)


def test_a_whole_request_is_patient_and_a_stream_is_not(base, monkeypatch):
    def spy(samples, job):
        seen.append(job.options.patient)
        return base.run_stages(samples, job)

    async def both():
        await base.transcribe(upload(AUDIO[1]), Options())
        async for _ in base.stream(upload(AUDIO[1]), Options()):
            pass

    seen = []
    monkeypatch.setattr(base, "_stages", spy)
    asyncio.run(both())
    assert seen == [True, False]
