"""The state of the searches in the decoder. Everything a step needs is here, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engines.device import upload
from engines.whisper.search import DETECT, Search
from engines.whisper.tokenizer import Tokenizer


class Slots:
    """Each search's tokens, options and progress.

    Row `idle` takes the writes of lanes that have nothing to write, so that a step has no branches.
    The rows after it keep the best ended beam of each beam search.
    """

    def __init__(self, count: int, context: int, tokenizer: Tokenizer, device: torch.device) -> None:
        def table(*shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.zeros(2 * (count + 1), *shape, dtype=dtype, device=device)

        self._tokenizer = tokenizer
        self.idle = count
        self.tokens = table(context)
        self.logprobs = table(context, dtype=torch.float32)
        self.origins = table(context)
        """The slot whose cache holds each position."""
        self.length = table()
        """Zero until the search has ended."""
        self.no_speech_prob = table(dtype=torch.float32)
        self.score = table(dtype=torch.float32)
        self.ended_beams = table()

        self.window = table().fill_(-1)
        self.start_position = table()
        self.prompt_length = table()
        self.min_length = table()
        self.max_length = table()
        self.timestamps = table(dtype=torch.bool)
        self.last_opening = table()
        self.is_beam = table(dtype=torch.bool)
        self.temperature = table(dtype=torch.float32)
        self.seed = table()
        self.language_bias = table(len(tokenizer.language_ids), dtype=torch.float32)

    def best_row(self, first_slot: Tensor) -> Tensor:
        return first_slot + self.idle + 1

    def assign(self, searches: Sequence[tuple[Search, list[int]]]) -> None:
        """Start each search afresh in its slots."""
        rows = [(search, slot, slots[0]) for search, slots in searches for slot in slots]
        tokens = np.zeros((len(rows), self.tokens.shape[1]), np.int64)
        for row, (search, _, _) in zip(tokens, rows, strict=True):
            row[: len(search.prompt)] = search.prompt
        tokens[tokens == DETECT] = 0
        at = upload([slot for _, slot, _ in rows], self.tokens.device)
        for table, values in (
            (self.tokens, tokens),
            (self.window, [first for _, _, first in rows]),
            # Beams start out alike, so only the first may be continued.
            (self.score, [0 if slot == first else -np.inf for _, slot, first in rows]),
            (self.start_position, [search.prompt.index(self._tokenizer.start) for search, _, _ in rows]),
            (self.prompt_length, [len(search.prompt) for search, _, _ in rows]),
            (self.min_length, [search.min_length for search, _, _ in rows]),
            (self.max_length, [search.max_length for search, _, _ in rows]),
            (self.timestamps, [search.timestamps for search, _, _ in rows]),
            (self.last_opening, [search.last_opening for search, _, _ in rows]),
            (self.is_beam, [search.beam_size > 1 for search, _, _ in rows]),
            (self.temperature, [search.temperature for search, _, _ in rows]),
            (self.seed, [search.seed for search, _, _ in rows]),
            (self.language_bias, [search.language_bias for search, _, _ in rows]),
        ):
            table.index_copy_(0, at, upload(values, at.device, table.dtype))
        self.length.index_fill_(0, at, 0)
        self.ended_beams.index_fill_(0, at, 0)
