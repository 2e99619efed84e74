"""Groups tokens into words, in any script, never splitting a character."""

import codecs
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from engines.transcript import Segment, Token, Word

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "KHMER", "LAO", "MYANMAR", "THAI", "TIBETAN")
_SENTENCE_ENDS = tuple(mark.encode() for mark in ".?!。？！")
_PHRASE_PAUSE = 0.8


def is_unspaced(character: str) -> bool:
    """Whether the character's script is written without spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


class _Piece(NamedTuple):
    has_letters: bool
    opens_with_space: bool
    opens_with_letter: bool
    opens_unspaced: bool
    ends_unspaced: bool


@lru_cache(maxsize=1 << 16)
def _piece(utf8: bytes) -> _Piece | None:
    """None if the bytes end inside a character."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    text = decoder.decode(utf8) or "."
    if decoder.getstate()[0]:
        return None
    last = next(filter(str.isalnum, reversed(text)), ".")
    return _Piece(last != ".", text[0].isspace(), text[0].isalnum(), is_unspaced(text[0]), is_unspaced(last))


def timed_words(tokens: Sequence[Token], starts: Sequence[float], ends: Sequence[float]) -> tuple[Word, ...]:
    """Punctuation stays with its word but not in its time, since a pause is aligned to it."""
    words: list[tuple[int, int, int]] = []  # The first token, then the first and the last spoken one.
    first, unit, pending = 0, 0, b""
    in_word = unspaced = False
    for index, token in enumerate(tokens):
        if not (piece := _piece(pending := pending + token.utf8)):
            continue
        if in_word and piece.opens_with_space:
            first, in_word = unit, False
        if piece.has_letters:
            if not in_word:
                words.append((first, unit, index))
            elif piece.opens_with_letter and (piece.opens_unspaced or unspaced):
                words.append((unit, unit, index))
            else:
                words[-1] = words[-1][0], words[-1][1], index
            in_word, unspaced = True, piece.ends_unspaced
        unit, pending = index + 1, b""
    firsts, spoken, last = zip(*words or [(0, 0, len(tokens) - 1)], strict=True)
    groups = map(tuple(tokens).__getitem__, map(slice, firsts, (*firsts[1:], None)))
    return tuple(map(Word, map(starts.__getitem__, spoken), map(ends.__getitem__, last), groups))


def phrases(words: Sequence[Word], language: str) -> list[Segment]:
    """For a model that marks no segments itself. One ends with a sentence, or at a pause."""
    if not words:
        return []
    segments, first = [], 0
    avg_logprob = fmean([token.logprob for word in words for token in word.tokens])
    for stop, word in enumerate(words, 1):
        pause = words[stop].start - word.end if stop < len(words) else _PHRASE_PAUSE
        if pause >= _PHRASE_PAUSE or word.tokens[-1].utf8.endswith(_SENTENCE_ENDS):
            phrase, first = tuple(words[first:stop]), stop
            tokens = tuple([token for each in phrase for token in each.tokens])
            segments.append(Segment(phrase[0].start, word.end, tokens, phrase, language, avg_logprob=avg_logprob))
    return segments
