"""What goes into one decoding attempt, and what comes out."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

DETECT = -1
"""Stands in a prompt where the model is to name the language."""


@dataclass(frozen=True, eq=False)
class Search:
    states: Tensor
    frames: int
    """How many of the encoder's frames hold audio."""
    prompt: list[int]
    language_bias: np.ndarray
    """Added to the logits of the language tokens."""
    min_length: int
    max_length: int
    """The lengths count the prompt and the end token."""
    timestamps: bool = False
    last_opening: int = 0
    """A segment that opens before this timestamp token must be given its text."""
    beam_size: int = 1
    temperature: float = 0.0
    seed: int = 0


@dataclass(frozen=True)
class Hypothesis:
    prompt: list[int]
    """With the language filled in."""
    tokens: list[int]
    """With the end token last, unless the search ran out of room."""
    logprobs: list[float]
    no_speech_prob: float
    frames: list[int]
    """Where each token starts."""
    seconds: float
    batch: int
    """How many searches were running when this one ended."""
