"""Tells whether a stage's thread can still do its work."""

import time

import torch

STUCK_SECONDS = {"cuda": 60, "cpu": 600}
"""No batch or step takes this long, even one that has to compile a kernel."""


class Health:
    def __init__(self, name: str) -> None:
        self._name = name
        self.failure: BaseException | None = None
        """An error that the stage does not get over, as after any fault on a GPU."""
        self.busy_since: float | None = None
        """When the batch or step that is running began, by `time.perf_counter`."""

    def check(self) -> None:
        if self.failure:
            raise RuntimeError(f"The {self._name} has failed") from self.failure
        limit = STUCK_SECONDS["cuda" if torch.cuda.is_initialized() else "cpu"]
        if (since := self.busy_since) and time.perf_counter() - since > limit:
            raise RuntimeError(f"The {self._name} has been stuck in one step for over {limit} s")
