"""From tokens to text, with the same result as FunASR's joining."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from engines.transcript import Segment, Token
from engines.words import is_unspaced, phrases, timed_words

_SILENT = ("<s>", "</s>", "<unk>", "<OOV>")
_CONTINUES = "@@"
_CHINESE = re.compile("[\u4e00-\u9fff0-9@]")
"""Digits too are set without spaces."""


@dataclass
class _Unit:
    """A Chinese character, a mark, or a word of one or more pieces."""

    texts: dict[int, str]
    """By each piece's index."""
    space_after: bool = False

    @property
    def is_letter(self) -> bool:
        return bool(re.fullmatch("[A-Za-z]", "".join(self.texts.values())))


def join(pieces: Sequence[str]) -> dict[int, str]:
    """The text of each piece that is written, with its leading space, by its index and in the order of writing."""
    units = _units(pieces)
    for left, right in pairwise(units):
        if left.space_after and left.is_letter and right.is_letter:  # Letters that are spelt out: "a i" is "AI".
            left.space_after = False
            for unit in (left, right):
                unit.texts = {index: text.upper() for index, text in unit.texts.items()}
    written: dict[int, str] = {}
    # The text of the window before may end in a word.
    space = bool(units) and not is_unspaced("".join(units[0].texts.values())[0])
    for unit in units:
        for index, text in unit.texts.items():
            written[index], space = " " * space + text, False
        space = unit.space_after
    return written


def _units(pieces: Sequence[str]) -> list[_Unit]:
    """A word is written once its last piece comes, so one that is never finished is lost."""
    units: list[_Unit] = []
    unfinished: dict[int, str] = {}
    after_word = False
    for index, piece in enumerate(pieces):
        if not piece or piece in _SILENT:
            continue
        if all(map(_CHINESE.match, piece)):
            # Chinese takes the place of what last followed a word: its space, or a mark.
            if after_word and units[-1].space_after:
                units[-1].space_after = False
            elif after_word:
                units.pop()
            units.append(_Unit({index: piece}))
            after_word = False
        elif _CONTINUES in piece:
            unfinished[index], after_word = piece.replace(_CONTINUES, ""), False
        elif all(each == "'" or (each.isalpha() and not _CHINESE.match(each)) for each in piece):
            units.append(_Unit(unfinished | {index: piece}, space_after=True))
            unfinished, after_word = {}, True
        else:
            units.append(_Unit({index: piece}))
    return units


class Vocabulary:
    def __init__(self, pieces: Sequence[str], marks: Sequence[int]) -> None:
        self._pieces = ["" if id in marks else piece for id, piece in enumerate(pieces)]

    def segments(
        self, ids: list[int], logprobs: list[float], starts: list[float], ends: list[float], languages: Sequence[str]
    ) -> list[Segment]:
        """The model has no language token. Unless just one language was asked for, it is that of most words."""
        if not (written := join([self._pieces[id] for id in ids])):
            return []
        tokens = [Token(ids[index], text.encode(), logprobs[index]) for index, text in written.items()]
        in_time = sorted(written)
        words = timed_words(tokens, [starts[index] for index in in_time], [ends[index] for index in in_time])
        chinese = sum(any(map(is_unspaced, word.text)) for word in words)
        return phrases(words, languages[0] if len(languages) == 1 else "zh" if 2 * chinese >= len(words) else "en")
