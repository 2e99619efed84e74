"""Groups tokens into words, in any script, never splitting a character."""

import codecs
import unicodedata
from collections.abc import Sequence
from statistics import fmean

from engines.transcript import Segment, Token, Word

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "KHMER", "LAO", "MYANMAR", "THAI", "TIBETAN")
_SENTENCE_ENDS = tuple(mark.encode() for mark in ".?!。？！")
_PHRASE_PAUSE = 0.8


def is_unspaced(character: str) -> bool:
    """Whether the character's script is written without spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def timed_words(tokens: Sequence[Token], starts: Sequence[float], ends: Sequence[float]) -> tuple[Word, ...]:
    """Punctuation stays with its word but not in its time, since a pause is aligned to it."""
    words: list[tuple[int, int, int]] = []  # The first token, then the first and past the last spoken one.
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    first, unit, last_letter = 0, 0, ""
    text = ""
    for index, token in enumerate(tokens):
        text += decoder.decode(token.utf8)
        if decoder.getstate()[0]:
            continue
        letters = [character for character in text if character.isalnum()]
        if last_letter and text[:1].isspace():
            first, last_letter = unit, ""
        if letters:
            if not last_letter:
                words.append((first, unit, index + 1))
            elif text[0].isalnum() and (is_unspaced(text[0]) or is_unspaced(last_letter)):
                words.append((unit, unit, index + 1))
            else:
                words[-1] = (*words[-1][:2], index + 1)
            last_letter = letters[-1]
        unit, text = index + 1, ""
    words = words or [(0, 0, len(tokens))]
    stops = [first for first, _, _ in words[1:]] + [len(tokens)]
    return tuple(
        Word(starts[spoken], ends[silent - 1], tuple(tokens[first:stop]))
        for (first, spoken, silent), stop in zip(words, stops, strict=True)
    )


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
