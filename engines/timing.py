"""Where a request's time went."""

from collections import defaultdict
from dataclasses import dataclass, field

STAGES = ("queue", "features", "encoder", "decoder")
"""Those of every model. A transducer's times also have "joiner"."""


@dataclass
class StageTimes:
    """Seconds in each stage, summed over windows, and the largest batch that a window was in."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    batch: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))

    def record(self, stage: str, seconds: float, batch: int = 0) -> None:
        self.seconds[stage] += seconds
        self.batch[stage] = max(self.batch[stage], batch)

    def add(self, other: "StageTimes") -> None:
        for stage, seconds in other.seconds.items():
            self.record(stage, seconds, other.batch[stage])

    def count_rest_as_queued(self, elapsed: float) -> None:
        self.record("queue", max(0.0, elapsed - sum(self.seconds.values())))
