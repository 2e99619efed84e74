"""How clips become the encoder's batch, of (rows, *shape), and how each gets its states back."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from engines.device import upload

type Encode = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layout:
    """Every clip is padded to a full window, and is one row."""

    shape: tuple[int, ...]

    def rows_for(self, fraction: float) -> float:
        """How much of a batch a clip takes up that lasts this fraction of a window."""
        return 1

    def batch(self, clips: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(clips))

    def encode(self, encoder: Encode, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        return encoder(self.batch(clips)).unbind()


@dataclass(frozen=True)
class Packed(Layout):
    """Clips keep their own lengths, and are fitted by length into rows that are each as long as a window.

    So little is padding, and a GPU sees one shape of row. A clip's features are (frames, columns), with 1 in the last
    column. Padding is all zeros. The encoder must give a clip the same states wherever it lies.
    """

    stride: int
    """Frames for each state. A clip starts on a multiple of it."""
    gap: int
    """The states of padding between two clips, which no convolution may reach across."""

    def rows_for(self, fraction: float) -> float:
        return min(1, 1.05 * (fraction + self.gap * self.stride / self.shape[0]))

    def batch(self, clips: Sequence[Tensor]) -> Tensor:
        return self._pack(clips)[0]

    def encode(self, encoder: Encode, clips: Sequence[Tensor]) -> Sequence[Tensor]:
        batch, rows, starts, lengths = self._pack(clips)
        if batch.is_cpu:
            batch = batch[:, : (starts + lengths).max() * self.stride]
        states = encoder(batch)
        wanted = upload(spans(rows * states.shape[1] + starts, lengths), states.device)
        return states.flatten(0, 1).index_select(0, wanted).split(lengths.tolist())

    def _pack(self, clips: Sequence[Tensor]) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
        """The batch, and each clip's row, first state and number of states."""
        frames = np.array([clip.shape[0] for clip in clips])
        lengths = -(-frames // self.stride)
        rows, starts = _fit((lengths + self.gap).tolist(), self.shape[0] // self.stride + self.gap).T
        joined = torch.cat(list(clips))
        batch = joined.new_zeros(rows.max() + 1, *self.shape)
        places = upload(spans(rows * self.shape[0] + starts * self.stride, frames), joined.device)
        batch.flatten(0, 1).index_copy_(0, places, joined)
        return batch, rows, starts, lengths


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of all these ranges, end to end."""
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())


def clip_numbers(present: Tensor) -> Tensor:
    """From a mask of (rows, frames): 1 for the frames of a row's first clip, 2 for its second's, and 0 for padding."""
    begins = present & ~torch.nn.functional.pad(present, (1, 0))[:, :-1]
    return begins.int().cumsum(1) * present


def _fit(sizes: list[int], room: int) -> np.ndarray:
    """Each item's row and start. The longest go first, each to the emptiest of as few rows as will do."""
    order, places = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True), [(0, 0)] * len(sizes)
    assert sizes[order[0]] <= room, "a clip is longer than a window"
    for rows in count(-(-sum(sizes) // room)):
        filled = [(0, row) for row in range(rows)]
        for item in order:
            used, row = filled[0]
            places[item] = row, used
            heapq.heapreplace(filled, (used + sizes[item], row))
        if max(filled)[0] <= room:
            break
    return np.array(places)
