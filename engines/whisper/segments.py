"""Reads a hypothesis's tokens as timed segments."""

from collections.abc import Iterator

from engines.transcript import Segment, Token, text_of
from engines.whisper.search import Hypothesis
from engines.whisper.tokenizer import TIME_STEP, Tokenizer
from engines.words import is_unspaced, timed_words


def read_segments(hypothesis: Hypothesis, tokenizer: Tokenizer, seconds: float) -> list[Segment]:
    """Text that no timestamp closes runs to the end of the window."""
    starts = [*(frame * TIME_STEP for frame in hypothesis.frames), seconds]
    segments = []
    for first, stop, start, end in _text_runs(hypothesis.tokens, tokenizer, seconds):
        ids, logprobs = hypothesis.tokens[first:stop], hypothesis.logprobs[first:stop]
        tokens = [Token(id, tokenizer.utf8(id), logprob) for id, logprob in zip(ids, logprobs, strict=True)]
        if not (text := text_of(tokens)).strip():
            continue
        if not text[0].isspace() and not is_unspaced(text[0]) and not is_unspaced(text.rstrip("。？！")[-1:] or " "):
            tokens[0] = tokens[0]._replace(utf8=b" " + tokens[0].utf8)
        segments.append(Segment(start, end, tuple(tokens), timed_words(tokens, starts[first:], starts[first + 1 :])))
    return segments


def _text_runs(ids: list[int], tokenizer: Tokenizer, seconds: float) -> Iterator[tuple[int, int, float, float]]:
    """Each run of text tokens: its first and past its last index, then its start and end time."""
    first, start = 0, 0.0
    for index, id in enumerate([*ids, tokenizer.end]):
        if id >= tokenizer.end:
            time = seconds if id == tokenizer.end else min((id - tokenizer.first_timestamp) * TIME_STEP, seconds)
            if index > first:
                yield first, index, start, time
            first, start = index + 1, time
