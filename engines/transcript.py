"""What was said, and when."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from math import exp
from statistics import fmean
from typing import Any, NamedTuple, Self

from engines.timing import StageTimes

type Retime = Callable[[float, float], tuple[float, float]]


class Token(NamedTuple):
    id: int
    utf8: bytes
    """May hold only part of a character."""
    logprob: float


def text_of(tokens: Iterable[Token]) -> str:
    return b"".join(token.utf8 for token in tokens).decode(errors="ignore")


class Word(NamedTuple):
    """A word with its leading space and its punctuation."""

    start: float
    end: float
    tokens: tuple[Token, ...]

    @property
    def text(self) -> str:
        return text_of(self.tokens)

    @property
    def middle(self) -> float:
        return (self.start + self.end) / 2

    @property
    def probability(self) -> float:
        return fmean(exp(token.logprob) for token in self.tokens)


@dataclass(frozen=True)
class Segment:
    """A phrase. The scores are those of the window that it was decoded in."""

    start: float
    end: float
    tokens: tuple[Token, ...]
    words: tuple[Word, ...] = ()
    language: str = "en"
    """Empty if the model does not tell."""
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0
    window_start: float = 0.0

    @property
    def text(self) -> str:
        return text_of(self.tokens)

    def retimed(self, retime: Retime) -> Self:
        start, end = retime(self.start, self.end)
        words = tuple([Word(*retime(word.start, word.end), word.tokens) for word in self.words])
        return replace(self, start=start, end=end, words=words)

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain tuples. Pickling named ones runs Python for each, at each hop between deployments."""
        words = [(start, end, list(map(tuple, tokens))) for start, end, tokens in self.words]
        return _segment, (vars(self) | {"tokens": list(map(tuple, self.tokens)), "words": words},)


def _segment(plain: dict[str, Any]) -> Segment:
    token: Callable[[Any], Any] = partial(tuple.__new__, Token)
    words = tuple([Word(start, end, tuple(map(token, tokens))) for start, end, tokens in plain["words"]])
    plain.update(tokens=tuple(map(token, plain["tokens"])), words=words)
    return Segment(**plain)


def words_of(segments: Iterable[Segment]) -> list[Word]:
    return [word for segment in segments for word in segment.words]


@dataclass
class Decoded:
    """One window's segments, timed from the window's start."""

    segments: list[Segment]
    times: StageTimes = field(default_factory=StageTimes)


@dataclass
class Transcript:
    """A recording's transcript, or the next part of it. Parts add up to the whole."""

    segments: list[Segment] = field(default_factory=list)
    duration: float = 0.0
    """Seconds of the recording that have been dealt with."""
    times: StageTimes = field(default_factory=StageTimes)

    def extend(self, part: "Transcript") -> None:
        self.segments += part.segments
        self.duration = part.duration
        self.times.add(part.times)

    @property
    def tokens(self) -> list[Token]:
        return [token for segment in self.segments for token in segment.tokens]

    @property
    def words(self) -> list[Word]:
        return words_of(self.segments)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def languages(self) -> list[str]:
        """The languages spoken, the most spoken first."""
        seconds: Counter[str] = Counter()
        for segment in self.segments:
            seconds.update({segment.language: segment.end - segment.start})
        return [language for language, _ in seconds.most_common() if language]


@dataclass
class Progress:
    """What a stream needs of the parts that have been sent, to go on after them."""

    windows: int = 0
    until: float = 0.0
    first: Transcript | None = None
    """It sets the language."""
    latest: list[Segment] = field(default_factory=list)

    def add(self, part: Transcript) -> None:
        self.windows, self.until = self.windows + 1, part.duration
        self.first, self.latest = self.first or part, part.segments or self.latest
