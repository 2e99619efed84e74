"""Places windows' segments in the recording, and joins them so that each word stands once."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from engines.audio.window import FRAME_SECONDS, Window
from engines.transcript import Segment, Word, words_of

type Span = tuple[float, float]

_MARGIN = 0.1
"""Seconds by which speech detection can miss the edge of a word."""
_DRIFT = 0.6
"""Seconds by which two windows' times for one word can differ."""
MATCHED_WORDS = 4
_LONGEST_WORD = 1.5
_RUN_UP = 0.4


def place(segments: Sequence[Segment], window: Window) -> list[Segment]:
    """Move times from the window's clock to the recording's, and off any silence at their edges."""

    def retime(start: float, end: float) -> tuple[float, float]:
        start, end = max(0, min(origin + start, latest)), max(0, min(origin + end, latest))
        speech = window.speech_between(start, end)
        if not speech:
            return start, end
        return max(start, speech[0] - _MARGIN), min(end, speech[-1] + FRAME_SECONDS + _MARGIN)

    origin, latest = window.start, window.end
    return [replace(segment.retimed(retime), window_start=max(0, origin)) for segment in segments]


def first_words(segments: Sequence[Segment], count: int) -> list[Segment]:
    return _sliced(segments, 0, count)


def until(segments: Sequence[Segment], time: float) -> list[Segment]:
    """Without the words that start at `time` or later."""
    kept = _sliced(segments, 0, sum(word.start < time for word in words_of(segments)))
    return _within(kept, 0, max([time, *(word.end for word in words_of(kept))]))


def after(segments: Sequence[Segment], earlier: Sequence[Segment]) -> list[Segment]:
    """Without the words that `earlier` already has.

    The seam goes after the longest run of words that repeats the end of `earlier` at about the same time.
    If the windows heard different words there, times alone decide.
    """
    words, tail = words_of(segments), words_of(earlier)[-MATCHED_WORDS:]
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
    repeated = sum(word.start < last.middle and word.middle < last.end for word in words)
    return _sliced(segments, repeated, len(words))


def in_order(segments: Sequence[Segment], earlier: Sequence[Segment]) -> list[Segment]:
    """With no time before the end of `earlier`."""
    if not earlier:
        return list(segments)
    return _within(segments, max(earlier[-1].end, earlier[-1].words[-1].end), inf)


def gaps(segments: Sequence[Segment], window: Window, least: float) -> list[Span]:
    """The spans that hold `least` seconds of speech and no words, or one word that is stretched over them."""
    speech = window.seconds_of_speech
    heard = [word for word in words_of(segments) if speech(word.start, word.end) < least + _LONGEST_WORD]
    starts, ends = [window.start, *(word.end for word in heard)], [*(word.start for word in heard), window.owned_until]
    return [span for span in zip(starts, ends, strict=True) if speech(*span) >= least]


def span_to_retry(segments: Sequence[Segment], window: Window, least: float, tried: Sequence[Span]) -> Span | None:
    """The first gap that has not been tried, or else a half of a long one that stayed empty."""
    spans = gaps(segments, window, least)
    for start, end in list(spans):
        if window.seconds_of_speech(start, end) > 3 * least:
            middle = window.pause_near((start + end) / 2, (end - start) / 3) or (start + end) / 2
            spans += [(start, middle), (middle, end)] if start < middle < end else []
    return next((span for span in spans if span not in tried), None)


def around(window: Window, gap: Span) -> Window:
    """The audio for another pass: from pause to pause if it can be, since a model that starts
    on the end of a sentence tends to stop there. Otherwise with enough on each side for whole words.
    """
    start, end = (window.pause_near(time, _MARGIN * 3) for time in gap)
    return window.between(gap[0] - _RUN_UP if start is None else start, gap[1] + _RUN_UP if end is None else end)


def filled(segments: Sequence[Segment], gap: Span, found: Sequence[Segment]) -> list[Segment]:
    """With the words that another pass found in a gap."""
    start, end = gap
    words = words_of(segments)
    head = _within(_sliced(segments, 0, sum(word.end <= start for word in words)), 0, start)
    tail = _sliced(segments, sum(word.start < end for word in words), len(words))
    if not (middle := in_order(until(after(found, head), end), head)):
        return list(segments)
    return head + middle + in_order(after(tail, middle), middle)


def _within(segments: Sequence[Segment], earliest: float, latest: float) -> list[Segment]:
    def clamp(start: float, end: float) -> tuple[float, float]:
        return min(max(start, earliest), latest), min(max(end, earliest), latest)

    return [segment.retimed(clamp) for segment in segments]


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
