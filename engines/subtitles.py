"""SRT and WebVTT, with cues that can be read in the time that they show."""

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from engines.transcript import Segment, Word

LINE_WIDTH = 42
LONGEST_CUE = 7.0
SHORTEST_CUE = 1.0
_PAUSE = 1.0
_CLAUSE_END = re.compile(r"[,.;:!?…，。；：！？、][\"'”’»)]*$")


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    lines: tuple[str, ...]


def cues(segments: Sequence[Segment]) -> list[Cue]:
    """At most two lines each, and never overlapping. The segments must have words."""
    groups = [group for segment in segments for group in _split(segment.words) if _text(group)]
    result: list[Cue] = []
    for group, following in zip(groups, [*groups[1:], None], strict=False):
        start = max(group[0].start, result[-1].end if result else 0)
        end = min(max(group[-1].end, start + SHORTEST_CUE), start + LONGEST_CUE)
        end = max(min(end, following[0].start) if following else end, start + 0.01)
        result.append(Cue(start, end, _lines(group)))
    return result


def srt(segments: Sequence[Segment]) -> str:
    return "".join(
        f"{number}\n{_span(cue, ',')}\n" + "".join(f"{_srt_text(line)}\n" for line in cue.lines) + "\n"
        for number, cue in enumerate(cues(segments), 1)
    )


def vtt(segments: Sequence[Segment]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_span(cue, '.')}\n" + "".join(f"{html.escape(line, quote=False)}\n" for line in cue.lines) + "\n"
        for cue in cues(segments)
    )


def width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def _srt_text(line: str) -> str:
    """SRT has no escapes, so what a player would take for a tag or a time arrow becomes a look-alike."""
    return line.translate(str.maketrans("<>{}", "‹›❴❵"))


def _span(cue: Cue, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"


def _text(words: Sequence[Word]) -> str:
    return " ".join("".join(word.text for word in words).split())


def _split(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Halve a phrase until each piece fits a cue: at a pause or a clause's end if one is near the middle."""
    pauses = [following.start - word.end for word, following in pairwise(words)]
    if not pauses or (
        max(pauses) < _PAUSE
        and words[-1].end - words[0].start <= LONGEST_CUE
        and max(map(width, _lines(words))) <= LINE_WIDTH
    ):
        yield words
        return

    def merit(at: int) -> float:
        clause = bool(_CLAUSE_END.search(words[at - 1].text))
        return (pauses[at - 1] >= _PAUSE) + 0.3 * clause + 0.3 * min(pauses[at - 1], 0.5) - abs(at / len(words) - 0.5)

    at = max(range(1, len(words)), key=merit)
    yield from _split(words[:at])
    yield from _split(words[at:])


def _lines(words: Sequence[Word]) -> tuple[str, ...]:
    """One line, or two that are as even as can be."""
    if width(whole := _text(words)) <= LINE_WIDTH or len(words) == 1:
        return (whole,)
    halves = ((_text(words[:at]), _text(words[at:])) for at in range(1, len(words)))
    return tuple(filter(None, min(halves, key=lambda lines: max(map(width, lines)))))
