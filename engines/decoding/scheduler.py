"""Decides which tokens go into each decoder step. Holds no tensors.

A sequence owns one cache slot for each beam. A step is a list of lanes, each one position of one slot.
Prompts ride in the lanes that generating sequences leave free, so there is no separate prefill pass.
"""

from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    prompt_length: int
    width: int = 1
    barrier: int = 0
    """A prompt position whose token the model fills in, so it must wait for the step before it."""
    slots: list[int] = field(default_factory=list)
    fed: int = 0
    """Positions that have been given to a step."""


@dataclass
class Plan[S: Sequence]:
    admitted: list[S]
    slots: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    choosing: dict[S, list[int]] = field(default_factory=dict)
    """For each sequence that gets a new token, the slot that each of its beams continues from."""

    def feed(self, sequence: S, slots: list[int], positions: list[int]) -> None:
        self.slots += slots
        self.positions += positions
        sequence.fed = positions[-1] + 1


class Scheduler[S: Sequence]:
    """First come, first served."""

    def __init__(self, slots: int, lanes: int) -> None:
        assert lanes >= slots, "every slot must be able to advance in every step"
        self._lanes = lanes
        self._free = list(reversed(range(slots)))
        self._waiting: deque[S] = deque()
        self.running: list[S] = []

    def __bool__(self) -> bool:
        return bool(self.running or self._waiting)

    def add(self, sequence: S) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        if sequence.slots:
            self.running.remove(sequence)
            self._free += sequence.slots
        else:
            self._waiting.remove(sequence)

    def plan(self) -> Plan[S]:
        plan = Plan(self._admit())
        spare = self._lanes - sum(sequence.width for sequence in self.running)
        for sequence in self.running:
            fed, width = sequence.fed, sequence.width
            if fed >= sequence.prompt_length:
                plan.feed(sequence, sequence.slots, [fed] * width)
                plan.choosing[sequence] = sequence.slots
                continue
            goal = sequence.barrier if fed < sequence.barrier else sequence.prompt_length
            count = min(goal - fed, width + spare)
            spare -= count - width
            plan.feed(sequence, sequence.slots[:1] * count, list(range(fed, fed + count)))
            if sequence.fed == sequence.prompt_length:
                plan.choosing[sequence] = sequence.slots[:1] * width
        return plan

    def _admit(self) -> list[S]:
        admitted = []
        while self._waiting and self._waiting[0].width <= len(self._free):
            sequence = self._waiting.popleft()
            sequence.slots = [self._free.pop() for _ in range(sequence.width)]
            admitted.append(sequence)
        self.running += admitted
        return admitted
