"""Copies out what searches that have ended found, with the frame at which each token starts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from engines.device import Download, GraphPool, upload
from engines.whisper.cache import Cache
from engines.whisper.network import LoadedDecoder
from engines.whisper.slots import Slots

_ALIGNED_CELLS = 1 << 24
"""Attention weights that are held at once, to align the words of searches that end together."""
_TOKENS_IN_GRAPH = 128


class Ended(NamedTuple):
    slot: int
    prompt_length: int
    tokens: int
    """After the prompt."""
    frames: int


class Results:
    """Aligning takes the host longer than it takes a GPU. So a search that ends alone, as most do, has a graph."""

    def __init__(self, network: LoadedDecoder, cache: Cache, state: Slots) -> None:
        self._network, self._cache, self._state, self._device = network, cache, state, cache.audio.device
        frames = cache.audio.shape[1]
        self.most_tokens = _ALIGNED_CELLS // (network.aligning_heads * frames)
        """Of all the searches in one call, if each is counted as the longest."""
        self._graph_tokens = min(_TOKENS_IN_GRAPH, self.most_tokens)
        self._graph: Callable[[Tensor], Sequence[Tensor]] | None = None
        if self._device.type == "cuda":
            gather = partial(self._gather, tokens=self._graph_tokens, frames=frames)
            self._graph = GraphPool().capture(gather, upload([Ended(state.idle, 1, 1, 1)], self._device))

    def __call__(self, searches: Sequence[Ended]) -> Download:
        """Each one's tokens, their log-probabilities, the probability of no speech, and the tokens' frames."""
        _, _, tokens, frames = map(max, zip(*searches, strict=True))
        table = upload(searches, self._device)
        if self._graph and len(searches) == 1 and tokens <= self._graph_tokens:
            return Download(*self._graph(table))
        return Download(*self._gather(table, tokens, frames))

    def _gather(self, searches: Tensor, tokens: int, frames: int) -> Sequence[Tensor]:
        state, slots, sizes = self._state, searches[:, 0], searches[:, 2:].contiguous()
        at = searches[:, 1:2] - 1 + torch.arange(tokens, device=self._device).minimum(sizes[:, :1] - 1)
        queries = self._cache.queries[state.origins[slots[:, None], at], at]
        starts = self._network.align(queries, self._cache.audio[slots, :frames], sizes)
        return state.tokens[slots], state.logprobs[slots], state.no_speech_prob[slots], starts
