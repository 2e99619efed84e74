"""The state of the searches in the decoder. Everything a step needs is here, on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engines.device import upload
from engines.ops import ops_for
from engines.ops.reference import Lanes
from engines.options import MAX_BEAM_SIZE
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
        self.no_speech_prob = table(dtype=torch.float32)
        self.candidates = table(MAX_BEAM_SIZE + 1)
        """The tokens that a beam may take next: the end, then the best `beam_size` others."""
        self.candidate_logprobs = table(MAX_BEAM_SIZE + 1, dtype=torch.float32)
        self.language_bias = table(len(tokenizer.language_ids), dtype=torch.float32)

        # The other tables are the rows of these two, so that few copies start a search.
        self._reals, self._integers = table(2, dtype=torch.float32).T.contiguous(), table(11).T.contiguous()
        self.score, self.temperature = self._reals
        self.length = self._integers[0]
        """Zero until the search has ended."""
        self.ended_beams, self.window, self.start_position, self.prompt_length, *options = self._integers[1:]
        self.min_length, self.max_length, self.timestamps, self.last_opening, self.beam_size, self.seed = options
        self.window.fill_(-1)

    def best_row(self, first_slot: Tensor) -> Tensor:
        return first_slot + self.idle + 1

    def lanes(self, slots: Tensor, positions: Tensor) -> Lanes:
        tables = (self.length, self.tokens, self.window, self.origins)
        return ops_for(slots).open_lanes(slots, positions, self.idle, *tables)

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
            (self.language_bias, [search.language_bias for search, _, _ in rows]),
            # Beams start out alike, so only the first may be continued.
            (self._reals.T, [(0 if slot == first else -np.inf, search.temperature) for search, slot, first in rows]),
            (self._integers.T, [self._integers_of(search, first) for search, _, first in rows]),
        ):
            table.index_copy_(0, at, upload(values, at.device, table.dtype))

    def _integers_of(self, search: Search, window: int) -> tuple[int, ...]:
        start, limits = search.prompt.index(self._tokenizer.start), (search.min_length, search.max_length)
        options = (*limits, search.timestamps, search.last_opening, search.beam_size, search.seed)
        return 0, 0, window, start, len(search.prompt), *options
