"""The bounds on what one Ingress replica takes on. Past them a request is refused at once."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import ceil

from deployments.api.uploads import Grow
from engines.errors import OverloadedError

_SMALL_BYTES = 1 << 20
"""Only their number bounds uploads up to this size, so that a few huge ones cannot shut them out."""
_LONGEST_RETRY_AFTER = 30


class Admission:
    def __init__(self, requests: Mapping[str, int], megabytes: float, streams: int) -> None:
        """`requests` is each model's limit."""
        self._limits, self._most_bytes = requests, megabytes * 2**20
        self.places = sum(requests.values())
        self.by_model: Counter[str] = Counter()
        self._open = self._bytes = 0
        self._usual_seconds, self._free_streams = 0.0, streams

    @contextmanager
    def place(self, nbytes: int) -> Iterator[Grow]:
        """Taken before the body is read, when the model is not yet known."""
        held = 0

        def grow(size: int) -> None:
            nonlocal held
            if size > max(held, _SMALL_BYTES):
                # An upload that is alone always fits.
                if self._bytes > held and self._bytes - held + size > self._most_bytes:
                    raise self._refusal("The server holds all the uploads that it may (limits.queued_mb).")
                self._bytes, held = self._bytes - held + size, size

        if self._open >= self.places:
            raise self._refusal("The server has all the requests that it may (limits.requests).")
        grow(nbytes)
        self._open += 1
        try:
            yield grow
        finally:
            self._open, self._bytes = self._open - 1, self._bytes - held

    @contextmanager
    def turn(self, model: str) -> Iterator[None]:
        """So that a model that is swamped or still starting leaves the others their places."""
        if self.by_model[model] >= self._limits[model]:
            raise self._refusal(f"The model {model} has all the requests that it may (limits.requests).")
        start = time.monotonic()
        self.by_model[model] += 1
        try:
            yield
        finally:
            self.by_model[model] -= 1
            self._usual_seconds += (time.monotonic() - start - self._usual_seconds) / 16

    @contextmanager
    def stream(self) -> Iterator[None]:
        """A live session's place. Its turns are never refused."""
        if not self._free_streams:
            raise OverloadedError("The server has all the live sessions that it may (limits.streams).")
        self._free_streams -= 1
        try:
            yield
        finally:
            self._free_streams += 1

    def _refusal(self, why: str) -> OverloadedError:
        """The queue turns over in about the time that a request takes."""
        seconds = min(max(1, ceil(self._usual_seconds)), _LONGEST_RETRY_AFTER)
        return OverloadedError(f"{why} Try again in {seconds} s.", seconds)
