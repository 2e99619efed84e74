"""Groups tokens into words, in any script, never splitting a character."""

import codecs
import unicodedata
from collections.abc import Sequence

from engines.transcript import Token, Word

_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "KHMER", "LAO", "MYANMAR", "THAI", "TIBETAN")


def is_unspaced(character: str) -> bool:
    """Whether the character's script is written without spaces between words."""
    return unicodedata.name(character, "").startswith(_UNSPACED_SCRIPTS)


def timed_words(tokens: Sequence[Token], boundaries: Sequence[float]) -> tuple[Word, ...]:
    """`boundaries` has each token's start, then the last one's end.

    Punctuation stays with its word but not in its time, since a pause is aligned to it.
    """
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
        Word(boundaries[spoken], boundaries[silent], tuple(tokens[first:stop]))
        for (first, spoken, silent), stop in zip(words, stops, strict=True)
    )
