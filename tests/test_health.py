"""A stage that cannot work says so, and one that met a bad item does not."""

import asyncio
import threading

import pytest
import torch

from engines import health
from engines.decoding.loop import StepLoop
from engines.layouts import Layout
from engines.stages import BatchStage, Output


def stage_of(compute):
    return BatchStage("encoder", compute, Layout((2,)), torch.device("cpu"), torch.ones(2), 4)


def test_a_bad_item_fails_alone_and_a_broken_device_fails_the_stage():
    def compute(items):
        if broken or any(item.isnan().any() for item in items):
            raise RuntimeError("illegal memory access")
        return items

    broken = False
    stage = stage_of(compute)
    results = asyncio.run(stage([torch.ones(2), torch.full([2], torch.nan)]))
    assert [type(result) for result in results] == [Output, RuntimeError]
    stage.health.check()
    broken = True
    assert [type(result) for result in asyncio.run(stage([torch.ones(2)] * 2))] == [RuntimeError] * 2
    with pytest.raises(RuntimeError, match="encoder has failed"):
        stage.health.check()


@pytest.mark.parametrize("kind", ["batch", "step"])
def test_only_a_step_that_is_running_can_be_stuck(kind, monkeypatch):
    class Decoder:
        def add(self, request):
            self.request = request

        def step(self):
            return [(self.request, compute([self.request]))]

    def compute(items):
        entered.set()
        released.wait()
        return items

    async def hang():
        call = asyncio.create_task(stage([torch.ones(2)]) if kind == "batch" else loop(1))
        await asyncio.to_thread(entered.wait)
        check()
        monkeypatch.setattr(health, "STUCK_SECONDS", {"cpu": 0, "cuda": 0})
        with pytest.raises(RuntimeError, match="stuck"):
            check()
        released.set()
        for output in await call:
            if kind == "batch":
                await output.computed

    entered, released = threading.Event(), threading.Event()
    released.set()
    stage, loop = stage_of(compute), StepLoop(Decoder())
    check = stage.health.check if kind == "batch" else loop.check_health
    entered.clear()
    released.clear()
    asyncio.run(hang())
    loop.close()
    check()
