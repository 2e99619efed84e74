"""The decoder of a family that needs one attempt at each window."""

from dataclasses import dataclass

from torch import Tensor

from engines.decoding.loop import StepLoop
from engines.options import Job
from engines.transcript import Decoded


@dataclass(frozen=True, eq=False)
class Clip:
    states: Tensor
    """(frames, width), on any device."""
    job: Job


class ClipDecoder:
    def __init__(self, loop: StepLoop[Clip, Decoded]) -> None:
        self._loop = loop

    async def __call__(self, states: Tensor, job: Job, more_in: float = 0) -> Decoded:
        return await self._loop(Clip(states, job), more_in)

    def check_health(self) -> None:
        self._loop.check_health()

    def close(self) -> None:
        self._loop.close()
