"""Decides which words of a turn that is still being spoken can be sent, never to be taken back."""

from collections.abc import Sequence

from engines import seams
from engines.audio.window import Window
from engines.transcript import Segment, Transcript, Word, words_of

_SURE = 0.85
_HEARD_AFTER = {"agreed": 0.4, "sure": 0.7, "any": 2.5}
"""Seconds of audio that must follow a word that the last draft had too, that has that probability, or neither."""


class Words:
    """A turn's words so far. Each pass over the turn's audio gives them all again, perhaps differently."""

    def __init__(self) -> None:
        self.sent = Transcript()
        self._held: list[Word] = []

    def from_final(self, window: Window, segments: Sequence[Segment]) -> Transcript:
        self._held = []
        return self._send(self._new(window, segments))

    def from_draft(self, window: Window, segments: Sequence[Segment], overdue: bool) -> Transcript:
        """The last word is always held, since it may be cut off, and the model ends a sentence after it."""
        words, count = words_of(new := self._new(window, segments)), 0
        for index, word in enumerate(words[:-1]):
            agreed = (index < len(self._held) and self._held[index].text == word.text) or (overdue and not index)
            kind = "agreed" if agreed else "sure" if word.probability >= _SURE else "any"
            if window.end - word.end < _HEARD_AFTER[kind]:
                break
            count += 1
        self._held = words[count:]
        return self._send(seams.first_words(new, count))

    def _new(self, window: Window, segments: Sequence[Segment]) -> list[Segment]:
        latest = self.sent.segments[-seams.MATCHED_WORDS :]
        return seams.after(segments, latest) if latest and latest[-1].words[-1].end > window.start else list(segments)

    def _send(self, segments: list[Segment]) -> Transcript:
        self.sent.segments += segments
        return Transcript(segments)
