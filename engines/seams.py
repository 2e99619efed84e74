"""Places windows' segments in the recording, and joins overlapping windows so that each word stands once."""

import re
from collections.abc import Sequence
from dataclasses import replace

from engines.audio.windows import FRAME_SECONDS, Window
from engines.transcript import Segment, Word

_MARGIN = 0.1
"""Seconds by which speech detection can miss the edge of a word."""
_DRIFT = 0.6
"""Seconds by which two windows' times for one word can differ."""
_MATCHED_WORDS = 4


def place(segments: Sequence[Segment], window: Window) -> list[Segment]:
    """Move times from the window's clock to the recording's, and off any silence at their edges."""

    def retime(start: float, end: float) -> tuple[float, float]:
        start, end = (min(window.start + time, window.end) for time in (start, end))
        speech = window.speech_between(start, end)
        if not len(speech):
            return start, end
        return max(start, float(speech[0]) - _MARGIN), min(end, float(speech[-1]) + FRAME_SECONDS + _MARGIN)

    return [replace(segment.retimed(retime), window_start=window.start) for segment in segments]


def until(segments: Sequence[Segment], time: float) -> list[Segment]:
    """Without the words that start after `time`."""
    return _sliced(segments, 0, sum(word.start < time for word in _words(segments)))


def after(segments: Sequence[Segment], earlier: Sequence[Segment]) -> list[Segment]:
    """Without the words that `earlier` already has.

    The seam goes after the longest run of words that repeats the end of `earlier` at about the same time.
    If the windows heard different words there, times alone decide.
    """
    words, tail = _words(segments), _words(earlier)[-_MATCHED_WORDS:]
    if not tail:
        return list(segments)
    last = tail[-1]

    def fit(seam: int) -> tuple[int, float]:
        pairs = zip(reversed(tail), reversed(words[:seam]), strict=False)
        matches = sum(_spelling(old) == _spelling(new) and abs(old.start - new.start) < _DRIFT for old, new in pairs)
        return matches, -abs(words[seam - 1].start - last.start)

    seams = [index + 1 for index, word in enumerate(words) if abs(word.start - last.start) < _DRIFT]
    if seams and fit(best := max(seams, key=fit))[0]:
        return _sliced(segments, best, len(words))
    return _sliced(segments, sum((word.start + word.end) / 2 < last.end for word in words), len(words))


def in_order(segments: Sequence[Segment], earlier: Sequence[Segment]) -> list[Segment]:
    """With no time before the end of `earlier`."""
    if not earlier:
        return list(segments)
    floor = max([earlier[-1].end, *(word.end for word in earlier[-1].words)])
    return [segment.retimed(lambda start, end: (max(start, floor), max(end, floor))) for segment in segments]


def _words(segments: Sequence[Segment]) -> list[Word]:
    return [word for segment in segments for word in segment.words]


def _spelling(word: Word) -> str:
    return re.sub(r"\W", "", word.text.casefold())


def _sliced(segments: Sequence[Segment], first: int, stop: int) -> list[Segment]:
    """The segments, cut down to words `first` to `stop`, counted through all of them."""
    kept, seen = [], 0
    for segment in segments:
        words = segment.words[max(0, first - seen) : max(0, stop - seen)]
        seen += len(segment.words)
        if len(words) == len(segment.words):
            kept.append(segment)
        elif words:
            tokens = tuple(token for word in words for token in word.tokens)
            kept.append(replace(segment, start=words[0].start, end=words[-1].end, tokens=tokens, words=words))
    return kept
