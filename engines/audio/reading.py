"""Reads a recording into windows: in one process, or in pieces on many. The windows are the same either way."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import numpy as np

from engines.audio import BLOCK, RATE
from engines.audio.container import Upload
from engines.audio.cutter import Cutter
from engines.audio.decode import decode, refuse_length
from engines.audio.pieces import PIECE_BLOCKS, IrregularError, Seam, Split, pieces, plan
from engines.audio.speech import Scored, all_speech, continued, detect
from engines.audio.window import Window
from engines.audio.workers import Start, Workers
from engines.options import Chunking


@dataclass(frozen=True)
class Rules:
    window_samples: int
    chunking: Chunking
    max_seconds: float

    def score(self, blocks: Iterable[np.ndarray]) -> Iterator[Scored]:
        return detect(blocks) if self.chunking.threshold else all_speech(blocks)


class Step(NamedTuple):
    """What about a minute of the recording adds, which may be nothing. So no step takes long."""

    windows: list[Window]
    duration: float | None = None
    """The recording's, in the last step."""


def warm_up() -> None:
    next(detect([np.zeros(BLOCK, np.float32)]))


def read(upload: Upload, rules: Rules, workers: Workers | None = None, lanes: int = 1) -> Generator[Step, None, None]:
    """`lanes` is how many of the workers the recording may have."""
    if not workers:
        split = plan(upload, 1, rules.max_seconds)
        yield from _cut(_joined(upload, rules, split, None) if split else _whole(upload, rules), rules)
    elif lanes > 1 and (split := plan(upload, lanes, rules.max_seconds)):
        yield from _cut(_joined(upload, rules, split, workers), rules)
    else:
        with workers.sharing(upload) as start:
            yield from start(read, rules)


def _cut(blocks: Iterator[Scored], rules: Rules) -> Iterator[Step]:
    cutter, windows = Cutter(rules.window_samples, rules.chunking), []
    for count, cut in enumerate(cutter((block.samples, block.probabilities) for block in blocks), 1):
        for window in cut:
            _ = window.gains  # Worked out here, off the event loop.
            windows.append(window)
        if count % PIECE_BLOCKS == 0:
            yield Step(windows)
            windows = []
    yield Step(windows, cutter.seconds_read)


def _whole(upload: Upload, rules: Rules, skipped: int = 0) -> Iterator[Scored]:
    """Skipped blocks come empty, to keep each step short."""
    nothing = np.zeros(0, np.float32)
    for index, block in enumerate(rules.score(decode(upload, rules.max_seconds))):
        yield Scored(nothing, nothing) if index < skipped else block


def _lane(upload: Upload, rules: Rules, split: Split, lane: int) -> Iterator[tuple[Seam, list[Scored], Seam | None]]:
    for piece in pieces(upload, split, lane):
        yield piece.head, list(rules.score(piece.blocks)), piece.tail


def _joined(upload: Upload, rules: Rules, split: Split, workers: Workers | None) -> Iterator[Scored]:
    """The pieces in order. From the first that does not fit, the rest comes from decoding the whole."""
    blocks, samples, state, seam = 0, 0, None, None
    with suppress(IrregularError), _starter(upload, workers) as start:
        lanes = [start(_lane, rules, split, lane) for lane in range(split.lanes)]
        for head, piece, tail in map(next, cycle(lanes)):
            if seam and not seam.meets(head):
                break
            for block in continued(piece, state):
                blocks, samples, state = blocks + 1, samples + len(block.samples), block.state
                if samples > rules.max_seconds * RATE:
                    refuse_length(rules.max_seconds)
                yield block
            if not (seam := tail):
                return
    with _starter(upload, workers) as start:
        yield from start(_whole, rules, blocks)


def _starter(upload: Upload, workers: Workers | None) -> AbstractContextManager[Start]:
    if workers:
        return workers.sharing(upload)
    return nullcontext(lambda function, *arguments: function(upload, *arguments))
