"""Word and character error rates, after Whisper's normalizers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import kaldialign
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

from engines.errors import InputError
from engines.words import is_unspaced

_GAP = "*"
_ENGLISH = EnglishTextNormalizer()
_OTHER = BasicTextNormalizer(preserve_marks=True)


@dataclass(frozen=True)
class Pair:
    id: str
    reference: str
    hypothesis: str
    language: str = "en"


class Score:
    def __init__(self, pairs: Sequence[Pair], metric: str = "wer") -> None:
        if metric == "auto":
            letters = [character for pair in pairs for character in pair.reference if character.isalpha()]
            metric = "cer" if sum(map(is_unspaced, letters)) > len(letters) / 2 else "wer"
        self.metric = metric
        self._alignments: list[tuple[str, list[tuple[str, str]]]] = [
            (pair.id, kaldialign.align(self._units(pair.reference, pair), self._units(pair.hypothesis, pair), _GAP))
            for pair in pairs
        ]
        aligned = [units for _, alignment in self._alignments for units in alignment]
        self.total = sum(truth != _GAP for truth, _ in aligned)
        if not self.total:
            raise InputError("The reference texts are all empty, so there is nothing to score.")
        wrong = [(truth, heard) for truth, heard in aligned if truth != heard]
        self.percent = 100 * len(wrong) / self.total
        self.errors = {
            "substitutions": Counter(f"{truth} -> {heard}" for truth, heard in wrong if _GAP not in (truth, heard)),
            "insertions": Counter(heard for truth, heard in wrong if truth == _GAP),
            "deletions": Counter(truth for truth, heard in wrong if heard == _GAP),
        }

    def _units(self, text: str, pair: Pair) -> list[str]:
        words = (_ENGLISH if pair.language == "en" else _OTHER)(text).split()
        return words if self.metric == "wer" else list("".join(words))

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{errors.total()} {kind}" for kind, errors in self.errors.items())
        units = "words" if self.metric == "wer" else "characters"
        return f"{self.metric.upper()} {self.percent:.2f}% ({counts} in {self.total} {units})"

    def recognitions(self) -> str:
        """Each recording's reference and hypothesis, as they were scored."""
        return "".join(
            f"{id}:\t{label}={' '.join(units[side] for units in alignment if units[side] != _GAP)}\n"
            for id, alignment in self._alignments
            for side, label in enumerate(("ref", "hyp"))
        )

    def error_report(self) -> str:
        lines = [self.summary, "", "RECORDINGS WITH ERRORS: (reference->hypothesis)"]
        for id, alignment in self._alignments:
            if any(truth != heard for truth, heard in alignment):
                marked = (truth if truth == heard else f"({truth}->{heard})" for truth, heard in alignment)
                lines.append(f"{id}:\t{' '.join(marked)}")
        for kind, errors in self.errors.items():
            lines += ["", f"{kind.upper()}:", *(f"{count}\t{error}" for error, count in errors.most_common())]
        return "\n".join(lines) + "\n"
