"""Waiting in turn, and measuring how much waits."""

import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


class Turns:
    """A semaphore that goes round the owners that wait, so one with many waiters holds up no other."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._waiting: OrderedDict[Hashable, deque[asyncio.Future[None]]] = OrderedDict()

    async def acquire(self, owner: Hashable) -> None:
        if self._free:
            self._free -= 1
            return
        self._waiting.setdefault(owner, deque()).append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def release(self) -> None:
        while self._waiting:
            owner, turns = self._waiting.popitem(last=False)
            turn = turns.popleft()
            if turns:
                self._waiting[owner] = turns
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1


class Backlog:
    """The work that a stage has yet to do. Its mean is exact, where samples would miss requests of a few ms."""

    def __init__(self) -> None:
        self.size = self._area = 0.0
        self._changed = self._asked = time.perf_counter()

    @contextmanager
    def holding(self, amount: float = 1) -> Iterator[None]:
        amount = round(amount * 1024) / 1024  # Such sums are exact, so an idle stage comes to 0.
        self._add(amount)
        try:
            yield
        finally:
            self._add(-amount)

    def mean(self) -> float:
        """Since it was last asked for."""
        self._add(0)
        area, since, self._area, self._asked = self._area, self._asked, 0.0, self._changed
        return area / max(self._changed - since, 1e-9)

    def _add(self, amount: float) -> None:
        now = time.perf_counter()
        self._area += self.size * (now - self._changed)
        self.size, self._changed = self.size + amount, now
