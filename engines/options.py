"""What a caller can ask for."""

from dataclasses import dataclass
from typing import Literal

Task = Literal["transcribe", "translate"]

MAX_BEAM_SIZE = 8


@dataclass(frozen=True)
class Chunking:
    """How speech detection cuts a recording into windows."""

    threshold: float = 0.5
    """The speech probability at which speech starts."""
    padding: float = 1.0
    """Seconds kept on each side of speech."""
    silence: float = 4.0
    """A pause of this many seconds always ends a window."""


@dataclass(frozen=True)
class Options:
    """One request's choices. Requests with different options share batches."""

    task: Task = "transcribe"
    languages: tuple[str, ...] = ()
    """Codes of the languages that may be spoken. Empty means any."""
    prompt: str = ""
    keywords: tuple[str, ...] = ()
    temperature: float = 0.0
    beam_size: int = 1
    segment_times: bool = False
    chunking: Chunking = Chunking()
    patient: bool = False
    """The transcript is wanted only whole, so its first windows may wait for later ones."""


@dataclass(frozen=True)
class Job:
    """What travels with one window through the stages."""

    options: Options
    seconds: float
    speech_end: float
    """When the window's last speech ends."""
    doubtful: bool
    """There may be no speech at all, so the model's own doubt is enough to drop its text."""
    seed: int
    """Derived from the window's samples, so that sampling repeats."""
    likely_language: str | None = None
    """The language heard so far in the recording."""
